"""Merge a peft adapter into its base, as a plain folder, so that every task and engine applies."""

import logging
import shutil
import tempfile
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.logs import listed
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.files import read_settings, torch_weights
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.generation.overlap import fits_in_fp32
from sagemaker_hf_inference.tasks.pipelines import needing_trust

logger = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = ("classifier", "score", "classifier.out_proj", "classification_head.out_proj")
_EMBEDDINGS = ("embed_tokens", "word_embeddings", "wte", "shared", "embed_in")
_TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "chat_template.*")
_OTHER_FILES = ("*processor*.json", "*.py")
_NOT_LINKED = (".safetensors", ".bin", ".h5", ".onnx", ".index.json", CONFIG)
_IN_A_SCRIPT = "Load it with peft in a load_fn."


def merged_folder(adapter: Adapter, settings: Settings, options: EngineOptions) -> Path:
    """The merged model, which lasts as long as this version is served."""
    if not find_spec("peft"):
        raise MissingExtraError("A folder with an adapter", "torch")
    folder = (options.scratch or Path(tempfile.mkdtemp(prefix="adapter-", dir=options.cache))) / "merged"
    with FileLock(folder.with_suffix(".lock")):  # one worker merges for all
        if not folder.exists():
            base = adapter.fetch_base(settings)
            draft = folder.with_suffix(".draft")
            logger.info("Merging the adapter into %s", adapter.base_name or base)
            shutil.rmtree(draft, ignore_errors=True)
            with needing_trust(base, settings):
                _merge(adapter, base, settings).save_pretrained(draft)
            _link_other_files(adapter.folder, base, draft)
            draft.rename(folder)
    return folder


def _merge(adapter: Adapter, base: Path, settings: Settings) -> Any:
    import peft

    config = peft.PeftConfig.from_pretrained(adapter.folder)
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise StartupError(f"The adapter in {adapter.folder} is of a kind that cannot be merged. {_IN_A_SCRIPT}")
    if not any(adapter.folder.glob("adapter_model.*")):  # peft would look for them on the Hub
        raise StartupError(f"{adapter.folder} has no adapter_model.safetensors. Save the adapter again.")
    saved = peft.load_peft_weights(str(adapter.folder), device="cpu")
    model = _base_model(adapter, base, {name: tuple(one.shape) for name, one in saved.items()}, settings)
    config.task_type = config.task_type if _task_type(adapter) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS") else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what they say is checked here
        wrapped = peft.get_peft_model(model, config)
        try:
            report = peft.set_peft_model_state_dict(wrapped, saved)
        except (KeyError, RuntimeError) as error:
            raise _mismatch_error(adapter, str(error)[:500]) from None
        missing = [name for name in report.missing_keys if "default" in name.split(".")]
        if names := missing or report.unexpected_keys:
            raise _mismatch_error(adapter, f"{'it lacks' if missing else 'there is no place for'} {listed(names)}")
        model = wrapped.merge_and_unload(safe_merge=True)
    weights.require_trained(model, settings)
    _require_same_base(adapter, model, list(saved))
    if (output := model.get_output_embeddings()) is not None and getattr(model.config, "tie_word_embeddings", False):
        # Loading would tie them again, though the adapter may have its own of either.
        model.config.tie_word_embeddings = bool(model.get_input_embeddings().weight.equal(output.weight))
    return model


def _require_same_base(adapter: Adapter, merged: Any, adapted: list[str]) -> None:
    """Refuse full weights beside an adapter unless they are its base, merged or not, since they go unused."""
    from transformers.modeling_utils import load_state_dict

    ours = merged.state_dict()
    for file in torch_weights(adapter.folder):
        for name, own in load_state_dict(str(file)).items():
            layer = f"base_model.model.{name.rpartition('.')[0]}."
            is_comparable = name in ours and not any(one.startswith(layer) for one in adapted)
            if is_comparable and not own.equal(ours[name].to(own.dtype)):
                raise StartupError(
                    f"{adapter.folder} has an adapter for {adapter.base_name}, and another model's weights. If it goes "
                    f"on those, move them and their config.json to {BASE}/. If they have it merged in, remove {CONFIG}."
                )


def _base_model(adapter: Adapter, base: Path, shapes: dict[str, tuple[int, ...]], settings: Settings) -> Any:
    """The base with the head that the adapter was trained with, whose size only its weights tell."""
    import transformers

    trust = {"trust_remote_code": settings.trust_remote_code}
    config = transformers.AutoConfig.from_pretrained(base, **trust)
    own = read_settings(adapter.folder / "config.json")
    labels = _rows_of(shapes, _HEADS)
    if own.get("id2label"):
        config.id2label = {int(index): name for index, name in own["id2label"].items()}
        config.label2id = {name: index for index, name in config.id2label.items()}
    if labels and labels != config.num_labels:
        config.num_labels = labels
    config.update({name: own[name] for name in ("problem_type", "pad_token_id") if own.get(name) is not None})
    loader = getattr(transformers, _class_for(adapter, config))
    model = loader.from_pretrained(base, config=config, dtype="auto", ignore_mismatched_sizes=bool(labels), **trust)
    if (tokens := _rows_of(shapes, _EMBEDDINGS)) and tokens != len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    # In half precision, small changes would be rounded away in the sum.
    return model.float() if fits_in_fp32(model) and not _has_gpu() else model


def _class_for(adapter: Adapter, config: Any) -> str:
    import transformers

    kind = _task_type(adapter)
    saved_as = (config.architectures or [""])[0]
    named = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    if named and hasattr(transformers, named):
        return named
    is_for_more_than_text = kind in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and saved_as.endswith("ForConditionalGeneration")
    if kind in _AUTO_CLASSES and not is_for_more_than_text and not named:
        return _AUTO_CLASSES[kind]
    if named or not hasattr(transformers, saved_as or "-"):
        raise StartupError(f"The adapter in {adapter.folder} is for a class that transformers lacks. {_IN_A_SCRIPT}")
    return saved_as


def _task_type(adapter: Adapter) -> str | None:
    if (layout := Layout(adapter.folder)).modules:
        return "SEQ_CLS" if layout.kind == CROSS_ENCODER else "FEATURE_EXTRACTION"
    return adapter.config.get("task_type")


def _rows_of(shapes: dict[str, tuple[int, ...]], layers: tuple[str, ...]) -> int | None:
    """The number of rows in the saved weight of one of these layers: a head's labels, or an embedding's tokens."""
    endings = tuple(f".{layer}{wrapped}.weight" for layer in layers for wrapped in ("", ".base_layer"))
    return next((shape[0] for name, shape in shapes.items() if name.endswith(endings)), None)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _mismatch_error(adapter: Adapter, reason: str) -> StartupError:
    return StartupError(
        f"The adapter in {adapter.folder} does not fit {adapter.base_name}: {reason}. "
        "Correct base_model_name_or_path and task_type in adapter_config.json, or save the adapter again."
    )


def _link_other_files(own: Path, base: Path, merged: Path) -> None:
    """Give the merged model the adapter's tokenizer, modules and settings, and the base's where it has none."""
    if (own / "generation_config.json").exists():
        (merged / "generation_config.json").unlink(missing_ok=True)
    has_tokenizer = (own / "tokenizer_config.json").exists() or (own / "tokenizer.json").exists()
    patterns = _OTHER_FILES if has_tokenizer else _TOKENIZER_FILES + _OTHER_FILES
    from_base = [file for pattern in patterns for file in base.glob(pattern)]
    for path in (*own.iterdir(), *from_base):
        if path.name != BASE and not path.name.endswith(_NOT_LINKED) and not (merged / path.name).exists():
            (merged / path.name).symlink_to(path.absolute())
