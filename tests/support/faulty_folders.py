"""Folders that a library would load without an error, and answer wrongly from. Each has the words of its refusal."""

import json
import shutil

from tests.support import models
from tests.support.every_task import hearing, writer


def edit_weights(folder, edit):
    from safetensors.torch import load_file, save_file

    file = folder / "model.safetensors"
    save_file(edit({name: one.clone() for name, one in load_file(file).items()}), file, {"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def _no_tokenizer(folder):
    models.tiny("DistilBertForSequenceClassification").save_pretrained(folder)


def _wrapped(folder):
    models.tiny("BertForSequenceClassification", folder)
    edit_weights(folder, lambda weights: {f"module.{name}": one for name, one in weights.items()})


def _without(part):
    def save(folder):
        models.tiny("BertForSequenceClassification", folder)
        edit_weights(folder, lambda weights: {name: one for name, one in weights.items() if part not in name})

    return save


def _with_distances(folder):
    """As of a BERT with relative positions, which transformers 5 no longer has."""
    models.tiny("BertForSequenceClassification", folder)
    name = "bert.encoder.layer.0.attention.self.distance_embedding.weight"
    edit_weights(folder, lambda weights: weights | {name: weights["classifier.weight"].clone()})


def _own_class(folder):
    models.tiny("BertForSequenceClassification", folder)
    own = {"AutoModelForSequenceClassification": "mine.MyClassifier"}
    edit_json(folder / "config.json", architectures=["MyClassifier"], auto_map=own)


def _own_namesake(folder):
    """Its class has the name of one of transformers', and gives the opposite scores."""
    models.tiny("BertForSequenceClassification", folder)
    (folder / "mine.py").write_text(
        "import transformers\n"
        "class BertForSequenceClassification(transformers.BertForSequenceClassification):\n"
        "    def forward(self, input_ids, attention_mask=None, **others):\n"
        "        outputs = super().forward(input_ids, attention_mask, **others)\n"
        "        outputs.logits = -outputs.logits\n"
        "        return outputs\n"
    )
    own = {"AutoModelForSequenceClassification": "mine.BertForSequenceClassification"}
    edit_json(folder / "config.json", auto_map=own)


def _own_tokenizer(folder):
    models.tiny("BertForSequenceClassification", folder)
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "mine.BertTokenizerFast"]})


def _own_generate(folder):
    writer()(folder)
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(
        "def generate(model, input_ids, **options): return input_ids.repeat(1, 2)"
    )


def _no_pooling_folder(folder):
    shutil.copytree(models.from_hub(models.EMBEDDINGS), folder, dirs_exist_ok=True, ignore=lambda *_: ["1_Pooling"])


def _no_setfit_head(folder):
    shutil.copytree(models.from_hub(models.EMBEDDINGS), folder, dirs_exist_ok=True)
    (folder / "config_setfit.json").write_text("{}")


def _no_base(folder):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "./runs/gone"}')
    (folder / "adapter_model.safetensors").touch()


def _with_ngrams(folder):
    hearing("Wav2Vec2ForCTC")(folder)
    (folder / "language_model").mkdir()
    (folder / "alphabet.json").write_text('{"labels": ["", "⁇", " ", "A", "B"], "is_bpe": false}')


def _saved(class_name):
    return lambda folder: models.tiny(class_name, folder)


# By name: how to save it, the task to serve it with, and a pattern for the refusal.
FAULTS = {
    "no tokenizer": (_no_tokenizer, "", r"has no tokenizer.*save_pretrained"),
    "names that start with module.": (_wrapped, "", r"would be random: bert\.embeddings.*start with 'module\.'"),
    "a base model": (_saved("BertModel"), "text-classification", r"classifier\.bias, classifier\.weight.*a BertModel"),
    "a layer is missing": (_without("layer.1."), "", r"would be random: bert\.encoder\.layer\.1\."),
    "a pooler that is read is missing": (_without("pooler"), "", r"would be random: bert\.pooler"),
    "another task's head": (_saved("BertForSequenceClassification"), "token-classification", "Correct the task"),
    "weights with no place": (_with_distances, "", r"has no place for: .*distance_embedding"),
    "a class of its own": (_own_class, "text-classification", "HF_TRUST_REMOTE_CODE=true"),
    "a class of its own with a stock name": (_own_namesake, "", "HF_TRUST_REMOTE_CODE=true"),
    "a tokenizer of its own with a stock name": (_own_tokenizer, "", "HF_TRUST_REMOTE_CODE=true"),
    "a generate of its own": (_own_generate, "", "HF_TRUST_REMOTE_CODE=true"),
    "no pooling folder": (_no_pooling_folder, "", r"1_Pooling/config\.json is missing"),
    "no SetFit head": (_no_setfit_head, "", r"model_head\.pkl is missing"),
    "a language model without its libraries": (_with_ngrams, "", "has a language model.*pyctcdecode and kenlm"),
    "an adapter without its base": (_no_base, "", r"(?s)an adapter for \./runs/gone.*Save that model in"),
}
