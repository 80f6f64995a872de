"""Tell what a caller sent from what the script itself chose, though both reach transformers as keyword arguments."""

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, unquote_plus

from sagemaker_hf_inference.codecs.json_format import read_json
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.codecs.query import read_attributes, read_query
from sagemaker_hf_inference.codecs.text import decode_text
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.messages import GenerationUsage, Request
from sagemaker_hf_inference.core.settings import Settings

_ESCAPE = re.compile(r"\\(?:u00|x)([2-7][0-9a-fA-F])|%([2-7][0-9a-fA-F])")
_NESTED_JSON = re.compile(r'[\s\[]*\{\s*["\']')
_MAX_NESTED_JSON = 4
_LOAD_CODE = ("custom_generate", "trust_remote_code")


class Caller:
    """The requests that a step is working on."""

    def __init__(self, requests: Sequence[Request], budget: Budget, usage: GenerationUsage) -> None:
        self.budget, self.settings, self.usage = budget, budget.settings, usage
        self.refusal_in_thread: Exception | None = None
        self.thread = threading.main_thread()  # that runs the step
        self._requests = requests

    def names(self, name: str) -> bool:
        """Whether a request has a key `name` at any depth, or that word anywhere in what is not JSON."""
        keys, _, other = self._contents
        return name in keys or name in other

    def sent(self, text: str) -> bool:
        """Whether a request has this text as a value."""
        _, texts, other = self._contents
        return text in texts or text in other

    def refuse_code(self, keywords: Mapping[str, Any]) -> None:
        """Refuse the options that load code, unless the operator wrote them and the request did not.

        A script may decode a body in a way that hides its keys from us, so silence on both sides is a refusal too.
        """
        for name in _LOAD_CODE:
            is_set = keywords.get(name) and not callable(keywords[name])
            if is_set and (self.names(name) or not (operator and operator.names(name))):
                raise InferenceError(f'A request cannot set "{name}", which would run code. Leave it out.')

    @contextmanager
    def ending_stream(self, streamer: Any) -> Iterator[None]:
        """Pass a refusal in a script's own thread on to the step, whose hook would wait for its streamer for ever."""
        try:
            yield
        except (InferenceError, ValueError) as error:
            if hasattr(streamer, "on_finalized_text") and threading.current_thread() is not self.thread:
                self.refusal_in_thread = error
                streamer.end()
            raise

    @cached_property
    def _contents(self) -> tuple[set[str], set[str], str]:
        """The keys and texts in JSON, and all the rest as one text. It is only read when a value is in doubt."""
        keys, texts, other = set[str](), set[str](), list[str]()
        for request in self._requests:
            other += [unquote(value) for value in request.headers.values()] + [unquote_plus(request.query)]
            outside = json.dumps([read_query(request.query), read_attributes(request.headers)])
            for body in (*_readings_of(request), outside):
                for value in self._values_in(body, _MAX_NESTED_JSON, other):
                    if isinstance(value, dict):
                        keys.update(value)
                    elif isinstance(value, str):
                        texts.add(value)
        return keys, texts, "\n".join(other)

    def _values_in(self, text: str, depth: int, other: list[str]) -> Iterator[Any]:
        """Every value in JSON, and in JSON inside its texts, as some clients send. What is no JSON joins `other`."""
        pending = []
        with suppress(InferenceError):
            pending = [read_json(text, self.settings)] if depth else []
        if not pending:
            other += [text, _ESCAPE.sub(lambda match: chr(int(match[1] or match[2], 16)), text).replace("\\", "")]
        while pending:
            yield (value := pending.pop())
            if isinstance(value, dict | list):
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, str) and _NESTED_JSON.match(value):
                yield from self._values_in(value, depth - 1, other)


def _readings_of(request: Request) -> set[str]:
    """A body as text, with and without the charset that it names, since a script may heed that or not."""
    readings = set()
    for charset in {None, MediaType.parse(request.headers.get("content-type", "")).parameter("charset")}:
        try:
            readings.add(decode_text(request.body, charset))
        except InferenceError:
            readings.add(request.body.replace(b"\0", b"").decode("latin-1"))
    return readings


@dataclass
class Operator:
    """What the one who runs the server has written: the script's source and the default parameters."""

    code: Path | None
    sources: Mapping[str, bytes]  # the snapshot, which stands for the files on disk if there is one
    settings: Settings

    def names(self, name: str) -> bool:
        return name in self._text

    def script_names(self, word: str) -> bool:
        """Whether there is a script, and it has this word in any case."""
        return self.code is not None and word in self._text.lower()

    @cached_property
    def _text(self) -> str:
        if self.code is None:
            return json.dumps(self.settings.parameters)
        kept = [text for path, text in self.sources.items() if Path(path).is_relative_to(os.path.abspath(self.code))]
        texts = kept or [file.read_bytes() for file in self.code.rglob("*.py") if file.is_file()]
        return "\n".join([json.dumps(self.settings.parameters), *(text.decode("latin-1") for text in texts)])


# Not context variables, since scripts call `generate` in threads of their own.
current: Caller | None
operator: Operator | None = None
# Async hooks run beside the worker's own step, so each has its caller here. That is None once its request has ended.
of_task: ContextVar[Callable[[], Caller | None] | None] = ContextVar("of_task", default=None)


class _Module(ModuleType):
    """Makes `current` a property of this module."""

    _of_step: Caller | None = None

    @property
    def current(self) -> Caller | None:
        if (find := of_task.get()) is None:
            return self._of_step
        # A background task is guarded too, but spends no request's budget.
        return find() or (self._of_step and Caller([], Budget(self._of_step.settings), GenerationUsage()))

    @current.setter
    def current(self, value: Caller | None) -> None:
        self._of_step = value


sys.modules[__name__].__class__ = _Module
