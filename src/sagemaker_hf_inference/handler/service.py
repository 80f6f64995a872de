"""The three steps of a request. Each request has its own failure boundary, so none costs another its answer."""

from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import Any

from sagemaker_hf_inference.codecs.decoding import Decoded, Record, decode, for_hook
from sagemaker_hf_inference.codecs.encoding import encode
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.exchange import Exchange, Job
from sagemaker_hf_inference.handler.hooks import Hook
from sagemaker_hf_inference.handler.loading import Loaded
from sagemaker_hf_inference.handler.replies import Body, as_line, chunk_bytes, read_reply
from sagemaker_hf_inference.handler.steps import Steps
from sagemaker_hf_inference.limits import Limit
from sagemaker_hf_inference.messages import Request, Response, Stream, error_response
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks.base import Call, Prediction
from sagemaker_hf_inference.tasks.guards import caller

_HEAVY_SHARE = 0.25  # of what one request may cost


class HandlerService:
    def __init__(self, loaded: Loaded, settings: Settings, context: Context) -> None:
        self.description = loaded.description
        self.context = context
        self._hooks = loaded.hooks
        self.task = loaded.task
        self._settings = settings
        self._step = Steps(loaded.description, settings, context).running
        self._has_own_prediction = bool(self._hooks.predict or self._hooks.predict_batch)
        # Each line of JSON Lines is a request too, whose postprocessing must come before the next one's prediction.
        self._predicts_by_record = bool(self._hooks.postprocess) and not self.description.batches

    def handle(self, requests: Sequence[Request]) -> list[Response | Stream]:
        """A response for each request, in order. Never raises."""
        answers: list[Response | Stream] = []
        for group in self._groups(requests):
            if not self._predicts_by_record:
                self._predict([job for exchange in group for job in exchange.jobs if job.is_live])
            for exchange in group:
                answers.append(answer := self._respond(exchange))
                # A hook that streams has not ended, and must before the script sees the next request.
                if isinstance(answer, Stream) and len(answers) < len(requests) and not self._hooks.predict_batch:
                    answers[-1] = answer.whole(self._settings)
        if not any(isinstance(answer, Stream) for answer in answers):
            caller.current = None
        return answers

    def _groups(self, requests: Sequence[Request]) -> Iterator[list[Exchange]]:
        """Preprocess the requests, and give them in the groups that are predicted together.

        Each request is within the limits, but a batch of heavy ones would not fit in memory, so those go in turn.
        """
        group, weight = [], 0.0
        for request in requests:
            exchange = Exchange(request, self._settings, has_own_postprocess=bool(self._hooks.postprocess))
            group.append(exchange)
            if not self._hooks.transform:
                self._preprocess(exchange)
            if (weight := weight + exchange.estimate.used_share) > _HEAVY_SHARE or not self.description.batches:
                yield group
                group, weight = [], 0.0
        if group:
            yield group

    def _preprocess(self, exchange: Exchange) -> None:
        if hook := self._hooks.preprocess:
            exchange.decoded = Decoded([Record(partial(self._call_on_body, hook, exchange))])
        else:
            try:
                with self._step("preprocess", exchange):
                    body, task = exchange.request.body, self.task
                    exchange.decoded = decode(
                        body, exchange.content_type, self._settings, task.csv_fields, takes_files=task.takes_files
                    )
            except InferenceError as error:
                exchange.error = error
        exchange.jobs = [Job(exchange, record) for record in exchange.decoded.records]
        self._read(exchange.jobs)

    def _call_on_body(self, hook: Hook, exchange: Exchange) -> Any:
        body = for_hook(exchange.request.body, exchange.content_type)
        return hook(body, exchange.content_type.without("charset"), context=self.context)

    def _read(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.record.blank:
                job.fail(InferenceError("The line is blank."))
            elif job.is_live:
                try:
                    with self._step("preprocess", job.exchange):
                        job.value = job.record.read()
                    if not self._has_own_prediction:
                        with self._step("predict", job.exchange):
                            job.value = self._admitted(job.value, job.exchange)
                except InferenceError as error:
                    job.fail(error)

    def _admitted(self, data: Any, exchange: Exchange) -> Call:
        """Check a record for the default prediction, and spend its estimate, before any record is worked on."""
        is_callers = exchange.caller.names if self._hooks.preprocess else lambda name: True
        call = self.task.read(data, exchange.budget, is_callers)
        self.task.estimate(call, exchange.estimate)
        return call

    def _predict(self, jobs: list[Job]) -> None:
        size = max(len(jobs), 1)  # our tasks make their own sub-batches, by length
        if self._has_own_prediction or not self.task.batches:
            size = self._settings.batch_size if self._hooks.predict_batch else 1
        for start in range(0, len(jobs), size):
            self._predict_together(jobs[start : start + size])

    def _predict_together(self, jobs: list[Job]) -> None:
        jobs = [job for job in jobs if job.is_live]
        if not jobs:
            return
        spent = {exchange: dict(exchange.budget.spent) for exchange in {job.exchange for job in jobs}}
        try:
            with self._step("predict", *(job.exchange for job in jobs)):
                outcomes = self._outcomes([job.value for job in jobs])
        except InferenceError as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
        else:
            for job, outcome in zip(jobs, outcomes, strict=True):
                self._settle(job, outcome)
            return
        # Outside the handler, whose traceback would hold on to the memory that may have been the trouble.
        for exchange, before in spent.items():
            exchange.budget.spent = before
        if self._has_own_prediction:  # which may have changed what it was given
            self._read(jobs)
        self._predict_together(jobs[: len(jobs) // 2])
        self._predict_together(jobs[len(jobs) // 2 :])

    def _outcomes(self, batch: list[Any]) -> Sequence[Prediction | BaseException]:
        if self._hooks.predict:
            return [Prediction(self._hooks.predict(batch[0], self.task.model, context=self.context))]
        if not self._hooks.predict_batch:
            return self.task.predict(batch)
        count = len(batch)
        results = self._hooks.predict_batch(batch, self.task.model, context=self.context)
        if isinstance(results, str | bytes | dict) or not hasattr(results, "__len__") or len(results) != count:
            raise InferenceError(f"predict_batch_fn must return a list as long as its batch, which had {count}.", 500)
        return [result if isinstance(result, BaseException) else Prediction(result) for result in results]

    def _settle(self, job: Job, outcome: Prediction | BaseException) -> None:
        if isinstance(outcome, Prediction):
            job.value = outcome.value
            job.exchange.usage.truncated += outcome.truncated
            job.exchange.usage.tokens += outcome.tokens
            return
        try:
            with self._step("predict", job.exchange):
                raise outcome
        except InferenceError as error:
            job.fail(error)

    def _respond(self, exchange: Exchange) -> Response | Stream:
        try:
            body, content_type = self._transform(exchange) if self._hooks.transform else self._postprocess(exchange)
            if not isinstance(body, bytes):
                chunks = self._chunks(body, exchange)
                next(chunks)
                return Stream(exchange.response(b"", content_type), chunks)
            Limit.ANSWER_BYTES.check(len(body), self._settings)
            return exchange.response(body, content_type)
        except InferenceError as error:
            response = error_response(error)
            response.usage = exchange.usage
            return response
        finally:
            exchange.release()

    def _transform(self, exchange: Exchange) -> tuple[Body, str]:
        assert self._hooks.transform
        with self._step("predict", exchange):
            body = for_hook(exchange.request.body, exchange.content_type)
            arguments = self.task.model, body, exchange.content_type.without("charset"), exchange.accept
            return read_reply(self._hooks.transform(*arguments, context=self.context), exchange.accept)

    def _postprocess(self, exchange: Exchange) -> tuple[Body, str]:
        if exchange.error:
            raise exchange.error
        if not (hook := self._hooks.postprocess):
            predictions = [{"error": job.error.message} if job.error else job.value for job in exchange.jobs]
            with self._step("postprocess", exchange):
                return encode(predictions, exchange.accept, exchange.decoded, self._settings)

        lines, size, content_type = [], 0, read_reply(b"", exchange.accept)[1]
        for job in exchange.jobs:
            if self._predicts_by_record:
                self._predict([job])
            try:
                if job.is_live:
                    with self._step("postprocess", exchange):
                        result = hook(job.value, exchange.accept, context=self.context)
                        body, content_type = read_reply(result, exchange.accept)
                        if not exchange.decoded.is_lines:
                            return body, content_type
                        lines.append(as_line(body, self._settings))
                        size += len(lines[-1])
            except InferenceError as error:
                job.fail(error)
            if job.error:
                lines.append(write_json({"error": job.error.message}) + b"\n")
            Limit.ANSWER_BYTES.check(size, self._settings)
        if exchange.error:
            raise exchange.error
        return b"".join(lines), content_type

    def _chunks(self, parts: Iterator[Any], exchange: Exchange) -> Generator[bytes, None, None]:
        """Yields once when the first part is ready, so that a failure up to there still gets its status."""

        def pull() -> bytes | None:
            with self._step("predict" if self._hooks.transform else "postprocess", exchange):
                return next(map(chunk_bytes, parts), None)

        try:
            chunk = pull()
            yield b""
            while chunk is not None:
                yield chunk
                chunk = pull()
        finally:
            with self._step("postprocess", exchange):
                getattr(parts, "close", lambda: None)()
            caller.current = None
