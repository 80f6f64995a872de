"""Pictures, recordings and documents: a table with a row for each file."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.tables import Format, Reading, Row, plain_name, unpacked
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring.journal import Outcome

COLUMN = "file"
_TABLES = (media_types.CSV, media_types.JSON, media_types.JSON_LINES)
_DOCUMENTS = (".md", ".rst", ".html", ".htm", ".xml", ".eml")
_BINARY = (".pdf", ".npy")


def is_media(name: str) -> bool:
    path = plain_name(Path(name))
    return media_types.content_type_of_file(path, b"").startswith(("image/", "audio/", "video/"))


def is_whole(name: str, reading: Reading, *, text_lines: bool, documents: bool = True) -> bool:
    """Whether a file is one input, and not a table."""
    if reading.content_type:
        kind = media_types.MediaType.parse(reading.content_type).kind
        return not text_lines if kind == media_types.TEXT else kind not in _TABLES
    if (ending := plain_name(Path(name)).suffix.lower()) == ".txt":
        return not text_lines
    return is_media(name) or ending in _BINARY or (documents and ending in _DOCUMENTS)


def request_for(fetched: AbstractContextManager[Path], settings: Settings, reading: Reading) -> Request | Outcome:
    """The file as an endpoint would be sent it, or why it cannot be read."""
    try:
        with fetched as path, unpacked(path) as file:
            body = file.read(settings.max_request_bytes + 1)
    except StartupError as error:
        return Outcome(500, str(error), False)
    if len(body) > settings.max_request_bytes:
        return Outcome(413, f"It has over {settings.max_request_bytes} bytes. Raise MMS_MAX_REQUEST_SIZE.", False)
    name = plain_name(path)
    is_text = name.suffix.lower() in (".txt", *_DOCUMENTS)
    by_name = media_types.TEXT if is_text else media_types.content_type_of_file(name, b"")
    charset = f"; charset={reading.encoding}" if reading.encoding else ""
    return Request("transform", body, {"content-type": (reading.content_type or by_name) + charset}, is_row=True)


class FileNames:
    """What `Scored` needs of a table."""

    format, delimiter, is_plain_utf8 = Format.JSON_LINES, ",", True

    def __init__(self, names: Iterable[str]) -> None:
        self._names, self.titles = list(names), {COLUMN: COLUMN}

    def rows(self) -> Iterator[Row]:
        return (Row({COLUMN: name}, None) for name in self._names)
