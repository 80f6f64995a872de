"""Continuous batching on torch. `scripts/test-on-transformers` runs this on other releases."""

import gc
import random
import threading
import weakref

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.generators.base import ResolvedParams, Resources, Sequence
from sagemaker_hf_inference.generation.generators.continuous import ContinuousGenerator
from tests.support import models, reference
from tests.support.generation import GREEDY, PROMPTS, counting_passes
from tests.support.servers import eventually

batches = pytest.mark.skipif(is_transformers_before(5, 16), reason="needs a later transformers")


def tiny(class_name="LlamaForCausalLM", **config):
    usual = {"vocab_size": 99, "max_position_embeddings": 1024, "num_key_value_heads": 2, "eos_token_id": None}
    return models.tiny(class_name, **usual | config)


def opened(model, cache_tokens=2048, prefix_cache=False):
    return ContinuousGenerator(model, Resources(1, cache_tokens, 8, prefix_cache))


def added(generator, prompt, tokens=6, processors=(), **params):
    generator.add(seq := Sequence(ResolvedParams(max_new_tokens=tokens, **params), prompt, processors=processors))
    return seq


def finished(generator, seqs):
    while not all(seq.is_done for seq in seqs):
        generator.step()
    return [seq.error or seq.token_ids for seq in seqs]


def by_generate(model, prompts, tokens=6):
    def write(original):
        rows = [torch.tensor([one]) for one in prompts]
        outputs = [original.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=tokens) for ids in rows]
        return [ids[0, -tokens:].tolist() for ids in outputs]

    return reference.copy_of(model).apply(write)


def prompts_of(*lengths):
    draw = random.Random(0)
    return [[draw.randrange(1, 99) for _ in range(length)] for length in lengths]


@batches
@pytest.mark.parametrize(
    ("class_name", "config"),
    [("LlamaForCausalLM", {}), ("Qwen3ForCausalLM", {"head_dim": 16}), ("MistralForCausalLM", {"sliding_window": 48})],
)
def test_short_and_long_prompts_share_steps_and_get_the_tokens_of_generate(class_name, config):
    model, prompts = tiny(class_name, **config), prompts_of(1, 300, 31, 32, 33, 5, 45)
    expected, generator = by_generate(model, prompts), opened(model)
    with counting_passes(model) as passes:
        assert finished(generator, [added(generator, one) for one in prompts]) == expected
    assert len(passes) < 12
    assert model.generate(torch.tensor(prompts[2:3]), max_new_tokens=6)[0, -6:].tolist() == expected[2]


@batches
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_sequences_that_come_and_go_in_a_small_cache_keep_their_tokens(prefix_cache):
    model, chance = tiny(), random.Random(0)
    prompts = [one[:length] for one in prompts_of(90, 90) for length in (3, 40, 70, 90)]
    expected, generator, seqs = by_generate(model, prompts, 30), opened(model, 320, prefix_cache), []
    for _ in range(400):
        live = [seq for seq in seqs if not seq.is_done]
        if len(live) < 8 and chance.random() < 0.4:
            seqs.append(added(generator, chance.choice(prompts), 30))
        if live and chance.random() < 0.05:
            generator.cancel(chance.choice(live))
        generator.step()
    assert sum(len(seq.tokens) == 30 for seq in seqs) > 5
    assert not any(seq.error for seq in seqs)
    assert all(seq.token_ids == expected[prompts.index(seq.prompt)][: len(seq.tokens)] for seq in seqs)


@batches
def test_each_sequence_has_its_own_seed_and_processors():
    generator, banning = opened(tiny()), (transformers.NoRepeatNGramLogitsProcessor(1),)
    kinds = [{}, {"processors": banning}, {"do_sample": True, "seed": 1}, {"do_sample": True, "seed": 2}]
    alone = [finished(generator, [added(generator, [5, 6], 40, **kind)])[0] for kind in kinds]
    assert finished(generator, [added(generator, [5, 6], 40, **kind) for kind in kinds]) == alone
    assert (len(set(map(tuple, alone))), len(set(alone[1]))) == (4, 40)


@batches
def test_a_failed_pass_fails_its_sequences_and_the_next_ones_are_answered(monkeypatch):
    model = tiny()
    generator = opened(model)
    expected = finished(generator, [added(generator, [5, 6])])
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "linear", lambda *arguments: 1 / 0)
        assert "division by zero" in str(finished(generator, [added(generator, [5, 6])]))
    assert finished(generator, [added(generator, [5, 6])]) == expected


@batches
def test_scores_that_are_no_numbers_give_no_token():
    model = tiny()
    generator = opened(model)
    model.lm_head.weight.data[7] = float("nan")
    assert "not numbers" in str(finished(generator, [added(generator, [5, 6])]))


@batches
def test_its_thread_neither_keeps_a_dropped_model_nor_holds_up_an_exit():
    before = set(threading.enumerate())
    generator = opened(model := tiny())
    finished(generator, [added(generator, [5, 6])])
    (thread,) = set(threading.enumerate()) - before
    assert thread.daemon
    weight = weakref.ref(model.lm_head.weight)
    del generator, model
    eventually(lambda: gc.collect() >= 0 and not thread.is_alive() and weight() is None)


@pytest.mark.both_transformers
def test_requests_share_steps_or_the_log_says_why_not(load, tmp_path, caplog):
    service = load(models.tiny_writer("LlamaForCausalLM", tmp_path), SAGEMAKER_HF_ENGINE="torch")
    with counting_passes(service.pipeline.model) as passes:
        assert service.ask(PROMPTS, **GREEDY) == reference.pipeline("text-generation", tmp_path)(PROMPTS, **GREEDY)
    is_too_old = is_transformers_before(5, 16)
    assert (len(passes) >= 8 * len(PROMPTS), "needs transformers 5.16" in caplog.text) == (is_too_old, is_too_old)
