"""What surrounds each step of a request: its context, log id, guards and timing, and the status of its failure."""

import logging
import os
import threading
import time
import traceback
from collections.abc import Sequence
from contextlib import closing

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.coroutines import Coro, Interrupted, Result
from sagemaker_hf_inference.core.errors import InferenceError, classify, classify_default
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.messages import Description, Usage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.exchange import Exchange
from sagemaker_hf_inference.handler.overlap.run import raise_if_interrupted
from sagemaker_hf_inference.patches import transformers4
from sagemaker_hf_inference.patches.guards import caller, layers
from sagemaker_hf_inference.tasks.base import UserModelError

logger = logging.getLogger(__name__)


class Step:
    """One step of some requests. Inside it, the context, the log and the guards point at them."""

    def __init__(self, steps: "Steps", name: str, exchanges: Sequence[Exchange]) -> None:
        self._steps, self._name = steps, name
        self._processors = [exchange.processor for exchange in exchanges]
        self._exchanges = list(dict.fromkeys(exchanges))
        self._log_id = ",".join(exchange.request.id for exchange in self._exchanges)
        # Several requests share a new budget. If together they pass it, they are tried again in halves.
        self._caller = self._exchanges[0].caller
        if len(self._exchanges) > 1:
            requests = [one.request for one in self._exchanges]
            self._caller = caller.Caller(requests, Budget(steps.settings), self._caller.usage)

    def __enter__(self) -> None:
        self._steps.context.request_processor, caller.current = self._processors, self._caller
        self._caller.thread = threading.current_thread()
        layers.steps += self._steps.has_script
        self._token, self._started = logs.request_id.set(self._log_id), time.monotonic()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Add up the time, and give any failure its status. sys.exit() in a hook must not end the worker either."""
        self._add_time(self._started)
        layers.steps -= self._steps.has_script
        try:
            raise_if_interrupted()
            if isinstance(error, Interrupted):
                return
            if error is None:
                error, self._caller.refusal_in_thread = self._caller.refusal_in_thread, None
            if error is not None:
                raise self._steps.report(error, self._name, self._exchanges[0].usage) from None
        finally:
            logs.request_id.reset(self._token)

    def run(self, work: Coro[Result]) -> Coro[Result]:
        """Do pausable work in this step, and leave the step at each pause, when other requests may run."""
        with closing(work):
            while True:
                with self:
                    try:
                        wait = next(work)
                    except StopIteration as end:
                        return end.value
                paused = time.monotonic()
                yield wait
                if wait:  # its generator has worked for it meanwhile
                    self._add_time(paused)

    def _add_time(self, since: float) -> None:
        name, now = self._name, time.monotonic()
        for exchange in self._exchanges:
            seconds, spans = exchange.usage.seconds, exchange.usage.spans
            seconds[name] = seconds.get(name, 0) + now - since
            spans[name] = spans[name][0] if name in spans else since, now


class Steps:
    """Makes the steps of one worker, and reports their failures."""

    def __init__(self, description: Description, settings: Settings, context: Context) -> None:
        self._description, self.settings, self.context = description, settings, context
        self.has_script = description.script is not None

    def __call__(self, name: str, *exchanges: Exchange) -> Step:
        return Step(self, name, exchanges)

    def report(self, error: BaseException, step: str, usage: Usage) -> InferenceError:
        """Log a failure, note it in `usage` if it is the script's, and give what its caller is told."""
        hook_name = self._description.steps[step]
        is_ours = hook_name == "default"
        name = f"The default {step} step" if is_ours else hook_name
        if isinstance(error, UserModelError) and error.__cause__:
            error, is_ours = error.__cause__, False
        # An iterator that predict_fn returned runs while it is being encoded.
        is_ours = is_ours and not (step == "postprocess" and self._ran_script(error))
        verdict = classify_default(error, name) if is_ours else classify(error, name, reads_body=step == "preprocess")
        if not is_ours and transformers4.may_be_the_cause(error):
            verdict = InferenceError(f"{verdict.message.rstrip('.')}. {transformers4.ADVICE}", verdict.status)
        level = logging.ERROR if verdict.status >= 500 else logging.WARNING
        if not is_ours:
            usage.exceptions.append((self._culprit(step), type(error).__name__))
        hides_a_fault = not is_ours and verdict.status >= 500 and error.__cause__
        if isinstance(error, InferenceError) and not hides_a_fault:
            logger.log(level, "%s refused the request with %d: %s", name, verdict.status, verdict.message)
        else:
            logger.log(level, "%s failed, which gives %d", name, verdict.status, exc_info=error)
        return InferenceError(self.settings.without_secrets(verdict.message), verdict.status)

    def _culprit(self, step: str) -> str:
        """The hook whose code has run in a step. In a default step, that is what an earlier hook returned."""
        steps = self._description.steps
        return next((steps[one] for one in (step, "predict", "load") if steps[one] != "default"), "model")

    def _ran_script(self, error: BaseException) -> bool:
        folder = os.path.dirname(self._description.script or "") + os.sep
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        return self._description.steps["predict"] != "default" and any(file.startswith(folder) for file in files)
