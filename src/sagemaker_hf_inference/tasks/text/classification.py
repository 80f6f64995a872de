"""Text classification, and zero-shot classification through entailment."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from sagemaker_hf_inference import checks
from sagemaker_hf_inference.checks import Check
from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Budget, Limit
from sagemaker_hf_inference.tasks.base import Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.parameters.lookup import count_labels
from sagemaker_hf_inference.tasks.parameters.tables import TRUNCATION_SIDE
from sagemaker_hf_inference.tasks.text.base import TextTask

_SCORE_CHARACTERS = len('{"label":"","score":0.5}')
_MAX_PLACEHOLDERS = 10  # for the label, in a template


class TextClassification(TextTask):
    csv_fields: Sequence[Fields] = (("text", "text_pair"),)
    example = '"some text"}, a list of texts, or for pairs {"inputs": {"text": "one", "text_pair": "another"}'

    @cached_property
    def known_parameters(self) -> Mapping[str, Check] | None:
        known = super().known_parameters
        return {**known, **TRUNCATION_SIDE} if known and self.batches else known

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        super().estimate_texts(call, budget)
        labels, top_k = self.model.model.config.num_labels, call.parameters.get("top_k", 1)
        scores = labels if top_k is None or call.parameters.get("return_all_scores") else min(top_k, labels)
        budget.spend_answer(characters=len(each_input(call.inputs)) * scores * _SCORE_CHARACTERS)

    def plan(self, call: Call) -> Plan:
        return self.plan_texts(call, lambda texts: texts)

    def plan_texts(self, call: Call, edit: Callable[[Sequence[Any]], Sequence[Any]]) -> Plan:
        """`edit` may change each input's one or two texts."""
        is_wrapped = isinstance(call.inputs, str) and "top_k" not in call.parameters
        tokenizer_options, scoring = self.split_parameters(call.parameters)

        def finish(outputs: list[Arrays]) -> Any:
            return self.model.postprocess(self.as_tensors({"logits": outputs[0]["logits"]}), **scoring)

        def item_for(value: Any) -> Item:
            row, truncated = self.tokenize(call.budget, *edit(self._texts(value)), **tokenizer_options)
            return Item([row], finish, truncated)

        return Plan([item_for(call.inputs)]) if is_wrapped else Plan.of(call.inputs, item_for)

    def _texts(self, value: Any) -> Sequence[Any]:
        if isinstance(value, dict) and "text" in value and value.keys() <= {"text", "text_pair"}:
            return value["text"], value.get("text_pair")
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) and len(value[0]) == 2:
            return value[0]
        return [value]


class ZeroShotClassification(TextTask):
    csv_fields = ()
    example = '"some text", "parameters": {"candidate_labels": ["one", "another"]}'

    @cached_property
    def known_parameters(self) -> Mapping[str, Check] | None:
        """The pipeline's parameters, with any braces allowed in the template, since `plan` never formats it."""
        known = super().known_parameters
        return {**known, "hypothesis_template": checks.text(10_000)} if known and self.batches else known

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        parameters = self.model._preprocess_params | call.parameters
        texts, count = each_input(call.inputs), count_labels(parameters)
        budget.spend(Limit.INPUTS, 0 if texts else count)
        labels = count_characters(parameters.get("candidate_labels"))
        shared = labels // max(count, 1) + count_characters(parameters.get("hypothesis_template"))
        self.estimate_rows(texts, budget, shared=shared, times=count)
        budget.spend_answer(numbers=len(texts) * count, characters=len(texts) * labels + count_characters(texts))

    def plan(self, call: Call) -> Plan:
        if call.parameters.get("candidate_labels", "") is None:
            del call.parameters["candidate_labels"]
        truncation = False if call.parameters.get("truncation") is False else "only_first"
        asked, scoring = self.split_parameters(call.parameters)
        labels = asked.get("candidate_labels")
        if not labels or not isinstance(labels, list) or not all(isinstance(label, str | int) for label in labels):
            raise InferenceError(
                'Name the labels to choose from: "parameters": {"candidate_labels": ["one", "another"]}.'
            )
        template = asked.get("hypothesis_template") or "This example is {}."
        # Only plain places for the label: a format string could also read its attributes, or pad it to gigabytes.
        if not 0 < (template := template.replace("{0}", "{}")).count("{}") <= _MAX_PLACEHOLDERS:
            raise InferenceError('The parameter "hypothesis_template" must be a text with {} where the label goes.')

        def finish(text: str, outputs: list[Arrays]) -> Any:
            chunks = [
                {"candidate_label": label, "sequence": text, **self.as_tensors({"logits": output["logits"]})}
                for label, output in zip(labels, outputs, strict=True)
            ]
            return self.model.postprocess(chunks, **scoring)

        def item_for(text: Any) -> Item:
            hypotheses = (template.replace("{}", str(label)) for label in labels)
            pairs = [self.tokenize(call.budget, text, pair, truncation=truncation) for pair in hypotheses]
            return Item([row for row, _ in pairs], partial(finish, text), any(truncated for _, truncated in pairs))

        return Plan.of(call.inputs, item_for)
