"""The three steps of a request. Each request has its own failure boundary, so none costs another its answer."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, decode, for_hook
from sagemaker_hf_inference.codecs.encoding import encode
from sagemaker_hf_inference.codecs.events import TokenStream
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import Coro, Future, run_until_complete
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Request, Response, error_response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.exchange import Exchange, Record, Stream
from sagemaker_hf_inference.handler.filtered_tokens import filtered_tokens
from sagemaker_hf_inference.handler.hooks import Hook
from sagemaker_hf_inference.handler.loading import Loaded
from sagemaker_hf_inference.handler.outside_parameters import with_outside_parameters
from sagemaker_hf_inference.handler.overlap.batcher import CallBatcher, Work
from sagemaker_hf_inference.handler.pieces import first_piece_ready
from sagemaker_hf_inference.handler.replies import Body, as_line, read_reply
from sagemaker_hf_inference.handler.steps import Steps
from sagemaker_hf_inference.handler.tokenizing import tokenize
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.tasks.base import Call, Prediction
from sagemaker_hf_inference.tasks.loose_options import with_options_gathered

# Gives each request with its answer, None wherever it may be paused, and a `Future` where it must be.
Answering = Generator[tuple[Exchange, Response | Stream] | Future | None, None, None]

_RECORDS_IN_A_PASS, _BYTES_IN_A_PASS = 32, 4096  # for an estimate, until the records have been read


class HandlerService:
    """Does the work of requests. When each gets its turn is for the `Scheduler` to say."""

    def __init__(self, loaded: Loaded, settings: Settings, context: Context) -> None:
        self.description, self.hooks, self.task = loaded.description, loaded.hooks, loaded.task
        self.settings, self.context = settings, context
        self._step = Steps(loaded.description, settings, context)
        self._has_own_prediction = bool(self.hooks.predict or self.hooks.predict_batch)
        overlaps = self.description.overlaps
        self.batcher = CallBatcher(settings, context, self.task.model, loaded.namespaces) if overlaps else None
        self.may_overlap = self.hooks.may_overlap or overlaps
        # Whether other requests go on while one streams. A postprocess_fn would see them in the middle of its own.
        is_unseen = self.description.generates and (overlaps or not self.hooks.postprocess)
        self.shares_streams = bool(self.hooks.predict_batch) or is_unseen
        # Each line of JSON Lines is a request too, whose postprocessing must come before the next one's prediction.
        self._predicts_by_record = bool(self.hooks.postprocess) and not self.description.batches

    def open(self, request: Request) -> Exchange:
        """Preprocess a request, as far as is needed to tell its cost. Never raises."""
        exchange = Exchange(request, self.settings, has_own_postprocess=bool(self.hooks.postprocess))
        if self.hooks.transform or request.only_tokenizes:
            return exchange
        if hook := self.hooks.preprocess:
            exchange.split(Decoded([partial(self._call_on_body, hook, exchange)]))
        else:
            try:
                with self._step("preprocess", exchange):
                    fields, takes_files = self.task.csv_fields, self.task.takes_files
                    decoded = decode(
                        request.body, exchange.content_type, self.settings, fields, takes_files=takes_files
                    )
                    is_default = not self._has_own_prediction
                    decoded = with_outside_parameters(decoded, exchange, self.task, is_default=is_default)
                    exchange.split(decoded if is_default else decoded.for_script())
            except InferenceError as error:
                exchange.error = error
        # Reading many is work that must be pausable, and overlapped hooks start in their own threads.
        if len(exchange.records) <= _RECORDS_IN_A_PASS and not self.batcher:
            exchange.is_read = True
            for record in exchange.records:
                self._read(record)
        return exchange

    def cost_of(self, exchange: Exchange) -> float:
        """About how many calls of the model an open request will take."""
        count = len(exchange.records)
        if exchange.request.only_tokenizes:
            return len(exchange.request.body) / _BYTES_IN_A_PASS
        if self.hooks.predict_batch or self.batcher:
            return count / self.settings.batch_size
        if self._has_own_prediction:
            return count
        passes = self.task.count_passes(exchange.estimate)
        if not self.task.batches:
            return max(count, passes)
        if exchange.is_read:
            return passes
        return max(count / _RECORDS_IN_A_PASS, len(exchange.request.body) / _BYTES_IN_A_PASS)

    def answer(self, exchanges: Sequence[Exchange]) -> Answering:
        """Predict for open requests together, and answer each that is not dropped meanwhile. Never raises."""
        try:
            yield from self._answer_overlapped(self.batcher, exchanges) if self.batcher else self._answer(exchanges)
        finally:
            for exchange in exchanges:
                exchange.release()

    def rest(self) -> None:
        """Forget the last request, which may be large. It is called once no other is held."""
        caller.current = None

    def _answer(self, exchanges: Sequence[Exchange]) -> Answering:
        for record in [record for exchange in exchanges if not exchange.is_read for record in exchange.records]:
            self._read(record)
            yield None
        if not self._predicts_by_record:
            yield from self._predict([record for one in exchanges for record in one.records if record.is_live()])
        for exchange in exchanges:
            if not exchange.is_dropped:
                response = yield from self._respond(exchange)
                exchange.release()
                yield exchange, response

    def _answer_overlapped(self, batcher: CallBatcher, exchanges: Sequence[Exchange]) -> Answering:
        """Give each request a thread, or each of its lines if it has several."""
        lines_left = {exchange: len(exchange.records) for exchange in exchanges if len(exchange.records) > 1}
        work: list[Work] = [(one, partial(self._run_request, one)) for one in exchanges if one not in lines_left]
        lines = ((one, partial(self._run_record, record)) for one in list(lines_left) for record in one.records)
        with closing(batcher.overlap(chain(work, lines))) as overlapping:
            for ended in overlapping:
                if isinstance(ended, tuple) and (exchange := ended[0]) in lines_left:
                    lines_left[exchange] -= 1
                    ended = None if lines_left[exchange] else (exchange, (yield from self._respond(exchange)))
                if isinstance(ended, tuple):
                    ended[0].release()
                yield ended

    def _run_request(self, exchange: Exchange) -> Response | Stream:
        for record in exchange.records:
            self._run_record(record)
        return run_until_complete(self._respond(exchange))

    def _run_record(self, record: Record) -> None:
        record.reply = None  # from a first try, if this is the second
        self._read(record)
        run_until_complete(self._predict_together([record]))
        self._write(record)

    def _call_on_body(self, hook: Hook, exchange: Exchange) -> Any:
        body = for_hook(exchange.request.body, exchange.content_type)
        return hook(body, exchange.content_type.without("charset"), context=self.context)

    def _read(self, record: Record) -> None:
        try:
            if record.is_blank:
                record.read()
            elif record.is_live():
                with self._step("preprocess", record.exchange):
                    record.value = record.read()
                if not self._has_own_prediction:
                    with self._step("predict", record.exchange):
                        record.value = self._admitted(record.value, record.exchange)
        except InferenceError as error:
            record.fail(error)

    def _admitted(self, data: Any, exchange: Exchange) -> Call:
        """Check a record for the default prediction, and spend its estimate, before any record is worked on."""
        is_callers = exchange.caller.names if self.hooks.preprocess else lambda name: True
        if not self.hooks.preprocess:  # which may have read any field in its own way
            data = with_options_gathered(data, self.task)
        call = self.task.read(data, exchange.budget, is_callers)
        call.is_wanted, call.fills_context = lambda: not exchange.is_dropped, exchange.request.fills_context
        self.task.estimate(call, exchange.estimate)
        return call

    def _predict(self, records: list[Record]) -> Coro[None]:
        size = max(len(records), 1)  # our tasks make their own sub-batches, by length
        if self._has_own_prediction or not self.task.batches:
            size = self.settings.batch_size if self.hooks.predict_batch else 1
        for start in range(0, len(records), size):
            if start:
                yield None
            yield from self._predict_together(records[start : start + size])

    def _predict_together(self, records: list[Record]) -> Coro[None]:
        """Predict in one call. If that fails as a whole, the halves are tried in turn."""
        if not (records := [record for record in records if record.is_live()]):
            return
        spent = {exchange: dict(exchange.budget.spent) for exchange in {record.exchange for record in records}}
        try:
            step = self._step("predict", *(record.exchange for record in records))
            if self._has_own_prediction:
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
                self._settle(record, outcome)
            return
        # Outside the handler, whose traceback would hold on to the memory that may have been the trouble.
        for exchange, before in spent.items():
            exchange.budget.spent = before
        for record in records if self._has_own_prediction else ():  # which may have changed what it was given
            self._read(record)
        for half in (records[: len(records) // 2], records[len(records) // 2 :]):
            yield None
            yield from self._predict_together(half)

    def _own_outcomes(self, batch: list[Any]) -> list[Prediction | BaseException]:
        if self.hooks.predict:
            return [Prediction(self.hooks.predict(batch[0], self.task.model, context=self.context))]
        assert self.hooks.predict_batch
        count = len(batch)
        results = self.hooks.predict_batch(batch, self.task.model, context=self.context)
        if isinstance(results, str | bytes | dict) or not hasattr(results, "__len__") or len(results) != count:
            raise InferenceError(f"predict_batch_fn must return a list as long as its batch, which had {count}.", 500)
        return [result if isinstance(result, BaseException) else Prediction(result) for result in results]

    def _settle(self, record: Record, outcome: Prediction | BaseException) -> None:
        if isinstance(outcome, Prediction):
            record.value = outcome.value
            record.exchange.note_truncated(record, outcome.truncated)
            record.exchange.usage.tokens += outcome.tokens
        elif not record.exchange.is_dropped:  # whose rows never ran
            try:
                with self._step("predict", record.exchange):
                    raise outcome
            except InferenceError as error:
                record.fail(error)

    def _respond(self, exchange: Exchange) -> Coro[Response | Stream]:
        try:
            body: Body
            if exchange.request.only_tokenizes:
                body, content_type = (yield from tokenize(self.task, exchange)), media_types.JSON
            elif self.hooks.transform:
                body, content_type = self._transform(self.hooks.transform, exchange)
            else:
                body, content_type = yield from self._postprocess(exchange)
            if not isinstance(body, bytes):
                return (yield from self._start_stream(body, content_type, exchange))
            Limit.ANSWER_BYTES.check(len(body), self.settings)
            return exchange.response(body, content_type)
        except InferenceError as error:
            return error_response(error, exchange.usage)

    def _transform(self, hook: Hook, exchange: Exchange) -> tuple[Body, str]:
        with self._step("predict", exchange):
            body = for_hook(exchange.request.body, exchange.content_type)
            arguments = self.task.model, body, exchange.content_type.without("charset"), exchange.accept
            return read_reply(hook(*arguments, context=self.context), exchange.accept)

    def _postprocess(self, exchange: Exchange) -> Coro[tuple[Body, str]]:
        if exchange.error:
            raise exchange.error
        if not self.hooks.postprocess:
            predictions = [{"error": one.error.message} if one.error else one.value for one in exchange.records]
            with self._step("postprocess", exchange):
                return encode(predictions, exchange.accept, exchange.decoded, self.settings)

        lines, content_type = [], read_reply(b"", exchange.accept)[1]
        for record in exchange.records:
            if self._predicts_by_record:
                yield from self._predict([record])
            self._write(record)
            if record.reply and not exchange.decoded.is_lines:
                return record.reply
            if record.reply:
                line, content_type = record.reply
                assert isinstance(line, bytes)
                lines.append(line)
            elif record.error:
                lines.append(write_json({"error": record.error.message}) + b"\n")
            yield None
        if exchange.error:
            raise exchange.error
        return b"".join(lines), content_type

    def _write(self, record: Record) -> None:
        """Run postprocess_fn on a record's prediction, unless that has been done."""
        exchange, hook = record.exchange, self.hooks.postprocess
        if not hook or record.reply or not record.is_live():
            return
        try:
            with self._step("postprocess", exchange):
                body, content_type = read_reply(
                    hook(record.value, exchange.accept, context=self.context), exchange.accept
                )
                if exchange.request.wants_tokens and isinstance(record.value, TokenStream):
                    texts = iter([body.decode(errors="replace")]) if isinstance(body, bytes) else body
                    body = filtered_tokens(texts, record.value, exchange.usage.generation)
                    content_type = media_types.EVENTS
                if exchange.decoded.is_lines:
                    body = as_line(body, self.settings)
                    exchange.reply_bytes += len(body)
            record.reply = body, content_type
        except InferenceError as error:
            record.fail(error)
        try:
            Limit.ANSWER_BYTES.check(exchange.reply_bytes, self.settings)
        except InferenceError as error:  # of the whole request, so never reported in a line
            exchange.error = InferenceError(error.message, error.status)

    def _start_stream(self, parts: Iterator[Any], content_type: str, exchange: Exchange) -> Coro[Stream]:
        step = self._step("predict" if self.hooks.transform else "postprocess", exchange)
        pieces = yield from first_piece_ready(parts, content_type, step, self._step("postprocess", exchange))
        return Stream(exchange.response(b"", content_type), pieces)
