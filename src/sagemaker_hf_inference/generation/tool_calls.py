"""Find an answer's tool calls as it is written, in the formats of Hermes and Qwen, Llama 3, Mistral and Gemma."""

import re
from typing import Any

from sagemaker_hf_inference.core.generation import Delta, ToolCall, ToolChoice
from sagemaker_hf_inference.generation.reader import PYTHON_QUOTES, MismatchError, Reader, Step, start_of_unfinished
from sagemaker_hf_inference.generation.tool_arguments import (
    GEMMA_QUOTES,
    from_gemma,
    from_json,
    from_python,
    from_xml,
    to_json,
)

# What opens calls wherever it stands, and what closes them.
TAGS = {
    "<tool_call>": "</tool_call>",  # Hermes, Qwen
    "[TOOL_CALLS]": "",  # Mistral
    "<|tool_call>": "<tool_call|>",  # Gemma 4
    "<start_function_call>": "<end_function_call>",  # FunctionGemma
    "```tool_code": "```",  # Gemma 3, with the next
    "```tool_call": "```",
    "<|python_tag|>": "",  # Llama 3
}
_XML_CALL, _JSON_BLOCK = "<function=", "```json"
MARKS = {*TAGS, *TAGS.values(), *GEMMA_QUOTES, "[ARGS]", "[CALL_ID]"} - {""}  # which may be special tokens

_OPENERS = (*TAGS, _XML_CALL, _JSON_BLOCK)
_OPENER = re.compile("|".join(map(re.escape, (*_OPENERS, "{", "["))))
# A call is held back until it is whole or has so many characters, since what has been sent cannot turn back into text.
_LOOKAHEAD = 200


class CallParser:
    """Splits an answer into its words and its calls. Whatever is not a call of one of the tools stays as it was."""

    def __init__(self, choice: ToolChoice, tools: list[dict[str, Any]], *, in_prose: bool, in_tags: bool) -> None:
        """A call without tags counts at the start of an answer and after another call, or else only `in_prose`."""
        self._choice, self._in_prose, self._in_tags = choice, in_prose, in_tags
        functions = [tool.get("function", tool) for tool in tools]
        self._schemas = {one.get("name"): one.get("parameters") or {} for one in functions}
        self._reader, self._found = Reader(), Delta()
        self._start = 0  # of the text that is neither sent nor part of a call
        self._space, self._has_words, self._braces = "", False, 0
        self._count = 0
        self._name, self._pieces, self._length, self._is_sent = "", [""], 0, False  # of the call being read
        self._steps = self._run()

    def parse(self, text: str, *, is_last: bool) -> Delta:
        self._reader.text += text
        self._reader.has_ended = is_last
        next(self._steps, None)
        self._pieces += [""] if self._pieces[-1] else []
        if self._is_sent:
            self._send()
        found, self._found = self._found, Delta()
        return found

    def add(self, name: Any, arguments: Any) -> bool:
        """Add a call that another parser has found, if it is one."""
        try:
            self._whole_call(name, arguments)
        except MismatchError:
            return False
        return True

    def _run(self) -> Step[None]:
        reader = self._reader
        while opener := (yield from self._words()):
            self._start, first = reader.at, reader.at
            try:
                yield from self._calls(opener)
            except MismatchError:
                if self._is_sent:  # it stays a call, with broken arguments, as OpenAI's may have
                    self._end_call()
                    yield from reader.take(TAGS.get(opener, ""))
                else:
                    self._name, reader.at = "", max(reader.at, first + 1)
                    self._say(reader.text[self._start : reader.at])
        self._found.text += "" if self._count else self._space

    def _words(self) -> Step[str]:
        """Pass text on, up to what may open a call. Returns that, or nothing at the end."""
        reader = self._reader
        while True:
            text, reader.at = reader.text[reader.at :], 0
            end = len(text) if reader.has_ended else start_of_unfinished(text, _OPENERS)
            found = _OPENER.search(text)
            opener = found[0] if found and found.start() < end else ""
            end = found.start() if found and opener else end
            self._say(text[:end])
            reader.text = text[end:]
            if not opener and reader.has_ended:
                return ""
            if not opener:
                yield
            elif self._may_open(opener):
                return opener
            else:
                self._say(opener)
                reader.at = len(opener)

    def _may_open(self, opener: str) -> bool:
        if opener in TAGS or opener == _XML_CALL:
            return self._in_tags
        return not self._has_words or (self._braces <= 0 and (self._in_prose or bool(self._count)))

    def _say(self, text: str) -> None:
        """Space beside a call is dropped, unless it stands between words."""
        self._braces += text.count("{") - text.count("}")
        if not text.strip() and (self._space or not self._has_words):
            self._space += text
        elif text:
            text, self._space = self._space + text, ""
            self._found.text += text.lstrip() if self._count and not self._has_words else text
            self._has_words = True

    def _calls(self, opener: str) -> Step[None]:
        reader, closer = self._reader, "```" if opener == _JSON_BLOCK else TAGS.get(opener, "")
        yield from reader.take(*TAGS, _JSON_BLOCK)
        is_list = yield from reader.take("[")
        while True:
            if (yield from reader.sees("{")):
                yield from self._json_call(is_tagged=opener in TAGS)
            elif (yield from reader.take(_XML_CALL)):
                yield from self._xml_call()
            else:
                yield from self._named_call(is_tagged=opener in TAGS)
            self._end_call()
            has_ended = bool(is_list) and (yield from reader.take(",", "]")) != ","
            yield from reader.take(";")
            has_ended |= bool((yield from reader.take(closer)))
            self._space += yield from reader.space()
            self._start = reader.at
            if has_ended or not (is_list or closer):
                return

    def _json_call(self, *, is_tagged: bool) -> Step[None]:
        """{"name": ..., "arguments": {...}}. Llama says "parameters", and Mistral adds an "id"."""
        reader, early = self._reader, None
        yield from reader.need("{")
        while True:
            key = yield from self._string()
            yield from reader.need(":")
            if key == "name" and not self._name:
                self._begin_call((yield from self._string()))
            elif key in ("id", "type"):
                yield from self._string()
            elif key not in ("arguments", "parameters") or early or (self._name and self._length):
                raise MismatchError
            elif (yield from reader.sees('"')):  # JSON within a string, as in OpenAI's own form
                early = yield from self._string()
            elif self._name:
                yield from reader.enclosed("{", ('"',), self._add)
            else:
                early = yield from reader.enclosed("{", ('"',))
            if (yield from reader.need(",", "}")) == "}":
                break
        if not self._name or not (self._length or early or is_tagged):
            raise MismatchError
        if not self._length:
            self._add(to_json(from_json(early or "{}")))

    def _string(self) -> Step[str]:
        return from_json((yield from self._reader.enclosed('"', ('"',))))

    def _xml_call(self) -> Step[None]:
        """Qwen3-Coder's <function=f><parameter=a>1</parameter></function>, or Llama's with JSON inside."""
        reader, separator = self._reader, "{"
        self._begin_call((yield from reader.word()))
        yield from reader.need(">")
        if (yield from reader.sees("{")):
            yield from reader.enclosed("{", ('"',), self._add)
            yield from reader.take("</function>")
            return
        while (yield from reader.need("<parameter=", "</function>")) == "<parameter=":
            key = yield from reader.until(">")
            text = (yield from reader.until("</parameter>")).removeprefix("\n").removesuffix("\n")
            self._add(separator + to_json({key: from_xml(text, self._schemas.get(self._name, {}), key)})[1:-1])
            separator = ", "
        self._add("{}" if separator == "{" else "}")

    def _named_call(self, *, is_tagged: bool) -> Step[None]:
        """Python's f(a=1), Gemma's call:f{a:1}, or Mistral's f[ARGS]{"a": 1}."""
        reader = self._reader
        is_gemmas = is_tagged and (yield from reader.take("call:"))
        is_printed = is_tagged and "print" not in self._choice.names and (yield from reader.take("print("))
        self._begin_call((yield from reader.word()))
        if is_gemmas:
            text = yield from reader.enclosed("{", GEMMA_QUOTES)
            self._add(to_json(from_gemma(text)))
        elif not is_tagged or (yield from reader.sees("(")):
            self._add(to_json(from_python((yield from reader.enclosed("(", PYTHON_QUOTES)))))
            yield from reader.take(")" if is_printed else "")
        else:
            if (yield from reader.take("[CALL_ID]")):
                yield from reader.word()
            yield from reader.take("[ARGS]")
            yield from reader.enclosed("{", ('"',), self._add)

    def _whole_call(self, name: Any, arguments: Any) -> None:
        arguments = from_json(arguments) if isinstance(arguments, str) else arguments or {}
        if name not in self._choice.names or not isinstance(arguments, dict):
            raise MismatchError
        self._emit(name, [to_json(arguments)])
        self._count += 1

    def _begin_call(self, name: str) -> None:
        if name not in self._choice.names:
            raise MismatchError
        self._name, self._pieces, self._length = name, [""], 0

    def _add(self, arguments: str) -> None:
        self._pieces[-1] += arguments
        self._length += len(arguments)
        if self._length > _LOOKAHEAD and not self._is_sent:
            self._send()

    def _end_call(self) -> None:
        if not (self._is_sent or isinstance(from_json("".join(self._pieces)), dict)):
            raise MismatchError
        self._send()
        self._count, self._start = self._count + 1, self._reader.at
        self._name, self._length, self._is_sent = "", 0, False

    def _send(self) -> None:
        self._emit("" if self._is_sent else self._name, self._pieces)
        self._pieces, self._is_sent = [""], True

    def _emit(self, name: str, pieces: list[str]) -> None:
        if self._choice.allows_several or not self._count:
            self._found.tool_calls += [ToolCall(self._count, name)] if name else []
            self._found.tool_calls += [ToolCall(self._count, arguments=piece) for piece in pieces if piece]
