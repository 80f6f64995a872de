"""A grammar runs on OpenVINO GenAI, and gives the tokens that it gives on `generate`."""

import gc
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.generation import Grammar, Thinking
from sagemaker_hf_inference.generation.checking import run_all
from sagemaker_hf_inference.generation.generators.base import ResolvedParams, Resources, Sequence
from sagemaker_hf_inference.generation.generators.openvino import OpenVinoGenerator
from sagemaker_hf_inference.generation.generators.openvino_bias import LogitBias
from sagemaker_hf_inference.generation.generators.openvino_masks import StepMasks
from sagemaker_hf_inference.generation.grammar import Grammars
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models
from tests.support.generation import GREEDY, answered, bodies, counting_passes
from tests.support.services import close_to, load_service, request

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

END = 50256
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
GRAMMARS = [Grammar("json", PERSON), Grammar("choice", ["red", "green"]), Grammar("regex", "[a-m ]{3000}")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"), max_position_embeddings=2048)


@pytest.fixture(scope="module")
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def grammars(folder, model):
    return Grammars(transformers.AutoTokenizer.from_pretrained(folder), model.config, [END])


@pytest.fixture(scope="module")
def converted(model, tmp_path_factory):
    OpenVinoGenerator.convert(model, None, "fp32", folder := tmp_path_factory.mktemp("converted"))
    return folder


@pytest.fixture(scope="module")
def service(folder):
    return load_service(folder)


def sequence(grammars, prompt, grammar=None, thinking=None, **options):
    params = ResolvedParams(**{"max_new_tokens": 20} | options, eos_token_id=[END], grammar=grammar)
    return Sequence(params, prompt, processors=(grammars.constraint(grammar, thinking),) if grammar else ())


def asking(grammar=None, **parameters):
    parameters |= {"grammar": {"type": grammar.type, "value": grammar.value}} if grammar else {}
    return request({"inputs": "Who?", "parameters": GREEDY | {"return_full_text": False} | parameters})


@pytest.mark.parametrize(
    ("cache", "prefix_cache", "longest", "new_tokens"), [(416, False, 30, 180), (2048, True, 1100, 140)]
)
def test_sequences_that_come_go_and_pause_keep_their_own_grammars(
    model, grammars, converted, cache, prefix_cache, longest, new_tokens
):
    generator = OpenVinoGenerator(converted, model, "fp32", Resources(1, cache, 8, prefix_cache))
    chance, thinking = random.Random(0), Thinking("<why>", "e", is_open=True)
    kinds = [(None,), *((one,) for one in GRAMMARS), (GRAMMARS[0], thinking)]
    cases = [([7] * length, *kind) for length, kind in zip([3, 3, 3, longest, 9], kinds, strict=True)]

    def start(case):
        return sequence(grammars, *case, max_new_tokens=new_tokens)

    def on_generate(seq):
        processors = transformers.LogitsProcessorList(seq.processors)
        options = {"max_new_tokens": new_tokens, "do_sample": False, "logits_processor": processors}
        return model.generate(torch.tensor([seq.prompt]), **options)[0, len(seq.prompt) :].tolist()

    expected, seqs, restarted = [on_generate(start(case)) for case in cases], {}, set()
    numbers = iter([3, 3, *chance.choices(range(len(cases)), k=10)])  # the first two outgrow the small cache
    while (live := [seq for seq in seqs if not seq.is_done]) or len(seqs) < 12:
        if len(seqs) < 12 and chance.random() < 0.3:
            generator.add(seq := start(cases[number := next(numbers)]))
            seqs[seq] = expected[number]
        if live[2:] and chance.random() < 0.01:
            generator.cancel(chance.choice(live[2:]))
        generator.step()
        restarted |= {seq for seq, segment in generator._segments.items() if segment.length > len(seq.prompt)}
    assert any(seq.params.grammar for seq in restarted)
    assert all(not seq.error and seq.token_ids == ids[: len(seq.tokens)] for seq, ids in seqs.items())


def test_any_thread_may_take_a_step_of_any_model(model, grammars, converted):
    def text(word):
        generator = OpenVinoGenerator(converted, model, "fp32", Resources(2, 256, 8))
        run_all(generator, [seq := sequence(grammars, [7], Grammar("regex", f"({word}){{9}}"))])
        return b"".join(grammars.pieces[token] for token in seq.token_ids[:-1]).decode()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(text, [" red", " green"])) == [" red" * 9, " green" * 9]


def test_steps_leave_nothing_behind(service):
    def operations():
        return sum(type(one) is LogitBias for one in gc.get_objects())

    before = operations()
    bodies(service.handle([asking(), asking(GRAMMARS[0])]))
    assert operations() <= before


def test_samples_keep_to_a_grammar_and_no_request_leaves_the_engine(service):
    rules = [{}, {"top_k": 500}, {"top_p": 0.9}, {"min_p": 0.01, "repetition_penalty": 1.3}, {"details": True}]
    asked = [asking(one, **rule, do_sample=True, seed=1, max_new_tokens=60) for one in GRAMMARS for rule in rules]
    with counting_passes(service.pipeline.model) as passes:
        texts = [body[0]["generated_text"] for body in bodies(service.handle(asked))]
        assert bodies(service.handle(asked[:1]))[0][0]["generated_text"] == texts[0]
    assert not passes
    assert all(list(json.loads(text)) == ["name", "age"] for text in texts[:5])
    assert set(texts[5:10]) <= {"red", "green"}
    assert all(re.fullmatch("[a-m ]+", text) for text in texts[10:])


def test_log_probabilities_are_those_before_the_mask(service):
    on_engine, on_torch = (
        body[0]["details"]["tokens"]
        for body in bodies(service.handle([asking(GRAMMARS[0], details=True, top_n_tokens=top) for top in (0, 1)]))
    )
    assert on_engine == close_to(on_torch)


def test_a_grammar_that_fails_costs_no_neighbour_its_answer(service):
    good = [asking(), asking(GRAMMARS[0])]
    failed, *others = service.handle([asking(GRAMMARS[1], min_new_tokens=7), *good])
    assert (failed.status, b"forbid every token" in failed.body) == (400, True)
    assert bodies(others) == bodies(service.handle(good))


def test_a_grammar_that_would_compile_for_minutes_holds_up_nobody(service):
    endless = Grammar("json", {"type": "string", "allOf": [{"pattern": f"a.{{{gap}}}b"} for gap in range(300)]})
    scheduler, events = Scheduler(service), []
    scheduler.submit({0: asking(endless), 1: asking(GRAMMARS[1], max_new_tokens=1), 2: asking(max_new_tokens=1)})
    while len(scheduler):
        events += scheduler.step()
    assert [event.response.status for event in events] == [200, 200, 400]
    assert (answered(events)[-1], b"too much time" in events[-1].response.body) == (0, True)
    assert bodies(service.handle([asking(GRAMMARS[1])]))


def test_a_mask_that_misses_its_sequence_gives_no_answer(model, grammars, converted, monkeypatch):
    begin = StepMasks.begin
    monkeypatch.setattr(StepMasks, "begin", lambda self, seqs: begin(self, seqs[::-1]))
    generator = OpenVinoGenerator(converted, model, "fp32", Resources(1, 1024, 8))
    for other in ([7], [7] * 300):  # which gets a token in the same step, or later
        for seq in (seqs := [sequence(grammars, [7], GRAMMARS[1]), sequence(grammars, other, Grammar("regex", "1"))]):
            generator.add(seq)
        generator.step()
        assert isinstance(seqs[0].error, RuntimeError)
        assert not seqs[0].tokens
