"""From token ids to deltas: the one way that text takes, for streams and whole answers alike."""

from collections.abc import Collection, Generator, Iterator
from contextlib import closing
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.json_format import write_event
from sagemaker_hf_inference.core.coroutines import READY, Coro, Future, block_on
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
from sagemaker_hf_inference.generation.parsing import TextParser, find_stop, uses_response_template

_CONTEXT_TOKENS = 4  # tokenizers drop a leading space unless they see what came before
_MAX_CHARACTER_BYTES = 4
_BROKEN_CHARACTER = "\ufffd"


class OutputProcessor:
    """Makes the deltas of one sequence: it detokenizes, and hands the text to a `TextParser`."""

    def __init__(self, request: GenerationRequest, pipeline: Any, eos_ids: list[int], chat: ChatFormat) -> None:
        self._request, self._tokenizer, self._eos_ids, self._chat = request, pipeline.tokenizer, eos_ids, chat
        self._continues = not pipeline.model.config.is_encoder_decoder  # from the prompt's last token
        self._special = chat.special_tokens
        self._detokenizer = Detokenizer(self._tokenizer, [])
        self._parser = TextParser(request, chat)
        self._opening = ""  # for a hook, and the parser after it, which do not see the prompt
        self._unread: list[Token] = []
        self._prompt_tokens = self._new_tokens = 0

    def start(self, prompt: list[int]) -> None:
        request, chat, self._prompt_tokens = self._request, self._chat, len(prompt)
        context, text = prompt if self._continues else [], request.prompt
        # WordPiece drops a space that ends the prompt, and would write it again before the next word.
        is_after_space = bool(context) and isinstance(text, str) and text[-1:].isspace()
        if is_after_space and not self._tokenizer.decode(context[-_CONTEXT_TOKENS:])[-1:].isspace():
            context = []
        if request.is_turn:
            thinking = chat.thinking_after(prompt, request.begun_answer)
            whole_prompt = self._tokenizer.decode(prompt) if uses_response_template(request, chat) else ""
            self._parser = TextParser(request, chat, thinking, whole_prompt)
            self._opening = thinking.start if thinking and thinking.is_open and not request.wants_deltas else ""
            if request.begun_answer is None and not request.sampling.grammar:
                context = []  # a new turn is a text of its own, without the space that SentencePiece puts first
        self._detokenizer = Detokenizer(self._tokenizer, context, hidden_ids(request, chat))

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
                one.text, one.special = self._detokenizer.peek([one.id]), one.id in self._special
            is_unwritten = is_last and self._is_unwritten(last.id)
            ids = [token.id for token in (some[:-1] if is_unwritten else some)]
            last.text, self._opening = self._opening + self._detokenizer.add(ids, is_last=is_last), ""
            last.special = is_unwritten or last.id in self._special
            self._new_tokens += len(some)
            finish = Finish(self._reason(last), self._prompt_tokens, self._new_tokens) if is_last else None
            delta = self._parser.parse(Delta(last.text, some if is_listed else [], finish=finish), len(some))
            if not delta.is_empty():
                yield delta

    def _is_unwritten(self, last: int) -> bool:
        """Whether the last token only ends the text, though it is no special token."""
        request = self._request
        if last not in self._eos_ids or last in self._special:
            return False
        if last in (request.stop_token_ids or ()):
            return not (request.wants_deltas and request.include_stop)
        return not request.include_stop or (request.is_chat and last in self._chat.turn_end_ids)

    def _reason(self, last: Token) -> FinishReason:
        if last.id in self._eos_ids:
            return "eos_token"
        is_stop = find_stop(self._tokenizer.decode([last.id]), self._request.stop) is not None  # a special token too
        return "stop_sequence" if is_stop else "length"


def hidden_ids(request: GenerationRequest, chat: ChatFormat) -> Collection[int] | None:
    """The tokens to leave out of the text, unless those are all the special ones."""
    if uses_response_template(request, chat):
        return ()
    hidden = chat.hidden_ids(with_calls=bool(request.tools)) if request.is_turn else chat.special_tokens
    return hidden if len(hidden) < len(chat.special_tokens) else None


class TokenStream(Iterator[dict[str, Any]]):
    """A prediction that streams whatever the client accepts. A hook that iterates over it gets TGI's events."""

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


class Detokenizer:
    """The text that tokens add. A character may take several tokens, and is held back until it is whole.

    tokenizers' DecodeStream would leave out the tokenizers that are written in Python, such as Marian's.
    """

    def __init__(self, tokenizer: Any, prompt: list[int], hidden: Collection[int] | None = None) -> None:
        self._tokenizer, self._hidden = tokenizer, hidden
        self._pending: list[int] = []
        # A context that began inside a character would break the bytes that follow it too.
        contexts = [prompt[-_CONTEXT_TOKENS - more :] for more in range(_MAX_CHARACTER_BYTES)]
        self._context = next((one for one in contexts if not self._decode(one).startswith(_BROKEN_CHARACTER)), [])

    def add(self, ids: list[int], *, is_last: bool) -> str:
        text = self.peek(ids)
        self._pending += ids
        if (not text or text.endswith(_BROKEN_CHARACTER)) and not is_last:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def peek(self, ids: list[int]) -> str:
        return self._decode(self._context + self._pending + ids)[len(self._decode(self._context)) :]

    def _decode(self, ids: list[int]) -> str:
        shown = [one for one in ids if one not in self._hidden] if self._hidden else ids
        return self._tokenizer.decode(
            shown, skip_special_tokens=self._hidden is None, clean_up_tokenization_spaces=False
        )


class StopCriterion:
    """Has `generate` end each sequence whose new text holds a stop text, or whose last token is one.

    transformers' own criterion also matches in the prompt, and first builds a table over the whole vocabulary.
    """

    def __init__(self, stops: list[str], chat: ChatFormat, start: int, hidden: Collection[int] | None = None) -> None:
        """`start` is the place of the first token that counts."""
        self._stops, self._tokenizer, self._start, self._hidden = stops, chat.tokenizer, start, hidden
        self._reach = max(len(stop.encode()) for stop in stops) + _MAX_CHARACTER_BYTES  # a token has a byte at least
        self._special = chat.special_tokens

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        if (count := min(input_ids.shape[1] - self._start, self._reach)) <= 0:
            return input_ids.new_zeros(len(input_ids)).bool()
        rows = input_ids[:, -count - _CONTEXT_TOKENS - _MAX_CHARACTER_BYTES :].tolist()
        return input_ids.new_tensor([self._has_stop(row[:-count], row[-count:]) for row in rows]).bool()

    def _has_stop(self, before: list[int], new: list[int]) -> bool:
        text = Detokenizer(self._tokenizer, before, self._hidden).peek(new)
        text += self._tokenizer.decode(new[-1:]) if new[-1] in self._special else ""
        return find_stop(text, self._stops) is not None
