"""Text classification, and zero-shot classification through entailment."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.tasks.base import Call, check_count
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.text import TextTask

_FUNCTIONS = ("sigmoid", "softmax", "none")


class TextClassification(TextTask):
    csv_fields: Sequence[Fields] = (("text", "text_pair"),)
    example = '"some text"}, a list of texts, or for pairs {"inputs": {"text": "one", "text_pair": "another"}'

    def plan(self, call: Call) -> Plan:
        _check(call.parameters)
        is_wrapped = isinstance(call.inputs, str) and "top_k" not in call.parameters
        tokenizer_options, scoring = self.split_parameters(call.parameters)

        def finish(outputs: list[Arrays]) -> Any:
            return self.model.postprocess(self.as_tensors({"logits": outputs[0]["logits"]}), **scoring)

        def item_for(value: Any) -> Item:
            row, truncated = self.tokenize(*self._texts(value), **tokenizer_options)
            return Item([row], finish, truncated)

        return Plan([item_for(call.inputs)]) if is_wrapped else Plan.of(call.inputs, item_for)

    def _texts(self, value: Any) -> Sequence[Any]:
        if isinstance(value, dict) and "text" in value and value.keys() <= {"text", "text_pair"}:
            return value["text"], value.get("text_pair")
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) and len(value[0]) == 2:
            return value[0]
        return [value]


def _check(parameters: dict[str, Any]) -> None:
    check_count(parameters, "top_k")
    if str(parameters.get("function_to_apply")).lower() not in _FUNCTIONS:
        raise InferenceError(f'The parameter "function_to_apply" must be one of {", ".join(_FUNCTIONS)}.')


class ZeroShotClassification(TextTask):
    csv_fields = ()
    example = '"some text", "parameters": {"candidate_labels": ["one", "another"]}'

    def plan(self, call: Call) -> Plan:
        truncation = False if call.parameters.get("truncation") is False else "only_first"
        asked, scoring = self.split_parameters(call.parameters)
        labels = asked.get("candidate_labels")
        if not labels or not isinstance(labels, list) or not all(isinstance(label, str | int) for label in labels):
            raise InferenceError(
                'Name the labels to choose from: "parameters": {"candidate_labels": ["one", "another"]}.'
            )
        template = asked.get("hypothesis_template", "This example is {}.")
        # Only plain places for the label: a format string could also read its attributes, or pad it to gigabytes.
        if not isinstance(template, str) or not ("{}" in template or "{0}" in template):
            raise InferenceError('The parameter "hypothesis_template" must be a text with {} where the label goes.')
        hypotheses = [template.replace("{0}", "{}").replace("{}", str(label)) for label in labels]

        def finish(text: str, outputs: list[Arrays]) -> Any:
            chunks = [
                {"candidate_label": label, "sequence": text, **self.as_tensors({"logits": output["logits"]})}
                for label, output in zip(labels, outputs, strict=True)
            ]
            return self.model.postprocess(chunks, **scoring)

        def item_for(text: Any) -> Item:
            rows, cut = zip(*(self.tokenize(text, pair, truncation=truncation) for pair in hypotheses), strict=True)
            return Item(list(rows), partial(finish, text), any(cut))

        return Plan.of(call.inputs, item_for)
