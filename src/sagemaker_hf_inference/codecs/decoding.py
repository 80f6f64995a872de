"""The default preprocessing: a body becomes one or several records.

The front imports this module too, and is quicker to start without NumPy. So the readers that need that import it.
"""

import io
import math
import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from tokenize import TokenError
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.columns import without_columns
from sagemaker_hf_inference.codecs.csv_reader import ANY_TASK_FIELDS, Fields, Header, read_csv
from sagemaker_hf_inference.codecs.json_format import check_total_values, is_json_lines, read_json
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.text import check_line_count, decode_text, split_lines
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

_TEXTUAL = (media_types.JSON, media_types.JSON_LINES, media_types.CSV, media_types.TEXT)
READABLE = (*_TEXTUAL, media_types.NPY, "image/*", "audio/*", "video/*")

_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*[\[{"]')

Reader = Callable[[], Any]  # gives a record's value afresh each time, as a hook may have changed the last one


@dataclass
class Decoded:
    """A reader for each of a body's records, and what the answer needs to know of their layout."""

    readers: list[Reader]
    line_numbers: Sequence[int] = ()  # of each record, where each line is one
    csv_rows: int | None = None
    csv_header: Header | None = None

    @property
    def is_lines(self) -> bool:
        return bool(self.line_numbers)

    def for_script(self) -> "Decoded":
        """The same for a script's own prediction, which must not take a default beside a column that it asks for."""
        if not (header := self.csv_header):
            return self
        others = [name for index, name in enumerate(header.names) if name and index not in header.columns.values()]
        return replace(self, readers=[lambda: without_columns(self.readers[0](), others)]) if others else self


def read_blank_line() -> Any:
    """The reader of a line that only keeps its place."""
    raise InferenceError("The line is blank.")


def content_type_of(header: str | None, body: bytes) -> MediaType:
    """The body's type. Clients that name none, or curl's default, usually mean JSON."""
    content_type = MediaType.parse(header or "")
    if content_type.name in ("", media_types.FORM) and _JSON_START.match(body):
        return MediaType(media_types.JSON, content_type.parameters)
    return content_type if content_type.name else MediaType(media_types.BYTES)


def for_hook(body: bytes, content_type: MediaType) -> str | bytes:
    """The body as a user's own preprocessing gets it."""
    if content_type.name in (media_types.JSON, media_types.CSV):
        return decode_text(body, content_type.parameter("charset"))
    return body


def decode(
    body: bytes,
    content_type: MediaType,
    settings: Settings,
    task_fields: Sequence[Fields] = ANY_TASK_FIELDS,
    *,
    takes_files: bool = False,
) -> Decoded:
    """Split a body into records. With `takes_files`, bytes of no named type are left to the task."""
    kind = content_type.kind
    if not body:
        raise InferenceError('The body is empty. Send JSON such as {"inputs": "some text"}.')
    if kind == media_types.NPY:
        return Decoded([partial(read_npy, body)])
    if kind.startswith("image/"):
        from sagemaker_hf_inference.codecs.images import read_image

        return Decoded([lambda: {"inputs": read_image(body, settings)}])
    if kind.startswith(("audio/", "video/")) or (takes_files and kind in (media_types.BYTES, media_types.FORM)):
        return Decoded([lambda: {"inputs": body}])
    if kind not in _TEXTUAL:
        raise InferenceError(
            f"The content type {content_type.name[:100]} cannot be read. Set Content-Type to one of "
            f"{', '.join(READABLE)}, or read the body yourself in a preprocess_fn.",
            415,
        )
    text = decode_text(body, content_type.parameter("charset"))
    if kind == media_types.CSV:
        header, rows = read_csv(text, settings, task_fields)
        return Decoded([lambda: {"inputs": list(map(copy, rows))}], csv_rows=len(rows), csv_header=header)
    if kind == media_types.TEXT and settings.text_lines:
        check_line_count(text, settings)
        return _lines(text, settings, lambda line: {"inputs": line})
    if kind == media_types.TEXT:
        return Decoded([lambda: {"inputs": text}])
    # The last chunk of a batch job may be a single line, and its answer is a line like the others'.
    lone_line = settings.batch_job and len(split_lines(text)) == 1
    if kind == media_types.JSON_LINES or lone_line or is_json_lines(text, settings):
        check_line_count(text, settings)
        check_total_values(text, settings)
        return _lines(text, settings, partial(read_json, settings=settings))
    return Decoded([partial(read_json, text, settings)])


def _lines(text: str, settings: Settings, read: Callable[[str], Any]) -> Decoded:
    # A batch job pairs answers with lines by position, so there a blank line keeps its place.
    lines = [(number, line) for number, line in enumerate(split_lines(text), 1) if line.strip() or settings.batch_job]
    Limit.INPUTS.check(len(lines), settings)
    if not lines:
        raise InferenceError("The body has only blank lines. Send one request on each line.")
    readers: list[Reader] = [partial(read, line) if line.strip() else read_blank_line for _, line in lines]
    return Decoded(readers, [number for number, _ in lines])


def read_npy(data: bytes) -> Any:
    """An array, but never one of pickled objects: reading those runs code."""
    import numpy as np
    from numpy.lib import format as npy

    file = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects")
        # NumPy would first ask for all the memory that the header claims.
        if math.prod(max(size, 1) for size in shape) * max(dtype.itemsize, 1) > len(data):
            raise ValueError("it is shorter than its header says")
        file.seek(0)
        return np.load(file, allow_pickle=False)
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, EOFError, RecursionError) as error:
        reason = str(error).partition(":")[0].partition(";")[0]
        raise InferenceError(f"The NPY body cannot be read: {reason}. Send numbers or texts by numpy.save.") from None
