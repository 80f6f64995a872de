import shutil
import subprocess
import sys

import openai
import pytest

from tests.support import models
from tests.support.servers import Server
from tests.support.services import close_to

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
COUNT = {"model": "any", "max_tokens": 6, "temperature": 0}


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def embedder():
    with Server(models.EMBEDDINGS) as server:
        yield server


@pytest.fixture(scope="module")
def writer(server_kind, tmp_path_factory):
    folder = shutil.copytree(models.from_hub(models.GENERATION), tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with Server(folder, "--server", server_kind) as server:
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
