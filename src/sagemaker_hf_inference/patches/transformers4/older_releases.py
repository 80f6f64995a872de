"""What the releases of transformers 4 lack, which a script may pin, and which TensorFlow needs."""

import importlib
from typing import Any

from sagemaker_hf_inference.patches.registry import edits, wraps

_TEXT_CONFIGS = ("decoder", "generator", "text_config")


def _supply(owner: type, **members: Any) -> None:
    for name, member in members.items():
        if not hasattr(owner, name):
            setattr(owner, name, member)


@edits("transformers.configuration_utils:PretrainedConfig", releases="<4.47")
def supply_config(config_class: type) -> None:
    """Gives configs `sub_configs`, `get_text_config` and `_attn_implementation`, which the server reads."""

    def sub_configs(config: Any) -> dict[str, type]:
        return {name: type(one) for name, one in vars(config).items() if isinstance(one, config_class)}

    def get_text_config(config: Any, decoder: bool = False) -> Any:
        return next((getattr(config, name) for name in _TEXT_CONFIGS if name in sub_configs(config)), config)

    _supply(config_class, sub_configs=property(sub_configs), get_text_config=get_text_config)
    _supply(config_class, _attn_implementation="eager")


@edits("transformers.generation.configuration_utils:GenerationConfig", releases=">=4.25,<4.38")
def supply_cache_implementation(config_class: type) -> None:
    """Gives generation configs `cache_implementation`, which the server reads."""
    _supply(config_class, cache_implementation=None)


@edits("transformers.modeling_utils:PreTrainedModel", releases="<4.26")
def supply_generation_config(model_class: type) -> None:
    """Gives models `can_generate`, and their own config as `generation_config`, which the server reads."""

    def can_generate(model: Any) -> bool:
        return "GenerationMixin" not in model.prepare_inputs_for_generation.__qualname__

    _supply(model_class, can_generate=can_generate, generation_config=property(lambda one: one.config))


@edits("transformers.tokenization_utils_base:PreTrainedTokenizerBase", releases="<4.34")
def supply_chat_template(tokenizer_class: Any) -> None:
    """Gives tokenizers `chat_template`, which the server reads."""
    tokenizer_class.chat_template = None


@wraps("transformers.utils.import_utils:is_kernels_available", releases=">=4.52,<5")
def ignore_newer_kernels(is_available: Any) -> bool:
    """Hides the `kernels` package of transformers 5, which fails to import beside version 4's huggingface_hub."""
    try:
        return bool(is_available() and importlib.import_module("kernels"))
    except ImportError:
        return False


@edits("transformers.pipelines", releases="<5")
def allow_pipelines_without_torch(pipelines: Any) -> None:
    """Lets `pipeline` run without torch, where it would look up its default dtype."""
    if not hasattr(pipelines, "torch"):
        defaults = pipelines.pipeline.__defaults__
        pipelines.pipeline.__defaults__ = tuple(None if one == "auto" else one for one in defaults)


@wraps("transformers.modeling_tf_pytorch_utils:load_pytorch_state_dict_in_tf2_model", releases=">=4.24,<5")
def allow_safetensors(load: Any, model: Any, weights: Any, *arguments: Any, **keywords: Any) -> Any:
    """Lets TensorFlow models read PyTorch's safetensors, whose open file transformers wrongly iterates over."""
    if hasattr(weights, "get_tensor"):
        weights = {name: weights.get_tensor(name) for name in weights.keys()}  # noqa: SIM118
    return load(model, weights, *arguments, **keywords)
