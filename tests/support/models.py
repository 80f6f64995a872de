"""Model folders: small real ones from the Hub, tiny ones with random weights, and bare scripts."""

import functools
import json
import shutil
import tempfile
import textwrap
import zipfile
from pathlib import Path

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import archive, contents, hub

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTIONS = "distilbert/distilbert-base-cased-distilled-squad"
EMBEDDINGS = "sentence-transformers/all-MiniLM-L6-v2"
RANKING = "cross-encoder/ms-marco-MiniLM-L6-v2"
GENERATION = "distilbert/distilgpt2"
SEQ2SEQ = "google/flan-t5-small"
SPEECH = "openai/whisper-tiny"
EXAMPLES = Path(__file__).parents[2] / "examples"


@functools.cache
def from_hub(model_id):
    return hub.download(model_id, Settings())


def with_script(folder, source, model=None, name="inference.py"):
    """A model folder whose code/ has this script, beside links to the files of the folder `model`."""
    (folder / "code").mkdir(parents=True, exist_ok=True)
    (folder / "code" / name).write_text(textwrap.dedent(source))
    for file in Path(model).iterdir() if model else ():
        (folder / file.name).symlink_to(file.resolve())
    return folder


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(from_hub(EMBEDDINGS))


@functools.cache
def _saved_tokenizer(model_id, chat_template):
    from transformers import AutoTokenizer

    words, folder = AutoTokenizer.from_pretrained(from_hub(model_id)), tempfile.TemporaryDirectory(prefix="tokenizer-")
    words.chat_template = chat_template
    words.save_pretrained(folder.name)
    return folder


def save_tokenizer(folder, model_id=EMBEDDINGS, chat_template=None):
    """Copies the files, as loading and saving a tokenizer takes longer than most tests."""
    saved = _saved_tokenizer(model_id, chat_template).name
    for file in Path(saved).iterdir():
        shutil.copyfile(file, Path(folder, file.name))


def tiny(class_name, folder=None, **config):
    """A two-layer model of that class. Its weights are large enough for a wrong graph to give wrong answers."""
    import torch
    import transformers

    model_class = getattr(transformers, class_name)
    sizes = {
        "vocab_size": 30522,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "pad_token_id": 0,
    }
    wide = {"intermediate_size": 64, "hidden_dim": 64, "initializer_range": 0.3, "max_position_embeddings": 130}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**sizes | wide | config)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias") or "norm" in name.lower():
                weight.add_(torch.randn_like(weight) * 0.1)
    if folder:
        model.save_pretrained(folder)
        save_tokenizer(folder)
    return model


def save_image_processor(folder, kind="ViTImageProcessor", **options):
    config = {"image_processor_type": kind, "size": {"height": 32, "width": 32}, **options}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


def write_wheel(folder, name="greeting", version="1.0", needs=()):
    """Of a package whose module has WORD."""
    path, about = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    facts = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "WORD = 'hello'")
        wheel.writestr(f"{about}/METADATA", facts + "".join(f"Requires-Dist: {one}\n" for one in needs))
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")
    return path


def save_as_onnx(model, source, folder):
    """As a user would export it by hand: a graph with names of their own, config.json and tokenizer.json."""
    import torch

    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).write_bytes((source / name).read_bytes())
    inputs = dict(tokenizer()(["A text.", "A longer text than that."], padding=True, return_tensors="pt"))
    axes = {name: {0: "rows", 1: "tokens"} for name in inputs}
    torch.onnx.export(model, (), folder / "model.onnx", kwargs=inputs, dynamic_shapes=axes, output_names=["scores"])
    return folder


CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"


def tiny_writer(class_name, folder, **config):
    """A decoder with GPT-2's tokenizer and a chat template. Its texts are nonsense, and differ with any fault."""
    sizes = {"vocab_size": 50257, "hidden_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None}
    tiny(class_name, **sizes | tokens | config).save_pretrained(folder)
    save_tokenizer(folder, GENERATION, CHAT_TEMPLATE)
    return folder


def pack(folder, output):
    """Write a model's archive, as `deploy` does."""
    archive.write(contents.files_to_ship(folder, None, []), output, folder.name)
