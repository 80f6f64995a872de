"""Text to text, summarization and translation, with the defaults and answers of transformers 4.57."""

from typing import Any

from transformers import Pipeline

from sagemaker_hf_inference.generation.limits import DEFAULT_NEW_TOKENS
from sagemaker_hf_inference.tasks.text_generation import translations_of

_PREPROCESS = ("truncation", "src_lang", "tgt_lang")
_POSTPROCESS = ("return_tensors", "clean_up_tokenization_spaces")
_UNSET_LENGTHS = (None, 20)


def length_default(model: Any) -> dict[str, Any]:
    """The pipelines' default length, unless the model was saved with a length of its own."""
    return {"max_new_tokens": DEFAULT_NEW_TOKENS} if model.generation_config.max_length in _UNSET_LENGTHS else {}


class Text2TextGenerationPipeline(Pipeline):
    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_feature_extractor = _load_video_processor = False
    _forward_params: dict[str, Any]
    return_name = "generated"

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = self.model.config
        for_task = dict((getattr(config, "task_specific_params", None) or {}).get(self.task, {}))
        self.prefix = for_task.pop("prefix", getattr(config, "prefix", None)) or ""
        length = length_default(self.model) if self._forward_params.get("max_length") in _UNSET_LENGTHS else {}
        self._forward_params = {"num_beams": 4, **length, **self._forward_params, **for_task}

    def __call__(self, inputs: Any, **parameters: Any) -> Any:
        answers = super().__call__(inputs, **parameters)
        is_flat = isinstance(inputs, list) and all(len(answer) == 1 for answer in answers)
        return [answer[0] for answer in answers] if is_flat else answers

    def _sanitize_parameters(self, **parameters: Any) -> tuple[Any, Any, Any]:
        before = {name: parameters.pop(name) for name in _PREPROCESS if name in parameters}
        after = {name: parameters.pop(name) for name in _POSTPROCESS if name in parameters}
        parameters.pop("return_text", None)
        if (stop := parameters.pop("stop_sequence", None)) is not None:
            parameters["eos_token_id"] = self.tokenizer.encode(stop, add_special_tokens=False)[0]
        return before, parameters, after

    def preprocess(self, text: Any, truncation: Any = False) -> Any:
        if not isinstance(text, str):
            raise TypeError(f"{self.task} takes a text or a list of texts, not a {type(text).__name__}.")
        return self.tokenizer(
            self.prefix + text, truncation=truncation, return_token_type_ids=False, return_tensors="pt"
        )

    def _forward(self, encoded: Any, **options: Any) -> dict[str, Any]:
        if options.get("max_new_tokens") is not None:
            options.pop("max_length", None)  # it would lose anyway, with a warning for every request
        sequences = self.model.generate(**encoded, **options)
        # With `batch_size`, the pipeline hands each input its own slice of the first axis.
        return {"sequences": sequences.unflatten(0, (len(encoded["input_ids"]), -1))}

    def postprocess(self, outputs: dict[str, Any], return_tensors: bool = False, **decoding: Any) -> Any:
        if return_tensors:
            return [{f"{self.return_name}_token_ids": ids} for ids in outputs["sequences"][0]]
        decoding = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False, **decoding}
        return [{f"{self.return_name}_text": self.tokenizer.decode(ids, **decoding)} for ids in outputs["sequences"][0]]


class SummarizationPipeline(Text2TextGenerationPipeline):
    return_name = "summary"


class TranslationPipeline(Text2TextGenerationPipeline):
    return_name = "translation"

    def __init__(self, model: Any, *arguments: Any, task: str = "", **keywords: Any) -> None:
        if task == "translation":
            task = next(iter(translations_of(model.config)), task)
        super().__init__(model, *arguments, task=task, **keywords)

    def preprocess(
        self, text: Any, truncation: Any = False, src_lang: str | None = None, tgt_lang: str | None = None
    ) -> Any:
        # Only the tokenizers of models with many languages have this.
        build = getattr(self.tokenizer, "_build_translation_inputs", None)
        if build is None:
            return super().preprocess(text, truncation)
        if not (src_lang or tgt_lang) and "_to_" in self.task:
            src_lang, tgt_lang = self.task.removeprefix("translation_").split("_to_", 1)
        return build(text, return_tensors="pt", truncation=truncation, src_lang=src_lang, tgt_lang=tgt_lang)
