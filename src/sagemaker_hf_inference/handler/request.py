"""One request in a worker: its records, budget and response, and the failure boundary around each of its steps."""

import logging
import os
import re
import threading
import time
import traceback
from collections.abc import AsyncIterable, Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, Reader, content_type_of, read_blank_line
from sagemaker_hf_inference.codecs.query import truncation_headers
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.coroutines import Coro, Future, Interrupted, Result, hand_over, raise_if_interrupted
from sagemaker_hf_inference.core.errors import InferenceError, classify, classify_default
from sagemaker_hf_inference.core.generation import GenerationRequest
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Description, Request, Response, Usage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters.selection import Selection, chosen
from sagemaker_hf_inference.handler.context import Context, RequestProcessor
from sagemaker_hf_inference.handler.event_loop import EventLoop
from sagemaker_hf_inference.handler.waits import Waits
from sagemaker_hf_inference.patches import transformers4
from sagemaker_hf_inference.patches.guards import layers
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import UserModelError

logger = logging.getLogger(__name__)

Body = bytes | Iterator[Any]
Pieces = Generator[bytes | Future, None, None]

_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection"}
_NOT_IN_NAME = re.compile(r"[^\w!#$%&'*+.^`|~-]", re.ASCII)
_NPY_NUMBER_BYTES, _TEXT_NUMBER_BYTES = 4, 16  # the second is low: a float32 takes about 20 in JSON
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))

_failures_of_rows: set[tuple[str, type, int]] = set()  # that have been logged, by step, type and status


class _Dropped(InferenceError):
    """Ends the step of requests that nobody waits for any more. It is no failure, and is not logged."""


class RequestState:
    def __init__(self, request: Request, settings: Settings, *, has_own_postprocess: bool) -> None:
        self.request, self.settings = request, settings
        self.content_type = content_type_of(request.headers.get("content-type"), request.body)
        accept = request.headers.get("accept", "").strip()
        self.accept = settings.default_accept if accept in ("", media_types.ANY) else accept
        self.processor = RequestProcessor(request.id, request.headers)
        self.usage = Usage()
        # Each limit is checked twice: on an estimate before any of the work, and on the real amounts as it is done.
        self.estimate, self.budget = Budget(settings, request.parts), Budget(settings, request.parts)
        for budget in () if has_own_postprocess else (self.estimate, self.budget):
            budget.answer_limit = Limit.ANSWER_BYTES
            budget.bytes_per_number = _NPY_NUMBER_BYTES if "npy" in self.accept.lower() else _TEXT_NUMBER_BYTES
        self.caller = caller.Caller([request], self.budget, self.usage.generation)
        self.generation: GenerationRequest | None = None  # if a protocol has sent that in place of a body
        self.decoded = Decoded([])
        self.records: list[Record] = []
        self.reply_bytes = 0  # in its lines so far
        self.is_read = False  # whether the records have their values yet
        self.is_dropped = False  # as its caller has gone, or its time is up
        self.passes = 0.0  # of a model, that its overlapped hooks have asked for so far
        self.error: InferenceError | None = None
        self.waits = Waits()
        self.adapter_name: str | None = None  # if it was named for all the records
        self.selection: Selection | None = None  # likewise; there is none in a worker that takes no adapters
        self.selections: dict[str | None, Selection] = {}  # that any record has, by name

    def split(self, decoded: Decoded) -> None:
        """Make a record for each of the body's readers."""
        lines = zip_longest(decoded.readers, decoded.line_numbers)
        self.decoded = decoded
        self.records = [Record(self, read, line, place) for place, (read, line) in enumerate(lines)]

    def note_truncated(self, record: "Record", places: Sequence[int]) -> None:
        """Note which of a record's inputs were truncated. In JSON Lines, the whole line counts as the input."""
        self.usage.truncated += len(places)
        self.usage.truncated_inputs += [record.place] if places and self.decoded.is_lines else places

    def fail(self, record: "Record", error: InferenceError) -> None:
        """A bad record fails the request, or only its own line where that was asked for.

        Our own faults never hide in a line, and nor does a limit on the whole request.
        """
        record.error = error
        is_own_fault = error.status < 500 and max(self.estimate.used_share, self.budget.used_share) <= 1
        is_reported = self.settings.bad_records == "report" and self.decoded.is_lines and is_own_fault
        if not (record.is_blank or is_reported) and self.error is None:
            place = f"Line {record.line}: " if record.line else ""
            self.error = InferenceError(place + error.message, error.status)

    def response(self, body: bytes, content_type: str) -> Response:
        headers = {"content-type": content_type, **self.processor.get_response_headers()}
        spent = self.estimate.spent
        self.usage.spent = spent | {name: max(amount, spent.get(name, 0)) for name, amount in self.budget.spent.items()}
        if self.usage.truncated:
            headers |= truncation_headers(headers, self.usage.truncated_inputs)
        # Hooks copy callers' text into headers, where a line break would start another header.
        safe = {
            _NOT_IN_NAME.sub("-", name): quote(value.strip(), _PRINTABLE, errors="replace")
            for name, value in headers.items()
            if name and name not in _FRAMING_HEADERS
        }
        return Response(self.processor.get_response_status_code(), body, safe, self.usage)

    def release(self) -> None:
        """Let go of the records and the error, whose cycles with this object would keep large bodies alive."""
        self.records, self.decoded, self.error = [], Decoded([]), None

    def close(self) -> None:
        """Let go of its adapters, once it has had its last event."""
        for selection in self.selections.values():
            selection.close()


@dataclass
class Record:
    """What is predicted on its own: a line of JSON Lines, or else the whole body."""

    state: RequestState = field(repr=False)
    read: Reader
    line: int | None = None
    place: int = 0  # among the request's records
    value: Any = None  # first the input of the prediction, and then the prediction
    is_predicted: bool = False
    error: InferenceError | None = None
    reply: tuple[Body, str] | None = None  # what postprocess_fn has made of it, with the content type
    selection: Selection | None = None

    @property
    def is_blank(self) -> bool:
        return self.read is read_blank_line

    def is_live(self) -> bool:
        return self.error is None and self.state.error is None and not self.state.is_dropped

    def fail(self, error: InferenceError) -> None:
        self.state.fail(self, InferenceError(error.message, error.status))  # a copy, without the traceback


@dataclass
class Stream:
    """A response whose body is still to be made. Closing `pieces` stops the work behind it."""

    head: Response
    pieces: Pieces


class Step:
    """One step of some requests. Inside it, the context, the log, the guards and the adapter are theirs."""

    def __init__(
        self,
        description: Description,
        context: Context,
        loop: EventLoop,
        name: str,
        *states: RequestState,
        selection: Selection | None = None,
    ) -> None:
        """`selection` is for records that may have another than their request."""
        self._selection = selection or states[0].selection
        self._description, self._context, self._loop, self._name = description, context, loop, name
        self._processors = [state.processor for state in states]
        self.states = list(dict.fromkeys(states))
        self._log_id = ",".join(state.request.id for state in self.states)
        self._caller = states[0].caller
        if len(self.states) > 1:  # they share a new budget, and if together they pass it, are tried again in halves
            requests = [state.request for state in self.states]
            self._caller = caller.Caller(requests, Budget(states[0].settings), self._caller.usage)

    def __enter__(self) -> None:
        self._context.request_processor, caller.current = self._processors, self._caller
        self._caller.thread = threading.current_thread()
        layers.steps += bool(self._description.script)
        self._token, self._started = logs.request_id.set(self._log_id), time.monotonic()
        self._selected = chosen.set(self._selection)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Add up the time, and give any failure its status. sys.exit() in a hook must not end the worker either."""
        self._add_time(self._started)
        chosen.reset(self._selected)
        layers.steps -= bool(self._description.script)
        try:
            raise_if_interrupted()
            if error is None:
                error, self._caller.refusal_in_thread = self._caller.refusal_in_thread, None
            if error is not None and not isinstance(error, Interrupted | _Dropped):
                raise self._report(error) from None
        finally:
            logs.request_id.reset(self._token)

    def run(self, coro: Coro[Result]) -> Coro[Result]:
        """Run a coroutine in this step, and leave the step whenever it yields, as other requests may then run."""
        with closing(coro):
            while True:
                with self:
                    try:
                        future = next(coro)
                    except StopIteration as end:
                        return end.value
                paused = time.monotonic()
                yield future
                if future:  # its generator has worked for it meanwhile
                    self._add_time(paused)

    def call(self, hook: Callable[[], Any]) -> Coro[Any]:
        """Call a hook in this step, and await what it returns if it is async."""
        with self:
            result = hook()
        return (yield from self.run(self._await(result))) if hasattr(type(result), "__await__") else result

    def iterate(
        self, chunks: AsyncIterable[Any], write: Callable[[Any], Any] = lambda chunk: chunk
    ) -> Generator[Any, None, None]:
        """An async generator's chunks, and the futures between them. Advance it inside this step."""
        yield from self._await(_hand_over_each(chunks, write))

    def _await(self, awaitable: Awaitable[Any]) -> Generator[Any, None, Any]:
        def is_wanted() -> bool:
            return not all(state.is_dropped for state in self.states)

        waits = [state.waits for state in self.states]
        self._loop.awaited_by = self._loop.awaited_by or self._description.steps[self._name]
        layers.steps += 1
        try:
            result = yield from self._loop.run(awaitable, (self._processors, self._caller), is_wanted, waits)
        finally:
            layers.steps -= 1
        if not is_wanted():
            raise _Dropped("The request was dropped.", 500)
        return result

    def _add_time(self, since: float) -> None:
        name, now = self._name, time.monotonic()
        for state in self.states:
            seconds, spans = state.usage.seconds, state.usage.spans
            seconds[name] = seconds.get(name, 0) + now - since
            spans[name] = spans[name][0] if name in spans else since, now

    def _report(self, error: BaseException) -> InferenceError:
        """Log a failure, count it if it is the script's, and give what its caller is told."""
        step, hooks, state = self._name, self._description.steps, self.states[0]
        is_ours = hooks[step] == "default"
        name = f"The default {step} step" if is_ours else hooks[step]
        if isinstance(error, UserModelError) and error.__cause__:
            error, is_ours = error.__cause__, False
        # An iterator that predict_fn returned runs while it is being encoded.
        is_ours = is_ours and not (step == "postprocess" and hooks["predict"] != "default" and self._ran_script(error))
        verdict = classify_default(error, name) if is_ours else classify(error, name, reads_body=step == "preprocess")
        if not is_ours:  # in a default step, the code at fault is what an earlier hook returned
            culprit = next((hooks[one] for one in (step, "predict", "load") if hooks[one] != "default"), "model")
            state.usage.exceptions.append((culprit, type(error).__name__))
            if transformers4.may_be_the_cause(error):
                verdict = InferenceError(f"{verdict.message.rstrip('.')}. {transformers4.ADVICE}", verdict.status)
        level = logging.ERROR if verdict.status >= 500 else logging.WARNING
        if state.request.is_row:  # of which millions may fail alike
            level = logging.DEBUG if (kind := (name, type(error), verdict.status)) in _failures_of_rows else level
            _failures_of_rows.add(kind)
        hides_a_fault = not is_ours and verdict.status >= 500 and error.__cause__
        if isinstance(error, InferenceError) and not hides_a_fault:
            logger.log(level, "%s refused the request with %d: %s", name, verdict.status, verdict.message)
        else:
            logger.log(level, "%s failed, which gives %d", name, verdict.status, exc_info=error)
        return InferenceError(state.settings.without_secrets(verdict.message), verdict.status)

    def _ran_script(self, error: BaseException) -> bool:
        folder = os.path.dirname(self._description.script or "") + os.sep
        return any(frame.f_code.co_filename.startswith(folder) for frame, _ in traceback.walk_tb(error.__traceback__))


async def _hand_over_each(chunks: AsyncIterable[Any], write: Callable[[Any], Any]) -> None:
    """One task runs all of a generator, as its timeouts and task groups need. It waits until each chunk is taken."""
    iterator, to_worker = aiter(chunks), hand_over.get()
    assert to_worker
    try:
        async for chunk in iterator:
            await to_worker(write(one) for one in [chunk])
    finally:
        if hasattr(iterator, "aclose"):
            await iterator.aclose()
