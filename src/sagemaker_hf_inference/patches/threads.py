"""What a script with async hooks needs, as those run beside the worker's own thread and start threads of their own."""

import contextvars
import os
import threading
from functools import partial
from typing import Any

from sagemaker_hf_inference.patches.registry import Scope, wraps
from sagemaker_hf_inference.tasks import caller

_encoding = threading.RLock()
os.register_at_fork(before=_encoding.acquire, after_in_parent=_encoding.release, after_in_child=_encoding.release)


@wraps("threading:Thread.start", scope=Scope.ON_DEMAND)
def start_in_context(start: Any, thread: Any) -> None:
    """Gives a thread that an async hook starts that hook's context and guards."""
    if caller.of_task.get():
        thread.run = partial(contextvars.copy_context().run, thread.run)
    start(thread)


@wraps("concurrent.futures.thread:ThreadPoolExecutor.submit", scope=Scope.ON_DEMAND)
def submit_in_context(submit: Any, pool: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Gives the work that an async hook submits to a pool of threads that hook's context and guards."""
    if not caller.of_task.get():
        return submit(pool, function, *arguments, **keywords)
    work = partial(contextvars.copy_context().run, function, *arguments, **keywords)
    return contextvars.Context().run(submit, pool, work)  # as a thread that the pool starts now will serve others too


@wraps(
    "transformers.tokenization_utils_tokenizers:TokenizersBackend._encode_plus", releases=">=5", scope=Scope.ON_DEMAND
)
@wraps(
    "transformers.tokenization_utils_fast:PreTrainedTokenizerFast._batch_encode_plus",
    releases="<5",
    scope=Scope.ON_DEMAND,
)
def encode_alone(encode: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Lets one thread tokenize at a time, as a call's truncation and padding are set on the tokenizer itself."""
    with _encoding:
        return encode(*arguments, **keywords)
