"""What this container may use: a cgroup often grants far less than the machine has."""

import functools
import math
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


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


def gpu_count(environ: Mapping[str, str] = os.environ) -> int:
    """The visible GPUs, by the driver's tool, since importing a framework would take the front seconds."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30, env=environ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    present = sum(line.startswith("GPU ") for line in listing.splitlines())
    if (chosen := environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    return min(present, len(list(takewhile(lambda name: name.strip() not in ("", "-1"), chosen.split(",")))))


def neuron_core_count(devices: Path = Path("/dev"), classes: Path = Path("/sys/class/neuron_device")) -> int:
    """The NeuronCores of the chips in /dev. A container sees other containers' chips too in sysfs."""
    return sum((_numbers(classes / chip.name / "core_count") or [2])[0] for chip in devices.glob("neuron[0-9]*"))


def has_bf16() -> bool:
    return bool(_cpu_flags() & {"avx512_bf16", "amx_bf16"})


def has_exact_int8() -> bool:
    """Whether int8 products are exact. Older x86 processors add pairs of them in 16 bits, which can overflow."""
    return platform.machine() not in ("x86_64", "AMD64") or bool(_cpu_flags() & {"avx512_vnni", "avx_vnni"})


@functools.cache
def _cpu_flags() -> frozenset[str]:
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file; "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
