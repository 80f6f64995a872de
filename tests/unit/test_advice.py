"""What an error advises works when it is followed, and a length that is asked for counts."""

import json
import re

import pytest
import transformers

from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.clients import client_for
from tests.support.every_task import CASES, IMAGE, SOUND, load_case
from tests.support.faulty_folders import edit_json

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

LONG = "Rain fell on the valley for most of that week. " * 180
SHORT = {"max_new_tokens": 2}
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}


def follow(service, inputs, **parameters):
    """Send a request that is refused, and then as each refusal says, up to twice."""
    message = service.refusal(inputs, **parameters)
    for _ in range(2):
        if named := re.search(r'or set ((?:"\w+": \w+(?:, )?)+)', message):
            parameters |= json.loads(f"{{{named[1]}}}")
        elif named := re.search(r'needs a "(\w+)", such as (.+)\.$', message):
            parameters[named[1]] = json.loads(named[2])
        else:
            named = re.search(r'[Ll]eave out "(\w+)"', message) or re.search(
                r"""["'](\w+)["'].*[Ll]eave it out""", message
            )
            del parameters[named[1]]
        response = service.send({"inputs": inputs, "parameters": parameters})
        if response.status == 200:
            return json.loads(response.body)
        message = json.loads(response.body)["message"]
    raise AssertionError(message)


def test_an_article_is_truncated_though_its_tokenizer_was_saved_with_no_limit(load, tmp_path):
    sizes = {f"{part}_{name}": 4 for part in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    model = models.tiny(
        "BartForConditionalGeneration", tmp_path, decoder_layers=1, max_position_embeddings=1024, **sizes
    )
    edit_json(
        tmp_path / "tokenizer_config.json",
        model_max_length=int(1e30),
        model_input_names=["input_ids", "attention_mask"],
    )
    options = SHORT | {"num_beams": 1}
    (answer,) = follow(load(tmp_path, HF_TASK="summarization", **ON_TORCH), LONG, return_tensors=True, **options)
    ids = models.tokenizer()(LONG, truncation=True, max_length=1024, return_tensors="pt").input_ids
    assert answer["summary_token_ids"] == reference.copy_of(model).generate(ids, **options)[0].tolist()


@pytest.mark.parametrize(
    ("case", "inputs", "parameters"),
    [
        ("text-generation", LONG, {}),
        ("text-generation", LONG, SHORT | {"truncation": True}),
        ("text-generation", LONG * 30, SHORT),
        ("text-generation", "a " * 290, {"max_new_tokens": 400}),
        ("text-generation", "a " * 290, {"max_new_tokens": 40}),
        ("text-generation", "Once", SHORT | {"no_such": 1}),
        ("summarization", LONG * 5, SHORT),
        ("text-classification", LONG, {}),
        ("text-classification", LONG, {"truncation": False}),
        ("text-classification", LONG, {"truncation": True, "long_text": "max"}),
        ("feature-extraction", LONG, {}),
        ("fill-mask", f"[MASK] {LONG}", {}),
        ("visual-question-answering", {"image": IMAGE, "question": LONG}, {}),
        ("summarization", "語 " * 990, SHORT),
        ("text-generation", [{"role": "user", "content": "a"}], SHORT | {"truncate": 5}),
        ("text-generation", "Once", SHORT | {"details": True, "num_beams": 2}),
        ("text-generation", "Once", SHORT | {"custom_generate": "a/b"}),
        ("automatic-speech-recognition", SOUND, {"chunk_length_s": 2, "stride_length_s": 1}),
        ("automatic-speech-recognition", SOUND, {"task": "translate"}),
        ("text-classification", "Once", {"stream": True}),
        ("question-answering", {"question": "Who? " * 45, "context": LONG[:900]}, {}),
        ("automatic-speech-recognition", SOUND, {"prompt": "Oslo"}),
        ("automatic-speech-recognition, Whisper", SOUND, {"no_speech_threshold": 0.6, "num_beams": 1, **SHORT}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_advice_that_is_followed_gets_an_answer(load, tmp_path, case, inputs, parameters):
    limit = {"SAGEMAKER_HF_MAX_SEQUENCE_LENGTH": "990"} if case == "summarization" else {}  # as T5 has none
    CASES[case].save(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=40 if case.startswith("visual") else 512)
    assert follow(load(tmp_path, HF_TASK=case.partition(",")[0], **ON_TORCH | limit), inputs, **parameters)


def on_each_route(text):
    """For a task, each route with a call for that text, and the field that holds its options, if one does."""
    tensors = [{"name": "TEXT", "datatype": "BYTES", "shape": [1], "data": [text]}]
    yield "text-classification", "/", {"inputs": text}, "parameters"
    yield "text-classification", "/invocations", {"inputs": text, "truncate": False}, None
    yield "text-classification", "/predict", {"inputs": text, "truncate": False}, None
    yield "text-classification", "/predictions/model", {"inputs": text}, "parameters"
    yield "text-classification", "/v1/models/model:predict", {"instances": [text]}, "parameters"
    yield "text-classification", "/v2/models/model/infer", {"inputs": tensors}, "parameters"
    yield "text-ranking", "/rerank", {"query": "a", "texts": [text], "truncate": False}, None
    yield "sentence-embeddings", "/embed", {"inputs": text, "truncate": False}, None
    yield "sentence-embeddings", "/v1/embeddings", {"input": text, "truncate": False}, None
    compared = {"source_sentence": "a", "sentences": [text]}
    yield "sentence-embeddings", "/similarity", {"inputs": compared, "parameters": {"truncate": False}}, "parameters"
    yield "text-generation", "/generate", {"inputs": text}, "parameters"
    yield "text-generation", "/v1/completions", {"prompt": text, "max_tokens": 20}, None
    yield "text-generation", "/v1/completions", {"prompt": "a " * 290, "max_tokens": 400}, None
    yield "summarization", "/v1/completions", {"prompt": text * 5, "max_tokens": 2}, None


@pytest.mark.parametrize(("case", "path", "call", "place"), list(on_each_route(LONG)), ids=lambda one: str(one)[:25])
def test_each_way_on_for_a_long_text_works_on_the_route_that_names_it(tmp_path, case, path, call, place):
    with client_for(case, CASES[case], tmp_path) as client:
        refusal = client.request("POST", path, call)
        ways = re.findall(r'set ((?:"\w+": (?:\w+|"\w+")(?:, (?="))?)+)', refusal.text.replace('\\"', '"'))
        assert (refusal.status_code, len(ways)) == (400, 1 if case in ("text-generation", "summarization") else 2)
        for way in (json.loads(f"{{{way}}}") for way in ways):
            followed = call | ({place: call.get(place, {}) | way} if place else way)
            assert (response := client.request("POST", path, followed)).status_code == 200, response


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
TOOL = {"tools": [{"type": "function", "function": {"name": "ring", "parameters": {"type": "object"}}}]}
PROMPT, PAIR = {"prompt": "a", "max_tokens": 2}, {"text": "a", "text_pair": "b"}
ZERO_SHOT = {"inputs": "a", "candidate_labels": ["b"]}
# For a task: a route and a call that is refused, the advice, and what changes in the call. A path changes the route.
ADVICE = {
    "text-generation": [
        ("/v1/chat/completions", CHAT | {"top_logprobs": 2}, 'needs "logprobs": true', {"logprobs": True}),
        ("/v1/chat/completions", CHAT | {"best_of": 2}, "Leave it out", {"best_of": None}),
        ("/v1/chat/completions", CHAT | {"top_pp": 1}, "Correct it to 'top_p'", {"top_pp": None, "top_p": 1}),
        ("/v1/chat/completions", CHAT | TOOL | {"tool_choice": "any"}, "must be none, auto", {"tool_choice": "none"}),
        ("/v1/completions", PROMPT | {"top_logprobs": 2}, '"logprobs" is that', {"top_logprobs": None, "logprobs": 2}),
        (
            "/v1/completions",
            PROMPT | TOOL,
            "to /v1/chat/completions",
            {"prompt": None, **CHAT, "": "/v1/chat/completions"},
        ),
        ("/generate", {"inputs": "a", "stream": True, **SHORT}, "use /generate_stream", {"": "/generate_stream"}),
        (
            "/invocations",
            {"inputs": "a", "stop_sequence": " ", **SHORT},
            'Use "stop"',
            {"stop_sequence": None, "stop": " "},
        ),
        (
            "/invocations",
            {"inputs": "a", "forced_eos_token_id": 10**6, **SHORT},
            "to 30521",
            {"forced_eos_token_id": 30521},
        ),
    ],
    "text-classification": [
        ("/invocations", {"inputs": "a", "truncation": True, "max_length": 2}, "Raise it", {"max_length": 3}),
        (
            "/invocations",
            {"inputs": [PAIR | {"top_k": 1}]},
            "Move it to",
            {"inputs": [PAIR], "parameters": {"top_k": 1}},
        ),
        (
            "/invocations",
            {"inputs": "a", "params": {"top_k": 1}},
            "to 'parameters'",
            {"params": None, "parameters": {"top_k": 1}},
        ),
        ("/tokenize", {"inputs": "a", "prompt_name": "b"}, 'Leave out "prompt_name"', {"prompt_name": None}),
        ("/generate", {"inputs": "a"}, "Use /invocations", {"": "/invocations"}),
    ],
    "zero-shot-classification": [
        (
            "/invocations",
            {"inputs": "a"},
            '"parameters": {"candidate_labels"',
            {"parameters": {"candidate_labels": ["b"]}},
        ),
        ("/invocations", ZERO_SHOT | {"hypothesis_template": "It is"}, "with {}", {"hypothesis_template": "It is {}"}),
        (
            "/invocations",
            {"inputs": LONG, "candidate_labels": ["b " * 110], "long_text": "max"},
            'set "truncation": true in place of "long_text"',
            {"long_text": None, "truncation": True},
        ),
    ],
    "text-ranking": [
        ("/invocations", {"inputs": PAIR, "return_text": True}, '"query"', {"inputs": {"query": "a", "texts": ["b"]}}),
    ],
    "sentence-embeddings": [
        (path, {field: "a", name: value}, words, changes)
        for path, field in [("/invocations", "inputs"), ("/embed", "inputs"), ("/v1/embeddings", "input")]
        for name, value, words, changes in [
            ("prompt_name", "b", 'give a "prompt"', {"prompt": "b: "}),
            ("dimensions", 33, "at most 32", {"dimensions": 32}),
        ]
    ],
}


@pytest.mark.parametrize("case", ADVICE)
def test_a_call_that_is_changed_as_advised_gets_an_answer(tmp_path, case):
    with client_for(case, CASES[case], tmp_path) as client:
        for path, call, advice, changes in ADVICE[case]:
            refusal = client.request("POST", path, call)
            assert (refusal.status_code, json.dumps(advice)[1:-1] in refusal.text) == (400, True), refusal
            changed = {name: value for name, value in (call | changes).items() if value is not None}
            response = client.request("POST", changed.pop("", path), changed)
            assert response.status_code == 200, (advice, response)


@pytest.mark.parametrize(
    ("case", "limits"),
    [
        ("token-classification", "VALUES INPUTS TEXT_LENGTH TOKENS ANSWER_BYTES"),
        ("text-generation", "BEAMS BEAM_TOKENS SEQUENCES GENERATED_TOKENS"),
        ("image-classification", "PIXELS"),
        ("audio-classification", "AUDIO_SECONDS"),
    ],
)
def test_raising_the_variable_that_a_limit_names_lets_the_request_in(load, tmp_path, case, limits):
    call = {"inputs": [CASES[case].inputs] * 2, "parameters": SHORT | {"num_beams": 2} if "BEAMS" in limits else {}}
    for limit in limits.split():
        variable = next(iter(Settings.__dataclass_fields__[Limit[limit].value[0]].metadata["variables"]))
        refusal = load_case(load, case, tmp_path, **{variable: "1"}).send(call)
        (named,) = re.findall(r"raise (\w+)", refusal.body.decode())
        assert load_case(load, case, tmp_path, **{variable: "1"} | {named: "100000"}).send(call).status == 200


@pytest.mark.parametrize(
    "script", ["", "def predict_fn(data, model): return model(data['inputs'], **data['parameters'])"]
)
@pytest.mark.parametrize("case", ["summarization", "text-generation"])
def test_max_length_bounds_the_answer(load, tmp_path, case, script):
    CASES[case].save(tmp_path)
    service = load(models.with_script(tmp_path, script), HF_TASK=case, **ON_TORCH)
    (answer,) = service.ask("Once upon", max_length=12, do_sample=False, return_tensors=True)
    assert [len(ids) for ids in answer.values()] == [12]


def test_a_summary_of_twelve_tokens_is_that_of_generate(load):
    folder = models.from_hub(models.SEQ2SEQ)
    words, model = (
        transformers.AutoTokenizer.from_pretrained(folder),
        reference.Kept(lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)),
    )
    options = {"max_length": 12, "min_length": 2, "num_beams": 1, "no_repeat_ngram_size": 3}
    ids = model.generate(**words(f"summarize: {LONG[:200]}", return_tensors="pt"), **options)[0]
    answer = load(folder, HF_TASK="summarization").ask(LONG[:200], **options)
    assert answer == [{"summary_text": words.decode(ids, skip_special_tokens=True)}]


def test_languages_that_a_model_would_pass_over_are_refused(load):
    service = load(models.from_hub(models.SEQ2SEQ), HF_TASK="translation", **ON_TORCH)
    assert follow(service, "The house is small.", tgt_lang="fr") == [{"translation_text": "Das Haus ist kleine."}]


def test_the_response_format_that_is_advised_gets_an_answer(tmp_path):
    with Client(models.tiny_writer("LlamaForCausalLM", tmp_path), engine="torch") as client:
        refusal = client.request("POST", "/v1/chat/completions", CHAT | {"response_format": "json"}).json()
        advised = json.loads(re.search(r"must be (\{.*?\})", refusal["error"]["message"])[1])
        assert client.request("POST", "/v1/chat/completions", CHAT | {"response_format": advised}).status_code == 200
