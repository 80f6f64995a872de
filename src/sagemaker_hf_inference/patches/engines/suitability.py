"""Which of a script's models get an engine though nobody asked for one."""

from typing import Any

from sagemaker_hf_inference.patches.engines.code import has_only_library_code

_PICTURE_HEADS = ("", "ImageClassification", "ImageClassificationWithTeacher")


def is_stock(model: Any) -> bool:
    """Whether only the libraries' own code runs in the model. A script's might read a global, which a graph cannot."""
    from sagemaker_hf_inference.patches.engines.watch import has_hooks

    return not has_hooks(model) and has_only_library_code(model)


def is_usual(model: Any) -> bool:
    """Whether an encoder's usual call is one that an engine can honour, so that making one is not in vain."""
    config, head = model.config, type(model).__name__.partition("For")[2]
    if config.output_attentions or config.output_hidden_states or not config.return_dict:
        return False
    if model.main_input_name == "pixel_values":  # detectors and the like take pictures of any size
        return head in _PICTURE_HEADS
    return bool(head) or not has_decoder(model)  # whose usual call returns a cache


def has_decoder(model: Any) -> bool:
    is_said = any(getattr(model.config, name, False) for name in ("is_decoder", "is_encoder_decoder"))
    return is_said or any(getattr(module, "is_causal", False) for module in model.modules())


def can_overlap(model: Any) -> bool:
    """Whether several calls of `generate` may take turns, as the model keeps nothing of one in itself."""
    grows_positions = any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in model.modules())
    keeps_cache = model.generation_config.cache_implementation not in (None, "dynamic", "hybrid")
    return is_stock(model) and not (getattr(model, "_is_stateful", False) or grows_positions or keeps_cache)
