"""A parameter means the same on each route that generates text, and whoever has set it."""

import io
import json

import pytest
import transformers
from PIL import Image

from sagemaker_hf_inference.testing import Client
from tests.support import models, scripted
from tests.support.media import in_base64

pytestmark = pytest.mark.both_transformers

CHAT = [{"role": "user", "content": "Hello"}]
AMPERSAND, END = 5, 50256  # in GPT-2's vocabulary
ONLY_AMPERSANDS = {"sequence_bias": [[[AMPERSAND], 100.0]], "max_new_tokens": 3}
OWN_VALUES = f"""
import json, numpy, torch
def preprocess_fn(body, content_type):
    parameters = {{
        "max_new_tokens": numpy.int64(3),
        "repetition_penalty": numpy.float32(1.5),
        "eos_token_id": torch.tensor([1, 2]),
        "suppress_tokens": range(3),
        "sequence_bias": [(({AMPERSAND},), numpy.float32(1000))],
    }}
    return json.loads(body) | {{"parameters": parameters}}
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"), max_position_embeddings=64)


@pytest.fixture(scope="module")
def client(llama):
    defaults = {"details": True, "stop": ["&&"], "do_sample": False}
    with Client(llama, engine="torch", env={"SAGEMAKER_HF_PARAMETERS": json.dumps(defaults)}) as client:
        yield client


def generated(client, **parameters):
    return client.request("POST", "/generate", {"inputs": "Hi", "parameters": ONLY_AMPERSANDS | parameters})


def chatted(client, messages=CHAT, **fields):
    return client.request("POST", "/v1/chat/completions", {"messages": messages, "max_tokens": 2} | fields)


def test_a_request_switches_the_servers_defaults_off(client):
    answer = generated(client).json()
    assert (answer["generated_text"], answer["details"]["finish_reason"]) == ("&&", "stop_sequence")
    assert generated(client, details=False, stop=[]).json() == {"generated_text": "&&&"}


def test_parameters_are_checked_as_on_invocations(client):
    assert generated(client, do_sample=1, details=0).json() == {"generated_text": "&&"}
    refused = generated(client, truncate=2**25)
    assert (refused.status_code, '"truncate"' in refused.json()["error"]) == (400, True)


def test_all_stop_texts_of_a_chat_count(client):
    parameters = ONLY_AMPERSANDS | {"stop_sequences": ["&"]}
    answer = client.invoke({"messages": CHAT, "stop": "never", "parameters": parameters}).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_chat_may_hold_numbers_beyond_64_bits(client):
    call = {"id": "1", "function": {"name": "pay", "arguments": json.dumps({"wei": 10**20})}}
    messages = [*CHAT, {"role": "assistant", "tool_calls": [call]}]
    assert chatted(client, messages).json()["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("depth", [300, 950])
def test_the_arguments_of_a_call_keep_to_the_limits_on_json(client, depth):
    call = {"id": "1", "function": {"name": "pay", "arguments": "[" * depth + "]" * depth}}
    refused = chatted(client, [*CHAT, {"role": "assistant", "tool_calls": [call]}])
    assert (refused.status_code, "deep" in refused.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("fields", "named"),
    [({"max_tokens": 500, "logit_bias": {"7": 100}}, '"max_tokens"'), ({"temperature": 1e-9}, '"temperature"')],
)
def test_a_callers_fault_is_a_400_however_late_it_shows(client, fields, named):
    refused = chatted(client, **fields)
    assert (refused.status_code, named in refused.json()["error"]["message"]) == (400, True)


def test_a_script_may_give_values_that_json_lacks(llama, tmp_path):
    with Client(models.with_script(tmp_path, OWN_VALUES, llama), engine="torch") as client:
        assert client.invoke({"inputs": "Hi"}).json() == [{"generated_text": "Hi&&&"}]


def test_a_chat_has_no_empty_chunks_while_a_hook_holds_text_back(llama):
    with Client(llama, models.EXAMPLES / "redaction" / "code", engine="torch") as client:
        chunks = chatted(client, logit_bias={AMPERSAND: 100}, max_tokens=3, stream=True).events()
    assert [chunk["choices"][0]["delta"]["content"] for chunk in chunks] == ["&&&"]


def test_a_temperature_of_0_never_samples(client):
    options = {"temperature": 0, "max_tokens": 8}
    sampled, greedy = (chatted(client, **options, do_sample=one).json()["choices"] for one in (True, False))
    assert sampled == greedy


def test_a_top_k_of_minus_one_switches_the_models_own_off(tmp_path):
    folder = models.tiny_writer("LlamaForCausalLM", tmp_path, hidden_size=8)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with Client(folder, engine="torch") as client:
        answers = [chatted(client, n=2, seed=0, **fields).json()["choices"] for fields in ({}, {"top_k": -1})]
    assert [first["message"] == second["message"] for first, second in answers] == [True, False]


@pytest.mark.parametrize("more", [{}, {"clean_up_tokenization_spaces": True}, {"num_return_sequences": 2}])
def test_a_stop_token_is_left_out_whoever_decodes(client, more):
    parameters = ONLY_AMPERSANDS | {"stop_token_ids": [AMPERSAND], "details": False, "do_sample": True} | more
    assert {one["generated_text"] for one in client.invoke({"inputs": "Hi", "parameters": parameters}).json()} == {"Hi"}


def test_spaces_are_cleaned_up_only_for_who_asks(client):
    spaced_commas = {"sequence_bias": [[[837], 100.0]], "max_new_tokens": 2}
    for cleans, text in ((True, "Well,,"), (False, "Well , ,")):
        parameters = spaced_commas | {"clean_up_tokenization_spaces": cleans}
        assert client.invoke({"inputs": "Well", "parameters": parameters}).json()[0]["generated_text"] == text


def test_a_stream_keeps_special_tokens_if_asked(client):
    parameters = {"sequence_bias": [[[END], 100.0]], "skip_special_tokens": False}
    (event,) = client.invoke({"inputs": "Hi", "parameters": parameters, "stream": True}).events()
    assert event["generated_text"] == "<|endoftext|>"


def test_a_grammar_goes_with_stop_tokens_that_are_special(client):
    options = {"guided_choice": ["a&b"], "max_tokens": 9}
    assert chatted(client, **options, stop_token_ids=[END]).json()["choices"][0]["message"]["content"] == "a&b"
    assert chatted(client, **options, stop_token_ids=[AMPERSAND]).status_code == 400


def test_bad_words_add_to_those_of_a_script(llama, tmp_path):
    script = "from transformers import pipeline\n"
    script += "def load_fn(folder): return pipeline('text-generation', folder, bad_words_ids=[[5]])"
    with Client(models.with_script(tmp_path, script, llama), engine="torch") as client:
        answer = chatted(client, logit_bias={AMPERSAND: 100}, bad_words=["cat"], temperature=0).json()
    assert "&" not in answer["choices"][0]["message"]["content"]


@pytest.mark.skipif(not hasattr(transformers.PreTrainedTokenizerBase, "get_response_parser"), reason="transformers 4")
def test_a_response_template_leaves_no_part_of_the_end_token_in_the_text(tmp_path):
    call = {"open": "@", "close": "<|end|>", "content": "json", "repeats": True}
    template = {"start_anchor": "assistant:", "fields": {"tool_calls": call, "content": {"close": "<|end|>"}}}
    with scripted.speaker(tmp_path, response_template=template) as model:
        create = model.says("Hi<|end|>", '@{"name": "f", "arguments": {}}<|end|>').chat.completions.create
        assert create(model="any", messages=CHAT, stop="end").choices[0].message.content == "Hi"
        called = create(model="any", messages=CHAT, tools=[{"type": "function", "function": {"name": "f"}}])
        assert [call.function.name for call in called.choices[0].message.tool_calls] == ["f"]


def test_a_refusal_names_the_field_that_was_sent(tmp_path):
    script = "def load_fn(folder): return 1\ndef predict_fn(data, model): return 'Hi'"
    with Client(models.with_script(tmp_path, script)) as client:
        assert chatted(client, reasoning_effort="low").json()["error"]["message"].startswith('"reasoning_effort"')


def test_a_model_that_reads_pictures_goes_on_with_a_message(tmp_path):
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = layers | {"model_type": "llama", "vocab_size": 30522}
    seeing = layers | {"model_type": "clip_vision_model", "image_size": 32, "patch_size": 16}
    config = transformers.LlavaConfig(text_config=text, vision_config=seeing, image_token_index=103)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    images, words = transformers.CLIPImageProcessor(size=32, crop_size=32), models.tokenizer()
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    template = "{% for one in messages %}{% for p in one.content %}{{ p.text or '[MASK]' }} {% endfor %}{% endfor %}"
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "image_token": "[MASK]"}
    transformers.LlavaProcessor(images, words, 16, chat_template=template, **options).save_pretrained(tmp_path)
    Image.new("RGB", (32, 32)).save(picture := io.BytesIO(), "PNG")
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{in_base64(picture.getvalue())}"}}
    messages = [{"role": "user", "content": [part]}, {"role": "assistant", "content": "harbour harbour"}]
    with Client(tmp_path, engine="torch", task="image-text-to-text") as client:
        answer = chatted(client, messages, continue_final_message=True, temperature=0).json()
    written = answer["choices"][0]["message"]["content"]
    assert (bool(written), "harbour harbour" in written) == (True, False)
