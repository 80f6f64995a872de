"""A folder is served with its own weights and words, or start-up stops."""

import json

import onnx.parser
import pytest
import torch
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from tests.support import models
from tests.support.faulty_folders import FAULTS, edit_json, edit_weights
from tests.support.media import in_base64, picture, tone
from tests.support.services import close_to

pytestmark = pytest.mark.both_transformers

ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
CLASSIFIES = """
def predict_fn(data, loaded):
    return loaded[0](**loaded[1](data["inputs"], return_tensors="pt")).logits[0].tolist()
"""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_folder_that_would_answer_wrongly_is_refused(load, tmp_path, fault):
    save, task, words = FAULTS[fault]
    save(tmp_path)
    with pytest.raises(StartupError, match=words):
        load(tmp_path, HF_TASK=task, **ON_TORCH)


@pytest.mark.parametrize("fault", ["no tokenizer", "names that start with module.", "a base model"])
@pytest.mark.parametrize(
    "loaded",
    [
        "pipeline('text-classification', folder)",
        "AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)",
    ],
)
def test_also_when_a_script_loads_it(load, tmp_path, fault, loaded):
    save, _, words = FAULTS[fault]
    save(tmp_path)
    imports = "from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline"
    with pytest.raises(StartupError, match=words):
        load(models.with_script(tmp_path, f"{imports}\ndef load_fn(folder): return {loaded}\n{CLASSIFIES}"), **ON_TORCH)


def test_the_setting_that_a_refusal_names_turns_it_into_a_warning(load, tmp_path, caplog):
    models.tiny("BertModel", tmp_path)
    service = load(tmp_path, HF_TASK="text-classification", SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS="true", **ON_TORCH)
    assert service.ask("A day.")[0]["label"].startswith("LABEL_")
    assert "which would be random: classifier.bias" in caplog.text


def test_that_setting_also_transcribes_without_a_language_model(load, tmp_path, caplog):
    FAULTS["a language model without its libraries"][0](tmp_path)
    service = load(tmp_path, SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS="true")
    assert (list(service.ask(in_base64(tone(1)))), "has a language model" in caplog.text) == (["text"], True)


@pytest.mark.slow
def test_with_trust_a_models_own_generate_writes_the_answer(load, tmp_path):
    FAULTS["a generate of its own"][0](tmp_path)
    answer = load(tmp_path, HF_TRUST_REMOTE_CODE="true").ask("a day", return_full_text=False)
    assert answer[0]["generated_text"].strip() == "a day"


def test_a_models_own_class_with_a_stock_name_runs_with_trust_and_the_stock_one_without_auto_map(load, tmp_path):
    FAULTS["a class of its own with a stock name"][0](tmp_path)
    logits = models.tiny("BertForSequenceClassification")(**models.tokenizer()("A day.", return_tensors="pt")).logits
    (own,) = load(tmp_path, HF_TRUST_REMOTE_CODE="true", **ON_TORCH).ask("A day.")
    config = json.loads((tmp_path / "config.json").read_text())
    del config["auto_map"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (stock,) = load(tmp_path, **ON_TORCH).ask("A day.")
    assert (own["label"], stock["label"]) == (f"LABEL_{logits.argmin()}", f"LABEL_{logits.argmax()}")


def test_an_own_class_for_another_task_needs_no_trust(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    edit_json(tmp_path / "config.json", auto_map={"AutoModelForMaskedLM": "mine.Filler"})
    assert load(tmp_path, **ON_TORCH).ask("A day.")


def test_an_onnx_models_own_tokenizer_runs_only_with_trust(load, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda question: pytest.fail("transformers asked on the terminal"))
    graph = """
        <ir_version: 8, opset_import: ["": 17]>
        ids (int64[rows, tokens] input_ids) => (float[rows, tokens, 1] last_hidden_state) <int64[1] last = {2}> {
            numbers = Cast<to = 1>(input_ids)
            last_hidden_state = Unsqueeze(numbers, last)
        }
    """
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    models.tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.BertConfig): model_type = 'own'\n"
        "class OwnTokenizer(transformers.BertTokenizerFast): ..."
    )
    config = {"model_type": "own", "architectures": ["BertModel"], "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StartupError, match="HF_TRUST_REMOTE_CODE=true"):
        load(tmp_path, HF_TASK="feature-extraction")
    service = load(tmp_path, HF_TASK="feature-extraction", HF_TRUST_REMOTE_CODE="true")
    assert type(service.pipeline.tokenizer).__name__ == "OwnTokenizer"
    assert service.ask("a day") == [[[101], [1037], [2154], [102]]]


@pytest.mark.parametrize("saved_as", ["BertForMaskedLM", "BertForSequenceClassification"])
def test_a_pooler_or_a_head_that_goes_unused_is_no_fault(load, tmp_path, saved_as):
    encoder = models.tiny(saved_as, tmp_path).bert
    expected = encoder(**models.tokenizer()("A day.", return_tensors="pt")).last_hidden_state
    assert load(tmp_path, HF_TASK="feature-extraction", **ON_TORCH).ask("A day.") == close_to(expected)


def test_a_missing_pooler_is_refused_only_when_it_is_asked_for(load, tmp_path):
    models.tiny("ViTForImageClassification", image_size=32, patch_size=16).save_pretrained(tmp_path)
    models.save_image_processor(tmp_path)
    service = load(tmp_path, HF_TASK="image-feature-extraction", **ON_TORCH)
    assert "without a pooler" in service.refusal(in_base64(picture()), pool=True)
    assert len(service.ask(in_base64(picture()))[0]) == 5


def test_a_script_may_fill_what_the_checkpoint_lacks(load, tmp_path):
    trained = models.tiny("BertForSequenceClassification", tmp_path)
    torch.save(trained.classifier.state_dict(), tmp_path / "head.pt")
    edit_weights(tmp_path, lambda weights: {name: one for name, one in weights.items() if "classifier" not in name})
    script = """
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
def load_fn(folder):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    model.classifier.load_state_dict(torch.load(f"{folder}/head.pt"))
    return model, AutoTokenizer.from_pretrained(folder)
"""
    expected = trained(**models.tokenizer()("A day.", return_tensors="pt")).logits[0]
    assert load(models.with_script(tmp_path, script + CLASSIFIES)).ask("A day.") == close_to(expected)


def test_distilbert_with_the_tokenizer_that_version_5_saves_for_it(load, tmp_path):
    model = models.tiny("DistilBertForSequenceClassification", tmp_path)
    expected = model(models.tokenizer()("A day.", return_tensors="pt").input_ids).logits.softmax(-1).max().item()
    assert load(tmp_path, **ON_TORCH).ask("A day.")[0]["score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("family", "reads_types"), [("Albert", True), ("DistilBert", False)])
def test_a_pair_has_token_types_if_the_model_reads_them(load, tmp_path, family, reads_types):
    """As in transformers 4, whatever class of tokenizer the folder names."""
    model = models.tiny(f"{family}ForSequenceClassification", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}'
    )
    (tmp_path / "config.json").write_text(
        (tmp_path / "config.json").read_text().replace(transformers.__version__, "4.57.0")
    )
    inputs = models.tokenizer()("A day.", "A night.", return_token_type_ids=reads_types, return_tensors="pt")
    answer = load(tmp_path, **ON_TORCH).ask({"text": "A day.", "text_pair": "A night."})
    assert answer["score"] == pytest.approx(model(**inputs).logits.softmax(-1).max().item(), abs=1e-5)
