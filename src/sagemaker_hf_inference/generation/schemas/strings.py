"""The formats and the patterns of strings that llguidance lacks, or reads more loosely than validators do."""

import re

from sagemaker_hf_inference.core.generation import as_list
from sagemaker_hf_inference.generation.schemas.unions import Schema

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(letter: str) -> str:
    return f"({letter}{{4}})*({letter}[AQgw]==|{letter}{{2}}[AEIMQUYcgkosw048]=)?"


_PATTERNS = {
    "date": _DATE,  # its own has a 29 February in every year, a year 0, and leap seconds
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    **dict.fromkeys(("base64", "byte"), _base64("[A-Za-z0-9+/]")),
    "base64url": _base64("[A-Za-z0-9_-]"),
}
_NARROWER = {"idn-email": "email", "idn-hostname": "hostname"}
_NARROWER |= dict.fromkeys(("url", "iri", "uri-reference", "iri-reference"), "uri")
_KNOWN = ("duration", "email", "hostname", "ipv4", "ipv6", "uri")  # to llguidance
_SHORT_NUMBERS = "^([0-9]{0,6}[A-Z])*$"  # a longer duration overflows
_ANY_TEXT = ("binary", "password", "path", "file-path", "directory-path")
# The negative look-aheads in pydantic's decimals and zod's addresses, as patterns that need none.
_NEGATIVE = {"(?!^[-+.]*$)": "[^-+.]", r"(?!\.)": "^([^.]|$)", r"(?!.*\.\.)": r"^\.?([^.]+\.)*[^.]*$"}
_LOOK_AHEAD = re.compile(r"\^(\(\?[=!]((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\\\[])*)\))(?![?*+{])")


def rewrite_string(schema: Schema) -> None:
    """Change a schema's "format" and "pattern" in place. Raises ValueError for a format that has no known meaning."""
    patterns = _without_look_aheads(schema.pop("pattern")) if isinstance(schema.get("pattern"), str) else []
    if isinstance(name := schema.get("format"), str) and "string" in as_list(schema.get("type", "string")):
        del schema["format"]
        if name in _PATTERNS:
            patterns.append(f"^{_PATTERNS[name]}$")
        elif name in _KNOWN or name in _NARROWER:
            schema["format"] = _NARROWER.get(name, name)
            patterns += [_SHORT_NUMBERS] if name == "duration" else []
        elif name not in _ANY_TEXT and not (patterns or "allOf" in schema):  # by which zod spells out its own formats
            raise ValueError(f'the format "{name[:40]}" is not known. Give a "pattern" for it, or leave it out')
    if patterns:
        schema["pattern"] = patterns.pop()
    if patterns:
        schema["allOf"] = [*schema.get("allOf", ()), *({"pattern": pattern} for pattern in patterns)]


def _without_look_aheads(pattern: str) -> list[str]:
    """Patterns that together ask what this one does with the look-aheads at its beginning."""
    others = []
    while (found := _LOOK_AHEAD.match(pattern)) and (found[1].startswith("(?=") or found[1] in _NEGATIVE):
        others.append(_NEGATIVE.get(found[1], f"^({found[2]})"))
        pattern = "^" + pattern[found.end() :]
    return [*others, pattern]
