"""How a worker of either kind starts: it asks the front what to serve, and loads it."""

import faulthandler
import gc
import io
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sagemaker_hf_inference.core import libraries, logs
from sagemaker_hf_inference.core.errors import StartupError, is_out_of_memory
from sagemaker_hf_inference.models import optimized, requirements
from sagemaker_hf_inference.workers.link import Assignment, Failed, Hello, Ready
from sagemaker_hf_inference.workers.process.connection import WorkerLink
from sagemaker_hf_inference.workers.process.loop import WorkerLoop
from sagemaker_hf_inference.workers.process.watchdog import deadline, reporting_slow_load

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.service import HandlerService


def join_front(link: WorkerLink, server: dict[str, str]) -> tuple["HandlerService", WorkerLoop]:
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
        with deadline(assignment.settings.load_timeout), reporting_slow_load(assignment.settings.timeout):
            service = load_service(assignment, server)
        from sagemaker_hf_inference.handler.scheduler import Scheduler

        scheduler = Scheduler(service)
        link.send(Ready(service.description, scheduler.batch_size))
    except StartupError as error:
        message, status = str(error), error.status
    except BaseException as error:  # of a worker that just ends, the front can only guess that memory ran out
        message = f"Loading the model failed:\n{traceback.format_exc().rstrip()}"
        status = 507 if is_out_of_memory(error) else 500
    else:
        return service, WorkerLoop(link, scheduler, assignment.settings.timeout)
    link.send(Failed(assignment.settings.without_secrets(message), status))
    os._exit(1)


def load_service(assignment: Assignment, server: dict[str, str], manifest: Any = None) -> "HandlerService":
    """Set this process up as a worker, and load the model in it."""
    libraries.configure_worker(assignment.threads)
    if assignment.gpus:
        libraries.claim_gpus(assignment.gpus)
    if assignment.neuron_cores:
        libraries.claim_neuron_cores(assignment.neuron_cores, assignment.index, assignment.settings.neuron_cores)
    if assignment.model.packages:
        requirements.activate(assignment.model.packages)
    # Imports make millions of objects that stay; collecting among them slows the start, and every pause after it.
    gc.disable()
    try:
        return open_service(assignment, server, manifest)
    finally:
        gc.freeze()
        gc.enable()


def open_service(assignment: Assignment, server: dict[str, str], manifest: Any = None) -> "HandlerService":
    # Imported only now: NumPy reads its number of threads once.
    from sagemaker_hf_inference.handler import acceleration, loading
    from sagemaker_hf_inference.handler.context import Context
    from sagemaker_hf_inference.handler.service import HandlerService

    folder, has_gpu = assignment.model.folder, bool(assignment.gpus)
    settings = optimized.with_stored_task(assignment.settings, Path(folder))
    scratch = Path(assignment.scratch) if assignment.scratch else None
    properties = {"model_dir": folder, "gpu_id": 0 if has_gpu else None, "batch_size": settings.batch_size, **server}
    context = Context(assignment.name, properties, manifest)
    options = acceleration.options_for(settings, assignment.threads, scratch, Path(folder), has_gpu=has_gpu)
    return HandlerService(loading.load(assignment.model, settings, options, context), settings, context)
