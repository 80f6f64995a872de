"""Extractive question answering, with the answers and scores of transformers 4.57."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from transformers.pipelines.base import ChunkPipeline

_PREPROCESS = ("doc_stride", "max_seq_len")
_POSTPROCESS = ("top_k", "max_answer_len", "handle_impossible_answer", "align_to_words")
_RULED_OUT = -10000.0


class QuestionAnsweringPipeline(ChunkPipeline):
    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False

    def __call__(self, *given: Any, question: Any = None, context: Any = None, **parameters: Any) -> Any:
        if len(given) == 2 and all(isinstance(text, str) for text in given):
            asked = [{"question": given[0], "context": given[1]}]
        elif not given:
            questions = question if isinstance(question, list) else [question]
            contexts = context if isinstance(context, list) else [context] * len(questions)
            asked = [{"question": one, "context": text} for one, text in zip(questions, contexts, strict=True)]
        else:
            asked = list(given if len(given) > 1 or isinstance(given[0], dict) else given[0])
        for one in asked:
            if not isinstance(one, dict) or not (one.get("question") and one.get("context")):
                raise ValueError('Each input needs a "question" and a "context", neither of them empty.')
        return super().__call__(asked[0] if len(asked) == 1 else asked, **parameters)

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
        import torch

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
            tensors = {name: torch.tensor([encoded[name][number]]) for name in self.tokenizer.model_input_names}
            is_last = number == len(encoded.encodings) - 1
            yield {**tensors, "encoding": encoding, "context": asked["context"], "side": side, "is_last": is_last}

    def _forward(self, chunk: dict[str, Any]) -> dict[str, Any]:
        outputs = self.model(**{name: chunk[name] for name in self.tokenizer.model_input_names})
        return {**chunk, "start": outputs["start_logits"].float(), "end": outputs["end_logits"].float()}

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
            is_context = np.array(encoding.sequence_ids) == side
            # The leading token competes for probability: pointing at it is how a model says "not here".
            is_candidate = is_context | (np.array(encoding.ids) == self.tokenizer.cls_token_id)
            starts, ends = (_probabilities(chunk[name][0].numpy(), is_candidate) for name in ("start", "end"))
            no_answer = min(no_answer, float(starts[0] * ends[0]))
            starts[0] = ends[0] = 0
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
    logits = np.where(is_candidate, logits[: len(is_candidate)], _RULED_OUT)
    powers = np.exp(logits - logits.max())
    return powers / powers.sum()


def _best_spans(starts: NDArray[Any], ends: NDArray[Any], longest: int, count: int) -> Iterator[tuple[int, int, float]]:
    longest = min(longest, len(ends))
    reachable_ends = np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    scores = (starts[:, None] * reachable_ends).ravel()
    for place in np.argsort(-scores, kind="stable")[:count].tolist():
        first, further = divmod(place, longest)
        if scores[place] > 0:
            yield first, first + further, float(scores[place])


def _characters(encoding: Any, first: int, last: int, side: int, whole_words: bool) -> tuple[int, int]:
    words = [encoding.token_to_word(first), encoding.token_to_word(last)]
    if whole_words and None not in words:
        return encoding.word_to_chars(words[0], side)[0], encoding.word_to_chars(words[1], side)[1]
    return encoding.offsets[first][0], encoding.offsets[last][1]
