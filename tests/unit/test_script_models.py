"""Wherever a script keeps its model, no answer comes from random weights or from dropout that nobody asked for."""

import json

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from tests.support import models
from tests.support.faulty_folders import edit_weights
from tests.support.services import close_to

pytestmark = pytest.mark.both_transformers

ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
IDS = [[101, 1037, 2154, 102]]
START = f"""
import copy, functools, torch
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification as Classifier
IDS = torch.tensor({IDS})
"""


def start(load, folder, script, **environ):
    return load(models.with_script(folder, START + script), **ON_TORCH | environ)


def failure(service):
    response = service.send({"inputs": "any"})
    assert response.status == 500, response.body
    return json.loads(response.body)["message"]


def without(folder, part):
    edit_weights(folder, lambda weights: {name: one for name, one in weights.items() if part not in name})


KEPT = {
    "in a global": "MODEL = Classifier.from_pretrained('.')\ndef load_fn(folder): pass",
    "in a global, beside the default model": "MODEL = Classifier.from_pretrained('.')",
    "in a class": "class Keeper: pass\ndef load_fn(folder): Keeper.model = Classifier.from_pretrained(folder)",
    "in a cache": "@functools.cache\ndef get(): return Classifier.from_pretrained('.')\ndef load_fn(folder): get()",
    "as a copy": "def load_fn(folder): return copy.deepcopy(Classifier.from_pretrained(folder))",
    "quantized": "def load_fn(folder): return torch.quantization.quantize_dynamic(Classifier.from_pretrained(folder))",
    "as its results": "def load_fn(folder): return Classifier.from_pretrained(folder)(IDS).logits.tolist()",
}


@pytest.mark.parametrize("kept", KEPT)
def test_a_classifier_without_its_head_stops_start_up(load, tmp_path, kept):
    models.tiny("BertModel", tmp_path)
    with pytest.raises(StartupError, match=r"would be random: classifier\.bias"):
        start(load, tmp_path, KEPT[kept] + "\ndef predict_fn(data, model): pass")


def test_so_does_a_head_of_another_size(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    script = (
        "def load_fn(folder): return Classifier.from_pretrained(folder, num_labels=5, ignore_mismatched_sizes=True)"
    )
    with pytest.raises(StartupError, match=r"would be random: classifier\.bias"):
        start(load, tmp_path, script)


@pytest.mark.parametrize("call", ["(IDS)", ".forward(IDS)"])
def test_one_that_is_loaded_in_predict_fn_fails_each_request(load, tmp_path, call):
    models.tiny("BertModel", tmp_path)
    script = f"""
get = functools.cache(lambda: Classifier.from_pretrained("{tmp_path}"))
def load_fn(folder): pass
def predict_fn(data, _): return get(){call}.logits
"""
    service = start(load, tmp_path, script)
    for _ in range(2):
        assert "would be random: classifier.bias" in (message := failure(service))
    assert "set SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=true" in message
    assert start(load, tmp_path, script, SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS="true").ask("any")


@pytest.mark.parametrize("encoder", ["AutoModel.from_pretrained(folder)", "Classifier.from_pretrained(folder).bert"])
def test_an_encoder_that_lacks_a_layer_stops_start_up(load, tmp_path, encoder):
    models.tiny("BertModel", tmp_path)
    without(tmp_path, "layer.1.")
    with pytest.raises(StartupError, match=r"would be random: (bert\.)?encoder\.layer\.1\."):
        start(load, tmp_path, f"def load_fn(folder): return {encoder}")


def test_a_script_may_drop_a_random_head_and_keep_the_encoder(load, tmp_path):
    expected = models.tiny("BertModel", tmp_path)(torch.tensor(IDS)).pooler_output
    script = "def load_fn(folder): return Classifier.from_pretrained(folder).bert\n"
    service = start(load, tmp_path, script + "def predict_fn(data, model): return model(IDS).pooler_output")
    assert service.ask("any") == close_to(expected)


def test_half_of_an_encoder_decoder_may_be_missing_until_it_is_called(load, tmp_path):
    encoder = transformers.T5EncoderModel(transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1)).eval()
    encoder.save_pretrained(tmp_path)
    script = """
from transformers import T5Model
def load_fn(folder): return T5Model.from_pretrained(folder)
def predict_fn(data, model):
    return (model.encoder(IDS) if data["inputs"] == "half" else model(IDS, decoder_input_ids=IDS)).last_hidden_state
"""
    service = start(load, tmp_path, script)
    assert service.ask("half") == close_to(encoder(torch.tensor(IDS)).last_hidden_state)
    assert "would be random: decoder." in failure(service)


@pytest.mark.parametrize("engine", ["torch", pytest.param("", marks=pytest.mark.slow)])
def test_a_missing_pooler_fails_only_the_requests_that_read_it(load, tmp_path, engine):
    expected = models.tiny("BertForMaskedLM", tmp_path).bert(torch.tensor(IDS)).last_hidden_state
    script = """
def load_fn(folder): return AutoModel.from_pretrained(folder)
def predict_fn(data, model):
    with torch.no_grad():
        outputs = {name: one.to("cpu") for name, one in model(IDS).items()}
        return eval(data["inputs"])
"""
    service = start(load, tmp_path, script, SAGEMAKER_HF_ENGINE=engine)
    assert service.ask("outputs['last_hidden_state']") == close_to(expected)
    for reading in ("outputs", "model(IDS).pooler_output.argmax()", "model(IDS, return_dict=False)[1].numpy()"):
        response = service.send({"inputs": reading})
        assert (response.status, b"saved without a pooler" in response.body) == (500, True)


@pytest.mark.parametrize("then", ["", "model.load_state_dict(saved)"])
@pytest.mark.parametrize("built", ["Classifier.from_pretrained(folder)", "nn.Sequential(nn.Embedding(3000, 2))"])
def test_a_state_dict_whose_names_have_a_prefix_is_not_passed_over(load, tmp_path, built, then):
    models.tiny("BertForSequenceClassification", tmp_path)
    script = f"""
def load_fn(folder):
    model = {built}.eval()
    saved = {{name: one + 1 for name, one in model.state_dict().items()}}
    model.load_state_dict({{"module." + name: one for name, one in saved.items()}}, strict=False)
    {then}
    return model
def predict_fn(data, model): return model(IDS)[0]
"""
    if then:
        assert start(load, tmp_path, script).ask("any")
    elif "Classifier" in built:
        with pytest.raises(StartupError, match=r"It has bert\.\S+ as module\.bert\."):
            start(load, tmp_path, script)
    else:
        assert "It has 0.weight as module.0.weight" in failure(start(load, tmp_path, script))


def with_head(layer, forward="self.out(self.layer(x))", loaded="Head()", before=""):
    return f"""
class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.out = {layer}, nn.Linear(32, 2)
    def forward(self, x, labels=None):
        return {forward}
def load_fn(folder): return AutoModel.from_pretrained(folder), {loaded}
def predict_fn(data, loaded):
    encoder, head = loaded
    {before}
    return head(encoder(IDS).last_hidden_state[0])
"""


@pytest.fixture
def encoder(tmp_path):
    models.tiny("BertModel", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (with_head("nn.Dropout(0.3)"), "Head.layer (Dropout)"),
        (with_head("nn.Sequential(nn.ReLU(), nn.BatchNorm1d(32))"), "Head.layer.1 (BatchNorm1d)"),
        (with_head("nn.GRU(32, 32, 2, dropout=0.3)", "self.out(self.layer(x)[0])"), "Head.layer (GRU)"),
        (with_head("None", loaded="nn.Sequential(nn.Dropout(), nn.Linear(32, 2))"), "Sequential.0 (Dropout)"),
        (with_head("nn.Dropout(0.3)", loaded="torch.load('head.pt', weights_only=False)"), "Sequential.0 (Dropout)"),
    ],
    ids=lambda value: value[:30].strip(),
)
def test_a_head_in_training_mode_stops_start_up_until_eval_is_called(load, encoder, script, name):
    torch.save(torch.nn.Sequential(torch.nn.Dropout()), encoder / "head.pt")
    with pytest.raises(StartupError) as refusal:
        start(load, encoder, script)
    assert str(refusal.value).startswith(f"{name} is in training mode")
    service = start(load, encoder, script.replace("\ndef predict_fn", ".eval()\ndef predict_fn"))
    assert service.ask("any") == service.ask("any")


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (with_head("None", "nn.functional.dropout(x, 0.3, self.training)"), "Head"),
        (with_head("None", "x + torch.randn_like(x) if self.training else x"), "Head"),
        (with_head("nn.Dropout(0.3)", "self.layer(x) if labels is None else x"), "Head.layer (Dropout)"),
        (with_head("nn.BatchNorm1d(32)", before="encoder.eval()"), "Head.layer (BatchNorm1d)"),
        (with_head("nn.Dropout(0.3)", loaded="None", before="head = Head()"), "Head.layer (Dropout)"),
        (with_head("nn.Dropout(0.3)", loaded="torch.jit.script(nn.Sequential(nn.Dropout()))"), "Sequential"),
    ],
    ids=range(6),
)
def test_where_start_up_cannot_know_the_request_fails(load, encoder, script, name):
    assert failure(start(load, encoder, script)).startswith(f"{name} is in training mode")


@pytest.mark.parametrize(
    "script",
    [
        with_head("nn.Dropout(0.3)", before="head.eval()"),
        with_head("nn.Linear(32, 32)"),
        with_head("nn.Dropout(0)"),
        with_head("nn.BatchNorm1d(32, track_running_stats=False)"),
        with_head("nn.Dropout(0.3)", "self.out(x)"),
        with_head("nn.Dropout(0.3)", "self.out(x) if labels is None else self.layer(x)"),
        with_head("nn.Dropout(0.3)", before="head = head.out"),
        with_head("None", "nn.functional.dropout(x, 0, self.training)"),
    ],
    ids=range(8),
)
def test_training_mode_that_changes_nothing_is_served(load, encoder, script):
    service = start(load, encoder, script)
    assert service.ask("any") == service.ask("any")


@pytest.mark.parametrize(
    "script",
    [
        with_head("nn.Dropout(0.3)", loaded="Head().train()"),
        with_head("nn.Dropout(0.3)", loaded="Head().eval()", before="head.layer.train()"),
        with_head("nn.Dropout(0.3)", loaded="Head().eval()", before="head.layer.training = True"),
        with_head("nn.Identity()", before="encoder.train()"),
    ],
    ids=range(4),
)
def test_monte_carlo_dropout_is_served(load, encoder, script):
    service = start(load, encoder, script)
    assert service.ask("any") != service.ask("any")


@pytest.mark.slow
def test_a_compiled_head_is_checked_and_still_compiles_whole(load, encoder):
    compiled = "torch.compile(Head(){}, backend='eager', fullgraph=True)"
    service = start(load, encoder, with_head("nn.Dropout(0.3)", loaded=compiled.format(".eval()")))
    assert service.ask("any") == service.ask("any")
    assert "in training mode" in failure(start(load, encoder, with_head("nn.Dropout(0.3)", loaded=compiled.format(""))))


def test_a_transformers_model_that_is_built_from_its_config_trains_too(load, encoder):
    script = "def load_fn(folder): return AutoModel.from_config(AutoConfig.from_pretrained(folder))"
    with pytest.raises(StartupError, match=r"BertModel\.embeddings\.dropout \(Dropout\) is in training mode"):
        start(load, encoder, script)


def test_outside_a_request_torch_is_left_alone(load, encoder):
    start(load, encoder, with_head("nn.Linear(32, 32)")).ask("any")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder)
    assert torch.nn.Dropout()(model(torch.tensor(IDS)).logits).shape == (1, 2)
