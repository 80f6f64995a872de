"""How int8 keeps a margin, and how `auto` comes to take the faster engine."""

import re

import numpy as np
import pytest
import torch

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines import select, timing
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.checking import agreement
from sagemaker_hf_inference.engines.checking.agreement import compare
from sagemaker_hf_inference.engines.checking.samples import Samples, as_row, text_rows
from sagemaker_hf_inference.engines.compile.graphs import rounding
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from tests.support import models

CALM = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.02}
TEXT = "None of the samples is this text."


def measured(fitted, unseen, weight, producer=""):
    seen = rounding.Activations(), rounding.Activations()
    for activations, tokens in zip(seen, (fitted, unseen), strict=True):
        activations.add(tokens)
    return rounding.measure(weight, *seen, producer)


@pytest.fixture
def factors():
    """Tokens to fit to, tokens to try on, and a weight."""
    return np.random.default_rng(0).standard_normal((3, 256, 256), np.float32)


def test_a_scale_is_static_unless_it_clips_tokens_that_it_has_not_seen(factors):
    assert next(rounding.plans([measured(*factors)]))[0].least_peak is None
    factors[1, :4] *= 5
    assert next(rounding.plans([measured(*factors)]))[0].least_peak is not None


@pytest.mark.parametrize("side", ["activations", "weight"])
def test_a_huge_channel_stays_in_fp32(factors, side):
    tokens, weight = np.maximum(factors[:2], 0), factors[2]
    huge, small = (tokens[..., 7], weight[7]) if side == "activations" else (weight[7], tokens[..., 7])
    huge *= 300
    small /= 100
    ways = measured(*tokens, weight, "Relu")
    (way,) = next(rounding.plans([ways]))
    assert 7 in way.outliers
    assert dict(ways)[way] < 0.02 < ways[0][1]


def test_without_vnni_no_pair_of_products_overflows_16_bits(factors, monkeypatch):
    monkeypatch.setattr(hardware, "has_exact_int8", lambda: False)
    small = rounding.Rounding(None, 1, 0).round_weight(factors[2, :255])[0].astype(int)
    pairs = np.stack([small[:-1:2], small[1::2]])
    assert 255 * pairs.clip(min=0).sum(0).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(0).min() >= -(2**15)
    assert np.abs(small).max(0).mean() > 80  # halving every weight would be safe too, but coarser


def test_signs_of_a_rare_fault_count_though_the_samples_pass(factors):
    tokens = factors[0] + 1
    tipped = np.concatenate([factors[1, :1], tokens[1:]])
    vectors = compare([{"last_hidden_state": tokens}], [{"last_hidden_state": tipped}])
    assert vectors.holds_for("int8")
    assert "one token" in vectors.risk_at("int8", reads_text=True)
    assert vectors.risk_at("int8", reads_text=False) is None
    labels = [compare([{"logits": np.array([0, 4.0])}], [{"logits": np.array([0, one])}]) for one in (3.7, 3.95)]
    assert [one.holds_for("int8") for one in labels] == [True, True]
    assert [one.risk_at("int8", reads_text=True) for one in labels] == [
        "the best logit's lead moves by 0.30 on average",
        None,
    ]


def test_timing_is_not_misled_by_a_machine_that_slows_down_or_stalls():
    now, calls = [0.0], [0]

    def taking(seconds):
        def call():
            calls[0] += 1
            now[0] += seconds * (3 if calls[0] > 8 else 1) + (0.5 if calls[0] == 6 else 0)

        return call

    first, second = timing.in_turns([taking(0.02), taking(0.01)], lambda: now[0])
    assert first / second == pytest.approx(2)


@pytest.mark.parametrize(("rate", "expected"), [(50, "onnx"), (110, "onnx"), (130, "openvino")])
def test_the_preferred_engine_is_kept_unless_another_clearly_wins(rate, expected):
    assert timing.fastest({"onnx": 100, "openvino": rate}) == expected


@pytest.fixture
def choose(tmp_path, monkeypatch):
    """Gives the engine for a tiny model, which is timed as a real one would be, once it agrees on another text."""
    monkeypatch.setattr(select, "_MIN_TIMED_WEIGHTS", 0)
    # These tests patch the compiler's child, so it must be a fork. With one thread, OpenVINO has none to lose in one.
    monkeypatch.setattr(select.Compiler, "_may_fork", True)
    tokenizer = models.tokenizer()

    def run(engine, precision, model=None, in_script=False):
        model, row = model or models.tiny("BertModel", **CALM), as_row(tokenizer(TEXT))
        expected = model(**tokenizer(TEXT, return_tensors="pt")).last_hidden_state[0].detach().numpy()
        options = EngineOptions(Choice(engine, precision), 1, tmp_path, 60, in_script=in_script)
        chosen = select.choose_engine(model, Samples(text_rows(tokenizer, model.config)[:24]), options)
        assert compare([{"last_hidden_state": expected}], chosen.run_rows([row])).holds_for(precision)
        return chosen

    return run


def slow_down(monkeypatch, name):
    run = RUNTIMES[name].run
    monkeypatch.setattr(RUNTIMES[name], "run", lambda *arguments: [run(*arguments) for _ in range(12)].pop())


@pytest.mark.slow
def test_auto_takes_the_faster_engine_and_keeps_the_verdict_for_this_processor(choose, monkeypatch, tmp_path, caplog):
    caplog.set_level("INFO")
    with monkeypatch.context() as patch:
        slow_down(patch, "onnx")
        engine = choose(None, "int8")
    assert re.search(r"Taking openvino\. .* \d+ on onnx and \d+ on openvino", caplog.text)
    (folder,) = (one for one in (tmp_path / "engines").iterdir() if one.is_dir())
    assert {file.name for file in folder.iterdir()} == {"engine.json", "model.onnx", "weights.bin", "reference.npz"}

    layers = engine._session._request.get_compiled_model().get_runtime_model().get_ops()
    facts = [{name: value.astype(str) for name, value in layer.get_rt_info().items()} for layer in layers]
    kinds = [(one["layerType"], one["runtimePrecision"]) for one in facts]
    assert kinds.count(("FullyConnected", "u8")) + kinds.count(("FullyConnected", "i8")) == 9
    assert "bf16" not in {precision for _, precision in kinds}

    slow_down(monkeypatch, "openvino")
    assert choose(None, "int8").name == "openvino"
    instructions = hardware.fast_instructions
    monkeypatch.setattr(hardware, "fast_instructions", lambda precision: [*instructions(precision), "other"])
    assert choose(None, "int8").name == "onnx"


@pytest.mark.slow
def test_an_engine_that_fails_its_check_cannot_win(choose, monkeypatch):
    run = RUNTIMES["openvino"].run
    monkeypatch.setattr(RUNTIMES["openvino"], "run", lambda *given: {k: -v for k, v in run(*given).items()})
    slow_down(monkeypatch, "onnx")
    assert choose(None, "int8").name == "onnx"


@pytest.mark.slow
def test_half_may_run_on_torch_unless_a_script_would_get_its_tensors(choose, monkeypatch):
    monkeypatch.setattr(hardware, "has_bf16", lambda: True)
    monkeypatch.setattr(timing, "fastest", lambda rates: list(rates)[-1])
    model = models.tiny("BertModel", **CALM)
    assert select.rivals(model, "half", EngineOptions(Choice(), 1, None, 1, in_script=True)) == []
    assert (str(choose(None, "half", model)), model.dtype) == ("torch, half", torch.bfloat16)


@pytest.mark.slow
def test_a_model_that_amplifies_errors_keeps_its_first_layers_in_fp32_or_is_refused(choose, monkeypatch, caplog):
    model = models.tiny("BertModel", **CALM)
    first = model.encoder.layer[0]
    for layer, factor in [(first.attention.self.query, 150), (first.attention.self.key, 150)]:
        layer.weight.data *= factor  # so that the slightest error turns a token's attention to another
    for layer in (first.attention.self.value, first.attention.output.dense):
        layer.weight.data *= 10
    choose("onnx", "int8", model)
    assert "2 of its 9 products stay in fp32" in caplog.text
    monkeypatch.setitem(agreement._COSINE, "int8", 1 - 1e-9)
    with pytest.raises(StartupError, match=r"differ from the original's .* though 6 of its 9 products stay in fp32"):
        choose("onnx", "int8")
