"""Match the names of a table's columns, and keep a script from overlooking those that it was not given."""

from collections.abc import Iterable
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError


def normal_name(name: str) -> str:
    """The name as a key is usually written: `Customer Tier` is `customer_tier`."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def loose_name(name: str) -> str:
    """What all spellings of a name share: its letters and digits, in one case."""
    return "".join(filter(str.isalnum, name.casefold())) or name


class WithoutColumns(dict[Any, Any]):
    """What was read of a CSV. Asking it for another of the CSV's columns is an error, and never gives a default."""

    def __init__(self, value: dict[Any, Any], withheld: dict[str, str] | None = None) -> None:
        """`withheld` has each column by its loose name. Libraries leave it out, as they copy a dict by its type."""
        super().__init__(value)
        self._withheld = withheld or {}

    def _check(self, key: object) -> None:
        if isinstance(key, str) and not super().__contains__(key) and (name := self._withheld.get(loose_name(key))):
            raise InferenceError(
                f"The script reads {key!r}, but is given a CSV's inputs without its column {name[:100]!r}. "
                f'Send JSON Lines, with "inputs" and "{key}" on each line, or read the CSV in a preprocess_fn.'
            )

    def __missing__(self, key: object) -> Any:
        self._check(key)
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        self._check(key)
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().get(key, default)

    def pop(self, key: Any, *default: Any) -> Any:
        self._check(key)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._check(key)
        return super().setdefault(key, default)

    def copy(self) -> "WithoutColumns":
        return WithoutColumns(self, self._withheld)


def without_columns(request: dict[str, Any], names: Iterable[str]) -> WithoutColumns:
    """A CSV's request, which refuses these columns at its top and in each input that has several fields."""
    withheld = {loose_name(name): name for name in names}
    rows = [WithoutColumns(row, withheld) if isinstance(row, dict) else row for row in request["inputs"]]
    return WithoutColumns(request | {"inputs": rows}, withheld)
