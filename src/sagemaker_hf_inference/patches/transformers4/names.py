"""Classes that transformers 5 no longer has under their old names."""

import importlib
from typing import Any


def restore(module: Any) -> None:
    look_up = module._LazyModule.__getattr__

    def with_old_names(package: Any, name: str) -> Any:
        try:
            return look_up(package, name)
        except AttributeError:
            if package.__name__ != "transformers" or (found := _successor(package, name)) is None:
                raise
        setattr(package, name, found)
        return found

    module._LazyModule.__getattr__ = with_old_names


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
