"""Which of a Hub repository's files to download: its small ones, and the weights that will be loaded."""

import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath

from sagemaker_hf_inference.models.selection import is_checkpoint, is_training_state

_SAFETENSORS = ("*.safetensors", "*.safetensors.index*.json")
_PICKLES = ("*pytorch_model*.bin", "*pytorch_model*.bin.index*.json", "adapter_model.bin")
_TENSORFLOW = ("tf_model*",)
_ONNX = ("*.onnx", "*.onnx_data", "*.onnx.data")
_OTHER_WEIGHTS = ("*.pt", "*.pth", "*.bin", "*.h5", "*.keras", "*.npz", "*.pdparams", "*.engine", "*.pte")
_NEVER_LOADED = ("flax_model*", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.gguf", "*.ckpt*", "*.tar.gz", "*.nemo")
_PART_FOLDERS = ("base", "language_model")  # of an adapter, and of a CTC speech model
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")
# The names that transformers, diffusers and peft look for, with a shard's number and a variant such as fp16.
_USUAL_NAME = re.compile(
    r"(?:model|(?:diffusion_)?pytorch_model|tf_model|adapter_model)(?:\.safetensors(?=-))?(?:[-_]\d+-of-\d+)?"
    r"(?:\.(?!safetensors|bin|h5)(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin|h5)"
    r"(?:\.index(?:\.(?P<of_index>\w+))?\.json)?"
)


def files_to_load(names: Sequence[str], *, has_torch: bool, for_own_code: bool = False) -> list[str]:
    """All but the weights that would never be loaded. Code of the user's or the model's may load any by name."""
    paths = [PurePosixPath(name) for name in names]
    formats = [_SAFETENSORS, _PICKLES, _TENSORFLOW] if has_torch else [_TENSORFLOW, _SAFETENSORS, _PICKLES]
    formats.append(_ONNX)
    usable = [path for path in paths if path.parts[0] not in _EXPORT_FOLDERS and not _matches(path, _NEVER_LOADED)]
    usable = [path for path in usable if not is_training_state(path.name)]
    if not for_own_code and "neuron_config.json" not in names:  # such a decoder's graph is model.pt
        usable = _without_spare_weights(usable, has_parts=bool({"modules.json", "model_index.json"} & set(names)))

    def best_format(folder: PurePosixPath) -> tuple[str, ...] | None:
        return next((kind for kind in formats if any(p.parent == folder and _matches(p, kind) for p in usable)), None)

    # Chosen folder by folder: the parts of a diffusers or sentence-transformers model differ in format.
    best = {folder: best_format(folder) for folder in {path.parent for path in usable}}
    kept = [p for p in usable if all(kind == best[p.parent] or not _matches(p, kind) for kind in formats)]
    if "model_index.json" in names:
        # Its parts lie in folders; the weights at the top and the variants are copies of them.
        kept = [p for p in _without_variants(kept) if not (_matches(p, _SAFETENSORS) and len(p.parts) == 1)]
    if not any(best.values()):
        kept += [p for p in paths if p.parts[0] == "onnx" and p.name.partition(".")[0] == "model"]
    return [str(path) for path in kept]


def _without_spare_weights(paths: list[PurePosixPath], *, has_parts: bool) -> list[PurePosixPath]:
    """Leave out checkpoints, variants, and whatever other weights lie beside or below those of the usual names."""
    paths = _without_variants([path for path in paths if not any(map(is_checkpoint, path.parts[:-1]))])
    # An index may name its shards as it likes, so it counts only with shards of the usual names.
    complete = {path.parent for path in paths if _USUAL_NAME.fullmatch(path.name) and path.suffix != ".json"}

    def is_spare(path: PurePosixPath) -> bool:
        if not _matches(path, (*_SAFETENSORS, *_PICKLES, *_TENSORFLOW, *_ONNX, *_OTHER_WEIGHTS)):
            return False
        if len(path.parts) > 1 and path.parts[0] not in _PART_FOLDERS and not has_parts:
            return PurePosixPath() in complete
        return path.parent in complete and not _USUAL_NAME.fullmatch(path.name)

    return [path for path in paths if not is_spare(path)]


def _without_variants(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    found = {path: match.lastgroup for path in paths if (match := _USUAL_NAME.fullmatch(path.name))}
    plain = {path.parent for path, variant in found.items() if not variant}
    return [path for path in paths if not (found.get(path) and path.parent in plain)]


def _matches(path: PurePosixPath, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)
