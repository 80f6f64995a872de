import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models, reference
from tests.support.generation import GREEDY, events_of
from tests.support.models import EXAMPLES, QUESTIONS, SENTIMENT
from tests.support.servers import BIN, Server
from tests.support.services import close_to


@pytest.fixture(scope="module")
def server_kind(one_server_kind):
    return one_server_kind


def test_question_answering(serve):
    server = serve(QUESTIONS, "--code", EXAMPLES / "question-answering/code", "--workers", 1)
    asked = {"question": "Who keeps the bees?", "context": "The bees are kept by the baker, behind the mill."}
    assert server.invoke({"inputs": asked}).json() == "the baker"


def test_postprocess_only(serve):
    server = serve(SENTIMENT, "--code", EXAMPLES / "postprocess-only/code", "--workers", 1)
    assert server.invoke({"inputs": ["Superb.", "Dreadful.", ""]}).json() == ["positive", "negative", "unsure"]


@pytest.mark.slow
def test_fixed_shape(serve, traced):
    server, original = serve(traced[0], "--workers", 1), traced[1]
    inputs = [{"text": f"Text {n}.", "text_pair": "More. " * 40 * n} for n in range(1, 9)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda one: server.invoke({"inputs": one}).json(), inputs))
    assert answers == close_to(original(inputs, truncation=True, max_length=128))


def test_deploying_with_commands():
    environ = os.environ | {"ROLE": "Hosting", "PATH": f"{BIN}:{os.environ['PATH']}"}
    del environ["AWS_ACCESS_KEY_ID"]  # with credentials, a dry run would read the account
    command = [EXAMPLES / "deploy/with_commands.sh", "--dry-run"]
    calls = subprocess.run(command, env=environ, capture_output=True, text=True, check=True).stdout
    assert all(call in calls for call in ("codebuild.start_build", "sagemaker.create_endpoint ", '"MaxCapacity": 4'))


def run_example(path, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / path, *arguments], text=True).splitlines()


@pytest.mark.slow
def test_adapters(serve, tmp_path):
    run_example("adapters/train.py", tmp_path)
    server, lines = serve(tmp_path), (EXAMPLES / "adapters/train.py").read_text().splitlines()
    calls = [line.replace("localhost:8080", server.url) for line in lines if line.lstrip().startswith("curl")]
    answers = [subprocess.check_output(call, shell=True, text=True) for call in calls]
    assert ['"billing"' in answers[0], '"dentist"' in answers[1]] == [True, True], answers


def test_the_pytest_example():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", EXAMPLES / "pytest"]
    assert "3 passed" in subprocess.check_output(command, text=True, env=os.environ | {"SAGEMAKER_HF_ENGINE": "torch"})


@pytest.mark.slow
def test_triton_classifier(tmp_path):
    pytest.importorskip("tritonclient")
    models.tiny("BertForSequenceClassification", tmp_path / "original", max_position_embeddings=512)
    run_example("triton-classifier/export.py", tmp_path / "original", tmp_path / "onnx")
    assert sorted(path.name for path in (tmp_path / "onnx").iterdir()) == [
        "config.json",
        "model.onnx",
        "tokenizer.json",
    ]
    with Server(tmp_path / "onnx", "--name", "pipeline") as server:
        binary, in_json, _, *table = run_example("triton-classifier/client.py", f"127.0.0.1:{server.port}")
        assert binary == in_json == server.invoke({"inputs": "The soup was lovely."}).text
    assert [row.split()[0] for row in table] == ["8", "16", "32", "64", "128", "256", "512"]


def test_triton_zero_shot(tmp_path):
    pytest.importorskip("tritonclient")
    labels = {0: "contradiction", 1: "entailment"}
    models.tiny("BertForSequenceClassification", tmp_path, id2label=labels, label2id={v: k for k, v in labels.items()})
    with Server(tmp_path, "--task", "zero-shot-classification", "--name", "BART", "--batch-size", 8) as server:
        label, score = run_example("triton-zero-shot/client.py", f"127.0.0.1:{server.port}")[1].split()
        parameters = {"candidate_labels": ["delivery", "billing", "cooking"]}
        answer = server.invoke({"inputs": "I was charged twice", "parameters": parameters}).json()
        assert (label, float(score)) == (answer["labels"][0], close_to(answer["scores"][0]))
        config = server.client.get("/v2/models/BART/config").json()
    assert (config["max_batch_size"], [tensor["dims"] for tensor in config["input"]]) == (8, [[1], [-1]])


def test_the_prompt_template(load, tmp_path):
    folder = models.tiny_writer("LlamaForCausalLM", tmp_path)
    framed = load(folder, SAGEMAKER_HF_CODE=str(models.EXAMPLES / "prompt-template/code"))
    rules = {"role": "system", "content": "You are the help desk of a ferry company. Answer in one or two sentences."}
    chat = [rules, {"role": "user", "content": "A passenger asks: When {0}?"}]
    expected = reference.pipeline("text-generation", folder)(chat, return_full_text=False, **GREEDY)
    assert (
        framed.ask("When {0}?", **GREEDY)
        == framed.ask([{"role": "user", "content": "When {0}?"}], **GREEDY)
        == expected
    )
    assert framed.description.takes_chat_calls


def test_the_redaction_filter(serve, tmp_path):
    server = serve(
        models.tiny_writer("LlamaForCausalLM", tmp_path), "--code", models.EXAMPLES / "redaction/code", "--workers", 1
    )
    parameters = {
        "grammar": {"type": "regex", "value": r"Ask desk@ferry\.example about 12345678"},
        "max_new_tokens": 50,
    }
    body, expected = {"inputs": "Who?", "parameters": parameters}, "Ask [removed] about [removed]"
    assert server.invoke(body).json() == [{"generated_text": "Who?" + expected}]
    for response in (server.invoke(body | {"stream": True}), server.client.post("/generate_stream", json=body)):
        events = events_of(response.content)
        assert "".join(event["token"]["text"] for event in events) == events[-1]["generated_text"] == expected
    chat = {"messages": [{"role": "user", "content": "Who?"}], "parameters": parameters}
    assert server.invoke(chat).json()["choices"][0]["message"]["content"] == expected
    chunks = events_of(server.invoke(chat | {"stream": True}).content.removesuffix(b"data: [DONE]\n\n"))
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == [
        "Ask ",
        "[removed] ",
        "about ",
        "[removed]",
    ]
