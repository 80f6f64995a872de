"""Text, pictures and sound through the real optimum-neuron, with the answers that the CPU gives."""

import json
import os
import shutil

import pytest
import transformers

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from tests.support import fake_neuron_sdk, models
from tests.support.every_task import CASES, IMAGE, seeing
from tests.support.media import in_base64, tone
from tests.support.services import close_to

SHAPE = {"HF_OPTIMUM_BATCH_SIZE": "3", "HF_OPTIMUM_SEQUENCE_LENGTH": "24"}
TEXTS = ["Hi.", "A second text.", "The third one is a little longer.", "Four", "word " * 50]
TEXT_TASKS = [
    *("text-classification", "zero-shot-classification", "token-classification", "question-answering", "fill-mask"),
    *("feature-extraction", "sentence-embeddings", "text-ranking"),
]


def export(source, target, task, library="transformers", **shapes):
    """What `optimum-cli export neuron` runs."""
    from optimum.exporters.neuron import main_export

    flags = {"auto_cast": None, "auto_cast_type": None, "instance_type": "inf2"}
    options = {"disable_neuron_cache": True, "do_validation": False, "library_name": library}
    main_export(str(source), target, flags, task=task, **options, **shapes)
    return target


@pytest.mark.parametrize("task", [*TEXT_TASKS, "image-classification"])
def test_a_task_is_compiled_at_start_up(load, on_cpu, tmp_path, task):
    case = CASES[task]
    case.save(tmp_path)
    service = load(tmp_path, HF_TASK=task, **SHAPE)
    assert service.description.engine in ("neuron, fp32, 3 x 24 tokens", "neuron, fp32, 3 pictures")
    expected = on_cpu(tmp_path, HF_TASK=task).ask(case.inputs, **case.parameters)
    assert service.ask(case.inputs, **case.parameters) == close_to(expected)


def test_batches_are_padded_and_long_texts_fitted(load, on_cpu, tmp_path, compiled):
    models.tiny("BertForSequenceClassification", tmp_path)
    service = load(tmp_path, **SHAPE)
    for way in ({"truncation": True}, {"long_text": "mean"}):
        assert service.ask(TEXTS, **way) == close_to(on_cpu(tmp_path).ask(TEXTS, max_length=24, **way))
    assert "the model reads 24" in service.refusal(TEXTS[-1])
    assert load(tmp_path, SAGEMAKER_HF_PRECISION="half", **SHAPE).description.engine.startswith("neuron, half")
    assert ["--auto-cast none" in compiled[0], "--auto-cast-type bf16" in compiled[1]] == [True, True]
    with pytest.raises(StartupError, match="HF_OPTIMUM_SEQUENCE_LENGTH, in tokens"):
        load(tmp_path)


def test_a_graph_with_other_answers_stops_start_up(load, tmp_path, monkeypatch):
    models.tiny("BertForSequenceClassification", tmp_path)
    forward = fake_neuron_sdk.OneShape.forward
    monkeypatch.setattr(fake_neuron_sdk.OneShape, "forward", lambda self, ids, *rest: forward(self, ids // 2, *rest))
    with pytest.raises(StartupError, match="answers differ"):
        load(tmp_path, **SHAPE)


def test_an_exported_model_brings_its_own_shape(load, on_cpu, tmp_path):
    models.tiny("BertForTokenClassification", tmp_path / "original")
    service = load(
        export(tmp_path / "original", tmp_path / "out", "token-classification", batch_size=2, sequence_length=16)
    )
    assert service.ask(TEXTS[:3]) == close_to(on_cpu(tmp_path / "original").ask(TEXTS[:3]))
    assert len(service.ask(TEXTS[-1])) == 50


def test_a_sentence_transformers_export_keeps_its_pooling(load, on_cpu, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers import models as modules

    models.tiny("BertModel", tmp_path / "encoder")
    parts = [modules.Transformer(str(tmp_path / "encoder")), modules.Pooling(32, "cls"), modules.Dense(32, 8)]
    (original := SentenceTransformer(modules=[*parts, modules.Normalize()], prompts={"query": "Find: "})).save(
        str(tmp_path / "original")
    )
    shapes = {"batch_size": 2, "sequence_length": 16}
    service = load(
        export(tmp_path / "original", tmp_path / "out", "feature-extraction", "sentence_transformers", **shapes)
    )
    assert (service.task.width({}), service.ask(TEXTS[:3])) == (8, {"embeddings": close_to(original.encode(TEXTS[:3]))})
    assert load(tmp_path / "original", **SHAPE).ask(TEXTS[:3]) == close_to(service.ask(TEXTS[:3]))
    for name in ("model.safetensors", "config.json"):
        (tmp_path / "original" / name).unlink()
    shutil.copytree(tmp_path / "original", tmp_path / "out", dirs_exist_ok=True)
    with_prompt = load(tmp_path / "out").ask(TEXTS[:1], prompt_name="query")
    assert with_prompt == {"embeddings": close_to(original.encode(TEXTS[:1], prompt_name="query"))}


def test_pictures_are_segmented(load, on_cpu, tmp_path):
    sizes = {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "aspp_out_channels": 8, "image_size": 32}
    seeing("MobileViTForSemanticSegmentation", "SegformerImageProcessor", **sizes)(tmp_path)
    assert load(tmp_path).ask(IMAGE) == on_cpu(tmp_path).ask(IMAGE)


def test_a_recording_of_any_length_has_the_scores_of_the_cpu(load, on_cpu, tmp_path):
    models.tiny("ASTForAudioClassification", max_length=64, num_mel_bins=32).save_pretrained(tmp_path)
    transformers.ASTFeatureExtractor(max_length=64, num_mel_bins=32).save_pretrained(tmp_path)
    service, original = load(tmp_path), on_cpu(tmp_path)
    for sound in (in_base64(tone(seconds=seconds)) for seconds in (0.2, 2)):
        assert service.ask(sound) == close_to(original.ask(sound))


def test_compiling_leaves_nothing_in_the_models_folder(load, tmp_path):
    CASES["text-classification"].save(tmp_path)
    before = set(tmp_path.iterdir())
    load(tmp_path, **SHAPE)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"model_index.json": {}}, "The task text-to-image, which is none of"),
        ({"config.json": {"architectures": ["T5ForConditionalGeneration"]}}, "The task text2text-generation"),
        ({"config.json": {"architectures": ["WhisperForConditionalGeneration"]}}, "The task automatic-speech-rec"),
        ({"config.json": {"architectures": ["Wav2Vec2ForCTC"]}}, "The task automatic-speech-recognition"),
        ({"config.json": {"architectures": ["Wav2Vec2ForSequenceClassification"]}}, "no ASTForAudioClassification"),
        ({"config.json": {"architectures": ["BertModel"]}, "model.onnx": {}}, "without PyTorch weights"),
        (
            {"config.json": {}, "model.safetensors": {}, "modules.json": [{"type": "own.Module", "path": ""}]},
            "its modules are own.Module",
        ),
    ],
)
def test_what_would_run_on_the_hosts_cpu_stops_start_up(load, tmp_path, files, reason):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(StartupError, match=f"{reason}.*SAGEMAKER_HF_ENGINE=torch"):
        load(tmp_path, **SHAPE)


def test_a_script_may_return_optimums_pipeline_and_is_told_if_it_does_not(load, on_cpu, tmp_path, caplog):
    models.tiny("BertForSequenceClassification", original := tmp_path / "original")
    folder = export(original, tmp_path / "out", "text-classification", batch_size=1, sequence_length=16)
    script = "from {} import pipeline\ndef load_fn(folder): return pipeline('text-classification', folder)"
    service = load(models.with_script(folder, script.format("optimum.neuron")))
    assert (service.ask(TEXTS[1]), "idle" in caplog.text) == (close_to(on_cpu(original).ask(TEXTS[1])), False)
    on_cpu(models.with_script(original, script.format("transformers")))
    assert "The NeuronCores are idle" in caplog.text


@pytest.mark.parametrize("visible", ["0-3", "0,1,2,3"])
def test_optimum_neuron_counts_a_workers_cores(monkeypatch, visible):
    from optimum.neuron.utils.system import get_available_cores

    monkeypatch.setattr(os, "environ", {})
    libraries.claim_neuron_cores(2, 1, Settings.read({"NEURON_RT_VISIBLE_CORES": visible}).neuron_cores)
    assert (os.environ["NEURON_RT_VISIBLE_CORES"], get_available_cores()) == ("2-3", 2)
