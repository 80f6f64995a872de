import json
import pkgutil

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.files import gpu_bytes
from sagemaker_hf_inference.patches import registry, worker  # noqa: F401
from sagemaker_hf_inference.tasks.catalogue import infer_task
from sagemaker_hf_inference.tasks.spec import spec_of

pytestmark = pytest.mark.both_transformers


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("TapasForQuestionAnswering", {}, "table-question-answering"),
        ("GPT2LMHeadModel", {}, "text-generation"),
        ("MarianMTModel", {}, "text2text-generation"),
        (
            "BartForConditionalGeneration",
            {"README.md": "---\npipeline_tag: summarization\n---"},
            "text2text-generation",
        ),
        ("WhisperForConditionalGeneration", {}, "automatic-speech-recognition"),
        ("Wav2Vec2ForSequenceClassification", {}, "audio-classification"),
        ("MPNetForMaskedLM", {"modules.json": "[]"}, "sentence-embeddings"),
        ("Novel", {"README.md": "---\npipeline_tag: depth-estimation\n---"}, "depth-estimation"),
        ("", {"config.json": '{"pretrained_cfg": {}, "num_classes": 1000}'}, "image-classification"),
        ("", {"config.json": '{"pretrained_cfg": {}, "num_classes": 0}'}, "image-feature-extraction"),
        ("", {"model_index.json": "{}"}, "text-to-image"),
    ],
)
def test_the_task_follows_from_the_files(tmp_path, architecture, files, task):
    for name, text in {"config.json": json.dumps({"architectures": [architecture]}), **files}.items():
        (tmp_path / name).write_text(text)
    assert infer_task(tmp_path) == task


def test_an_unknown_architecture_asks_for_the_task(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForMultipleChoice"]}')
    with pytest.raises(StartupError, match="HF_TASK"):
        infer_task(tmp_path)


def test_every_installed_task_that_reads_files_is_kept_from_opening_paths():
    registry.install(registry.Scope.ALWAYS)
    from transformers import pipelines

    for task in pipelines.get_supported_tasks():
        entry = pipelines.check_task("translation_en_to_de" if task == "translation" else task)[1]
        kind = pkgutil.resolve_name(entry["impl"]) if isinstance(entry["impl"], str) else entry["impl"]
        reads_files = entry.get("type", "text") != "text" or "image" in task or "visual" in task
        if reads_files and task not in ("feature-extraction", "text-to-audio", "text-to-speech"):
            spec = spec_of(object.__new__(kind))
            assert all(one.takes_files for one in (spec.task_class, spec.batched_class) if one), task


@pytest.mark.parametrize("text", ['["spam", "ham"]', '{"threshold": 0.5}  // tuned'])
def test_a_scripts_own_config_does_not_stop_the_estimate_of_gpu_memory(tmp_path, text):
    without = gpu_bytes(tmp_path, None)
    (tmp_path / "config.json").write_text(text)
    assert gpu_bytes(tmp_path, None) == without
