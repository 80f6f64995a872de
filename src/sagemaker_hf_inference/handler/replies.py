"""From what a hook has returned to the bytes of a response, whole or in pieces."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator, Sequence
from typing import Any, cast

from sagemaker_hf_inference.codecs import kept_columns, media_types
from sagemaker_hf_inference.codecs.encoding import WRITABLE, by_line
from sagemaker_hf_inference.codecs.json_format import write_event, write_json
from sagemaker_hf_inference.core.coroutines import Coro, Future
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.handler.request import Body, Pieces, Record, RequestState, Step, Stream


def read_reply(result: Any, accept: str, step: Step) -> tuple[Body, str]:
    """The body and content type that a hook's result stands for."""
    content_type = None
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str) and "/" in result[1]:
        result, content_type = result
    if isinstance(result, str | bytes | bytearray | memoryview):
        result = chunk_bytes(result)
    elif not isinstance(result, Iterator):
        if not isinstance(result, AsyncIterable):
            return write_json(result), content_type or media_types.JSON
        result = step.iterate(result)
    return result, content_type or media_types.first_choice(accept, media_types.JSON)


def chunk_bytes(chunk: Any) -> bytes:
    if isinstance(chunk, str):
        return chunk.encode(errors="backslashreplace")
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    return write_json(chunk) + b"\n"


def read_async_prediction(record: Record, step: Step) -> Coro[None]:
    """Treat a predict_fn's async generator as the default postprocessing does any iterator: as events, or a list."""
    state, values = record.state, record.value
    chosen = media_types.negotiate(state.accept, (*WRITABLE, media_types.EVENTS))
    if chosen.kind == media_types.EVENTS and not state.decoded.is_lines:
        record.reply = step.iterate(values, write_event), chosen.name
    else:
        record.value = yield from step.call(lambda: _listed(values))


async def _listed(values: AsyncIterator[Any]) -> list[Any]:
    return [value async for value in values]


def joined(records: Sequence[Record], accept: str) -> tuple[bytes, str]:
    """The lines that postprocess_fn has made of a request's records."""
    lines, content_type = [], media_types.first_choice(accept, media_types.JSON)
    for record in records:
        if record.reply:
            line, content_type = record.reply
            assert isinstance(line, bytes)
            lines.append(line)
        elif record.error:
            lines.append(write_json({"error": record.error.message}) + b"\n")
    return b"".join(lines), content_type


def beside_rows(state: RequestState, settings: Settings) -> bytes | None:
    """JSON Lines with each row's columns and its answer, or None if the answers are not one for each row."""
    records, decoded = state.records, state.decoded
    wanted = media_types.MediaType.parse(media_types.first_choice(state.accept, media_types.JSON_LINES))
    if wanted.kind not in (media_types.JSON, media_types.JSON_LINES):
        return None
    if decoded.is_lines:
        answers = [("error", one.error.message) if one.error else ("prediction", _value_of(one)) for one in records]
    elif decoded.csv_header and (not records[0].reply or isinstance(records[0].reply[0], bytes)):
        answers = [("prediction", answer) for answer in by_line([_value_of(records[0])], decoded)]
    else:
        return None
    rows = kept_columns.rows_of(state.request.body, state.content_type, decoded, settings)
    return b"".join(kept_columns.beside(rows, answers)) if len(rows) == len(answers) else None


def _value_of(record: Record) -> Any:
    return value_in(cast(bytes, record.reply[0])) if record.reply else record.value


def as_line(body: Body, settings: Settings) -> Coro[bytes]:
    line = bytearray()
    try:
        for chunk in [body] if isinstance(body, bytes) else body:
            if isinstance(chunk, Future):
                yield chunk
            else:
                line += chunk_bytes(chunk)
                Limit.ANSWER_BYTES.check(len(line), settings)
    finally:
        close(body)
    return bytes(line if line.endswith(b"\n") else line + b"\n")


def start_stream(chunks: Iterator[Any], content_type: str, step: Step) -> Coro[Stream]:
    """Give the stream only once its first piece is made, so that a failure up to there still gets its status."""
    pieces = _pieces(chunks, content_type, step)
    try:
        while isinstance(future := next(pieces), Future):
            yield future
    except GeneratorExit:
        pieces.close()
        raise
    return Stream(step.states[0].response(b"", content_type), pieces)


def close(chunks: object) -> None:
    getattr(chunks, "close", lambda: None)()


def _pieces(chunks: Iterator[Any], content_type: str, step: Step) -> Pieces:
    """Make each piece inside its request's step. An empty piece says that the first is ready."""

    def pull() -> bytes | Future | None:
        with step:
            return next((_as_piece(chunk, content_type) for chunk in chunks), None)

    try:
        while isinstance(piece := pull(), Future):
            yield piece
        yield b""
        while piece is not None:
            yield piece
            piece = pull()
    finally:
        with step:
            close(chunks)


def _as_piece(chunk: Any, content_type: str) -> bytes | Future:
    if isinstance(chunk, dict) and content_type.startswith(media_types.EVENTS):
        return write_event(chunk)
    return chunk if isinstance(chunk, Future) else chunk_bytes(chunk)
