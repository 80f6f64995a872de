import pytest

from sagemaker_hf_inference.core import hardware
from tests.support import fake_neuron_sdk

fake_neuron_sdk.install()


@pytest.fixture(autouse=True)
def compiled(monkeypatch, tmp_path_factory):
    """The machine has NeuronCores, and this lists what the compiler was asked."""
    monkeypatch.setattr(hardware, "neuron_core_count", lambda: fake_neuron_sdk.CORES)
    monkeypatch.chdir(tmp_path_factory.mktemp("compiler"))  # for the tests that export a model themselves
    fake_neuron_sdk.compiled.clear()
    return fake_neuron_sdk.compiled


@pytest.fixture
def on_cpu(load):
    return lambda folder, **environ: load(folder, SAGEMAKER_HF_ENGINE="torch", **environ)
