"""Download a Hub model: its small files, and one set of weights."""

import logging
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, snapshot_download, try_to_load_from_cache

from sagemaker_hf_inference.core.disk import bytes_in
from sagemaker_hf_inference.core.errors import StartupError, is_disk_error
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.hub_files import files_to_load

logger = logging.getLogger(__name__)

_FILES_AT_ONCE = 8


def download(model_id: str, settings: Settings, *, for_script: bool = False) -> Path:
    where = {"repo_id": model_id, "revision": settings.revision, "token": settings.hub_token}
    try:
        info = HfApi().model_info(**where, files_metadata=True)
        names, for_own_code = [file.rfilename for file in info.siblings], for_script or settings.trust_remote_code
        wanted = files_to_load(names, has_torch=find_spec("torch") is not None, for_own_code=for_own_code)
        if not wanted:
            raise StartupError(f"{model_id} has no model files on the Hub. Check the name and HF_MODEL_REVISION.", 404)
        cached = [try_to_load_from_cache(model_id, name, revision=info.sha) for name in wanted]
        if all(isinstance(path, str) for path in cached):
            return _snapshot_of(cached[0], wanted[0])
        missing = {name for name, path in zip(wanted, cached, strict=True) if not isinstance(path, str)}
        size = sum(file.size or 0 for file in info.siblings if file.rfilename in missing)
        with announced(f"Downloading {model_id} from the Hub", _download_status(model_id, size)):
            return _fetch(model_id, wanted, info.sha, settings)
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


def _fetch(model_id: str, names: list[str], commit: str, settings: Settings) -> Path:
    """Download files of the commit that was listed.

    `snapshot_download` would look the branch up again, and list it by a call that some mirrors of the Hub lack.
    """
    one_file = partial(hf_hub_download, model_id, revision=commit, token=settings.hub_token)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        first, *_ = threads.map(one_file, names)
    folder = _snapshot_of(first, names[0])
    if settings.revision != commit:  # by this the cache finds the copy when the Hub does not answer
        reference = folder.parents[1] / "refs" / (settings.revision or constants.DEFAULT_REVISION)
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
    return folder


def _download_status(model_id: str, size: int) -> Callable[[], str]:
    """A function that says how far a download has come, by the growth of its folder. Some mirrors give no `size`."""
    blobs = Path(constants.HF_HUB_CACHE, "--".join(["models", *model_id.split("/")]), "blobs")
    before = bytes_in(blobs)
    return lambda: f"{(bytes_in(blobs) - before) / 1e6:.0f}" + (f" of {size / 1e6:.0f} MB" if size else " MB")


def _snapshot_of(path: str, name: str) -> Path:
    """The folder of the commit, from where the cache keeps its file `name`."""
    return Path(path).parents[name.count("/")]


def _transfer_errors() -> tuple[type[Exception], ...]:
    """OSError, and the error of the HTTP library that this version of huggingface_hub uses."""
    return OSError, *(library.HTTPError for name in ("httpx", "httpx2") if (library := sys.modules.get(name)))
