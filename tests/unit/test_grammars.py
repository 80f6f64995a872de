"""Which tokens a grammar allows, with reasoning before it and the call's own end tokens."""

import random
import re
from types import SimpleNamespace

import pytest
import transformers

from sagemaker_hf_inference.core.generation import Grammar, Thinking
from sagemaker_hf_inference.generation.grammar import Grammars
from tests.support import models

pytestmark = pytest.mark.both_transformers

END = 50256
YES_OR_NO = Grammar("choice", ["yes", "no"])
MARKS = [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"), ("<why>", "</why>")]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.from_hub(models.GENERATION))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(["[THINK]", "[/THINK]", "<|channel>", "<channel|>", "<|turn|>"], special_tokens=True)
    return tokenizer


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, SimpleNamespace(vocab_size=len(tokenizer) + 9), [END])


def allows(constraint, ids):
    return all(constraint.next_mask(last)[token] for last, token in zip([0, *ids], ids, strict=False))


def walk(constraint, chance, ends=(END,)):
    """The tokens of some answer that a constraint allows, without its end token."""
    ids = [0]
    while (token := int(chance.choice(constraint.next_mask(ids[-1]).nonzero()[0]))) not in ends:
        ids.append(token)
    return ids[1:]


@pytest.mark.parametrize(("start", "end"), MARKS)
def test_a_grammar_binds_what_follows_the_reasoning(grammars, tokenizer, start, end):
    def takes(*parts, is_open=False):
        ids = [token for part in parts for token in tokenizer.encode(part)]
        return allows(grammars.constraint(YES_OR_NO, Thinking(start, end, is_open)), [*ids, END])

    thought = f"Is 1 < 2? {end[:-1]} é<|turn|>\n"
    assert takes("yes")
    assert all(takes(lead, start, thought, end, gap, "no") for lead in ("", "\n") for gap in ("", "\n", "\n\n"))
    assert takes(thought, end, "no", is_open=True)
    assert takes(*start, *end, "no")  # spelt letter by letter
    assert not takes("yes", is_open=True)
    assert not takes(start, "yes")
    assert not takes(start, end)
    assert not takes(start, end, "maybe")
    assert not takes(start, end, "\n", "\n", "\n", "no")
    assert not takes(start, end, start, end, "no")
    assert not takes("\n", "yes")
    assert not takes("yes", start, end)


def test_no_token_reaches_past_the_end_of_the_reasoning(grammars, tokenizer):
    thinking, before = Thinking("<why>", "</why>", is_open=True), tokenizer.encode("</why")
    (straddling,) = tokenizer.encode('>"')
    assert not allows(grammars.constraint(YES_OR_NO, thinking), [*before, straddling])
    assert allows(grammars.constraint(YES_OR_NO, thinking), [*before[:-1], straddling])


def test_a_text_may_begin_as_the_opening_mark_does(grammars, tokenizer):
    grammar, thinking = Grammar("regex", r"\[T+\]"), Thinking("[THINK]", "[/THINK]", is_open=False)
    for parts in (["[", "T", "T", "]"], ["[", "T", "H", "INK", "]", "[/THINK]", "[", "T", "]"]):
        assert allows(grammars.constraint(grammar, thinking), [*tokenizer.convert_tokens_to_ids(parts), END])


@pytest.mark.parametrize("text", ["a<|endoftext|>b", "[THINK] x", "<think>", "<|turn|>"])
def test_a_text_is_never_spelt_by_a_token_that_is_dropped(grammars, tokenizer, text):
    for grammar in (Grammar("choice", [text]), Grammar("regex", re.escape(text))):
        assert tokenizer.decode(walk(grammars.constraint(grammar), random.Random(0)), skip_special_tokens=True) == text


def test_the_calls_end_tokens_come_only_after_a_whole_text(grammars, tokenizer):
    turn, dot, one = tokenizer.convert_tokens_to_ids(["<|turn|>", ".", "1"])

    def takes(*ids, ends):
        return allows(grammars.constraint(Grammar("regex", r"1\.?1"), eos_ids=ends), ids)

    assert takes(one, dot, one, turn, ends=[turn, 10**6])
    assert takes(one, one, dot, ends=[dot])
    assert takes(one, one, END, END, ends=[])
    assert not takes(one, one, END, ends=[turn])
    assert not takes(one, turn, ends=[turn])
    assert not takes(one, dot, ends=[dot])  # which would end the answer too soon


def test_a_choice_of_many_or_odd_texts(grammars, tokenizer):
    odd = ["", 'a "b"\n', "\\ é 🙂", "/a|b/"]
    for text in odd:
        constraint = grammars.constraint(Grammar("choice", [*odd, *(f"w{number}" for number in range(9000))]))
        assert allows(constraint, [*tokenizer.encode(text), END])
