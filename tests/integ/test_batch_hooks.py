"""--batch-hooks on both servers, and `check`, which tells whether a script may have it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models, reference
from tests.support.servers import run_cli
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEXTS = [f"Review {number}: " + "rather good, " * (number % 7) for number in range(64)]
SCRIPT = """
import json, threading, time, torch, transformers
state, inside = {}, []
def model_fn(folder): return transformers.pipeline("text-classification", folder)
"""
STATELESS = "def predict_fn(data, model): return [data['inputs'], model(data['inputs'])]\n"
STATEFUL = """
def predict_fn(data, model):
    state["text"] = data["inputs"]
    scores = model(data["inputs"])
    return {"text": state["text"], "scores": scores, "at": time.time_ns()}
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertForSequenceClassification", folder := tmp_path_factory.mktemp("bert"))
    return folder


def test_requests_overlap_and_keep_their_answers(serve, saved, tmp_path):
    source = """
def predict_fn(data, model, context):
    inside.append(1)
    try:
        time.sleep(0.01)
        return [model(data["inputs"]), context.get_request_header(0, "tag"), len(inside)]
    finally:
        inside.pop()
"""
    server = serve(models.with_script(tmp_path, SCRIPT + source, saved), "--batch-hooks", "--workers", 1)
    bodies = [{"inputs": text} if number % 8 else {} for number, text in enumerate(TEXTS)]
    with ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda n: server.invoke(bodies[n], headers={"tag": str(n)}), range(len(TEXTS))))
    assert [reply.status_code for reply in replies] == [200 if body else 400 for body in bodies]
    original = reference.pipeline("text-classification", saved)
    answers = {number: reply.json() for number, reply in enumerate(replies) if bodies[number]}
    assert [one[:2] for one in answers.values()] == close_to([[original(TEXTS[n]), str(n)] for n in answers])
    assert max(one[2] for one in answers.values()) > 1
    assert "Mode: overlapped, as --batch-hooks" in server.log


def test_start_up_says_once_that_a_script_is_not_batched(serve, saved, tmp_path):
    log = serve(models.with_script(tmp_path, SCRIPT + STATELESS, saved), "--workers", 2).log
    (line,) = [line for line in log.splitlines() if "Mode: alone" in line]
    assert "check MODEL --samples FILE" in line


def check(tmp_path, saved, source, *flags, line=lambda text: json.dumps({"inputs": text})):
    folder, samples = tmp_path / "model", tmp_path / "samples.jsonl"
    samples.write_text("".join(line(text) + "\n" for text in TEXTS))
    return run_cli("check", models.with_script(folder, SCRIPT + source, saved), "--samples", samples, *flags)


def test_check_passes_a_script_that_keeps_no_state(saved, tmp_path):
    source = "def input_fn(body, kind): return {'inputs': body.decode()}\n" + STATELESS
    result = check(tmp_path, saved, source, "--content-type", "text/plain", line=str)
    assert result.returncode == 0, result.stderr
    assert "the same answers" in result.stdout
    assert "requests/s alone" in result.stdout
    assert "State" not in result.stdout


def test_check_names_the_state_that_a_script_keeps_across_its_model_call(saved, tmp_path):
    result = check(tmp_path, saved, STATEFUL + "BATCH_HOOKS = True")
    assert result.returncode == 1
    for finding in ("62 answers differ", "state in inference.py changed", 'Not compared the field "at"', "Do not use"):
        assert finding in result.stdout


def test_check_says_when_no_call_could_be_batched(saved, tmp_path):
    source = "LOCK = threading.Lock()\ndef predict_fn(data, model):\n    with LOCK: return model(data['inputs'])"
    assert "batched no call" in check(tmp_path, saved, source).stdout
