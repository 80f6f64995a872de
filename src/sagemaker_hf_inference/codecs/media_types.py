"""Parse Content-Type and Accept headers, and choose the type of an answer."""

import mimetypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class MediaType:
    name: str  # in lower case, as the client spelled it
    parameters: tuple[str, ...] = ()  # each "key=value", as sent

    @classmethod
    def parse(cls, header: str) -> "MediaType":
        name, _, rest = header.partition(";")
        return cls(name.strip().lower(), tuple(_split(rest, ";")))

    @property
    def kind(self) -> str:
        """The one name that we use for all spellings of this type."""
        return JSON if self.name.endswith("+json") else _SPELLINGS.get(self.name, self.name)

    def parameter(self, key: str) -> str | None:
        values = (item.partition("=")[2].strip().strip("\"'") for item in self.parameters if _key(item) == key)
        return next(values, None)

    def without(self, key: str) -> str:
        return "; ".join([self.name, *(item for item in self.parameters if _key(item) != key)])

    @property
    def weight(self) -> float:
        try:
            weight = float(self.parameter("q") or 1)
        except ValueError:
            return 1.0
        return weight if 0 <= weight <= 1 else 1.0


def content_type_of_file(file: Path | None, data: bytes) -> str:
    if file and (known := _BY_ENDING.get(file.suffix.lower()) or mimetypes.guess_type(file)[0]):
        return known
    return JSON if data.removeprefix(b"\xef\xbb\xbf").lstrip()[:1] in (b"{", b"[") else TEXT


def negotiate(accept: str, offered: Sequence[str]) -> MediaType:
    """The type that the client likes best among `offered`, whose order settles what a wildcard means."""
    ranges = [MediaType.parse(item) for item in _split(accept, ",")] or [MediaType(ANY)]
    choices = []
    for preference, kind in enumerate(offered):
        patterns = (kind, kind.partition("/")[0] + "/*", ANY)
        matches = [(patterns.index(r.kind), position) for position, r in enumerate(ranges) if r.kind in patterns]
        if matches:
            # The most specific range gives the weight, so "text/csv;q=0, */*" rules CSV out.
            vagueness, position = min(matches)
            name = kind if vagueness else ranges[position].name
            choices.append((-ranges[position].weight, vagueness, position, preference, name))
    if not choices or min(choices)[0] == 0:
        raise InferenceError(f"This answer cannot be sent as {accept[:200]}. Accept one of: {', '.join(offered)}.", 406)
    return MediaType(min(choices)[-1])


def first_choice(accept: str, default: str) -> str:
    """The content type for a body that a hook made itself, knowing `accept`."""
    ranges = [MediaType.parse(item) for item in _split(accept, ",")]
    named = [r for r in ranges if "*" not in r.name and r.weight > 0]
    return max(named, key=lambda r: r.weight).without("q") if named else default


def _split(text: str, separator: str) -> list[str]:
    """Split at each separator that is outside quotes."""
    parts = re.findall(rf'(?:"[^"]*"|[^{separator}])+', text)
    return [part.strip() for part in parts if part.strip()]


def _key(parameter: str) -> str:
    return parameter.partition("=")[0].strip().lower()
