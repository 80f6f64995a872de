"""Text classification, and zero-shot classification through entailment."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.checks import Check
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.parameters.lookup import count_labels
from sagemaker_hf_inference.tasks.parameters.tables import TRUNCATION_SIDE
from sagemaker_hf_inference.tasks.text.base import TextTask
from sagemaker_hf_inference.tasks.text.clipping import NO_TRUNCATION
from sagemaker_hf_inference.tasks.text.windows import LONG_TEXT, combined

_SCORE_CHARACTERS = len('{"label":"","score":0.5}')
_MAX_PLACEHOLDERS = 10  # for the label, in a template


class TextClassification(TextTask):
    csv_fields: Sequence[Fields] = (("text", "text_pair"),)
    example = '"some text"}, a list of texts, or for pairs {"inputs": {"text": "one", "text_pair": "another"}'
    input_fields: Sequence[str] = ("text", "text_pair")
    own_parameters: Mapping[str, Check] = TRUNCATION_SIDE | LONG_TEXT

    def prepare(self, options: EngineOptions) -> None:
        config = self.model.model.config
        are_independent = config.num_labels == 1 or config.problem_type == "multi_label_classification"
        self.scaling = "sigmoid" if are_independent else "softmax"
        super().prepare(options)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        super().estimate_texts(call, budget)
        labels, top_k = self.model.model.config.num_labels, call.parameters.get("top_k", 1)
        scores = labels if top_k is None or call.parameters.get("return_all_scores") else min(top_k, labels)
        budget.spend_answer(characters=len(each_input(call.inputs)) * scores * _SCORE_CHARACTERS)

    def plan(self, call: Call) -> Plan:
        return self.plan_texts(call)

    def plan_texts(self, call: Call, prompt: str = "") -> Plan:
        is_wrapped = isinstance(call.inputs, str) and "top_k" not in call.parameters
        tokenizing, scoring = self.split_parameters(dict(call.parameters))
        finish = partial(self.labelled, scoring, call.parameters.get("long_text", ""))

        def item_for(value: Any) -> Item:
            rows, truncated = self.rows_for(call, self._texts(value), tokenizing, prompt)
            return Item(rows, finish, truncated)

        return Plan([item_for(call.inputs)]) if is_wrapped else Plan.of(call.inputs, item_for)

    def labelled(self, scoring: dict[str, Any], how: str, outputs: list[Arrays]) -> Any:
        """The pipeline's answer for one row, or for the combined scores of a text's windows."""
        logits = [self.as_tensors({"logits": output["logits"]}) for output in outputs]
        if len(logits) == 1:
            return self.model.postprocess(logits[0], **scoring)
        in_order = scoring | {"top_k": None, "_legacy": True}
        scores = [[one["score"] for one in self.model.postprocess(window, **in_order)] for window in logits]
        whole = self.as_tensors({"logits": combined(scores, how)})
        return self.model.postprocess(whole, **scoring | {"function_to_apply": "none"})

    def _texts(self, value: Any) -> Sequence[Any]:
        if isinstance(value, dict) and "text" in value and value.keys() <= {"text", "text_pair"}:
            return [value["text"]] if value.get("text_pair") is None else [value["text"], value["text_pair"]]
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list) and len(value[0]) == 2:
            return value[0]
        return [value]


class ZeroShotClassification(TextTask):
    csv_fields = ()
    example = '"some text", "parameters": {"candidate_labels": ["one", "another"]}'

    truncates = True
    # Any braces may stand in the template, since `plan` never formats it.
    own_parameters = {"hypothesis_template": checks.text(10_000)} | TRUNCATION_SIDE | LONG_TEXT

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        parameters = self.model._preprocess_params | call.parameters
        texts, count = each_input(call.inputs), count_labels(parameters)
        budget.spend(Limit.INPUTS, 0 if texts else count)
        labels = count_characters(parameters.get("candidate_labels"))
        shared = labels // max(count, 1) + count_characters(parameters.get("hypothesis_template"))
        self.estimate_rows(call, texts, budget, shared=shared, times=count)
        budget.spend_answer(numbers=len(texts) * count, characters=len(texts) * labels + count_characters(texts))

    def plan(self, call: Call) -> Plan:
        if call.parameters.get("candidate_labels", "") is None:
            del call.parameters["candidate_labels"]
        how, top_k = call.parameters.get("long_text"), call.parameters.get("top_k")
        tokenizing = {name: call.parameters.get(name) for name in ("max_length", *TRUNCATION_SIDE)}
        tokenizing["truncation"] = False if how or call.parameters.get("truncation") in NO_TRUNCATION else "only_first"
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
            windows = [outputs[start : start + len(labels)] for start in range(0, len(outputs), len(labels))]
            scores = combined([self._scores(window, scoring) for window in windows], how or "mean")
            best = np.argsort(scores)[::-1][:top_k]
            return {"sequence": text, "labels": [labels[place] for place in best], "scores": scores[best].tolist()}

        def item_for(text: Any) -> Item:
            hypotheses = [template.replace("{}", str(label)) for label in labels]
            windows = self.windows(call, tokenizing).of_text(self.text(text), hypotheses) if how else [text]
            pairs = [self.tokenize(call.budget, one, pair, **tokenizing) for one in windows for pair in hypotheses]
            return Item([row for row, _ in pairs], partial(finish, text), any(truncated for _, truncated in pairs))

        return Plan.of(call.inputs, item_for)

    def _scores(self, outputs: list[Arrays], scoring: dict[str, Any]) -> Any:
        """The pipeline's score for each label of one window, in the labels' order."""
        chunks = [
            {"candidate_label": place, "sequence": "", **self.as_tensors({"logits": output["logits"]})}
            for place, output in enumerate(outputs)
        ]
        answer = self.model.postprocess(chunks, **scoring)
        return np.array(answer["scores"])[np.argsort(answer["labels"])]
