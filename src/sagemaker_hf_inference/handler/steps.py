"""What surrounds each step of a request: its context, log id, guards and timing, and the status of its failure."""

import logging
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from sagemaker_hf_inference import logs
from sagemaker_hf_inference.errors import InferenceError, classify, classify_default
from sagemaker_hf_inference.handler.context import Context
from sagemaker_hf_inference.handler.exchange import Exchange
from sagemaker_hf_inference.limits import Budget
from sagemaker_hf_inference.messages import Description
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks.base import UserModelError
from sagemaker_hf_inference.tasks.guards import caller

logger = logging.getLogger(__name__)


class Steps:
    def __init__(self, description: Description, settings: Settings, context: Context) -> None:
        self._description, self._settings, self._context = description, settings, context

    @contextmanager
    def running(self, step: str, *exchanges: Exchange) -> Iterator[None]:
        """Point the context and the log at `exchanges`, time the step, and give any failure its status."""
        distinct = list(dict.fromkeys(exchanges))
        self._context.request_processor = [exchange.processor for exchange in exchanges]
        token = logs.request_id.set(",".join(exchange.request.id for exchange in distinct))
        caller.current = current = self._caller_of(distinct)
        started = time.perf_counter()
        try:
            yield
            if refusal := current.refusal_in_thread:
                current.refusal_in_thread = None
                raise refusal
        except BaseException as error:  # sys.exit() in a hook must not end the worker either
            raise self._reported(error, step) from None
        finally:
            logs.request_id.reset(token)
            for exchange in distinct:
                exchange.usage.seconds[step] = exchange.usage.seconds.get(step, 0) + time.perf_counter() - started

    def _caller_of(self, exchanges: list[Exchange]) -> caller.Caller:
        """Whom the guards check a step against. Several requests share a new budget, and are halved past it."""
        if len(exchanges) == 1:
            return exchanges[0].caller
        return caller.Caller([exchange.request for exchange in exchanges], Budget(self._settings))

    def _reported(self, error: BaseException, step: str) -> InferenceError:
        hook_name = self._description.steps[step]
        is_ours = hook_name == "default"
        name = f"The default {step} step" if is_ours else hook_name
        if isinstance(error, UserModelError) and error.__cause__:
            error, is_ours = error.__cause__, False
        # An iterator that predict_fn returned runs while it is being encoded.
        is_ours = is_ours and not (step == "postprocess" and self._ran_script(error))
        verdict = classify_default(error, name) if is_ours else classify(error, name, reads_body=step == "preprocess")
        level = logging.ERROR if verdict.status >= 500 else logging.WARNING
        if is_ours and isinstance(error, InferenceError):
            logger.log(level, "%s refused the request with %d: %s", name, verdict.status, verdict.message)
        else:
            logger.log(level, "%s failed, which gives %d", name, verdict.status, exc_info=error)
        return InferenceError(self._settings.without_secrets(verdict.message), verdict.status)

    def _ran_script(self, error: BaseException) -> bool:
        folder = os.path.dirname(self._description.script or "") + os.sep
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        return self._description.steps["predict"] != "default" and any(file.startswith(folder) for file in files)
