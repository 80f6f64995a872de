"""Stock transformers models that compute what a script's model, or a part of one, does. Engines are made from these.

Each shares the script's weights where it can, and changes nothing of the script's.
"""

import copy
import sys
from typing import Any

from sagemaker_hf_inference.engines.stock import is_stock

_TOWERS = ("text_model", "vision_model")


def has_adapter(model: Any) -> bool:
    """Whether peft's layers are all that keeps a model from being stock."""
    return has_peft_layers(model) and is_stock(model, with_peft=True)


def has_peft_layers(model: Any) -> bool:
    return "peft" in sys.modules and any(map(_is_pefts, model.modules()))


def merged(model: Any) -> Any:
    """A copy of a model with its active adapters merged in. Raises whatever peft does for a kind that cannot be."""
    if _is_pefts(model):
        layer = copy.deepcopy(model)
        if hasattr(layer, "unload_and_optionally_merge_module"):  # such as a head that was trained whole
            return merged(layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None))
        if layer.disable_adapters and layer.merged:
            layer.unmerge()
        elif not (layer.disable_adapters or layer.merged):
            layer.merge()
        return merged(layer.get_base_layer())
    twin = object.__new__(type(model))
    vars(twin).update({name: one.copy() if isinstance(one, dict) else one for name, one in vars(model).items()})
    twin._modules.update({name: merged(part) for name, part in model._modules.items() if part is not None})
    vars(twin).pop("forward", None)  # which is bound to the original
    return twin


def towers_of(model: Any) -> list[tuple[Any, Any]]:
    """Each tower of a model such as CLIP, with a transformers model that does nothing but call it."""
    import torch

    found = []
    for name, tower in model.named_children():
        if name not in _TOWERS:
            continue
        # Before transformers 5 they are bare modules, each with a model class of nearly its name.
        kind = type(tower).__name__
        wrapper = getattr(sys.modules[type(tower).__module__], kind.removesuffix("Transformer") + "Model", None)
        if kind.endswith("Transformer") and wrapper:
            whole = object.__new__(wrapper)
            torch.nn.Module.__init__(whole)
            whole.config, whole.name_or_path, whole.training = tower.config, model.name_or_path, False
            whole.add_module(name, tower)
            found.append((tower, whole))
        elif hasattr(tower, "main_input_name"):
            found.append((tower, tower))
    return found


def _is_pefts(layer: Any) -> bool:
    return type(layer).__module__.startswith("peft.")
