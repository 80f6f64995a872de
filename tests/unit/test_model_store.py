"""A caller loads only from the model store, and a port that loads models is not open to all."""

from dataclasses import replace

import pytest

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.store import requested_spec
from tests.support.models import with_script
from tests.support.servers import BIN, Server, free_port

SCRIPT = "def load_fn(model_dir): return str"
NOT_OURS = "192.0.2.1"  # reserved for documentation: no loopback, and nothing can listen on it


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    top = tmp_path_factory.mktemp("top")
    store, outside = top / "store", with_script(top / "store-old", SCRIPT)
    (outside / "code/requirements.txt").touch()
    (outside / "model.safetensors").touch()
    for name in ("good", "needs", "second"):
        with_script(store / name, SCRIPT)
    for link, target in {
        "link": outside,
        "link.mar": outside / "model.safetensors",
        "wraps/inner": outside,
        "borrows/code": outside / "code",
        "one-file/code/inference.py": outside / "code/inference.py",
        "needs/code/requirements.txt": outside / "code/requirements.txt",
        "second/code/other.py": outside / "code/inference.py",
        "second/model.safetensors": outside / "model.safetensors",
        "latest": store / "good",
    }.items():
        (store / link).parent.mkdir(parents=True, exist_ok=True)
        (store / link).symlink_to(target)
    return store


@pytest.fixture(params=["model_store", "base_dir"])
def ask(request, store):
    def ask(url, settings=None, **fields):
        shared = replace(Settings(**{request.param: str(store)}), **settings or {})
        return requested_spec("a", str(store / url), fields, shared)

    return ask


@pytest.mark.parametrize(
    ("url", "fields"),
    [
        *(
            (url, {})
            for url in ("../store-old", "../absent", "/", "good/../..", "link", "link/../store-old", "link.mar")
        ),
        *((url, {}) for url in ("wraps", "borrows", "one-file", "needs")),
        ("second", {"program": "other.py"}),
        *(("good", {"code": code}) for code in ("../store-old/code", "link/code", "one-file/code", "needs/code")),
        ("good", {"code": "second/code", "program": "other"}),
    ],
)
def test_nothing_outside_the_store_is_loaded(ask, store, url, fields):
    fields = {name: str(store / value) if name == "code" else value for name, value in fields.items()}
    with pytest.raises(InferenceError, match="outside the model store") as refusal:
        ask(url, **fields)
    assert refusal.value.status == 400
    if "absent" not in url:
        assert ask(url, {"model_store": "/"}, **fields)  # as it advises


@pytest.mark.parametrize(
    "fields",
    [
        {"program": "../../../store-old/code/inference.py"},
        {"program": "a\0.py"},
        {"code": "a\0"},
        {"revision": "../../main"},
        {"parameters": {"generate_kwargs": {"custom_generate": "org/code"}}},
        {"parameters": '{"trust\\u005fremote_code": true}'},
        {"parameters": {"chat_template": "{{ 1 }}"}},
        *({"parameters": {"forward_params": {"history_prompt": path}}} for path in ("/a/b.npz", "~/a", "a/../../b")),
    ],
    ids=str,
)
def test_no_other_field_names_a_file_or_code(ask, fields):
    with pytest.raises(InferenceError, match=f'"{next(iter(fields))}"'):
        ask("good", **fields)


def test_what_is_inside_and_what_the_operator_chose_are_loaded(ask, store, tmp_path):
    assert [ask(url).source for url in ("latest", "second")] == [str(store / "latest"), str(store / "second")]
    (tmp_path / "link").symlink_to(store)
    assert ask("good", {"model_store": str(tmp_path / "link")})
    own = {"code": str(store.parent / "store-old/code"), "parameters": {"trust_remote_code": True}}
    assert ask("good", own).settings.code == own["code"]
    parameters = {"stop": ["/", "...", "/think", "</s>"], "chat_template_kwargs": {}}
    assert ask("good", parameters=parameters, prefix_cache=True).settings.parameters == parameters


def test_a_hub_id_is_loaded_only_with_no_store_and_its_code_only_behind_a_key(store, tmp_path):
    with pytest.raises(InferenceError, match="Save the model in that folder"):
        requested_spec("a", "org/b", {}, Settings(model_store=str(tmp_path)))
    with_script(tmp_path / "org/b", SCRIPT)
    assert requested_spec("a", "org/b", {}, Settings(model_store=str(tmp_path))).source == str(tmp_path / "org/b")
    with pytest.raises(InferenceError, match="SAGEMAKER_HF_API_KEY"):
        requested_spec("a", "org/b", {}, Settings(trust_remote_code=True))
    for settings in (Settings(), Settings(trust_remote_code=True, api_key="k")):
        assert requested_spec("a", "org/b", {}, settings).source == "org/b"
    with pytest.raises(InferenceError, match="outside the model store"):
        requested_spec("a", str(store / "good"), {}, Settings())


def test_both_ports_refuse_what_is_outside_or_unknown(store):
    with Server(store, "--multi-model", "--management-port", port := free_port()) as server:
        for url in (f"{server.url}/models", f"http://127.0.0.1:{port}/models"):
            for fields in ({"url": "link"}, {"url": "borrows"}, {"colour": "red"}, {"runtime": "java"}):
                reply = server.client.post(url, json={"model_name": "a", "url": "good"} | fields)
                assert reply.status_code == 400, reply.text
            assert server.client.post(f"{url}?colour=red", json={"model_name": "a", "url": "good"}).status_code == 400
        assert server.client.get("/models").json() == {"models": []}
        assert server.client.post(f"{url}?url=latest&runtime=python&startup_timeout=60").status_code == 200


@pytest.mark.parametrize(
    ("command", "environ", "needs_key"),
    [
        ("sagemaker-hf serve --multi-model", {}, True),
        ("sagemaker-hf serve", {"SAGEMAKER_MULTI_MODEL": "true"}, True),
        ("serve", {"SAGEMAKER_HF_MULTI_MODEL": "true"}, True),
        ("serve", {"SAGEMAKER_MULTI_MODEL": "true"}, False),
        ("sagemaker-hf serve --multi-model", {"SAGEMAKER_HF_API_KEY": "k"}, False),
        (f"sagemaker-hf serve --host 127.0.0.1 --management-host {NOT_OURS} --management-port 8081", {}, True),
    ],
)
def test_an_open_address_needs_a_key_outside_sagemaker(command, environ, needs_key):
    program, *flags = command.split()
    server = Server(None, command=[BIN / program, *flags], SAGEMAKER_HF_HOST=NOT_OURS, **environ)
    try:
        assert server.process.wait(120) == 1
        assert ("Set a key in SAGEMAKER_HF_API_KEY" if needs_key else "Cannot listen") in server.log
    finally:
        server.stop()
