"""Check what a caller sent against a msgspec type. A refusal names the field and what it takes, never the value."""

import difflib
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
from msgspec import inspect as types

from sagemaker_hf_inference.core.errors import InferenceError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PATH = re.compile(r" - at `(?:key` in `)?\$([\w.\[\]-]{0,200})`$")
_NAMED_FIELD = re.compile(r"Object (contains unknown|missing required) field `(.*)`", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HALF_A_PAIR = "A text has half of a surrogate pair, as when it is cut inside an emoji."
_MAX_WARNINGS, _MAX_NAME_LENGTH = 100, 60  # callers choose the names

_warned: set[tuple[str, str]] = set()


def convert(value: Any, kind: type[T], *, noun: str = "field", strict: bool = True) -> T:
    """`value` as a `kind`, or a 400. A top-level null counts as left out. Without `strict`, "5" passes for 5.

    A struct's `__post_init__` raises InferenceError for what its types cannot say.
    """
    if isinstance(value, dict):
        value = {name: one for name, one in value.items() if one is not None}
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), types.type_info(kind), noun) from None
    except UnicodeEncodeError:
        raise InferenceError(_HALF_A_PAIR) from None


def expected(kind: Any) -> str:
    """A type in words, such as "a whole number from 1 to 5". A `msgspec.Meta(description=...)` takes their place."""
    return _in_words([types.type_info(kind)])


def unknown_name(noun: str, name: str, known: Collection[str]) -> InferenceError:
    """The refusal of a parameter or a field, with the name that may have been meant."""
    advice = f"Leave it out. These are known: {', '.join(known)}."
    if close := difflib.get_close_matches(name[:100], known, 1, 0.8):
        advice = f"Correct it to {close[0]!r}, or leave it out."
    return InferenceError(f"There is no {noun} {name[:30]!r} here. {advice}")


def warn_of_unknown(names: Iterable[object], known: Collection[str], what: str) -> None:
    """Log once that a name is ignored, as it is most often misspelt. `what` is such as "In a request, the field"."""
    for name in (str(one)[:_MAX_NAME_LENGTH] for one in names if one not in known):
        if len(_warned) >= _MAX_WARNINGS:
            return
        if (what, name) not in _warned:
            _warned.add((what, name))
            advice = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, known, 1, 0.8))
            logger.warning("%s %r is unknown, and is ignored.%s", what, name, advice)


def has_surrogate(text: str) -> bool:
    """Whether a text has half of a surrogate pair, which has no UTF-8 form and so makes tokenizers raise."""
    return not text.isascii() and bool(_SURROGATE.search(text))


def require_encodable(text: str) -> None:
    if has_surrogate(text):
        raise InferenceError(_HALF_A_PAIR)


def _refusal(message: str, root: types.Type, noun: str) -> InferenceError:
    """msgspec's own words may quote the value, so only the path and the field's name are taken from them."""
    place = _PATH.search(message)
    path, named = place[1] if place else "", _NAMED_FIELD.match(_PATH.sub("", message))
    if named and named[1] == "contains unknown":
        known = [name for one in _members(_at(root, path)) for name in _fields(one)]
        return unknown_name(noun, named[2], dict.fromkeys(known))
    path += f".{named[2]}" if named else ""
    subject = f'The {noun} "{path.removeprefix(".")}"' if path else "The body"
    verb = "is missing. It must be" if named else "must be"
    return InferenceError(f"{subject} {verb} {_in_words(_at(root, path))}.")


def _at(root: types.Type, path: str) -> list[types.Type]:
    """The types that may stand at a path such as ".messages[0].role"."""
    found = [root]
    for index, name in re.findall(r"\[(.*?)\]|\.([\w-]+)", path):
        found = [child for one in _members(found) if (child := _fields(one).get(name) if name else _item(one, index))]
    return found


def _members(kinds: Iterable[types.Type]) -> Iterator[types.Type]:
    for kind in kinds:
        if isinstance(kind, types.UnionType | types.Metadata):
            yield from _members(kind.types if isinstance(kind, types.UnionType) else [kind.type])
        else:
            yield kind


def _fields(kind: Any) -> dict[str, types.Type]:
    tag = {kind.tag_field: types.LiteralType((kind.tag,))} if getattr(kind, "tag_field", None) else {}
    return {**tag, **{field.encode_name: field.type for field in getattr(kind, "fields", ())}}


def _item(kind: types.Type, index: str) -> types.Type | None:
    if isinstance(kind, types.TupleType) and index.isdecimal():
        return kind.item_types[min(int(index), len(kind.item_types) - 1)]
    return getattr(kind, "value_type" if index == "..." else "item_type", None)


def _in_words(kinds: Iterable[types.Type]) -> str:
    return ", or ".join(dict.fromkeys(filter(None, map(_describe, kinds)))) or "null"


def _describe(kind: types.Type) -> str:
    match kind:
        case types.Metadata():
            return (kind.extra_json_schema or {}).get("description") or _describe(kind.type)
        case types.UnionType():
            return _in_words(kind.types)
        case types.BoolType():
            return "true or false"
        case types.IntType() | types.FloatType():
            bounds = {"from": kind.ge, "above": kind.gt, "to" if kind.ge is not None else "up to": kind.le}
            words = [f" {word} {at:.12g}" for word, at in (bounds | {"below": kind.lt}).items() if at is not None]
            return ("a whole number" if isinstance(kind, types.IntType) else "a number") + "".join(words)
        case types.StrType():
            return "a text" + _size(kind, "characters") + (f" that matches {kind.pattern}" if kind.pattern else "")
        case types.LiteralType():
            return "one of " * (len(kind.values) > 1) + ", ".join(map(str, kind.values))
        case types.TupleType():
            return "a list of " + ", then ".join(map(_describe, kind.item_types))
        case types.CollectionType():
            each = "" if isinstance(kind.item_type, types.AnyType) else f", each {_describe(kind.item_type)}"
            return "a list" + _size(kind, "items") + each
        case types.NoneType():
            return ""
    return "any value" if isinstance(kind, types.AnyType | types.RawType) else "an object"


def _size(kind: types.StrType | types.CollectionType, unit: str) -> str:
    if kind.max_length is None:
        return f" of {kind.min_length} or more {unit}" if kind.min_length else ""
    return f" of {kind.min_length or 'up'} to {kind.max_length} {unit}"
