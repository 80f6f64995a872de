"""`sagemaker_hf_inference.testing.Client`, as a user's tests would use it."""

import os
import sys
import threading
from unittest import mock

import pytest

import sagemaker_hf_inference
from sagemaker_hf_inference.testing import Client, StartupError
from tests.support import models

SCRIPT = """
    import asyncio, os, threading
    import helper
    def load_fn(model_dir, context): return context.model_name
    def predict_fn(data, model, context):
        from parts import late
        if data == "stream":
            return "stream"
        asyncio.run(asyncio.sleep(0))
        context.set_response_status(201)
        context.set_response_header(0, "X-Seen", context.get_request_header(0, "x-sent"))
        return [model, helper.WORD, late.WORD, os.getcwd(), threading.get_ident()]
    def postprocess_fn(prediction, accept):
        def pieces():
            yield from "ab"
            if accept == "text/broken": raise OSError
        return pieces() if prediction == "stream" else prediction
"""


def folder_with(word, parent):
    folder = models.with_script(models.with_script(parent / word, SCRIPT), f"WORD = {word!r}", name="helper.py")
    (folder / "code/parts").mkdir()
    return models.with_script(folder, f"WORD = {word!r}", name="parts/late.py")


@pytest.fixture
def client(tmp_path):
    with Client(folder_with("one", tmp_path), name="tickets", env={"MMS_MAX_REQUEST_SIZE": 100}) as client:
        yield client


def test_hooks_run_in_this_thread_with_the_servers_context_and_folder(client, tmp_path):
    before = os.getcwd(), sys.path[:], sys.path_hooks[:]
    response = client.invoke({}, headers={"X-Sent": "hello"})
    assert response.json() == ["tickets", "one", "one", str(tmp_path / "one"), threading.get_ident()]
    assert (response.status_code, response.headers["X-SEEN"]) == (201, "hello")
    assert (os.getcwd(), sys.path, sys.path_hooks) == before


def test_the_fronts_limits_and_routes_hold(client):
    assert client.invoke(["x" * 100]).status_code == 413
    assert client.request("GET", "/info").json()["steps"]["predict"] == "predict_fn"


def test_a_stream_comes_in_its_pieces_or_breaks(client):
    assert client.invoke('"stream"', content_type="application/json").chunks == [b"a", b"b"]
    with pytest.raises(ConnectionError, match="after 2 bytes"):
        client.invoke('"stream"', content_type="application/json", accept="text/broken")
    assert client.invoke({}).status_code == 201


def test_scripts_with_modules_of_the_same_name_stay_apart(client, tmp_path):
    with Client(folder_with("two", tmp_path)) as other:
        assert [one.invoke({}).json()[1:3] for one in (client, other, client)] == [
            ["one"] * 2,
            ["two"] * 2,
            ["one"] * 2,
        ]
    with mock.patch("helper.WORD", "patched"):
        assert client.invoke({}).json()[1] == "patched"


def test_requests_sent_together_make_one_batch(tmp_path):
    script = """
        def load_fn(model_dir): pass
        def predict_batch_fn(batch, model): return [ValueError("odd") if one == [1] else len(batch) for one in batch]
    """
    with Client(models.with_script(tmp_path, script)) as client:
        responses = client.invoke_together([[0], [1], b"{", [2]])
    assert [(one.status_code, one.json() == 3) for one in responses] == [
        (200, True),
        (400, False),
        (400, False),
        (200, True),
    ]


def test_a_chat_passes_through_the_hooks(tmp_path):
    folder = models.tiny_writer("LlamaForCausalLM", tmp_path)
    grammar = {"grammar": {"type": "regex", "value": "Call 12345678"}, "max_new_tokens": 30}
    with Client(folder, models.EXAMPLES / "redaction/code", engine="torch") as client:
        response = client.invoke(
            {"messages": [{"role": "user", "content": "?"}], "parameters": grammar, "stream": True}
        )
    assert "".join(event["choices"][0]["delta"]["content"] for event in response.events()) == "Call [removed]"


def test_what_stops_the_server_is_raised(tmp_path):
    before = os.getcwd()
    with pytest.raises(StartupError, match=r"predict_fn\(processed_data, model\)"):
        sagemaker_hf_inference.testing.Client(models.with_script(tmp_path, "def predict_fn(data): pass"))
    assert os.getcwd() == before


def test_the_script_has_its_variables_only_while_it_runs(tmp_path):
    script = "import os\ndef load_fn(model_dir): pass\ndef predict_fn(data, model): return os.environ['TEAM']"
    with Client(models.with_script(tmp_path, script), env={"TEAM": "blue"}) as client:
        assert (client.invoke({}).json(), "TEAM" in os.environ) == ("blue", False)


def test_patching_a_hook_itself_is_refused_as_it_would_do_nothing(client):
    with mock.patch.object(client.script, "predict_fn"), pytest.raises(RuntimeError, match="predict_fn was bound"):
        client.invoke({})


def test_a_closed_client_says_so(client):
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.invoke({})
