import json
import re
import shutil
import subprocess
import sys
from functools import partial
from typing import Literal

import boto3
import huggingface_hub
import openai
import pydantic
import pytest

from tests.support import models
from tests.support.generation import events_of
from tests.support.media import in_base64, tone
from tests.support.servers import Server, eventually, run_cli
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
COUNTING = [{"role": "user", "content": "1, 2, 3,"}]
COUNT = {"model": "any", "max_tokens": 6, "temperature": 0}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def server_kind(one_server_kind):
    return one_server_kind


@pytest.fixture(scope="module")
def embedder():
    with Server(models.EMBEDDINGS) as server:
        yield server


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = shutil.copytree(models.from_hub(models.GENERATION), tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def writer(server_kind, chat_model):
    with Server(chat_model, "--server", server_kind) as server:
        yield server


def test_embeddings(embedder):
    client, texts = client_of(embedder), ["Bees.", "Honey is sweet."]
    expected = close_to(embedder.invoke({"inputs": texts}).json()["embeddings"])
    for form in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="any", input=texts, **form)
        assert ([one.embedding for one in answer.data], answer.usage.prompt_tokens) == (expected, 10)
    short = client.embeddings.create(model="any", input="Bees.", dimensions=8).data[0].embedding
    assert (len(short), sum(x * x for x in short)) == (8, pytest.approx(1))
    assert [model.id for model in client.models.list()] == [client.models.retrieve("model").id]


def test_completions_whole_and_streamed(writer):
    client, parameters = client_of(writer), {"max_new_tokens": 6, "do_sample": False, "return_full_text": False}
    expected = writer.invoke({"inputs": "1, 2, 3,", "parameters": parameters}).json()[0]["generated_text"]
    whole = client.completions.create(prompt="1, 2, 3,", n=2, **COUNT)
    assert [(one.text, one.finish_reason) for one in whole.choices] == [(expected, "length")] * 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (6, 12)
    chunks = list(client.completions.create(prompt="1, 2, 3,", stream=True, stop=[", 6"], **COUNT))
    assert ("".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason) == (
        " 4, 5",
        "stop",
    )


def test_chat_whole_and_streamed(writer):
    create, messages = (
        client_of(writer).chat.completions.create,
        [{"role": "user", "content": [{"type": "text", "text": "1, 2, 3,"}]}],
    )
    assert create(messages=messages, **COUNT).choices[0].message.content == " 4, 5, 6,"
    *chunks, last = create(messages=messages, stream=True, stream_options={"include_usage": True}, **COUNT)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " 4, 5, 6,"
    assert (chunks[0].choices[0].delta.role, last.usage.total_tokens) == ("assistant", 12)
    with pytest.raises(openai.BadRequestError, match="1024 tokens"):
        create(messages=[{"role": "user", "content": "word " * 1100}], stream=True, **COUNT)
    with pytest.raises(openai.BadRequestError, match="tools"):
        create(messages=messages, tools=[{"type": "function"}], **COUNT)


def test_chat_options(writer):
    create = client_of(writer).chat.completions.create
    answer = create(messages=COUNTING, logprobs=True, top_logprobs=2, **COUNT).choices[0]
    assert "".join(one.token for one in answer.logprobs.content) == answer.message.content
    assert all(
        one.logprob == one.top_logprobs[0].logprob > one.top_logprobs[1].logprob for one in answer.logprobs.content
    )
    legacy = client_of(writer).completions.create(prompt="1, 2, 3,", logprobs=0, **COUNT).choices[0].logprobs
    assert (legacy.token_logprobs, legacy.text_offset[:3]) == (
        close_to([one.logprob for one in answer.logprobs.content]),
        [0, 2, 3],
    )

    longer = COUNT | {"max_tokens": 20}
    penalised = create(messages=COUNTING, frequency_penalty=2, presence_penalty=2, **longer).choices[0].message.content
    assert penalised.count(",") < 5 < create(messages=COUNTING, **longer).choices[0].message.content.count(",")
    assert create(messages=COUNTING, logit_bias={"0": 100}, **COUNT).choices[0].message.content == "!" * 6

    sampled = COUNT | {"temperature": 2, "seed": -2, "n": 3}
    texts = [choice.message.content for choice in create(messages=COUNTING, **sampled).choices]
    choices = [chunk.choices[0] for chunk in create(messages=COUNTING, stream=True, **sampled)]
    assert ["".join(one.delta.content for one in choices if one.index == n) for n in range(3)] == texts
    assert len(set(texts)) == 3


def test_without_max_tokens_an_answer_fills_the_context(writer):
    long = [{"role": "user", "content": "1, 2, 3, " * 165}]
    answer = client_of(writer).chat.completions.create(
        model="any", messages=long, temperature=0, logit_bias={"50256": -100}
    )
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 1025)


class Tide(pydantic.BaseModel):
    direction: Literal["ebb", "flood"]
    is_safe: bool


def test_json_and_tools(writer):
    completions, options = client_of(writer).chat.completions, COUNT | {"max_tokens": 80}
    assert isinstance(
        completions.parse(messages=COUNTING, response_format=Tide, **options).choices[0].message.parsed, Tide
    )
    closing = {"92": 100}  # the brace, which a model this small would never reach
    answer = completions.create(
        messages=COUNTING, response_format={"type": "json_object"}, logit_bias=closing, **options
    )
    assert isinstance(json.loads(answer.choices[0].message.content), dict)

    tools = [openai.pydantic_function_tool(Tide, name=name) for name in ("log", "warn")]
    named = {"type": "function", "function": {"name": "warn"}}
    choice = completions.parse(messages=COUNTING, tools=tools, tool_choice=named, **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, type(call.function.parsed_arguments)) == (
        "tool_calls",
        "warn",
        Tide,
    )
    with completions.stream(messages=COUNTING, tools=tools, tool_choice="required", **options) as stream:
        assert type(stream.get_final_completion().choices[0].message.tool_calls[0].function.parsed_arguments) is Tide

    result = {"role": "tool", "tool_call_id": call.id, "content": "1, 2, 3,"}
    again = completions.create(messages=[*COUNTING, choice.message, result], tools=tools, **COUNT).choices[0]
    assert (again.message.tool_calls, again.finish_reason) == (None, "length")


def test_a_chat_call_on_invocations(writer):
    runtime = boto3.client("sagemaker-runtime", endpoint_url=writer.url)
    body, asked = (
        {"messages": COUNTING, "max_tokens": 6, "temperature": 0},
        {"EndpointName": "any", "ContentType": "application/json"},
    )
    whole = json.load(runtime.invoke_endpoint(Body=json.dumps(body), **asked)["Body"])
    assert whole["choices"] == writer.invoke(body).json()["choices"]
    assert whole["choices"][0]["message"] == {"role": "assistant", "content": " 4, 5, 6,"}
    stream = runtime.invoke_endpoint_with_response_stream(Body=json.dumps(body | {"stream": True}), **asked)["Body"]
    *lines, last = b"".join(event["PayloadPart"]["Bytes"] for event in stream).split(b"\n\n")[:-1]
    assert "".join(json.loads(line[6:])["choices"][0]["delta"]["content"] for line in lines) == " 4, 5, 6,"
    assert last == b"data: [DONE]"
    assert "max_tokens" in writer.invoke(body | {"max_tokens": 0}).json()["message"]


def test_hugging_faces_client(writer):
    client, options = huggingface_hub.InferenceClient(writer.url, token="none"), {"max_new_tokens": 6}
    assert client.text_generation("1, 2, 3,", **options) == " 4, 5, 6,"
    assert "".join(client.text_generation("1, 2, 3,", stream=True, temperature=0, **options)) == " 4, 5, 6,"
    answer = client.text_generation(
        "1, 2, 3,", details=True, return_full_text=True, stop=["5"], watermark=False, **options
    )
    assert (answer.generated_text, answer.details.finish_reason) == ("1, 2, 3, 4, 5", "stop_sequence")
    *_, last = client.text_generation("1, 2, 3,", details=True, stream=True, truncate=4, **options)
    assert (last.details.input_length, last.details.generated_tokens) == (4, 6)
    chunks = client.chat_completion(COUNTING, max_tokens=6, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == " 4, 5, 6,"

    body = {"inputs": "1, 2, 3,", "parameters": options}
    assert writer.client.post("/generate", json=body).json() == {"generated_text": " 4, 5, 6,"}
    assert events_of(writer.client.post("/generate_stream", json=body).content)[-1]["generated_text"] == " 4, 5, 6,"
    refusal = writer.client.post("/generate", json=body | {"parameters": {"watermark": True}})
    assert (refusal.status_code, refusal.json()["error_type"]) == (400, "validation")


def test_streams_run_side_by_side_and_are_metered(writer):
    create, names = client_of(writer).chat.completions.create, ("prompt_tokens_total", "generated_tokens_total")
    with create(messages=COUNTING, stream=True, logit_bias={"50256": -100}, **COUNT | {"max_tokens": 1000}) as long:
        next(long)
        written = writer.metric(names[1])
        assert create(messages=COUNTING, **COUNT).choices[0].message.content == " 4, 5, 6,"
    eventually(lambda: writer.metric(names[1]) > written + 6)
    assert writer.metric(names[1]) < written + 500

    names += ("first_token_seconds_count", "between_tokens_seconds_count")
    before = list(map(writer.metric, names))
    body = json.dumps({"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 5, "do_sample": False}})
    printed = run_cli("bench", writer.url, body, "--clients", 2, "--requests", 3).stdout
    assert [writer.metric(name) - old for name, old in zip(names, before, strict=True)] == [24, 20, 4, 4]
    assert "First token ms" in printed
    assert all(float(figure) > 0 for figure in printed.splitlines()[-1].split())


def test_a_call_of_the_models_own_accord(serve, chat_model, tmp_path):
    script = """
    import json, re
    def preprocess_fn(body):
        data = json.loads(body)
        if "messages" in data:
            return {"inputs": "1, 2, 3,", "parameters": {"max_new_tokens": 1, "do_sample": False}}
        call = '<tool_call>{"name": "log", "arguments": {"direction": "up"}}</tool_call>'
        data["parameters"].setdefault("grammar", {"type": "regex", "value": re.escape(call * 2)})
        return data
    """
    server = serve(models.with_script(tmp_path, script, chat_model), "--workers", 1)
    create, strict = client_of(server).chat.completions.create, openai.pydantic_function_tool(Tide, name="log")
    loose = {"type": "function", "function": {"name": "log"}}
    calls = [
        create(messages=COUNTING, tools=[one], **COUNT | {"max_tokens": 200}).choices[0].message.tool_calls
        for one in (loose, strict)
    ]
    assert [json.loads(call.function.arguments) for call in calls[0]] == [{"direction": "up"}] * 2
    assert [type(Tide.model_validate_json(call.function.arguments)) for call in calls[1]] == [Tide] * 2
    # Such a body is the script's own to read, unless it says otherwise.
    assert server.invoke({"messages": COUNTING}).json() == [{"generated_text": "1, 2, 3, 4"}]


def test_transcriptions():
    with Server(models.SPEECH, "--workers", 1) as server:
        audio, recording = client_of(server).audio, ("tone.wav", tone(2))
        create = partial(audio.transcriptions.create, model="any", file=recording, language="en")
        text = server.invoke({"inputs": in_base64(tone(2)), "parameters": {"language": "en"}}).json()["text"].strip()
        assert (create().text, create(response_format="text")) == (text, text + "\n")
        verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"])
        assert (verbose.duration, verbose.language, verbose.segments[0].start) == (2, "english", 0)
        assert verbose.words
        said = verbose.segments[0].text.strip()
        assert re.match(
            rf"1\n00:00:00,000 --> 00:00:\d\d,\d{{3}}\n{re.escape(said)}\n\n", create(response_format="srt")
        )
        assert create(response_format="vtt").startswith("WEBVTT\n\n00:00:00.000 --> ")
        assert isinstance(audio.translations.create(model="any", file=recording, prompt="Bells.").text, str)
        for wrong, named in [({"language": "elvish"}, "language"), ({"file": ("a.wav", b"no sound")}, "audio")]:
            with pytest.raises(openai.BadRequestError, match=named):
                create(**wrong)


def test_hooks_answer_chat_too(serve, tmp_path):
    script = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return data['inputs'][-1]['content'].upper()"
    client = client_of(serve(models.with_script(tmp_path, script), "--workers", 1))
    answer = client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi. there"}], stop=".")
    assert answer.choices[0].message.content == "HI"


def test_the_example(embedder, writer):
    printed = subprocess.check_output(
        [sys.executable, models.EXAMPLES / "openai/client.py", embedder.url, writer.url], text=True
    )
    assert printed.startswith("384 dimensions\n")
    assert len(printed) > 30
