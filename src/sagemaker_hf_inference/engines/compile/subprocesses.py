"""Run work in a child process: it can be timed out, and its memory and its crashes stay its own."""

import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.engines.base import CompileError, CompileTimeoutError, first_line

Result = TypeVar("Result")
_Outcome = tuple[Any, str | None]  # the result, or why there is none

_CRASHED = "the compiler crashed, perhaps for lack of memory"


def can_fork() -> bool:
    """Whether CUDA has yet to start. Its threads and device mappings do not survive a fork."""
    torch = sys.modules.get("torch")
    return not (torch and torch.cuda.is_initialized())


def run_in_child(work: Callable[[], Result], seconds: float, *, may_fork: bool = True) -> Result:
    """Call `work` in a forked copy of this process, which shares its weights, or else pickled, in a new one."""
    try:
        result, failure = _forked(work, seconds) if may_fork and can_fork() else _spawned(work, seconds)
    except (TimeoutError, subprocess.TimeoutExpired):
        raise CompileTimeoutError(f"it took more than {seconds:.0f} s") from None
    if failure:
        raise CompileError(failure)
    return result


def _outcome_of(work: Callable[[], Any]) -> _Outcome:
    try:
        import torch

        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them for ever
        return work(), None
    except BaseException as error:
        return None, first_line(error)


def _forked(work: Callable[[], Any], seconds: float) -> _Outcome:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    if (pid := _fork()) == 0:
        try:
            sender.send(_outcome_of(work))
        finally:
            os._exit(0)
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise TimeoutError
        return receiver.recv()
    except EOFError:
        return None, _CRASHED
    finally:
        receiver.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _fork() -> int:
    """Fork with garbage collection off in the child, where freeing a session would wait for its lost threads."""
    was_collecting = gc.isenabled()
    gc.disable()
    pid = os.fork()
    if pid and was_collecting:
        gc.enable()
    return pid


def _spawned(work: Callable[[], Any], seconds: float) -> _Outcome:
    with tempfile.TemporaryDirectory(prefix="compile-") as folder:
        job = Path(folder, "job.pickle")
        try:
            with job.open("wb") as file:
                pickle.dump(sys.path, file)
                pickle.dump(work, file, pickle.HIGHEST_PROTOCOL)
        except (pickle.PickleError, AttributeError, TypeError, RuntimeError) as error:
            return None, f"it needs a new process, and the model cannot be copied to one ({first_line(error)})"
        command = [sys.executable, "-B", "-m", __name__, str(job)]
        child = subprocess.run(command, cwd=folder, env=libraries.without_gpus(), timeout=seconds)
        return (None, _CRASHED) if child.returncode else pickle.loads(job.read_bytes())


def _main(job: Path) -> None:
    with job.open("rb") as file:
        sys.path[:] = pickle.load(file)
        outcome = _outcome_of(lambda: pickle.load(file)())
    job.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
