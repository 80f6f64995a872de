import json

import pytest

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import AdapterSource
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.workers.sizing import Machine, Sizing, size

PLENTY = 64_000 * MIB


@pytest.mark.parametrize(
    ("machine", "script", "settings", "expected"),
    [
        (Machine(2, PLENTY), None, {}, Sizing(1, 2)),
        (Machine(16, PLENTY), None, {}, Sizing(4, 4)),
        (Machine(16, PLENTY), "inference.py", {}, Sizing(16, 1)),
        (Machine(16, 2000 * MIB), "inference.py", {}, Sizing(2, 8)),
        (Machine(16, PLENTY), None, {"workers": 8}, Sizing(8, 2)),
    ],
)
def test_workers_and_threads(tmp_path, machine, script, settings, expected):
    assert size(LocalModel(str(tmp_path), script), Settings(**settings), machine) == expected


def test_adapters_take_memory_up_to_their_cache(tmp_path):
    adapters = {name: AdapterSource(name, "", "", 4000 * MIB) for name in "ab"}
    model, machine = LocalModel(str(tmp_path), "inference.py", adapters=adapters), Machine(16, 12_000 * MIB)
    limits = [Settings(adapter_cache_bytes=count * MIB) for count in (3000, 8000, 50_000)]
    assert [size(model, settings, machine).workers for settings in limits] == [2, 1, 1]


@pytest.mark.parametrize(
    ("architecture", "task", "memory", "expected"),
    [
        ("BertForSequenceClassification", None, PLENTY, Sizing(2, 4)),
        ("BertModel", "sentiment-analysis", PLENTY, Sizing(2, 4)),
        ("LlamaForCausalLM", None, PLENTY, Sizing(1, 8)),
        ("T5ForConditionalGeneration", "translation_en_to_de", PLENTY, Sizing(8, 1)),
        ("WhisperForConditionalGeneration", None, 4000 * MIB, Sizing(2, 4)),
    ],
)
def test_workers_by_task(tmp_path, architecture, task, memory, expected):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    assert size(LocalModel(str(tmp_path)), Settings(task=task), Machine(8, memory)) == expected


def test_the_cgroup_sets_the_limits(tmp_path):
    (tmp_path / "cpu.max").write_text("150000 100000")
    (tmp_path / "memory.max").write_text("1000000")
    assert (hardware.cpu_count(tmp_path), hardware.memory_bytes(tmp_path)) == (1, 1000000)


def test_workers_have_neuron_cores_of_their_own(tmp_path):
    for name in ("neuron0", "neuron1"):
        (tmp_path / name).touch()
    machine = Machine(8, PLENTY, neuron_cores=hardware.neuron_core_count(tmp_path, tmp_path))

    def shares(**settings):
        sizing = size(LocalModel(str(tmp_path)), Settings(**settings), machine)
        return sizing.workers, sizing.neuron_cores

    assert shares() == (4, 1)
    (tmp_path / "config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
    assert (shares(), shares(workers=2), shares(neuron_cores_each=1)) == ((1, 4), (2, 2), (4, 1))
    (tmp_path / "neuron_config.json").write_text('{"tp_degree": 2}')
    assert shares() == (2, 2)
    with pytest.raises(StartupError, match="6 NeuronCores"):
        shares(workers=3)
