"""Run the check's parts, each under a time limit. This imports no library before the kit is in place."""

import faulthandler
import json
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

# Each part's function and its seconds, the most telling first.
PARTS = {
    "half": ("encoders:half", 90),
    "decoder": ("generators:decoder", 100),
    "script": ("scripts:overlapped", 80),
    "fp32": ("encoders:fp32", 60),
    "adapters": ("encoders:adapters", 60),
    "decoder-adapters": ("generators:adapters", 60),
    "async": ("scripts:awaiting", 50),
    "scorer": ("scorer:batches", 60),
    "pictures": ("encoders:pictures", 50),
    "encoder-decoder": ("generators:encoder_decoder", 50),
    "trained": ("encoders:trained", 50),
}
_ALL_SECONDS = 460
_SECONDS_TO_STOP = 15


def run(names: Sequence[str], scratch: Path, patience: float, report: IO[str] | None) -> bool:
    """Whether all have passed. Each result is printed, and written to `report`, as it comes."""
    began = time.monotonic()

    def tell(part: str, outcome: str, text: object, **figures: Any) -> None:
        print(f"{outcome:5} {part}: {text}", flush=True)
        if report:
            print(json.dumps({"part": part, "outcome": outcome, "text": str(text), **figures}), file=report, flush=True)

    tell("machine", "", _machine())
    failed = []
    for name in names:
        (function, seconds), started = PARTS[name], time.monotonic()
        try:
            with _time_limit(min(patience * seconds, began + patience * _ALL_SECONDS - started)):
                for finding in pkgutil.resolve_name(f"{__package__}.{function}")(scratch):
                    is_timing = not isinstance(finding, str)
                    tell(name, "time" if is_timing else "ok", finding, **vars(finding) if is_timing else {})
        except (Exception, SystemExit) as error:
            tell(name, "FAIL", error if isinstance(error, SystemExit) else traceback.format_exc())
            failed.append(name)
        else:
            tell(name, "done", f"in {time.monotonic() - started:.0f} s")
        sys.modules["torch"].cuda.empty_cache()
    tell("all", "FAIL" if failed else "done", f"{', '.join(failed) or 'passed'}, in {time.monotonic() - began:.0f} s")
    return not failed


def _machine() -> str:
    import sagemaker_hf_inference  # noqa: F401, I001  (switches telemetry off before any library is imported)
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU that torch can use, so tiny models"
    return f"{device}; torch {torch.__version__}, transformers {transformers.__version__}"


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise SystemExit past the limit, which stops the part's server. A hang in a kernel ends the whole check."""
    if seconds < 1:
        sys.exit("not run, as the parts before it took all the time")

    def give_up(number: int, frame: Any) -> None:
        ours = [one for one in traceback.extract_stack(frame) if Path(one.filename).parent == Path(__file__).parent]
        sys.exit(f"not done after {seconds:.0f} s, which --patience raises. It was at: {ours[-1].line}")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(int(seconds))
    faulthandler.dump_traceback_later(seconds + _SECONDS_TO_STOP, exit=True)
    try:
        yield
    finally:
        signal.alarm(0)
        faulthandler.cancel_dump_traceback_later()
