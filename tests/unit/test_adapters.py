"""A folder as peft saves it gives peft's answers."""

import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models import contents, hub
from tests.support import models, reference
from tests.support.every_task import CASES
from tests.support.faulty_folders import edit_json
from tests.support.generation import GREEDY
from tests.support.services import close_to

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

TEXT = "The ferry was late again."
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}


def trained(model, config, folder, by=0.1):
    """The adapter as if training had changed it, which a fresh one has not."""
    torch.manual_seed(1)
    adapted = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weight in [one for one in adapted.parameters() if one.requires_grad]:
            weight.add_(torch.randn_like(weight) * by)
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
    ids = reference.copy_of(adapted).generate(**prompt, **GREEDY)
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
    assert answer == close_to(reference.copy_of(model).encode([TEXT]), 1e-4)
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
    models.pack(tmp_path / "adapter", tmp_path / "model.tar.gz")
    shutil.rmtree(tmp_path / "pretrained")
    assert scores(load(tmp_path / "model.tar.gz", **ON_TORCH)) == close_to(expected, 1e-4)


def test_a_folder_that_is_no_model_is_never_packed_as_a_base(tmp_path):
    classifier(tmp_path)
    (tmp_path / "pretrained/model.safetensors").unlink()
    assert "base/config.json" not in contents.files_to_ship(tmp_path / "adapter", None, [])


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


@pytest.mark.parametrize("beside", ["its base", "the merged model"])
@pytest.mark.parametrize("task", ["SEQ_CLS", "FEATURE_EXTRACTION"])
def test_with_its_base_gone_the_weights_beside_an_adapter_are_used(load, tmp_path, beside, task):
    """Another head than the adapter's shows the base, and otherwise the adapter's own change tells."""
    model = models.tiny("BertModel" if task == "FEATURE_EXTRACTION" else "BertForSequenceClassification", tmp_path)
    adapted = trained(model, peft.LoraConfig(task_type=task, lora_alpha=64), tmp_path)
    output = adapted(**models.tokenizer()(TEXT, return_tensors="pt"))[0]
    if beside == "the merged model":
        adapted.merge_and_unload().save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/opt/ml/input/data/gone")
    service = load(tmp_path, **ON_TORCH)
    if task == "SEQ_CLS":
        assert scores(service) == close_to(output[0].softmax(-1), 1e-4)
    else:
        assert service.ask(TEXT) == close_to(output, 1e-3)


@pytest.mark.parametrize("kind", ["LoRA", "IA3"])
def test_a_frozen_head_does_not_make_the_base_pass_for_the_merged_model(load, tmp_path, kind):
    """Only a LoRA's change shows in the weights."""
    lora = peft.LoraConfig(task_type="SEQ_CLS", lora_alpha=64)
    config = lora if kind == "LoRA" else peft.IA3Config(task_type="SEQ_CLS")
    adapted = trained(models.tiny("BertForSequenceClassification", tmp_path), config, tmp_path)
    head = adapted.classifier
    head.modules_to_save["default"].load_state_dict(head.original_module.state_dict())
    adapted.save_pretrained(tmp_path)
    expected = adapted(**models.tokenizer()(TEXT, return_tensors="pt")).logits[0].softmax(-1)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/opt/ml/input/data/gone")
    if kind == "LoRA":
        assert scores(load(tmp_path, **ON_TORCH)) == close_to(expected, 1e-4)
    else:
        with pytest.raises(StartupError, match=r"is not here.*move them"):
            load(tmp_path, **ON_TORCH)


@pytest.mark.parametrize(
    ("named", "place"),
    [
        ("~nobody-here/runs/bert", "base"),
        ("/" + "long" * 100, "base"),
        ("/home/trainer/runs/bert", "bert"),
        ("C:\\runs\\bert", "bert"),
    ],
    ids=lambda value: value[:20],
)
def test_a_base_inside_the_folder_is_found_wherever_it_once_was(load, tmp_path, named, place):
    expected = classifier(tmp_path)
    (tmp_path / "pretrained").rename(tmp_path / "adapter" / place)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=named)
    assert scores(load(tmp_path / "adapter", **ON_TORCH)) == close_to(expected, 1e-4)


def test_a_path_in_another_machines_hub_cache_names_a_hub_model(load, tmp_path):
    base = models.from_hub(models.RANKING)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    adapted = trained(model, peft.LoraConfig(task_type="SEQ_CLS"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path="/home/trainer/" + "/".join(base.parts[-4:]))
    expected = adapted(**models.tokenizer()(TEXT, return_tensors="pt")).logits[0]  # its config asks for raw scores
    assert scores(load(tmp_path, HF_TASK="text-classification", **ON_TORCH)) == close_to(expected, 1e-4)


def test_a_quantized_base_that_cannot_run_says_how_to_name_another(load, tmp_path):
    expected = classifier(tmp_path)
    shutil.copytree(tmp_path / "pretrained", tmp_path / "full")
    in_four_bits = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    edit_json(tmp_path / "pretrained/config.json", quantization_config=in_four_bits)
    with pytest.raises(StartupError, match=r"(?s)is quantized.*full precision.*base_model_name_or_path") as refusal:
        load(tmp_path / "adapter", **ON_TORCH)
    assert "Traceback" not in str(refusal.value)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tmp_path / "full"))
    assert scores(load(tmp_path / "adapter", **ON_TORCH)) == close_to(expected, 1e-4)


TOKENS = [464, 26450, 373, 2739, 757, 13]  # TEXT, to GPT-2's tokenizer
ON_A_TIED_DECODER = {
    "lm_head": (peft.LoraConfig, {"target_modules": ["q_proj", "lm_head"]}, True),
    "embed_tokens": (peft.LoraConfig, {"target_modules": ["embed_tokens"]}, True),
    "trainable tokens": (peft.LoraConfig, {"trainable_token_indices": TOKENS}, True),
    "new tokens": (peft.LoraConfig, {"trainable_token_indices": [50257]}, True),
    "a saved head": (peft.LoraConfig, {"modules_to_save": ["lm_head"]}, True),
    "a bias with no place": (peft.LoraConfig, {"lora_bias": True}, False),
    "aLoRA": (peft.LoraConfig, {"alora_invocation_tokens": TOKENS[2:4]}, False),
    "prompt tuning": (peft.PromptTuningConfig, {"num_virtual_tokens": 3}, False),
    "prefix tuning": (peft.PrefixTuningConfig, {"num_virtual_tokens": 3}, False),
}


@pytest.mark.parametrize("kind", ON_A_TIED_DECODER)
def test_any_adapter_writes_what_peft_writes(load, tmp_path, kind):
    config, options, is_merged = ON_A_TIED_DECODER[kind]
    sizes = {"hidden_size": 16, "num_key_value_heads": 4}
    base = models.tiny_writer("LlamaForCausalLM", tmp_path / "pretrained", tie_word_embeddings=True, **sizes)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    words, text = transformers.AutoTokenizer.from_pretrained(base), TEXT
    if kind == "new tokens":
        words.add_tokens(["<tool>"])
        model.resize_token_embeddings(len(words), mean_resizing=False)
        words.save_pretrained(tmp_path / "adapter")
        text += "<tool>"
    adapted = trained(model, config(task_type="CAUSAL_LM", **options), tmp_path / "adapter", by=0.5)
    ids = reference.copy_of(adapted).generate(**words(text, return_tensors="pt"), **GREEDY)[0].tolist()
    if kind == "aLoRA":
        with pytest.raises(StartupError, match="Leave out --engine"):
            load(tmp_path / "adapter", SAGEMAKER_HF_ENGINE="openvino")
    service = load(tmp_path / "adapter", **ON_TORCH if is_merged else {})
    assert service.ask(text, return_tensors=True, **GREEDY) == [{"generated_token_ids": ids}]
    assert any("default" in name for name in service.pipeline.model.state_dict()) != is_merged
    stream = service.send({"inputs": text, "parameters": GREEDY, "stream": True}).body.decode()
    assert re.findall(r'"id": ?(\d+)', stream) == list(map(str, ids[-GREEDY["max_new_tokens"] :]))


@pytest.mark.parametrize("options", [{"target_modules": ["q", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_t5_whose_tie_also_scales_its_output(load, tmp_path, options):
    CASES["summarization"].save(tmp_path / "pretrained")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "pretrained")
    adapted = trained(model, peft.LoraConfig(task_type="SEQ_2_SEQ_LM", **options), tmp_path / "adapter")
    inputs = {"input_ids": torch.tensor([TOKENS]), "decoder_input_ids": torch.tensor([TOKENS])}
    service = load(tmp_path / "adapter", **ON_TORCH)
    assert service.pipeline.model(**inputs).logits.allclose(adapted(**inputs).logits, atol=1e-4)
    assert list(service.ask(TEXT, max_new_tokens=2)[0]) == ["generated_text"]


def test_whisper_with_an_adapter_on_its_tied_output(load, tmp_path):
    case, base = CASES["automatic-speech-recognition, Whisper"], tmp_path / "pretrained"
    case.save(base)
    config = peft.LoraConfig(task_type="SEQ_2_SEQ_LM", target_modules=["q_proj", "proj_out"])
    adapted = trained(transformers.AutoModelForSpeechSeq2Seq.from_pretrained(base), config, tmp_path / "adapter", by=1)
    stock = reference.pipeline("automatic-speech-recognition", base)
    stock.apply(setattr, "model", adapted.get_base_model())
    samples = np.sin(np.arange(16_000, dtype=np.float32) / 9)
    sound = {"raw": samples.tolist(), "sampling_rate": 16_000}
    expected = stock(samples, **case.parameters)
    assert load(tmp_path / "adapter").ask(sound, **case.parameters) == expected


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_classifies_pairs_in_a_batch(load, tmp_path, kind):
    models.tiny("BertForSequenceClassification", tmp_path / "pretrained")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "pretrained")
    adapted = trained(model, kind(task_type="SEQ_CLS", num_virtual_tokens=4), tmp_path / "adapter")
    pairs = [{"text": TEXT, "text_pair": pair} for pair in ("Yes.", "It was on time, for once.")]
    rows = [models.tokenizer()(**pair, return_tensors="pt") for pair in pairs]
    expected = [adapted(**row).logits.softmax(-1).max().item() for row in rows]
    service = load(tmp_path / "adapter", **{} if kind is peft.PromptTuningConfig else ON_TORCH)
    assert [one["score"] for one in service.ask(pairs)] == close_to(expected, 1e-4)
    assert service.ask("late " * 200, truncation=True)  # which leaves room for the prompt


def test_a_learned_prompt_does_not_shift_the_labels_of_tokens(load, tmp_path):
    models.tiny("BertForTokenClassification", tmp_path / "pretrained")
    model = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "pretrained")
    adapted = trained(model, peft.PromptTuningConfig(task_type="TOKEN_CLS", num_virtual_tokens=4), tmp_path / "adapter")
    expected = adapted(**models.tokenizer()(TEXT, return_tensors="pt")).logits[0, 4 + 1 : -1].softmax(-1).amax(-1)
    assert [one["score"] for one in load(tmp_path / "adapter", **ON_TORCH).ask(TEXT)] == close_to(expected, 1e-4)


def test_a_script_may_generate_with_a_learned_prompt(load, tmp_path):
    base = models.tiny_writer("LlamaForCausalLM", tmp_path / "pretrained")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = trained(transformers.AutoModelForCausalLM.from_pretrained(base), config, tmp_path / "adapter")
    script = f"""
        import peft, torch
        def load_fn(folder): return peft.AutoPeftModelForCausalLM.from_pretrained(folder)
        def predict_fn(data, model):
            ids = torch.tensor([data["inputs"]])
            return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **{GREEDY}).tolist()
    """
    ids = torch.tensor([TOKENS])
    expected = (
        reference.copy_of(adapted).generate(input_ids=ids, attention_mask=torch.ones_like(ids), **GREEDY).tolist()
    )
    assert load(models.with_script(tmp_path / "adapter", script)).ask(TOKENS) == expected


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
