"""Run work in a child process: it can be timed out, and its memory and its crashes stay its own."""

import gc
import os
import pickle
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from sagemaker_hf_inference.core import libraries
from sagemaker_hf_inference.engines.base import CompileError, first_line

Result = TypeVar("Result")


def can_fork() -> bool:
    """Whether CUDA has yet to start. Its threads and device mappings do not survive a fork."""
    torch = sys.modules.get("torch")
    return not (torch and torch.cuda.is_initialized())


class Child(Generic[Result]):
    """Calls `work` in a forked copy of this process, which shares its weights, or else pickled, in a new one."""

    def __init__(self, work: Callable[[], Result], *, may_fork: bool = True) -> None:
        folder = tempfile.TemporaryDirectory(prefix="compile-")
        self._file = Path(folder.name, "work.pickle")
        try:
            self._process = _fork(work, self._file) if may_fork and can_fork() else _spawn(work, self._file)
        except BaseException:
            folder.cleanup()
            raise
        self._close = weakref.finalize(self, _clean_up, self._process, folder, os.getpid())

    @property
    def is_done(self) -> bool:
        with suppress(psutil.TimeoutExpired):
            self._process.wait(0)
            return True
        return False

    def result(self, seconds: float, variable: str = "") -> Result:
        """Wait for it. Any failure is a CompileError. `variable` is the one that gives more `seconds`."""
        try:
            if self._process.wait(seconds):
                raise CompileError("the compiler crashed, perhaps for lack of memory")
            outcome = pickle.loads(self._file.read_bytes())
        except psutil.TimeoutExpired:
            advice = f", which {variable} raises" if variable else ""
            raise CompileError(f"it took more than {seconds:.0f} s{advice}") from None
        finally:
            self._close()
        if isinstance(outcome, CompileError):
            raise outcome
        return outcome


def run_in_child(work: Callable[[], Result], seconds: float, variable: str = "", *, may_fork: bool = True) -> Result:
    return Child(work, may_fork=may_fork).result(seconds, variable)


def _clean_up(process: psutil.Process, folder: tempfile.TemporaryDirectory[str], owner: int) -> None:
    if os.getpid() != owner:  # a script's own fork is exiting
        return
    with suppress(psutil.NoSuchProcess):
        for one in [process, *process.children(recursive=True)]:
            one.kill()
        process.wait()
    folder.cleanup()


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

        _drop_sockets()
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it would wait for them for ever
        try:
            outcome = work()
        except BaseException as error:
            outcome = CompileError(first_line(error))
        file.write_bytes(pickle.dumps(outcome))
        os._exit(0)
    finally:
        os._exit(1)


def _drop_sockets() -> None:
    """The other end of a worker's socket must see it close when the worker dies, though this child lives on."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if number > 2 and stat.S_ISSOCK(os.fstat(number).st_mode):
                os.dup2(nothing, number)


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as given:
        sys.path[:] = pickle.load(given)
        _run_and_exit(lambda: pickle.load(given)(), Path(sys.argv[1]))
