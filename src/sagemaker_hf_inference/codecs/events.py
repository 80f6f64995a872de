"""Server-sent events, and generated tokens in the form of Text Generation Inference."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_json
from sagemaker_hf_inference.core.coroutines import Future, block_on
from sagemaker_hf_inference.core.generation import DELTAS, Delta, Finish, Token, write_delta


class TokenStream(Iterator[dict[str, Any]]):
    """A prediction that streams whatever the client accepts. A hook that iterates over it gets each token's event."""

    def __init__(self, deltas: Generator[Delta | Future, None, None], prefix: str = "", *, as_deltas: bool) -> None:
        """`prefix` goes before the whole text in the last event. `as_deltas` is for a protocol with its own writer."""
        self._deltas, self._texts, self._as_deltas = deltas, [prefix], as_deltas
        self.media_type = DELTAS if as_deltas else media_types.EVENTS
        self.close = deltas.close
        self.finish: Finish | None = None

    def __next__(self) -> dict[str, Any]:
        while isinstance(delta := next(self._deltas), Future):
            block_on(delta)
        return self._event_for(delta)

    def pieces(self) -> Generator[bytes | Future, None, None]:
        """The stream's bytes, and what it waits for between them."""
        with closing(self._deltas):
            for one in self._deltas:
                if isinstance(one, Future):
                    yield one
                else:
                    yield write_delta(one) if self._as_deltas else write_event(self._event_for(one))

    def _event_for(self, delta: Delta) -> dict[str, Any]:
        (token,) = delta.tokens
        self._texts.append(delta.text)
        event = {"index": len(self._texts) - 1, "token": _about(token), "generated_text": None, "details": None}
        if token.top:
            event["top_tokens"] = list(map(_about, token.top))
        if finish := delta.finish:
            self.finish = finish
            details = {
                "finish_reason": finish.reason,
                "generated_tokens": finish.new_tokens,
                "input_length": finish.prompt_tokens,
            }
            event |= {"index": finish.new_tokens, "generated_text": "".join(self._texts), "details": details}
        return event


def write_event(value: Any) -> bytes:
    return b"data:" + write_json(value) + b"\n\n"


def write_events(values: Iterable[Any]) -> Generator[bytes, None, None]:
    try:
        yield from map(write_event, values)
    finally:
        getattr(values, "close", lambda: None)()


def details_of(answer: Delta, seed: int | None) -> dict[str, Any]:
    """What the parameter "details" adds to a whole answer."""
    assert answer.finish
    tokens = answer.tokens
    details = {
        "finish_reason": answer.finish.reason,
        "generated_tokens": len(tokens),
        "seed": seed,
        "prefill": [],
        "tokens": list(map(_about, tokens)),
    }
    return details | ({"top_tokens": [list(map(_about, token.top)) for token in tokens]} if tokens[0].top else {})


def _about(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
