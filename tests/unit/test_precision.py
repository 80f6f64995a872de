"""Precisions, runtimes, and the ways in which a user's own model gets onto them."""

import copy

import numpy as np
import pytest
import torch

from sagemaker_hf_inference import accelerate
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.checking.samples import image_rows
from sagemaker_hf_inference.engines.substitutes import engine_of
from tests.support import every_task, models
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEXTS = ["A superb evening.", "The lift was broken, and the stairs were filthy from top to bottom."]
needs_bf16 = pytest.mark.skipif(not hardware.has_bf16(), reason="this processor has no bf16")


@pytest.mark.parametrize(
    ("asked", "engine"),
    [
        ({"ENGINE": "openvino"}, "openvino, fp32"),
        ({"ENGINE": "onnx", "PRECISION": "int8"}, "onnx, int8"),
        pytest.param({"ENGINE": "openvino", "PRECISION": "half"}, "openvino, half", marks=needs_bf16),
    ],
)
def test_embeddings_keep_their_promise(load, asked, engine):
    folder = models.from_hub(models.EMBEDDINGS)
    service = load(folder, **{f"SAGEMAKER_HF_{name}": value for name, value in asked.items()})
    assert service.description.engine.startswith(engine)
    vectors, original = (
        np.array(one.ask(TEXTS)["embeddings"]) for one in (service, load(folder, SAGEMAKER_HF_ENGINE="torch"))
    )
    assert (vectors * original).sum(1).min() > {"fp32": 0.99999, "half": 0.999, "int8": 0.98}[engine[-4:]]


def test_an_int8_score_does_not_depend_on_its_batch_mates(load):
    service = load(models.from_hub(models.SENTIMENT), SAGEMAKER_HF_ENGINE="onnx", SAGEMAKER_HF_PRECISION="int8")
    together = service.ask([*TEXTS, "WHAT?! " * 60], function_to_apply="none")
    assert together[:2] == close_to([service.ask(text, function_to_apply="none")[0] for text in TEXTS], 0.05)
    assert [answer["label"] for answer in together[:2]] == ["POSITIVE", "NEGATIVE"]


def test_int8_keeps_its_promise_on_inputs_unlike_those_that_set_its_scales(load):
    texts = ["!!!! ???? 12345 67890", "Привет, как дела?", "你好世界", ".", "def f(x): return x**2", "no " * 250]
    folder = models.from_hub(models.EMBEDDINGS)
    vectors, original = (
        np.array(load(folder, SAGEMAKER_HF_ENGINE="onnx", SAGEMAKER_HF_PRECISION=one).ask(texts)["embeddings"])
        for one in ("int8", "fp32")
    )
    assert (vectors * original).sum(1).min() > 0.98


def test_an_exported_graph_is_quantized_too(load, tmp_path):
    models.tiny("AlbertModel", tmp_path, hidden_size=64, initializer_range=0.02)
    assert load(tmp_path, SAGEMAKER_HF_PRECISION="int8").description.engine == "onnx, int8"


def test_half_without_bf16_says_so_and_runs_fp32(load, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(hardware, "has_bf16", lambda: False)
    models.tiny("BertModel", tmp_path)
    assert load(tmp_path, SAGEMAKER_HF_PRECISION="half").description.engine.startswith("onnx, fp32")
    assert "no bf16" in caplog.text


def test_half_on_torch_is_checked_and_cast(load, tmp_path, monkeypatch):
    """The way that a GPU takes."""
    monkeypatch.setattr(hardware, "has_bf16", lambda: True)
    models.tiny("BertModel", tmp_path, initializer_range=0.02)
    service = load(tmp_path, SAGEMAKER_HF_PRECISION="half", SAGEMAKER_HF_ENGINE="torch")
    assert (service.description.engine, service.pipeline.model.dtype) == ("torch, half", torch.bfloat16)
    assert len(service.ask(TEXTS)) == 2


def test_what_cannot_be_had_stops_start_up(load, tmp_path):
    models.tiny("GPT2LMHeadModel", tmp_path / "writer")
    with pytest.raises(StartupError, match="generates text"):
        load(tmp_path / "writer", SAGEMAKER_HF_PRECISION="int8")
    models.tiny("BertModel", tmp_path / "encoder")
    with pytest.raises(StartupError, match="onnx at fp32 or int8"):
        load(tmp_path / "encoder", SAGEMAKER_HF_PRECISION="int8", SAGEMAKER_HF_ENGINE="torch")


def test_the_users_samples_decide(load, tmp_path, caplog):
    caplog.set_level("INFO")
    models.tiny("BertForSequenceClassification", tmp_path)
    (tmp_path / "mine.csv").write_text("id,text\n1,One\n2,Two words\n3,And three words\n")
    load(tmp_path, SAGEMAKER_HF_SAMPLES=str(tmp_path / "mine.csv"))
    assert "3 of 3 labels the same" in caplog.text
    (tmp_path / "ids.jsonl").write_text('{"inputs": {"input_ids": [101, 2000, 102]}}\n{"inputs": "One"}\n')
    load(tmp_path, SAGEMAKER_HF_SAMPLES=str(tmp_path / "ids.jsonl"))
    assert "2 of 2 labels the same" in caplog.text
    (tmp_path / "mine.jsonl").write_text('{"inputs": 1}\n{"inputs": 2}\n')
    with pytest.raises(StartupError, match="sample does not fit"):
        load(tmp_path, SAGEMAKER_HF_SAMPLES=str(tmp_path / "mine.jsonl"))


@pytest.mark.parametrize("sample", ["A text.", {"text": "A text."}, {"inputs": "A text."}])
def test_samples_that_are_no_images_are_refused_with_the_fix(sample):
    with pytest.raises(StartupError, match="Give a folder"):
        image_rows(None, [sample])


def test_a_named_precision_leaves_a_diffusion_models_text_encoder_on_torch(load, tmp_path):
    every_task.diffusion(tmp_path)
    service = load(tmp_path, SAGEMAKER_HF_PRECISION="fp32")
    assert engine_of(service.pipeline.pipeline.text_encoder) is None


def test_accelerate_takes_a_sentence_transformer(load, monkeypatch):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(models.from_hub(models.EMBEDDINGS)))
    expected = model.encode(TEXTS)
    engine = engine_of(accelerate(model)[0].auto_model)
    calls, run = [], engine.inner.run_rows
    monkeypatch.setattr(engine.inner, "run_rows", lambda batch: calls.append(1) or run(batch))
    np.testing.assert_allclose(model.encode(TEXTS), expected, atol=1e-4)
    assert calls
    with pytest.raises(TypeError, match="holds none"):
        accelerate(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("way", ["parts", "accelerate(parts)"])
@pytest.mark.parametrize(("engine", "expected"), [("", None), ("auto", None), ("onnx", "onnx")])
def test_only_a_named_engine_takes_a_model_with_custom_layers(load, tmp_path, way, engine, expected):
    script = f"""
        import torch, transformers
        from sagemaker_hf_inference import accelerate
        class Own(torch.nn.Tanh): pass
        def load_fn(folder):
            parts = transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
            parts[0].pooler.activation = Own().eval()
            return {way}
        def predict_fn(data, parts): return 0
    """
    models.tiny("BertModel", tmp_path)
    model, _ = load(models.with_script(tmp_path, script), SAGEMAKER_HF_ENGINE=engine).pipeline
    assert getattr(engine_of(model), "name", None) == expected


def test_a_folder_with_only_onnx_is_served_as_it_is(load, tmp_path):
    model = models.tiny("BertForSequenceClassification", tmp_path / "original")
    models.save_as_onnx(copy.deepcopy(model), tmp_path / "original", tmp_path / "onnx")
    service, pair = load(tmp_path / "onnx"), {"text": TEXTS[0], "text_pair": TEXTS[1]}
    expected = load(tmp_path / "original", SAGEMAKER_HF_ENGINE="torch").ask([*TEXTS, pair])
    assert (service.description.engine, service.ask([*TEXTS, pair])) == ("onnx, fp32", close_to(expected))
    assert service.pipeline(TEXTS) == close_to(expected[:2])
