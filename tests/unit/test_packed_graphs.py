"""Every form in which a packed graph is written gives the original's answers, whichever processor runs the tests."""

import numpy as np
import onnx
import pytest
import torch

from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession
from sagemaker_hf_inference.engines.backends.packed import PackedEngine
from sagemaker_hf_inference.engines.base import Signature
from sagemaker_hf_inference.engines.batching import sub_batches
from sagemaker_hf_inference.engines.compile.graphs.builder import Target
from sagemaker_hf_inference.engines.compile.graphs.writers import write_packed
from tests.support import models

pytestmark = pytest.mark.both_transformers
BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
END = 2  # BART's closing token


class Recording(OnnxRuntimeSession):
    def run(self, inputs, outputs):
        self.was_fused = bool(inputs.get("is_fused"))
        return super().run(inputs, outputs)


def write(folder, name, output, target, **config):
    model = models.tiny(name, vocab_size=99, max_position_embeddings=310, **config)
    per_token = [] if "Sequence" in name else [output]
    signature = Signature(["input_ids", "attention_mask"], [output], per_token)
    packing = write_packed(model, signature, [], folder / "model.onnx", target)
    session = Recording(folder / "model.onnx", "fp32", 2, is_packed=True)
    return model, PackedEngine(session, signature, packing), session


def row(length, hidden=slice(0)):
    ids, mask = np.random.default_rng(length).integers(3, 99, length), np.ones(length, np.int64)
    ids[-1], mask[hidden] = END, 0
    return {"input_ids": ids, "attention_mask": mask}


@pytest.mark.parametrize("target", [Target(), Target(True, True)], ids=["plain", "convolved and fused"])
@pytest.mark.parametrize(
    ("name", "output", "config"),
    [
        ("DistilBertForQuestionAnswering", "start_logits", {}),
        ("BertForSequenceClassification", "logits", {}),
        ("RobertaModel", "last_hidden_state", {"pad_token_id": 1, "intermediate_size": 40}),
        ("BartForSequenceClassification", "logits", BART | {"init_std": 0.3}),
    ],
)
def test_attention_is_fused_only_where_nothing_is_masked(tmp_path, name, output, config, target):
    model, engine, session = write(tmp_path, name, output, target, **config)
    kinds = {node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node}
    assert ("Conv" in kinds) == target.convolutions
    batches = [
        ([row(300)], True),
        ([row(200), row(200) | {"input_ids": np.r_[3:99, 3:99, 3:10, END]}], True),
        ([row(200), row(201)], False),
        ([row(300, hidden=slice(5, 90))], False),
        ([row(2)], False),
        ([row(9)], False),
        ([row(9, hidden=slice(2, 5))], False),
        ([row(9) | {"input_ids": np.array([5, 6, 1, 7, 8, 9, 10, 11, END])}], False),
    ]
    for rows, may_fuse in batches:
        outputs = engine.run_rows(rows)
        assert session.was_fused == (may_fuse and target.fused_attention)
        for inputs, actual in zip(rows, outputs, strict=True):
            expected = model(**{key: torch.from_numpy(values)[None] for key, values in inputs.items()})[output][0]
            np.testing.assert_allclose(actual[output], expected.detach(), atol=1e-3)


def test_long_texts_run_alone_and_short_ones_together(tmp_path):
    _, engine, _ = write(tmp_path, "BertModel", "last_hidden_state", Target())
    rows = [row(length) for length in (5, 10, 30, 100, 200, 260, 261)]
    assert [len(rows[part]) for part in sub_batches(rows, engine)] == [3, 1, 1, 1, 1]
