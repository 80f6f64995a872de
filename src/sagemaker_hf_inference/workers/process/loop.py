"""Answer the requests that a worker is given."""

import logging
import os
from typing import TYPE_CHECKING

from sagemaker_hf_inference.messages import Request, Response, Stream
from sagemaker_hf_inference.workers.process.watchdog import deadline, gpu_is_broken

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.service import HandlerService


def answer(service: "HandlerService", requests: list[Request], seconds: float) -> list[Response | Stream]:
    with deadline(seconds):
        answers = service.handle(requests)
        if any(isinstance(one, Response) and one.status >= 400 for one in answers) and gpu_is_broken():
            # Without an answer, so that the front tries each request again on a sound worker.
            logger.error("The CUDA context is broken, which only a new process mends")
            os._exit(1)
    return answers
