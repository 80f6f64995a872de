"""Split an answer's text as it arrives: at its stop text, and into reasoning, words and tool calls."""

import functools
import logging
import re
from collections.abc import Sequence
from typing import Any

from sagemaker_hf_inference.core.generation import Delta, GenerationRequest, Thinking, as_list
from sagemaker_hf_inference.generation.chat_format import REASONING_KEYS, THINK, ChatFormat
from sagemaker_hf_inference.generation.reader import start_of_unfinished
from sagemaker_hf_inference.generation.tool_calls import CallParser

logger = logging.getLogger(__name__)


def find_stop(text: str, stops: Sequence[str]) -> tuple[int, str] | None:
    """The stop text that is complete first, and where it begins."""
    found = [(at, stop) for stop in stops if (at := text.find(stop)) >= 0]
    return min(found, key=lambda one: (one[0] + len(one[1]), one[0]), default=None)


def stop_texts(request: GenerationRequest, chat: ChatFormat) -> list[str]:
    """The request's own, and the one that the template adds if its turns end with no token."""
    is_free = request.is_turn and not (request.ignore_eos or request.sampling.grammar)
    return request.stop + (as_list(chat.turn_end_text) if is_free else [])


def uses_response_template(request: GenerationRequest, chat: ChatFormat) -> bool:
    """A grammar's text has none of the marks that such a template looks for."""
    return request.is_turn and bool(chat.response_template) and not request.sampling.grammar


class TextParser:
    """Makes of an answer's text what the request asks for, however that text arrives.

    It is a step of its own since what a hook makes of an answer goes through it too.
    """

    def __init__(
        self, request: GenerationRequest, chat: ChatFormat, thinking: Thinking | None = None, prompt: str = ""
    ) -> None:
        """Only a tokenizer's own response template needs the `prompt`."""
        self._request, self._stops = request, stop_texts(request, chat)
        self._held = ""  # what might be the start of a stop text
        self._has_stopped = False
        self._tokens = self._reasoning_tokens = 0
        self._calls: CallParser | None = None
        self._splitter: _MarkSplitter | _TemplateSplitter | None = None
        is_free = not (grammar := request.sampling.grammar)
        if choice := request.tool_choice:
            in_prose = is_free and not chat.has_call_tags
            is_json = grammar is not None and grammar.type == "json"  # whose strings may hold anything
            self._calls = CallParser(choice, request.tools or [], in_prose=in_prose, in_tags=not is_json)
        if not (request.is_turn and request.wants_deltas):
            return
        if uses_response_template(request, chat):
            self._splitter = _TemplateSplitter(request, chat, prompt, self._calls)
        elif thinking or (is_free and not chat.thinking_marks):
            self._splitter = _MarkSplitter(thinking or Thinking(*THINK, is_open=False), None if is_free else "\n")

    def parse(self, delta: Delta, tokens: int = 1) -> Delta:
        """The delta of so many tokens, changed in place."""
        finish, self._tokens = delta.finish, self._tokens + tokens
        if self._stops and self._tokens > self._request.stop_after:
            text = self._before_stop(delta.text, is_last=finish is not None)
            is_as_written = self._request.include_stop and not (self._request.wants_deltas or self._request.is_turn)
            delta.text = delta.text if is_as_written else text
        if splitter := self._splitter:
            was_thinking = splitter.is_thinking
            delta.reasoning, delta.text = splitter.split(delta.text, is_last=finish is not None)
            self._reasoning_tokens += tokens if was_thinking or splitter.is_thinking else 0
        if self._calls:
            found = self._calls.parse(delta.text, is_last=finish is not None)
            delta.text, delta.tool_calls = found.text, found.tool_calls
        if finish:
            finish.reason = "stop_sequence" if self._has_stopped and finish.reason == "length" else finish.reason
            finish.reasoning_tokens = min(self._reasoning_tokens, finish.new_tokens)
        return delta

    def _before_stop(self, new: str, *, is_last: bool) -> str:
        if self._has_stopped:
            return ""
        text = self._held + new
        if found := find_stop(text, self._stops):
            self._has_stopped, (start, stop) = True, found
            return text[:start] + (stop if self._request.include_stop and stop in self._request.stop else "")
        end = len(text) if is_last else start_of_unfinished(text, self._stops)
        self._held = text[end:]
        return text[:end]


class _Stripper:
    """`str.strip` for a text that comes in pieces."""

    def __init__(self, *, has_begun: bool = False) -> None:
        self._space, self._has_begun = "", has_begun

    def __call__(self, piece: str) -> str:
        text = self._space + piece if self._has_begun else piece.lstrip()
        kept = text.rstrip()
        self._space, self._has_begun = text[len(kept) :], self._has_begun or bool(kept)
        return kept


class _MarkSplitter:
    """Takes the reasoning from the start of an answer. The same marks in any later place are only words."""

    def __init__(self, thinking: Thinking, gap: str | None) -> None:
        """`gap` has the characters to drop after the reasoning, if not all white space."""
        self._thinking, self._gap, self._stripped, self._held = thinking, gap, _Stripper(), ""
        self.is_thinking = thinking.is_open
        self._is_at_start, self._is_after_end = True, False

    def split(self, new: str, *, is_last: bool) -> tuple[str, str]:
        text, self._held, reasoning = self._held + new, "", ""
        start, end = self._thinking.start, self._thinking.end
        if self._is_at_start:  # a model may repeat the mark that its prompt ends with
            if text.lstrip().startswith(start):
                text, self.is_thinking = text.lstrip().removeprefix(start), True
            elif start.startswith(text.lstrip()) and not is_last:
                self._held = text
                return "", ""
            self._is_at_start = False
        if self.is_thinking:
            reasoning, found, text = text.partition(end)
            self.is_thinking, self._is_after_end = not found, True
            if not (found or is_last):
                cut = start_of_unfinished(reasoning, [end])
                reasoning, self._held = reasoning[:cut], reasoning[cut:]
        if self._is_after_end:
            text = text.lstrip(self._gap)
            self._is_after_end = not text
        return self._stripped(reasoning), text


class _TemplateSplitter:
    """Splits by the tokenizer's own `response_template`, with transformers' parser."""

    def __init__(self, request: GenerationRequest, chat: ChatFormat, prompt: str, calls: CallParser | None) -> None:
        self._parser = chat.tokenizer.get_response_parser(prefix=prompt, tools=request.tools)
        self._calls, self._special = calls, _any_of(tuple(chat.special_tokens.values()))
        self._unparsed = ""  # the text of a field that is read only once it is whole
        opened = [event for event in self._parser.initial_events if event["type"] != "region_chunk"]
        self.is_thinking = (
            bool(opened) and opened[-1]["type"] == "region_open" and opened[-1]["field"] in REASONING_KEYS
        )
        goes_on = bool(request.begun_answer)
        self._stripped = _Stripper(has_begun=goes_on), _Stripper(has_begun=goes_on and not self.is_thinking)

    def split(self, new: str, *, is_last: bool) -> tuple[str, str]:
        reasoning = text = ""
        for event in self._events(new, is_last=is_last):
            is_reasoning, kind = event["field"] in REASONING_KEYS, event["type"]
            self.is_thinking = is_reasoning and kind != "region_close"
            if kind == "region_chunk" and is_reasoning:
                reasoning += event["text"]
            elif kind == "region_chunk" and event["field"] == "content":
                text += event["text"]
            elif kind == "region_chunk":
                self._unparsed += event["text"]
            elif kind == "region_close":
                is_read = event["field"] == "tool_calls" and all(map(self._add_call, as_list(event["value"])))
                text, self._unparsed = text + ("" if is_read else self._unparsed), ""
        return self._stripped[0](self._special.sub("", reasoning)), self._stripped[1](self._special.sub("", text))

    def _events(self, text: str, *, is_last: bool) -> list[dict[str, Any]]:
        """A character at a time, since a field that the parser fails on takes all that call's events with it."""
        events: list[dict[str, Any]] = []
        at = 0
        try:
            for at in range(len(text) if self._parser else 0):
                events += self._parser.feed(text[at])
            at = len(text) if self._parser else 0
            events += self._parser.finalize()[1] if self._parser and is_last else []
        except (ValueError, KeyError, TypeError, RecursionError):  # whose message would quote the answer
            logger.debug("The tokenizer's response template does not fit an answer, whose rest is passed on as text")
            self._parser, at = None, at + 1
            events.append({"type": "region_close", "field": ""})
        return events if self._parser else [*events, {"type": "region_chunk", "field": "content", "text": text[at:]}]

    def _add_call(self, call: Any) -> bool:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (self._calls and isinstance(function, dict)):
            return False
        return self._calls.add(function.get("name"), function.get("arguments", function.get("parameters")))


@functools.lru_cache(16)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))))
