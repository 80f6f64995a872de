"""A script's models get their engines wherever it keeps them, and it pays for no model that it does not call."""

import gc
import json
import re
import runpy
import time

import pytest
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.compile.compiler import Compiler
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.handler import acceleration, later, loading
from sagemaker_hf_inference.handler.default_use import Use, use_of_default
from sagemaker_hf_inference.handler.hooks import find_hooks
from sagemaker_hf_inference.handler.script import import_script
from sagemaker_hf_inference.tools import engine_benchmarks
from tests.support import models, reference
from tests.support.services import close_to, request

pytestmark = pytest.mark.slow

TEXTS = ["A superb evening.", "The lift was broken, and the stairs were filthy from top to bottom."]
HEAD = """
import copy, functools, threading, torch, transformers
from transformers import AutoModel, AutoTokenizer
words = AutoTokenizer.from_pretrained(FOLDER)
def make(): return AutoModel.from_pretrained(FOLDER)
@torch.no_grad()
def predict_fn(data, model):
    return get()(**words(data["inputs"], padding=True, return_tensors="pt"))[0][:, 0].tolist()
"""
OWN_HEAD = """
class Own(BASE):
    def __init__(self, inner):
        super().__init__(*ARGUMENTS)
        self.bert = inner
    def forward(self, **inputs): return self.bert(**inputs)[0][None] * 2
MODEL = Own(make()).eval()
def get(): return MODEL
"""
OWN_CLASS = OWN_HEAD.replace("BASE", "transformers.BertPreTrainedModel").replace("ARGUMENTS", "[inner.config]")
WRITING = """
def writer(): return transformers.AutoModelForCausalLM.from_pretrained(FOLDER)
def predict_fn(data, _): return get().generate(**words(data["inputs"], return_tensors="pt"), max_new_tokens=6).tolist()
"""
KEPT = {
    "under a head in a global": OWN_HEAD.replace("BASE", "torch.nn.Module").replace("ARGUMENTS", "[]"),
    "in a model class of its own": OWN_CLASS,
    "in a dict that load_fn fills": "ALL = {}\ndef load_fn(_): ALL['a'] = make()\ndef get(): return ALL['a']",
    "in a cache that load_fn fills": "get = functools.cache(make)\ndef load_fn(_): get()",
    "as a copy in a default argument": "def get(model=copy.deepcopy(make())): return model",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertModel", folder := tmp_path_factory.mktemp("bert"), initializer_range=0.05)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def script(load, saved, tmp_path):
    """Serves a script from a folder with no default model. Gives the service, and the script on untouched libraries."""

    def start(source, model=saved, **environ):
        source = f"FOLDER = {str(model)!r}\n{HEAD}{source}"
        service = load(models.with_script(tmp_path, source), **{f"SAGEMAKER_HF_{k}": v for k, v in environ.items()})
        return service, reference.Kept(untouched, str(tmp_path / "code" / "inference.py"))

    return start


def untouched(path):
    names = runpy.run_path(path)
    model = names.get("load_fn", lambda _: None)("")
    return lambda inputs, **more: names["predict_fn"]({"inputs": inputs, "parameters": more}, model)


def engines(service, inputs=TEXTS, **parameters):
    """What runs a request."""
    response = service.send({"inputs": inputs, "parameters": parameters})
    assert response.status == 200, response.body
    return "; ".join(map(str, response.usage.running.engines))


@pytest.mark.both_transformers
@pytest.mark.parametrize("kept", KEPT)
def test_a_model_is_compiled_and_batched_wherever_it_is_kept(script, saved, kept):
    service, original = script(KEPT[kept], BATCH_HOOKS=str("global" in kept))
    (found,) = service.description.models
    assert (str(found).endswith(f" from {saved}: onnx, fp32"), service.task.model) == (True, None)
    assert (engines(service), service.mode.overlaps) == ("onnx, fp32", "global" in kept)
    assert service.ask(TEXTS) == close_to(original(TEXTS))
    together = service.handle([request({"inputs": [text]}) for text in TEXTS])
    assert [json.loads(one.body) for one in together] == close_to([original([text]) for text in TEXTS])


def test_a_named_engine_is_honoured_or_refused(script):
    service, original = script(OWN_CLASS + "def load_fn(_): pass", PRECISION="int8")
    assert (engines(service)[-4:], service.ask(TEXTS)) == ("int8", close_to(original(TEXTS), 0.2))
    with pytest.raises(StartupError, match="cannot run on ctranslate2"):
        script(OWN_CLASS, ENGINE="ctranslate2")


def test_a_model_without_an_engine_is_listed_with_the_reason(script):
    source = """
hooked, wide, dropped = make(), make().double(), make()
hooked.pooler.register_forward_hook(lambda *_: None)
dropped.itself = [dropped]
del dropped
"""
    hooked, wide = (str(one) for one in script(source)[0].description.models)
    assert ("as it has hooks" in hooked, "in fp32" in wide) == (True, True)


LAZY = "get = functools.cache(make)"
LOCKED = """
class Predictor:
    only = None
    def __init__(self): self.lock, self.model = threading.Lock(), make()
    def __call__(self, **inputs):
        with self.lock: return self.model(**inputs)
def get():
    Predictor.only = Predictor.only or Predictor()
    return Predictor.only
"""
EVICTING = """
import weakref
SEEN, plain = [], predict_fn
cached = functools.lru_cache(1)(lambda name: SEEN.append(weakref.ref(model := make())) or model)
def load_fn(_): cached(None)
def predict_fn(data, model):
    global get
    get = lambda: cached(data["parameters"].get("name"))
    return plain(data, model), sum(one() is not None for one in SEEN)
"""


def settle(service):
    service.models.settle(lambda: None)


def test_requests_go_on_while_a_model_that_one_has_loaded_is_compiled(script, tmp_path, monkeypatch):
    write, gate = Compiler._write, tmp_path / "go"

    def held_up(*arguments):
        while not gate.exists():
            time.sleep(0.01)
        return write(*arguments)

    monkeypatch.setattr(Compiler, "_write", held_up)
    service, original = script(LAZY, CACHE=str(tmp_path / "cache"), BATCH_HOOKS="true")
    assert (service.mode.overlaps, service.description.engine[-19:]) == (True, "none of its own yet")
    first = service.handle([request({"inputs": [text]}) for text in TEXTS])
    assert [json.loads(one.body) for one in first] == close_to([original([text]) for text in TEXTS])
    assert [engines(service) for _ in "ab"][1] == "torch, fp32, as its engine is being compiled"
    gate.touch()
    while "being compiled" in engines(service):
        time.sleep(0.05)
    assert (engines(service), service.ask(TEXTS)) == ("onnx, fp32", close_to(original(TEXTS)))
    assert str(service.send({"inputs": TEXTS}).usage.running.models[0]).endswith(": onnx, fp32")


def test_a_model_that_changes_while_it_is_compiled_stays_on_torch(script):
    source = LAZY + "\nplain = predict_fn\ndef predict_fn(data, model):\n"
    source += (
        "    get().embeddings.LayerNorm.bias.data.fill_(data['parameters']['bias'])\n    return plain(data, model)"
    )
    service, original = script(source)
    service.ask(TEXTS, bias=1), service.ask(TEXTS, bias=1), service.ask(TEXTS, bias=2), settle(service)
    assert "weights have changed" in engines(service, bias=2)
    assert service.ask(TEXTS, bias=2) == close_to(original(TEXTS, bias=2))


def test_a_lock_that_comes_with_a_later_model_blocks_no_request(script):
    service, _ = script(LOCKED, ENGINE="torch", BATCH_HOOKS="true", TIMEOUT="20")
    service.ask(TEXTS), settle(service)
    assert [one.status for one in service.handle([request({"inputs": [text]}) for text in TEXTS])] == [200, 200]


@pytest.mark.parametrize("get", ["get = make", "def get():\n    global LAST\n    LAST = make()\n    return LAST"])
def test_a_model_that_is_loaded_for_each_request_is_not_compiled(script, monkeypatch, get):
    monkeypatch.setattr(later, "Child", None)
    service, _ = script(get)
    assert all(re.match("torch.*(each|another) request", engines(service)) for _ in range(3))


def test_an_evicted_model_is_freed_and_compiles_are_bounded(script, monkeypatch):
    monkeypatch.setattr(later, "MAX_COMPILES", 1)
    service, _ = script(EVICTING)
    gc.freeze()  # as a worker does
    for name, expected in [("a", "onnx, fp32"), ("b", "torch, fp32, as the worker has compiled 1 models")]:
        service.ask(TEXTS, name=name), settle(service)
        assert (engines(service, name=name)[: len(expected)], service.ask(TEXTS, name=name)[1]) == (expected, 1)


def test_what_start_up_has_no_time_for_is_compiled_while_it_serves(script, monkeypatch):
    monkeypatch.setattr(loading, "_SHARE_OF_LOAD", 0)
    service, _ = script("MODEL = make()\ndef get(): return MODEL")
    assert "once requests come" in str(service.description.models[0])
    settle(service)
    assert engines(service) == "onnx, fp32"


def test_optimize_finds_a_model_that_the_samples_load(script, tmp_path):
    (tmp_path / "samples.txt").write_text("\n".join(TEXTS))
    service, _ = script(LAZY, ENGINE="torch", SAMPLES=str(tmp_path / "samples.txt"))
    service.models.settle(lambda: engine_benchmarks._run_samples(service))
    ((model, samples),), _ = service.models.for_optimize(acceleration.options())
    assert (type(model).__name__, len(samples.own)) == ("BertModel", 2)


def test_a_named_engine_that_a_later_model_cannot_have_fails_its_calls(script):
    service, _ = script(LAZY, ENGINE="ctranslate2")
    service.ask(TEXTS), settle(service)
    response = service.send({"inputs": TEXTS})
    assert (response.status, b"cannot run on ctranslate2" in response.body) == (500, True)


def test_a_later_model_generates_on_its_generator(script, llama):
    service, original = script(WRITING + "get = functools.cache(writer)", llama)
    service.ask(TEXTS[0]), settle(service)
    assert (engines(service, TEXTS[0]), service.ask(TEXTS[0])) == ("openvino, fp32", original(TEXTS[0]))


ADAPTED = """
import peft
def make(kind=transformers.AutoModelForSequenceClassification, task="SEQ_CLS", layers=("query", "value")):
    base = kind.from_pretrained(FOLDER)
    torch.manual_seed(0)
    config = functools.partial(peft.LoraConfig, task_type=task, target_modules=layers, init_lora_weights=False)
    model = peft.get_peft_model(base, config(lora_alpha=32))
    model.add_adapter("other", config())
    return model.eval()
def scale(by):
    for layer in MODEL.modules():
        if hasattr(layer, "lora_A"): layer.scaling["default"] *= by
@torch.no_grad()
def predict_fn(data, _):
    how, inputs = data["parameters"].get("how", ""), words(data["inputs"], padding=True, return_tensors="pt")
    def call(model=MODEL, **more): return getattr(model, METHOD)(**inputs, **more, **OPTIONS)[0].tolist()
    if how == "disabled":
        with MODEL.disable_adapter(): return call()
    if how == "by row": return call(adapter_names=["other", "__base__"])
    if how == "scaled": return scale(0.5), call(), scale(2)
    if how == "switched": return MODEL.set_adapter("other"), call(), MODEL.set_adapter("default")
    if how == "merged": return call(MODEL.merge_and_unload())
    return call()
"""
PIPED = "del predict_fn\ndef load_fn(_): return transformers.pipeline('text-classification', MODEL, tokenizer=words)"


def assert_follows_adapter(service, original, texts, engine):
    for how in ["", "disabled", "", "by row", "scaled", "", "switched", "", "merged"]:
        response = service.send({"inputs": texts, "parameters": {"how": how}})
        assert json.loads(response.body) == close_to(original(texts, how=how)), how
        assert response.usage.running.engines[0].name == ("torch" if how else engine), how


def test_an_adapter_stays_unmerged_for_the_script_and_is_merged_for_the_engine(script, tmp_path_factory):
    pytest.importorskip("peft")
    models.tiny("BertForSequenceClassification", folder := tmp_path_factory.mktemp("classifier"))
    source = ADAPTED + "MODEL, METHOD, OPTIONS = make(), 'forward', {}\n"
    service, original = script(source, folder)
    assert service.description.engine == "onnx, fp32, without padding"
    assert_follows_adapter(service, original, TEXTS, "onnx")
    service, _ = script(source + PIPED, folder)
    expected = reference.run(lambda path: runpy.run_path(path)["load_fn"]("")(TEXTS), service.description.script)
    assert (engines(service), service.ask(TEXTS)) == ("onnx, fp32", close_to(expected))


def test_so_it_is_for_a_generator(script, llama):
    pytest.importorskip("peft")
    source = ADAPTED + "words.pad_token = words.eos_token\nMETHOD, OPTIONS = 'generate', {'max_new_tokens': 6}\n"
    source += "MODEL = make(transformers.AutoModelForCausalLM, 'CAUSAL_LM', ['q_proj', 'v_proj'])"
    assert_follows_adapter(*script(source, llama), ["One day", "Two days"], "openvino")


TOWERS = """
MODEL = make()
FIXED = {"padding": "max_length", "max_length": 24, "return_attention_mask": False}
@torch.no_grad()
def predict_fn(data, _):
    text = words(data["inputs"], **FIXED if "Siglip" in str(type(MODEL)) else {"padding": True}, return_tensors="pt")
    text.pop("token_type_ids", None)
    pixels = torch.linspace(-2, 2, 2 * 3 * 32 * 32).reshape(2, 3, 32, 32).cos()
    features = MODEL.get_text_features(**text), MODEL.get_image_features(pixels)
    joint = MODEL(**text, pixel_values=pixels).logits_per_image
    return [getattr(one, "pooler_output", one).tolist() for one in (*features, joint)]
"""


@pytest.mark.both_transformers
@pytest.mark.parametrize(("kind", "engine"), [("CLIP", "onnx"), ("Siglip", "torch")])
def test_each_tower_of_clip_gets_an_engine(script, tmp_path_factory, kind, engine):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 30522, "pad_token_id": 0, "bos_token_id": 101, "eos_token_id": 102}
    model_class, folder = getattr(transformers, f"{kind}Model"), tmp_path_factory.mktemp("clip")
    config = model_class.config_class(text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 16})
    model_class(config).save_pretrained(folder)
    models.save_tokenizer(folder), models.save_image_processor(folder)
    service, original = script(TOWERS, folder, BATCH_HOOKS="true", ENGINE=engine)
    together = service.handle([request({"inputs": texts}) for texts in (TEXTS, TEXTS[:1])])
    assert [json.loads(one.body) for one in together] == close_to([original(TEXTS), original(TEXTS[:1])])
    assert len(engines_within(service.namespaces)) == 2
    assert (service.mode.overlaps, engines(service)) == (True, f"{engine}, fp32")


DECORATORS = """
import functools, torch
def timed(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords): return function(*arguments, **keywords)
    return wrapper
def peeking(function):
    @functools.wraps(function)
    def wrapper(*arguments): return function(*arguments), arguments[1].task
    return wrapper
def ignores(first, second): return first
def swapped(first, second): return first
def swap():
    global swapped
    swapped = lambda first, second: second(first)
"""
USES = {
    "def predict_fn(data, model): return data": Use.NOTHING,
    "def transform_fn(model, data, kind, accept): return data": Use.NOTHING,
    "@timed\n@torch.inference_mode()\ndef predict_fn(data, model): return data": Use.NOTHING,
    "def predict_fn(data, model): return ignores(data, model)": Use.NOTHING,
    "def predict_fn(data, *rest): return data": Use.NOTHING,
    "@timed\ndef predict_fn(data, model): return model.tokenizer(data)": Use.TOKENIZER,
    "def transform_fn(model, data, kind, accept): return model(data)": Use.MODEL,
    "@timed\ndef predict_fn(data, model): return model(data)": Use.MODEL,
    "@peeking\ndef predict_fn(data, model): return data": Use.MODEL,
    "def predict_fn(data, model): return ignores(model, data)": Use.MODEL,
    "def predict_fn(data, model): return ignores(*[], model, data)": Use.MODEL,
    "def predict_fn(data, model): return ignores(second=data, first=model)": Use.MODEL,
    "def predict_fn(data, model): return swapped(data, model)": Use.MODEL,
    "def predict_fn(data, model, *, ignores=print): return ignores(data, model)": Use.MODEL,
    "def predict_fn(*given): return given[1](given[0])": Use.MODEL,
    "def predict_fn(data, model): return [model(one) for one in data]": Use.MODEL,
    "def predict_fn(data, model): return locals()['model'](data)": Use.MODEL,
    "predict_fn = lambda data, model: model(data)": Use.MODEL,
    "predict_fn = functools.partial(lambda _, data, model: model(data), 1)": Use.MODEL,
    "def postprocess_fn(prediction): return prediction": Use.MODEL,
}


def test_the_default_model_is_left_out_only_where_no_code_can_reach_it(tmp_path):
    for number, (source, use) in enumerate(USES.items()):
        (path := tmp_path / f"hooks_{number}.py").write_text(DECORATORS + source)
        assert use_of_default(find_hooks(import_script(str(path), {}))) is use, source


def test_a_script_that_takes_the_default_tokenizer_gets_it_and_no_engine(load, saved, tmp_path):
    source = "def predict_fn(data, model): return model.tokenizer(data['inputs']).input_ids"
    service = load(models.with_script(tmp_path, source, saved))
    assert (service.ask("a day"), service.task.engine.name) == ([101, 1037, 2154, 102], "torch")
