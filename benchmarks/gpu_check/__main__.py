"""Check each GPU path against the CPU's answers, and time it beside a plain pipeline. Nothing else should be running.

The models have real sizes and random weights. Without a GPU they are tiny, and their times say nothing.
The status is 1 if a part fails; an aim that is missed is only shown.
"""

import argparse
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from benchmarks.gpu_check import kit
from benchmarks.gpu_check.parts import PARTS, run


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--prepare", type=Path, metavar="KIT", help="only download a kit into this folder")
    parser.add_argument("--python", metavar="3.N", help="the Python that will use the kit, if not this one")
    parser.add_argument("--kit", type=Path, help="take every library but torch from this kit")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--report", type=Path, metavar="FILE", help="also add each result to this file, as JSON")
    parser.add_argument("--patience", type=float, default=1, help="multiply the time limits by this")
    flags = parser.parse_args()
    if flags.python and not flags.prepare:
        parser.error("--python goes with --prepare. To run the check with another Python, name that in $PYTHON")
    if flags.prepare:
        kit.prepare(flags.prepare, flags.python)
        return 0
    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with tempfile.TemporaryDirectory() as scratch, flags.report.open("a") if flags.report else nullcontext() as report:
        if flags.kit:
            kit.use(flags.kit, Path(scratch, "libraries"))
        return int(not run(flags.only, Path(scratch), flags.patience, report))


if __name__ == "__main__":
    sys.exit(main())
