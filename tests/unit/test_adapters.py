"""A folder as peft saves it gives peft's answers."""

import shutil

import peft
import pytest
import torch
import transformers

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.models import archive, hub
from tests.support import models
from tests.support.faulty_folders import edit_json
from tests.support.generation import GREEDY
from tests.support.services import close_to

pytestmark = pytest.mark.slow

TEXT = "The ferry was late again."
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}


def trained(model, config, folder):
    """The adapter as if training had changed it, which a fresh one has not."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in [one for one in adapted.parameters() if one.requires_grad]:
            weight.add_(torch.randn_like(weight) * 0.1)
    adapted.save_pretrained(folder)
    return adapted


def classifier(tmp_path, config=None, labels=3):
    models.tiny("BertForMaskedLM", tmp_path / "pretrained")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "pretrained", num_labels=labels)
    config = config or peft.LoraConfig(task_type="SEQ_CLS", modules_to_save=["pooler"])
    adapted = trained(model, config, tmp_path / "adapter")
    return adapted(**models.tokenizer()(TEXT, return_tensors="pt")).logits[0].softmax(-1).tolist()


def scores(service):
    return [one["score"] for one in sorted(service.ask(TEXT, top_k=None), key=lambda one: one["label"])]


@pytest.mark.parametrize(
    ("kind", "options"), [(peft.LoraConfig, {}), (peft.LoraConfig, {"use_dora": True}), (peft.IA3Config, {})]
)
def test_a_classifier_is_merged_and_compiled(load, tmp_path, kind, options):
    expected = classifier(tmp_path, kind(task_type="SEQ_CLS", modules_to_save=["pooler"], **options))
    service = load(tmp_path / "adapter")
    assert (service.description.task, service.description.engine) == (
        "text-classification",
        "onnx, fp32, without padding",
    )
    assert scores(service) == close_to(expected, 1e-4)


def test_a_head_that_the_adapter_did_not_save_is_refused(load, tmp_path):
    """The base has no pooler, so that was random in training, and is lost."""
    classifier(tmp_path, peft.LoraConfig(task_type="SEQ_CLS"))
    with pytest.raises(StartupError, match=r"would be random: bert\.pooler"):
        load(tmp_path / "adapter", **ON_TORCH)


@pytest.mark.parametrize("added", [[], ["<tool>"]])
def test_a_decoder_writes_what_peft_writes(load, tmp_path, added):
    base = models.tiny_writer("LlamaForCausalLM", tmp_path / "pretrained")
    model, words = (
        transformers.AutoModelForCausalLM.from_pretrained(base),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    plain = model.generate(**words(TEXT, return_tensors="pt"), **GREEDY)
    if words.add_tokens(added):
        model.resize_token_embeddings(len(words), mean_resizing=False)
        words.save_pretrained(tmp_path / "adapter")
    adapted = trained(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=64), tmp_path / "adapter")
    prompt = words(TEXT + "".join(added), return_tensors="pt")
    ids = adapted.generate(**prompt, **GREEDY)
    assert ids[0, -8:].tolist() != plain[0, -8:].tolist()
    answer = load(tmp_path / "adapter", **ON_TORCH).ask(TEXT + "".join(added), return_tensors=True, **GREEDY)
    assert answer == [{"generated_token_ids": ids[0].tolist()}]


def test_a_sentence_transformer_with_an_adapter(load, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(models.EMBEDDINGS)
    plain = model.encode([TEXT])
    model.add_adapter(peft.LoraConfig(task_type="FEATURE_EXTRACTION", init_lora_weights=False, lora_alpha=32))
    model.save(str(tmp_path), create_model_card=False)
    answer = load(tmp_path, **ON_TORCH).ask([TEXT])["embeddings"]
    assert answer == close_to(model.encode([TEXT]), 1e-4)
    assert answer != close_to(plain, 1e-4)


def test_the_token_and_the_adapters_revision_reach_the_bases_download(load, tmp_path, monkeypatch):
    expected, asked = classifier(tmp_path), []
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="team/private", revision="v2")

    def download(model_id, settings):
        asked.append((model_id, settings.revision, settings.hub_token))
        return tmp_path / "pretrained"

    monkeypatch.setattr(hub, "download", download)
    service = load(tmp_path / "adapter", HF_API_TOKEN="hf_ours", HF_MODEL_REVISION="of-the-adapter", **ON_TORCH)
    assert (asked, scores(service)) == ([("team/private", "v2", "hf_ours")], close_to(expected, 1e-4))


def test_an_archive_brings_a_local_base_along(load, tmp_path):
    expected = classifier(tmp_path)
    archive.pack(tmp_path / "adapter", tmp_path / "model.tar.gz")
    shutil.rmtree(tmp_path / "pretrained")
    assert scores(load(tmp_path / "model.tar.gz", **ON_TORCH)) == close_to(expected, 1e-4)


def test_a_folder_that_is_no_model_is_never_packed_as_a_base(tmp_path):
    classifier(tmp_path)
    (tmp_path / "pretrained/model.safetensors").unlink()
    assert "base/config.json" not in archive.files_to_pack(tmp_path / "adapter", tmp_path / "model.tar.gz", None)


def test_an_adapter_for_another_base_is_refused(load, tmp_path):
    classifier(tmp_path)
    models.tiny("BertForMaskedLM", tmp_path / "pretrained", num_hidden_layers=3)
    with pytest.raises(StartupError, match=r"does not fit .*: it lacks .*layer\.2\."):
        load(tmp_path / "adapter", **ON_TORCH)


@pytest.mark.parametrize("beside", ["its base", "the merged model", "another model"])
def test_whole_weights_beside_an_adapter_are_never_just_ignored(load, tmp_path, beside):
    expected = classifier(tmp_path)
    if beside == "the merged model":
        load(tmp_path / "adapter", **ON_TORCH).pipeline.model.half().save_pretrained(tmp_path / "adapter")
    else:
        models.tiny("BertForMaskedLM", tmp_path / "adapter", initializer_range=0.3 if beside == "its base" else 0.2)
    if beside == "another model":
        with pytest.raises(StartupError, match=r"another model's weights.*move them"):
            load(tmp_path / "adapter", **ON_TORCH)
    else:
        assert scores(load(tmp_path / "adapter", **ON_TORCH)) == close_to(expected, 1e-4)


def test_prompt_tuning_is_refused(load, tmp_path):
    classifier(tmp_path, peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2))
    with pytest.raises(StartupError, match=r"cannot be merged\. Load it with peft in a load_fn"):
        load(tmp_path / "adapter", **ON_TORCH)


@pytest.mark.parametrize(
    "loaded",
    [
        "peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3)",
        "peft.PeftModel.from_pretrained(Auto.from_pretrained(f'{folder}/../pretrained', num_labels=3), folder)",
        "peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=3).merge_and_unload()",
        "Auto.from_pretrained(folder, num_labels=3)",
    ],
)
def test_a_script_may_load_the_adapter_itself(load, tmp_path, loaded):
    expected = classifier(tmp_path)
    script = f"""
        import peft
        from transformers import AutoModelForSequenceClassification as Auto, AutoTokenizer
        def load_fn(folder): return {loaded}.eval(), AutoTokenizer.from_pretrained(f"{{folder}}/../pretrained")
        def predict_fn(data, loaded):
            return loaded[0](**loaded[1](data["inputs"], return_tensors="pt")).logits[0].softmax(-1).tolist()
    """
    assert load(models.with_script(tmp_path / "adapter", script)).ask(TEXT) == close_to(expected, 1e-4)
