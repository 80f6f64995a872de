"""Question answering's spans, against a search through all of them."""

from itertools import combinations_with_replacement

import numpy as np
import pytest

from sagemaker_hf_inference.tasks.text.spans import SpanFinder
from tests.support import models

pytestmark = pytest.mark.both_transformers
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]


@pytest.mark.parametrize(("top_k", "longest"), [(2, 1), (7, 3), (1000, 50)])
def test_the_best_spans_come_first_and_the_earliest_of_those_that_tie(top_k, longest):
    finder = SpanFinder()
    finder.tokenizer = models.tokenizer()
    (window,) = finder.preprocess({"question": "which", "context": " ".join(WORDS)})
    first = window["encoding"].sequence_ids.index(1)
    for seed in range(10):
        # With one uneven side, scores that tie are exactly equal.
        starts = np.random.default_rng(seed).integers(0, 3, window["input_ids"].shape).astype(np.float32)
        scored = window | {"start": starts, "end": np.zeros_like(starts)}
        answers = finder.postprocess([scored], top_k, longest, align_to_words=False)
        spans = [(a, b) for a, b in combinations_with_replacement(range(len(WORDS)), 2) if b - a < longest]
        best = sorted(spans, key=lambda span: -starts[0, first + span[0]])[:top_k]
        assert [answer["answer"] for answer in answers] == [" ".join(WORDS[a : b + 1]) for a, b in best]


@pytest.mark.parametrize("align_to_words", [True, False])
def test_a_leading_token_in_the_question_is_no_answer(align_to_words):
    finder = SpanFinder()
    finder.tokenizer = tokenizer = models.tokenizer()
    (window,) = finder.preprocess({"question": f"which is the {tokenizer.cls_token}", "context": "one two"})
    ids, last = window["input_ids"], window["encoding"].sequence_ids.index(1) + 1
    logits = np.where(ids == tokenizer.cls_token_id, 3.0, np.arange(ids.size) == last)
    answer = finder.postprocess([window | {"start": logits, "end": logits}], align_to_words=align_to_words)
    assert (answer["answer"], answer["start"], answer["end"]) == ("two", 4, 7)
