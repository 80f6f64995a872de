"""What calls of a model did in transformers 4, and do otherwise in 5 with no error."""

import functools
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.patches.engines.discovery import models_within
from sagemaker_hf_inference.patches.model_calls import wrap_model_calls
from sagemaker_hf_inference.patches.transformers4.both_forms import in_both_forms, is_called_by_script


def bridge_calls(module: Any) -> None:
    def call(model: Any, run: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if keywords.get("head_mask") is not None and "head_mask" not in type(model).forward.__code__.co_varnames:
            raise InferenceError(
                "transformers 5 would ignore head_mask. Put transformers==4.57.* in code/requirements.txt.", 500
            )
        if not keywords.get("output_attentions") or model.config._attn_implementation != "sdpa":
            return run(*arguments, **keywords)
        model.config._attn_implementation = "eager"  # no other gives its weights
        try:
            return run(*arguments, **keywords)
        finally:
            model.config._attn_implementation = "sdpa"

    wrap_model_calls(module, call)


def bridge_features(module: Any) -> None:
    """`get_text_features` and its like gave the embeddings themselves."""
    for owner in [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__]:
        for name in {f"get_{kind}_features" for kind in ("text", "image", "audio")} & vars(owner).keys():
            setattr(owner, name, _pooled(getattr(owner, name)))


def _pooled(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def get_features(*arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        is_wanted = "return_dict" not in keywords and hasattr(output, "pooler_output") and is_called_by_script()
        return in_both_forms(output.pooler_output, output) if is_wanted else output

    return get_features


def move_generation_settings(holder: Any) -> None:
    """Follow a load_fn's `model.config.max_length = 50`, for which `generate` would fail."""
    for model in [one for one in models_within(holder) if one.can_generate()]:
        for name, value in getattr(model.config, "_get_generation_parameters", dict)().items():
            setattr(model.generation_config, name, value)
            vars(model.config).pop(name, None)
