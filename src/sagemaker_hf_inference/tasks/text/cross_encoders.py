"""Rank texts and score pairs, with the numbers that sentence-transformers' CrossEncoder gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.checks import Check
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, SCORE_FUNCTIONS, Layout
from sagemaker_hf_inference.tasks.base import Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.text.classification import TextClassification
from sagemaker_hf_inference.tasks.text.labels import ranked
from sagemaker_hf_inference.tasks.text.prompts import PROMPTS, prompt_for, prompted

RANKING = {"return_documents": checks.FLAG, **PROMPTS}
FIELDS = ("query", "texts", "text", "text_pair")
EXAMPLE = '{"query": "a question", "texts": ["one", "another"]}}, or {"inputs": {"text": "one", "text_pair": "another"}'


class CrossEncoder(TextClassification):
    needs_engine = truncates = True
    example, input_fields = EXAMPLE, FIELDS
    own_parameters: Mapping[str, Check] = {**TextClassification.own_parameters, **RANKING}

    def prepare(self, options: EngineOptions) -> None:
        self._layout, labels = Layout(options.folder or Path(), CROSS_ENCODER), self.model.model.config.num_labels
        require_one_score(self.name, labels)
        function = self._layout.score_function or ("Sigmoid" if labels == 1 else "Identity")
        # Through the pipeline's own defaults, so that a predict_fn which calls it gets the same scores.
        saved = self.model._sanitize_parameters(function_to_apply=SCORE_FUNCTIONS[function])[2]
        self.model._postprocess_params["function_to_apply"] = saved["function_to_apply"]
        if length := self._layout.encoder.get("max_seq_length"):
            self.model.tokenizer.model_max_length = length
        super().prepare(options)

    def as_read(self, text: str, prompt_name: str | None) -> str:
        return prompted(text, prompt_name, self._layout)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        shared = len(prompt_for(call.parameters, self._layout))
        if is_ranking(call.inputs):
            shared += count_characters(call.inputs["query"])
            self.estimate_rows(call, each_input(call.inputs.get("texts")), budget, shared=shared)
        else:
            self.estimate_rows(call, each_input(call.inputs), budget, shared=shared)

    def plan(self, call: Call) -> Plan:
        inputs, parameters = call.inputs, dict(call.parameters)
        prompt = prompt_for(parameters, self._layout)
        if not is_ranking(inputs):
            if self.name == "text-ranking" and isinstance(inputs, str) and not self._layout.modules:
                raise self.wrong_input(inputs)
            require_no_documents(parameters)
            return self.plan_texts(call, prompt)
        if not isinstance(inputs.get("texts"), list):
            raise self.wrong_input(inputs)
        require_rankable(self.model.model.config.num_labels)
        tokenizing, scoring = self.split_parameters(call.parameters)

        best = {"function_to_apply": scoring["function_to_apply"]}

        def score(outputs: list[Arrays]) -> float:
            return self.labelled(best, parameters.get("long_text", ""), outputs)["score"]

        def item_for(text: Any) -> Item:
            rows, truncated = self.rows_for(call, [inputs["query"], text], tokenizing, prompt)
            return Item(rows, score, truncated)

        return Plan(map(item_for, inputs["texts"]), lambda scores: ranked(inputs["texts"], scores, parameters))

    def cased(self, text: str) -> str:
        return text.lower() if self._layout.encoder.get("do_lower_case") else text


def is_ranking(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "query" in inputs


def require_one_score(task: str | None, labels: int) -> None:
    if task == "text-ranking" and labels != 1:
        raise StartupError(
            f"Ranking needs a cross-encoder with one score, and this model has {labels} labels. "
            "Use --task text-classification, and send pairs."
        )


def require_no_documents(parameters: dict[str, Any]) -> None:
    if parameters.get("return_documents"):
        raise InferenceError('Only a ranking can return its texts. Send {"inputs": {"query": ..., "texts": [...]}}.')


def require_rankable(labels: int) -> None:
    if labels != 1:
        raise InferenceError(
            f'The model has {labels} labels, so it cannot rank. Send {{"inputs": {{"text": ..., "text_pair": ...}}}}.'
        )
