"""Read a text that is still being written. A step is a generator, which yields wherever it needs more of the text."""

import json
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]

PYTHON_QUOTES = ('"""', "'''", '"', "'")  # within which a backslash escapes, as in JSON
_SPACE, _WORD = re.compile(r"\s*"), re.compile(r"\s*([\w.-]*)")


class MismatchError(Exception):
    """The text is not what was looked for."""


def start_of_unfinished(text: str, marks: Iterable[str]) -> int:
    """From where on the text might be the beginning of a mark."""
    starts = (
        at for mark in marks for at in range(max(len(text) - len(mark) + 1, 0), len(text)) if mark.startswith(text[at:])
    )
    return min(starts, default=len(text))


class Reader:
    """A text that is still growing, and a place in it."""

    def __init__(self) -> None:
        self.text, self.at, self.has_ended = "", 0, False

    def wait(self) -> Step[None]:
        if self.has_ended:
            raise MismatchError
        yield

    def take(self, *marks: str, after_space: bool = True) -> Step[str]:
        """Pass over the first of the marks that comes next. If none does, stay and return nothing."""
        while True:
            start = space.end() if after_space and (space := _SPACE.match(self.text, self.at)) else self.at
            for mark in filter(None, marks):
                if self.text.startswith(mark, start):
                    self.at = start + len(mark)
                    return mark
                if not self.has_ended and mark.startswith(self.text[start : start + len(mark)]):
                    break
            else:
                return ""
            yield

    def need(self, *marks: str) -> Step[str]:
        if not (mark := (yield from self.take(*marks))):
            raise MismatchError
        return mark

    def sees(self, *marks: str) -> Step[bool]:
        """Whether one of the marks comes next. Only the space before it is passed over."""
        mark = yield from self.take(*marks)
        self.at -= len(mark)
        return bool(mark)

    def space(self) -> Step[str]:
        return (yield from self._whole(_SPACE, 0))

    def word(self) -> Step[str]:
        return (yield from self._whole(_WORD, 1))

    def _whole(self, pattern: re.Pattern[str], group: int) -> Step[str]:
        while (found := pattern.match(self.text, self.at)) and found.end() == len(self.text) and not self.has_ended:
            yield
        assert found
        self.at = found.end() if found[group] else self.at
        return found[group]

    def until(self, mark: str) -> Step[str]:
        start = self.at
        while (end := self.text.find(mark, max(start, self.at - len(mark)))) < 0:
            self.at = len(self.text)
            yield from self.wait()
        self.at = end + len(mark)
        return self.text[start:end]

    def enclosed(self, opening: str, quotes: tuple[str, ...], report: Callable[[str], None] | None = None) -> Step[str]:
        """From an opening bracket or quote to the one that closes it. `report` gets each part, spelt for JSON."""
        if not (yield from self.sees(opening)):
            raise MismatchError
        start, depth, quote, is_escaped = self.at, 0, "", False
        while True:
            marks = () if is_escaped else (quote,) if quote else quotes
            if part := (yield from self.take(*marks, after_space=False)):
                quote = "" if quote else part
            else:
                while self.at == len(self.text):
                    yield from self.wait()
                if (part := self.text[self.at]) in "<`" and not quote:  # a closing tag, so a bracket is missing
                    raise MismatchError
                self.at += 1
                is_escaped = part == "\\" and quote in PYTHON_QUOTES and not is_escaped
                depth += 0 if quote else (part in "{[(") - (part in "}])")
            if report:  # models often put a real line break in a string
                report(json.dumps(part)[1:-1] if quote and part < " " else part)
            if not depth and not quote:
                return self.text[start : self.at]
