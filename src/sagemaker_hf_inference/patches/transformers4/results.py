"""What calls gave in transformers 4, where 5 gives something else with no error."""

import sys
from functools import cache
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.patches.registry import edits, listed, wrap, wraps
from sagemaker_hf_inference.patches.transformers4 import FOR_SCRIPTS_ON_5

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_TWO_TOWERS = ("clip", "siglip", "siglip2", "clap", "blip", "align", "altclip", "chinese_clip")


@wraps("transformers.modeling_utils:PreTrainedModel.__call__", **FOR_SCRIPTS_ON_5)
def call_model(call: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Gives attention weights for `output_attentions`, and refuses the `head_mask` that transformers 5 ignores."""
    if keywords.get("head_mask") is not None and "head_mask" not in type(model).forward.__code__.co_varnames:
        raise InferenceError(
            "transformers 5 would ignore head_mask. Put transformers==4.57.* in code/requirements.txt.", 500
        )
    if not keywords.get("output_attentions") or model.config._attn_implementation != "sdpa":
        return call(model, *arguments, **keywords)
    model.config._attn_implementation = "eager"  # no other gives its weights
    try:
        return call(model, *arguments, **keywords)
    finally:
        model.config._attn_implementation = "sdpa"


@listed("transformers:PreTrainedModel.generation_config")
def move_generation_settings(holder: Any) -> None:
    """Follows a load_fn's `model.config.max_length = 50`, for which `generate` would fail in transformers 5."""
    for model in [one for one in models_within(holder) if not is_transformers_before(5) and one.can_generate()]:
        for name, value in getattr(model.config, "_get_generation_parameters", dict)().items():
            setattr(model.generation_config, name, value)
            vars(model.config).pop(name, None)


@edits(*(f"transformers.models.{name}.modeling_{name}" for name in _TWO_TOWERS), **FOR_SCRIPTS_ON_5)
def pool_features(module: Any) -> None:
    """Has `get_text_features` and its like give the embeddings themselves."""

    def get_features(method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        output = method(*arguments, **keywords)
        is_wanted = "return_dict" not in keywords and hasattr(output, "pooler_output") and is_called_by_script()
        return _in_both_forms(output.pooler_output, output) if is_wanted else output

    for owner in [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__]:
        for name in {f"get_{kind}_features" for kind in ("text", "image", "audio")} & vars(owner).keys():
            wrap(owner, name, get_features)


@wraps("transformers.tokenization_utils_base:PreTrainedTokenizerBase.apply_chat_template", **FOR_SCRIPTS_ON_5)
def apply_chat_template(apply: Any, /, *arguments: Any, **options: Any) -> Any:
    """Has `apply_chat_template` give the token ids themselves."""
    result = apply(*arguments, **options)
    gave_ids = "return_dict" not in options and hasattr(result, "keys") and is_called_by_script()
    return _in_both_forms(result["input_ids"], result) if gave_ids else result


def is_called_by_script() -> bool:
    """Whether the patch that asks was called from the user's code. Libraries know which version they run on."""
    frame: Any = sys._getframe()
    while (name := frame.f_globals.get("__name__", "")).startswith("sagemaker_hf_inference.patches."):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return not name.startswith("sagemaker_hf_inference.") and not any(one in file for one in _LIBRARY_FOLDERS)


def _in_both_forms(value: Any, fields: Any) -> Any:
    """Version 4's tensor or list, which also has version 5's named `fields`. Whatever is computed from it is plain."""
    if isinstance(value, list):
        both: Any = _List(value)
    elif hasattr(value, "as_subclass"):
        both = value.as_subclass(_tensor_class())
    else:
        return fields
    both.fields = dict(fields)
    return both


class _WithFields:
    fields: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name != "fields" and name in self.fields:
            return self.fields[name]
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return self.fields[key] if isinstance(key, str) else super().__getitem__(key)  # type: ignore[misc]

    def __contains__(self, key: Any) -> bool:
        return key in self.fields if isinstance(key, str) else super().__contains__(key)  # type: ignore[misc]

    def keys(self) -> Any:
        return self.fields.keys()

    def values(self) -> Any:
        return self.fields.values()

    def items(self) -> Any:
        return self.fields.items()

    def get(self, key: str, default: Any = None) -> Any:
        return self.fields.get(key, default)

    def pop(self, *arguments: Any) -> Any:
        is_name = arguments and isinstance(arguments[0], str)
        return self.fields.pop(*arguments) if is_name else super().pop(*arguments)  # type: ignore[misc]


class _List(_WithFields, list[Any]):
    pass


@cache
def _tensor_class() -> Any:
    import torch

    class Tensor(_WithFields, torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        def to(self, *arguments: Any, **keywords: Any) -> Any:
            moved = self.as_subclass(torch.Tensor).to(*arguments, **keywords)
            fields = {name: one.to(moved.device) if torch.is_tensor(one) else one for name, one in self.items()}
            return _in_both_forms(moved, fields)

    return Tensor
