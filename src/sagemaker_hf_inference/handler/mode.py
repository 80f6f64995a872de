"""The one table that decides how requests share a worker: alone, batched, overlapped or concurrent."""

import inspect
from typing import Literal

from msgspec.structs import replace

from sagemaker_hf_inference.core.messages import Mode, Sharing
from sagemaker_hf_inference.handler.hooks import Hooks
from sagemaker_hf_inference.handler.traits import ModelTraits

ALONE, BATCHED, OVERLAPPED, CONCURRENT = Sharing

_TRY_OVERLAP = (
    "To see whether --batch-hooks would keep its answers and gain speed, run `sagemaker-hf check MODEL --samples FILE`."
)
_CANNOT_OVERLAP = (
    "--batch-hooks needs a PyTorch encoder or a stock generating model. For another model, write a predict_batch_fn."
)

AFTER_MODEL_CHANGE = Mode(ALONE, "the script changed its model while requests overlapped")


def decide(hooks: Hooks, model: ModelTraits) -> Mode:
    """The first row whose condition holds, as `awaiting` changes it for an async script."""
    stateless, asked = _is_stateless(hooks), hooks.asks_overlap
    may_join = _may_join_default(hooks)
    batches, generates = may_join and model.task_batches, may_join and model.task_generates
    filters = generates and hooks.postprocess is not None  # which would see two streams at once
    was_asked, unseen = "--batch-hooks or BATCH_HOOKS is on", "no hook could mix two requests up"
    why_alone = "this model is not batched" if stateless else "the script may keep a request's state in a global"
    exclusive: Literal["request", "stream"] = "stream" if stateless else "request"
    table = [
        (hooks.predict_batch, Mode(BATCHED, "the script has a predict_batch_fn")),
        # The default prediction.
        (filters and asked, Mode(OVERLAPPED, was_asked, generates=True)),
        (filters, Mode(BATCHED, unseen, "stream", generates=True)),
        (generates, Mode(BATCHED, unseen, generates=True)),
        (batches, Mode(BATCHED, unseen, "stream")),
        (stateless and not hooks.load, Mode(ALONE, why_alone, exclusive)),
        # The script's own model, or hooks that could tell.
        (asked and model.has_shared_generator, Mode(OVERLAPPED, was_asked, generates=True)),
        (asked and model.has_shared_engine, Mode(OVERLAPPED, was_asked, "stream")),
        (asked, Mode(ALONE, "this model's calls cannot be batched", exclusive, advice=_CANNOT_OVERLAP)),
        (model.may_be_shared, Mode(ALONE, why_alone, exclusive, advice=_TRY_OVERLAP)),
        (not stateless, Mode(ALONE, why_alone, exclusive, advice=_CANNOT_OVERLAP)),
        (True, Mode(ALONE, why_alone, exclusive)),
    ]
    chosen = next(mode for holds, mode in table if holds)
    return awaiting(chosen, hooks.first_async.name) if hooks.first_async else chosen


def awaiting(mode: Mode, hook: str) -> Mode:
    """An async script has said that it keeps no request's data in globals, so nothing needs the worker to itself."""
    if mode.batches:
        return replace(mode, reason=f"{mode.reason}, and {hook} is async", exclusive=None, awaits=True)
    return replace(mode, sharing=CONCURRENT, reason=f"{hook} is async", exclusive=None, awaits=True)


def prepare_for(hooks: Hooks) -> Sharing:
    """How the model's calls may come to be shared. Its engines must be told before it is loaded."""
    if hooks.predict_batch:  # which makes one call for its whole batch
        return ALONE
    if hooks.asks_overlap and (hooks.load or not _is_stateless(hooks)):
        return OVERLAPPED
    return BATCHED if _may_join_default(hooks) else ALONE


def _may_join_default(hooks: Hooks) -> bool:
    """Whether requests may share the default prediction."""
    return not hooks.own_prediction if hooks.first_async else _is_stateless(hooks)


def _is_stateless(hooks: Hooks) -> bool:
    """Whether the script sees each request in only one call of one hook, and so cannot carry state to the next."""
    if hooks.own_prediction or (hooks.preprocess and (hooks.load or hooks.postprocess)):
        return False
    return not (hooks.postprocess and inspect.isgeneratorfunction(hooks.postprocess.function))
