"""Several models on one port, through LangChain, boto3, OpenAI's client and Hugging Face's."""

import json
import runpy

import boto3
import cohere
import huggingface_hub
import openai
import openapi_spec_validator
import pytest
from langchain_aws import SagemakerEndpoint
from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler
from langchain_huggingface import HuggingFaceEndpoint

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.models.specs import specs_for
from tests.support import models
from tests.support.servers import Server, run_cli
from tests.support.services import close_to

pytestmark = pytest.mark.slow

EXAMPLE = models.EXAMPLES / "rag"
PAGE = "https://app.example"
RANKING = {"query": "Who makes honey?", "texts": ["The ferry is late.", "Bees make honey."]}
GREEDY = {"max_new_tokens": 4, "do_sample": False, "return_full_text": False}


@pytest.fixture(scope="module")
def server_kind(one_server_kind):
    return one_server_kind


@pytest.fixture(scope="module")
def server(server_kind, tmp_path_factory):
    """The example's models, but for a tiny one that chats. Two are in a file, and one is an argument."""
    folder = tmp_path_factory.mktemp("several")
    models.tiny_writer("LlamaForCausalLM", folder / "writer", max_position_embeddings=1024)
    (folder / "models.yaml").write_text((EXAMPLE / "models.yaml").read_text().partition("chat:")[0])
    flags = ["--models", folder / "models.yaml", "--server", server_kind, "--engine", "torch", "--allow-origins", PAGE]
    with Server(f"chat={folder / 'writer'},batch_size=4", *flags) as server:
        yield server


def invoke(server, name, inputs, **parameters):
    return server.client.post(f"/models/{name}/invoke", json={"inputs": inputs, "parameters": parameters}).json()


def test_the_example(server):
    assert [one.name for one in specs_for([], Settings(models=str(EXAMPLE / "models.yaml")))] == [
        "embed",
        "rerank",
        "chat",
    ]
    question, note = "When does the last ferry leave?", "The last ferry leaves the harbour at 22:15."
    example = runpy.run_path(str(EXAMPLE / "answer.py"))
    found = example["retrieve"](server.url, example["index"](server.url, example["NOTES"]), question)
    assert (found[0], len(found)) == (note, 2)
    assert example["answer"](server.url, found, question).source in found


def test_langchains_classes_for_hugging_face_and_sagemaker(server):
    class AsJson(LLMContentHandler):
        content_type = accepts = "application/json"

        def transform_input(self, prompt, model_kwargs):
            return json.dumps({"inputs": prompt, "parameters": GREEDY}).encode()

        def transform_output(self, output):
            return json.load(output)[0]["generated_text"]

    expected = invoke(server, "chat", "Once", **GREEDY)[0]["generated_text"]
    options = {"max_new_tokens": 4, "temperature": 0, "top_p": None, "typical_p": None}
    hosted = HuggingFaceEndpoint(endpoint_url=f"{server.url}/models/chat", **options)
    runtime = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    deployed = SagemakerEndpoint(endpoint_name="chat", client=runtime, content_handler=AsJson())
    assert hosted.invoke("Once") == "".join(hosted.stream("Once")) == deployed.invoke("Once") == expected


def test_each_way_of_choosing_reaches_the_same_model(server):
    expected = close_to(invoke(server, "embed", ["Bees."])["embeddings"])
    runtime = boto3.client("sagemaker-runtime", endpoint_url=server.url)
    for target in ("embed", "embed.tar.gz"):
        reply = runtime.invoke_endpoint(EndpointName="any", TargetModel=target, Body='{"inputs": ["Bees."]}')
        assert json.load(reply["Body"])["embeddings"] == expected
    for base, name in [("/v1", "embed"), ("/models/embed/v1", "any")]:
        client = openai.OpenAI(base_url=server.url + base, api_key="none", max_retries=0)
        assert [one.embedding for one in client.embeddings.create(model=name, input="Bees.").data] == expected
    theirs = huggingface_hub.InferenceClient(f"{server.url}/models/embed", token="none")
    assert theirs.feature_extraction(["Bees."]).tolist() == expected
    assert server.client.post("/embed", json={"inputs": "Bees."}).json() == expected
    assert server.client.post("/rerank", json=RANKING).json()[0]["index"] == 1


def test_no_model_is_guessed_and_none_is_added(server):
    for path in ("/invocations", "/", "/tokenize", "/v1/chat/completions", "/models/other/embed"):
        call = {"messages": [{"role": "user", "content": "a"}]} if "chat" in path else {"inputs": "a"}
        reply = server.client.post(path, json=call | {"model": "gpt"})
        assert (reply.status_code, "chat, embed, rerank" in reply.text) == (404, True)
    assert server.client.post("/models/chat/embed", json={"inputs": "a"}).json()["error_type"] == "Backend"
    assert server.client.post("/models", json={"model_name": "a", "url": models.EMBEDDINGS}).status_code == 404
    assert server.client.delete("/models/chat").status_code == 405


def test_the_server_says_what_it_serves(server, server_kind):
    version = run_cli("--version").stdout.split()[1]
    assert server.client.get("/info").json() == {
        "version": version,
        "server": server_kind,
        "models": ["chat", "embed", "rerank"],
    }
    info = server.client.get("/models/embed/info").json()
    expected = {
        "model_id": models.EMBEDDINGS,
        "revision": "main",
        "model_sha": models.from_hub(models.EMBEDDINGS).name,
        "task": "sentence-embeddings",
        "engine": "torch",
        "precision": "fp32",
        "max_input_length": 256,
        "steps": dict.fromkeys(["load", "preprocess", "predict", "postprocess"], "default"),
    }
    assert {name: info[name] for name in expected} == expected
    chat = server.client.get("/models/chat/info").json()
    assert (info["limits"]["batch_size"], chat["limits"]["batch_size"], chat["model_sha"]) == (32, 4, None)
    assert [server.client.get(path).status_code for path in ("/health", "/models/chat/health")] == [200, 200]
    document = server.client.get("/openapi.json").json()
    openapi_spec_validator.validate(document)
    assert {path for path in document["paths"] if path.startswith("/models/rerank/")} == {
        f"/models/rerank/{route}"
        for route in ("invocations", "rerank", "v1/rerank", "v2/rerank", "predict", "tokenize")
    }


def test_only_the_origins_that_are_named_are_allowed(server):
    def allowed(origin):
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "content-type",
        }
        replies = (
            server.client.options("/embed", headers=asking),
            server.client.get("/info", headers={"Origin": origin}),
        )
        return [reply.headers.get("access-control-allow-origin") for reply in replies]

    assert (allowed(PAGE), allowed("https://other.example")) == ([PAGE, PAGE], [None, None])


def test_one_model_that_cannot_load_stops_all(tmp_path):
    good = models.with_script(tmp_path / "good", "def load_fn(model_dir): return str")
    with pytest.raises(AssertionError, match="Error: bad: There is no folder"), Server(f"good={good}", "bad=./absent"):
        pass


def test_coheres_clients_and_the_same_bodies_on_invocations(server):
    ranks = server.client.post("/rerank", json=RANKING | {"model": "rerank"}).json()
    expected = close_to([{"index": one["index"], "relevance_score": one["score"]} for one in ranks], 1e-6)
    call = {"query": RANKING["query"], "documents": RANKING["texts"]}
    for kind in (cohere.Client, cohere.ClientV2):
        client = kind("any", base_url=server.url, httpx_client=server.client)
        assert [one.dict(exclude_none=True) for one in client.rerank(model="rerank", **call).results] == expected
        with pytest.raises(cohere.NotFoundError, match="Loaded: "):
            client.rerank(model="rerank-v3.5", **call)
        with pytest.raises(cohere.BadRequestError, match="needs a cross-encoder"):
            client.rerank(model="embed", **call)

    def invocation(model, body):
        return server.invoke(body, headers={"x-amzn-sagemaker-target-model": model}).json()

    assert invocation("rerank", call | {"return_documents": False})["results"] == expected
    assert invocation("rerank", RANKING) == close_to(ranks, 1e-6)
    tokens = server.client.post("/embed_all", json={"inputs": "Bees."}).json()
    assert invocation("embed", {"inputs": ["Bees."], "output_value": "token_embeddings"}) == {"embeddings": tokens}
