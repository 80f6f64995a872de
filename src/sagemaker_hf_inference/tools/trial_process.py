"""Do a command's work on a loaded model in a process of its own, as the command itself imports no framework."""

import asyncio
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.supervisor import Supervisor

Result = TypeVar("Result")


async def run_in_process(
    work: Callable[..., Result], assignment: link.Assignment, *more: Any, supervisor: Supervisor, seconds: float
) -> Result:
    """Call `work(assignment, *more)` in a new process. Its return annotation is the type that comes back."""
    job = supervisor.scratch / "job"
    job.write_bytes(msgspec.msgpack.encode([link.encode(assignment), work.__module__, work.__name__, more]))
    # Imported by name, since a child of its own may have to unpickle its functions.
    command = [sys.executable, "-c", f"import sys, {__name__} as trial; trial.main(sys.argv[1])", str(job)]
    process = await supervisor.spawn(command, os.environ)
    try:
        status = await asyncio.wait_for(process.wait(), seconds)
    except asyncio.TimeoutError:
        raise StartupError(f"The trial took more than {seconds:g} s. Raise SAGEMAKER_HF_LOAD_TIMEOUT.") from None
    finally:
        await supervisor.end(process)
    if status:
        raise StartupError(f"The trial ended with status {status}; see above for why.")
    outcome = msgspec.msgpack.decode(job.read_bytes(), type=work.__annotations__["return"] | str)
    if isinstance(outcome, str):
        raise StartupError(outcome)
    return outcome


def main(path: str) -> None:
    """Read a job from a file, and write its result, or why there is none, in its place."""
    job = Path(path)
    encoded, module, name, more = msgspec.msgpack.decode(job.read_bytes())
    assignment = link.decode(encoded)
    assert isinstance(assignment, link.Assignment)
    logs.configure(assignment.settings, sys.stderr)
    try:
        outcome = getattr(importlib.import_module(module), name)(assignment, *more)
    except StartupError as error:
        outcome = assignment.settings.without_secrets(str(error))
    job.write_bytes(msgspec.msgpack.encode(outcome))
    sys.stdout.flush()
    os._exit(0)  # a script's own threads might never end
