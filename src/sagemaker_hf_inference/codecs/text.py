"""Bytes to text, as UTF-8 or in the charset that is named, and text to lines. Nothing is guessed."""

import codecs
import re

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

UTF8 = "utf-8-sig"
WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE starts as the first
# Python knows these as codecs, but they are no charsets, and some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}
_LINES_PER_ROW = 8
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
CHARSET_ADVICE = "Send UTF-8, or name the charset in the Content-Type, as in 'text/csv; charset=cp1252' or utf-16."

# str.splitlines would also split at characters that may stand inside a JSON string or a cell.
LINE_END = re.compile(r"\r\r\n|\r\n|\n|\r")


def decode_text(body: bytes, charset: str | None = None) -> str:
    charset = (charset or "utf-8")[:50]
    try:
        text = body.decode(codec := codec_for(charset, body))
    except UnicodeDecodeError as error:
        byte, line = error.object[error.start], error.object.count(b"\n", 0, error.start) + 1
        raise InferenceError(f"The body is not {charset}: byte {byte:#x} on line {line}. {CHARSET_ADVICE}") from None
    except (LookupError, ValueError):
        raise InferenceError(f"The charset {charset!r} is unknown. {CHARSET_ADVICE}", 415) from None
    if "\0" in text:
        raise InferenceError(f"The body has NUL bytes, as binary files and UTF-16 text do. {CHARSET_ADVICE}")
    if codec != UTF8 and body.startswith(codecs.BOM_UTF8):  # which would decode, but to nonsense
        raise InferenceError(f"The body is marked as UTF-8, but is sent as {charset}. Leave out the charset.")
    return text


def codec_for(charset: str, start: bytes) -> str:
    """Python's codec for a charset, or a LookupError. Those for Unicode follow and drop a mark at the `start`."""
    if (name := codecs.lookup(charset).name) in _NOT_CHARSETS:
        raise LookupError(charset)
    if name.endswith(("-le", "-be")) and start.startswith(WIDE_MARKS):
        return name[:-3]
    return UTF8 if name == "utf-8" else name


def split_lines(text: str) -> list[str]:
    lines = LINE_END.split(text)
    return lines[:-1] if not lines[-1] else lines


def printable(text: str) -> str:
    """Less the characters that would steer a terminal, for text that may hold what a caller sent."""
    return _CONTROL.sub("", text).rstrip()


def check_line_count(text: str, settings: Settings) -> None:
    """Refuse a table of far more lines than it may have rows, without reading it. A row may take several lines."""
    Limit.INPUTS.check(max(text.count("\n"), text.count("\r") // 2) // _LINES_PER_ROW, settings)
