"""Extractive question answering in NumPy: a context's windows, and the best spans, as transformers 4.57 scores them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.engines.base import softmax

_PREPROCESS = ("doc_stride", "max_seq_len")
_POSTPROCESS = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")
_RULED_OUT = -10000.0


class SpanFinder:
    """The steps of a question answering pipeline before and after its model."""

    tokenizer: Any

    def _sanitize_parameters(self, topk: int | None = None, **parameters: Any) -> tuple[Any, Any, Any]:
        given = {name: value for name, value in {"top_k": topk, **parameters}.items() if value is not None}
        if min(given.get("top_k", 1), given.get("max_answer_len", 1)) < 1:
            raise ValueError("top_k and max_answer_len must be 1 or more.")
        before = {name: given[name] for name in _PREPROCESS if name in given}
        after = {name: given[name] for name in _POSTPROCESS if name in given}
        return before, {}, after

    def preprocess(
        self, asked: dict[str, str], doc_stride: int | None = None, max_seq_len: int | None = None
    ) -> Iterator[dict[str, Any]]:
        window = max_seq_len or min(self.tokenizer.model_max_length, 384)
        side = int(self.tokenizer.padding_side == "right")  # of the context, in the pair
        texts = (asked["question"], asked["context"]) if side else (asked["context"], asked["question"])
        encoded = self.tokenizer(
            *texts,
            truncation="only_second" if side else "only_first",
            max_length=window,
            stride=min(window // 2, 128) if doc_stride is None else doc_stride,
            return_overflowing_tokens=True,
        )
        for number, encoding in enumerate(encoded.encodings):
            arrays = {name: np.array([encoded[name][number]]) for name in self.tokenizer.model_input_names}
            is_last = number == len(encoded.encodings) - 1
            yield {**arrays, "encoding": encoding, "context": asked["context"], "side": side, "is_last": is_last}

    def postprocess(
        self,
        chunks: list[dict[str, Any]],
        top_k: int = 1,
        max_answer_len: int = 15,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Any:
        found: dict[str, dict[str, Any]] = {}
        no_answer = 1.0
        for chunk in chunks:
            encoding, side = chunk["encoding"], chunk["side"]
            parts = np.array(encoding.sequence_ids)
            # The leading token competes for probability: pointing at it is how a model says "not here".
            is_candidate = (parts == side) | (np.array(encoding.ids) == self.tokenizer.cls_token_id)
            starts, ends = (_probabilities(np.asarray(chunk[name])[0], is_candidate) for name in ("start", "end"))
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            starts[0] = ends[0] = 0
            starts[parts == 1 - side] = ends[parts == 1 - side] = 0  # the question may spell out that token too
            # Spans that widen to the same words pool their scores, so more are looked at than are wanted.
            wanted = 2 * top_k + 10 if align_to_words else top_k
            for first, last, score in _best_spans(starts, ends, max_answer_len, wanted):
                if is_candidate[first] and is_candidate[last]:
                    start, end = _characters(encoding, first, last, side, align_to_words)
                    text = chunk["context"][start:end]
                    answer = found.setdefault(text.lower(), {"score": 0.0, "start": start, "end": end, "answer": text})
                    answer["score"] += score
        answers = list(found.values())
        if handle_impossible_answer:
            answers.append({"score": no_answer, "start": 0, "end": 0, "answer": ""})
        answers = sorted(answers, key=lambda answer: -answer["score"])[:top_k]
        return answers[0] if len(answers) == 1 else answers


def _probabilities(logits: NDArray[Any], is_candidate: NDArray[Any]) -> NDArray[Any]:
    return softmax(np.where(is_candidate, logits[: len(is_candidate)], _RULED_OUT))


def _best_spans(starts: NDArray[Any], ends: NDArray[Any], longest: int, count: int) -> Iterator[tuple[int, int, float]]:
    longest = min(longest, len(ends))
    reachable_ends = np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    scores = (starts[:, None] * reachable_ends).ravel()
    count = min(count, len(scores))
    best = np.flatnonzero((scores >= np.partition(scores, -count)[-count]) & (scores > 0))  # with all that tie
    for place in best[np.argsort(-scores[best], kind="stable")[:count]].tolist():
        first, further = divmod(place, longest)
        yield first, first + further, float(scores[place])


def _characters(encoding: Any, first: int, last: int, side: int, whole_words: bool) -> tuple[int, int]:
    words = [encoding.token_to_word(first), encoding.token_to_word(last)]
    if whole_words and None not in words:
        return encoding.word_to_chars(words[0], side)[0], encoding.word_to_chars(words[1], side)[1]
    return encoding.offsets[first][0], encoding.offsets[last][1]
