"""For `check --samples`, which must not take sampled text for an answer that varies by mistake."""

from typing import Any

from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.patches.registry import Replacement, Scope, wraps


@wraps("torch:multinomial", scope=Scope.ON_DEMAND)
def note_sampling(original: Replacement, *arguments: Any, **keywords: Any) -> Any:
    """Tells `check` when a script's own loop draws tokens at random."""
    if caller.current:
        caller.current.usage.has_sampled = True
    return original(*arguments, **keywords)
