"""Whether a model runs only the libraries' own code. A script may add hooks and layers, or replace any function."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

OUR_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = ("transformers.", "torch.nn.modules.")
# Whose decorators and helpers the libraries use, and we in our patches.
_TRUSTED = {"transformers", "torch", "huggingface_hub", "kernels", "typing_extensions", OUR_PACKAGE}
_TRUSTED |= sys.stdlib_module_names
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def is_stock(model: Any, *, with_peft: bool = False) -> bool:
    """Whether only the libraries' own code runs in the model. A script's might read a global, which a graph cannot."""
    if has_foreign_hook(hook_tables(model)):
        return False
    functions = (getattr(owner, name) for owner, names in functions_of(model) for name in names)
    libraries, trusted = ((*_LIBRARIES, "peft."), {*_TRUSTED, "peft"}) if with_peft else (_LIBRARIES, _TRUSTED)
    are_theirs = (type(one).__module__.startswith(libraries) and not has_own_method(one) for one in model.modules())
    return all(are_theirs) and all(package_of(one) in trusted for one in functions)


def can_overlap(model: Any) -> bool:
    """Whether several calls of `generate` may take turns, as the model keeps nothing of one in itself."""
    grows_positions = any(getattr(module, "rope_type", None) in ("dynamic", "longrope") for module in model.modules())
    keeps_cache = model.generation_config.cache_implementation not in (None, "dynamic", "hybrid")
    keeps_state = getattr(model, "_is_stateful", False) or grows_positions or keeps_cache
    return is_stock(model, with_peft=True) and not keeps_state


def functions_of(model: Any) -> Iterator[tuple[Any, list[str]]]:
    """Each class of the model's layers with the names of its methods, and each modeling file with its functions."""
    import torch

    classes = dict.fromkeys(map(type, model.modules()))
    files = dict.fromkeys(kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models."))
    of_any_layer = set(dir(torch.nn.Module)) - {"forward"}
    for owner in (*classes, *filter(None, map(sys.modules.get, files))):
        names = (name for name in dir(owner) if name not in of_any_layer)
        yield owner, [name for name in names if inspect.isfunction(inspect.getattr_static(owner, name, None))]


def package_of(function: Any) -> str:
    """Where a function was written. Its `__module__` would not tell, as `functools.wraps` copies that."""
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]


def has_own_method(layer: Any) -> bool:
    """Whether a method has been replaced in this one object. Whoever undoes that may leave the bound method behind."""
    return any(
        inspect.isfunction(method := getattr(type(layer), name, None))
        and getattr(value, "__func__", None) is not method
        and not type(value).__module__.startswith(OUR_PACKAGE)
        for name, value in vars(layer).items()
    )


def hook_tables(model: Any) -> list[dict[int, Any]]:
    from torch.nn.modules import module as torch_modules

    for_all_modules = [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
    return [*for_all_modules, *(getattr(module, name) for module in model.modules() for name in _HOOKS)]


def has_foreign_hook(tables: list[dict[int, Any]]) -> bool:
    if not any(tables):
        return False
    # transformers leaves hooks of its own behind once it has been asked for hidden states.
    hooks = (hook for table in filter(None, tables) for hook in table.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
