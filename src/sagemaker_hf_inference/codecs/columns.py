"""A table's columns as a script sees them: under each name that it may ask for, or refused if it is not given them."""

import ast
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError, StartupError


def normal_name(name: str) -> str:
    """The name as a key is usually written: `Customer Tier` is `customer_tier`."""
    return "_".join(name.replace("\ufeff", "").lower().split())


def loose_name(name: str) -> str:
    """What all spellings of a name share: its letters and digits, in one case."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def by_key(titles: list[str]) -> dict[str, str]:
    """A header's titles, each under a key of its own: one that repeats is numbered, as in id_2."""
    names = [title.strip() for title in titles]
    keyed: dict[str, str] = {}
    for name, title in zip(names, titles, strict=True):
        numbered = (key for number in count(2) if (key := f"{name}_{number}") not in keyed and key not in names)
        keyed[next(numbered) if name in keyed else name] = title
    return keyed or {"inputs": "inputs"}


def free_names(wanted: Iterable[str], own: Iterable[str]) -> list[str]:
    """A free column name for each of `wanted`, as a file with the true labels often has `label` already."""
    taken = {str(name).strip().lower() for name in own}
    names: dict[str, None] = {}
    for name in wanted:
        while name.lower() in taken or name in names:
            name = f"predicted_{name}"
        names[name] = None
    return list(names)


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


class ScriptColumns:
    """A column goes in under its own name, in lower case, and as the script's source spells it.

    A preprocess_fn parses the request itself, so no dict of ours could match the names as it asks for them.
    """

    def __init__(self, titles: dict[str, str], sources: Iterable[bytes]) -> None:
        """`titles` has each column's name as written, by its key in a record."""
        names = {key: title.strip() for key, title in titles.items() if title.strip()}
        asked = defaultdict(set)
        for word in {word for source in sources for word in _keys_in(source)}:
            asked[loose_name(word)].add(word)
        alike = defaultdict(list)
        for name in names.values():
            alike[loose_name(name)].append(name)
        for loose, group in alike.items():
            if len(group) > 1 and (unclear := sorted(word for word in asked[loose] if group.count(word) != 1)):
                raise StartupError(
                    f"The script may read {unclear[0]!r}, which could be the column {group[0]!r} or {group[1]!r}. "
                    "Rename one of them. If the script reads no column but the input, add --no-columns."
                )
        self._spellings = {key: [normal_name(key), *sorted(asked[loose_name(key)])] for key in names}

    def added_to(self, request: Any, record: dict[str, Any]) -> Any:
        if not isinstance(request, dict):
            return request
        named = {key: value for key, value in record.items() if key in self._spellings}
        columns = {spelling: value for key, value in named.items() for spelling in self._spellings[key]} | named
        # In a table, the parameters can only be JSON in a cell, and a row that has none has an empty cell.
        if parameters := columns.pop("parameters", None):
            with suppress(ValueError, TypeError, RecursionError):
                parameters = json.loads(parameters)
            columns["parameters"] = parameters
        return columns | request


def _keys_in(source: bytes) -> Iterator[str]:
    """What Python code may use as a key: its strings, its functions' parameters and its classes' fields."""
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Constant(value=str(word)) | ast.arg(arg=word) | ast.AnnAssign(target=ast.Name(id=word)):
                    yield word
