"""`check` and /info report only what was compared, and what runs."""

import json
import pkgutil
import re
import sys

import pytest
import transformers

from sagemaker_hf_inference.cli import prepare as command
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.checking.agreement import Agreement
from sagemaker_hf_inference.generation.checking import TokenAgreement
from sagemaker_hf_inference.testing import Client
from sagemaker_hf_inference.tools import check as tool
from sagemaker_hf_inference.tools import check_trial, engine_benchmarks
from tests.support import models

pytestmark = pytest.mark.slow

TEXTS = [f"Review {number}: " + "rather good, " * number for number in range(4)]
LINES = [json.dumps({"inputs": text}) for text in TEXTS]
HEAD = """
import datetime, itertools, json, os, random, time, uuid, torch, transformers
COUNT, STATE = itertools.count(), {}
def load_fn(folder):
    return transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
def vector(model, data, **options):
    with torch.no_grad():
        return model[0](**model[1](data["inputs"], return_tensors="pt"), **options).pooler_output[0]
def score(model, data, **options): return vector(model, data, **options)[0].item()
"""
OWN_HEAD = """
class Head(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.drop, self.out = torch.nn.Dropout(0.5), torch.nn.Linear(32, 2)
    def forward(self, pooled): return self.out(self.drop(pooled))
HEAD = Head()
"""
SWITCHING = """
def predict_fn(data, model):
    own = STATE.setdefault("own", model[0].pooler.activation)
    model[0].pooler.activation = torch.nn.Identity() if "3" in data["inputs"] else own
    return score(model, data)
"""
WRITER = """
torch.seed()
def load_fn(folder): return transformers.pipeline("text-generation", folder)
def predict_fn(data, model): return model(data["inputs"], max_new_tokens=3, do_sample=data.get("do_sample", True))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertModel", folder := tmp_path_factory.mktemp("bert"), initializer_range=0.1)
    return folder


@pytest.fixture
def check(load, saved, tmp_path, monkeypatch, capfd):
    """Runs `check`, with each of its loads in this process. Gives its lines by name, and any error as "Error"."""

    def service_for(folder, settings):
        sys.modules.pop("inference", None)
        return load(folder, SAGEMAKER_HF_BATCH_HOOKS="" if settings.batch_hooks is None else str(settings.batch_hooks))

    def in_this_process(function, assignment, *more, **_):
        return pkgutil.resolve_name(function)(service_for(assignment.model.folder, assignment.settings), *more)

    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(tool, "describe", lambda folder, settings, **_: service_for(folder, settings).description)
    monkeypatch.setattr(tool, "run_in_process", in_this_process)
    monkeypatch.setattr(check_trial, "_TIMED_REQUESTS", 8)

    def run(source, lines=LINES, model=saved, **flags):
        folder, samples = tmp_path / "model", tmp_path / "samples.jsonl"
        models.with_script(folder, HEAD + source, None if folder.exists() else model)
        samples.write_text("\n".join(lines))
        error = {}
        try:
            command.check(str(folder), samples=str(samples) if lines else None, **flags)
        except (SystemExit, StartupError) as failure:
            error = {"Error": str(failure)}
        return {line[:12].strip(): line[13:] for line in capfd.readouterr().out.splitlines()} | error

    return run


def answering(expression):
    return f"def predict_fn(data, model): return {expression}\n"


@pytest.mark.parametrize(
    "answer",
    ["HEAD(vector(model, data)).tolist()", "{'label_id': int(HEAD(vector(model, data))[0] > 1000)}"],
    ids=["scores", "a label that happens to stay"],
)
def test_a_head_in_training_mode_fails_and_is_named_until_it_gets_eval(check, answer):
    source = OWN_HEAD + answering(answer)
    for start in ("", "HEAD.train()"):
        found = check(source + start)
        assert re.search(r"Head\.drop.*training mode", found["Error"], re.DOTALL)
        assert "the same answers" not in str(found)
    assert ".eval()" in found["Error"]
    found = check(source + "HEAD.eval()")
    assert ("Error" in found, found["Repeated"]) == (False, "the same answers, within 0.001")


@pytest.mark.parametrize(
    ("answer", "place"),
    [
        ("score(model, data) + random.random()", "the body"),
        ("[time.time(), score(model, data) + random.random()]", "the body"),
        ("{'at': time.time(), 'class_id': random.randrange(3), 'score': score(model, data)}", '"class_id"'),
        ("f'{uuid.uuid4()},{score(model, data) + random.random():f}'", "the body"),
        ("{'score': score(model, data) + STATE.setdefault('unloaded', random.random())}", '"score"'),
    ],
    ids=["a number", "beside a timestamp", "a label", "in text", "from one start to the next"],
)
def test_answers_that_vary_fail(check, answer, place):
    found = check(answering(answer))
    assert f"{place} varied" in found["Error"]
    assert ("the same answers" in str(found), "Speed" in found) == (False, False)


def test_so_do_those_of_a_script_that_cannot_overlap(check):
    source = (
        "def load_fn(folder): return None\ndef predict_batch_fn(batch, model): return [random.random() for _ in batch]"
    )
    assert "the body varied" in check(source)["Error"]


def test_timestamps_and_ids_are_left_out_and_named(check):
    fields = {
        "at": "time.time()",
        "created": "datetime.datetime.now().isoformat()",
        "request": "str(uuid.uuid4())",
        "traceId": "os.urandom(6).hex()",
        "latency_ms": "random.random()",
        "served": "next(COUNT)",
    }
    found = check(answering("dict(score=score(model, data), " + ", ".join(map("=".join, fields.items())) + ")"))
    assert set(re.findall(r'"(\w+)"', found["Not compared"])) == set(fields)
    assert ("Error" in found, found["Overlapped"]) == (False, "the same answers, within 0.001")


def test_an_answer_that_is_only_an_id_is_not_called_the_same(check):
    found = check(answering("{'job': str(uuid.uuid4()) if score(model, data) else None}"))
    assert "the same answers" not in str(found)


def test_an_id_that_overlapping_gives_to_another_request_is_not_left_out(check):
    source = "def predict_fn(data, model):\n    STATE['id'] = data['id']\n    return score(model, data), STATE['id']"
    lines = [json.dumps({"inputs": "a", "id": digit * 32}) for digit in "123"]
    assert "answers differ" in check(source, lines)["Overlapped"]


def test_sampled_text_is_not_called_the_same_and_is_compared_once_sampling_is_off(check, tmp_path):
    writer = models.tiny_writer("GPT2LMHeadModel", tmp_path / "writer")
    found = check(WRITER, model=writer)
    assert found["Not compared"] == 'the field "generated_text" (sampled)'
    assert ("Error" in found, "the same answers" in str(found), "do_sample" in found["Advice"]) == (False, False, True)
    greedy = [json.dumps({"inputs": text, "do_sample": False}) for text in TEXTS]
    assert check(WRITER, greedy)["Overlapped"].startswith("the same answers")


def test_lines_that_are_no_json_are_taken_once_their_type_is_named(check):
    source = "def input_fn(body, kind): return {'inputs': {'text/plain': body}[kind].decode()}\n"
    source += answering("score(model, data)")
    assert "--content-type" in check(source)["Error"]
    assert check(source, TEXTS, content_type="text/plain")["Repeated"].startswith("the same answers")


def test_overlapping_that_was_switched_off_has_no_speed(check):
    found = check(SWITCHING, batch_hooks=True)
    assert ("Speed" in found, found["Overlapped"]) == (False, "switched off by the worker")
    assert found["Batching"].startswith("one request at a time")
    assert "must not" in found["Error"]
    assert "Error" not in check(SWITCHING, batch_hooks=False)


@pytest.mark.parametrize("answer", ["len(data['inputs'])", "model.tokenizer(data['inputs']).input_ids"])
def test_a_default_model_that_the_script_cannot_call_has_no_engine(check, answer):
    found = check("del load_fn\n" + answering(answer), lines=())
    assert found["Engine"].startswith("no engine, as predict_fn does not call the default model")


@pytest.mark.parametrize(
    ("answer", "engine"),
    [
        ("score(model, data)", "onnx, fp32"),
        ("score(model, data, output_hidden_states=True)", "torch, fp32, as the call has more than the usual"),
        ("model[0].config.hidden_size", "no engine, as no request has called"),
    ],
)
def test_the_engine_is_the_one_that_ran_the_samples(check, answer, engine):
    assert "--samples shows" in check(answering(answer), lines=())["Engine"]
    found = check(answering(answer))
    assert found["Engine"].startswith(engine)
    assert ("Speed" in found) == (engine == "onnx, fp32")


def test_a_model_that_a_request_loads_is_listed_and_judged_once_it_has_its_engine(check, saved):
    source = f"""
def get(): return STATE.get("model") or STATE.setdefault("model", parts("{saved}"))
def parts(folder): return transformers.AutoModel.from_pretrained(folder), WORDS
def load_fn(folder): pass
WORDS = transformers.AutoTokenizer.from_pretrained("{saved}")
"""
    found = check(source + answering("score(get(), data)"))
    assert (found["Found"], found["Engine"]) == (f"BertModel from {saved}: onnx, fp32", "onnx, fp32")
    assert found["Overlapped"].startswith("the same answers")


def test_info_follows_a_model_that_is_switched_off_its_engine_and_back(saved, tmp_path):
    def info():
        about = client.request("GET", "/info").json()
        return about["engine"], about["precision"], bool(about["engine_note"]), about["batched"]

    folder = models.with_script(tmp_path, HEAD + SWITCHING, saved)
    with Client(folder, precision="int8", batch_hooks=True) as client:
        client.invoke({"inputs": "1"})
        assert info() == ("onnx", "int8", False, True)
        client.invoke({"inputs": "3"})
        assert info() == ("torch", "fp32", True, True)
        client.invoke({"inputs": "1"})
        assert info() == ("onnx", "int8", False, True)
        client.invoke_together([{"inputs": "1"}, {"inputs": "3"}])
        about = client.request("GET", "/info").json()
        assert (about["batched"], about["mode"]) == (False, "alone")
        assert "changed its model" in about["mode_reason"]


def test_info_knows_of_a_model_that_was_changed_while_it_loaded(saved, tmp_path):
    source = """
from sagemaker_hf_inference import accelerate
parts = load_fn
def load_fn(folder):
    STATE["model"] = accelerate(parts(folder))
    STATE["model"][0].pooler.register_forward_hook(lambda *_: None)
def predict_fn(data, model): return score(STATE["model"], data)
"""
    with Client(models.with_script(tmp_path, HEAD + source, saved)) as client:
        about = client.request("GET", "/info").json()
    assert "has hooks" in about["script_models"][0]["engines"][0]
    assert (about["engine"], "has hooks" in about["engine_note"]) == ("torch", True)


def test_a_precision_that_passes_with_changed_labels_or_tokens_says_why():
    ties = Agreement(labels=68, changed=4, changed_clear=1)
    assert (ties.holds_for("int8"), ties.holds_for("int8", count_ties=True)) == (True, False)
    assert re.search(r"4 that changed, 3 had .* within 0\.1.* 2 more may change.*--samples", ties.reason_at("int8"))
    assert Agreement(labels=1000, changed=9).reason_at("int8") == ". int8 may change 1.5% of them"
    assert Agreement(labels=68).reason_at("int8") == ""
    assert "80% of tokens" in TokenAgreement(100, 90, 0.01, 0.1).reason_at("int8")


def test_optimize_times_no_engine_for_an_adapter_that_cannot_use_one(load, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(models.tiny_writer("LlamaForCausalLM", tmp_path / "base"))
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "tuned")
    service = load(tmp_path / "tuned", SAGEMAKER_HF_ENGINE="torch")
    with pytest.raises(StartupError, match="Serve it as it is"):
        engine_benchmarks.benchmark_all(service)
    assert service.ask("Once", max_new_tokens=2)
