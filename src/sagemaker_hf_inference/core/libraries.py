"""What is installed, and the one place that sets what other libraries read from the environment as they load."""

import gc
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from itertools import islice
from pathlib import Path

from sagemaker_hf_inference.core.settings import is_writable

DISTRIBUTION = "sagemaker-hf-inference"


@cache
def own_version() -> str:
    return metadata.version(DISTRIBUTION)


def releases_of(distributions: Iterable[str]) -> dict[str, str]:
    """The version of each that is installed."""
    return {name: found.version for name in distributions for found in islice(metadata.distributions(name=name), 1)}


def switch_off_telemetry() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Given a Hub model without safetensors, transformers asks a hosted service to convert it.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    # OpenVINO has no switch, but does without this package when importing it fails.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def keep_ray_on_loopback() -> None:
    """For a cluster on this machine alone, which would otherwise listen on the network. Ray reads this at import."""
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def is_transformers_before(major: int, minor: int = 0) -> bool:
    """Whether this process's transformers, which a script may have pinned, is an older release. It is not imported."""
    version = getattr(sys.modules.get("transformers"), "__version__", None) or metadata.version("transformers")
    return tuple(map(int, version.split(".")[:2])) < (major, minor)


@contextmanager
def importing() -> Iterator[None]:
    """Imports make many objects that stay; collecting among them slows the start, and every pause after it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def configure_worker(threads: int) -> None:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"):
        os.environ[name] = str(threads)
    # The tokenizers' own thread pool would compete with the forward pass, and does not survive a fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def claim_gpus(names: Sequence[str]) -> None:
    """Hide all other GPUs from this worker, so that "cuda" in a script is its own. CUDA reads this as it starts."""
    if "CUDA_VISIBLE_DEVICES" not in os.environ:  # then the numbers are nvidia-smi's, which counts in this order
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def claim_neuron_cores(count: int, worker: int, visible: tuple[int, ...] | None) -> None:
    """Limit this worker to its own NeuronCores. Left alone, the first would take them all."""
    os.environ["NEURON_RT_NUM_CORES"] = str(count)
    if visible:  # this variable wins over the other
        own = visible[worker * count : (worker + 1) * count]
        is_range = len(own) > 1 and own == tuple(range(own[0], own[-1] + 1))  # optimum-neuron counts a list as one
        os.environ["NEURON_RT_VISIBLE_CORES"] = f"{own[0]}-{own[-1]}" if is_range else ",".join(map(str, own))


def without_gpus() -> dict[str, str]:
    """The environment for a child that must take no GPU's memory."""
    return {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def move_unwritable_caches(scratch: Path) -> None:
    """Move read-only caches to `scratch`, as a serverless endpoint needs. One in the image is still read."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "huggingface")
    home = Path(os.environ.get("HF_HOME") or usual)
    if not (home.is_absolute() and is_writable(home)):
        os.environ.setdefault("HF_MODULES_CACHE", str(scratch / "modules"))
        os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
        os.environ["HF_HOME"] = str(home if os.access(home / "hub", os.R_OK) else scratch / "huggingface")
