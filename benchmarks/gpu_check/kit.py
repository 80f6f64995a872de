"""The libraries with which the check runs on a machine that has only torch, and no network."""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]
_MAX_BYTES = 60_000_000
_PURE = "sagemaker-inference"  # it has no wheel, and we use no part of it that needs another library
_LEFT_OUT = ("av", "boto3", "openpyxl", _PURE)  # for sound, AWS and workbooks
_ON_TORCH = ("accelerate", "peft")  # which need only torch, and what the kit has anyway
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))  # torch needs glibc 2.28


def prepare(folder: Path, python: str | None) -> None:
    """Pack the releases that the images hold, for Linux on x86. Their wheels would be over the size."""
    python = python or sysconfig.get_python_version()
    with tempfile.TemporaryDirectory() as libraries:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade", "--target", libraries]
        _run(*pip, "--no-deps", _CHECKOUT, _PURE)  # ours for its metadata; the checkout's code comes first
        (ours,) = metadata.distributions(path=[libraries], name="sagemaker-hf-inference")
        needed = [one for one in ours.requires or () if "extra ==" not in one]
        pip += ["--only-binary=:all:", "--constraint", str(_CHECKOUT / "docker/pins.txt"), "--python-version", python]
        pip += [f"--platform={name}_x86_64" for name in _PLATFORMS]
        _run(*pip, *(one for one in needed if re.split(r"[^\w-]", one)[0] not in _LEFT_OUT))
        _run(*pip, "--no-deps", *_ON_TORCH)
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(file := _archive_in(folder, python), "w:xz", preset=1) as archive:
            archive.add(libraries, ".", filter=lambda entry: None if entry.name.endswith("/tests") else entry)
    if (size := file.stat().st_size) > _MAX_BYTES:
        sys.exit(f"The kit has grown to {size / 1e6:.0f} MB.")
    print(f"{file} has {size / 1e6:.0f} MB. Copy its folder with this checkout, and name that in --kit.")


def use(folder: Path, scratch: Path) -> None:
    """Unpack a kit into `scratch`, and have this process and its children import from there, after the checkout."""
    python = sysconfig.get_python_version()
    if not (file := _archive_in(folder, python)).is_file():
        sys.exit(f"{folder} has no kit for this Python. Make one with --prepare {folder} --python {python}.")
    with tarfile.open(file, "r|xz") as archive:
        archive.extractall(scratch, filter="data")
    paths = [str(_CHECKOUT / "src"), str(_CHECKOUT), str(scratch)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _archive_in(folder: Path, python: str) -> Path:
    return folder / f"python-{python}.tar.xz"


def _run(*command: str | Path) -> None:
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"pip failed:\n{done.stderr[-2000:]}")
