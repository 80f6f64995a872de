"""Which of a script's models get an engine though nobody asked for one."""

from typing import Any

_LIBRARIES = ("transformers.", "torch.nn.modules.")
_PICTURE_HEADS = ("", "ImageClassification", "ImageClassificationWithTeacher")


def is_stock(model: Any) -> bool:
    """Whether only the libraries' own code runs in the model. A script's might read a global, which a graph cannot."""
    from sagemaker_hf_inference.engines.patching.watch import has_hooks

    return not has_hooks(model) and all(map(_is_stock_layer, model.modules()))


def is_usual(model: Any) -> bool:
    """Whether an encoder's usual call is one that an engine can honour, so that making one is not in vain."""
    config, head = model.config, type(model).__name__.partition("For")[2]
    if config.output_attentions or config.output_hidden_states or not config.return_dict:
        return False
    if model.main_input_name == "pixel_values":  # detectors and the like take pictures of any size
        return head in _PICTURE_HEADS
    # A bare decoder's caller may want its cache.
    return bool(head) or not any(getattr(module, "is_causal", False) for module in model.modules())


def can_overlap(model: Any) -> bool:
    """Whether several calls of `generate` may take turns, as the model keeps nothing of one in itself."""
    grows_positions = any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in model.modules())
    keeps_cache = model.generation_config.cache_implementation not in (None, "dynamic", "hybrid")
    return is_stock(model) and not (getattr(model, "_is_stateful", False) or grows_positions or keeps_cache)


def _is_stock_layer(module: Any) -> bool:
    function = getattr(module.forward, "__func__", None)
    has_stock_forward = function is type(module).forward and getattr(function, "__module__", "").startswith(_LIBRARIES)
    return has_stock_forward and type(module).__module__.startswith(_LIBRARIES)
