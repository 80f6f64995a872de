"""Results that were a tensor or a list in transformers 4 and have named fields in 5. A script gets one that is both."""

import sys
from functools import cache
from typing import Any

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")


def is_called_by_script() -> bool:
    """Whether the function that asks was called from the user's code. Libraries know which version they run on."""
    caller = sys._getframe(2)
    name, file = caller.f_globals.get("__name__", ""), caller.f_code.co_filename
    return not name.startswith("sagemaker_hf_inference.") and not any(one in file for one in _LIBRARY_FOLDERS)


def in_both_forms(value: Any, fields: Any) -> Any:
    """`value`, which can also be read as `fields` can. Whatever is computed from it is plain."""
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
            return in_both_forms(moved, fields)

    return Tensor
