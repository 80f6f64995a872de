"""A script's models get their engines wherever it keeps them, and it pays for no model that it does not call."""

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.handler.default_use import Use, use_of_default
from sagemaker_hf_inference.handler.hooks import find_hooks
from sagemaker_hf_inference.handler.script import import_script
from tests.support import models, reference
from tests.support.services import close_to, request

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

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


@pytest.fixture
def script(load, saved, tmp_path):
    """Serves a script from a folder with no default model. Gives the service, and the script on untouched libraries."""

    def start(source, model=saved, **environ):
        source = f"FOLDER = {str(model)!r}\n{HEAD}{source}"
        service = load(models.with_script(tmp_path, source), **{f"SAGEMAKER_HF_{k}": v for k, v in environ.items()})
        return service, reference.Kept(untouched, str(tmp_path / "code" / "inference.py"))

    return start


def untouched(path):
    import runpy

    names = runpy.run_path(path)
    model = names.get("load_fn", lambda _: None)("")
    return lambda inputs, **more: names["predict_fn"]({"inputs": inputs, "parameters": more}, model)


def engines(service, inputs=TEXTS, **parameters):
    """What runs a request."""
    response = service.send({"inputs": inputs, "parameters": parameters})
    assert response.status == 200, response.body
    return "; ".join(map(str, response.usage.running.engines))


@pytest.mark.parametrize("kept", KEPT)
def test_a_model_is_compiled_and_batched_wherever_it_is_kept(script, saved, kept):
    service, original = script(KEPT[kept], BATCH_HOOKS=str("global" in kept))
    (found,) = service.description.models
    assert (str(found).endswith(f" from {saved}: onnx, fp32"), service.task.model) == (True, None)
    assert (engines(service), service.mode.overlaps) == ("onnx, fp32", "global" in kept)
    assert service.ask(TEXTS) == close_to(original(TEXTS))
    together = service.handle([request({"inputs": [text]}) for text in TEXTS])
    assert [one.status for one in together] == [200, 200]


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
