"""The keywords and the default precision that `from_pretrained` and `pipeline` had."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.core import hardware

logger = logging.getLogger(__name__)

_SHARE_OF_MEMORY = 0.5  # that weights in fp32 may take


def bridge_models(module: Any) -> None:
    _wrap(module.PreTrainedModel, _load_model)


def bridge_auto_models(module: Any) -> None:
    _wrap(module._BaseAutoModelClass, lambda load, keywords: load(**_for_model(keywords)))


def bridge_auto_class(module: Any) -> None:
    for name in ("AutoConfig", "AutoTokenizer", "AutoProcessor", "AutoImageProcessor"):
        if getattr(owner := vars(module).get(name), "__module__", None) == module.__name__:
            _wrap(owner, lambda load, keywords: load(**keywords))


def bridge_feature_extractors(module: Any) -> None:
    def load_either(load: Any, keywords: dict[str, Any]) -> Any:
        import transformers

        try:
            return load(**keywords)
        except ValueError as error:
            if "Unrecognized feature extractor" not in str(error):
                raise
        return transformers.AutoImageProcessor.from_pretrained(*load.args[1:], **keywords)

    _wrap(module.AutoFeatureExtractor, load_either)


def bridge_pipelines(module: Any) -> None:
    initialize = module.Pipeline.__init__

    @functools.wraps(initialize)
    def without_framework(pipeline: Any, *arguments: Any, framework: str | None = None, **keywords: Any) -> None:
        initialize(pipeline, *arguments, **keywords)

    module.Pipeline.__init__ = without_framework


def _wrap(owner: Any, through: Callable[[Any, dict[str, Any]], Any]) -> None:
    original = owner.from_pretrained.__func__

    def from_pretrained(*arguments: Any, **keywords: Any) -> Any:
        keywords.pop("resume_download", None)
        if (token := keywords.pop("use_auth_token", None)) is not None:
            keywords.setdefault("token", token)
        return through(functools.partial(original, *arguments), keywords)

    wrapped: Any = functools.wraps(original)(from_pretrained)
    owner.from_pretrained = classmethod(wrapped)


def _for_model(keywords: dict[str, Any]) -> dict[str, Any]:
    bits = {
        name: keywords.pop(name) for name in list(keywords) if name.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))
    }
    if bits.get("load_in_8bit") or bits.get("load_in_4bit"):
        from transformers import BitsAndBytesConfig

        keywords.setdefault("quantization_config", BitsAndBytesConfig(**bits))
    return keywords


def _load_model(load: Any, keywords: dict[str, Any]) -> Any:
    gives_tuples = keywords.pop("torchscript", False)  # as tracing needs
    loaded = _load_in_fp32(load, _for_model(keywords))
    if gives_tuples:
        _model_in(loaded).config.return_dict = False
    return loaded


def _model_in(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded


def _load_in_fp32(load: Any, keywords: dict[str, Any]) -> Any:
    """Without a dtype, a model was loaded in fp32, however it had been saved."""
    model = _model_in(loaded := load(**keywords))
    has_dtype = keywords.get("dtype") is not None or keywords.get("torch_dtype") is not None
    if has_dtype or "16" not in str(model.dtype) or getattr(model, "is_quantized", False):
        return loaded
    if 4 * model.num_parameters() > _SHARE_OF_MEMORY * _memory_bytes():
        logger.warning(
            "%s stays in %s, as in fp32 it would take over half the memory", type(model).__name__, model.dtype
        )
        return loaded
    logger.info(
        '%s is loaded in fp32, as transformers 4 did. dtype="auto" keeps its %s', type(model).__name__, model.dtype
    )
    del loaded, model
    return load(**keywords | {"dtype": "float32"})  # anew, as the file may hold more digits than its config says


def _memory_bytes() -> int:
    import torch

    return torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else hardware.free_memory_bytes()
