"""What happens in a worker of either kind: loading the model, and ending itself when it hangs."""

import faulthandler
import gc
import io
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference import libraries, logs
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.messages import Request, Response, Stream
from sagemaker_hf_inference.models import optimized, requirements
from sagemaker_hf_inference.workers.link import Assignment, Failed, Hello, Ready, WorkerLink

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.service import HandlerService

logger = logging.getLogger(__name__)

_SLOW_LOAD_SECONDS = 60


def join_front(link: WorkerLink, server: dict[str, str]) -> tuple["HandlerService", Assignment]:
    """Ask the front what to serve, load it, and report how that went. Exits if it went badly."""
    link.send(Hello(os.getpid()))
    assignment = link.receive()
    assert isinstance(assignment, Assignment)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    logs.configure(assignment.settings, sys.stdout)
    faulthandler.enable()
    sys.stdout, sys.stderr = (logs.for_printing(stream, assignment.settings) for stream in (sys.stdout, sys.stderr))
    try:
        with deadline(assignment.settings.load_timeout), _reporting_slow_load(assignment.settings.timeout):
            service = load_service(assignment, server)
    except StartupError as error:
        link.send(Failed(assignment.settings.without_secrets(str(error)), error.status))
        os._exit(1)
    link.send(Ready(service.description))
    return service, assignment


@contextmanager
def _reporting_slow_load(timeout: float) -> Iterator[None]:
    """Log where a load is after a minute, or a request's `timeout` if that is less, and at doubling intervals."""
    loader, is_done, started = threading.get_ident(), threading.Event(), time.monotonic()

    def report() -> None:
        interval = min(timeout, _SLOW_LOAD_SECONDS)
        while not is_done.wait(interval):
            stack = "".join(traceback.format_stack(sys._current_frames()[loader])).rstrip()
            logger.warning("The model is still loading after %.0f s, at:\n%s", time.monotonic() - started, stack)
            interval *= 2

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def load_service(assignment: Assignment, server: dict[str, str], manifest: Any = None) -> "HandlerService":
    settings = optimized.with_stored_choice(assignment.settings, Path(assignment.model.folder))
    libraries.configure_worker(assignment.threads)
    if assignment.neuron_cores:
        libraries.claim_neuron_cores(assignment.neuron_cores, assignment.index, settings.neuron_cores)
    if assignment.model.packages:
        requirements.activate(assignment.model.packages)
    # Imported only now: NumPy reads its number of threads once.
    from sagemaker_hf_inference.handler import acceleration, loading
    from sagemaker_hf_inference.handler.context import Context
    from sagemaker_hf_inference.handler.service import HandlerService

    scratch, folder = Path(assignment.scratch) if assignment.scratch else None, assignment.model.folder
    properties = {"model_dir": folder, "gpu_id": assignment.gpu, "batch_size": settings.batch_size, **server}
    context = Context(assignment.name, properties, manifest)
    options = acceleration.options_for(settings, assignment.threads, scratch, Path(folder), assignment.gpu)
    # Imports make millions of objects that stay; collecting among them slows the start, and every pause after it.
    gc.disable()
    try:
        return HandlerService(loading.load(assignment.model, settings, options, context), settings, context)
    finally:
        gc.freeze()
        gc.enable()


def answer(service: "HandlerService", requests: list[Request], seconds: float) -> list[Response | Stream]:
    with deadline(seconds):
        answers = service.handle(requests)
        if any(isinstance(one, Response) and one.status >= 400 for one in answers) and _gpu_is_broken():
            # Without an answer, so that the front tries each request again on a sound worker.
            logger.error("The CUDA context is broken, which only a new process mends")
            os._exit(1)
    return answers


def _gpu_is_broken() -> bool:
    """After an illegal access or a failed assertion on the device, every later CUDA call fails."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Past `seconds`, print where each thread is and exit. It needs no GIL, so it also ends a hang in C."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
