"""Zero-shot classification of texts, through entailment."""

from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.schemas import TEXTS, TaskSchema, kind_of_rows, one_or_many, record
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.tasks import kinds
from sagemaker_hf_inference.tasks.base import NO_TRUNCATION, Call, count_characters, count_labels, each_input
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.parameters import each, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT, combined

_MAX_PLACEHOLDERS = 10  # for the label, in a template


class ZeroShotClassification(TextTask):
    example = '"some text", "parameters": {"candidate_labels": ["one", "another"]}'
    truncates, oldest_transformers = True, (4, 0)
    # Any braces may stand in the template, since `items_of` never formats it.
    own_parameters = struct(TRUNCATION_SIDE, LONG_TEXT, hypothesis_template=kinds.text(10_000))

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        parameters = self.model._preprocess_params | call.parameters
        texts, count = each_input(call.inputs), count_labels(parameters)
        budget.spend(Limit.INPUTS, 0 if texts else count)
        labels = count_characters(parameters.get("candidate_labels"))
        shared = labels // max(count, 1) + count_characters(parameters.get("hypothesis_template"))
        self.estimate_rows(call, texts, budget, shared=shared, times=count)
        budget.spend_answer(numbers=len(texts) * count, characters=len(texts) * labels + count_characters(texts))

    def items_of_texts(self, call: Call) -> Items:
        if call.parameters.get("candidate_labels", "") is None:
            del call.parameters["candidate_labels"]
        how, top_k = call.parameters.get("long_text"), call.parameters.get("top_k")
        tokenizing = {name: call.parameters.get(name) for name in ("max_length", "truncation_side")}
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

        return Items.of(call.inputs, item_for)

    def _scores(self, outputs: list[Arrays], scoring: dict[str, Any]) -> Any:
        """The pipeline's score for each label of one window, in the labels' order."""
        chunks = [
            {"candidate_label": place, "sequence": "", **self.as_tensors({"logits": output["logits"]})}
            for place, output in enumerate(outputs)
        ]
        answer = self.model.postprocess(chunks, **scoring)
        return np.array(answer["scores"])[np.argsort(answer["labels"])]


ZERO_SHOT = TaskSpec(
    "zero-shot-classification",
    TaskSchema(
        TEXTS,
        one_or_many(record(sequence=str, labels=list[str | int], scores=list[float])),
        "I was charged twice.",
        {"candidate_labels": ["billing", "delivery", "praise"]},
    ),
    batched_class=ZeroShotClassification,
    parameters=struct(
        kinds.HOSTED_API,
        kinds.FITTING,
        candidate_labels=kinds.text(1_000_000)
        | kinds.list_of(kinds.text() | kinds.whole(-(2**31)), kinds.MAX_INT32, 1),
        hypothesis_template=kinds.for_callers(kinds.LABEL_FORMAT),
        **each("multi_label multi_class", bool),
        top_k=kinds.whole(),
    ),
    on_neuron=True,
    rows=kind_of_rows({"sequence": str, "labels": [str], "scores": [float]}),
)
