"""One log format for the front and the workers, with no token in it."""

import io
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from datetime import datetime, timezone
from typing import Any, TextIO

from sagemaker_hf_inference.core import progress
from sagemaker_hf_inference.core.settings import Settings

request_id: ContextVar[str] = ContextVar("request_id", default="")

# At INFO these report every HTTP call, graph rewrite or batch, and at DEBUG their credentials.
_NOISY_LIBRARIES = (
    "httpx httpx2 httpcore httpcore2 urllib3 boto3 botocore s3transfer filelock onnxscript onnx_ir "
    "sentence_transformers"
)
# A line break in a caller's text must not start what looks like another entry, nor an escape drive a terminal.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), 127, 0x85, 0x9B) if code != 9} | {10: "\n    "}


class _Formatter(logging.Formatter):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def format(self, record: logging.LogRecord) -> str:
        message = self._settings.without_secrets(super().format(record))
        if self._settings.log_format == "json":
            time = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
            entry = {"time": time, "level": record.levelname, "logger": record.name, "message": message}
            return json.dumps(entry | ({"request_id": request_id.get()} if request_id.get() else {}))
        about = f" [{request_id.get()}]" if request_id.get() else ""
        return f"{self.formatTime(record)} {record.levelname}{about} {message.translate(_CONTROLS)}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """The first names, and how many more there are, for a message that must stay short."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def configure(settings: Settings, stream: TextIO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(settings))
    logging.basicConfig(handlers=[handler], level=settings.log_level, force=True)
    for name in _NOISY_LIBRARIES.split():
        logging.getLogger(name).setLevel(logging.WARNING)
    progress.logger.setLevel(logging.INFO if settings.progress else logging.WARNING)


def for_printing(stream: TextIO, settings: Settings) -> TextIO:
    """What a hook prints to. Its lines stay as they are, unless they must become JSON or may hold a token."""
    if settings.log_format == "json":
        formatter, about = _Formatter(settings), {"name": "print", "levelname": "INFO"}
        lines: Any = _ByLine(stream, lambda line: formatter.format(logging.makeLogRecord({"msg": line, **about})))
    elif settings.secrets:
        lines = _ByLine(stream, settings.without_secrets)
    else:
        return stream
    return io.TextIOWrapper(lines, "utf-8", "backslashreplace", write_through=True)


class _ByLine:
    """A binary stream that rewrites whole lines, so that a token is found however the writes divide it."""

    def __init__(self, stream: TextIO, rewrite: Callable[[str], str]) -> None:
        self._stream, self._rewrite, self._unfinished = stream, rewrite, bytearray()

    def write(self, data: Any) -> int:
        *ends, rest = (chunk := bytes(data)).replace(b"\r", b"\n").split(b"\n")
        for end in ends:
            line, self._unfinished = self._unfinished + end, bytearray()
            if line:
                self._stream.write(self._rewrite(line.decode(errors="backslashreplace")) + "\n")
        self._unfinished += rest
        return len(chunk)

    def writelines(self, lines: Iterable[bytes]) -> None:
        self.write(b"".join(lines))

    def close(self) -> None:
        """Stay open. A script may wrap this in a text stream of its own, and either one closes it when dropped."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
