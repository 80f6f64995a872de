"""The GPU's engine, on a fake device that records and replays operators as a real one does."""

import json

import pytest
import torch

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.engines.backends import cuda
from sagemaker_hf_inference.engines.substitutes import engine_of
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models, reference
from tests.support.every_task import CASES, load_case
from tests.support.services import close_to, request

pytestmark = pytest.mark.slow

TEXTS = ["Hi.", "A second text.", "The third one is a little longer than those. " * 5, "Four", "Five of them."]
SCRIPT = """
    import torch
    from transformers import AutoModel, AutoTokenizer
    def load_fn(model_dir):
        return AutoModel.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    def predict_fn(data, model):
        return model[0](**model[1](data["inputs"], padding=True, return_tensors="pt"))[0].mean(1)
"""


@pytest.fixture
def classifier(tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    return tmp_path


@pytest.fixture
def on_cpu(load):
    """The answers of torch's own forward pass."""
    return lambda folder, inputs: load(folder, SAGEMAKER_HF_ENGINE="torch").ask(inputs)


def shapes_of(service):
    return list(service.task.engine.inner.graphs)


@pytest.mark.parametrize(
    "name", ["token-classification", "question-answering", "sentence-embeddings", "image-classification"]
)
def test_default_tasks_are_replayed_with_the_cpus_answers(load, request, tmp_path, name):
    expected = load_case(load, name, tmp_path).ask([CASES[name].inputs] * 3)
    gpu = request.getfixturevalue("gpu")
    gpu.launch_bound_tokens = 128
    service = load(tmp_path, has_gpu=True, HF_TASK=name)
    before = len(gpu.replays)
    assert service.description.engine.startswith("cuda-graphs, fp32")
    assert service.ask([CASES[name].inputs] * 3) == close_to(expected)
    assert len(gpu.replays) == before + 1


@pytest.mark.parametrize("name", ["audio-classification", "zero-shot-image-classification"])
def test_media_with_batches_of_their_own_run_eagerly(load, request, tmp_path, name):
    case = CASES[name]
    expected = load_case(load, name, tmp_path).ask([case.inputs] * 2, **case.parameters)
    request.getfixturevalue("gpu")
    assert load(tmp_path, has_gpu=True, HF_TASK=name).ask([case.inputs] * 2, **case.parameters) == close_to(expected)


def test_a_batch_takes_the_smallest_shape_and_a_large_one_none(load, gpu, classifier, on_cpu):
    service = load(classifier, has_gpu=True)
    assert max(rows * tokens for rows, tokens in shapes_of(service)) == gpu.launch_bound_tokens
    for texts, tokens in [(TEXTS[:1], [32]), (TEXTS[:3], [4 * 64]), (TEXTS[2:3] * 9, [])]:
        before = len(gpu.replays)
        answers = service.ask(texts)
        assert [graph.tokens for graph in gpu.replays[before:]] == tokens
        assert answers == close_to(on_cpu(classifier, texts))


def test_capturing_stops_at_its_share_of_memory(load, gpu, classifier):
    gpu.memory, gpu.bytes_per_graph = 1000 * MIB, 20 * MIB
    assert len(shapes_of(load(classifier, has_gpu=True))) == 3


def test_half_precision_is_checked_and_captured(load, gpu, tmp_path, on_cpu):
    models.tiny("BertForSequenceClassification", tmp_path, initializer_range=0.02)
    gpu.launch_bound_tokens = 64
    service = load(tmp_path, has_gpu=True, SAGEMAKER_HF_PRECISION="half")
    assert service.description.engine.startswith("cuda-graphs, half")
    assert service.pipeline.model.dtype == torch.float16
    assert service.ask(TEXTS[:2]) == close_to(on_cpu(tmp_path, TEXTS[:2]), 0.01)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda hidden: hidden * float(hidden.sum() > 0), "synchronizing"),
        (lambda hidden: torch.tensor(hidden.tolist()), "answers differ"),  # which a graph keeps as a constant
    ],
)
def test_what_a_graph_cannot_hold_runs_eagerly(load, gpu, classifier, monkeypatch, caplog, change, reason):
    from transformers.models.bert.modeling_bert import BertPooler

    forward, gpu.launch_bound_tokens = BertPooler.forward, 32
    monkeypatch.setattr(BertPooler, "forward", lambda self, hidden: forward(self, change(hidden)))
    service = load(classifier, has_gpu=True)
    assert (service.description.engine, reason in caplog.text) == ("torch, fp32", True)
    assert service.ask(TEXTS[:1]) == close_to(reference.pipeline("text-classification", classifier)(TEXTS[:1]))
    with pytest.raises(StartupError, match=f"cannot run on cuda-graphs.*{reason}"):
        load(classifier, has_gpu=True, SAGEMAKER_HF_ENGINE="cuda-graphs")


def test_a_graph_keeps_what_the_model_has_let_go(gpu):
    cache, inputs = {"scale": torch.full((2,), 3.0)}, torch.ones(2)
    capture = cuda.capture(lambda _: {"scaled": inputs * cache["scale"]}, {}, None, torch.cuda.Stream("cuda"))
    cache.clear()
    inputs.fill_(2)
    capture.replay()
    assert capture.outputs["scaled"].tolist() == [6, 6]


def test_a_scripts_model_is_replayed_until_the_script_changes_it(load, gpu, tmp_path, on_cpu):
    models.tiny("BertModel", tmp_path)
    service = load(models.with_script(tmp_path, SCRIPT), has_gpu=True)
    network, tokenizer = service.pipeline
    inputs, before = tokenizer(TEXTS[:2], padding=True, return_tensors="pt"), len(gpu.replays)
    assert engine_of(network).name == "cuda-graphs"
    assert service.ask(TEXTS[:2]) == close_to(network.forward.original(**inputs)[0].mean(1))
    assert len(gpu.replays) > before
    weight = network.embeddings.word_embeddings.weight
    weight.data = weight.data.flip(0)
    assert service.ask(TEXTS[:2]) == close_to(network.forward.original(**inputs)[0].mean(1))


def test_the_next_batch_is_tokenized_and_launched_while_one_runs(load, gpu, classifier, on_cpu):
    scheduler, events = Scheduler(load(classifier, has_gpu=True)), []
    launched = len(gpu.replays)
    scheduler.submit({0: request({"inputs": TEXTS[0]})})
    events += scheduler.step()
    assert (len(gpu.replays), scheduler.waits_for_device, bool(scheduler.room)) == (launched + 1, True, True)
    first = gpu.events[-1]
    scheduler.submit({1: request({"inputs": TEXTS[1]}), 2: request({"inputs": 5})})
    events += scheduler.step()
    assert (len(gpu.replays), first.is_done) == (launched + 2, False)
    while len(scheduler):
        events += scheduler.step()
    answers = {event.number: event.response for event in events}
    assert [answers[number].status for number in range(3)] == [200, 200, 400]
    assert [json.loads(answers[number].body)[0] for number in (0, 1)] == close_to(on_cpu(classifier, TEXTS[:2]))


def test_a_large_request_keeps_the_device_busy_while_it_is_tokenized(load, gpu, classifier, on_cpu, monkeypatch):
    service, texts = load(classifier, has_gpu=True, SAGEMAKER_HF_BATCH_TOKENS="128"), TEXTS * 120
    tokenizer, busy = type(service.pipeline.tokenizer), []
    call = tokenizer.__call__
    monkeypatch.setattr(
        tokenizer, "__call__", lambda *given, **named: busy.append(gpu.is_busy) or call(*given, **named)
    )
    answers = service.ask(texts)
    assert (busy[0], busy[-1]) == (False, True)
    assert answers == close_to(on_cpu(classifier, TEXTS) * 120)
