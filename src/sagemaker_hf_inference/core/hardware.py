"""What this container may use: a cgroup often grants far less than the machine has."""

import functools
import math
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
_INSTRUCTIONS = {  # each with the flags that show it
    "int8": {"vnni": {"avx512_vnni", "avx_vnni"}, "amx": {"amx_int8"}, "i8mm": {"i8mm"}},
    "half": {"bf16": {"avx512_bf16"}, "amx": {"amx_bf16"}},
}


@dataclass(frozen=True)
class Gpu:
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    memory: int | None = None  # bytes, if the driver tells
    free: int | None = None


def cpu_count(cgroup: Path = CGROUP) -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _numbers(cgroup / "cpu.max") or [
        *_numbers(cgroup / "cpu/cpu.cfs_quota_us"),
        *_numbers(cgroup / "cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2:
        # Rounded down, as a thread more than the quota gets all of them throttled.
        return max(1, min(visible, math.floor(quota[0] / quota[1])))
    return visible


def memory_bytes(cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup / "memory.max") + _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limits])


def free_memory_bytes(cgroup: Path = CGROUP) -> int:
    """The memory that is left. Cached files count as free, since the kernel gives their pages up on demand."""
    held = 0
    for statistics in (cgroup / "memory.stat", cgroup / "memory/memory.stat"):
        with suppress(OSError):
            counts = dict(line.split() for line in statistics.read_text().splitlines())
            held = int(counts.get("anon") or counts.get("total_rss") or 0)
    return min(psutil.virtual_memory().available, memory_bytes(cgroup) - held)


def gpus(environ: Mapping[str, str] = os.environ, devices: Path | None = None) -> tuple[Gpu, ...]:
    """The visible GPUs, by the driver's tool, since importing a framework would take the front seconds.

    Where the tool is missing or fails, the device files in `devices` count, if that is given.
    """
    uuids = dict(re.findall(r"^GPU (\d+):(?:.*UUID: ([\w-]+))?", _nvidia_smi(environ, "-L"), re.MULTILINE))
    query = ("--query-gpu=index,memory.total,memory.free", "--format=csv,noheader,nounits")
    rows = re.findall(r"^(\d+), *(\d+), *(\d+)", _nvidia_smi(environ, *query), re.MULTILINE) if uuids else []
    memory = {index: (int(total) * 2**20, int(free) * 2**20) for index, total, free in rows}
    names = list(uuids) or [str(index) for index, _ in enumerate(devices.glob("nvidia[0-9]*") if devices else ())]
    if (chosen := environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA reads the list up to the first entry that names no device.
        given = (name.strip() for name in chosen.split(",")) if names else ()
        names = list(takewhile(lambda name: name in names or name.startswith(("GPU-", "MIG-")), given))

    def index_of(name: str) -> str:
        return next((index for index, uuid in uuids.items() if uuid.startswith(name)), name)

    return tuple(Gpu(name, *memory.get(index_of(name), ())) for name in names)


def neuron_core_count(devices: Path = Path("/dev"), classes: Path = Path("/sys/class/neuron_device")) -> int:
    """The NeuronCores of the chips in /dev. A container sees other containers' chips too in sysfs."""
    return sum((_numbers(classes / chip.name / "core_count") or [2])[0] for chip in devices.glob("neuron[0-9]*"))


def is_x86() -> bool:
    return platform.machine() in ("x86_64", "AMD64")


def has_bf16() -> bool:
    return bool(fast_instructions("half"))


def has_exact_int8() -> bool:
    """Whether int8 products are exact. Older x86 processors add pairs of them in 16 bits, which can overflow."""
    return not is_x86() or "vnni" in fast_instructions("int8")


def fast_instructions(precision: str) -> list[str]:
    """This processor's instructions for products at a precision, on which it depends which engine is the fastest."""
    return [name for name, flags in _INSTRUCTIONS.get(precision, {}).items() if flags & _cpu_flags()]


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def _nvidia_smi(environ: Mapping[str, str], *flags: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *flags], capture_output=True, text=True, timeout=30, env=environ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file; "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
