"""Work on the nested fields of AWS's requests.

While we plan, a resource's `Tags` are a dict and its one production variant stands without a list, so that both merge
and compare like any other field.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

Fields = dict[str, Any]

VARIANT = "ProductionVariants"


def merged(fields: Mapping[str, Any], patch: Mapping[str, Any]) -> Fields:
    """Apply a JSON merge patch: objects merge, None deletes, and all else replaces."""
    result = deepcopy(dict(fields))
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, Mapping):
            result[name] = merged(result[name] if isinstance(result.get(name), dict) else {}, value)
        else:
            result[name] = deepcopy(value)
    return result


def given(**fields: Any) -> Fields:
    """Those of `fields` that have a value."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def remove(fields: Fields, path: str) -> bool:
    """Delete the field at a dotted path, and say whether it was there. The last name may have dots of its own."""
    if path in fields:
        del fields[path]
        return True
    name, _, rest = path.partition(".")
    return isinstance(fields.get(name), dict) and remove(fields[name], rest)


def as_request(fields: Fields) -> Fields:
    """Put tags and the variant in the lists that AWS takes."""
    request = dict(fields)
    if tags := request.pop("Tags", None):
        request["Tags"] = [{"Key": key, "Value": value} for key, value in tags.items()]
    if VARIANT in request:
        request[VARIANT] = [request[VARIANT]]
    return request
