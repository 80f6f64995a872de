"""The three steps of a request. Each request has its own failure boundary, so none costs another its answer."""

from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, decode, for_hook
from sagemaker_hf_inference.codecs.encoding import encode
from sagemaker_hf_inference.core.coroutines import Coro, Future, gather, run_until_complete
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import DELTAS
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Mode, Request, Response, Usage, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters.selection import BASE, Selection, using
from sagemaker_hf_inference.generation.output import TokenStream
from sagemaker_hf_inference.handler import generation, replies
from sagemaker_hf_inference.handler.adapter_choice import AdapterChooser
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.hooks import Hook
from sagemaker_hf_inference.handler.loading import Loaded
from sagemaker_hf_inference.handler.mode import awaiting
from sagemaker_hf_inference.handler.outside_parameters import with_outside_parameters
from sagemaker_hf_inference.handler.overlap import HookBatcher, Work
from sagemaker_hf_inference.handler.request import Body, Record, RequestState, Step, Stream
from sagemaker_hf_inference.handler.running import RunningModels
from sagemaker_hf_inference.handler.tokenizing import tokenize
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import Call, Prediction
from sagemaker_hf_inference.tasks.loose_options import with_options_gathered

# A coroutine that also yields each request with its answer.
Answering = Generator[tuple[RequestState, Response | Stream] | Future | None, None, None]

_RECORDS_IN_A_PASS, _BYTES_IN_A_PASS = 32, 4096  # for an estimate, until the records have been read
_BATCHES_OF_LINES = 2  # past so many lines in async hooks, each request has only one there


class HandlerService:
    """Does the work of requests. Which goes next is for the `Scheduler` to say."""

    def __init__(self, loaded: Loaded, settings: Settings, context: Context) -> None:
        self.description, self.hooks, self.task = loaded.description, loaded.hooks, loaded.task
        self.settings, self.context, self.namespaces = settings, context, loaded.namespaces
        self._mode = self.description.mode
        holders = [self.task.model, *self.namespaces]
        self.batcher = HookBatcher(settings, context, self.hooks.loop, holders) if self.mode.overlaps else None
        self._step = partial(Step, self.description, context, self.hooks.loop)
        self._lines_under_way = 0
        self._store = loaded.adapters
        self._adapters = AdapterChooser(loaded.adapters, self.hooks, settings, context.model_name)
        self._mixes_adapters = bool(loaded.adapters) and self.task.mixes_adapters and not self.hooks.own_prediction
        self.models = RunningModels(loaded, self.batcher.find_locks if self.batcher else lambda: None)

    @property
    def mode(self) -> Mode:
        """That of the load, until a hook that was not known to be async has returned something to await."""
        if (hook := self.hooks.loop.awaited_by) and not self._mode.awaits:
            self._mode = awaiting(self._mode, hook)
        return self._mode

    @property
    def changed_mode(self) -> Mode | None:
        """How the worker runs now, if not as it did at first."""
        if self.batcher and (alone := self.batcher.changed_mode):
            hook = self.hooks.loop.awaited_by
            return awaiting(alone, hook) if hook else alone
        return None if self.mode is self.description.mode else self.mode

    def open(self, request: Request) -> RequestState:
        return RequestState(request, self.settings, has_own_postprocess=bool(self.hooks.postprocess))

    def preprocess(self, state: RequestState) -> Coro[None]:
        """Preprocess a request, as far as is needed to tell its cost. It yields only in an async hook. Never raises."""
        request, hook = state.request, self.hooks.preprocess
        try:
            if request.checks_adapter:
                return
            if request.is_generation:
                generation.accept(state, self.description, self.hooks, self.task)
            self._adapters.open(state)
            if self.hooks.transform or request.only_tokenizes:
                return
            state.split(Decoded([partial(self._call_on_body, hook, state)]) if hook else self._decode(state))
        except InferenceError as error:
            state.error = error
        # Reading many must yield now and then, and overlapped hooks start in their own fibers.
        if len(state.records) <= _RECORDS_IN_A_PASS and (not self.batcher or (hook and hook.is_async)):
            state.is_read = True
            for record in state.records:
                yield from self._read(record)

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
        with using(None):
            usage.running = self.models.after_answer(usage, self.changed_mode, has_succeeded=has_succeeded)
        if self._store:
            usage.adapter_loads, self._store.loads = self._store.loads, 0

    def on_idle(self) -> None:
        """Forget the last request, which may be large. It is called once no other is held."""
        caller.current = None

    def _answer(self, states: Sequence[RequestState]) -> Answering:
        for record in [record for state in states if not state.is_read for record in state.records]:
            yield from self._read(record)
            yield None
        # Each line of JSON Lines is a request too. In a script that could mix two up, its postprocessing must come
        # before the next one's prediction, and in an async script it need not wait for the others'.
        if not (self.hooks.predict if self.mode.awaits else self.hooks.postprocess and not self.mode.batches):
            yield from self._predict([record for one in states for record in one.records if record.is_live()])
        if self.mode.awaits and len(states) > 1:
            yield from self._respond_concurrently(states)
            return
        for state in states:
            if not state.is_dropped:
                yield state, (yield from self._respond(state))

    def _respond_concurrently(self, states: Sequence[RequestState]) -> Answering:
        answers: deque[tuple[RequestState, Response | Stream]] = deque()

        def respond(state: RequestState) -> Coro[None]:
            answers.append((state, (yield from self._respond(state))))

        with closing(gather((respond(one) for one in states if not one.is_dropped), lambda: True)) as responding:
            for future in chain(responding, [None]):
                while answers:
                    if not (answer := answers.popleft())[0].is_dropped:
                        yield answer
                yield future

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
        if not record.state.is_read:
            run_until_complete(self._read(record))
        record.state.is_read = False  # in case there is a second try
        run_until_complete(self._finish(record))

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

    def _read(self, record: Record) -> Coro[None]:
        record.is_predicted, record.reply = False, None  # from a first try, if this is the second
        try:
            if record.is_blank:
                record.read()
            elif record.is_live():
                record.value = yield from self._step("preprocess", record.state).call(record.read)
                self._adapters.read(record)
                if not self.hooks.own_prediction:
                    with self._step("predict", record.state, selection=record.selection):
                        record.value = self._checked_call(record.value, record.state)
                    record.value.selection = record.selection if self._mixes_adapters else None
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
        groups = self._adapters.groups(records, may_mix=self._mixes_adapters)
        for place, batch in enumerate(
            one[start : start + size] for one in groups for start in range(0, len(one), size)
        ):
            if place:
                yield None
            yield from self._predict_batch(batch)

    def _predict_batch(self, records: list[Record]) -> Coro[None]:
        """Predict in one call. If that fails as a whole, the halves are tried in turn."""
        if not (records := [record for record in records if record.is_live()]):
            return
        spent = {state: dict(state.budget.spent) for state in {record.state for record in records}}
        try:
            step = self._step("predict", *(record.state for record in records), selection=self._selection_of(records))
            if self.hooks.own_prediction:
                outcomes = yield from self._own_outcomes([record.value for record in records], step)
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
        if self.hooks.own_prediction:  # which may have changed what it was given
            yield from self._each(self._read, records)
        for half in (records[: len(records) // 2], records[len(records) // 2 :]):
            yield None
            yield from self._predict_batch(half)

    def _selection_of(self, records: list[Record]) -> Selection | None:
        """For a batch. Where adapters are mixed, each call has its own."""
        selections = list(dict.fromkeys(record.selection for record in records if record.selection))
        return BASE if self._mixes_adapters else Selection.of_all(selections) if selections else None

    def _own_outcomes(self, batch: list[Any], step: Step) -> Coro[list[Prediction | BaseException]]:
        hook, count = self.hooks.own_prediction, len(batch)
        assert hook
        data = batch if self.hooks.predict_batch else batch[0]
        results = yield from step.call(partial(hook, data, self.task.model, context=self.context))
        if not self.hooks.predict_batch:
            return [Prediction(results)]
        with step:
            if isinstance(results, str | bytes | dict) or not hasattr(results, "__len__") or len(results) != count:
                raise InferenceError(
                    f"predict_batch_fn must return a list as long as its batch, which had {count}.", 500
                )
            return [result if isinstance(result, BaseException) else Prediction(result) for result in results]

    def _store_outcome(self, record: Record, outcome: Prediction | BaseException) -> None:
        if isinstance(outcome, Prediction):
            record.value, record.is_predicted = outcome.value, True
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
            elif state.request.checks_adapter:
                assert self._store, "the front asks only a worker that expects adapters"
                body, content_type = self._store.check(state.request.body), media_types.JSON
            elif self.hooks.transform:
                body, content_type = yield from self._transform(self.hooks.transform, state)
            else:
                body, content_type = yield from self._postprocess(state)
            is_answer = state.processor.get_response_status_code() < 400
            if state.generation and state.generation.wants_deltas and content_type != DELTAS and is_answer:
                body, content_type = generation.as_one_delta(body, replies.chunk_bytes, state, self.task), DELTAS
            if not isinstance(body, bytes):
                step = self._step("predict" if self.hooks.transform else "postprocess", state)
                return (yield from replies.start_stream(body, content_type, step))
            Limit.ANSWER_BYTES.check(len(body), self.settings)
            return state.response(body, content_type)
        except InferenceError as error:
            return error_response(error, state.usage)

    def _transform(self, hook: Hook, state: RequestState) -> Coro[tuple[Body, str]]:
        def call() -> Any:
            body, content_type = for_hook(state.request.body, state.content_type), state.content_type.without("charset")
            return hook(self.task.model, body, content_type, state.accept, context=self.context)

        self._adapters.require_answerable(state.selection)
        result = yield from (step := self._step("predict", state)).call(call)
        with step:
            reply = replies.read_reply(result, state.accept, step)
        self._adapters.require_used(state, state.selection, reply[0])
        return reply

    def _postprocess(self, state: RequestState) -> Coro[tuple[Body, str]]:
        records, decoded = state.records, state.decoded
        if self.hooks.postprocess or self.hooks.own_prediction:
            yield from self._each(self._finish, records)
        for record in filter(Record.is_live, records):
            self._adapters.require_used(state, record.selection, record.reply[0] if record.reply else record.value)
        if state.error or state.is_dropped:
            raise state.error or InferenceError("The request was dropped.", 500)
        if self.settings.keep_columns:
            with self._step("postprocess", state):
                if (lines := replies.beside_rows(state, self.settings)) is not None:
                    return lines, media_types.JSON_LINES
        if not decoded.is_lines and records[0].reply:
            return records[0].reply
        if self.hooks.postprocess:
            return replies.joined(records, state.accept)
        predictions = [{"error": one.error.message} if one.error else one.value for one in records]
        if not decoded.is_lines and isinstance(stream := predictions[0], TokenStream):
            return stream.pieces(), stream.media_type
        with self._step("postprocess", state):
            return encode(predictions, state.accept, decoded, self.settings)

    def _each(self, work: Callable[[Record], Coro[None]], records: list[Record]) -> Coro[None]:
        """Work on records in turn, or in an async script on a bounded number at once."""
        if self.mode.awaits and len(records) > 1:
            most = _BATCHES_OF_LINES * self.settings.batch_size
            yield from gather((self._counted(work(one)) for one in records), lambda: self._lines_under_way < most)
            return
        for place, record in enumerate(records):
            if place:
                yield None
            yield from work(record)

    def _counted(self, work: Coro[None]) -> Coro[None]:
        self._lines_under_way += 1
        try:
            yield from work
        finally:
            self._lines_under_way -= 1

    def _finish(self, record: Record) -> Coro[None]:
        """Run the hooks that a record has yet to pass through."""
        if not record.is_predicted:
            yield from self._predict_batch([record])
        state, hook = record.state, self.hooks.postprocess
        if record.reply or not record.is_live():
            return
        try:
            if hook:
                record.reply = yield from self._reply_of(hook, record)
            elif isinstance(record.value, AsyncIterator) and not isinstance(record.value, TokenStream):
                yield from replies.read_async_prediction(
                    record, self._step("predict", state, selection=record.selection)
                )
        except InferenceError as error:
            record.fail(error)
        try:
            Limit.ANSWER_BYTES.check(state.reply_bytes, self.settings)
        except InferenceError as error:  # of the whole request, so never reported in a line
            state.error = InferenceError(error.message, error.status)

    def _reply_of(self, hook: Hook, record: Record) -> Coro[tuple[Body, str]]:
        step = self._step("postprocess", state := record.state, selection=record.selection)
        result = yield from step.call(partial(hook, record.value, state.accept, context=self.context))
        with step:
            body, content_type = replies.read_reply(result, state.accept, step)
            if state.generation and isinstance(record.value, TokenStream):
                stream = generation.filtered(body, record.value, state, self.task)
                body, content_type = stream.pieces(), stream.media_type
        if state.decoded.is_lines:
            body = yield from step.run(replies.as_line(body, self.settings))
            state.reply_bytes += len(body)
        return body, content_type
