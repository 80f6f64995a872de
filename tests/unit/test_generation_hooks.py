"""A script's own calls of `generate` run on the generators, and its hooks work on chats and streams."""

import copy
import json

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.generation import ToolCall, ToolChoice
from sagemaker_hf_inference.core.messages import Ended
from sagemaker_hf_inference.generation.generate import generators_of
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models, reference
from tests.support.generation import (
    GREEDY,
    PROMPTS,
    answered,
    bodies,
    counting_passes,
    events_of,
    held_sequences,
    joined,
    run_until,
    tokens_in,
    typed,
)
from tests.support.services import request

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

LOADING = """
import threading, torch, transformers
def load_fn(model_dir):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_dir, padding_side="left", pad_token="<|endoftext|>")
    return transformers.AutoModelForCausalLM.from_pretrained(model_dir), tokenizer
"""
GENERATING = """
def predict_fn(data, loaded, context):
    model, tokenizer = loaded
    inputs = tokenizer(data["inputs"], padding=True, return_tensors="pt")
    ids = model.generate(**inputs, **data["parameters"])
    assert context.get_request_header(0, "x-text") in (None, data["inputs"])
    return ids.tolist()
"""
STREAMING = """
def predict_fn(data, loaded):
    model, tokenizer = loaded
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    inputs = tokenizer(data["inputs"], return_tensors="pt")
    threading.Thread(target=model.generate, kwargs={**inputs, **data["parameters"], "streamer": streamer}).start()
    return streamer
def postprocess_fn(prediction, accept):
    return prediction
"""
SHOUTING = """
CHAT_HOOKS = True
def postprocess_fn(prediction, accept):
    def shouted():
        for event in prediction:
            event["token"]["text"] = event["token"]["text"].upper()
            yield event
        yield "!"
    return shouted(), "text/event-stream"
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expect(llama):
    model = reference.Kept(lambda: transformers.AutoModelForCausalLM.from_pretrained(llama))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, padding_side="left", pad_token="<|endoftext|>")

    def generate(texts, **options):
        return model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), **GREEDY | options).tolist()

    generate.model, generate.tokenizer = model, tokenizer
    return generate


@pytest.fixture(autouse=True)
def unseeded():
    torch.seed()


def asking(inputs, stream=False, **parameters):
    headers = {"x_text": inputs} if isinstance(inputs, str) else {}
    return request({"inputs": inputs, "parameters": GREEDY | parameters, "stream": stream}, **headers)


def test_an_unchanged_script_runs_on_the_generator(load, llama, expect, tmp_path):
    service = load(models.with_script(tmp_path, LOADING + GENERATING, llama))
    model, end = service.pipeline[0], expect(PROMPTS)[1][-5]
    assert (service.description.engine, service.description.mode.batches) == ("openvino, fp32", False)
    with counting_passes(model) as passes:
        for options in ({}, {"eos_token_id": end}, {"max_new_tokens": None, "max_length": 50, "min_length": 48}):
            assert service.ask(PROMPTS, **GREEDY | options) == expect(PROMPTS, **options)
    assert passes == []
    for options in ({"repetition_penalty": 0.2}, {"num_beams": 2}):
        assert service.ask(PROMPTS, **GREEDY | options) == expect(PROMPTS, **options)
    assert generators_of(copy.deepcopy(model)) is None


def test_a_scripts_own_objects_are_honoured(load, llama, expect, tmp_path):
    model, tokenizer = load(models.with_script(tmp_path, LOADING + GENERATING, llama)).pipeline
    inputs = tokenizer(PROMPTS[:2], padding=True, return_tensors="pt")
    stop = expect(PROMPTS[:2])[0][-6]
    for options in (
        {"stopping_criteria": transformers.StoppingCriteriaList([lambda ids, scores: ids[:, -1] == stop])},
        {"logits_processor": transformers.LogitsProcessorList([lambda ids, scores: -scores])},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 5]},
        {"generation_config": transformers.GenerationConfig(eos_token_id=stop, pad_token_id=3)},
    ):
        assert model.generate(**inputs, **GREEDY, **options).tolist() == expect(PROMPTS[:2], **options)
    assert len(model.generate(**inputs, **GREEDY, return_dict_in_generate=True, output_scores=True).scores) == 8
    right = {name: values.flip(1) for name, values in inputs.items()}
    assert torch.equal(model.generate(**right, **GREEDY), expect.model.generate(**right, **GREEDY))

    torch.manual_seed(7)
    seeded = model.generate(**inputs, **GREEDY | {"do_sample": True}).tolist()
    reference.run(lambda: torch.manual_seed(7) and None)
    assert seeded == expect(PROMPTS[:2], do_sample=True)


def test_a_changed_model_runs_on_its_own_generate(load, llama, expect, tmp_path):
    service = load(models.with_script(tmp_path, LOADING + GENERATING, llama))
    model, tokenizer = service.pipeline
    model.lm_head.weight.data.neg_()
    changed = copy.deepcopy(model).generate(**tokenizer("One", return_tensors="pt"), **GREEDY).tolist()
    assert service.ask("One", **GREEDY) == changed != expect("One")


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_with_batch_hooks_calls_join_the_running_batch(load, llama, expect, tmp_path, engine):
    folder = models.with_script(tmp_path, LOADING + GENERATING, llama)
    service = load(folder, SAGEMAKER_HF_BATCH_HOOKS="true", SAGEMAKER_HF_ENGINE=engine)
    assert bodies(service.handle([asking(one.strip()) for one in PROMPTS])) == [expect(one.strip()) for one in PROMPTS]

    scheduler = Scheduler(service)
    scheduler.submit({0: asking("One", max_new_tokens=200), 1: asking("Two", max_new_tokens=200, guidance_scale=2.0)})
    events = run_until(scheduler, lambda _: held_sequences(service.pipeline[0]) >= 1)
    scheduler.submit({2: asking("Three")})
    run_until(scheduler, lambda events: 2 in answered(events), events)
    assert 0 not in answered(events)
    scheduler.cancel(0)
    run_until(scheduler, lambda _: not len(scheduler), events)
    assert held_sequences(service.pipeline[0]) == 0


def test_a_script_streams_from_its_own_thread(load, llama, expect, tmp_path):
    for flag in ("false", "true"):
        service = load(models.with_script(tmp_path / flag, LOADING + STREAMING, llama), SAGEMAKER_HF_BATCH_HOOKS=flag)
        with counting_passes(service.pipeline[0]) as passes:
            texts = [response.body.decode() for response in service.handle([asking("One"), asking("Two")])]
        assert (texts, passes) == ([expect.tokenizer.decode(expect(one)[0][-8:]) for one in ("One", "Two")], [])


def test_a_pipeline_in_predict_fn(load, llama, tmp_path):
    script = "def predict_fn(data, model): return model(data['inputs'], **data['parameters'])"
    service = load(models.with_script(tmp_path, script, llama), SAGEMAKER_HF_BATCH_HOOKS="true")
    expected = reference.pipeline("text-generation", llama)(PROMPTS, **GREEDY)
    with counting_passes(service.pipeline.model) as passes:
        assert bodies(service.handle([asking(one) for one in PROMPTS])) == expected
    assert (service.description.mode.overlaps, passes) == (True, [])


@pytest.mark.parametrize("overlaps", [False, True])
def test_postprocess_fn_filters_a_stream(load, llama, expect, tmp_path, overlaps):
    service = load(models.with_script(tmp_path, SHOUTING, llama), SAGEMAKER_HF_BATCH_HOOKS=str(overlaps))
    text = expect.tokenizer.decode(expect("One")[0][-8:]).upper()
    assert (
        "".join(one["token"]["text"] for one in events_of(service.handle([asking("One", True)])[0].body[:-1])) == text
    )

    scheduler = Scheduler(service)
    scheduler.submit({0: typed("Two", GREEDY | {"max_new_tokens": 100}), 1: typed("One")})
    events = run_until(scheduler, lambda events: any(isinstance(one, Ended) and one.number == 1 for one in events))
    deltas = tokens_in(events, 1)
    assert "".join(delta.get("text", "") for delta in deltas) == text + "!"
    assert deltas[-1]["finish"] == {"reason": "length", "prompt_tokens": 1, "new_tokens": 8}
    assert len(tokens_in(events, 0)) in (range(1, 30) if overlaps else (0, 100))
    scheduler.cancel(0)
    run_until(scheduler, lambda _: not len(scheduler))
    assert held_sequences(service.pipeline.model) == 0
    last = events_of(service.handle([typed("One", wants_deltas=False)])[0].body)[-1]  # as /generate_stream asks
    assert (last["generated_text"], last["index"]) == (text + "!", 8)


def test_a_call_is_found_though_a_hook_has_asked_for_the_whole_answer(load, llama, tmp_path):
    script = """
    import json, re
    def preprocess_fn(body):
        call = re.escape('<tool_call>{"name": "log", "arguments": {}}</tool_call>')
        parameters = {"grammar": {"type": "regex", "value": call}, "max_new_tokens": 80}
        return {"inputs": json.loads(body)["inputs"], "parameters": parameters}
    """
    service = load(models.with_script(tmp_path, script, llama))
    answer = joined(*service.handle([typed([{"role": "user", "content": "Go."}], tool_choice=ToolChoice(["log"]))]))
    assert (answer.text, answer.tool_calls) == ("", [ToolCall(0, "log", "{}")])


def test_hooks_that_could_tell_see_one_request_at_a_time(load, llama, tmp_path):
    script = """
    import json
    def preprocess_fn(body):
        global asked
        return (asked := json.loads(body))
    def postprocess_fn(prediction):
        return asked["inputs"], prediction[0]["generated_text"].startswith(asked["inputs"])
    """
    service = load(models.with_script(tmp_path, script, llama))
    responses = service.handle([asking(one) for one in PROMPTS])
    assert [json.loads(one.body) for one in responses] == [[one, True] for one in PROMPTS]


def test_a_seed_covers_all_that_a_subclass_draws(load, llama, tmp_path):
    script = """
    import random, transformers
    class Twice(transformers.TextGenerationPipeline):
        def __call__(self, text, **options):
            drafts = [super(Twice, self).__call__(text, **options)[0]["generated_text"] for _ in range(2)]
            return [*drafts, random.random()]
    def load_fn(d): return transformers.pipeline("text-generation", d, pipeline_class=Twice)
    """
    service = load(models.with_script(tmp_path, script, llama))
    first, again, other = (service.ask("Once", do_sample=True, max_new_tokens=8, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 6
    assert torch.initial_seed() >= 2**32
