"""The Python functions that a model runs, and whose they are. A script may replace any of them."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

OUR_PACKAGE = __name__.partition(".")[0]
_LIBRARIES = ("transformers.", "torch.nn.modules.")
# Whose decorators and helpers the libraries use, and we in our patches.
_TRUSTED = {"transformers", "torch", "huggingface_hub", "kernels", "typing_extensions", OUR_PACKAGE}
_TRUSTED |= sys.stdlib_module_names


def functions_of(model: Any) -> Iterator[tuple[Any, list[str]]]:
    """Each class of the model's layers with the names of its methods, and each modeling file with its functions."""
    import torch

    classes = dict.fromkeys(map(type, model.modules()))
    files = dict.fromkeys(kind.__module__ for kind in classes if kind.__module__.startswith("transformers.models."))
    of_any_layer = set(dir(torch.nn.Module)) - {"forward"}
    for owner in (*classes, *filter(None, map(sys.modules.get, files))):
        names = (name for name in dir(owner) if name not in of_any_layer)
        yield owner, [name for name in names if inspect.isfunction(inspect.getattr_static(owner, name, None))]


def has_only_library_code(model: Any) -> bool:
    """Whether every layer is the libraries' own, with none of its methods replaced, in it or in its class."""
    functions = (getattr(owner, name) for owner, names in functions_of(model) for name in names)
    return all(map(_is_library_layer, model.modules())) and all(package_of(one) in _TRUSTED for one in functions)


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


def _is_library_layer(layer: Any) -> bool:
    return type(layer).__module__.startswith(_LIBRARIES) and not has_own_method(layer)
