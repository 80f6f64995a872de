"""What the engines and `check` advise works when it is followed. tests/neuron has the same for Neuron's shapes."""

import re

import pytest
from PIL import Image

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import devices
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.checking.agreement import Agreement
from sagemaker_hf_inference.engines.compile import compiler
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.tools.check import check_script, describe
from tests.support import models
from tests.support.services import request

pytestmark = pytest.mark.slow

CALM = {"initializer_range": 0.02}  # weights that survive rounding
HEAD = """
import threading, torch, transformers
from sagemaker_hf_inference import accelerate
def parts(folder):
    return transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
load_fn = parts
@torch.no_grad()
def predict_fn(data, model): return model[0](**model[1](data["inputs"], return_tensors="pt"))[0][0, 0, 0].item()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertModel", folder := tmp_path_factory.mktemp("bert"), **CALM)
    return folder


def refusal(load, folder, **environ):
    with pytest.raises(StartupError) as caught:
        load(folder, **environ)
    return str(caught.value)


def offers_in(message):
    for engine, precisions in re.findall(r"([\w-]+) at ([\w ]+)", message.partition("choose from: ")[2]):
        yield from ({"SAGEMAKER_HF_ENGINE": engine, "SAGEMAKER_HF_PRECISION": one} for one in precisions.split(" or "))


@pytest.mark.parametrize("on_gpu", [False, True], ids=["CPU", "GPU"])
def test_every_engine_and_precision_that_is_offered_serves(load, saved, request, on_gpu):
    if on_gpu:
        request.getfixturevalue("gpu")
    offers = list(offers_in(refusal(load, saved, SAGEMAKER_HF_ENGINE="torch", SAGEMAKER_HF_PRECISION="int8")))
    assert len(offers) == (4 if on_gpu else 7)
    for offer in offers:
        if on_gpu or offer["SAGEMAKER_HF_PRECISION"] != "half" or hardware.has_bf16():
            assert load(saved, **offer).description.engine.startswith(", ".join(offer.values()))


@pytest.mark.parametrize("is_optimized", [False, True], ids=["by a flag", "by an optimized folder"])
def test_an_engine_that_fails_names_a_way_to_serve(load, saved, tmp_path, monkeypatch, is_optimized):
    def fail(*_):
        raise CompileError("it broke")

    monkeypatch.setattr(compiler.Compiler, "engine", fail)
    if is_optimized:
        monkeypatch.setattr(optimized, "read_note", lambda folder: {"engine": "onnx", "precision": "int8"})
    message = refusal(load, saved, SAGEMAKER_HF_PRECISION="" if is_optimized else "int8")
    assert load(saved, SAGEMAKER_HF_ENGINE=re.search(r"--engine (\w+) and no --precision", message)[1]).ask("Hi")


def variable_in(message):
    return re.search(r"SAGEMAKER_\w+", message)[0]


def test_a_compile_gets_the_time_and_the_cache_the_room_that_their_variables_give(load, saved, tmp_path, caplog):
    environ = {"SAGEMAKER_HF_CACHE": str(tmp_path), "SAGEMAKER_HF_CACHE_BYTES": "1"}
    assert load(saved, SAGEMAKER_HF_COMPILE_TIMEOUT="0.001", **environ).description.engine.startswith("torch")
    environ[variable_in(caplog.messages[-1])] = "300"
    assert load(saved, **environ).description.engine.startswith("onnx")
    environ[variable_in(caplog.messages[-1])] = str(10**9)
    caplog.clear()
    load(saved, SAGEMAKER_HF_PRECISION="int8", **environ)
    assert "CACHE_BYTES" not in caplog.text


def test_a_gpu_that_does_not_start_gives_way_to_the_cpu(load, saved, monkeypatch):
    monkeypatch.setattr(devices, "_torch_fault", lambda: "the driver is too old")
    message = refusal(load, saved, has_gpu=True, SAGEMAKER_HF_CPU_FALLBACK="false")
    assert load(saved, has_gpu=True, **dict(re.findall(r"set (\w+)=(\w+)", message))).ask("Hi")


def test_a_model_that_cannot_be_checked_can_once_it_is_passed_with_its_tokenizer(load, saved, tmp_path):
    source = f"""
def load_fn(folder):
    network, tokenizer = parts("{saved}")
    network.name_or_path = ""
    GIVE((network, tokenizer))
    return network, tokenizer, transformers.AutoTokenizer.from_pretrained("{saved}")
"""
    message = refusal(load, models.with_script(tmp_path, f"{HEAD}{source}GIVE = len"), SAGEMAKER_HF_PRECISION="int8")
    assert "accelerate((model, tokenizer))" in message
    service = load(models.with_script(tmp_path, f"{HEAD}{source}GIVE = accelerate"), SAGEMAKER_HF_PRECISION="int8")
    assert service.description.engine.startswith("onnx, int8")


def test_samples_of_the_wrong_kind_name_the_right_one(load, saved, tmp_path):
    (pictures := tmp_path / "pictures").mkdir()
    for shade in (0, 200):
        Image.new("RGB", (40, 40), (shade, 90, 30)).save(pictures / f"{shade}.png")
    (texts := tmp_path / "texts.txt").write_text("One text.\nAnd another.\n")
    models.tiny("ViTModel", sees := tmp_path / "sees", image_size=32, patch_size=16, **CALM)
    models.save_image_processor(sees)
    models.with_script(sees, HEAD + "def load_fn(folder): return transformers.AutoModel.from_pretrained(folder)")
    reads = models.with_script(tmp_path / "reads", HEAD, saved)
    for folder, wrong, right, words in [
        (sees, texts, pictures, "a folder of them"),
        (reads, pictures, texts, "a text"),
    ]:
        assert words in refusal(load, folder, SAGEMAKER_HF_ENGINE="onnx", SAGEMAKER_HF_SAMPLES=str(wrong))
        assert load(folder, SAGEMAKER_HF_ENGINE="onnx", SAGEMAKER_HF_SAMPLES=str(right)).description.engine


def test_near_ties_count_once_the_samples_are_the_users(load, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setenv("SAGEMAKER_HF_CACHE", str(tmp_path / "cache"))  # which no other test has filled, or will read
    models.tiny("BertForSequenceClassification", tmp_path, **CALM)
    # The check of all samples finds four near ties, and the few rows that are stored with the engine agree.
    monkeypatch.setattr(compiler, "compare", lambda expected, _: Agreement(68, 0 if len(expected) in (1, 3) else 4))
    load(tmp_path, SAGEMAKER_HF_PRECISION="int8")
    assert re.search(r"64 of 68 labels the same.*near ties do not count.*--samples", caplog.text)
    (tmp_path / "mine.txt").write_text("One text.\nAnd another.\n")
    assert "64 of 68" in refusal(
        load, tmp_path, SAGEMAKER_HF_PRECISION="int8", SAGEMAKER_HF_SAMPLES=f"{tmp_path}/mine.txt"
    )


def test_a_bart_classifier_answers_with_its_special_tokens(load, tmp_path):
    sizes = {f"{part}_{name}": 4 for part in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    models.tiny("BartForSequenceClassification", tmp_path, decoder_layers=1, eos_token_id=102, **sizes)
    service = load(tmp_path)
    assert "add_special_tokens" in service.refusal("Hi there", add_special_tokens=False)
    assert service.ask("Hi there", add_special_tokens=True)


@pytest.mark.parametrize(
    ("hook", "warning"),
    [
        ("model[0].pooler.dense.bias.data.fill_(data['inputs'] == 'b')", "changed its model"),
        ("threading.Event().wait(0.05)", "while others wait"),
    ],
)
def test_a_script_that_must_not_overlap_is_served_without_the_switch(load, saved, tmp_path, caplog, hook, warning):
    source = f"{HEAD}plain = predict_fn\ndef predict_fn(data, model):\n    {hook}\n    return plain(data, model)\n"
    source = source.replace(
        "load_fn = parts", "def load_fn(f): (p := parts(f))[0].pooler.dense.bias.data.zero_(); return p"
    )
    for switch in ("BATCH_HOOKS = True", ""):
        caplog.clear()
        service = load(
            models.with_script(tmp_path, source + switch, switch and saved), SAGEMAKER_HF_STALL_SECONDS="0.01"
        )
        assert [one.status for one in service.handle([request({"inputs": text}) for text in "ab"])] == [200, 200]
        assert bool(re.search(f"{warning}.*eave out --batch-hooks and BATCH_HOOKS", caplog.text)) == bool(switch)


def test_a_trial_gets_the_time_that_its_variable_gives(tmp_path):
    folder = str(models.with_script(tmp_path, "def load_fn(folder): return 1\ndef predict_fn(data, model): return 1"))
    (tmp_path / "samples.txt").write_text("a\nb\n")
    environ = {"SAGEMAKER_HF_SAMPLES": str(tmp_path / "samples.txt"), "SAGEMAKER_STARTUP_TIMEOUT": "0.001"}
    description = describe(folder, Settings())
    with pytest.raises(StartupError, match="trial took more") as caught:
        check_script(folder, description, Settings.read(environ), None)
    settings = Settings.read(environ | {variable_in(str(caught.value)): "300"})
    assert check_script(folder, description, settings, None).findings["Repeated"].startswith("the same answers")
