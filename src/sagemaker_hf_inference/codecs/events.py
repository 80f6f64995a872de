"""Server-sent events, and tokens in the form of Text Generation Inference."""

from collections.abc import Generator, Iterator
from typing import Any

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.messages import Piece, Token


class TokenStream(Iterator[dict[str, Any]]):
    """A prediction that streams whatever the client accepts. A hook that iterates over it gets each token's event."""

    def __init__(self, tokens: Generator[Token, None, None]) -> None:
        self.tokens = tokens
        self.close = tokens.close

    def __next__(self) -> dict[str, Any]:
        return _event_for(next(self.tokens))


def write_event(value: Any) -> bytes:
    return b"data:" + write_json(value) + b"\n\n"


def write_events(values: Iterator[Any]) -> Generator[bytes, None, None]:
    try:
        for value in values:
            yield write_event(value)
    finally:
        getattr(values, "close", lambda: None)()


def write_piece(piece: Piece) -> bytes:
    """A piece of a stream as /invocations sends it."""
    return write_event(_event_for(piece)) if isinstance(piece, Token) else piece


def _event_for(token: Token) -> dict[str, Any]:
    about = {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
    event = {"index": token.index, "token": about, "generated_text": None, "details": None}
    if finish := token.finish:
        details = {
            "finish_reason": finish.reason,
            "generated_tokens": token.index,
            "input_length": finish.prompt_tokens,
        }
        event |= {"generated_text": finish.text, "details": details}
    return event
