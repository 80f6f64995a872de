"""Download a Hub model: its small files, and one set of weights."""

import logging
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download

from sagemaker_hf_inference.core.disk import bytes_in
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.contents import CHECKPOINT, ENGINES, TRAINING_STATE

logger = logging.getLogger(__name__)

_FILES_AT_ONCE = 8
_SAFETENSORS = ("*.safetensors", "*.safetensors.index*.json")
_PICKLES = ("*pytorch_model*.bin", "*pytorch_model*.bin.index*.json", "adapter_model.bin")
_TENSORFLOW = ("tf_model*",)
_ONNX = ("*.onnx", "*.onnx_data", "*.onnx.data")
_OTHER_WEIGHTS = ("*.pt", "*.pth", "*.bin", "*.h5", "*.keras", "*.npz", "*.pdparams", "*.engine", "*.pte")
_NEVER_LOADED = ("flax_model*", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.gguf", "*.ckpt*", "*.tar.gz", "*.nemo")
_PART_FOLDERS = ("base", "adapters", "language_model")  # the first of an adapter, the last of a CTC speech model
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")
# The names that transformers, diffusers and peft look for, with a shard's number and a variant such as fp16.
_USUAL_NAME = re.compile(
    r"(?:model|(?:diffusion_)?pytorch_model|tf_model|adapter_model)(?:\.safetensors(?=-))?(?:[-_]\d+-of-\d+)?"
    r"(?:\.(?!safetensors|bin|h5)(?P<variant>\w+))?(?:-\d+-of-\d+)?\.(?:safetensors|bin|h5)"
    r"(?:\.index(?:\.(?P<of_index>\w+))?\.json)?"
)


def download(model_id: str, settings: Settings, *, for_script: bool = False) -> Path:
    where = {"repo_id": model_id, "revision": settings.revision, "token": settings.hub_token}
    try:
        info = HfApi().model_info(**where, files_metadata=True)
        names, for_own_code = [file.rfilename for file in info.siblings], for_script or settings.trust_remote_code
        wanted = files_to_load(names, has_torch=find_spec("torch") is not None, for_own_code=for_own_code)
        if not wanted:
            raise StartupError(f"{model_id} has no model files on the Hub. Check the name and HF_MODEL_REVISION.", 404)
        folder = _in_cache(model_id) / "snapshots" / info.sha
        if missing := [name for name in wanted if not (folder / name).is_file()]:
            size = sum(file.size or 0 for file in info.siblings if file.rfilename in missing)
            with announced(f"Downloading {model_id} from the Hub", _download_status(model_id, size)):
                _fetch(model_id, missing, info.sha, settings)
        return folder
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model_id} has no revision {settings.revision!r}. Correct HF_MODEL_REVISION.") from None
    except errors.GatedRepoError:
        raise StartupError(f"{model_id} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except errors.HFValidationError as error:
        raise StartupError(f"{model_id} is neither a local folder nor a Hub id. {error}", 404) from None
    except _transfer_errors() as error:
        if is_disk_error(error):
            raise StartupError(
                f"{model_id} cannot be stored in {constants.HF_HUB_CACHE}: {error}. "
                "Make room there, or name another folder in HF_HUB_CACHE.",
                507,
            ) from None
        reason = str(error).strip().partition("\n")[0].removesuffix(": None.") or type(error).__name__
    try:
        folder = Path(snapshot_download(**where, local_files_only=True, allow_patterns=["config.json"]))
    except (OSError, ValueError):
        raise StartupError(
            f"{model_id} is not a local folder, and the Hub did not give it ({reason}). "
            "Check the spelling and the network; a private model needs HF_TOKEN.",
            404,
        ) from None
    logger.warning("The Hub did not answer (%s); using the copy of %s in the cache", reason, model_id)
    return folder


def _fetch(model_id: str, names: list[str], commit: str, settings: Settings) -> None:
    """Download files of the commit that was listed.

    `snapshot_download` would look the branch up again, and list it by a call that some mirrors of the Hub lack.
    """
    one_file = partial(hf_hub_download, model_id, revision=commit, token=settings.hub_token)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(one_file, names))
    if settings.revision != commit:  # by this the cache finds the copy when the Hub does not answer
        reference = _in_cache(model_id) / "refs" / (settings.revision or constants.DEFAULT_REVISION)
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)


def _download_status(model_id: str, size: int) -> Callable[[], str]:
    """A function that says how far a download has come, by the growth of its folder. Some mirrors give no `size`."""
    blobs = _in_cache(model_id) / "blobs"
    before = bytes_in(blobs)
    return lambda: f"{(bytes_in(blobs) - before) / 1e6:.0f}" + (f" of {size / 1e6:.0f} MB" if size else " MB")


def _in_cache(model_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *model_id.split("/")])).absolute()


def _transfer_errors() -> tuple[type[Exception], ...]:
    """OSError, and the error of the HTTP library that this version of huggingface_hub uses."""
    return OSError, *(library.HTTPError for name in ("httpx", "httpx2") if (library := sys.modules.get(name)))


def files_to_load(names: Sequence[str], *, has_torch: bool, for_own_code: bool = False) -> list[str]:
    """All but the weights that would never be loaded. Code of the user's or the model's may load any by name."""
    engines = [name for name in names if name.startswith(f"{ENGINES}/")]
    paths = [PurePosixPath(name) for name in names if name not in engines]
    formats = [_SAFETENSORS, _PICKLES, _TENSORFLOW] if has_torch else [_TENSORFLOW, _SAFETENSORS, _PICKLES]
    formats.append(_ONNX)
    usable = [path for path in paths if path.parts[0] not in _EXPORT_FOLDERS and not _matches(path, _NEVER_LOADED)]
    usable = [path for path in usable if not TRAINING_STATE.fullmatch(path.name)]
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
    return [*map(str, kept), *engines]


def _without_spare_weights(paths: list[PurePosixPath], *, has_parts: bool) -> list[PurePosixPath]:
    """Leave out checkpoints, variants, and whatever other weights lie beside or below those of the usual names."""
    paths = _without_variants([path for path in paths if not any(map(CHECKPOINT.fullmatch, path.parts[:-1]))])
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
