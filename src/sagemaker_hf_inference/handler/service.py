"""The three steps of a request. Each request has its own failure boundary, so none costs another its answer."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, decode, for_hook
from sagemaker_hf_inference.codecs.encoding import encode
from sagemaker_hf_inference.codecs.json_format import write_event, write_json
from sagemaker_hf_inference.core.coroutines import Coro, Future, run_until_complete
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import DELTAS
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Request, Response, Usage, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.generation.output import TokenStream
from sagemaker_hf_inference.handler import generation
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.hooks import Hook
from sagemaker_hf_inference.handler.loading import Loaded
from sagemaker_hf_inference.handler.outside_parameters import with_outside_parameters
from sagemaker_hf_inference.handler.overlap import HookBatcher, Work
from sagemaker_hf_inference.handler.request import Body, Pieces, Record, RequestState, Step, Stream
from sagemaker_hf_inference.handler.running import RunningModels
from sagemaker_hf_inference.handler.tokenizing import tokenize
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import Call, Prediction
from sagemaker_hf_inference.tasks.loose_options import with_options_gathered

# A coroutine that also yields each request with its answer.
Answering = Generator[tuple[RequestState, Response | Stream] | Future | None, None, None]

_RECORDS_IN_A_PASS, _BYTES_IN_A_PASS = 32, 4096  # for an estimate, until the records have been read


class HandlerService:
    """Does the work of requests. Which goes next is for the `Scheduler` to say."""

    def __init__(self, loaded: Loaded, settings: Settings, context: Context) -> None:
        self.description, self.hooks, self.task = loaded.description, loaded.hooks, loaded.task
        self.settings, self.context, self.namespaces = settings, context, loaded.namespaces
        self.mode = self.description.mode
        holders = [self.task.model, *self.namespaces]
        self.batcher = HookBatcher(settings, context, holders) if self.mode.overlaps else None
        self._step = partial(Step, self.description, context)
        # Each line of JSON Lines is a request too, whose postprocessing must come before the next one's prediction.
        self._predicts_by_record = bool(self.hooks.postprocess) and not self.mode.batches
        self.models = RunningModels(loaded)

    def open(self, request: Request) -> RequestState:
        """Preprocess a request, as far as is needed to tell its cost. Never raises."""
        state = RequestState(request, self.settings, has_own_postprocess=bool(self.hooks.postprocess))
        try:
            if request.is_generation:
                generation.accept(state, self.description, self.hooks, self.task)
            if self.hooks.transform or request.only_tokenizes:
                return state
            hook = self.hooks.preprocess
            state.split(Decoded([partial(self._call_on_body, hook, state)]) if hook else self._decode(state))
        except InferenceError as error:
            state.error = error
        # Reading many must yield now and then, and overlapped hooks start in their own fibers.
        if len(state.records) <= _RECORDS_IN_A_PASS and not self.batcher:
            state.is_read = True
            for record in state.records:
                self._read(record)
        return state

    def cost_of(self, state: RequestState) -> float:
        """About how many calls of the model an open request will take."""
        count = len(state.records)
        if state.request.only_tokenizes:
            return len(state.request.body) / _BYTES_IN_A_PASS
        if self.hooks.predict_batch or self.batcher:
            return count / self.settings.batch_size
        if self.hooks.own_prediction:
            return count
        passes = self.task.count_passes(state.estimate)
        if not self.task.batches:
            return max(count, passes)
        if state.is_read:
            return passes
        return max(count / _RECORDS_IN_A_PASS, len(state.request.body) / _BYTES_IN_A_PASS)

    def answer(self, states: Sequence[RequestState]) -> Answering:
        """Predict for open requests together, and answer each that is not dropped meanwhile. Never raises."""
        try:
            yield from self._answer_overlapped(self.batcher, states) if self.batcher else self._answer(states)
        finally:
            for state in states:
                state.release()

    def report_running(self, usage: Usage, *, has_succeeded: bool) -> None:
        """Tell the front, with an answer, how the worker runs now."""
        changed_mode = self.batcher.changed_mode if self.batcher else None
        usage.running = self.models.after_answer(usage, changed_mode, has_succeeded=has_succeeded)

    def on_idle(self) -> None:
        """Forget the last request, which may be large. It is called once no other is held."""
        caller.current = None

    def _answer(self, states: Sequence[RequestState]) -> Answering:
        for record in [record for state in states if not state.is_read for record in state.records]:
            self._read(record)
            yield None
        if not self._predicts_by_record:
            yield from self._predict([record for one in states for record in one.records if record.is_live()])
        for state in states:
            if not state.is_dropped:
                yield state, (yield from self._respond(state))

    def _answer_overlapped(self, batcher: HookBatcher, states: Sequence[RequestState]) -> Answering:
        """Give each request a fiber, or each of its lines if it has several."""
        lines_left = {state: len(state.records) for state in states if len(state.records) > 1}
        work: list[Work] = [(one, partial(self._run_request, one)) for one in states if one not in lines_left]
        lines = ((one, partial(self._run_record, record)) for one in list(lines_left) for record in one.records)
        with closing(batcher.overlap(chain(work, lines))) as overlapping:
            for ended in overlapping:
                if isinstance(ended, tuple) and (state := ended[0]) in lines_left:
                    lines_left[state] -= 1
                    ended = None if lines_left[state] else (state, (yield from self._respond(state)))
                yield ended

    def _run_request(self, state: RequestState) -> Response | Stream:
        for record in state.records:
            self._run_record(record)
        return run_until_complete(self._respond(state))

    def _run_record(self, record: Record) -> None:
        record.reply = None  # from a first try, if this is the second
        self._read(record)
        run_until_complete(self._predict_batch([record]))
        self._postprocess_record(record)

    def _decode(self, state: RequestState) -> Decoded:
        task, is_default = self.task, not self.hooks.own_prediction
        with self._step("preprocess", state):
            if (asked := state.generation) and self.description.takes_requests:
                data = {"inputs": asked.prompt, "parameters": asked.pipeline_options, "stream": asked.stream}
                decoded = Decoded([lambda: data])
            else:
                body, content_type = state.request.body, state.content_type
                decoded = decode(body, content_type, self.settings, task.csv_fields, takes_files=task.takes_files)
            decoded = with_outside_parameters(decoded, state, task, is_default=is_default)
            return decoded if is_default else decoded.for_script()

    def _call_on_body(self, hook: Hook, state: RequestState) -> Any:
        body = for_hook(state.request.body, state.content_type)
        return hook(body, state.content_type.without("charset"), context=self.context)

    def _read(self, record: Record) -> None:
        try:
            if record.is_blank:
                record.read()
            elif record.is_live():
                with self._step("preprocess", record.state):
                    record.value = record.read()
                if not self.hooks.own_prediction:
                    with self._step("predict", record.state):
                        record.value = self._checked_call(record.value, record.state)
        except InferenceError as error:
            record.fail(error)

    def _checked_call(self, data: Any, state: RequestState) -> Call:
        """Check a record for the default prediction, and spend its estimate, before any record is worked on."""
        is_callers = state.caller.names if self.hooks.preprocess else lambda name: True
        if not self.hooks.preprocess:  # which may have read any field in its own way
            data = with_options_gathered(data, self.task)
        call = self.task.read(data, state.budget, is_callers)
        call.is_wanted, call.is_callers = lambda: not state.is_dropped, state.caller.names
        call.usage, call.generation = state.usage.generation, state.generation
        if state.generation and not self.description.takes_requests:
            call.generation = generation.without_parameters(state.generation, self.hooks)
        self.task.estimate(call, state.estimate)
        return call

    def _predict(self, records: list[Record]) -> Coro[None]:
        size = max(len(records), 1)  # our tasks make their own sub-batches, by length
        if self.hooks.own_prediction or not self.task.batches:
            size = self.settings.batch_size if self.hooks.predict_batch else 1
        for start in range(0, len(records), size):
            if start:
                yield None
            yield from self._predict_batch(records[start : start + size])

    def _predict_batch(self, records: list[Record]) -> Coro[None]:
        """Predict in one call. If that fails as a whole, the halves are tried in turn."""
        if not (records := [record for record in records if record.is_live()]):
            return
        spent = {state: dict(state.budget.spent) for state in {record.state for record in records}}
        try:
            step = self._step("predict", *(record.state for record in records))
            if self.hooks.own_prediction:
                with step:
                    outcomes = self._own_outcomes([record.value for record in records])
            else:
                outcomes = yield from step.run(self.task.predict([record.value for record in records]))
        except InferenceError as error:
            if len(records) == 1:
                records[0].fail(error)
                return
        else:
            for record, outcome in zip(records, outcomes, strict=True):
                self._store_outcome(record, outcome)
            return
        # Outside the `except`, whose traceback would keep the memory that may have run out.
        for state, before in spent.items():
            state.budget.spent = before
        for record in records if self.hooks.own_prediction else ():  # which may have changed what it was given
            self._read(record)
        for half in (records[: len(records) // 2], records[len(records) // 2 :]):
            yield None
            yield from self._predict_batch(half)

    def _own_outcomes(self, batch: list[Any]) -> list[Prediction | BaseException]:
        if self.hooks.predict:
            return [Prediction(self.hooks.predict(batch[0], self.task.model, context=self.context))]
        assert self.hooks.predict_batch
        count = len(batch)
        results = self.hooks.predict_batch(batch, self.task.model, context=self.context)
        if isinstance(results, str | bytes | dict) or not hasattr(results, "__len__") or len(results) != count:
            raise InferenceError(f"predict_batch_fn must return a list as long as its batch, which had {count}.", 500)
        return [result if isinstance(result, BaseException) else Prediction(result) for result in results]

    def _store_outcome(self, record: Record, outcome: Prediction | BaseException) -> None:
        if isinstance(outcome, Prediction):
            record.value = outcome.value
            record.state.note_truncated(record, outcome.truncated)
            record.state.usage.tokens += outcome.tokens
        elif not record.state.is_dropped:  # whose rows never ran
            try:
                with self._step("predict", record.state):
                    raise outcome
            except InferenceError as error:
                record.fail(error)

    def _respond(self, state: RequestState) -> Coro[Response | Stream]:
        try:
            body: Body
            if state.error:
                raise state.error
            if state.request.only_tokenizes:
                body, content_type = (yield from tokenize(self.task, state)), media_types.JSON
            elif self.hooks.transform:
                body, content_type = self._transform(self.hooks.transform, state)
            else:
                body, content_type = yield from self._postprocess(state)
            is_answer = state.processor.get_response_status_code() < 400
            if state.generation and state.generation.wants_deltas and content_type != DELTAS and is_answer:
                body, content_type = generation.as_one_delta(body, _chunk_bytes, state, self.task), DELTAS
            if not isinstance(body, bytes):
                return (yield from self._start_stream(body, content_type, state))
            Limit.ANSWER_BYTES.check(len(body), self.settings)
            return state.response(body, content_type)
        except InferenceError as error:
            return error_response(error, state.usage)

    def _transform(self, hook: Hook, state: RequestState) -> tuple[Body, str]:
        with self._step("predict", state):
            body = for_hook(state.request.body, state.content_type)
            arguments = self.task.model, body, state.content_type.without("charset"), state.accept
            return _read_reply(hook(*arguments, context=self.context), state.accept)

    def _postprocess(self, state: RequestState) -> Coro[tuple[Body, str]]:
        if not self.hooks.postprocess:
            predictions = [{"error": one.error.message} if one.error else one.value for one in state.records]
            if not state.decoded.is_lines and isinstance(stream := predictions[0], TokenStream):
                return stream.pieces(), stream.media_type
            with self._step("postprocess", state):
                return encode(predictions, state.accept, state.decoded, self.settings)

        lines, content_type = [], _read_reply(b"", state.accept)[1]
        for record in state.records:
            if self._predicts_by_record:
                yield from self._predict([record])
            self._postprocess_record(record)
            if record.reply and not state.decoded.is_lines:
                return record.reply
            if record.reply:
                line, content_type = record.reply
                assert isinstance(line, bytes)
                lines.append(line)
            elif record.error:
                lines.append(write_json({"error": record.error.message}) + b"\n")
            yield None
        if state.error:
            raise state.error
        return b"".join(lines), content_type

    def _postprocess_record(self, record: Record) -> None:
        """Run postprocess_fn on a record's prediction, unless that has been done."""
        state, hook = record.state, self.hooks.postprocess
        if not hook or record.reply or not record.is_live():
            return
        try:
            with self._step("postprocess", state):
                body, content_type = _read_reply(hook(record.value, state.accept, context=self.context), state.accept)
                if state.generation and isinstance(record.value, TokenStream):
                    stream = generation.filtered(body, record.value, state, self.task)
                    body, content_type = stream.pieces(), stream.media_type
                if state.decoded.is_lines:
                    body = _as_line(body, self.settings)
                    state.reply_bytes += len(body)
            record.reply = body, content_type
        except InferenceError as error:
            record.fail(error)
        try:
            Limit.ANSWER_BYTES.check(state.reply_bytes, self.settings)
        except InferenceError as error:  # of the whole request, so never reported in a line
            state.error = InferenceError(error.message, error.status)

    def _start_stream(self, chunks: Iterator[Any], content_type: str, state: RequestState) -> Coro[Stream]:
        """Give the stream only once its first piece is made, so that a failure up to there still gets its status."""
        pieces = self._pieces(chunks, content_type, state)
        try:
            while isinstance(future := next(pieces), Future):
                yield future
        except GeneratorExit:
            pieces.close()
            raise
        return Stream(state.response(b"", content_type), pieces)

    def _pieces(self, chunks: Iterator[Any], content_type: str, state: RequestState) -> Pieces:
        """Make each piece inside its request's step. An empty piece says that the first is ready."""
        step = self._step("predict" if self.hooks.transform else "postprocess", state)

        def pull() -> bytes | Future | None:
            with step:
                return next((_as_piece(chunk, content_type) for chunk in chunks), None)

        try:
            while isinstance(piece := pull(), Future):
                yield piece
            yield b""
            while piece is not None:
                yield piece
                piece = pull()
        finally:
            with self._step("postprocess", state):
                getattr(chunks, "close", lambda: None)()


def _read_reply(result: Any, accept: str) -> tuple[Body, str]:
    """The body and content type that a hook's result stands for."""
    content_type = None
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str) and "/" in result[1]:
        result, content_type = result
    if isinstance(result, str | bytes | bytearray | memoryview | Iterator):
        body = result if isinstance(result, Iterator) else _chunk_bytes(result)
        return body, content_type or media_types.first_choice(accept, media_types.JSON)
    return write_json(result), content_type or media_types.JSON


def _chunk_bytes(chunk: Any) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode(errors="backslashreplace")
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    return write_json(chunk) + b"\n"


def _as_piece(chunk: Any, content_type: str) -> bytes | Future:
    if isinstance(chunk, dict) and content_type.startswith(media_types.EVENTS):
        return write_event(chunk)
    return chunk if isinstance(chunk, Future) else _chunk_bytes(chunk)


def _as_line(body: Body, settings: Settings) -> bytes:
    line = bytearray()
    for chunk in [body] if isinstance(body, bytes) else map(_chunk_bytes, body):
        line += chunk
        Limit.ANSWER_BYTES.check(len(line), settings)
    return bytes(line if line.endswith(b"\n") else line + b"\n")
