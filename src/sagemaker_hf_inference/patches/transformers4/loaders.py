"""The classes that models were loaded with, and the keywords and the default precision of their `from_pretrained`."""

import importlib
import logging
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.patches.registry import wraps
from sagemaker_hf_inference.patches.transformers4 import FOR_SCRIPTS_ON_5

logger = logging.getLogger(__name__)

_AUTO = "transformers.models.auto"
_SHARE_OF_MEMORY = 0.5  # that weights in fp32 may take


@wraps("transformers.utils.import_utils:_LazyModule.__getattr__", **FOR_SCRIPTS_ON_5)
def restore_names(look_up: Any, package: Any, name: str) -> Any:
    """Brings back `AutoModelWithLMHead`, `AutoModelForVision2Seq` and the image feature extractors."""
    try:
        return look_up(package, name)
    except AttributeError:
        if package.__name__ != "transformers" or (found := _successor(package, name)) is None:
            raise
    setattr(package, name, found)
    return found


def _successor(transformers: Any, name: str) -> Any:
    if name == "AutoModelWithLMHead":
        return AutoModelWithLMHead
    if name == "AutoModelForVision2Seq":
        return transformers.AutoModelForImageTextToText
    if name.endswith("FeatureExtractor"):
        processor = name.replace("FeatureExtractor", "ImageProcessor")
        return getattr(transformers, f"{processor}Pil", None) or getattr(transformers, processor, None)
    if name.endswith("Pipeline"):  # those that we supply appear with this import
        return vars(importlib.import_module("transformers.pipelines")).get(name)
    return None


class AutoModelWithLMHead:
    @staticmethod
    def from_pretrained(name: Any, *arguments: Any, **keywords: Any) -> Any:
        import transformers

        where = {key: keywords[key] for key in ("revision", "token", "cache_dir", "subfolder") if key in keywords}
        config = keywords.get("config") or transformers.AutoConfig.from_pretrained(name, **where)
        fills_masks = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        head = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if fills_masks else "CausalLM"
        return getattr(transformers, f"AutoModelFor{head}").from_pretrained(name, *arguments, **keywords)


@wraps(
    f"{_AUTO}.auto_factory:_BaseAutoModelClass.from_pretrained",
    f"{_AUTO}.configuration_auto:AutoConfig.from_pretrained",
    f"{_AUTO}.tokenization_auto:AutoTokenizer.from_pretrained",
    f"{_AUTO}.processing_auto:AutoProcessor.from_pretrained",
    f"{_AUTO}.image_processing_auto:AutoImageProcessor.from_pretrained",
    **FOR_SCRIPTS_ON_5,
)
def take_old_keywords(load: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Takes `use_auth_token`, `resume_download`, `load_in_8bit` and `load_in_4bit`."""
    return load(*arguments, **_renamed(keywords))


@wraps(f"{_AUTO}.feature_extraction_auto:AutoFeatureExtractor.from_pretrained", **FOR_SCRIPTS_ON_5)
def load_feature_extractor(load: Any, cls: type, /, *arguments: Any, **keywords: Any) -> Any:
    """Lets `AutoFeatureExtractor` load an image processor."""
    import transformers

    keywords = _renamed(keywords)
    try:
        return load(cls, *arguments, **keywords)
    except ValueError as error:
        if "Unrecognized feature extractor" not in str(error):
            raise
    return transformers.AutoImageProcessor.from_pretrained(*arguments, **keywords)


@wraps("transformers.modeling_utils:PreTrainedModel.from_pretrained", **FOR_SCRIPTS_ON_5)
def load_model(load: Any, /, *arguments: Any, torchscript: bool = False, **keywords: Any) -> Any:
    """Loads a model in fp32 unless a dtype is named, however it was saved, and takes the old keywords."""
    keywords = _renamed(keywords)
    loaded = load(*arguments, **keywords)
    if keywords.get("dtype") is None and keywords.get("torch_dtype") is None and _should_widen(_model_in(loaded)):
        del loaded  # and not cast, as the file may hold more digits than its config says
        loaded = load(*arguments, **keywords | {"dtype": "float32"})
    if torchscript:  # tracing needs tuples
        _model_in(loaded).config.return_dict = False
    return loaded


def _renamed(keywords: dict[str, Any]) -> dict[str, Any]:
    keywords.pop("resume_download", None)
    if (token := keywords.pop("use_auth_token", None)) is not None:
        keywords.setdefault("token", token)
    bits = {
        name: keywords.pop(name) for name in list(keywords) if name.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))
    }
    if bits.get("load_in_8bit") or bits.get("load_in_4bit"):
        from transformers import BitsAndBytesConfig

        keywords.setdefault("quantization_config", BitsAndBytesConfig(**bits))
    return keywords


def _model_in(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _should_widen(model: Any) -> bool:
    import torch

    name, dtype = type(model).__name__, model.dtype
    if "16" not in str(dtype) or getattr(model, "is_quantized", False):
        return False
    memory = torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else hardware.free_memory_bytes()
    if 4 * model.num_parameters() > _SHARE_OF_MEMORY * memory:
        logger.warning("%s stays in %s, as in fp32 it would take over half the memory", name, dtype)
        return False
    logger.info('%s is loaded in fp32, as transformers 4 did. dtype="auto" keeps its %s', name, dtype)
    return True
