"""Run work in a forked copy of this process: it can be timed out, and its memory and its crashes stay its own."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

from sagemaker_hf_inference.engines.errors import CompileError, first_line

Result = TypeVar("Result")


def run_in_child(work: Callable[[], Result], seconds: float | None) -> Result:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    sys.stdout.flush()
    if (pid := _fork()) == 0:
        try:
            import torch

            torch.set_num_threads(1)  # OpenMP's threads do not come along, and it would wait for them for ever
            sender.send((work(), None))
        except BaseException as error:
            sender.send((None, first_line(error)))
        finally:
            os._exit(0)
    sender.close()
    try:
        if not receiver.poll(seconds):
            raise CompileError(f"it took more than {seconds:.0f} s")
        result, failure = receiver.recv()
    except EOFError:
        raise CompileError("the compiler crashed, perhaps for lack of memory") from None
    finally:
        receiver.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    if failure:
        raise CompileError(failure)
    return result


def _fork() -> int:
    """Fork with garbage collection off in the child, where freeing a session would wait for its lost threads."""
    was_collecting = gc.isenabled()
    gc.disable()
    pid = os.fork()
    if pid and was_collecting:
        gc.enable()
    return pid
