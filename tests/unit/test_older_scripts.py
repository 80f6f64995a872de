"""Scripts for transformers 4 run unchanged. These tests run on 4.57 too, which shows that they expect what it gives."""

import json
import sys
import textwrap

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.handler.compat.torchserve import BaseHandler
from sagemaker_hf_inference.handler.context import Context
from tests.support import models
from tests.support.every_task import CASES
from tests.support.services import close_to

pytestmark = pytest.mark.both_transformers

on_five = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="about what transformers 5 lacks")
PAIR = [101, 1037, 2154, 102, 2305, 102]  # [CLS] a day [SEP] night [SEP]


@pytest.fixture
def run(load, tmp_path):
    """The answer of a script whose predict_fn has these lines, and whose load_fn returns `loaded`."""

    def answer(folder, lines, loaded="None"):
        *first, last = textwrap.dedent(lines).strip().splitlines()
        body = textwrap.indent("\n".join([*first, f"return {last}"]), "    ")
        script = "import torch, transformers as t\n"
        script += f"FOLDER = {str(folder)!r}\ndef load_fn(_): return {loaded}\ndef predict_fn(data, model):\n{body}"
        response = load(models.with_script(tmp_path / "script", script), SAGEMAKER_HF_ENGINE="torch").send({})
        return json.loads(response.body)

    return answer


def test_a_tokenizers_values_fit_distilberts_arguments(run):
    lines = """
        inputs = t.AutoTokenizer.from_pretrained(FOLDER)("The soup was lovely.", return_tensors="pt")
        model(*inputs.values()).logits.softmax(-1)[0, 1].item()
    """
    loaded = "t.AutoModelForSequenceClassification.from_pretrained(FOLDER)"
    assert run(models.from_hub(models.SENTIMENT), lines, loaded) == pytest.approx(0.99985, abs=1e-5)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("model.encode_plus('a day', 'night')['input_ids']", PAIR),
        ("model.encode_plus('a', max_length=4, padding='max_length')['attention_mask']", [1, 1, 1, 0]),
        ("model.batch_encode_plus([('a day', 'night')])['input_ids']", [PAIR]),
        ("model.batch_encode_plus(['a', 'day'])['input_ids']", [[101, 1037, 102], [101, 2154, 102]]),
        ("model.build_inputs_with_special_tokens([1037, 2154], [2305])", PAIR),
        ("model.create_token_type_ids_from_sequences([1037, 2154], [2305])", [0, 0, 0, 0, 1, 1]),
        ("model.batch_decode(torch.tensor([1037, 2154]))", ["a", "day"]),
        ("model.batch_decode([[1037, 2154]])", ["a day"]),
        ("model.additional_special_tokens", []),
        ("t.BertTokenizer(vocab_file=f'{FOLDER}/vocab.txt')('a day', 'night')['input_ids']", PAIR),
    ],
)
def test_a_tokenizers_removed_methods(run, expression, expected):
    loaded = "t.AutoTokenizer.from_pretrained(FOLDER, use_auth_token=False)"
    assert run(models.from_hub(models.EMBEDDINGS), expression, loaded) == expected


def test_targets_of_a_sequence_model(run):
    lines = """
        with model.as_target_tokenizer():
            labels = model(["Haus"])["input_ids"]
        [labels, model.prepare_seq2seq_batch(["house"], ["Haus"])["labels"]]
    """
    assert run(models.from_hub(models.SEQ2SEQ), lines, "t.AutoTokenizer.from_pretrained(FOLDER)") == [[[4598, 1]]] * 2


def test_a_chats_ids_go_straight_to_generate(run, tmp_path):
    lines = """
        words, chat = t.AutoTokenizer.from_pretrained(FOLDER), [{"role": "user", "content": "Hi ."}]
        ids = words.apply_chat_template(chat, return_tensors="pt").to("cpu")
        new = model.generate(ids, max_new_tokens=2, do_sample=False).shape[1] - ids.shape[1]
        [new, words.decode(words.apply_chat_template(chat), clean_up_tokenization_spaces=True)]
    """
    loaded = "t.AutoModelWithLMHead.from_pretrained(FOLDER, resume_download=True, load_in_8bit=False)"
    assert run(models.tiny_writer("GPT2LMHeadModel", tmp_path / "model"), lines, loaded) == [2, "user: Hi.\nassistant:"]


@on_five
def test_and_a_script_for_five_gets_its_fields(run, tmp_path):
    lines = """
        words = t.AutoTokenizer.from_pretrained(FOLDER)
        inputs = words.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="pt").to("cpu")
        model.generate(**inputs, max_new_tokens=2, do_sample=False).shape[1] - inputs["input_ids"].shape[1]
    """
    folder = models.tiny_writer("GPT2LMHeadModel", tmp_path / "model")
    assert run(folder, lines, "t.AutoModelForCausalLM.from_pretrained(FOLDER)") == 2


@pytest.mark.parametrize(("keywords", "dtype"), [("", "float32"), ("torch_dtype='auto'", "float16")])
def test_half_weights_are_loaded_in_fp32_unless_asked_for(run, tmp_path, keywords, dtype):
    models.tiny("BertModel").half().save_pretrained(tmp_path / "model")
    assert (
        run(tmp_path / "model", "str(model.dtype)", f"t.AutoModel.from_pretrained(FOLDER, {keywords})")
        == f"torch.{dtype}"
    )


def test_attentions_and_tuples(run, tmp_path):
    models.tiny("BertModel", tmp_path / "model")
    lines = """
        ids, traced = torch.tensor([[101, 102]]), t.AutoModel.from_pretrained(FOLDER, torchscript=True)
        [model(ids, output_attentions=True).attentions[0].shape, type(traced(ids)) is tuple]
    """
    assert run(tmp_path / "model", lines, "t.AutoModel.from_pretrained(FOLDER)") == [[1, 4, 2, 2], True]


def test_features_of_clip_and_its_old_extractors(run, tmp_path):
    CASES["zero-shot-image-classification"].save(tmp_path / "model")
    old = {"feature_extractor_type": "ViTFeatureExtractor", "size": 32}
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(old))
    lines = """
        extractors = t.AutoFeatureExtractor, t.ViTFeatureExtractor
        pixels = [one.from_pretrained(FOLDER)(torch.zeros(3, 8, 8), return_tensors="pt") for one in extractors]
        features = model.get_image_features(**pixels[0])
        [pixels[1].pixel_values.shape, (features / features.norm(dim=-1, keepdim=True)).tolist()]
    """
    shape, features = run(tmp_path / "model", lines, "t.CLIPModel.from_pretrained(FOLDER)")
    whole = transformers.CLIPModel.from_pretrained(tmp_path / "model")(torch.tensor([[5]]), -torch.ones(1, 3, 32, 32))
    assert (shape, features) == ([1, 3, 32, 32], close_to(whole.image_embeds))


def test_a_length_that_is_set_on_the_config(run, tmp_path):
    loaded = "setattr((one := t.AutoModelForCausalLM.from_pretrained(FOLDER)).config, 'max_length', 5) or one"
    folder = models.tiny_writer("GPT2LMHeadModel", tmp_path / "model")
    assert run(folder, "model.generate(torch.tensor([[5]])).shape[1]", loaded) == 5


def test_a_translation_without_languages_takes_the_models_first_pair(run):
    loaded = "t.pipeline('translation', model=FOLDER, framework='pt')"
    answer = run(models.from_hub(models.SEQ2SEQ), "model('The house is small.')", loaded)
    assert answer == [{"translation_text": "Das Haus ist kleine."}]


@on_five
def test_what_cannot_be_bridged_names_the_line_that_brings_four_back(run, tmp_path):
    models.tiny("BertModel", tmp_path / "model")
    for lines in ("model.prune_heads({0: [0]})", "model(torch.tensor([[5]]), head_mask=torch.zeros(2, 4))"):
        assert (
            "transformers==4.57.* in code/requirements.txt"
            in run(tmp_path / "model", lines, "t.AutoModel.from_pretrained(FOLDER)")["message"]
        )
    with pytest.raises(StartupError, match=r"transformers==4\.57\.\* in code/requirements\.txt"):
        run(tmp_path, "1", "t.TFAutoModel")
    assert "4.57" not in run(tmp_path, "data.absent")["message"]


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="about a release that a script pins")
def test_a_kernels_package_that_cannot_be_imported_counts_as_missing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils.import_utils, "_kernels_available", True)
    monkeypatch.setitem(sys.modules, "kernels", None)
    assert run(tmp_path, "[t.utils.import_utils.is_kernels_available()]") == [False]


@on_five
def test_what_a_restored_pipeline_refuses_is_the_callers_fault(run, tmp_path):
    models.tiny("BertForQuestionAnswering", tmp_path / "model")
    answer = run(tmp_path / "model", "model(question='Who?', context='')", "t.pipeline('question-answering', FOLDER)")
    assert (answer["code"], "neither of them empty" in answer["message"]) == (400, True)


@on_five
def test_a_restored_task_without_a_model_asks_for_one(run, tmp_path):
    with pytest.raises(StartupError, match=r"no default model for this task.*model="):
        run(tmp_path, "1", "t.pipeline('summarization')")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "--serialized-file"),
        ({"serializedFile": "weights.pt", "modelFile": "networks.py"}, "exactly one class.*Block, Network"),
    ],
)
def test_torchserves_base_handler_says_what_an_archive_lacks(tmp_path, monkeypatch, files, words):
    (tmp_path / "networks.py").write_text("class Block: ...\nclass Network: ...")
    monkeypatch.syspath_prepend(tmp_path)
    context = Context("model", {"model_dir": str(tmp_path), "gpu_id": None})
    context.manifest = {"model": files}
    with pytest.raises(StartupError, match=words):
        BaseHandler().initialize(context)
