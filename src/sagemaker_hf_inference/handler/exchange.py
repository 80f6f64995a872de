"""One request on its way through the steps, and the records that it was split into."""

import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import Decoded, Reader, content_type_of, read_blank_line
from sagemaker_hf_inference.codecs.query import truncation_headers
from sagemaker_hf_inference.core.coroutines import Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import Piece, Request, Response, Usage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.context import RequestProcessor
from sagemaker_hf_inference.handler.replies import Body
from sagemaker_hf_inference.patches.guards.caller import Caller

_FRAMING_HEADERS = {"content-length", "transfer-encoding", "connection"}
_NOT_IN_NAME = re.compile(r"[^\w!#$%&'*+.^`|~-]", re.ASCII)
_NPY_NUMBER_BYTES, _TEXT_NUMBER_BYTES = 4, 16  # the second is low: a float32 takes about 20 in JSON
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))


class Exchange:
    def __init__(self, request: Request, settings: Settings, *, has_own_postprocess: bool) -> None:
        self.request = request
        self.content_type = content_type_of(request.headers.get("content-type"), request.body)
        accept = request.headers.get("accept", "").strip()
        self.accept = settings.default_accept if accept in ("", media_types.ANY) else accept
        self.processor = RequestProcessor(request.id, request.headers)
        self.usage = Usage()
        # Each limit is checked twice: on an estimate before any of the work, and on the real amounts as it is done.
        self.estimate, self.budget = Budget(settings, request.parts), Budget(settings, request.parts)
        for budget in () if has_own_postprocess else (self.estimate, self.budget):
            budget.answer_limit = Limit.ANSWER_BYTES
            budget.bytes_per_number = _NPY_NUMBER_BYTES if "npy" in self.accept.lower() else _TEXT_NUMBER_BYTES
        self.caller = Caller([request], self.budget, self.usage.generation)
        self.decoded = Decoded([])
        self.records: list[Record] = []
        self.reply_bytes = 0  # in its lines so far
        self.is_read = False  # whether the records have their values yet
        self.is_dropped = False  # as its caller has gone, or its time is up
        self.passes = 0.0  # of a model, that its overlapped hooks have asked for so far
        self.error: InferenceError | None = None
        self._reports_bad_records = settings.bad_records == "report"

    def split(self, decoded: Decoded) -> None:
        """Make a record for each of the body's readers."""
        lines = zip_longest(decoded.readers, decoded.line_numbers)
        self.decoded = decoded
        self.records = [Record(self, read, line, place) for place, (read, line) in enumerate(lines)]

    def note_truncated(self, record: "Record", places: Sequence[int]) -> None:
        """Note which of a record's inputs were truncated. In JSON Lines, the whole line counts as the input."""
        self.usage.truncated += len(places)
        self.usage.truncated_inputs += [record.place] if places and self.decoded.is_lines else places

    def fail(self, record: "Record", error: InferenceError) -> None:
        """A bad record fails the request, or only its own line where that was asked for.

        Our own faults never hide in a line, and nor does a limit on the whole request.
        """
        record.error = error
        is_own_fault = error.status < 500 and max(self.estimate.used_share, self.budget.used_share) <= 1
        in_place = record.is_blank or (self._reports_bad_records and self.decoded.is_lines and is_own_fault)
        if not in_place and self.error is None:
            place = f"Line {record.line}: " if record.line else ""
            self.error = InferenceError(place + error.message, error.status)

    def response(self, body: bytes, content_type: str) -> Response:
        headers = {"content-type": content_type, **self.processor.get_response_headers()}
        spent = self.estimate.spent
        self.usage.spent = spent | {name: max(amount, spent.get(name, 0)) for name, amount in self.budget.spent.items()}
        if self.usage.truncated:
            headers |= truncation_headers(headers, self.usage.truncated_inputs)
        # Hooks copy callers' text into headers, where a line break would start another header.
        safe = {
            _NOT_IN_NAME.sub("-", name): quote(value.strip(), _PRINTABLE, errors="replace")
            for name, value in headers.items()
            if name and name not in _FRAMING_HEADERS
        }
        return Response(self.processor.get_response_status_code(), body, safe, self.usage)

    def release(self) -> None:
        """Let go of the records and the error, whose cycles with this object would keep large bodies alive."""
        self.records, self.decoded, self.error = [], Decoded([]), None


@dataclass
class Record:
    """What is predicted on its own: a line of JSON Lines, or else the whole body."""

    exchange: Exchange = field(repr=False)
    read: Reader
    line: int | None = None
    place: int = 0  # among the request's records
    value: Any = None  # first the input of the prediction, and then the prediction
    error: InferenceError | None = None
    reply: tuple[Body, str] | None = None  # what postprocess_fn has made of it, with the content type

    @property
    def is_blank(self) -> bool:
        return self.read is read_blank_line

    def is_live(self) -> bool:
        return self.error is None and self.exchange.error is None and not self.exchange.is_dropped

    def fail(self, error: InferenceError) -> None:
        self.exchange.fail(self, InferenceError(error.message, error.status))  # a copy, without the traceback


@dataclass
class Stream:
    """A response whose body is still to be made. Closing `pieces` stops the work behind it."""

    head: Response
    pieces: Generator[Piece | Future, None, None]
