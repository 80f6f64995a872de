"""Download a Hub model: its small files, and one set of weights."""

import glob
import logging
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, constants, errors, snapshot_download, try_to_load_from_cache

from sagemaker_hf_inference.errors import StartupError, is_disk_error
from sagemaker_hf_inference.settings import Settings

logger = logging.getLogger(__name__)

_SAFETENSORS = ("*.safetensors", "*.safetensors.index*.json")
_PICKLES = ("*pytorch_model*.bin", "*pytorch_model*.bin.index*.json", "adapter_model.bin")
_TENSORFLOW = ("tf_model*",)
_ONNX = ("*.onnx", "*.onnx_data", "*.onnx.data")
_NEVER_LOADED = ("flax_model*", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel", "*.gguf", "*.ckpt*", "*.tar.gz", "*.nemo")
_EXPORT_FOLDERS = ("onnx", "openvino", "coreml", "original", "runs")


def download(model_id: str, settings: Settings) -> Path:
    where = {"repo_id": model_id, "revision": settings.revision, "token": settings.hub_token}
    try:
        info = HfApi().model_info(**where)
        wanted = files_to_load([file.rfilename for file in info.siblings], has_torch=find_spec("torch") is not None)
        cached = [try_to_load_from_cache(model_id, name, revision=info.sha) for name in wanted]
        if cached and all(isinstance(path, str) for path in cached):
            return Path(cached[0]).parents[wanted[0].count("/")]
        logger.info("Fetching %s from the Hub", model_id)
        return Path(snapshot_download(**where, allow_patterns=[glob.escape(name) for name in wanted]))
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
                "Make room there, or name another folder in HF_HOME.",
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


def _transfer_errors() -> tuple[type[Exception], ...]:
    """OSError, and the error of the HTTP library that this version of huggingface_hub uses."""
    return OSError, *(library.HTTPError for name in ("httpx", "httpx2") if (library := sys.modules.get(name)))


def files_to_load(names: Sequence[str], *, has_torch: bool) -> list[str]:
    """Of a repository's files, all but the weights that would never be loaded."""
    paths = [PurePosixPath(name) for name in names]
    formats = [_SAFETENSORS, _PICKLES, _TENSORFLOW] if has_torch else [_TENSORFLOW, _SAFETENSORS, _PICKLES]
    formats.append(_ONNX)
    usable = [path for path in paths if path.parts[0] not in _EXPORT_FOLDERS and not _matches(path, _NEVER_LOADED)]

    def best_format(folder: PurePosixPath) -> tuple[str, ...] | None:
        return next((kind for kind in formats if any(p.parent == folder and _matches(p, kind) for p in usable)), None)

    # Chosen folder by folder: the parts of a diffusers or sentence-transformers model differ in format.
    best = {folder: best_format(folder) for folder in {path.parent for path in usable}}
    kept = [p for p in usable if all(kind == best[p.parent] or not _matches(p, kind) for kind in formats)]
    if "model_index.json" in names:
        # Its parts lie in folders; the weights at the top and the variants (`.fp16.`) are copies of them.
        kept = [p for p in kept if not (_matches(p, _SAFETENSORS) and len(p.parts) == 1) and not _is_copy(p, kept)]
    if not any(best.values()):
        kept += [p for p in paths if p.parts[0] == "onnx" and p.name.partition(".")[0] == "model"]
    return [str(path) for path in kept]


def _matches(path: PurePosixPath, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(path.name, pattern) for pattern in patterns)


def _is_copy(path: PurePosixPath, among: list[PurePosixPath]) -> bool:
    return len(path.suffixes) == 2 and path.with_name(path.name.partition(".")[0] + path.suffix) in among
