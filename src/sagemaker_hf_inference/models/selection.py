"""Which of a folder's files are the model: not what training or we left in it, and as --exclude and --include say."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.models.adapter import BASE
from sagemaker_hf_inference.models.products import is_packaged, optimized_copies

logger = logging.getLogger(__name__)

_FINAL_WEIGHTS = ("*model*.safetensors", "*pytorch_model*.bin", "adapter_model.bin", "tf_model*", "model_index.json")
_CHECKPOINT = re.compile(r"(tmp-)?checkpoint-\d+|last-checkpoint|checkpoints|global_step\d+")
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler)(_\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth|random_states_\d+\.pkl|.*_optim_states\.pt"
    r"|events\.out\.tfevents\..*"
)
_NAMES_SHOWN = 8


@dataclass(frozen=True)
class Selection:
    exclude: Sequence[str] = ()
    include: Sequence[str] = ()

    def apply(self, files: dict[str, Path]) -> dict[str, Path]:
        """The files to keep. Those given and those returned are by their names in an archive."""
        for pattern in self.include:
            if not any(_matches(name, pattern) for name in files):
                raise StartupError(f"--include {pattern} matches no file. Secrets and tools' folders never go in.")
        for pattern in self.exclude:
            if not any(_matches(name, pattern) for name in files):
                logger.warning("--exclude %s matches no file", pattern)
        optional = [name for name in files if not any(_matches(name, pattern) for pattern in self.include)]
        excluded = {name for name in optional if any(_matches(name, pattern) for pattern in self.exclude)}
        for find, reason in [(_earlier_outputs, "an earlier run wrote them"), (_leftovers, "only training needs them")]:
            if found := find([name for name in optional if name not in excluded], files):
                logger.warning(
                    "Left out, as %s (%.1f MB): %s. `package --include NAME` keeps one",
                    reason,
                    sum(files[name].stat().st_size for name in found) / 1e6,
                    listed(sorted(set(found.values())), _NAMES_SHOWN),
                )
                excluded |= found.keys()
        return {name: path for name, path in files.items() if name not in excluded}


def is_checkpoint(folder_name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(folder_name))


def is_training_state(name: str) -> bool:
    """Whether a file is only for going on with training."""
    return bool(_TRAINING_STATE.fullmatch(name))


def _earlier_outputs(names: list[str], files: dict[str, Path]) -> dict[str, str]:
    """Those that `package` or `optimize` wrote into the folder, each with the name to report it by."""
    found = {name: name for name in names if is_packaged(files[name])}
    for folder in optimized_copies(set(files)):
        found |= {name: folder for name in names if name.startswith(folder) and folder != f"{BASE}/"}
    code = _code_in({name: path for name, path in files.items() if name not in found}) if found else b""

    def is_loaded(output: str) -> bool:
        last = PurePosixPath(output).name  # any script may speak of a model.tar.gz
        return last != "model.tar.gz" and bool(re.search(rb"""["'/]%s["'/]""" % re.escape(os.fsencode(last)), code))

    kept = set(filter(is_loaded, set(found.values())))
    return {name: output for name, output in found.items() if output not in kept}


def _code_in(files: dict[str, Path]) -> bytes:
    return b"".join(path.read_bytes() for name, path in files.items() if name.endswith(".py") and path.is_file())


def _leftovers(names: list[str], files: dict[str, Path]) -> dict[str, str]:
    """Those that training left beside a final model, each with the name to report it by."""
    if not any("/" not in name and _matches(name, pattern) for name in files for pattern in _FINAL_WEIGHTS):
        return {}
    code, found = _code_in(files), {}
    for name in names:
        first, _, below = name.partition("/")
        if below and is_checkpoint(first):
            if not _is_named_in(code, first):
                found[name] = f"{first}/"
        elif is_training_state(last := PurePosixPath(name).name) and last.encode() not in code:
            found[name] = f"{first}/" if first == "runs" else name
    return found


def _is_named_in(code: bytes, checkpoint: str) -> bool:
    """Whether a script may load from this folder, by its name or by a pattern."""
    stem = re.escape(checkpoint.rstrip("0123456789"))
    return bool(re.search(rf"""["'/]({re.escape(checkpoint)}["'/]|{stem}["'*{{%])""".encode(), code))


def _matches(name: str, pattern: str) -> bool:
    """Whether a pattern is for this file or a folder above it. One without a slash is for a name at any depth."""
    path, pattern = PurePosixPath(name), pattern.removeprefix("./").rstrip("/")
    candidates = map(str, (path, *path.parents[:-1])) if "/" in pattern else path.parts
    return any(fnmatchcase(one, pattern) for one in candidates)
