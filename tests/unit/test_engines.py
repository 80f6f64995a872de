import copy
import os
import subprocess
import sys
import time
from functools import partial
from typing import get_args

import numpy as np
import pytest
import torch

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import EngineName, Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.base import CompileError, Engine, stack
from sagemaker_hf_inference.engines.checking.samples import Samples, as_row, text_rows
from sagemaker_hf_inference.engines.compile.graphs import writers
from sagemaker_hf_inference.engines.compile.subprocesses import run_in_child
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine
from sagemaker_hf_inference.engines.substitutes import engine_of, take_uses
from sagemaker_hf_inference.patches.engines.acceleration import install
from tests.support import models

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

HEADS = ["ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM", "Model"]
BART = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "init_std": 0.3,
    "eos_token_id": 102,
}
MODERN = {"num_hidden_layers": 3, "local_attention": 8, "cls_token_id": 101, "sep_token_id": 102}
MODERN |= {"bos_token_id": 101, "eos_token_id": 102}
V3 = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "share_att_key": True}
V3 |= {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "type_vocab_size": 0, "pooler_hidden_size": 32}
V2 = V3 | {"conv_kernel_size": 3, "conv_act": "gelu"}
CONFIGS = {"Bart": BART, "ModernBert": MODERN, "DebertaV2": V3}
TEXTS = ["Short.", "A rather longer text than the one before it, by some way.", "One between the two."]


@pytest.fixture(scope="module")
def tokenizer():
    return models.tokenizer()


@pytest.fixture
def choose(tmp_path, tokenizer):
    def run(model, engine=None, **options):
        samples = Samples(text_rows(tokenizer, model.config))
        options = EngineOptions(Choice(engine), 2, tmp_path, timeout=120, **options)
        return install(model, choose_engine(model, samples, options), options)

    return run


def assert_same_answers(engine: Engine, original, tokenizer):
    rows = [as_row(tokenizer(text, "And its pair.")) for text in TEXTS]
    for row, outputs in zip(rows, engine.run_rows(rows), strict=True):
        expected = original(**{name: torch.tensor(row[name])[None] for name in engine.signature.inputs})
        assert outputs
        for name, values in outputs.items():
            np.testing.assert_allclose(values, expected[name][0].detach(), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        family + head
        for family in ("Bert", "DistilBert", "Roberta", "Electra", "MPNet", "ModernBert", "DebertaV2")
        for head in HEADS
    ]
    + ["XLMRobertaForSequenceClassification", "CamembertModel", "BartForSequenceClassification"],
)
def test_listed_architectures_run_without_padding(choose, tokenizer, name):
    original = models.tiny(name, **CONFIGS.get(name.partition("For")[0].removesuffix("Model"), {}))
    engine = choose(copy.deepcopy(original), engine="onnx")
    assert engine.skips_padding
    assert_same_answers(engine, original, tokenizer)


@pytest.mark.parametrize("engine", ["onnx", "openvino"])
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("MPNetModel", {"pad_token_id": 1}),
        ("ModernBertModel", MODERN),
        ("ModernBertForSequenceClassification", MODERN | {"classifier_pooling": "mean", "norm_bias": True}),
        ("DebertaV2Model", V2),
        ("DebertaV2ForSequenceClassification", V3),
        ("DebertaV2Model", V3 | {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 20}),
        ("DebertaV2Model", V2 | {"pos_att_type": ["c2p"], "position_biased_input": True, "type_vocab_size": 2}),
    ],
)
def test_relative_positions_hold_past_the_checked_lengths_and_under_any_mask(choose, name, config, engine):
    model, original = (models.tiny(name, **config, max_position_embeddings=700) for _ in "ab")
    assert choose(model, engine=engine).skips_padding
    ids = torch.randint(1000, 2000, (4, 600), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[1, 50:] = mask[2, :7] = mask[3, 10:13] = 0
    ids[mask == 0] = model.config.pad_token_id
    with torch.no_grad():
        for rows in ([0], [0, 1], [2, 3]):
            actual, expected = (one(ids[rows], attention_mask=mask[rows])[0] + 0 for one in (model, original))
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_another_architecture_is_exported(choose, tokenizer):
    original = models.tiny("AlbertForSequenceClassification")
    engine = choose(copy.deepcopy(original), engine="onnx")
    assert (engine.name, engine.skips_padding) == ("onnx", False)
    assert_same_answers(engine, original, tokenizer)


@pytest.mark.parametrize("tokens", [1, 130])
def test_samples_may_all_have_the_least_or_the_most_tokens_that_the_model_reads(tokens):
    row = {"input_ids": np.full(tokens, 2000), "attention_mask": np.ones(tokens, np.int64)}
    signature = eager_engine(models.tiny("BertModel"), [row, row]).signature
    assert (signature.per_token, signature.batching) == (["last_hidden_state"], "any")


def test_a_model_that_padding_would_change_is_never_padded(choose):
    assert choose(models.tiny("FNetModel"), engine="torch").signature.batching == "equal"
    assert (
        choose(models.tiny("GPT2ForSequenceClassification", pad_token_id=None), engine="torch").signature.batching
        == "none"
    )


def test_the_cache_serves_only_the_same_weights(choose, tmp_path, tokenizer, caplog):
    caplog.set_level("INFO")
    for _ in range(2):
        choose(models.tiny("BertModel"))
    assert caplog.text.count("Compiled in") == 1
    other = models.tiny("BertModel")
    other.embeddings.word_embeddings.weight.data[20000, 3] += 1  # a word in none of the samples
    choose(other)
    assert caplog.text.count("Compiled in") == 2


def test_a_damaged_cache_is_compiled_again(choose, tmp_path, tokenizer):
    choose(models.tiny("BertModel"))
    (weights,) = tmp_path.rglob("weights.bin")
    size = weights.stat().st_size
    weights.unlink()
    weights.write_bytes(bytes(size))
    assert_same_answers(choose(models.tiny("BertModel")), models.tiny("BertModel"), tokenizer)


def test_an_engine_with_other_answers_is_not_used(choose, monkeypatch, caplog):
    monkeypatch.setattr(writers, "WRITERS", (writers.write_packed,))
    model = models.tiny("BertForSequenceClassification")
    model.classifier.register_forward_hook(lambda module, inputs, output: -output)
    assert choose(model).name == "torch"
    assert "answers differ" in caplog.text
    with pytest.raises(StartupError, match="answers differ"):
        choose(model, engine="onnx")


def test_a_slow_compile_falls_back(choose, monkeypatch, caplog):
    monkeypatch.setattr(writers, "WRITERS", (lambda *_: time.sleep(60),))
    assert choose(models.tiny("BertModel"), compile_timeout=1).name == "torch"
    assert "took more than 1 s, which SAGEMAKER_HF_COMPILE_TIMEOUT raises" in caplog.text


@pytest.mark.parametrize("name", ["BertModel", "RobertaModel"])
def test_the_models_own_calls_run_on_the_engine_padded_places_included(choose, tokenizer, name):
    model, original = models.tiny(name), models.tiny(name)
    engine = choose(model)
    batch = {k: torch.tensor(v) for k, v in stack([as_row(tokenizer(t)) for t in TEXTS], engine.signature).items()}
    take_uses()
    outputs = model(**batch)
    assert [use.name for use in take_uses()] == ["onnx"]
    torch.testing.assert_close(outputs.last_hidden_state, original(**batch).last_hidden_state, atol=1e-3, rtol=0)
    torch.testing.assert_close(model(batch["input_ids"])[1], original(batch["input_ids"])[1], atol=1e-3, rtol=0)


def test_calls_that_the_engine_cannot_honour_run_on_the_original(choose, tokenizer):
    model, batch = models.tiny("BertModel"), tokenizer(TEXTS[0], return_tensors="pt")
    choose(model)
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 3
    assert engine_of(model)

    seen = []
    with model.encoder.layer[0].register_forward_hook(lambda *_: seen.append(1)):
        model(**batch)
    assert seen

    with torch.no_grad():
        model.pooler.dense.weight.zero_()
        model.pooler.dense.bias.zero_()
    assert not model(**batch).pooler_output.any()


@pytest.fixture
def cuda_has_started(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))


def test_once_cuda_has_started_compiling_needs_no_fork(choose, tokenizer, cuda_has_started):
    engine = choose(models.tiny("BertModel"), engine="onnx")
    assert engine.name == "onnx"
    assert_same_answers(engine, models.tiny("BertModel"), tokenizer)


def test_and_what_cannot_be_copied_or_is_too_slow_says_so(choose, cuda_has_started):
    model = models.tiny("BertModel")
    model.extra = lambda: None
    with pytest.raises(StartupError, match="cannot be copied"):
        choose(model, engine="onnx")
    with pytest.raises(CompileError, match="more than 1 s"):
        run_in_child(partial(time.sleep, 60), 1)


def test_an_engine_asked_for_by_name_has_a_time_limit_too(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(writers, "WRITERS", (lambda *_: time.sleep(60),))
    model = models.tiny("BertModel")
    with pytest.raises(StartupError, match="took more than 2 s"):
        choose_engine(model, Samples(text_rows(tokenizer, model.config)), EngineOptions(Choice("onnx"), 2, tmp_path, 2))


def test_the_flag_offers_the_engines_of_the_table():
    assert set(get_args(EngineName)) == {"auto", *(entry.engine for entry in select.ENGINES)}


NOTE = {"engine": "onnx", "precision": "int8"}


@pytest.mark.parametrize(
    ("flags", "stored", "expected"),
    [
        ({}, None, Choice()),
        ({"engine": "auto"}, None, Choice()),
        ({}, NOTE, Choice("onnx", "int8")),
        ({"engine": "auto", "precision": "int8"}, NOTE, Choice("onnx", "int8")),
        ({"precision": "fp32"}, NOTE, Choice(None, "fp32")),
        ({"engine": "torch"}, NOTE, Choice("torch", None)),
        ({}, {**NOTE, "measured_on": hardware.fast_instructions("int8")}, Choice("onnx", "int8")),
        ({}, {**NOTE, "measured_on": ["other"]}, Choice(None, "int8")),
        ({"engine": "onnx"}, {**NOTE, "measured_on": ["other"]}, Choice("onnx", "int8")),
    ],
)
def test_an_optimized_folder_stands_in_for_flags_left_out(flags, stored, expected):
    assert select.resolve(Settings(**flags), stored) == expected


def test_a_signal_is_still_handled_after_openvino_sessions_have_been_freed(tmp_path):
    import onnx

    header = '<ir_version: 8, opset_import: ["": 17]>'
    onnx.save(
        onnx.parser.parse_model(header + "same (float[n] x) => (float[n] y) { y = Relu(x) }"), tmp_path / "g.onnx"
    )
    program = """
import signal
from sagemaker_hf_inference.engines.backends.onnx import OpenVinoSession
first, second = (OpenVinoSession("g.onnx", "fp32", 1) for _ in range(2))
del first, second
signal.signal(signal.SIGINT, lambda *_: print("handled"))
signal.raise_signal(signal.SIGINT)
"""
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "handled\n"), ended.stderr
