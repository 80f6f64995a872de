"""What runs in a worker's process, on either server: it loads the model, and then answers under a watchdog.

The handler is imported only once the process is set up, as NumPy reads its number of threads at import.
"""

import faulthandler
import gc
import io
import logging
import os
import pickle
import pkgutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from sagemaker_hf_inference.core import libraries, logs
from sagemaker_hf_inference.core.errors import StartupError, is_out_of_memory
from sagemaker_hf_inference.core.libraries import own_version
from sagemaker_hf_inference.core.messages import Answered, Event, Request, Response
from sagemaker_hf_inference.models import optimized, requirements
from sagemaker_hf_inference.workers import link

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.scheduler import Scheduler
    from sagemaker_hf_inference.handler.service import HandlerService

logger = logging.getLogger(__package__)

_MAX_SPIN_SECONDS = 0.05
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


def join_front(folder: Path, server: dict[str, str] | None = None) -> "WorkerLoop":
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
        with _deadline(settings.load_timeout), _reporting_slow_load(settings.timeout):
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
    # Imports make millions of objects that stay; collecting among them slows the start, and every pause after it.
    gc.disable()
    try:
        return open_service(assignment, server, manifest)
    finally:
        gc.freeze()
        gc.enable()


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


class WorkerLoop:
    """Between the scheduler's steps, reads the front's frames and sends it the events.

    All of it runs in the thread that loaded the model, since scripts rely on torch's settings for that thread.
    """

    def __init__(self, front: link.WorkerEnd, service: "HandlerService") -> None:
        self.service, self._front, self._scheduler = service, front, _scheduler_for(service)
        self.batch_size, self._timeout = self._scheduler.batch_size, service.settings.timeout
        self._last_taken = -1
        self._offered = 0  # the room that the front believes in
        self._expects_more = False  # from an offer of room until the front's release

    def run_forever(self) -> None:
        while True:
            self._read()
            self._send(_step(self._scheduler))

    def run_call(self, submit: link.Submit, after_step: Callable[[], None]) -> list[Event]:
        """Work on a call from MMS, and give the events for its reply.

        MMS carries one reply for a call, and gives a worker one call at a time. So once an event would have to wait
        for other work, or there is room for more, the link carries everything. The call stays open meanwhile, so that
        MMS sends no other.
        """
        self._take(submit)
        uses_link = False
        while True:
            events = _step(self._scheduler)
            if not (uses_link or len(self._scheduler)):
                return events
            uses_link |= bool(events) or self._scheduler.room > 0
            self._send(events)
            if uses_link:
                after_step()
            if not (len(self._scheduler) or self._expects_more):
                return []
            self._read()
            if not (len(self._scheduler) or self._scheduler.has_work or self._expects_more):
                return []

    def _read(self) -> None:
        """Act on the frames that have come. With nothing to do, wait for one, but not so long as to seem hung."""
        self._listen_while_device_works()
        seconds = 0 if self._scheduler.has_work else self._timeout / 2 if len(self._scheduler) else None
        while self._front.has_message(seconds):
            seconds = 0
            match message := self._front.receive():
                case link.Submit():
                    self._take(message)
                case link.Cancel(number):
                    with _deadline(self._timeout):  # closing a stream runs the script's code
                        self._scheduler.cancel(number)
                case link.Credit(number, size):
                    self._scheduler.credit(number, size)
                case link.Release(number) if number == self._last_taken:
                    self._expects_more = False

    def _listen_while_device_works(self) -> None:
        """Wait for the device or the next requests. Both may be far nearer than a sleep's least length."""
        until = time.monotonic() + _MAX_SPIN_SECONDS
        while self._scheduler.waits_for_device and not self._front.has_message() and time.monotonic() < until:
            pass

    def _take(self, submit: link.Submit) -> None:
        self._front.send(link.Taken(list(submit.requests)))
        self._last_taken, self._offered = max(submit.requests), 0
        self._scheduler.submit(submit.requests)

    def _send(self, events: list[Event]) -> None:
        """Send a step's events, and the room that is left if that is news, or if there is no other sign of progress."""
        if events:
            self._front.send(link.Events(events))
        if len(self._scheduler) and (self._scheduler.room != self._offered or not events):
            self._offered = self._scheduler.room
            self._expects_more |= self._offered > 0
            self._front.send(link.Room(self._offered))


def answer_whole(service: "HandlerService", requests: Sequence[Request]) -> list[Response]:
    """A whole response for each request, where there is no front."""
    scheduler = _scheduler_for(service)
    scheduler.submit({number: replace(request, wants_whole=True) for number, request in enumerate(requests)})
    responses: dict[int, Response] = {}
    while len(scheduler):
        responses |= {one.number: one.response for one in _step(scheduler) if isinstance(one, Answered)}
    return [responses[number] for number in range(len(requests))]


def _step(scheduler: "Scheduler") -> list[Event]:
    """One step of the scheduler, under the timer that ends a process which makes no progress."""
    with _deadline(scheduler.settings.timeout):
        events = scheduler.step()
        if any(map(_is_failure, events)) and _gpu_is_broken():
            # Without an answer, so that the front tries each request again on a sound worker.
            logger.error("The CUDA context is broken, which only a new process mends")
            os._exit(1)
    return events


def _is_failure(event: Event) -> bool:
    return event.response.status >= 400 if isinstance(event, Answered) else bool(getattr(event, "error", None))


def _scheduler_for(service: "HandlerService") -> "Scheduler":
    from sagemaker_hf_inference.handler.scheduler import Scheduler

    return Scheduler(service)


@contextmanager
def _reporting_slow_load(timeout: float) -> Iterator[None]:
    """Say that a load goes on after a minute, or a request's `timeout` if that is less, and at doubling intervals.

    A slow load is usually healthy, so this is one line. `_deadline` prints the stack of one that never ends.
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


def _gpu_is_broken() -> bool:
    """Whether every CUDA call now fails, as after an illegal access or a failed assertion on the device."""
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Past `seconds`, print where each thread is and exit. It needs no GIL, so it also ends a hang in C."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    if sys.argv[1] == "trial":
        run_trial(Path(sys.argv[2]))
    else:
        join_front(Path(sys.argv[2])).run_forever()
