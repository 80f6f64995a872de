"""Give a release older than 4.57, which a script's requirements.txt may pin, the members that the server reads."""

from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before

_TEXT_CONFIGS = ("decoder", "generator", "text_config")


def supply_config(module: Any) -> None:
    config_class = module.PretrainedConfig

    def sub_configs(config: Any) -> dict[str, type]:
        return {name: type(one) for name, one in vars(config).items() if isinstance(one, config_class)}

    def get_text_config(config: Any, decoder: bool = False) -> Any:
        return next((getattr(config, name) for name in _TEXT_CONFIGS if name in sub_configs(config)), config)

    _supply(config_class, sub_configs=property(sub_configs), get_text_config=get_text_config)
    if is_transformers_before(4, 36):
        _supply(config_class, _attn_implementation="eager")


def supply_generation_config(module: Any) -> None:
    if is_transformers_before(4, 38):
        _supply(module.GenerationConfig, cache_implementation=None)


def supply_model(module: Any) -> None:
    def can_generate(model: Any) -> bool:
        return "GenerationMixin" not in model.prepare_inputs_for_generation.__qualname__

    if is_transformers_before(4, 26):  # where the model's own config has the options of `generate`
        _supply(module.PreTrainedModel, can_generate=can_generate, generation_config=property(lambda one: one.config))


def supply_tokenizer(module: Any) -> None:
    if is_transformers_before(4, 34):
        module.PreTrainedTokenizerBase.chat_template = None


def _supply(owner: type, **members: Any) -> None:
    for name, member in members.items():
        if not hasattr(owner, name):
            setattr(owner, name, member)
