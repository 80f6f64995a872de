"""Tell the front how a worker runs now, with each answer. A script may leave its engine, or never call it."""

from sagemaker_hf_inference.core.messages import Answered, Ended, EngineUse, Event, Running
from sagemaker_hf_inference.handler.facts import substitutes_within
from sagemaker_hf_inference.handler.service import HandlerService
from sagemaker_hf_inference.patches.engines import record


class RunningReport:
    def __init__(self, service: HandlerService) -> None:
        self._service = service
        self._engines: list[EngineUse] = []
        self._if_uncalled: list[EngineUse] = []
        description = service.description
        has_engine = description.facts.engine and not description.uses_defaults("predict")
        if has_engine and substitutes_within(service.task.model):  # only those note their calls
            self._if_uncalled = [EngineUse(None, None, "no request has called the model that was given one")]
        record.take()  # the calls of the load

    def add_to(self, event: Event) -> None:
        if isinstance(event, Answered):
            usage, has_succeeded = event.response.usage, event.response.status < 400
        elif isinstance(event, Ended) and event.usage:
            usage, has_succeeded = event.usage, not event.error
        else:
            return
        has_predicted = has_succeeded and "predict" in usage.seconds
        self._engines = record.take() or self._engines or (self._if_uncalled if has_predicted else [])
        batcher = self._service.batcher
        usage.running = Running(self._engines, batcher.is_sharing if batcher else self._service.description.batches)
