"""Bytes to text, by byte-order mark, then by the named charset, else as UTF-8. Nothing is guessed."""

import codecs
import re

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Python knows these as codecs, but they are no charsets, and some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}
_LINES_PER_ROW = 8
CHARSET_ADVICE = "Send UTF-8, or name the charset in the Content-Type, as in 'text/csv; charset=windows-1252'."

# str.splitlines would also split at characters that may stand inside a JSON string or a cell.
LINE_END = re.compile(r"\r\r\n|\r\n|\n|\r")


def encoding_of(start: bytes, charset: str | None) -> str:
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), charset or "utf-8")


def decode_text(body: bytes, charset: str | None = None) -> str:
    encoding = encoding_of(body, charset)
    try:
        if codecs.lookup(encoding).name in _NOT_CHARSETS:
            raise LookupError(encoding)
        text = body.decode(encoding)
    except UnicodeDecodeError as error:
        line = body.count(b"\n", 0, error.start) + 1
        raise InferenceError(
            f"The body is not {encoding} text: byte 0x{body[error.start]:02x} on line {line}. {CHARSET_ADVICE}"
        ) from None
    except (LookupError, ValueError):
        raise InferenceError(f"The charset {encoding[:50]!r} is unknown. {CHARSET_ADVICE}", 415) from None
    if "\0" in text:
        raise InferenceError(f"The body has NUL bytes, as binary files and UTF-16 text do. {CHARSET_ADVICE}")
    return text


def split_lines(text: str) -> list[str]:
    lines = LINE_END.split(text)
    return lines[:-1] if not lines[-1] else lines


def check_line_count(text: str, settings: Settings) -> None:
    """Refuse a table of far more lines than it may have rows, without reading it. A row may take several lines."""
    Limit.INPUTS.check(max(text.count("\n"), text.count("\r") // 2) // _LINES_PER_ROW, settings)
