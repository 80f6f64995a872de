"""One batch mixes adapters of any ranks, layers and heads, and each row gets peft's outputs: on graphs and on torch."""

import numpy as np
import pytest
import torch

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters import fitting, graph
from sagemaker_hf_inference.engines.adapters.engine import AdaptedEngine
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.adapters.mixing import AdaptedRow
from sagemaker_hf_inference.engines.adapters.selection import using
from sagemaker_hf_inference.engines.backends.eager import TorchEngine
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.backends.packed import PackedEngine
from sagemaker_hf_inference.engines.base import Signature, stack
from sagemaker_hf_inference.engines.compile.graphs.builder import Target
from sagemaker_hf_inference.engines.compile.graphs.quantization import quantize
from sagemaker_hf_inference.engines.compile.graphs.writers import write_packed
from sagemaker_hf_inference.patches import adapters as patches
from tests.support import loras, models
from tests.unit.test_packed_graphs import BART, row

pytestmark = pytest.mark.both_transformers

DEBERTA = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8, "pooler_hidden_size": 32}
MODERN = {
    "local_attention": 8,
    "global_attn_every_n_layers": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "cls_token_id": 1,
}
TASKS = {"Sequence": "SEQ_CLS", "Token": "TOKEN_CLS", "Question": "QUESTION_ANS"}
ROWS = [row(length) for length in (9, 3, 14, 9, 5, 2)]


class Crowd:
    """A base and three adapters, and what peft gives for `ROWS` with each in turn, or with none."""

    def __init__(self, folder, name, output, few, **config):
        patches.install()
        self.folder, self.output = folder, output
        self.model = models.tiny(name, vocab_size=99, **config)
        self.model.save_pretrained(base := folder / "base")
        kind = next((task for word, task in TASKS.items() if word in name), None)
        five, one = (list("abcde"), ["x"]) if kind in ("SEQ_CLS", "TOKEN_CLS") and "Bart" not in name else (None, None)
        patterns = {"rank_pattern": {few[0]: 1}, "alpha_pattern": {r".*\.1\..*": 3}, "use_rslora": True}
        patterns["exclude_modules"] = ["classifier", "qa_outputs"]
        folders = [
            loras.train(base, folder / "a", 1, five, task_type=kind, r=2, target_modules=few),
            loras.train(base, folder / "b", 2, one, task_type=kind, r=6, target_modules="all-linear", **patterns),
            None,
            loras.train(base, folder / "c", 3, r=3, target_modules=few[-1:], layers_to_transform=[0]),
        ]
        loaded = [one and self.load(one) for one in folders]
        expected = [loras.outputs_of(base, one, ROWS, output) for one in folders]
        assert not np.allclose(expected[2][0], expected[3][0], atol=1e-2)
        self.rows = [AdaptedRow(one, loaded[place % 4]) for place, one in enumerate(ROWS)]
        self.expected = [expected[place % 4][place] for place in range(len(ROWS))]
        outputs = ["start_logits", "end_logits"] if kind == "QUESTION_ANS" else [output]
        per_token = [] if kind == "SEQ_CLS" or output == "pooler_output" else outputs
        self.signature = Signature(
            ["input_ids", "attention_mask"], outputs, per_token, pad_id=self.model.config.pad_token_id
        )

    def load(self, folder):
        adapter = Lora(folder.name, folder)
        adapter.put_on(self.model, *fitting.fit(fitting.Saved.read(folder, Settings()), self.model))
        return adapter

    def engine(self, runtime, plan=None):
        path, target = self.folder / "model.onnx", Target.of(runtime, "int8" if plan else "fp32", is_adaptable=True)
        packing, self.passes = write_packed(self.model, self.signature, [], path, target), []
        if plan:
            (self.folder / "int8").mkdir()
            quantize(path, path := self.folder / "int8/model.onnx", plan)
        session = RUNTIMES[runtime](path, "int8" if plan else "fp32", 1, is_packed=True)
        run = session.run
        session.run = lambda inputs, outputs: self.passes.append(len(inputs["spread"])) or run(inputs, outputs)
        return AdaptedEngine(PackedEngine(session, self.signature, packing), self.model, ROWS)

    def require_right(self, outputs):
        for actual, expected in zip(outputs, self.expected, strict=True):
            np.testing.assert_allclose(actual[self.output], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "output", "few", "config", "runtime"),
    [
        ("DistilBertForSequenceClassification", "logits", ["q_lin", "v_lin"], {}, "onnx"),
        ("BertForTokenClassification", "logits", ["key", "value"], {}, "openvino"),
        ("BertModel", "pooler_output", ["dense", "value"], {}, "onnx"),
        ("RobertaForSequenceClassification", "logits", ["query", "value"], {"pad_token_id": 1}, "onnx"),
        ("MPNetForQuestionAnswering", "end_logits", ["q", "o"], {"pad_token_id": 1}, "onnx"),
        (
            "DebertaV2ForSequenceClassification",
            "logits",
            ["key_proj", "query_proj"],
            DEBERTA | {"share_att_key": True},
            "onnx",
        ),
        ("ModernBertForSequenceClassification", "logits", ["Wi", "Wqkv"], MODERN | {"sep_token_id": 2}, "onnx"),
        (
            "BartForSequenceClassification",
            "logits",
            ["q_proj", "v_proj"],
            BART | {"init_std": 0.3, "pad_token_id": 1},
            "onnx",
        ),
    ],
)
def test_a_mixed_batch_gets_pefts_outputs(tmp_path, name, output, few, config, runtime):
    crowd = Crowd(tmp_path, name, output, few, **config)
    engine = crowd.engine(runtime)
    crowd.require_right(engine.run_rows(crowd.rows))
    assert crowd.passes == [len(ROWS)]
    crowd.require_right([engine.run_rows([one])[0] for one in crowd.rows])
    with using(crowd.rows[0].adapter):  # as a script's padded call
        padded = engine.run(stack([ROWS[0], ROWS[2]], crowd.signature))[output][0]
    np.testing.assert_allclose(padded[: len(crowd.expected[0])], crowd.expected[0], atol=1e-3)

    calls = []
    on_torch = TorchEngine(crowd.model, crowd.signature, lambda **inputs: calls.append(1) or crowd.model(**inputs))
    crowd.require_right(on_torch.run_rows(crowd.rows))
    assert len(calls) == 1 or "Deberta" in name  # whose adapted layers also read a table of distances


@pytest.fixture
def crowd(tmp_path):
    return Crowd(tmp_path, "BertForSequenceClassification", "logits", ["query", "value"])


def test_large_matrices_are_not_copied_for_every_row(crowd, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_INPUT_BYTES", 1)
    crowd.require_right(crowd.engine("onnx").run_rows(crowd.rows))
    assert len(crowd.passes) >= 4


def test_what_the_graph_has_no_input_for_runs_on_torch(crowd):
    base, options = crowd.folder / "base", {"task_type": "SEQ_CLS", "bias": "all", "modules_to_save": ["LayerNorm"]}
    folder = loras.train(base, crowd.folder / "norms", 4, **options)
    adapter, engine = crowd.load(folder), crowd.engine("onnx")
    crowd.rows[1], (crowd.expected[1],) = (
        AdaptedRow(ROWS[1], adapter),
        loras.outputs_of(base, folder, ROWS[1:2], "logits"),
    )
    crowd.require_right(engine.run_rows(crowd.rows))
    assert crowd.passes == [len(ROWS) - 1]
    assert str(engine.use_for(adapter)).startswith("torch, fp32, as the graph has no input for its bert.")
    crowd.require_right(TorchEngine(crowd.model, crowd.signature).run_rows(crowd.rows))


def test_an_adapter_that_rounding_would_change_runs_on_torch(crowd):
    from sagemaker_hf_inference.engines.compile.graphs.rounding import Rounding

    coarse = Rounding(None, 1 / 2, 128, 1e-12)  # five levels for a token
    engine = crowd.engine("onnx", [coarse, coarse, coarse, coarse])
    assert "int8 would change its answers" in engine.use_for(crowd.rows[0].adapter).note
    np.testing.assert_allclose(engine.run_rows(crowd.rows[:1])[0]["logits"], crowd.expected[0], atol=1e-3)


def test_the_compiler_would_notice_a_graph_that_misapplies_adapters(crowd):
    adaptable, original = crowd.engine("onnx")._graph, TorchEngine(crowd.model, crowd.signature)
    assert adaptable.trial(original, ROWS).holds_for("fp32")
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "_stacked", lambda matrices, rank, width: np.zeros((1, 1, rank, width), np.float32))
        assert not adaptable.trial(original, ROWS).holds_for("fp32")
