"""From a variable's text to its value."""

import json
import logging
import math
import re
from collections.abc import Callable
from typing import Any

Parser = Callable[[str], Any]  # raises ValueError with the form that it expects


def whole_number(lowest: int = 1, highest: int | None = None) -> Parser:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < lowest or (highest is not None and int(text) > highest):
            raise ValueError(f"a whole number from {lowest}" + (f" to {highest}" if highest else " up"))
        return int(text)

    return parse


def duration(unit: str, factor: int) -> Parser:
    def parse(text: str) -> float:
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 < number < 1e7:
            raise ValueError(f"a number of {unit} above 0")
        return number * factor

    return parse


def one_of(*choices: str) -> Parser:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError("one of " + ", ".join(choices))
        return text.lower()

    return parse


def switch(text: str) -> bool:
    if text.lower() in ("y", "yes", "t", "true", "on", "1"):
        return True
    if text.lower() in ("n", "no", "f", "false", "off", "0"):
        return False
    raise ValueError("true or false")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError('a JSON object, such as {"top_k": 2}')
    return value


def log_level(text: str) -> int:
    level = int(text) if text.isdecimal() else logging.getLevelName(text.upper())
    if not isinstance(level, int):
        raise ValueError("debug, info, warning, error, or Python's number for one of them")
    return level


def payload_megabytes(text: str) -> int:
    # A batch job says 0 for "no limit"; the largest body that SageMaker sends anywhere stands in for that.
    return (whole_number(0)(text) or 1024) * 2**20


def batch_strategy(text: str) -> str:
    # The API spells it MultiRecord, and the container's contract MULTI_RECORD.
    spellings = {"multirecord": "MULTI_RECORD", "singlerecord": "SINGLE_RECORD"}
    if (strategy := spellings.get(text.lower().replace("_", ""))) is None:
        raise ValueError("MULTI_RECORD or SINGLE_RECORD")
    return strategy


def core_list(text: str) -> tuple[int, ...]:
    spans = [part.strip().split("-") for part in text.split(",")]
    if not all(end.isdecimal() and len(end) < 4 for span in spans for end in span):
        raise ValueError("a core or a range of them, such as 0-3")
    return tuple(core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))


def origins(text: str) -> tuple[str, ...]:
    given = tuple(part.strip().lower().removesuffix("/") for part in text.split(","))
    if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/*\s]+", origin) for origin in given):
        raise ValueError("origins such as https://app.example.com or http://localhost:3000, with commas, or *")
    return given


def host_names(text: str) -> tuple[str, ...]:
    given = tuple(part.strip().lower().removesuffix(".") for part in text.split(","))
    if not all(re.fullmatch(r"\*|(\*\.)?[\w.-]+", name) for name in given):
        raise ValueError("names with no scheme or port, such as models.example.com or *.example.com, with commas, or *")
    return given


def ports(text: str) -> tuple[int, ...]:
    return tuple(port(part.strip()) for part in text.split(","))


count = whole_number()
port = whole_number(1, 65535)
seconds = duration("seconds", 1)
minutes = duration("minutes", 60)
