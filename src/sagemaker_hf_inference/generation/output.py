"""From token ids to deltas: the one way that text takes, for streams and whole answers alike."""

import json
import re
from collections.abc import Collection, Generator, Iterator, Sequence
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
    ToolCall,
    ToolChoice,
    write_delta,
)

TOOL_CALL_TAG = "<tool_call>"

_BETWEEN_CALLS = re.compile(r"(?:\s|;|</?tool_call>)*")
_CONTEXT_TOKENS = 4  # tokenizers drop a leading space unless they see what came before
_MAX_CHARACTER_BYTES = 4
_BROKEN_CHARACTER = "\ufffd"


class OutputProcessor:
    """Makes the deltas of one sequence: it detokenizes, finds the stop texts, and splits off tool calls."""

    def __init__(self, request: GenerationRequest, pipeline: Any, eos_ids: list[int]) -> None:
        self._request, self._tokenizer, self._eos_ids = request, pipeline.tokenizer, eos_ids
        self._continues = not pipeline.model.config.is_encoder_decoder  # from the prompt's last token
        self._special = set(self._tokenizer.all_special_ids)
        self._detokenizer = Detokenizer(self._tokenizer, [])
        self._parser = TextParser(request)
        self._unread: list[Token] = []
        self._prompt_tokens = self._new_tokens = 0

    def start(self, prompt: list[int]) -> None:
        self._prompt_tokens = len(prompt)
        context, text = prompt if self._continues else [], self._request.prompt
        # WordPiece drops a space that ends the prompt, and would write it again before the next word.
        is_after_space = bool(context) and isinstance(text, str) and text[-1:].isspace()
        if is_after_space and not self._tokenizer.decode(context[-_CONTEXT_TOKENS:])[-1:].isspace():
            context = []
        self._detokenizer = Detokenizer(self._tokenizer, context)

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
        for some in [[token] for token in tokens] if is_listed else filter(None, [tokens]):
            last, is_last = some[-1], has_ended and some[-1] is tokens[-1]
            for one in last.top:
                one.text, one.special = self._detokenizer.peek([one.id]), one.id in self._special
            last.text = self._detokenizer.add([token.id for token in some], is_last=is_last)
            last.special = last.id in self._special
            self._new_tokens += len(some)
            finish = Finish(self._reason(last), self._prompt_tokens, self._new_tokens) if is_last else None
            delta = self._parser.parse(Delta(last.text, some if is_listed else [], finish=finish))
            if delta.text or delta.tokens or delta.finish:
                yield delta

    def _reason(self, last: Token) -> FinishReason:
        if last.id in self._eos_ids:
            return "eos_token"
        is_stop = find_stop(self._tokenizer.decode([last.id]), self._request.stop) is not None  # a special token too
        return "stop_sequence" if is_stop else "length"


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

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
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
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def find_stop(text: str, stops: Sequence[str]) -> int | None:
    """Where the first stop text begins."""
    return min((text.index(stop) for stop in stops if stop in text), default=None)


def _start_of_unfinished(text: str, marks: Sequence[str]) -> int:
    """From where on the text might be the beginning of a mark."""
    places = range(max(len(text) - max(map(len, marks), default=0), 0), len(text))
    return next((at for at in places if any(mark.startswith(text[at:]) for mark in marks)), len(text))


class StopCriterion:
    """Has `generate` end each sequence whose new text holds a stop text, or whose last token is one.

    transformers' own criterion also matches in the prompt, and first builds a table over the whole vocabulary.
    """

    def __init__(self, stops: list[str], tokenizer: Any, prompt_tokens: int) -> None:
        self._stops, self._tokenizer, self._prompt_tokens = stops, tokenizer, prompt_tokens
        self._reach = max(len(stop.encode()) for stop in stops) + _MAX_CHARACTER_BYTES  # a token has a byte at least
        self._special = set(tokenizer.all_special_ids)

    def __call__(self, input_ids: Any, scores: Any, **keywords: Any) -> Any:
        count = min(input_ids.shape[1] - self._prompt_tokens, self._reach)
        rows = input_ids[:, -count - _CONTEXT_TOKENS - _MAX_CHARACTER_BYTES :].tolist()
        return input_ids.new_tensor([self._has_stop(row[:-count], row[-count:]) for row in rows]).bool()

    def _has_stop(self, before: list[int], new: list[int]) -> bool:
        text = Detokenizer(self._tokenizer, before).peek(new)
        text += self._tokenizer.decode(new[-1:]) if new[-1] in self._special else ""
        return find_stop(text, self._stops) is not None


class TextParser:
    """Cuts an answer at its first stop text and splits off its tool calls, however the text arrives.

    It is a step of its own since what a hook makes of an answer goes through it too.
    """

    def __init__(self, request: GenerationRequest) -> None:
        self._stops, self._include_stop = request.stop, request.include_stop
        self._calls = _ToolCallParser(request.tool_choice) if request.tool_choice else None
        self._held = ""  # what might be the start of a stop text
        self._has_stopped = False

    def parse(self, delta: Delta) -> Delta:
        if self._stops:
            before_stop = self._before_stop(delta.text, is_last=delta.finish is not None)
            delta.text = delta.text if self._include_stop else before_stop
        if delta.finish and self._has_stopped and delta.finish.reason == "length":
            delta.finish.reason = "stop_sequence"
        if self._calls:
            delta.text = self._calls.release(delta.text)
        if self._calls and delta.finish:
            rest, delta.tool_calls = self._calls.finish()
            delta.text += rest
        return delta

    def _before_stop(self, new: str, *, is_last: bool) -> str:
        if self._has_stopped:
            return ""
        text = self._held + new
        end = find_stop(text, self._stops)
        self._has_stopped = end is not None
        if end is None:
            end = len(text) if is_last else _start_of_unfinished(text, self._stops)
        self._held = text[end:]
        return text[:end]


class _ToolCallParser:
    """Holds back text from where a call may begin: at a <tool_call> tag, or at the start of an answer in JSON."""

    def __init__(self, choice: ToolChoice) -> None:
        self._choice, self._held = choice, ""
        self._has_begun = self._is_in_call = False

    def release(self, text: str) -> str:
        held = self._held = self._held + text
        if not self._has_begun and held.strip():
            self._has_begun, self._is_in_call = True, held.lstrip().startswith(("{", "["))
        if self._is_in_call or not self._has_begun:
            return ""
        self._is_in_call = TOOL_CALL_TAG in held
        end = held.index(TOOL_CALL_TAG) if self._is_in_call else _start_of_unfinished(held, [TOOL_CALL_TAG])
        self._held = held[end:]
        return held[:end]

    def finish(self) -> tuple[str, list[ToolCall]]:
        """The calls, or else the text that was held back for nothing."""
        calls = _calls_in(self._held, self._choice.names) if self._is_in_call else []
        return ("", calls if self._choice.allows_several else calls[:1]) if calls else (self._held, [])


def _calls_in(text: str, names: Collection[str]) -> list[ToolCall]:
    """The calls that a text consists of. If anything else is among them, there are none."""
    values, at = list[Any](), 0
    try:
        while (gap := _BETWEEN_CALLS.match(text, at)) and gap.end() < len(text):
            value, at = json.JSONDecoder().raw_decode(text, gap.end())
            values += value if isinstance(value, list) else [value]
    except (ValueError, RecursionError):
        return []
    calls = []
    for value in values:
        match value:
            # The second is Llama's.
            case {"name": str(name), "arguments": dict(given)} | {"name": str(name), "parameters": dict(given)} if (
                name in names
            ):
                calls.append(
                    ToolCall(name, json.dumps(given, ensure_ascii=False).encode(errors="backslashreplace").decode())
                )
            case _:
                return []
    return calls
