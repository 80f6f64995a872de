"""optimum-neuron is faked by a class with its signatures, over a real trace that takes one shape only."""

import os
import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers

from sagemaker_hf_inference import hardware, libraries
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.workers.sizing import Machine, size
from tests.support import models
from tests.support.services import close_to

NAMES = ("input_ids", "attention_mask", "token_type_ids")
SHAPE = {"SAGEMAKER_HF_ENGINE": "neuron", "HF_OPTIMUM_BATCH_SIZE": "3", "HF_OPTIMUM_SEQUENCE_LENGTH": "24"}
TEXTS = ["Hi.", "A second text.", "The third one is a little longer.", "Four", "word " * 50]


class OneShape(torch.nn.Module):
    def __init__(self, model, shape):
        super().__init__()
        self.model, self.shape = model, shape

    def forward(self, *tensors):
        return self.model(**{name: one.view(self.shape) for name, one in zip(NAMES, tensors, strict=True)}).logits


class NeuronModel:
    @classmethod
    def from_pretrained(cls, folder, export=False, disable_neuron_cache=False, auto_cast=None, **shapes):
        model = cls()
        model.config = transformers.AutoConfig.from_pretrained(folder)
        if export:
            assert disable_neuron_cache
            model.config.neuron = {f"static_{name}": shapes[name] for name in ("batch_size", "sequence_length")}
        shape = model.config.neuron["static_batch_size"], model.config.neuron["static_sequence_length"]
        model.input_static_shapes = dict.fromkeys(NAMES, torch.Size(shape))
        if export:
            original = getattr(transformers, model.config.architectures[0]).from_pretrained(
                folder, attn_implementation="eager"
            )
            example = torch.ones(shape, dtype=torch.long).tril(2)
            model.model = torch.jit.trace(OneShape(original, shape).eval(), (example,) * 3)
        else:
            model.model = torch.jit.load(Path(folder, "model.neuron"))
        return model

    def save_pretrained(self, folder):
        self.config.save_pretrained(folder)
        self.model.save(f"{folder}/model.neuron")

    def __call__(self, input_ids, attention_mask, token_type_ids=None):
        return {"logits": self.model(input_ids, attention_mask, token_type_ids)}


@pytest.fixture(autouse=True)
def sdk(monkeypatch):
    classes = dict.fromkeys(["NeuronModelForSequenceClassification", "NeuronModelForTokenClassification"], NeuronModel)
    monkeypatch.setitem(sys.modules, "optimum.neuron", types.SimpleNamespace(**classes))


def test_an_uncompiled_model_is_compiled_and_its_batches_padded(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    service = load(tmp_path, **SHAPE)
    assert service.description.engine == "neuron, fp32, 3 x 24 tokens"
    assert service.ask(TEXTS) == close_to(
        load(tmp_path, SAGEMAKER_HF_ENGINE="torch").ask(TEXTS, truncation=True, max_length=24)
    )
    assert service.send({"inputs": TEXTS[-1]}).headers["x-input-truncated"] == "true"
    with pytest.raises(StartupError, match="HF_OPTIMUM_SEQUENCE_LENGTH"):
        load(tmp_path, SAGEMAKER_HF_ENGINE="neuron")


def test_a_compiled_model_brings_its_own_shape(load, tmp_path):
    models.tiny("BertForTokenClassification", tmp_path / "original")
    compiled = shutil.copytree(
        tmp_path / "original", tmp_path / "compiled", ignore=shutil.ignore_patterns("*.safetensors")
    )
    model = NeuronModel.from_pretrained(tmp_path / "original", True, True, batch_size=2, sequence_length=16)
    model.save_pretrained(compiled)
    with pytest.raises(RuntimeError):
        model(*[torch.ones(1, 16, dtype=torch.long)] * 3)
    service = load(compiled)
    assert service.ask(TEXTS[:3]) == close_to(load(tmp_path / "original", SAGEMAKER_HF_ENGINE="torch").ask(TEXTS[:3]))
    assert len(service.ask(TEXTS[-1])) == 50


def test_workers_have_cores_of_their_own(tmp_path, monkeypatch):
    for name in ("neuron0", "neuron1"):
        (tmp_path / name).touch()
    model, machine = (
        LocalModel(str(tmp_path)),
        Machine(8, 2**36, neuron_cores=hardware.neuron_core_count(tmp_path, tmp_path)),
    )
    assert size(model, Settings(), machine).workers == 4
    (tmp_path / "neuron_config.json").write_text('{"tp_degree": 2}')
    sizing = size(model, Settings(), machine)
    assert (sizing.workers, sizing.neuron_cores) == (2, 2)
    with pytest.raises(StartupError, match="6 NeuronCores"):
        size(model, Settings(workers=3), machine)
    monkeypatch.setattr(os, "environ", {})
    libraries.claim_neuron_cores(2, 1, Settings.read({"NEURON_RT_VISIBLE_CORES": "4-7"}).neuron_cores)
    assert os.environ == {"NEURON_RT_NUM_CORES": "2", "NEURON_RT_VISIBLE_CORES": "6,7"}
