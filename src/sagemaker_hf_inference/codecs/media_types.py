"""Media types: parse Content-Type and Accept headers, choose the type of an answer, and tell that of a file."""

import mimetypes
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import mimeparse

from sagemaker_hf_inference.core.errors import InferenceError

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
TEXT = "text/plain"
NPY = "application/x-npy"
BYTES = "application/octet-stream"
FORM = "application/x-www-form-urlencoded"
EVENTS = "text/event-stream"
ANY = "*/*"

_SPELLINGS = {
    **dict.fromkeys(["text/json", "application/x-json"], JSON),
    **dict.fromkeys(["application/jsonl", "application/x-jsonl", "application/x-jsonlines"], JSON_LINES),
    **dict.fromkeys(["application/json-lines", "application/x-ndjson", "application/ndjson"], JSON_LINES),
    **dict.fromkeys(["application/csv", "text/x-csv", "text/tab-separated-values"], CSV),
    **dict.fromkeys(["application/x-text"], TEXT),
    **dict.fromkeys(["application/npy"], NPY),
    **dict.fromkeys(["image/jpg", "image/pjpeg"], "image/jpeg"),
    **dict.fromkeys(["image/x-image", "application/x-image"], "image/png"),
    **dict.fromkeys(["audio/x-wav", "audio/wave", "audio/vnd.wave"], "audio/wav"),
    **dict.fromkeys(["application/ogg", "application/x-audio"], "audio/ogg"),
    "*": ANY,
}
_BY_ENDING = {
    ".jsonl": JSON_LINES,
    ".ndjson": JSON_LINES,
    ".csv": CSV,
    ".tsv": CSV,
    ".npy": NPY,
    ".webp": "image/webp",
    ".flac": "audio/flac",
    ".ogg": "audio/ogg",
    ".m4a": "audio/mp4",
}
_MAX_LENGTH = 1024  # of a type with its parameters, as SageMaker allows. mimeparse takes quadratic time.
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[\[{]")
_RANGE = re.compile(r"[^/,]+/[^/,]+")  # mimeparse raises on any other
_LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,])+')  # a comma may stand inside quotes


@dataclass(frozen=True)
class MediaType:
    name: str  # in lower case, as the client spelled it
    parameters: str = ""  # as sent, from the first semicolon on

    @staticmethod
    @lru_cache
    def parse(header: str) -> "MediaType":
        name, semicolon, rest = header.partition(";")
        return MediaType(name.strip().lower(), semicolon + rest.rstrip())

    @property
    def kind(self) -> str:
        """The one name that we use for all spellings of this type."""
        return JSON if self.name.endswith("+json") else _SPELLINGS.get(self.name, self.name)

    def parameter(self, key: str) -> str | None:
        return _parsed(self.parameters).get(key)

    def without(self, key: str) -> str:
        """The header, less one parameter."""
        return self.name + re.sub(rf"(?i);\s*{key}\s*=[^;]*", "", self.parameters) if self.parameters else self.name


@lru_cache
def _parsed(parameters: str) -> dict[str, str]:
    """The parameters by name. They always include a weight from 0 to 1, as "q"."""
    return mimeparse.parse_media_range(ANY + parameters[:_MAX_LENGTH])[2]


def _weighted_ranges(accept: str) -> list[tuple[MediaType, float]]:
    ranges = [MediaType.parse(item) for item in _LIST_ITEM.findall(accept) if item.strip()]
    return [(one, float(_parsed(one.parameters)["q"])) for one in ranges]


@lru_cache
def negotiate(accept: str, offered: tuple[str, ...]) -> MediaType:
    """The offered type that the client likes best, as it spells it. The client's order breaks a tie, and then ours."""
    ranges = _weighted_ranges(accept) or [(MediaType(ANY), 1)]
    named = [one for one, _ in ranges if one.kind in offered]
    preferred = [*dict.fromkeys([*(one.kind for one in named), *offered])]
    usual_spelling = ",".join(f"{one.kind};q={weight}" for one, weight in ranges if _RANGE.fullmatch(one.kind))
    if not (best := mimeparse.best_match(preferred[::-1], usual_spelling)):
        raise InferenceError(f"This answer cannot be sent as {accept[:200]}. Accept one of: {', '.join(offered)}.", 406)
    return MediaType(next((one.name for one in named if one.kind == best), best))


@lru_cache
def first_choice(accept: str, default: str) -> str:
    """The content type for a body that a hook made itself, knowing `accept`."""
    named = [(one, weight) for one, weight in _weighted_ranges(accept) if "*" not in one.name and weight]
    return max(named, key=lambda pair: pair[1])[0].without("q") if named else default


def content_type_of_file(file: Path | None, data: bytes) -> str:
    if file and (known := _BY_ENDING.get(file.suffix.lower()) or mimetypes.guess_type(file)[0]):
        return known
    return JSON if _JSON_START.match(data) else TEXT
