"""Load a peft adapter onto its base as peft does, and stop where the two do not fit."""

import functools
import warnings
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError, is_out_of_memory
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.generating import fits_in_fp32
from sagemaker_hf_inference.tasks.pipelines import load_part, needing_trust, require_own_code

_AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = ("classifier", "score", "classifier.out_proj", "classification_head.out_proj")
_EMBEDDINGS = ("embed_tokens", "word_embeddings", "wte", "shared", "embed_in", "lm_head", "embed_out")
_WRAPPERS = ("", ".base_layer", ".token_adapter.base_layer")
_PER_TOKEN = ("TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


def load_adapted(adapter: Adapter, base: Path, settings: Settings, device_map: str | None = None) -> Any:
    """The adapter on its base, as a PeftModel."""
    import peft

    config = peft.PeftConfig.from_pretrained(adapter.folder)
    if config.task_type != _task_type(adapter):  # sentence-transformers chooses the class, whatever this says
        config.task_type = None
    shapes = {name: one.shape for name, one in peft.load_peft_weights(str(adapter.folder), device="cpu").items()}
    model = _base_model(adapter, base, shapes, settings, device_map=device_map)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what they say is checked here
        try:
            adapted = peft.PeftModel.from_pretrained(model, str(adapter.folder), config=config, torch_device="cpu")
            report = adapted.load_adapter(str(adapter.folder), "default", torch_device="cpu")  # only this reports
        except (KeyError, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            raise _mismatch_error(adapter, str(error)[:500].rstrip(".")) from None
    # peft saves a weight that is tied or shared only once, so it counts as filled under any of its names.
    tensors = adapted.state_dict(keep_vars=True)
    filled = {id(tensors[name]) for name in tensors.keys() - set(report.missing_keys)}
    parameters = dict(adapted.named_parameters(remove_duplicate=False))
    if names := [name for name in report.missing_keys if name in parameters and id(parameters[name]) not in filled]:
        raise _mismatch_error(adapter, f"it lacks {listed(names)}")
    layers = dict(adapted.named_modules(remove_duplicate=False))  # one that is tied to another reads nothing itself
    if names := [name for name in report.unexpected_keys if name.rpartition(".")[0] not in layers]:
        raise _mismatch_error(adapter, f"there is no place for {listed(names)}")
    weights.require_trained(model, settings)
    return adapted.eval()


def acts_outside_layers(adapted: Any) -> bool:
    """Whether the adapter works in the PeftModel's own calls: by a learned prompt, or from certain tokens on."""
    config = adapted.active_peft_config
    return bool(config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None))


def for_pipeline(adapted: Any) -> Any:
    """What a pipeline calls to get peft's answer, with nothing merged."""
    model, config = adapted.get_base_model(), adapted.active_peft_config
    if not acts_outside_layers(adapted):
        return model
    text_config = model.config.get_text_config()
    if config.is_prompt_learning and getattr(text_config, "max_position_embeddings", None):
        text_config.max_position_embeddings -= config.num_virtual_tokens  # a text's length is checked by this

    @functools.wraps(model.forward)  # a model is given the inputs that it names, and peft names only some
    def for_text_alone(input_ids: Any, **keywords: Any) -> Any:
        outputs = adapted.forward(input_ids, **keywords)
        if config.task_type in _PER_TOKEN:  # a task would take a learned prompt's outputs for the first tokens'
            for name in outputs.keys() & {"logits", "start_logits", "end_logits", "last_hidden_state"}:
                outputs[name] = outputs[name][:, -input_ids.shape[1] :]
        return outputs

    # The same model as an instance of a subclass. It keeps the name, by which pipelines and the cache know it.
    subclass = type(type(adapted).__name__, (type(adapted),), {"forward": staticmethod(for_text_alone)})
    wrapped: Any = object.__new__(subclass)
    vars(wrapped).update(vars(adapted))
    return wrapped


def load_in_saved_dtype(model_class: Any, folder: Path, **keywords: Any) -> Any:
    keywords["torch_dtype" if is_transformers_before(4, 56) else "dtype"] = "auto"
    return model_class.from_pretrained(folder, **keywords)


def _base_model(adapter: Adapter, base: Path, shapes: dict[str, Any], settings: Settings, **keywords: Any) -> Any:
    """The base with the head and the vocabulary that the adapter was trained with, which only its weights tell."""
    import torch

    config, own = load_part("AutoConfig", base, settings), read_settings(adapter.folder / "config.json")
    if own.get("id2label"):
        config.id2label = {int(index): name for index, name in own["id2label"].items()}
        config.label2id = {name: index for index, name in config.id2label.items()}
    if (labels := _rows_of(shapes, _HEADS)) and labels != config.num_labels:
        config.num_labels = labels
    config.update({name: own[name] for name in ("problem_type", "pad_token_id") if own.get(name) is not None})
    is_quantized = bool(getattr(config, "quantization_config", None))
    keywords["ignore_mismatched_sizes"] = bool(labels) and not is_quantized
    keywords["trust_remote_code"] = settings.trust_remote_code
    try:
        with needing_trust(base, settings):
            model = load_in_saved_dtype(_class_for(adapter, config), base, config=config, **keywords)
    except Exception as error:
        if not is_quantized or isinstance(error, StartupError) or is_out_of_memory(error):
            raise
        raise StartupError(
            f"The adapter's base, {adapter.base_name}, is quantized and cannot run here: {error}\n"
            f"Use the same model at full precision: save it in {adapter.folder / BASE}, or, with no such folder, "
            f"put its Hub id or path in base_model_name_or_path in {CONFIG}."
        ) from None
    require_own_code(model, base, settings)
    if tokens := _rows_of(shapes, _EMBEDDINGS) or _tokens_with_new_ones(adapter, model):
        model.resize_token_embeddings(tokens, mean_resizing=False)
    # In half precision, small changes would be rounded away in the sum.
    return model.float() if fits_in_fp32(model) and not torch.cuda.is_available() else model


def _tokens_with_new_ones(adapter: Adapter, model: Any) -> int | None:
    """The size of the vocabulary, if the adapter has trained each of the tokens that were added to its base's."""
    indices = adapter.config.get("trainable_token_indices") or adapter.config.get("token_indices")
    if not indices:
        return None
    size = len(model.get_input_embeddings().weight)
    lists = indices.values() if isinstance(indices, dict) else [indices]
    new = {index for some in lists for index in some if index >= size}
    return size + len(new) if new and max(new) < size + len(new) else None


def _class_for(adapter: Adapter, config: Any) -> Any:
    import transformers

    kind = _task_type(adapter)
    saved_as = (config.architectures or [""])[0]
    named = (adapter.config.get("auto_mapping") or {}).get("base_model_class")
    is_for_more_than_text = kind in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and saved_as.endswith("ForConditionalGeneration")
    if kind in _AUTO_CLASSES and not is_for_more_than_text and not named:
        return getattr(transformers, _AUTO_CLASSES[kind])
    wanted = named or saved_as
    own = (name for name, path in getattr(config, "auto_map", {}).items() if str(path).endswith(f".{wanted}"))
    if not hasattr(transformers, found := next(own, wanted) or "-"):
        raise StartupError(
            f"The adapter in {adapter.folder} is for a class that transformers lacks. Load it with peft in a load_fn."
        )
    return getattr(transformers, found)


def _task_type(adapter: Adapter) -> str | None:
    if (layout := Layout(adapter.folder)).modules:
        return "SEQ_CLS" if layout.kind == CROSS_ENCODER else "FEATURE_EXTRACTION"
    return adapter.config.get("task_type")


def _rows_of(shapes: dict[str, Any], layers: tuple[str, ...]) -> int | None:
    """The number of rows in the saved weight of one of these layers: a head's labels, or an embedding's tokens."""
    endings = tuple(f".{layer}{wrapper}.weight" for layer in layers for wrapper in _WRAPPERS)
    return next((shape[0] for name, shape in shapes.items() if f".{name}".endswith(endings)), None)


def _mismatch_error(adapter: Adapter, reason: str) -> StartupError:
    return StartupError(
        f"The adapter in {adapter.folder} does not fit {adapter.base_name}: {reason}. "
        f"Correct base_model_name_or_path and task_type in {CONFIG}, or save the adapter again."
    )
