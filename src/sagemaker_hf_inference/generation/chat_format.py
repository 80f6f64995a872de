"""How a model writes a chat. A template is a program, so most of that is learnt by having it write small chats."""

import inspect
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Message, Thinking
from sagemaker_hf_inference.core.validation import unknown_name
from sagemaker_hf_inference.generation import tool_calls

SystemPlace = Literal["first", "alone", "before results", "later"]

THINK = ("<think>", "</think>")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # of a message, as templates and parsers name it

_THINKING_MARKS = (THINK, ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
_AFTER_CALLS = ("<|eom_id|>", "<|tool_response>")  # with which Llama 3 and Gemma 4 hand over to a tool
_NO_VARIABLES = {"messages", "raise_exception", "strftime_now", "namespace", "range", "dict", "loop", "self"}
_TAIL_TOKENS = 16
_MAX_STOP_LENGTH = 64

_QUESTION, _ANSWER, _THOUGHT = "Zq1", "Zq2", "Zq3"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOL = {"type": "function", "function": {"name": "Zqf", "description": "x", "parameters": _SCHEMA}}


class ChatFormat:
    """What a tokenizer's chat template takes, and the marks in its model's answers. Without one, the usual marks."""

    def __init__(self, tokenizer: Any = None) -> None:
        self.tokenizer, self.template = tokenizer, getattr(tokenizer, "chat_template", None)
        self._source = "\n".join(self.template.values()) if isinstance(self.template, dict) else self.template or ""
        has_parser = hasattr(tokenizer, "get_response_parser")
        self.response_template = getattr(tokenizer, "response_template", None) if has_parser else None

    @cached_property
    def lists_tools(self) -> bool:
        return "Zqf" in self._written([_said("user", _QUESTION)], tools=[_TOOL])

    @cached_property
    def calls_in_a_turn(self) -> int:
        """How many calls of one turn it writes, with their results: 0, 1, or 2 for any number."""

        def shows(count: int) -> bool:
            written = self._written([_said("user", _QUESTION), *_calls_and_results(count)], tools=[_TOOL])
            return all(f"Zqa{index}" in written and f"Zqr{index}" in written for index in range(count))

        return next((count for count in (2, 1) if shows(count)), 0)

    @cached_property
    def system_places(self) -> set[SystemPlace]:
        """Where it writes a system's words. Anywhere else it refuses them, or drops them in silence."""
        system, question = _said("system", _THOUGHT), _said("user", _QUESTION)
        chats: dict[SystemPlace, list[Message]] = {
            "first": [system, question],
            "alone": [system],
            "before results": [system, question, *_calls_and_results(min(self.calls_in_a_turn, 1))],
            "later": [system, question, _said("assistant", _ANSWER), _said("system", "Zq4"), question],
        }
        return {
            place
            for place, chat in chats.items()
            if (written := self._written(chat)) and all(one["content"] in written for one in chat)
        }

    @cached_property
    def has_call_tags(self) -> bool:
        """Llama 3 keeps its tag for built-in tools, and writes other calls with none."""
        return any(tag in self._source for tag in tool_calls.TAGS if tag != "<|python_tag|>")

    def reads(self, name: str) -> bool:
        return name in self._variables

    def variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The request's values for the template's variables. One that it does not read would change nothing."""
        given = dict(given)
        if given.get("reasoning_effort") == "none" and not self.reads("reasoning_effort"):
            given = {"enable_thinking": False} | {k: v for k, v in given.items() if k != "reasoning_effort"}
        if given.get("enable_thinking") is False and not self.reads("enable_thinking") and not self._always_thinks:
            del given["enable_thinking"]
        if (name := next((name for name in given if not self.reads(name)), None)) is None:
            return given
        if not self._variables:
            raise InferenceError(f"This model's chat template has no variables. Leave out {name[:30]!r}.")
        raise unknown_name("variable of the chat template", name, self._variables)

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The tokens with which the template ends an answer. Many a model's configuration forgets them."""
        firsts = [next(iter(self._tokens_in(tail)), "") for tail in self._tails]
        names = [
            name for name, tail in zip(firsts, self._tails, strict=True) if name and tail.lstrip().startswith(name)
        ]
        thought = _said("assistant", _ANSWER, **dict.fromkeys(REASONING_KEYS, _THOUGHT))
        within = self._written([_said("user", _QUESTION), thought]).partition(_THOUGHT)[2].partition(_ANSWER)[0]
        names = [name for name in names if name not in within] + [one for one in _AFTER_CALLS if one in self._source]
        return list(dict.fromkeys(self._added[name] for name in names if name in self._added))

    @cached_property
    def turn_end_text(self) -> str | None:
        """What ends an answer in a template that has no token for it, such as "\\nUser:"."""
        found = re.match(r"\s*\S[^\n]*", self._tails[1])
        if self.turn_end_ids or not found or self._tokens_in(text := found[0].rstrip()):
            return None
        is_distinct = len(text.strip()) > 2 and ("\n" in text or not text.strip().isalnum())
        return text if is_distinct and len(text) <= _MAX_STOP_LENGTH else None

    @cached_property
    def thinking_marks(self) -> tuple[str, str] | None:
        fields = (self.response_template or {}).get("fields", {})
        own = [(fields[key].get("open"), fields[key].get("close")) for key in REASONING_KEYS if key in fields]
        if literal := next((pair for pair in own if all(isinstance(mark, str) for mark in pair)), None):
            return literal[0].strip(), literal[1].strip()
        in_template = [marks for marks in _THINKING_MARKS if any(mark in self._source for mark in marks)]
        return next(iter(in_template or [marks for marks in _THINKING_MARKS if marks[1] in self._added]), None)

    def thinking_after(self, prompt: list[int], begun: str | None = None) -> Thinking | None:
        """The reasoning that may follow a prompt. `begun` is the start of the answer, if the caller wrote that."""
        if not self.thinking_marks:
            return None
        start, end = self.thinking_marks
        if begun and begun.strip():
            return Thinking(start, end, True) if begun.lstrip().startswith(start) and end not in begun else None
        tail = self.tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        return None if tail.endswith(end) else Thinking(start, end, is_open=tail.endswith(start))

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """Those that are left out of a text."""
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        named = dict(zip(self.tokenizer.all_special_ids, self.tokenizer.all_special_tokens, strict=False))
        named |= {number: token.content for number, token in added.items() if token.special}
        # A script may pad with a word, which is written all the same.
        return {id_: name for id_, name in named.items() if not self.tokenizer.decode([id_], skip_special_tokens=True)}

    @cached_property
    def byte_tokens(self) -> dict[int, int]:
        """The byte of each token such as <0x0A>, with which SentencePiece spells what it has no piece for."""
        ids = self.tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(256)])
        return {id_: byte for byte, id_ in enumerate(ids) if id_ not in (None, self.tokenizer.unk_token_id)}

    def hidden_ids(self, *, with_calls: bool) -> frozenset[int]:
        """The special tokens less those that mark the parts of an answer, which its parser must see."""
        return self._hidden[with_calls]

    @cached_property
    def _hidden(self) -> tuple[frozenset[int], ...]:
        def without(marks: set[str]) -> frozenset[int]:
            return frozenset(id_ for id_, name in self.special_tokens.items() if not any(name in one for one in marks))

        thinking = set(self.thinking_marks or ())
        return without(thinking), without(thinking | tool_calls.MARKS)

    @cached_property
    def _always_thinks(self) -> bool:
        written = self._written([_said("user", _QUESTION)], add_generation_prompt=True)
        return bool(self.thinking_marks and written.rstrip().endswith(self.thinking_marks[0]))

    @cached_property
    def _variables(self) -> list[str]:
        """The names that the template reads and does not set, or sets only as a default."""
        if not self._source:
            return []
        from jinja2 import Environment, nodes

        environment = Environment(extensions=["jinja2.ext.loopcontrols"])  # which only parses
        tree = environment.parse(re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", self._source))
        used, checks = list(tree.find_all(nodes.Name)), tree.find_all((nodes.Filter, nodes.Test))
        own = {one.name for one in used if one.ctx != "load"} | {one.name for one in tree.find_all(nodes.Macro)}
        own -= {getattr(one.node, "name", None) for one in checks if one.name in ("defined", "undefined", "default")}
        taken = {*_NO_VARIABLES, *inspect.signature(self.tokenizer.apply_chat_template).parameters}
        return sorted({one.name for one in used if not one.name.endswith("_token")} - own - taken)

    @cached_property
    def _added(self) -> dict[str, int]:
        added = self.tokenizer.get_added_vocab() if self.tokenizer is not None else {}
        return {name: number for name, number in added.items() if name.strip()}

    def _tokens_in(self, text: str) -> list[str]:
        return sorted((name for name in self._added if name in text), key=lambda name: (text.index(name), -len(name)))

    @cached_property
    def _tails(self) -> list[str]:
        """What the template writes after the last answer, and between an answer and the next question."""
        chat = [_said("user", _QUESTION), _said("assistant", _ANSWER)]
        written = self._written(chat), self._written([*chat, _said("user", _THOUGHT)])
        return [text.partition(_ANSWER)[2].partition(_THOUGHT)[0] for text in written]

    def _written(self, chat: list[Message], **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(chat, tokenize=False, **options) if self.template else ""
        except Exception:  # it may refuse a chat in any way
            return ""


def _said(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def _calls_and_results(count: int) -> list[Message]:
    ids = [str(index) * 9 for index in range(count)]
    calls = [
        {"id": one, "type": "function", "function": {"name": "Zqf", "arguments": {"x": f"Zqa{one}"}}} for one in ids
    ]
    results = [_said("tool", f"Zqr{one}", tool_call_id=one, name="Zqf") for one in ids]
    return [_said("assistant", "", tool_calls=calls), *results] if count else []
