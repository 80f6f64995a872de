"""Checks for the plain values that a caller sends. Each can say what it expects, for the refusal."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError

_MAX_INT32 = 2**31 - 1  # native code takes no more
_MAX_TEXT_LENGTH = 100_000
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Check:
    expected: str
    accepts: Callable[[Any], bool]
    members: Mapping[str, "Check"] | None = None  # of an object whose names are known
    binds_only_callers: bool = False  # as other values work too, but a caller is not trusted with them
    drops_null: bool = False  # as the library would take it for a value, and fail
    schema: Mapping[str, Any] = field(default_factory=dict, compare=False)  # JSON Schema, as far as that can say it

    def __or__(self, other: "Check") -> "Check":
        return Check(
            f"{self.expected}, or {other.expected}",
            lambda value: self.accepts(value) or other.accepts(value),
            schema={"anyOf": [self.schema, other.schema]},
        )

    def described(self) -> dict[str, Any]:
        """Its JSON Schema, with words for what that cannot say."""
        members = {"properties": {name: one.described() for name, one in self.members.items()}} if self.members else {}
        return {**self.schema, **members, "description": self.expected}

    def check(self, name: str, value: Any) -> None:
        if not self.accepts(value):
            raise InferenceError(f'The parameter "{name}" must be {self.expected}.')


def whole(lowest: int = 1, highest: int = _MAX_INT32) -> Check:
    return Check(
        f"a whole number from {lowest} to {highest}",
        lambda value: type(value) is int and lowest <= value <= highest,
        schema={"type": "integer", "minimum": lowest, "maximum": highest},
    )


def number(lowest: float = 0, highest: float = 1e6) -> Check:
    return Check(
        f"a number from {lowest:g} to {highest:g}",
        lambda value: type(value) in (int, float) and lowest <= value <= highest,
        schema={"type": "number", "maximum": highest} | ({"minimum": lowest} if math.isfinite(lowest) else {}),
    )


def text(longest: int = _MAX_TEXT_LENGTH, shortest: int = 0) -> Check:
    return Check(
        f"a text of {shortest} to {longest} characters" if shortest else f"a text of up to {longest} characters",
        lambda value: isinstance(value, str) and shortest <= len(value) <= longest and not has_surrogate(value),
        schema={"type": "string", "minLength": shortest, "maxLength": longest},
    )


def matching(pattern: str, expected: str) -> Check:
    return Check(
        expected,
        lambda value: text(200).accepts(value) and bool(re.fullmatch(pattern, value)),
        schema={"type": "string", "pattern": f"^(?:{pattern})$"},
    )


def one_of(*choices: str, any_case: bool = False) -> Check:
    return Check(
        f"one of {', '.join(choices)}",
        lambda value: isinstance(value, str) and (value.lower() if any_case else value) in choices,
        schema={"enum": list(choices)},
    )


def list_of(item: Check, longest: int, shortest: int = 0) -> Check:
    count = f"{shortest} to {longest}" if shortest else f"up to {longest}"
    return Check(
        f"a list of {count} items, each {item.expected}",
        lambda value: (
            isinstance(value, list | tuple) and shortest <= len(value) <= longest and all(map(item.accepts, value))
        ),
        schema={"type": "array", "items": item.schema, "minItems": shortest, "maxItems": longest},
    )


def pair_of(first: Check, second: Check) -> Check:
    return Check(
        f"a pair: {first.expected}, then {second.expected}",
        lambda value: (
            isinstance(value, list | tuple) and len(value) == 2 and first.accepts(value[0]) and second.accepts(value[1])
        ),
        schema={"type": "array", "prefixItems": [first.schema, second.schema], "minItems": 2, "maxItems": 2},
    )


def object_of(members: Mapping[str, Check]) -> Check:
    return Check("an object", lambda value: isinstance(value, dict), members, schema={"type": "object"})


def for_callers(check: Check) -> Check:
    return replace(check, binds_only_callers=True)


def never_null(checks: Mapping[str, Check]) -> dict[str, Check]:
    return {name: replace(check, drops_null=True) for name, check in checks.items()}


def has_surrogate(value: str) -> bool:
    """Whether a text has half of a surrogate pair, which has no UTF-8 form and so makes tokenizers raise."""
    return not value.isascii() and bool(_SURROGATE.search(value))


FLAG = Check("true or false", lambda value: isinstance(value, int) and value in (0, 1), schema={"type": "boolean"})
# For each new set of these, transformers builds a table over its whole vocabulary, which grows with their lengths.
STOP_TEXTS = text(64, 1) | list_of(text(64, 1), 16)


def check_parameters(
    parameters: Mapping[str, Any],
    known: Mapping[str, Check],
    is_callers: Callable[[str], bool],
    *,
    all_values: bool = True,
    all_names: bool = True,
) -> dict[str, Any]:
    """A copy of `parameters` that holds nothing from the caller but known names with plain, checked values.

    A script or an operator may add any name. Their values are checked unless `all_values` is off. With `all_names`
    off, unknown names pass at the top level, for code that gives them a meaning of its own.
    """
    checked = {}
    for name, value in parameters.items():
        if (check := known.get(name)) is None:
            if all_names and is_plain(value) and is_callers(name):
                if value is None:
                    continue
                raise unknown_name("parameter", name, known)
        elif value is None and check.drops_null:
            continue
        elif check.accepts is FLAG.accepts and FLAG.accepts(value):
            value = bool(value)
        elif check.members is not None and isinstance(value, dict):
            value = check_parameters(value, check.members, is_callers, all_values=all_values)
        elif value is not None and not check.accepts(value):
            binds_all = all_values and not check.binds_only_callers
            if is_plain(value) and (binds_all or is_callers(name)):
                check.check(name, value)
        checked[name] = value
    return checked


def require_width(dimensions: int | None, width: int) -> None:
    """Refuse a request for a wider embedding than the model's."""
    if dimensions and dimensions > width:
        raise InferenceError(f'"dimensions" must be at most {width}, which the model gives.')


def is_plain(value: Any) -> bool:
    """Whether JSON could have held `value`. Anything else was made by a script."""
    if isinstance(value, dict | list):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def unknown_name(kind: str, name: str, known: Collection[str]) -> InferenceError:
    """The refusal of a parameter or a field, with the name that may have been meant."""
    import difflib

    advice = f"Leave it out. These are known: {', '.join(known)}."
    if close := difflib.get_close_matches(name[:100], known, 1, 0.8):
        advice = f"Correct it to {close[0]!r}, or leave it out."
    return InferenceError(f"There is no {kind} {name[:30]!r} here. {advice}")
