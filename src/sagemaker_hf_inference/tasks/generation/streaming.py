"""Turn the token ids of one call into pieces of text, as they come."""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

from sagemaker_hf_inference.core.coroutines import READY, Coro, Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Alternative, Finish, FinishReason, Token
from sagemaker_hf_inference.generation.generators.base import NewToken

_CONTEXT_TOKENS = 4  # tokenizers drop a leading space unless they see what came before


class Transcript:
    """Collects the token ids of one call of `generate`, and reads them out as tokens with their text."""

    def __init__(self, pipeline: Any, eos_ids: Sequence[int], stops: Sequence[str], prefix: str = "") -> None:
        """`prefix` goes before the whole text in the last token."""
        self._tokenizer, self._eos_ids, self._stops = pipeline.tokenizer, eos_ids, stops
        self._continues_prompt = not pipeline.model.config.is_encoder_decoder
        self._special = set(self._tokenizer.all_special_ids)
        self._detokenizer = _Detokenizer(self._tokenizer, [])
        self._unread: deque[NewToken] = deque()
        self._prefix = prefix
        self._text = ""
        self._ids: list[int] = []
        self._prompt_tokens = 0

    def on_prompt(self, ids: list[int]) -> None:
        self._prompt_tokens = len(ids)
        self._detokenizer = _Detokenizer(self._tokenizer, ids[-_CONTEXT_TOKENS:] if self._continues_prompt else [])

    def on_token(self, token: NewToken) -> None:
        self._unread.append(token)

    def stream(self, call: Coro[Any]) -> Generator[Token | Future, None, None]:
        """A call's tokens, and what it waits for between them. It never waits between its last token and its end."""
        with closing(call):
            for wait in call:
                yield from self.read(has_ended=False)
                yield wait or READY
        yield from self.read(has_ended=True)

    def read(self, *, has_ended: bool) -> Iterator[Token]:
        """The tokens that came since the last reading. If the call has ended, the last of them says why."""
        if has_ended and not self._unread:
            raise InferenceError(
                "This pipeline did not report its tokens, so it can neither stream nor list them.", 501
            )
        while self._unread:
            token = self._unread.popleft()
            is_last = has_ended and not self._unread
            top = [Alternative(id, self._detokenizer.peek(id), value, id in self._special) for id, value in token.top]
            piece = self._detokenizer.add(token.id, is_last=is_last)
            self._text += piece
            self._ids.append(token.id)
            finish = Finish(self._reason(), self._prefix + self._text, self._prompt_tokens) if is_last else None
            yield Token(len(self._ids), token.id, piece, token.logprob, token.id in self._special, finish, top)

    def _reason(self) -> FinishReason:
        if self._ids[-1] in self._eos_ids:
            return "eos_token"
        texts = self._text, self._tokenizer.decode(self._ids[-1:])  # a special token is not part of the text
        return "stop_sequence" if any(stop in text for stop in self._stops for text in texts) else "length"


class _Detokenizer:
    """The text that each token adds. A character may take several tokens, and is held back until it is whole."""

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._pending: list[int] = []

    def add(self, token: int, *, is_last: bool) -> str:
        self._pending.append(token)
        piece = self._text_of(self._pending)
        if (not piece or piece.endswith("\ufffd")) and not is_last:
            return ""
        self._context, self._pending = self._pending, []
        return piece

    def peek(self, token: int) -> str:
        return self._text_of([*self._pending, token])

    def _text_of(self, new: list[int]) -> str:
        before, after = (
            self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (self._context, self._context + new)
        )
        return after[len(before) :]
