"""Which GPUs a worker gets, and what it does with one that is unusable or too small."""

import json

import pytest
import torch
import transformers

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.hardware import Gpu
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.workers.sizing import Machine, Placement, require_room, roomiest_first, size
from tests.support import models
from tests.support.fake_driver import nvidia_smi

GIB = 1024 * MIB
FOUR = tuple(Gpu(name, 16 * GIB, 16 * GIB) for name in "0123")


@pytest.mark.parametrize(
    ("visible", "found"),
    [(None, {"0": 1, "1": 2, "2": 3}), ("2,0", {"2": 3, "0": 1}), ("GPU-1a", {"GPU-1a": 2}), ("", {}), ("-1,0", {})],
)
def test_the_drivers_tool_lists_the_visible_gpus(tmp_path, visible, found):
    environ = nvidia_smi(tmp_path, [1, 2, 3]) | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
    assert hardware.gpus(environ) == tuple(Gpu(name, 16_000 * MIB, free * MIB) for name, free in found.items())


def test_device_files_show_a_gpu_whose_driver_does_not(tmp_path):
    for name in ("nvidia3", "nvidiactl"):
        (tmp_path / name).touch()
    assert (hardware.gpus({"PATH": ""}), hardware.gpus({"PATH": ""}, tmp_path)) == ((), (Gpu("0"),))


@pytest.mark.parametrize(
    ("gigabytes", "dtype", "settings", "expected"),
    [
        (1, "float32", {}, ["0", "1", "2", "3"]),
        (1, "float32", {"workers": 6}, ["0", "1", "2", "3", "0", "1"]),
        (1, "float32", {"workers": 2}, ["02", "13"]),
        (1, "float32", {"workers": 1, "multi_model": True}, ["0"]),
        (10, "float16", {}, ["0", "1", "2", "3"]),
        (10, "float16", {"precision": "fp32"}, ["0123"]),
        (20, "float16", {"workers": 2, "multi_model": True}, ["02", "13"]),
    ],
)
def test_each_workers_gpus(tmp_path, gigabytes, dtype, settings, expected):
    (tmp_path / "config.json").write_text(json.dumps({"dtype": dtype}))
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(gigabytes * GIB)
    sizing = size(LocalModel(str(tmp_path)), Settings(**settings), Machine(48, 200 * GIB, FOUR))
    assert ["".join(sizing.placement.of_worker(index)) for index in range(sizing.workers)] == expected


def test_a_model_that_is_still_loading_has_its_memory_already():
    loading = Placement((("0",), ("1",)), 10 * GIB)
    gpus = roomiest_first(FOUR, [Placement((("2",),), GIB)], [loading])
    assert [gpu.name for gpu in gpus] == ["3", "2", "0", "1"]
    require_room(Placement((("3",),), 10 * GIB), gpus)
    with pytest.raises(StartupError, match="10240 MiB on GPU 0, and 6144 MiB are free"):
        require_room(loading, gpus)


def test_a_gpu_that_torch_cannot_use_is_a_warning_or_the_end(load, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    folder = models.with_script(
        tmp_path,
        "def load_fn(folder, context): return context\ndef predict_fn(data, model): return model.system_properties",
    )
    with pytest.raises(StartupError, match=r"cannot use it.*InferenceAmiVersion"):
        load(folder, has_gpu=True, SAGEMAKER_HF_CPU_FALLBACK="false")
    assert load(folder, has_gpu=True).ask("Hello")["gpu_id"] is None
    assert "cannot use it, so the model runs on the CPU" in caplog.text


def test_a_script_that_leaves_the_gpu_idle_is_told(load, gpu, tmp_path, caplog):
    models.tiny("BertModel", tmp_path)
    script = "import transformers\nload_fn = lambda folder: transformers.pipeline('feature-extraction', folder)"
    load(models.with_script(tmp_path, script), has_gpu=True, SAGEMAKER_HF_ENGINE="torch")
    assert "The GPU is idle" in caplog.text


def test_a_large_model_is_spread_and_none_of_it_left_on_the_cpu(load, gpu, tmp_path, monkeypatch):
    """With no GPU for it, accelerate's own plan puts every layer on the CPU."""
    models.tiny("BertModel", tmp_path)
    asked, from_pretrained = [], transformers.PreTrainedModel.from_pretrained.__func__

    def noting(cls, *arguments, **keywords):
        asked.append(keywords.get("device_map"))
        return from_pretrained(cls, *arguments, **keywords)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(noting))
    gpu.count, gpu.memory = 2, 500 * MIB
    with pytest.raises(StartupError, match="does not fit in this worker's GPUs together"):
        load(tmp_path, has_gpu=True)
    assert asked == ["auto"]
