"""From token ids to deltas: the one way that text takes, for streams and whole answers alike."""

import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_event
from sagemaker_hf_inference.core.coroutines import READY, Coro, Future, block_on, wait_on
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import (
    DELTAS,
    Delta,
    Finish,
    FinishReason,
    GenerationRequest,
    Token,
    write_delta,
)
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.detokenizer import Detokenizer, StopCriterion
from sagemaker_hf_inference.generation.parsing import TextParser, uses_response_template


class OutputProcessor:
    """Makes the deltas of one sequence: it detokenizes, and hands the text to a `TextParser`."""

    def __init__(self, request: GenerationRequest, pipeline: Any, eos_ids: list[int], chat: ChatFormat) -> None:
        self._request, self._tokenizer, self._eos_ids, self._chat = request, pipeline.tokenizer, eos_ids, chat
        self._continues = not pipeline.model.config.is_encoder_decoder  # from the prompt's last token
        self._special = chat.special_tokens
        self._context: list[int] = []  # the tokens that the answer follows
        self._detokenizer = Detokenizer(request, chat, [])
        self._parser = TextParser(request, chat)
        self._opening = ""  # for a hook, and the parser after it, which do not see the prompt
        self._unread: list[Token] = []
        self._ids: list[int] = []  # that have been read
        self._prompt_tokens = 0

    def start(self, prompt: list[int]) -> None:
        request, chat, self._prompt_tokens = self._request, self._chat, len(prompt)
        self._context = prompt if self._continues else []
        self._detokenizer = Detokenizer(request, chat, self._context)
        if request.is_turn:
            thinking = chat.thinking_after(prompt, request.begun_answer)
            whole_prompt = self._tokenizer.decode(prompt) if uses_response_template(request, chat) else ""
            self._parser = TextParser(request, chat, thinking, whole_prompt)
            self._opening = thinking.start if thinking and thinking.is_open and not request.wants_deltas else ""

    def add(self, token: Token) -> None:
        self._unread.append(token)

    def stream(self, generating: Coro[Any]) -> Generator[Delta | Future, None, None]:
        """A delta for each token, and what the call waits for between them. It never waits after its last token."""
        with closing(generating):
            for future in generating:
                yield from self._read(has_ended=False)
                yield future or READY
        yield from self._read(has_ended=True)

    def whole(self, ids: tuple[list[int], list[int]] | None = None) -> Delta:
        """All of the answer, once the call has ended. `ids` are the prompt and the rest, if nobody reported them."""
        if ids:
            self.start(ids[0])
            self._unread = list(map(Token, ids[1]))
        return Delta.joined(self._read(has_ended=True))

    def _read(self, *, has_ended: bool) -> Iterator[Delta]:
        tokens, self._unread = self._unread, []
        if has_ended and not tokens:
            raise InferenceError(
                "This pipeline did not report its tokens, so it can neither stream nor list them.", 501
            )
        # Decoding many tokens at once is quicker, where nobody needs the text of each.
        is_listed = self._request.logprobs is not None
        is_counted = is_listed or self._request.wants_deltas
        for some in [[token] for token in tokens] if is_counted else filter(None, [tokens]):
            last, is_last = some[-1], has_ended and some[-1] is tokens[-1]
            for one in last.top:
                one.text, one.special = self._detokenizer.peek(one.id), one.id in self._special
            is_unwritten = is_last and self._is_unwritten(last.id)
            ids = [token.id for token in (some[:-1] if is_unwritten else some)]
            last.text, self._opening = self._opening + self._detokenizer.add(ids, is_last=is_last), ""
            last.special = is_unwritten or last.id in self._special
            self._ids += [token.id for token in some]
            finish = Finish(self._reason(), self._prompt_tokens, len(self._ids)) if is_last else None
            delta = self._parser.parse(Delta(last.text, some if is_listed else [], finish=finish), len(some))
            if not delta.is_empty():
                yield delta

    def _is_unwritten(self, last: int) -> bool:
        """Whether the last token only ends the text, though the detokenizer might write it."""
        request = self._request
        if last not in self._eos_ids:
            return False
        if last in self._special:
            return request.is_turn
        if last in (request.stop_token_ids or ()):
            return not (request.wants_deltas and request.include_stop)
        return (
            not request.include_stop
            or bool(request.sampling.grammar)
            or (request.is_chat and last in self._chat.turn_end_ids)
        )

    def _reason(self) -> FinishReason:
        if self._ids[-1] in self._eos_ids:
            return "eos_token"
        is_stop = StopCriterion(self._request, self._chat, self._context).is_met(self._ids)
        return "stop_sequence" if is_stop else "length"


class TokenStream(Iterator[dict[str, Any]]):
    """A prediction that streams whatever the client accepts. A hook that iterates over it gets TGI's events."""

    def __init__(self, deltas: Generator[Delta | Future, None, None], prefix: str = "", *, as_deltas: bool) -> None:
        """`prefix` goes before the whole text in the last event. `as_deltas` is for a protocol with its own writer."""
        self._deltas, self._texts, self._as_deltas = deltas, [prefix], as_deltas
        self.media_type = DELTAS if as_deltas else media_types.EVENTS
        self._lock = threading.Lock()  # the worker may close it while an async hook reads
        self.finish: Finish | None = None

    def __next__(self) -> dict[str, Any]:
        while isinstance(delta := self._advance(), Future):
            block_on(delta)
        if delta is None:
            raise StopIteration
        return self._event_for(delta)

    def __aiter__(self) -> "TokenStream":
        return self

    async def __anext__(self) -> dict[str, Any]:
        while isinstance(delta := self._advance(), Future):
            await wait_on(delta)
        if delta is None:
            raise StopAsyncIteration
        return self._event_for(delta)

    def close(self) -> None:
        with self._lock:
            self._deltas.close()

    def _advance(self) -> Delta | Future | None:
        with self._lock:
            return next(self._deltas, None)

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
