"""Note each transformers model that a script makes, as it may keep one where no search would find it."""

import os
import sys
import weakref
from types import FrameType
from typing import Any

from sagemaker_hf_inference.engines import substitutes
from sagemaker_hf_inference.patches.registry import Scope, wraps
from sagemaker_hf_inference.tasks import caller, weights

_MODEL = "transformers.modeling_utils:PreTrainedModel"
_STARTS_THREADS = ("Thread", "async def")

before_load: "weakref.WeakMethod[Any] | None" = None
after_load: "weakref.WeakMethod[Any] | None" = None  # is given a model that the script has loaded in a request
_made: list[weakref.ref[Any]] = []
_loads: list[None] = []  # one for each that is under way


@wraps(f"{_MODEL}.__init__", f"{_MODEL}.__setstate__", scope=Scope.SCRIPT)
def note_model(make: Any, model: Any, /, *arguments: Any, **keywords: Any) -> None:
    """Notes the models that a script builds, loads, unpickles or copies, so that they get engines."""
    make(model, *arguments, **keywords)
    if _is_called_by_script():
        _made.append(weakref.ref(model))
        substitutes.is_loading = True


@wraps(f"{_MODEL}.from_pretrained", scope=Scope.SCRIPT)
def note_load(load: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Frees the models that a script has dropped before it loads another, and keeps that from an engine until whole."""
    is_later = not weights.Incomplete.current and _is_called_by_script()
    if is_later and before_load and (free := before_load()):
        free()
    _loads.append(None)
    try:
        loaded = load(*arguments, **keywords)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        if is_later and after_load and (admit := after_load()):
            admit(model)
        if is_later and caller.operator and any(map(caller.operator.names, _STARTS_THREADS)):
            from sagemaker_hf_inference.engines.watch import own_weights

            own_weights(model)  # now, while no thread is reading them
        return loaded
    finally:
        _loads.pop()


def take() -> list[weakref.ref[Any]]:
    """The models that have been made since this was last called. The script may have dropped any."""
    substitutes.is_loading = bool(_loads)
    return [_made.pop(0) for _ in range(0 if _loads else len(_made))]


def _is_called_by_script() -> bool:
    if not (caller.operator and caller.operator.code):
        return False
    folder = os.path.join(caller.operator.code, "")
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(folder):
        frame = frame.f_back
    return frame is not None
