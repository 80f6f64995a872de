"""Requests choose among a model's adapters, and get peft's answer for theirs, with or without a script."""

import gc
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.backends.onnx import OnnxRuntimeSession
from sagemaker_hf_inference.models import hub
from sagemaker_hf_inference.server.calls import Call
from sagemaker_hf_inference.testing import Client
from tests.support import loras, models, reference
from tests.support.commands import ECHO, Commands, column_of
from tests.support.faulty_folders import edit_json
from tests.support.generation import GREEDY, bodies
from tests.support.services import close_to, request

pytestmark = pytest.mark.slow

TEXTS = ["The ferry was late again.", "Lovely soup!", "I was charged twice for the one ticket that I bought."]
HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
NAMES = [None, "topics", "tone", "wide"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.tiny(
        "DistilBertForSequenceClassification", base := tmp_path_factory.mktemp("base"), id2label={0: "no", 1: "yes"}
    )
    models.save_tokenizer(base, models.SENTIMENT)  # which makes no token types, as DistilBERT takes none
    usual = {"task_type": "SEQ_CLS", "target_modules": ["q_lin", "v_lin"]}
    loras.train(base, base / "adapters/topics", 1, ["billing", "travel", "food"], **usual)
    loras.train(base, base / "adapters/tone", 2, r=2, **usual)
    loras.train(base, base / "adapters/wide", 3, list("abcdef"), r=16, task_type="SEQ_CLS", target_modules="all-linear")
    return base


@pytest.fixture(scope="module")
def expected(folder):
    """By adapter, the scores of each text."""
    adapters = {name: name and folder / "adapters" / name for name in NAMES}
    return {
        name: close_to(loras.answers_of(folder, one, "text-classification", TEXTS, top_k=None))
        for name, one in adapters.items()
    }


def asking(text, name, **parameters):
    return {"inputs": text, "parameters": {"top_k": None, "adapter_id": name, **parameters}}


def crowd_of(service):
    """Every adapter for every text, at once."""
    asked = [request(asking(text, name)) for text in TEXTS for name in NAMES]
    answers = bodies(service.handle(asked))
    return {name: answers[place :: len(NAMES)] for place, name in enumerate(NAMES)}


def without_adapters(folder, place):
    place.mkdir(exist_ok=True)
    for file in filter(Path.is_file, folder.iterdir()):
        (place / file.name).symlink_to(file)
    return place


@pytest.mark.both_transformers
@pytest.mark.parametrize("environ", [{}, ON_TORCH], ids=["compiled", "torch"])
def test_a_crowd_shares_one_forward_pass(load, folder, expected, environ, monkeypatch):
    service, passes, run = load(folder, **environ), [], OnnxRuntimeSession.run
    monkeypatch.setattr(OnnxRuntimeSession, "run", lambda *given: passes.append(1) or run(*given))
    assert crowd_of(service) == expected
    assert len(passes) == (0 if environ else 1)
    assert not selection.under_way


def test_on_a_gpu(gpu, load, folder, expected):
    service = load(folder, has_gpu=True)
    assert service.description.engine.startswith("cuda-graphs")
    assert crowd_of(service) == expected
    assert service.ask(TEXTS[0], top_k=None) == expected[None][0]


def test_each_way_to_choose(load, folder, expected):
    service, plain = load(folder), {"inputs": TEXTS[0], "parameters": {"top_k": None}}
    in_query = request(TEXTS[0], "text/plain")
    in_query.query = "adapter_id=topics&top_k=null"
    ways = [
        request(plain, x_amzn_sagemaker_adapter_identifier="topics"),
        request(asking(TEXTS[0], "topics"), x_amzn_sagemaker_adapter_identifier="topics"),
        request(plain | {"adapter_id": "topics"}),
        request(plain, x_amzn_sagemaker_custom_attributes="tenant=7;adapter_id=topics"),
        in_query,
    ]
    assert bodies(service.handle(ways)) == [expected["topics"][0]] * len(ways)
    lines = service.send("\n".join(json.dumps(asking(TEXTS[1], name)) for name in NAMES), "application/jsonlines")
    assert list(map(json.loads, lines.body.splitlines())) == [expected[name][1] for name in NAMES]

    wrong = [asking("a", "nobody"), asking("a", ["tone"]), asking("a", "tone") | {"adapter_id": "wide"}]
    responses = service.handle([*map(request, wrong), request(asking(TEXTS[0], "tone"))])
    assert [one.status for one in responses] == [404, 400, 400, 200]
    assert service.send(asking("a", "tone"), x_amzn_sagemaker_adapter_identifier="wide").status == 400


def test_a_model_without_adapters_passes_no_choice_over(load, folder, tmp_path):
    service = load(without_adapters(folder, tmp_path), **ON_TORCH)
    assert service.send(asking("a", "tone")).status == 404
    assert service.send({"inputs": "a"}, x_amzn_sagemaker_adapter_identifier="tone").status == 404
    assert service.send(asking("a", None)).status == 200


def test_a_base_with_no_head_takes_its_task_from_the_adapters(load, tmp_path):
    models.tiny("DistilBertForMaskedLM", tmp_path)
    kind, tags = "DistilBertForTokenClassification", {"people": ["O", "B-PER"], "places": ["O", "B-LOC", "I-LOC"]}
    for seed, (name, labels) in enumerate(tags.items()):
        options = {"task_type": "TOKEN_CLS", "target_modules": ["v_lin"], "class_name": kind}
        loras.train(tmp_path, tmp_path / "adapters" / name, seed, labels, **options)
    service = load(tmp_path)
    asked = [request({"inputs": TEXTS[0], "parameters": {"adapter_id": name, "ignore_labels": []}}) for name in tags]
    for name, answer in zip(tags, bodies(service.handle(asked)), strict=True):
        (right,) = loras.answers_of(tmp_path, tmp_path / "adapters" / name, "ner", TEXTS[:1], kind, ignore_labels=[])
        assert answer == close_to(right)
    assert "no trained head" in service.refusal(TEXTS[0])

    loras.train(tmp_path, tmp_path / "adapters/headless", target_modules=["v_lin"], class_name=kind)
    with pytest.raises(StartupError, match=r"'headless' is refused: it lacks classifier\."):
        load(tmp_path, HF_TASK="ner")


def test_embeddings_in_int8_keep_its_promise(tmp_path):
    base, unseen = models.from_hub(models.EMBEDDINGS), [*TEXTS, "ok", "Wo ist der Bahnhof?"]
    adapter = loras.train(base, tmp_path / "legal", by=0.02, lora_alpha=32, target_modules="all-linear")

    def embed():
        import peft
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(base))
        plain = model.encode(unseen)
        peft.PeftModel.from_pretrained(model[0].auto_model, str(adapter))
        return plain, model.encode(unseen)

    plain, adapted = map(torch.tensor, reference.run(embed))
    assert torch.cosine_similarity(plain, adapted).min() < 0.95
    with Client(base, precision="int8", engine="onnx", model_store=tmp_path) as client:
        added = client.request("POST", "/adapters", {"name": "legal", "src": "legal"}).json()
        assert added["adapter"]["engine"] == "onnx, int8"
        for name, right in [("legal", adapted), ("model", plain)]:
            reply = client.request("POST", "/v1/embeddings", {"model": name, "input": unseen}).json()
            vectors = torch.tensor([one["embedding"] for one in reply["data"]])
            assert reply["model"] == name and torch.cosine_similarity(vectors, right).min() >= 0.98
        assert client.request("POST", "/v1/embeddings", {"model": "removed", "input": "a"}).status_code == 404
        for body in ({"model": "legal"}, {"parameters": {"adapter_id": "legal"}}):
            vectors = torch.tensor(client.request("POST", "/embed", {"inputs": unseen} | body).json())
            assert torch.cosine_similarity(vectors, adapted).min() >= 0.98

        shutil.copytree(base / "1_Pooling", adapter / "1_Pooling")
        shutil.copy(base / "modules.json", adapter)
        assert client.request("POST", "/adapters", {"name": "same", "src": "legal"}).status_code == 200
        edit_json(adapter / "1_Pooling/config.json", pooling_mode_cls_token=True)
        assert "other pooling" in client.request("POST", "/adapters", {"name": "other", "src": "legal"}).text


# Scripts

LOAD = """
    import asyncio, functools, json, threading, torch
    from concurrent.futures import ThreadPoolExecutor
    from transformers import AutoModelForSequenceClassification, AutoTokenizer
    def load():
        return AutoModelForSequenceClassification.from_pretrained("."), AutoTokenizer.from_pretrained(".")
    def scores(text, model, tokenizer):
        with torch.no_grad():
            row = model(**tokenizer([text, "a " * 20], padding=True, return_tensors="pt")).logits[0].softmax(-1)
        named = [{"label": model.config.id2label[n], "score": one} for n, one in enumerate(row.tolist())]
        return sorted(named, key=lambda one: -one["score"])
"""
AT_IMPORT = f"{LOAD}\n    PAIR = load()\n"
SCRIPTS = {
    "passes parameters on": """
    def input_fn(body, content_type): return json.loads(body)
    def predict_fn(data, model): return model(data["inputs"], **data["parameters"])
    import json
    """,
    "returns a pipeline": """
    def load_fn(model_dir): return __import__("transformers").pipeline("text-classification", model_dir)
    """,
    "transform_fn": f"""{AT_IMPORT}
    def transform_fn(model, body, content_type, accept):
        assert json.loads(body)["parameters"] == {{"top_k": None}}
        return scores(json.loads(body)["inputs"], *PAIR)
    """,
    "lazy": f"""{LOAD}
    load = functools.cache(load)
    def predict_fn(data, model): return scores(data["inputs"], *load())
    """,
    "batch": f"""{AT_IMPORT}
    def predict_batch_fn(batch, model): return [scores(data["inputs"], *PAIR) for data in batch]
    """,
    "overlapped": f"""{AT_IMPORT}
    BATCH_HOOKS = True
    def predict_fn(data, model): return scores(data["inputs"], *PAIR)
    """,
    "a pool of threads": f"""{AT_IMPORT}
    POOL = ThreadPoolExecutor(1)
    def predict_fn(data, model): return POOL.submit(scores, data["inputs"], *PAIR).result()
    """,
    "async": f"""{AT_IMPORT}
    BATCH_HOOKS = True
    async def predict_fn(data, model):
        await asyncio.sleep(0.01)
        first = await asyncio.to_thread(scores, data["inputs"], *PAIR)
        second = scores(data["inputs"], *PAIR)
        assert abs(first[0]["score"] - second[0]["score"]) < 1e-4
        return second
    """,
}


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_needs_no_change(folder, expected, tmp_path, script):
    with Client(models.with_script(tmp_path, SCRIPTS[script], folder)) as client:
        answers = client.invoke_together([asking(text, name) for text in TEXTS for name in NAMES[::-1]])
        assert [one.json() for one in answers] == [expected[name][n] for n in range(3) for name in NAMES[::-1]]
        assert script == "lazy" or client.request("GET", "/info").json()["engine"] == "onnx"


def test_a_thread_that_belongs_to_no_request_is_never_given_a_wrong_adapter(folder, expected, tmp_path):
    script = f"""{AT_IMPORT}
    import queue
    from concurrent.futures import Future
    JOBS = queue.Queue()
    def work():
        while job := JOBS.get():
            try: job[1].set_result(scores(job[0], *PAIR))
            except Exception as error: job[1].set_exception(error)
    threading.Thread(target=work, daemon=True).start()
    async def predict_fn(data, model):
        await asyncio.sleep(0.05)
        JOBS.put((data["inputs"], done := Future()))
        return await asyncio.wrap_future(done)
    """
    with Client(models.with_script(tmp_path, script, folder), engine="torch") as client:
        assert [client.invoke(asking(TEXTS[0], name)).json() for name in NAMES] == [expected[one][0] for one in NAMES]
        first, last = client.invoke_together([asking(TEXTS[0], name) for name in NAMES[:2]])
        assert first.status_code == 500 and "belongs to no request" in first.text
        assert last.status_code == 500 or last.json() == expected[NAMES[1]][0]
        client.script.JOBS.put(None)


def test_a_script_that_skips_the_adapter_must_say_so(load, folder, expected, tmp_path):
    script = f"""{AT_IMPORT}
    SEEN = {{}}
    def predict_fn(data, model, context):
        key = data["inputs"], context.adapter if "careful" in data else None
        if key not in SEEN: SEEN[key] = scores(data["inputs"], *PAIR)
        return SEEN[key]
    """
    service = load(models.with_script(tmp_path, script, folder), **ON_TORCH)
    assert [service.send(asking(TEXTS[0], name)).status for name in ("tone", "wide")] == [200, 500]
    careful = [request(asking(TEXTS[1], name) | {"careful": 1}) for name in NAMES * 2]
    assert bodies(service.handle(careful)) == [expected[name][1] for name in NAMES * 2]


def test_a_script_with_adapters_of_its_own_keeps_them(load, folder, tmp_path):
    script = """
    import os
    def load_fn(model_dir): return os.listdir(os.path.join(model_dir, "adapters"))
    def predict_fn(data, names): return data["parameters"]["adapter_id"] in names
    """
    assert load(models.with_script(tmp_path, script, folder)).ask("a", adapter_id="tone") is True


def test_an_adapter_goes_only_on_its_own_model(load, folder, expected, tmp_path):
    other = without_adapters(folder, tmp_path / "other")
    script = f"""{AT_IMPORT}
    OTHER = AutoModelForSequenceClassification.from_pretrained({str(other)!r})
    def predict_fn(data, model): return [scores(data["inputs"], one, PAIR[1]) for one in (PAIR[0], OTHER)]
    """
    service = load(models.with_script(tmp_path / "served", script, folder))
    assert service.ask(TEXTS[0], adapter_id="wide") == [expected["wide"][0], expected[None][0]]


# Adding and removing


@pytest.fixture
def store(folder, tmp_path):
    return shutil.copytree(folder / "adapters", tmp_path / "store")


def test_adding_replacing_and_removing(folder, expected, store, tmp_path):
    with Client(without_adapters(folder, tmp_path / "plain"), model_store=store) as client:
        send = client.request
        added = send("POST", "/adapters", {"name": "acme", "src": str(store / "topics")}).json()
        assert added["status"] == "Adapter acme registered"
        assert (added["adapter"]["rank"], added["adapter"]["labels"], added["adapter"]["engine"]) == (
            8,
            3,
            "onnx, fp32",
        )
        assert send("POST", "/adapters?name=team/b&src=tone&pin=true&preload=false").status_code == 200
        shutil.rmtree(store / "tone")
        assert client.invoke(asking(TEXTS[0], "team/b")).json() == expected["tone"][0]
        assert client.invoke(asking(TEXTS[0], None), headers={HEADER: "acme"}).json() == expected["topics"][0]
        assert send("POST", "/predict", {"inputs": TEXTS[0], "model": "acme"}).json() == expected["topics"][0]
        assert send("GET", "/adapters/team/b").json() == {"name": "team/b", "src": "tone", "pin": True}
        assert [one["name"] for one in send("GET", "/adapters").json()["adapters"]] == ["acme", "team/b"]
        listed = [(one["id"], one.get("parent")) for one in send("GET", "/v1/models").json()["data"]]
        assert listed == [("model", None), ("acme", "model"), ("team/b", "model")]
        assert send("GET", "/v1/models/acme").json()["parent"] == "model"
        assert 'adapter_requests_total{adapter="acme",model="model"} 2.0' in send("GET", "/metrics").text

        assert send("POST", "/models/model/adapters", {"name": "acme", "src": "wide"}).status_code == 200
        assert client.invoke(asking(TEXTS[0], "acme")).json() == expected["wide"][0]
        assert send("POST", "/adapters/acme/update", {"src": "topics"}).status_code == 200
        assert client.invoke(asking(TEXTS[0], "acme")).json() == expected["topics"][0]
        assert send("POST", "/adapters/absent/update", {"src": "topics"}).status_code == 404
        assert send("DELETE", "/adapters/acme").json() == {"status": "Adapter acme unregistered"}
        assert (client.invoke(asking("a", "acme")).status_code, send("DELETE", "/adapters/acme").status_code) == (
            404,
            404,
        )
        assert send("GET", "/info").json()["adapters"] == ["team/b"] and "acme" not in send("GET", "/metrics").text
        gc.collect()
        assert len(list(client._model.current.version.scratch.glob("adapter-*"))) == 1


def test_each_adapter_has_its_own_kind_of_scores(folder, store, tmp_path):
    edit_json(store / "topics/config.json", problem_type="multi_label_classification")
    with Client(folder, adapters=f"tags={store / 'topics'}") as client:
        logits = client.invoke(asking(TEXTS[0], "tags", function_to_apply="none")).json()
        right = close_to([one | {"score": torch.tensor(one["score"]).sigmoid().item()} for one in logits])
        assert client.invoke(asking(TEXTS[0], "tags")).json() == right
        assert client.request("POST", "/predict", {"inputs": TEXTS[0]}, headers={HEADER: "tags"}).json() == right


def test_the_least_recently_used_leaves_memory_unless_pinned(folder, expected, store, tmp_path):
    room = 2.5 * (store / "tone/adapter_model.safetensors").stat().st_size
    env = {"SAGEMAKER_HF_ADAPTER_CACHE_BYTES": int(room) - 5000}
    with Client(without_adapters(folder, tmp_path / "plain"), model_store=store, engine="torch", env=env) as client:

        def loads_for(*names):
            def count():
                return float(
                    client.request("GET", "/metrics").text.split('adapter_loads_total{model="model"}')[1].split()[0]
                )

            before = count()
            assert all(client.invoke(asking(TEXTS[0], name)).json() == expected["tone"][0] for name in names)
            return count() - before

        for name in "pab":
            assert (
                client.request("POST", "/adapters", {"name": name, "src": "tone", "pin": name == "p"}).status_code
                == 200
            )
        assert (loads_for("b", "b", "p"), loads_for("a", "b", "a", "a"), loads_for("p")) == (0, 3, 0)
        together = client.invoke_together([asking(TEXTS[0], name) for name in "pabab"])
        assert [one.json() for one in together] == [expected["tone"][0]] * 5
        assert "Pin fewer" in client.request("POST", "/adapters", {"name": "q", "src": "wide", "pin": True}).text


def _config(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def _weights(change):
    def edit(folder):
        file = folder / "adapter_model.safetensors"
        safetensors.torch.save_file(change(safetensors.torch.load(file.read_bytes())), file)

    return edit


def _link_outside(folder):
    (folder / "config.json").rename(outside := folder.parents[1] / "outside.json")
    (folder / "config.json").symlink_to(outside)


Q = "base_model.model.distilbert.transformer.layer.%d.attention.q_lin.lora_%s.weight"
FAULTS = [
    (_config(use_dora=True), "DoRA"),
    (_config(peft_type="IA3"), "of the kind IA3"),
    (_config(init_lora_weights="pissa"), "init_lora_weights=pissa"),
    (_config(use_next_years_trick=True), "use_next_years_trick"),
    (_config(r="eight"), '"r" must be a whole number'),
    (_config(r=4), "the base needs"),
    (_config(r=512), "SAGEMAKER_HF_MAX_ADAPTER_RANK"),
    (_config(task_type="TOKEN_CLS"), "it is for TokenClassification"),
    (_config(target_modules=["q_lin"]), "target_modules leave out"),
    (_config(target_modules="(a{9999}){9999}"), "cannot be used"),
    (_config(target_modules="["), "cannot be used"),
    (_config(lora_alpha=float("inf")), "not finite"),
    (_weights(lambda all: {name: one for name, one in all.items() if ".layer.1." not in name}), "it lacks"),
    (
        _weights(lambda all: {name: one for name, one in all.items() if "classifier" not in name}),
        "it lacks pre_classifier.weight, classifier.weight",
    ),
    (_weights(lambda all: all | {Q % (7, "A"): torch.ones(8, 32)}), "has no layer"),
    (_weights(lambda all: all | {Q % (0, "A"): torch.ones(8, 48)}), "the base needs"),
    (_weights(lambda all: all | {Q % (0, "B"): torch.full((32, 8), torch.nan)}), "not finite"),
    (_weights(lambda all: all | {"distilbert.embeddings.position_embeddings.weight": torch.ones(130, 32)}), "its own"),
    (lambda folder: edit_json(folder / "config.json", id2label={"0": "a", "1": "b"}), "Correct id2label"),
    (lambda folder: (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin"), "pickle is never"),
    (lambda folder: (folder / "adapter_model.safetensors").write_bytes(b"version https://git-lfs"), "damaged"),
    (lambda folder: (folder / "adapter_config.json").write_text("[" * 100_000), "refused"),
    (lambda folder: (folder / "adapter_config.json").unlink(), "has no adapter_config.json"),
    (_link_outside, "outside the model store"),
]


def test_what_does_not_fit_is_refused_and_changes_nothing(folder, expected, store):
    with Client(folder, model_store=store, engine="torch", env={"SAGEMAKER_HF_MAX_ADAPTERS": 3}) as client:
        for number, (spoil, reason) in enumerate(FAULTS):
            spoil(shutil.copytree(store / "topics", store / str(number)))
            refusal = client.request("POST", "/adapters", {"name": "tone", "src": str(number)})
            assert refusal.status_code == 400 and reason in refusal.json()["message"], (reason, refusal.text)
        for name, src in [
            ("tone", "../plain"),
            ("tone", str(folder / "adapters/wide")),
            ("tone", "none"),
            ("fourth", "wide"),
        ]:
            assert client.request("POST", "/adapters", {"name": name, "src": src}).status_code == 400
        assert client.invoke(asking(TEXTS[0], "tone")).json() == expected["tone"][0]
        assert client.request("GET", "/info").json()["adapters"] == sorted(NAMES[1:])


@pytest.mark.parametrize(
    ("peer", "flags", "is_allowed"),
    [
        ("127.0.0.1", {}, True),
        ("169.254.178.2", {}, True),
        ("192.0.2.7", {}, False),
        ("192.0.2.7", {"api_key": "key"}, True),
        ("192.0.2.7", {"expect_adapters": True}, True),
    ],
)
def test_who_may_change_adapters(tmp_path, monkeypatch, peer, flags, is_allowed):
    monkeypatch.setattr(Call, "peer", peer)
    with Client(models.with_script(tmp_path, ECHO), **flags) as client:
        calls = [("POST", "/adapters?name=a&src=b"), ("DELETE", "/adapters/a"), ("GET", "/adapters")]
        statuses = [client.request(*one, headers={"Authorization": "Bearer key"}).status_code for one in calls]
    assert statuses == ([400, 404, 200] if is_allowed else [403, 403, 200])


def test_an_adapter_for_another_hub_model_is_refused(load, tmp_path):
    base = models.from_hub(models.EMBEDDINGS)
    _config(base_model_name_or_path="BAAI/bge-small-en")(loras.train(base, tmp_path))
    with pytest.raises(
        StartupError, match="it is for BAAI/bge-small-en, and the base is sentence-transformers/all-Mini"
    ):
        load(base, SAGEMAKER_HF_ADAPTERS=f"a={tmp_path}", **ON_TORCH)


def test_a_hub_models_adapters_are_downloaded_with_it():
    names = ["model.safetensors", "adapters/a/adapter_model.safetensors"]
    assert hub.files_to_load(names, has_torch=True) == names


# Text generation


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    base = models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("writer"))
    for seed, targets in enumerate([["q_proj", "v_proj"], "all-linear", ["v_proj", "lm_head"]]):
        loras.train(
            base, base / f"adapters/a{seed}", seed, task_type="CAUSAL_LM", lora_alpha=16, target_modules=targets
        )
    return base


PROMPT = "Once upon a time, in a town by the sea, " * 8  # long enough for the prefix cache


@pytest.fixture(scope="module")
def written(writer):
    adapters = {"model": None} | {name: writer / "adapters" / name for name in ("a0", "a1", "a2")}
    options = GREEDY | {"return_full_text": False}
    texts = {
        name: loras.answers_of(writer, one, "text-generation", [PROMPT], **options)[0][0]["generated_text"]
        for name, one in adapters.items()
    }
    assert len(set(texts.values())) == len(texts)
    return texts


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_decoders_batch_adapters_and_share_no_prefix(writer, written, engine):
    names = [*written, *written]
    with Client(writer, engine=engine, prefix_cache=True) as client:
        asked = [
            {"inputs": PROMPT, "parameters": GREEDY | {"adapter_id": None if name == "model" else name}}
            for name in names
        ]
        for _ in range(2):
            answers = [one.json()[0]["generated_text"] for one in client.invoke_together(asked)]
            assert answers == [PROMPT + written[name] for name in names]
        for name in written:
            call = {"model": name, "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "stream": True}
            events = client.request("POST", "/v1/completions", call).events()
            assert ("".join(one["choices"][0]["text"] for one in events), events[0]["model"]) == (written[name], name)
        tgi = {"inputs": PROMPT, "parameters": {"adapter_id": "a1", "max_new_tokens": 8}}
        assert client.request("POST", "/generate", tgi).json() == {"generated_text": written["a1"]}
        chat = {"model": "gone", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        assert client.request("POST", "/v1/chat/completions", chat).json()["error"]["code"] == "model_not_found"
        assert (
            client.invoke(chat).status_code
            == client.request("POST", "/v1/responses", {"model": "gone", "input": "a"}).status_code
            == 404
        )


def test_a_short_answer_does_not_wait_for_another_adapters_long_one(load, writer):
    from sagemaker_hf_inference.handler.scheduler import Scheduler
    from tests.support.generation import answered, counting_passes, run_until

    scheduler = Scheduler(service := load(writer, **ON_TORCH))
    lengths = {"a0": 100, "a1": 4, "a2": 4}
    asked = [GREEDY | {"adapter_id": name, "max_new_tokens": n, "min_new_tokens": n} for name, n in lengths.items()]
    scheduler.submit({number: request({"inputs": "Why?", "parameters": one}) for number, one in enumerate(asked)})
    with counting_passes(service.pipeline.model) as rows:
        assert answered(run_until(scheduler, lambda events: len(answered(events)) == 3))[-1] == 0
    assert len(rows) < sum(lengths.values())


def test_a_script_that_streams_from_a_thread(writer, written, tmp_path):
    script = """
    import threading, transformers
    BATCH_HOOKS = True
    def predict_fn(data, model):
        streamer = transformers.TextIteratorStreamer(model.tokenizer, skip_prompt=True)
        inputs = model.tokenizer(data["inputs"], return_tensors="pt")
        options = dict(inputs, streamer=streamer, max_new_tokens=8, do_sample=False)
        threading.Thread(target=model.model.generate, kwargs=options).start()
        return streamer
    def postprocess_fn(streamer, accept):
        return (piece for piece in streamer), "text/plain"
    """
    with Client(models.with_script(tmp_path, script, writer), engine="torch") as client:
        answers = client.invoke_together([{"inputs": PROMPT, "adapter_id": name} for name in ("a0", None, "a1")])
        assert [one.text for one in answers] == [written[name] for name in ("a0", "model", "a1")]


def test_an_encoder_decoder_batches_by_adapter(load, tmp_path):
    sizes = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0, "eos_token_id": 102}
    models.tiny("T5ForConditionalGeneration", tmp_path, **sizes)
    adapters = [
        None,
        *(loras.train(tmp_path, tmp_path / f"adapters/a{n}", n, by=0.5, task_type="SEQ_2_SEQ_LM") for n in (0, 1)),
    ]

    base, with_peft = str(tmp_path), loras.with_peft

    def write(adapter, text):
        import transformers

        words = transformers.AutoTokenizer.from_pretrained(base)
        ids = words(text, return_tensors="pt").input_ids
        return with_peft(base, adapter and str(adapter)).generate(ids, **GREEDY)[0].tolist()

    right = [reference.run(write, one, TEXTS[0]) for one in adapters]
    options = GREEDY | {"num_beams": 1, "return_tensors": True}
    asked = [
        request({"inputs": TEXTS[0], "parameters": options | {"adapter_id": one and one.name}}) for one in adapters
    ]
    answers = bodies(load(tmp_path, **ON_TORCH).handle(asked * 2))
    assert [one[0]["generated_token_ids"] for one in answers] == right * 2 and right[1] != right[2] != right[0]


def test_another_chat_template_is_refused(load, writer, tmp_path):
    (shutil.copytree(writer / "adapters/a0", tmp_path / "own") / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(StartupError, match="another chat template"):
        load(writer, SAGEMAKER_HF_ADAPTERS=f"own={tmp_path / 'own'}")


# Commands


def test_the_commands_carry_and_check_adapters(folder, expected, tmp_path, monkeypatch, caplog, capfd):
    commands, plain = Commands(tmp_path, monkeypatch, caplog), without_adapters(folder, tmp_path / "plain")
    given = " ".join(f"--adapter {name}={folder}/adapters/{name}" for name in NAMES[1:3])
    commands.run(f"package {plain} {given} --no-check")
    commands.run("check model.tar.gz")
    assert "topics: rank 8, 3 labels, on onnx, fp32" in capfd.readouterr().out

    Path("rows.csv").write_text(f"text,Tenant\n{TEXTS[0]},topics\n{TEXTS[0]},\n{TEXTS[0]}, tone\n{TEXTS[0]},gone\n")
    refusal = commands.refusal("transform model.tar.gz rows.csv --adapter-column tenant --output out.csv")
    assert "row 4: There is no adapter 'gone'" in refusal
    assert list(map(float, column_of("out.csv", "score")[:3])) == [
        expected[one][0][0]["score"] for one in ("topics", None, "tone")
    ]
    assert "has no adapter 'gone'" in commands.refusal("transform model.tar.gz rows.csv --adapter gone")
    assert "no column 'team'" in commands.refusal("transform model.tar.gz rows.csv --adapter-column team")
    assert "one model" in commands.refusal(f"serve a={plain} b={plain} {given}")


def test_an_optimized_folder_takes_adapters_without_compiling(load, folder, expected, tmp_path, monkeypatch, caplog):
    commands, plain = Commands(tmp_path, monkeypatch, caplog), without_adapters(folder, tmp_path / "plain")
    given = " ".join(f"--adapter {name}={folder}/adapters/{name}" for name in NAMES[1:])
    commands.run(f"optimize {plain} {given} --engine onnx --output fast")
    service = load(tmp_path / "fast", SAGEMAKER_HF_CACHE=str(tmp_path / "cache"))
    assert crowd_of(service) == expected and service.description.engine.startswith("onnx")
    assert not list(tmp_path.glob("cache/engines/*/engine.json"))


def test_the_default_adapter_answers_those_who_name_none(load, folder, expected):
    service = load(folder, SAGEMAKER_HF_DEFAULT_ADAPTER="wide")
    assert crowd_of(service) == expected | {None: expected["wide"]}
