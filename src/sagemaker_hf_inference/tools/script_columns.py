"""Give a script a row's columns, each under the names that it may ask for."""

import ast
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from sagemaker_hf_inference.codecs.columns import loose_name, normal_name
from sagemaker_hf_inference.core.errors import StartupError


class ScriptColumns:
    """A column goes in under its own name, in lower case, and as the script's source spells it.

    A preprocess_fn parses the request itself, so no dict of ours could match the names as it asks for them.
    """

    def __init__(self, names: Sequence[str], sources: Iterable[bytes]) -> None:
        asked = defaultdict(set)
        for word in {word for source in sources for word in _keys_in(source)}:
            asked[loose_name(word)].add(word)
        alike = defaultdict(list)
        for name in names:
            alike[loose_name(name)].append(name)
        for loose, group in alike.items():
            if len(group) > 1 and (unclear := sorted(word for word in asked[loose] if group.count(word) != 1)):
                raise StartupError(
                    f"The script may read {unclear[0]!r}, which could be the column {group[0]!r} or {group[1]!r}. "
                    "Rename one of them. If the script reads no column but the input, add --no-columns."
                )
        self._spellings = {name: [normal_name(name), *sorted(asked[loose_name(name)])] for name in names}

    def added_to(self, request: Any, record: dict[str, Any]) -> Any:
        if not isinstance(request, dict):
            return request
        columns = {key: value for name, value in record.items() for key in self._spellings.get(name, ())} | record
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
