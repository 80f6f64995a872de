"""Check each GPU path against the CPU's answers, and time it beside a plain pipeline. Nothing else should be running.

The models have real sizes and random weights. Without a GPU they are tiny, and their times say nothing.
The status is 1 if an answer is wrong; an aim that is missed is only shown.
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
import transformers

from benchmarks.gpu_check import checks
from benchmarks.gpu_check.checks import HAS_GPU, Timing
from benchmarks.gpu_check.judging import CheckFailedError
from benchmarks.race import print_table

CHECKS = {
    "encoder": checks.encoder,
    "pictures": checks.pictures,
    "script": checks.script,
    "decoder": checks.decoder,
    "encoder-decoder": checks.encoder_decoder,
}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    names, began = parser.parse_args().only, time.monotonic()
    transformers.logging.set_verbosity_error()
    device = torch.cuda.get_device_name() if HAS_GPU else "No GPU that torch can use, so the CPU, at small sizes"
    print(f"{device}; torch {torch.__version__}, transformers {transformers.__version__}", flush=True)
    timings: list[Timing] = []
    failed = [name for name in names if not passes(name, timings)]
    if timings:
        header = ["", "A plain pipeline", "Ours", "Gain", "Aim on a GPU"]
        rows = [[one.what, f"{one.plain:.1f}", f"{one.ours:.1f}", f"{one.gain:.1f}x", f"{one.aim}x"] for one in timings]
        print_table("Ours is timed over HTTP; the pipeline in this process, a call at a time.", header, rows)
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'All passed'}, in {time.monotonic() - began:.0f} s")
    return int(bool(failed))


def passes(name: str, timings: list[Timing]) -> bool:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            for finding in CHECKS[name](Path(scratch)):
                if isinstance(finding, Timing):
                    timings.append(finding)
                else:
                    print(f"ok    {name}, {finding}", flush=True)
    except (CheckFailedError, SystemExit) as error:
        print(f"FAIL  {name}: {error}", flush=True)
    except Exception:
        print(f"FAIL  {name}: {traceback.format_exc()}", flush=True)
    else:
        return True
    finally:
        torch.cuda.empty_cache()
    return False


if __name__ == "__main__":
    sys.exit(main())
