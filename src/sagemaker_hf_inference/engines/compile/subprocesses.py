"""Run work in a child process: it can be timed out, and its memory and its crashes stay its own."""

import gc
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.engines.base import CompileError, first_line

Result = TypeVar("Result")


def can_fork() -> bool:
    """Whether CUDA has yet to start. Its threads and device mappings do not survive a fork."""
    torch = sys.modules.get("torch")
    return not (torch and torch.cuda.is_initialized())


def run_in_child(work: Callable[[], Result], seconds: float, variable: str = "", *, may_fork: bool = True) -> Result:
    """Call `work` in a forked copy of this process, which shares its weights, or else pickled, in a new one.

    Any failure is a CompileError. `variable` is the one that gives more `seconds`.
    """
    with tempfile.TemporaryDirectory(prefix="compile-") as folder:
        file = Path(folder, "work.pickle")
        child = _fork(work, file) if may_fork and can_fork() else _spawn(work, file)
        try:
            if child.wait(seconds):
                raise CompileError("the compiler crashed, perhaps for lack of memory")
        except psutil.TimeoutExpired:
            advice = f", which {variable} raises" if variable else ""
            raise CompileError(f"it took more than {seconds:.0f} s{advice}") from None
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
                child.wait()
        outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, CompileError):
        raise outcome
    return outcome


def _fork(work: Callable[[], Any], file: Path) -> psutil.Process:
    sys.stdout.flush()
    was_collecting = gc.isenabled()
    gc.disable()  # in the child, freeing a session would wait for its lost threads
    if (pid := os.fork()) == 0:
        _run_and_exit(work, file)
    if was_collecting:
        gc.enable()
    return psutil.Process(pid)


def _spawn(work: Callable[[], Any], file: Path) -> psutil.Process:
    try:
        with file.open("wb") as stream:
            pickle.dump(sys.path, stream)
            pickle.dump(work, stream, pickle.HIGHEST_PROTOCOL)
    except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
        reason = f"it needs a new process, and the model cannot be copied to one ({first_line(error)})"
        raise CompileError(reason) from None
    return psutil.Popen([sys.executable, "-B", "-m", __name__, file], cwd=file.parent, env=libraries.without_gpus())


def _run_and_exit(work: Callable[[], Any], file: Path) -> None:
    """Leave the result in `file`, or a CompileError. A forked child must never return into its parent's code."""
    try:
        import torch

        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them for ever
        try:
            outcome = work()
        except BaseException as error:
            outcome = CompileError(first_line(error))
        file.write_bytes(pickle.dumps(outcome))
        os._exit(0)
    finally:
        os._exit(1)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as given:
        sys.path[:] = pickle.load(given)
        _run_and_exit(lambda: pickle.load(given)(), Path(sys.argv[1]))
