"""Classify texts and pairs, and rank texts with the numbers that sentence-transformers' CrossEncoder gives."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import SCORE_FUNCTIONS
from sagemaker_hf_inference.tasks.base import Call, Prediction, count_characters, each_input, score_function
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.kinds import COMMON, SCORING
from sagemaker_hf_inference.tasks.parameters import fields_of, struct
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT, combined
from sagemaker_hf_inference.tasks.text.ranking import (
    RANKING_FIELDS,
    RANKING_PARAMETERS,
    Ranker,
    is_ranking,
    ranked,
    require_no_documents,
    require_rankable,
)
from sagemaker_hf_inference.tasks.text.sentence_library import (
    BATCH_ROWS,
    PROMPTS,
    InLibrary,
    SentenceModel,
    best_first,
    classified,
)

_SCORE_CHARACTERS = len('{"label":"","score":0.5}')


class TextClassification(Ranker, TextTask):
    """With one label it ranks too, as many rerankers' folders say no more than that."""

    csv_fields = (("text", "text_pair"),)
    example = '"some text"}, a list of texts, or for pairs {"inputs": {"text": "one", "text_pair": "another"}'
    input_fields: Sequence[str] = ("text", "text_pair")
    own_parameters = struct(TRUNCATION_SIDE, LONG_TEXT)
    oldest_transformers = (4, 0)

    @property
    def scaling(self) -> str:
        return score_function(self.model.model.config.num_labels, self.model.model.config.problem_type)

    def prepare(self, options: EngineOptions) -> None:
        if self.model.model.config.num_labels == 1:
            self.input_fields, self.own_parameters = RANKING_FIELDS, struct(self.own_parameters, RANKING_PARAMETERS)
        super().prepare(options)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        rows, shared = call.inputs, len(self.prompt_for(call.parameters))
        labels, top_k = self.model.model.config.num_labels, call.parameters.get("top_k", 1)
        if is_ranking(rows):
            rows, shared = rows.get("texts"), shared + count_characters(rows["query"])
        self.estimate_rows(call, each_input(rows), budget, shared=shared)
        if not is_ranking(call.inputs):
            scores = labels if top_k is None or call.parameters.get("return_all_scores") else min(top_k, labels)
            budget.spend_answer(characters=len(each_input(rows)) * scores * _SCORE_CHARACTERS)

    def items_of_texts(self, call: Call) -> Items:
        if is_ranking(call.inputs):
            return self._ranking(call)
        require_no_documents(call.parameters)
        is_wrapped = isinstance(call.inputs, str) and "top_k" not in call.parameters
        tokenizing, scoring = self.split_parameters(dict(call.parameters))
        finish = partial(self.labelled, scoring, call.parameters.get("long_text", ""))

        def item_for(value: Any) -> Item:
            return self._item(call, self._texts(value), tokenizing, finish)

        return Items([item_for(call.inputs)]) if is_wrapped else Items.of(call.inputs, item_for)

    def _ranking(self, call: Call) -> Items:
        query, texts, parameters = call.inputs["query"], call.inputs.get("texts"), call.parameters
        if not isinstance(texts, list):
            raise self.wrong_input(call.inputs)
        require_rankable(self.model.model.config.num_labels)
        tokenizing, scoring = self.split_parameters(dict(parameters))
        if tokenizing.get("truncation") is None:
            tokenizing["truncation"] = True
        best = {"function_to_apply": scoring.get("function_to_apply")}

        def score(outputs: list[Arrays]) -> float:
            return self.labelled(best, parameters.get("long_text", ""), outputs)["score"]

        items = (self._item(call, [query, text], tokenizing, score) for text in texts)
        return Items(items, lambda scores: ranked(texts, scores, parameters))

    def _item(self, call: Call, texts: Sequence[Any], tokenizing: dict[str, Any], finish: Any) -> Item:
        document = self.shortened(texts[-1], call)
        rows, truncated = self.rows_for(call, [*texts[:-1], document], tokenizing)
        return Item(rows, finish, truncated or document is not texts[-1])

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


class CrossEncoder(SentenceModel, TextClassification):
    needs_engine = truncates = True
    input_fields = RANKING_FIELDS
    example = (
        '{"query": "a question", "texts": ["one", "another"]}}, or {"inputs": {"text": "one", "text_pair": "another"}'
    )
    own_parameters = struct(TextClassification.own_parameters, PROMPTS)

    def prepare(self, options: EngineOptions) -> None:
        _require_one_score(self.name, labels := self.model.model.config.num_labels)
        function = self.layout.score_function or ("Sigmoid" if labels == 1 else "Identity")
        # Through the pipeline's own defaults, so that a predict_fn which calls it gets the same scores.
        saved = self.model._sanitize_parameters(function_to_apply=SCORE_FUNCTIONS[function])[2]
        self.model._postprocess_params["function_to_apply"] = saved["function_to_apply"]
        super().prepare(options)

    def items_of_texts(self, call: Call) -> Items:
        if self.name == "text-ranking" and isinstance(call.inputs, str) and not self.layout.modules:
            raise self.wrong_input(call.inputs)
        return super().items_of_texts(call)


class LibraryCrossEncoder(Ranker, InLibrary):
    csv_fields, input_fields, example = CrossEncoder.csv_fields, CrossEncoder.input_fields, CrossEncoder.example

    def prepare(self, options: EngineOptions) -> None:
        _require_one_score(self.name if self.settings.task else None, self.model.num_labels)
        parameters = struct(COMMON, PROMPTS, RANKING_PARAMETERS, SCORING, LONG_TEXT, truncation=bool)
        self.known_parameters = fields_of(parameters)
        super().prepare(options)

    @property
    def scaling(self) -> str:
        return score_function(self.model.num_labels, self.layout.model_config.get("problem_type"))

    def estimate(self, call: Call, budget: Budget) -> None:
        self._spend(self._pairs(call.inputs), len(self.prompt_for(call.parameters)), budget)

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        inputs, pairs, labels = call.inputs, self._pairs(call.inputs), self.model.num_labels
        prompt = self.text(self.prompt_for(call.parameters))
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": BATCH_ROWS}
        if prompt:
            options["prompt"] = prompt
        if function := call.parameters.get("function_to_apply"):
            options["activation_fn"] = _activation(function.lower())
        rows = [[query, self.shortened(document, call)] for query, document in pairs]
        prediction = yield from self._run(
            rows, call, lambda part: self.model.predict(part, **options).reshape(-1, labels).tolist(), combined
        )
        shortened = (place for place, row in enumerate(rows) if row != pairs[place])
        prediction.truncated = sorted({*prediction.truncated, *shortened})
        scores = prediction.value
        if is_ranking(inputs):
            return replace(prediction, value=ranked(inputs["texts"], [row[0] for row in scores], call.parameters))
        require_no_documents(call.parameters)
        known = self.layout.model_config.get("id2label") or {}
        names = [known[str(index)] if len(known) == labels else f"LABEL_{index}" for index in range(labels)]
        labelled = [best_first(names, row) for row in scores]
        return replace(prediction, value=classified(inputs, labelled, call.parameters))

    def _pairs(self, inputs: Any) -> list[Any]:
        if is_ranking(inputs) and isinstance(inputs.get("texts"), list):
            require_rankable(self.model.num_labels)
            query = self.text(inputs["query"])
            return [[query, self.text(text)] for text in inputs["texts"]]
        for one in each_input(inputs):
            if not isinstance(one, dict) or not {"text", "text_pair"} <= one.keys():
                raise self.wrong_input(one)
        return [[self.text(one["text"]), self.text(one["text_pair"])] for one in each_input(inputs)]


def _require_one_score(task: str | None, labels: int) -> None:
    if task == "text-ranking" and labels != 1:
        raise StartupError(
            f"Ranking needs a cross-encoder with one score, and this model has {labels} labels. "
            "Use --task text-classification, and send pairs."
        )


def _activation(name: str) -> Any:
    from torch import nn

    return {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(dim=-1), "none": nn.Identity()}[name]
