"""What runs in a worker's process, on either server: it loads the model, and then enters its loop.

The handler is imported only once the process is set up, as NumPy reads its number of threads at import.
"""

import ctypes
import faulthandler
import io
import logging
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core import libraries, logs
from sagemaker_hf_inference.core.errors import StartupError, is_out_of_memory
from sagemaker_hf_inference.core.libraries import own_version
from sagemaker_hf_inference.models import optimized, requirements
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.loop import WorkerLoop, deadline

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.service import HandlerService

logger = logging.getLogger(__package__)

_SLOW_LOAD_SECONDS = 60


def run_trial(file: Path) -> None:
    """Load a model for a command, and call a function on it. The file says which, and then holds the outcome."""
    assignment, function, arguments = pickle.loads(file.read_bytes())
    logs.configure(assignment.settings, sys.stderr)
    try:
        service = load_service(assignment)
        outcome = pkgutil.resolve_name(function)(service, *arguments)
    except StartupError as error:
        outcome = StartupError(assignment.settings.without_secrets(str(error)))
    file.write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # a script's own threads might never end


def join_front(folder: Path, server: dict[str, str] | None = None) -> WorkerLoop:
    """Ask the front what to serve, load it, and report how that went. Exits if it went badly."""
    front = link.WorkerEnd(folder)
    front.send(link.Hello(os.getpid()))
    assignment = front.receive()
    assert isinstance(assignment, link.Assignment)
    settings = assignment.settings
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    logs.configure(settings, sys.stdout)
    faulthandler.enable()
    sys.stdout, sys.stderr = (logs.for_printing(stream, settings) for stream in (sys.stdout, sys.stderr))
    try:
        with deadline(settings.load_timeout), _reporting_slow_load(settings.timeout):
            loop = WorkerLoop(front, load_service(assignment, server))
        front.send(link.Ready(loop.service.description, loop.batch_size))
        return loop
    except StartupError as error:
        message, status = str(error), error.status
    except BaseException as error:  # of a worker that just ends, the front can only guess that memory ran out
        message = f"Loading the model failed:\n{traceback.format_exc().rstrip()}"
        status = 507 if is_out_of_memory(error) else 500
    front.send(link.Failed(settings.without_secrets(message), status))
    os._exit(1)


def load_service(
    assignment: link.Assignment, server: dict[str, str] | None = None, manifest: Any = None
) -> "HandlerService":
    """Set this process up as a worker, and load the model in it."""
    libraries.configure_worker(assignment.threads)
    if assignment.gpus:
        libraries.claim_gpus(assignment.gpus)
    if assignment.neuron_cores:
        libraries.claim_neuron_cores(assignment.neuron_cores, assignment.index, assignment.settings.neuron_cores)
    if assignment.model.packages:
        requirements.activate(assignment.model.packages)
    with libraries.importing():
        service = open_service(assignment, server, manifest)
    with suppress(AttributeError):  # glibc would keep the memory that loading has freed
        ctypes.CDLL(None).malloc_trim(0)
    return service


def open_service(
    assignment: link.Assignment, server: dict[str, str] | None = None, manifest: Any = None
) -> "HandlerService":
    """Load the model. `server` has the name and version that a hook's context gives, if not the native server's."""
    from sagemaker_hf_inference.handler import acceleration, loading
    from sagemaker_hf_inference.handler.context import Context
    from sagemaker_hf_inference.handler.service import HandlerService

    folder, has_gpu = assignment.model.folder, bool(assignment.gpus)
    settings = optimized.with_stored_task(assignment.settings, Path(folder))
    scratch = Path(assignment.scratch) if assignment.scratch else None
    server = server or {"server_name": "native", "server_version": own_version()}
    properties = {"model_dir": folder, "gpu_id": 0 if has_gpu else None, "batch_size": settings.batch_size, **server}
    context = Context(assignment.name, properties, manifest)
    options = acceleration.options_for(settings, assignment.threads, scratch, Path(folder), has_gpu=has_gpu)
    return HandlerService(loading.load(assignment.model, settings, options, context), settings, context)


@contextmanager
def _reporting_slow_load(timeout: float) -> Iterator[None]:
    """Say that a load goes on after a minute, or a request's `timeout` if that is less, and at doubling intervals.

    A slow load is usually healthy, so this is one line. `deadline` prints the stack of one that never ends.
    """
    is_done, started = threading.Event(), time.monotonic()

    def report() -> None:
        interval = min(timeout, _SLOW_LOAD_SECONDS)
        while not is_done.wait(interval):
            logger.info("The model is still loading after %.0f s", time.monotonic() - started)
            interval *= 2

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


if __name__ == "__main__":
    if sys.argv[1] == "trial":
        run_trial(Path(sys.argv[2]))
    else:
        join_front(Path(sys.argv[2])).run_forever()
