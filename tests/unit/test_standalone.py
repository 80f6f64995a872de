"""An optimized folder is served with neither torch nor transformers, with the same answers, and only while it holds."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import save_file

from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.checking.samples import built_in_texts
from sagemaker_hf_inference.handler import acceleration
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.contents import Selection
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tasks.standalone import pipelines
from sagemaker_hf_inference.tools.packaging import package
from sagemaker_hf_inference.tools.standalone_check import checked_parts
from sagemaker_hf_inference.workers.sizing import Machine, size
from tests.support import models, text_calls
from tests.support.optimizing import write_optimized
from tests.support.services import close_to, loader

TEXTS = built_in_texts()
SIZES = {"vocab_size": 420, "num_hidden_layers": 1, "max_position_embeddings": 66}
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC", "MISC"]))
ENTAILMENT = ["entailment", "neutral", "contradiction"]


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def bert(folder, head, **config):
    """With only vocab.txt, and a tokenizer_config.json that changes what is made of it."""
    models.tiny(f"Bert{head}", **SIZES | config).save_pretrained(folder)
    words = tokenizers.BertWordPieceTokenizer(lowercase=False)
    words.train_from_iterator(TEXTS, vocab_size=400, show_progress=False)
    words.save_model(str(folder))
    write_json(folder / "added_tokens.json", {"<new>": words.get_vocab_size()})
    options = {"do_lower_case": False, "truncation_side": "left", "clean_up_tokenization_spaces": True}
    write_json(folder / "tokenizer_config.json", options)


def roberta(folder, head, **config):
    """With byte-level BPE, no limit of its own, and a tokenizer.json that would truncate and pad."""
    models.tiny(f"Roberta{head}", **SIZES | config, pad_token_id=1, type_vocab_size=1).save_pretrained(folder)
    words = tokenizers.ByteLevelBPETokenizer(add_prefix_space=True)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    words.train_from_iterator(TEXTS, vocab_size=400, special_tokens=special, show_progress=False)
    words.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    words.enable_truncation(9)
    words.enable_padding(length=9)
    words.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"add_prefix_space": True})


def embedder(folder):
    bert(folder, "Model")
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 48, "do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "Ask: "}})
    write_json(folder / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True, "include_prompt": False})
    write_json(folder / "2_Dense/config.json", {"activation_function": "torch.nn.Tanh"})
    save_file({"linear.weight": torch.randn(20, 32) / 8}, folder / "2_Dense/model.safetensors")


def nli(folder):
    labels = {"id2label": dict(enumerate(ENTAILMENT)), "label2id": {one: n for n, one in enumerate(ENTAILMENT)}}
    roberta(folder, "ForSequenceClassification", **labels)


CASES = {
    "text-classification": lambda folder: bert(folder, "ForSequenceClassification", num_labels=4),
    "text-ranking": lambda folder: bert(folder, "ForSequenceClassification", num_labels=1),
    "zero-shot-classification": nli,
    "sentence-embeddings": embedder,
    "feature-extraction": lambda folder: roberta(folder, "Model"),
    "token-classification": lambda folder: bert(folder, "ForTokenClassification", id2label=TAGS),
    "ner": lambda folder: roberta(folder, "ForTokenClassification", id2label=TAGS),
    "fill-mask": lambda folder: bert(folder, "ForMaskedLM"),
    "question-answering": lambda folder: bert(folder, "ForQuestionAnswering"),
    "sparse-embeddings": lambda folder: roberta(folder, "ForMaskedLM"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("standalone")
    with pytest.MonkeyPatch.context() as monkeypatch, loader(monkeypatch) as load:
        for task, save in CASES.items():
            save(root / "saved" / task)
            write_optimized(load, root / "saved" / task, root / task, task)
    return {task: root / task for task in CASES}


@pytest.fixture(scope="module")
def alone(folders):
    """The answers from all folders in one new process, and the frameworks that it imported."""
    command = [sys.executable, "-m", text_calls.__name__, *map(str, folders.values())]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert run.returncode == 0, run.stderr[-3000:]
    return json.loads(run.stdout)


def runs_alone(service):
    return isinstance(service.pipeline, pipelines.StandalonePipeline)


@pytest.mark.both_transformers
def test_each_task_passes_the_check_that_optimize_makes(folders):
    assert all(optimized.may_run_alone(LocalModel(str(folder)), Settings()) for folder in folders.values())


def test_no_call_imports_a_framework(alone):
    assert alone[1] == []


@pytest.mark.parametrize("task", CASES)
def test_every_answer_and_refusal_is_that_of_the_original(folders, alone, task, tmp_path):
    whole = shutil.copytree(folders[task], tmp_path / "whole")
    optimized.standalone_file(whole).unlink()
    expected = text_calls.answers_of(whole)
    assert sum(status == 200 for _, status, *_ in expected) > len(expected) / 3
    for answer, original in zip(alone[0][str(folders[task])], expected, strict=True):
        assert answer == original or answer == close_to(original, 1e-5), original[0]
        assert original[1] < 500, original


def retrain(folder):
    """One weight changes, and neither the file's size nor its time."""
    file = folder / "model.safetensors"
    shutil.copy2(file, folder.parent / "before")
    with file.open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(b"\0\0\x80\x3f")
    shutil.copystat(folder.parent / "before", file)


def edit(name, **changes):
    return lambda folder: write_json(folder / name, json.loads((folder / name).read_text()) | changes)


def edit_record(**changes):
    return lambda folder: edit(optimized.standalone_file(folder), **changes)(folder)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (retrain, "model.safetensors was changed"),
        (edit("tokenizer_config.json", do_lower_case=True), "tokenizer_config.json was changed"),
        (edit("1_Pooling/config.json", include_prompt=True), "1_Pooling/config.json was changed"),
        (lambda folder: (folder / "added_tokens.json").unlink(), "added_tokens.json was changed, added or removed"),
        (lambda folder: write_json(folder / "special_tokens_map.json", {}), "special_tokens_map.json was changed"),
        (edit_record(releases={"transformers": "4.0.0"}), "stored with transformers 4.0.0"),
        (edit_record(host=[]), "another kind of processor"),
        (lambda folder: optimized.standalone_file(folder).write_text("{"), "cannot run alone"),
        (lambda folder: optimized.standalone_file(folder).with_name("tokenizer.json").unlink(), "cannot run alone"),
        (lambda folder: models.with_script(folder, "def preprocess_fn(body, content_type): return 'A.'"), ""),
    ],
)
def test_a_changed_folder_loads_the_original(folders, load, tmp_path, caplog, change, said):
    change(folder := shutil.copytree(folders["sentence-embeddings"], tmp_path / "changed"))
    assert not runs_alone(load(folder, HF_TASK="sentence-embeddings"))
    assert said in caplog.text


@pytest.mark.parametrize(
    "environ",
    [
        {"HF_TASK": "zero-shot-classification"},
        {"SAGEMAKER_HF_ENGINE": "torch"},
        {"SAGEMAKER_HF_PARAMETERS": '{"known_to_the_tokenizer": 1}'},
    ],
)
def test_asking_for_something_else_loads_the_original(folders, load, environ):
    assert not runs_alone(load(folders["text-classification"], **environ))


def test_an_adapter_that_was_added_is_followed(folders, load, tmp_path):
    import peft
    import torch

    folder = shutil.copytree(base := folders["text-classification"], tmp_path / "adapted")
    before, model = load(folder).ask("Fine."), load(base, SAGEMAKER_HF_ENGINE="torch").pipeline.model
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False, lora_alpha=64)
    (adapted := peft.get_peft_model(model, lora).eval()).save_pretrained(folder)
    service = load(folder)
    expected = adapted(**service.pipeline.tokenizer("Fine.", return_tensors="pt")).logits.softmax(-1).max().item()
    assert service.ask("Fine.") != close_to(before)
    assert service.ask("Fine.")[0]["score"] == close_to(expected)


def test_an_archive_with_new_notes_and_the_same_flags_still_runs_alone(folders, load, tmp_path):
    folder = shutil.copytree(folders["text-classification"], tmp_path / "copy")
    (folder / "README.md").write_text("Ours.")
    models.pack(folder, tmp_path / "model.tar.gz")
    flags = {"HF_TASK": "sentiment-analysis", "SAGEMAKER_HF_ENGINE": "onnx", "SAGEMAKER_HF_PARAMETERS": '{"top_k": 2}'}
    service = load(tmp_path / "model.tar.gz", **flags)
    assert runs_alone(service)
    assert len(service.ask("Fine.")) == 2


def test_packaging_from_inside_the_folder_leaves_both_running_alone(folders, load, tmp_path):
    folder = shutil.copytree(folders["sentence-embeddings"], tmp_path / "copy")
    archive = package(str(folder), folder / "model.tar.gz", Settings(), Selection(), checks=False)
    assert runs_alone(load(archive))
    assert runs_alone(load(folder))


def test_an_engine_that_runs_alone_is_sized_without_the_libraries(folders):
    model, machine = LocalModel(str(folders["fill-mask"])), Machine(16, 1000 * MIB)
    assert size(model, Settings(), machine).workers == 4
    assert size(model, Settings(engine="torch"), machine).workers == 1


def refusal_to_run_alone(service):
    with pytest.raises(CompileError) as refusal:
        checked_parts(service, acceleration.options())
    return str(refusal.value)


def test_optimize_notices_a_tokenizer_or_a_pipeline_that_does_more(folders, load, monkeypatch):
    service = load(folders["text-classification"], SAGEMAKER_HF_ENGINE="torch")
    pipeline, postprocess = service.pipeline, service.pipeline.postprocess
    monkeypatch.setattr(pipeline, "postprocess", lambda outputs, **options: postprocess(outputs))
    assert "an answer differs" in refusal_to_run_alone(service)

    class Shouting(type(pipeline.tokenizer)):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.upper(), **options)

    pipeline.tokenizer.__class__ = Shouting
    assert "work in Python" in refusal_to_run_alone(service)


def test_a_causal_embedder_keeps_its_original(load, tmp_path):
    """Its pooling is found by running it, which a rounded engine might get wrong."""
    bert(tmp_path, "Model", is_decoder=True)
    assert "differs" in refusal_to_run_alone(load(tmp_path, SAGEMAKER_HF_ENGINE="torch", HF_TASK="sentence-embeddings"))
