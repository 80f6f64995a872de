"""Turn what a `postprocess_fn` makes of a stream back into tokens, for a protocol that has its own form for them."""

from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from sagemaker_hf_inference.codecs.events import TokenStream
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Alternative, Finish, FinishReason, GenerationUsage, Token

_NO_ID = 0


class _About(msgspec.Struct):
    text: str
    id: int = _NO_ID
    logprob: float | None = 0
    special: bool = False


class _Details(msgspec.Struct):
    finish_reason: FinishReason = "stop_sequence"


class _Event(msgspec.Struct):
    token: _About
    top_tokens: list[Alternative] = []
    details: _Details | None = None


def filtered_tokens(parts: Iterator[Any], source: TokenStream, usage: GenerationUsage) -> Generator[Token, None, None]:
    """A token for each event or text. The whole text is made of these, so nothing that the hook took out gets by."""
    text, count, last = "", 0, None
    try:
        for part in parts:
            event = _Event(_About(part)) if isinstance(part, str) else _read(part)
            text += event.token.text
            if last:  # the hook had held text back
                last.token.text += event.token.text
            elif event.details:
                last = event
            else:
                yield _token(count := count + 1, event)
    finally:
        getattr(parts, "close", lambda: None)()
        source.close()
    token = _token(usage.new_tokens, last or _Event(_About("", special=True)))
    reason = last.details.finish_reason if last and last.details else source.finish_reason or "stop_sequence"
    token.finish = Finish(reason, text, usage.prompt_tokens)
    yield token


def _read(part: Any) -> _Event:
    try:
        return msgspec.convert(part, _Event)
    except msgspec.ValidationError as error:
        raise InferenceError(f"postprocess_fn must yield a stream's events, or texts: {error}.", 500) from None


def _token(index: int, event: _Event) -> Token:
    about = event.token
    return Token(index, about.id, about.text, about.logprob, about.special, top=event.top_tokens)
