"""What this container may use: a cgroup often grants far less than the machine has."""

import math
import os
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


def _numbers(path: Path) -> list[int]:
    """The numbers in a cgroup file; "max" and -1, which mean no limit, are left out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdecimal()]
    except OSError:
        return []
