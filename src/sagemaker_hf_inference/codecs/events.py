"""Server-sent events, and tokens in the form of Text Generation Inference."""

from collections.abc import Generator, Iterator
from typing import Any

from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import Future, block_on
from sagemaker_hf_inference.core.messages import Alternative, FinishReason, Piece, Token


class TokenStream(Iterator[dict[str, Any]]):
    """A prediction that streams whatever the client accepts. A hook that iterates over it gets each token's event."""

    def __init__(self, tokens: Generator[Token | Future, None, None]) -> None:
        self.tokens = tokens
        self.close = tokens.close
        self.finish_reason: FinishReason | None = None

    def __next__(self) -> dict[str, Any]:
        while isinstance(token := next(self.tokens), Future):
            block_on(token)
        self.finish_reason = token.finish.reason if token.finish else None
        return _event_for(token)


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


def details_of(tokens: list[Token], seed: int | None) -> dict[str, Any]:
    """What the parameter "details" adds to a whole answer."""
    assert tokens[-1].finish
    details = {
        "finish_reason": tokens[-1].finish.reason,
        "generated_tokens": len(tokens),
        "seed": seed,
        "prefill": [],
        "tokens": list(map(_about, tokens)),
    }
    return details | ({"top_tokens": [list(map(_about, token.top)) for token in tokens]} if tokens[0].top else {})


def _about(token: Token | Alternative) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}


def _event_for(token: Token) -> dict[str, Any]:
    event = {"index": token.index, "token": _about(token), "generated_text": None, "details": None}
    if token.top:
        event["top_tokens"] = list(map(_about, token.top))
    if finish := token.finish:
        details = {
            "finish_reason": finish.reason,
            "generated_tokens": token.index,
            "input_length": finish.prompt_tokens,
        }
        event |= {"generated_text": finish.text, "details": details}
    return event
