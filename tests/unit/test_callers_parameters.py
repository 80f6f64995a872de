"""A caller's parameters are data: they never name code, a template or a file, whichever way they reach the model."""

import base64
import json
from urllib.parse import urlencode

import pytest

from sagemaker_hf_inference.tasks.spec import spec_named
from tests.support import every_task, models
from tests.support.every_task import CASES, IMAGE, SHORT, load_case
from tests.support.media import picture

pytestmark = pytest.mark.both_transformers

CHAT = [{"role": "user", "content": "hello"}]
JINJA = "{{ 'rendered ' * 7 }}"
HANDS_ON = 'def predict_fn(data, model): return model(data["inputs"], **data.get("parameters", {}))\n'
BARE_MODEL = """
from transformers import AutoModelForCausalLM, AutoTokenizer
def load_fn(folder): return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
def generate(loaded, text, **options):
    return loaded[0].generate(loaded[1](text, return_tensors="pt").input_ids, **options)
"""
GENERATES = BARE_MODEL + 'def predict_fn(data, loaded): return generate(loaded, data["inputs"], **data["parameters"])\n'
# Each way in which parameters reach the model: a script, and how a request for it is written.
WAYS = {
    "default": ("", json.dumps),
    "own input_fn": ("import json\ndef input_fn(body, kind): return json.loads(body)", json.dumps),
    "pipeline in predict_fn": (HANDS_ON, json.dumps),
    "escaped keys": (HANDS_ON, lambda body: json.dumps(body).replace("_", "\\u005f")),
    "generate in predict_fn": (GENERATES, json.dumps),
    "JSON in a text": (
        GENERATES + "import json\ndef input_fn(body, kind): return json.loads(json.loads(body)['call'])",
        lambda body: json.dumps({"call": json.dumps(body)}),
    ),
    "a form": (
        GENERATES + "import json, urllib.parse as u\ndef input_fn(b, kind): return json.loads(u.parse_qs(b)['a'][0])",
        lambda body: urlencode({"a": json.dumps(body)}).replace("_", "%5F"),
    ),
    "base64": (
        GENERATES + "import base64, json\ndef input_fn(body, kind): return json.loads(base64.b64decode(body))",
        lambda body: base64.b64encode(json.dumps(body).encode()),
    ),
}


@pytest.fixture
def serving(load, tmp_path):
    def start(task, script="", **environ):
        if script:
            models.with_script(tmp_path / "model", script)
        return load_case(load, task, tmp_path / "model", **environ)

    return start


@pytest.fixture
def code(tmp_path, monkeypatch):
    """Parameters that would run a folder's code, and the file which shows that it ran."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "code/custom_generate").mkdir(parents=True)
    source = f"open({str(tmp_path / 'ran')!r}, 'w').close()\ndef generate(model, inputs, **options): return [[7]]"
    (tmp_path / "code/custom_generate/generate.py").write_text(source)
    return {"custom_generate": str(tmp_path / "code"), "trust_remote_code": True}, tmp_path / "ran"


@pytest.mark.parametrize("way", WAYS)
def test_a_caller_cannot_run_code(serving, code, way):
    (script, write), (parameters, ran) = WAYS[way], code
    service = serving("text-generation", script)
    refused = service.send(write({"inputs": "Once", "parameters": parameters}))
    assert (ran.exists(), refused.status, b"custom_generate" in refused.body) == (False, 400, True)
    assert service.send(write({"inputs": "Once", "parameters": SHORT | {"top_k": 5}})).status == 200


@pytest.mark.parametrize("task", ["summarization", "image-to-text", "automatic-speech-recognition, Whisper"])
@pytest.mark.parametrize("script", ["", HANDS_ON], ids=["default", "script"])
def test_nor_through_any_other_task_that_generates(serving, code, task, script):
    (parameters, ran), inputs = code, CASES[task].inputs
    if script and "speech" in task:
        script = "import base64\n" + script.replace('data["inputs"]', 'base64.b64decode(data["inputs"])')
    nested = parameters if task == "summarization" else {"generate_kwargs": parameters}
    assert "custom_generate" in serving(task, script).refusal(inputs, **nested)
    assert not ran.exists()


def test_a_scripts_own_custom_generate_and_template_still_work(serving, code):
    script = f"""{BARE_MODEL}
def predict_fn(data, loaded):
    prompt = loaded[1].apply_chat_template(data["inputs"], chat_template={JINJA!r}, tokenize=False)
    return [prompt, generate(loaded, prompt, **{code[0]!r})]
"""
    asking = [{"role": "user", "content": 'What do "chat_template": and custom_generate do?'}]
    assert serving("text-generation", script).ask(asking) == ["rendered " * 7, [[7]]]


@pytest.mark.parametrize("script", ["", HANDS_ON], ids=["default", "script"])
def test_a_callers_template_is_never_rendered(serving, script):
    service = serving("text-generation", script)
    assert "chat_template" in service.refusal(CHAT, tokenizer_encode_kwargs={"chat_template": JINJA}, **SHORT)

    def prompt(**variables):
        (answer,) = service.ask(CHAT, tokenizer_encode_kwargs=variables, return_tensors=True, max_new_tokens=1)
        return models.tokenizer().decode(answer["generated_token_ids"][:-1]).replace(" :", ":")

    assert (prompt(), prompt(shout=True)) == ("user: hello", "user: hello loud")


def test_nor_by_a_script_that_applies_the_template_itself(serving):
    script = (
        BARE_MODEL + "def predict_fn(data, m): return m[1].apply_chat_template(data['inputs'], **data['parameters'])"
    )
    service = serving("text-generation", script)
    assert "chat_template" in service.refusal(CHAT, chat_template=JINJA, tokenize=False)
    assert service.ask(CHAT, tokenize=False) == "user: hello "


def test_the_operator_may_set_what_a_caller_may_not(serving):
    defaults = {"tokenizer_encode_kwargs": {"chat_template": JINJA}, "return_tensors": True, "max_new_tokens": 1}
    (answer,) = serving("text-generation", SAGEMAKER_HF_PARAMETERS=json.dumps(defaults)).ask(CHAT)
    assert models.tokenizer().decode(answer["generated_token_ids"][:2]) == "rendered rendered"


def test_a_preprocess_fn_may_add_objects_of_its_own(serving):
    script = """
        def preprocess_fn(body):
            only_the = lambda row, ids: [1996]
            return {"inputs": "a", "parameters": {"prefix_allowed_tokens_fn": only_the, "max_new_tokens": 2}}
    """
    assert serving("text-generation", script).ask("a")[0]["generated_text"].endswith("the the")


@pytest.mark.parametrize("script", ["", HANDS_ON], ids=["default", "script"])
@pytest.mark.parametrize("template", ["{0.__class__}", "{:>99999}", "{}{}"])
def test_a_label_template_only_takes_the_label(serving, script, template):
    service = serving("zero-shot-image-classification", script)
    assert "hypothesis_template" in service.refusal(IMAGE, candidate_labels=["a"], hypothesis_template=template)


def test_a_script_that_hands_inputs_on_opens_no_callers_path_or_url(serving, tmp_path):
    picture().save(tmp_path / "private.png")
    own = f'def predict_fn(data, model): return model(data["inputs"] or {str(tmp_path / "private.png")!r})'
    service = serving("image-classification", own)
    assert "never opened" in service.refusal(str(tmp_path / "private.png"))
    assert "SAGEMAKER_HF_MEDIA_HOSTS" in service.refusal(["http://127.0.0.1:1/a.png"])
    assert service.ask(IMAGE) == service.ask(None)


def test_a_caller_starts_no_processes(serving, monkeypatch):
    service = serving("text-classification", HANDS_ON)
    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", None)
    assert service.ask(["a", "b"], num_workers=2, batch_size=10**6) == service.ask(["a", "b"], batch_size=2)


def test_a_misspelt_parameter_is_named_with_its_correction(serving):
    assert "'max_new_tokens'" in serving("text-generation").refusal("Once", max_new_token=3)


def test_a_seed_does_not_decide_the_next_callers_answer(serving):
    service = serving("text-generation")
    answers = [(service.ask("a", seed=1, **SHORT), service.ask("a", max_new_tokens=9)) for _ in range(2)]
    assert answers[0][0] == answers[1][0]
    assert answers[0][1] != answers[1][1]


@pytest.mark.parametrize(
    ("write", "content_type"),
    [
        (json.dumps, "text/plain; charset=cp037"),
        (lambda body: json.dumps(body).encode("utf-16-le"), "application/octet-stream"),
        (lambda body: json.dumps(body | {"deep": json.loads("[" * 300 + "]" * 300)}), "text/plain"),
    ],
)
def test_a_template_is_found_in_a_body_that_only_the_script_can_read(serving, write, content_type):
    service = serving("text-generation", HANDS_ON + "import json\ndef input_fn(body, kind): return json.loads(body)")
    body = {"inputs": CHAT, "parameters": SHORT | {"tokenizer_encode_kwargs": {"chat_template": JINJA}}}
    assert b"chat_template" in service.send(write(body), content_type).body
    assert service.send(write(body | {"parameters": SHORT}), content_type).status == 200


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("text-classification", {"padding": True, "truncation": 1, "max_length": 10**9, "wait_for_model": True}),
        ("question-answering", {"padding": "max_length", "max_question_len": 64, "topk": 1}),
        ("text-generation", {"pad_token_id": 50256, "cache_implementation": "static", "best_of": None}),
        ("summarization", {"trust_remote_code": False, "early_stopping": True, "length_penalty": 1, "use_cache": True}),
    ],
)
def test_harmless_parameters_change_no_answer(serving, task, parameters):
    service, case = serving(task), CASES[task]
    usual = case.parameters | ({"do_sample": False} if case.parameters else {})
    assert service.ask(case.inputs, **usual, **parameters) == service.ask(case.inputs, **usual)


def test_a_processor_opens_no_path_in_a_callers_chat(serving, tmp_path):
    script = """
        from transformers import AutoProcessor
        def load_fn(folder): return AutoProcessor.from_pretrained(folder)
        def predict_fn(data, processor):
            return processor.apply_chat_template(data["inputs"], chat_template="{{ messages | length }}")
    """
    service, path = serving("automatic-speech-recognition, Whisper", script), str(tmp_path / "model/config.json")
    assert "never opened" in service.refusal([{"role": "user", "content": [{"type": "audio", "path": path}]}])
    assert service.ask([{"role": "user", "content": [{"type": "text", "text": path}]}]) == "1"


def test_tesseract_options_are_checked_to_their_end():
    check = spec_named("document-question-answering").fields["tesseract_config"]
    assert check.accepts("--psm 6 --oem 1")
    assert not spec_named("document-question-answering").fields["lang"].accepts("eng\n")
    assert not check.accepts("--psm 6" + " " * 300 + "-c debug_file=written")


@pytest.mark.slow
def test_parameters_that_a_script_hands_to_a_diffusion_model_are_checked(load, tmp_path):
    every_task.diffusion(tmp_path)
    source = "def predict_fn(data, model): return model(data['inputs'], **data['parameters']).size"
    service = load(models.with_script(tmp_path, source))
    assert service.ask("a kite", num_inference_steps=1, width=16, height=8) == [16, 8]
    assert "callback" in service.refusal("a kite", callback="print")
    assert service.send({"inputs": "a kite", "parameters": {"width": 8192, "height": 8192}}).status == 413
