"""The bodies and streams of /invocations, which every other protocol translates to and from."""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.events import write_event, write_piece
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Description, Response, message_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols.task_schemas import TASKS
from sagemaker_hf_inference.workers.worker import Answer, LiveStream

Written = tuple[bytes, dict[str, str]]  # a reply's body, and its own headers

_WRITING_TASKS = (
    *("text-generation", "text2text-generation", "summarization", "translation"),
    *("image-to-text", "image-text-to-text", "any-to-any"),
)


@dataclass
class StreamedBody:
    head: Response
    chunks: AsyncIterator[bytes]
    close: Callable[[], Awaitable[None]]  # stops the work behind the chunks


Reply = Response | StreamedBody


def as_reply(answer: Answer | Reply) -> Reply:
    return StreamedBody(answer.head, _write_stream(answer), answer.aclose) if isinstance(answer, LiveStream) else answer


def task_of(description: Description | None) -> str | None:
    return description.task if description else None


def require_writer(description: Description | None) -> None:
    """Refuse a call for text if the task is known to write none. The model would refuse some detail of it instead."""
    task = task_of(description)
    is_known = description and description.uses_defaults("preprocess", "predict") and task in TASKS
    if is_known and task not in _WRITING_TASKS:
        raise InferenceError(f"This route needs a model that writes text, and the task is {task}. Use /invocations.")


def members_of(fields: dict[str, Any]) -> str:
    """An object's JSON without its braces, to be written once and put into many bodies."""
    return json.dumps(fields)[1:-1]


def body_with(inputs: str, *parameters: str, stream: bool = False) -> bytes:
    """The body for /invocations, from the JSON of its inputs and the `members_of` its parameters."""
    fields = [f'"inputs": {inputs}']
    if members := ", ".join(filter(None, parameters)):
        fields.append(f'"parameters": {{{members}}}')
    if stream:
        fields.append('"stream": true')
    return f"{{{', '.join(fields)}}}".encode()


def check_fan_out(count: int, shared: str, settings: Settings) -> None:
    """Refuse a call that would become too many requests, or too large ones, as each repeats what is `shared`."""
    Limit.INPUTS.check(count, settings)
    Limit.BODY_BYTES.check(count * len(shared), settings)


def dense_vectors(answer: Any, count: int) -> list[list[float]] | None:
    """The vector for each of so many texts, if that is what an answer holds."""
    vectors = answer.get("embeddings") if isinstance(answer, dict) else answer
    if not isinstance(vectors, list) or len(vectors) != count:
        return None
    are_dense = all(isinstance(row, list) and row and set(map(type, row)) <= {int, float} for row in vectors)
    return vectors if are_dense else None


def require_answer(response: Response, place: str = "") -> None:
    if response.status >= 400:
        raise InferenceError(place + message_in(response.body), response.status)


async def _write_stream(stream: LiveStream) -> AsyncIterator[bytes]:
    """A stream's bytes. Among server-sent events a failure is one more event; elsewhere it is raised."""
    try:
        async for piece in stream:
            yield write_piece(piece)
    except InferenceError as error:
        if not stream.head.headers["content-type"].startswith(media_types.EVENTS):
            raise
        yield write_event({"error": error.message, "error_type": "generation"})
