"""--batch-hooks: unchanged hooks overlap, their model calls share batches, and each request keeps what is its own."""

import json
import logging
import threading

import pytest

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Answered
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models
from tests.support.services import close_to, request

TEXTS = [f"Review {number}: " + "rather good, " * number for number in range(8)]
HEAD = """
import json, logging, threading, torch, transformers
from sagemaker_hf_inference import InferenceError
def load_fn(folder):
    network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    return network, transformers.AutoTokenizer.from_pretrained(folder)
def score(model, text):
    return model[0](**model[1](text, padding=True, return_tensors="pt")).logits.tolist()
"""
BARE = "def predict_fn(data, model): return score(model, data['inputs'])\n"
PIPELINE = "def load_fn(folder): return transformers.pipeline('text-classification', folder)\n"
SCRIPTS = {
    "bare model": (BARE, [8]),
    "pipeline": (PIPELINE + "def predict_fn(data, model): return model(data['inputs'])", [8]),
    "default pipeline": ("del load_fn\ndef predict_fn(data, model): return model(data['inputs'])", [8]),
    "default prediction": (PIPELINE + "def input_fn(body, kind): return json.loads(body)", [8]),
    "transform_fn": (
        "def transform_fn(model, body, kind, accept): return score(model, json.loads(body)['inputs'])",
        [8],
    ),
    "two calls": (
        "def predict_fn(data, model): return score(model, data['inputs']), score(model, ['a', 'b c'])",
        [8, 16],
    ),
    "two models": (
        """
one = load_fn
def load_fn(folder): return one(folder), transformers.pipeline("feature-extraction", folder)
def predict_fn(data, model): return score(model[0], data["inputs"]), model[1](data["inputs"])[0][0]
""",
        [8, 8],
    ),
    "sentence transformer": (
        """
from sentence_transformers import SentenceTransformer
def load_fn(folder): return SentenceTransformer(folder)
def predict_fn(data, model): return model.encode([data["inputs"], "And another."])
""",
        [16],
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertForSequenceClassification", folder := tmp_path_factory.mktemp("bert"))
    return folder


@pytest.fixture
def script(load, saved, tmp_path, monkeypatch):
    """Loads a script overlapped. The service's `batches` gets the rows in each forward pass."""

    def run(source, **environ):
        environ = {"SAGEMAKER_HF_BATCH_HOOKS": "true", "SAGEMAKER_HF_BATCH_TOKENS": "4096"} | environ
        service = load(
            models.with_script(tmp_path, HEAD + source, None if any(tmp_path.iterdir()) else saved), **environ
        )
        service.batches = []
        for engine in engines_within(service.pipeline):

            def counted(rows, run_rows=engine.inner.run_rows):
                service.batches.append(len(rows))
                return run_rows(rows)

            monkeypatch.setattr(engine.inner, "run_rows", counted)
            engine.on_accelerator = True  # so that rows of any length share a pass
        return service

    return run


def ask_all(service, bodies=None):
    bodies = bodies or [{"inputs": text} for text in TEXTS]
    requests = [request(body, tag=str(number)) for number, body in enumerate(bodies)]
    for number, one in enumerate(requests):
        one.id = f"id-{number}"
    return service.handle(requests)


def answers(service, bodies=None):
    return [(response.status, json.loads(response.body)) for response in ask_all(service, bodies)]


def assert_as_alone(script, source, bodies=None, **environ):
    alone = answers(script(source, SAGEMAKER_HF_BATCH_HOOKS="false", SAGEMAKER_HF_ENGINE="torch"), bodies)
    service = script(source, **environ)
    assert [list(one) for one in answers(service, bodies)] == close_to(alone)
    assert 200 in dict(alone)
    return service


@pytest.mark.parametrize("engine", ["", "torch"])
@pytest.mark.parametrize("name", SCRIPTS)
def test_model_calls_share_a_batch_and_keep_their_answers(script, name, engine):
    source, batches = SCRIPTS[name]
    service = assert_as_alone(script, source, SAGEMAKER_HF_ENGINE=engine)
    assert (service.description.mode.overlaps, service.batches) == (True, batches)


def test_the_script_may_ask_for_it_and_the_setting_overrules_that(script):
    asking = BARE + "BATCH_HOOKS = True"
    assert script(asking, SAGEMAKER_HF_BATCH_HOOKS="").description.mode.overlaps
    assert "check MODEL --samples" in script(asking, SAGEMAKER_HF_BATCH_HOOKS="false").description.mode.advice
    with pytest.raises(StartupError, match="True or False"):
        script(BARE + "BATCH_HOOKS = 'no'")


def test_with_no_encoder_it_says_so_and_takes_one_request_at_a_time(script):
    description = script("def load_fn(folder): return len\ndef predict_fn(data, model): return 1").description
    assert not description.mode.batches
    assert "needs a PyTorch encoder" in description.mode.advice


def test_each_request_keeps_its_context_log_id_and_thread_state(script, caplog):
    source = """
torch.set_grad_enabled(False)
mine, running = threading.local(), []
def input_fn(body, kind, context):
    mine.tag = context.get_request_header(0, "tag")
    return json.loads(body)
def predict_fn(data, model, context):
    inherited = torch.is_grad_enabled()
    torch.set_grad_enabled(int(mine.tag) % 2 == 1)
    logits = model[0](**model[1](data["inputs"], return_tensors="pt")).logits
    running.append(1)
    threading.Event().wait(0.005)
    logging.warning("tag %s", mine.tag)
    context.set_response_header(0, "tag", context.get_request_header(0, "tag"))
    return [inherited, logits.requires_grad, torch.is_grad_enabled(), len(running), running.pop()][:4]
def output_fn(prediction, accept): return [mine.tag, *prediction]
"""
    import torch

    logged = []
    caplog.handler.addFilter(note := lambda record: logged.append((logs.request_id.get(), record.getMessage())))
    with torch.enable_grad():  # which the script would leave off
        service = script(source)
    caplog.set_level(logging.WARNING)
    logged.clear()
    for _ in range(2):  # the second time in the same threads
        for tag, response in enumerate(ask_all(service)):
            assert json.loads(response.body) == [str(tag), False, tag % 2 == 1, tag % 2 == 1, 1]
            assert response.headers["tag"] == str(tag)
    caplog.handler.removeFilter(note)
    assert (logged, service.batches) == ([(f"id-{tag}", f"tag {tag}") for tag in range(8)] * 2, [8, 8])


def test_a_failure_is_its_own_requests_alone(script):
    source = """
def predict_fn(data, model):
    if data.get("fail") == "before": raise InferenceError("early", 422)
    scores = score(model, data["inputs"])
    if data.get("fail") == "after": raise SystemExit("late")
    return scores
"""
    bodies = [{"inputs": "a", "fail": "before"}, {"inputs": "a b", "fail": "after"}, {"inputs": "a " * 200}, "{"]
    service = assert_as_alone(script, source, [*bodies, {"inputs": "fine"}, {"inputs": "also fine"}])
    assert service.batches == [3]


def test_a_batch_that_fails_is_run_again_by_each_caller(script, monkeypatch):
    service = script(BARE)
    expected, inner = answers(service), engines_within(service.pipeline)[0].inner
    run_rows = inner.run_rows
    monkeypatch.setattr(inner, "run_rows", lambda rows: run_rows(rows) if len(rows) == 1 else 1 / 0)
    assert [list(one) for one in answers(service)] == close_to(expected)


def test_the_lines_of_one_request_share_batches_too(script):
    source = BARE + "def output_fn(prediction, accept): return {'scores': prediction}"
    body = "".join(json.dumps(line) + "\n" for line in [{"inputs": "one"}, {}, *[{"inputs": "two more"}] * 38])
    environ = {"SAGEMAKER_HF_BAD_RECORDS": "report"}
    alone, service = script(source, SAGEMAKER_HF_BATCH_HOOKS="0", **environ), script(source, **environ)
    expected, actual = (
        [*map(json.loads, one.send(body, "application/jsonl").body.splitlines())] for one in (alone, service)
    )
    assert (actual, len(actual), service.batches) == (close_to(expected), 40, [32, 7])


@pytest.mark.parametrize("lock", ["Lock()", "RLock()", "Semaphore(2)"])
def test_a_request_that_holds_the_scripts_lock_does_not_give_way(script, lock):
    source = (
        f"LOCK = threading.{lock}\ndef predict_fn(data, model):\n    with LOCK: return score(model, data['inputs'])"
    )
    assert_as_alone(script, source)


@pytest.mark.parametrize("engine", ["", "torch"])
@pytest.mark.parametrize("calls", [1, 2])
def test_a_script_that_switches_weights_for_each_request_still_gets_its_own(script, caplog, engine, calls):
    source = f"""
BIAS = {{}}
def predict_fn(data, model):
    bias = model[0].classifier.bias
    bias.data.copy_(BIAS.setdefault("own", bias.data.clone()) + data["shift"])
    try:
        return [score(model, data["inputs"]) for _ in range({calls})]
    except BaseException:
        return "swallowed"
"""
    bodies = [{"inputs": text, "shift": shift} for text, shift in zip(TEXTS, [0, 0, 5, 0, 7, 0, 0, 9], strict=True)]
    assert_as_alone(script, source, bodies, SAGEMAKER_HF_ENGINE=engine)
    assert "changed its model" in caplog.text


def test_a_stream_goes_on_in_its_thread_and_nothing_runs_between_its_pieces(script):
    source = """
mine, state = threading.local(), {}
def predict_fn(data, model, context):
    mine.tag = context.get_request_header(0, "tag")
    return score(model, data["inputs"])
def output_fn(prediction, accept):
    state["tag"] = mine.tag
    yield "from "
    yield mine.tag + state["tag"]
"""
    service = script(source)
    assert [one.body.decode() for one in ask_all(service)] == [f"from {tag}{tag}" for tag in range(8)]
    assert service.batches == [8]


@pytest.fixture
def ticking():
    """A clock by which every turn ends at its first pause."""
    return iter(range(10**9)).__next__


LONG = """
DONE = []
def predict_fn(data, model):
    try:
        return [score(model, text) for text in data["inputs"]]
    finally:
        DONE.append(len(data["inputs"]))
"""


@pytest.mark.parametrize("large", [["a"] * 200, [["a few words"] * 4000]], ids=["many calls", "one large call"])
def test_a_small_request_passes_one_that_proves_large_and_that_stops_when_its_caller_leaves(script, ticking, large):
    service = script(LONG, SAGEMAKER_HF_BATCH_TOKENS="256")
    scheduler = Scheduler(service, ticking)
    scheduler.submit({0: request({"inputs": large})})
    while not scheduler.room:
        assert scheduler.step() == []
    scheduler.submit({1: request({"inputs": ["small"]})})
    while not (events := scheduler.step()):
        pass
    assert [(type(event), event.number) for event in events] == [(Answered, 1)]
    scheduler.cancel(0)
    assert (len(scheduler), service.namespaces[0]["DONE"]) == (0, [1, len(large)])
    assert len(service.batches) < 12


def test_a_stream_whose_caller_leaves_may_call_the_model_as_it_cleans_up(script):
    service = script("""
DONE = []
def predict_fn(data, model): return model
def postprocess_fn(model, accept):
    try:
        yield from "abc"
    finally:
        DONE.append(score(model, "last words"))
""")
    scheduler = Scheduler(service)
    scheduler.submit({0: request({})})
    while not scheduler.step():
        pass
    scheduler.cancel(0)
    assert (len(scheduler), len(service.namespaces[0]["DONE"])) == (0, 1)


def test_threads_are_used_again(script):
    service = script(BARE)
    ask_all(service)
    count = threading.active_count()
    ask_all(service, [{"inputs": "a"}] * 8 + ["{"] * 8)
    assert threading.active_count() <= count + 1


def test_a_hook_that_keeps_the_others_waiting_is_reported(script, caplog):
    source = "def predict_fn(data, model): return score(model, data['inputs']), threading.Event().wait(0.1)"
    ask_all(script(source, SAGEMAKER_HF_STALL_SECONDS="0.01"), [{"inputs": "a"}] * 2)
    assert caplog.text.count("while others wait at their model call") == 1


def test_a_model_in_a_global_is_batched_once_it_is_accelerated(script):
    source = """
from sagemaker_hf_inference import accelerate
parts = load_fn
def load_fn(folder):
    global MODEL
    MODEL = accelerate(parts(folder))
def predict_fn(data, model): return score(MODEL, data["inputs"])
"""
    assert assert_as_alone(script, source).description.mode.overlaps


@pytest.mark.parametrize(("switch", "variable"), [("", "true"), ("BATCH_HOOKS = True", "")])
def test_a_model_that_is_accelerated_at_import_is_batched_on_torch_too(script, saved, switch, variable):
    source = f"""
from sagemaker_hf_inference import accelerate
MODEL = accelerate(load_fn({str(saved)!r}))
{switch}
def load_fn(folder): pass
def predict_fn(data, model): return score(MODEL, data["inputs"])
"""
    service = assert_as_alone(script, source, SAGEMAKER_HF_ENGINE="torch", SAGEMAKER_HF_BATCH_HOOKS=variable)
    assert service.description.mode.overlaps
