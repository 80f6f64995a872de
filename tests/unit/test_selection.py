"""Which files are the model: what `package` packs, and what is downloaded."""

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.contents import Selection, files_to_ship
from sagemaker_hf_inference.models.hub import files_to_load

MODEL = ["config.json", "model.safetensors", "tokenizer.json"]
TRAINING = ["checkpoint-500/model.safetensors", "checkpoint-500/optimizer.pt", "optimizer.pt", "rng_state_0.pth"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json"]


def shipped(folder, names, script="", **patterns):
    for name in [*names, *["code/inference.py"] * bool(script)]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(script)
    return sorted(set(files_to_ship(folder, None, [], Selection(**patterns))) - {"code/inference.py"})


def test_training_state_beside_a_final_model_is_left_out_and_named(tmp_path, caplog):
    assert shipped(tmp_path, MODEL + TRAINING) == MODEL
    assert "checkpoint-500/, optimizer.pt, rng_state_0.pth" in caplog.text


def test_without_a_final_model_a_checkpoint_may_be_the_model(tmp_path):
    assert shipped(tmp_path, TRAINING) == TRAINING


@pytest.mark.parametrize("script", ['load(f"{folder}/checkpoint-500")', 'max(folder.glob("checkpoint-*"))'])
def test_a_checkpoint_that_the_script_names_stays(tmp_path, script):
    assert "checkpoint-500/model.safetensors" in shipped(tmp_path, MODEL + TRAINING, script)


def test_patterns(tmp_path):
    names = [*MODEL, *TRAINING, "data/a.csv", "data/keep.csv", "b.csv", ".env"]
    kept = shipped(tmp_path, names, exclude=["*.csv"], include=["data/keep.csv", "optimizer.pt"])
    assert kept == sorted([*MODEL, "data/keep.csv", "optimizer.pt", "checkpoint-500/optimizer.pt"])
    assert shipped(tmp_path, names, exclude=["data/"]) == ["b.csv", *MODEL]
    with pytest.raises(StartupError, match="Secrets"):
        shipped(tmp_path, names, include=[".env"])


@pytest.mark.parametrize(
    ("loaded", "spare"),
    [
        (SHARDS, ["consolidated.safetensors", "original/consolidated.00.pth", "consolidated.00.pth"]),
        (["model.safetensors"], [*TRAINING, "last-checkpoint/model.safetensors", "fp8/model.safetensors"]),
        (["model.safetensors"], ["model.fp16.safetensors", "pytorch_model.fp32.bin", "open_clip_model.safetensors"]),
        (["model.fp16.safetensors"], []),
        (["neuron_config.json", "model.pt", "model.safetensors"], ["pytorch_model.bin"]),
        (["model.safetensors", *(f"sagemaker-hf-engines/a/{name}" for name in ("model.onnx", "weights.bin"))], []),
        (["weights-1.safetensors", "model.safetensors.index.json"], []),
        (["modules.json", "model.safetensors", "2_Dense/pytorch_model.bin"], ["pytorch_model.bin"]),
        (["model.safetensors", "alphabet.json", "language_model/5gram.bin"], []),
        (["adapter_config.json", "adapter_model.safetensors"], ["checkpoint-9/adapter_model.safetensors"]),
        (
            ["model_index.json", "unet/diffusion_pytorch_model.safetensors"],
            ["v1-5.safetensors", "unet/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin"],
        ),
    ],
)
def test_only_weights_that_are_loaded_are_downloaded(loaded, spare):
    assert files_to_load(["config.json", *loaded, *spare], has_torch=True) == ["config.json", *loaded]


def test_a_script_may_load_any_weights_by_name():
    names = ["model.safetensors", "head.pt", "small/model.safetensors"]
    assert files_to_load([*names, "optimizer.pt"], has_torch=True, for_own_code=True) == names
