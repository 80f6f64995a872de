"""What may come before a grammar's text: the mark that opens a model's reasoning, the reasoning, and a gap after it.

It reads the bytes that tokens spell, so a mark may be a special token, an added one, or several plain ones.
"""

from typing import Literal, NamedTuple

from sagemaker_hf_inference.core.generation import Thinking

_NEWLINE, _MAX_GAP = b"\n", 2  # a space could not be told from one that a regex begins with


class Preamble(NamedTuple):
    """How far an answer has come in that."""

    start: bytes
    end: bytes
    part: Literal["opening", "reasoning", "gap"]
    text: bytes = b""  # of this part. Of the reasoning, only what may be the beginning of `end`

    @staticmethod
    def of(thinking: Thinking) -> "Preamble":
        return Preamble(thinking.start.encode(), thinking.end.encode(), "reasoning" if thinking.is_open else "opening")

    def admits(self, piece: bytes) -> bool:
        """Whether a token has a place in it. This is asked of a whole vocabulary, so one byte decides where it can."""
        if self.part == "reasoning":
            return bool(piece and (self.end[-1] not in piece or self.after(piece)))
        return bool(piece and (piece[0] in self.start or piece[0] in _NEWLINE) and self.after(piece))

    def after(self, piece: bytes) -> "Preamble | None":
        """Where it stands after a token, or None if that token has no place in it."""
        start, end, text = self.start, self.end, self.text + piece
        if self.part == "opening":
            mark = text if start.startswith(b"\n") else text.removeprefix(b"\n")
            if mark.startswith(start):
                return Preamble(start, end, "reasoning").after(mark[len(start) :])
            return self._replace(text=text) if start.startswith(mark) else None
        if self.part == "gap":
            return self._replace(text=text) if len(text) <= _MAX_GAP and not text.strip(_NEWLINE) else None
        if end in text:
            return Preamble(start, end, "gap").after(text.partition(end)[2])
        while (place := text.find(end[:1])) >= 0:
            if end.startswith(text := text[place:]):
                return self._replace(text=text)
            text = text[1:]
        return Preamble(start, end, "reasoning")
