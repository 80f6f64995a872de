"""Classify texts and pairs, and rank texts with the numbers that sentence-transformers' CrossEncoder gives."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.schemas import LABELS, RANK, TaskSchema, array, either, one_or_many, record
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, SCORE_FUNCTIONS, Layout, is_setfit
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, count_characters, each_input, score_function
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.catalogue import load_plain
from sagemaker_hf_inference.tasks.kinds import COMMON, HOSTED_API, NAME, SCORING, TOKENIZE
from sagemaker_hf_inference.tasks.parameters import fields_of, struct
from sagemaker_hf_inference.tasks.spec import Source, TaskSpec
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT, combined
from sagemaker_hf_inference.tasks.text.sentence_library import (
    BATCH_ROWS,
    PROMPTS,
    InLibrary,
    Scored,
    SentenceModel,
    best_first,
    classified,
    load_sentence_model,
)
from sagemaker_hf_inference.tasks.text.setfit import load_setfit

_SCORE_CHARACTERS = len('{"label":"","score":0.5}')
_RANKING = struct(PROMPTS, return_documents=bool)


class TextClassification(TextTask):
    csv_fields = (("text", "text_pair"),)
    example = '"some text"}, a list of texts, or for pairs {"inputs": {"text": "one", "text_pair": "another"}'
    input_fields: Sequence[str] = ("text", "text_pair")
    own_parameters = struct(TRUNCATION_SIDE, LONG_TEXT)
    oldest_transformers = (4, 0)

    def prepare(self, options: EngineOptions) -> None:
        config = self.model.model.config
        self.scaling = score_function(config.num_labels, config.problem_type)
        super().prepare(options)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        super().estimate_texts(call, budget)
        labels, top_k = self.model.model.config.num_labels, call.parameters.get("top_k", 1)
        scores = labels if top_k is None or call.parameters.get("return_all_scores") else min(top_k, labels)
        budget.spend_answer(characters=len(each_input(call.inputs)) * scores * _SCORE_CHARACTERS)

    def items_of_texts(self, call: Call) -> Items:
        is_wrapped = isinstance(call.inputs, str) and "top_k" not in call.parameters
        tokenizing, scoring = self.split_parameters(dict(call.parameters))
        finish = partial(self.labelled, scoring, call.parameters.get("long_text", ""))

        def item_for(value: Any) -> Item:
            rows, truncated = self.rows_for(call, self._texts(value), tokenizing)
            return Item(rows, finish, truncated)

        return Items([item_for(call.inputs)]) if is_wrapped else Items.of(call.inputs, item_for)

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
    input_fields = ("query", "texts", "text", "text_pair")
    example = (
        '{"query": "a question", "texts": ["one", "another"]}}, or {"inputs": {"text": "one", "text_pair": "another"}'
    )
    own_parameters = struct(TextClassification.own_parameters, _RANKING)

    def prepare(self, options: EngineOptions) -> None:
        _require_one_score(self.name, labels := self.model.model.config.num_labels)
        function = self.layout.score_function or ("Sigmoid" if labels == 1 else "Identity")
        # Through the pipeline's own defaults, so that a predict_fn which calls it gets the same scores.
        saved = self.model._sanitize_parameters(function_to_apply=SCORE_FUNCTIONS[function])[2]
        self.model._postprocess_params["function_to_apply"] = saved["function_to_apply"]
        super().prepare(options)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        rows, shared = call.inputs, len(self.prompt_for(call.parameters))
        if _is_ranking(rows):
            rows, shared = rows.get("texts"), shared + count_characters(rows["query"])
        self.estimate_rows(call, each_input(rows), budget, shared=shared)

    def items_of_texts(self, call: Call) -> Items:
        inputs, parameters = call.inputs, dict(call.parameters)
        if not _is_ranking(inputs):
            if self.name == "text-ranking" and isinstance(inputs, str) and not self.layout.modules:
                raise self.wrong_input(inputs)
            _require_no_documents(parameters)
            return super().items_of_texts(call)
        if not isinstance(inputs.get("texts"), list):
            raise self.wrong_input(inputs)
        _require_rankable(self.model.model.config.num_labels)
        tokenizing, scoring = self.split_parameters(call.parameters)
        best = {"function_to_apply": scoring["function_to_apply"]}

        def score(outputs: list[Arrays]) -> float:
            return self.labelled(best, parameters.get("long_text", ""), outputs)["score"]

        def item_for(text: Any) -> Item:
            rows, truncated = self.rows_for(call, [inputs["query"], text], tokenizing)
            return Item(rows, score, truncated)

        return Items(map(item_for, inputs["texts"]), lambda scores: _ranked(inputs["texts"], scores, parameters))


class LibraryCrossEncoder(InLibrary):
    csv_fields, input_fields, example = CrossEncoder.csv_fields, CrossEncoder.input_fields, CrossEncoder.example

    def prepare(self, options: EngineOptions) -> None:
        _require_one_score(self.name if self.settings.task else None, self.model.num_labels)
        self.known_parameters = fields_of(struct(COMMON, _RANKING, SCORING, LONG_TEXT, truncation=bool))
        self.scaling = score_function(self.model.num_labels, self.layout.model_config.get("problem_type"))
        super().prepare(options)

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
        prediction = yield from self._run(
            pairs, call, lambda part: self.model.predict(part, **options).reshape(-1, labels).tolist(), combined
        )
        scores = prediction.value
        if _is_ranking(inputs):
            return replace(prediction, value=_ranked(inputs["texts"], [row[0] for row in scores], call.parameters))
        _require_no_documents(call.parameters)
        known = self.layout.model_config.get("id2label") or {}
        names = [known[str(index)] if len(known) == labels else f"LABEL_{index}" for index in range(labels)]
        rows = [best_first(names, row) for row in scores]
        return replace(prediction, value=classified(inputs, rows, call.parameters))

    def _pairs(self, inputs: Any) -> list[Any]:
        if _is_ranking(inputs) and isinstance(inputs.get("texts"), list):
            _require_rankable(self.model.num_labels)
            query = self.text(inputs["query"])
            return [[query, self.text(text)] for text in inputs["texts"]]
        for one in each_input(inputs):
            if not isinstance(one, dict) or not {"text", "text_pair"} <= one.keys():
                raise self.wrong_input(one)
        return [[self.text(one["text"]), self.text(one["text_pair"])] for one in each_input(inputs)]


def _is_ranking(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "query" in inputs


def _require_one_score(task: str | None, labels: int) -> None:
    if task == "text-ranking" and labels != 1:
        raise StartupError(
            f"Ranking needs a cross-encoder with one score, and this model has {labels} labels. "
            "Use --task text-classification, and send pairs."
        )


def _require_no_documents(parameters: dict[str, Any]) -> None:
    if parameters.get("return_documents"):
        raise InferenceError('Only a ranking can return its texts. Send {"inputs": {"query": ..., "texts": [...]}}.')


def _require_rankable(labels: int) -> None:
    if labels != 1:
        raise InferenceError(
            f'The model has {labels} labels, so it cannot rank. Send {{"inputs": {{"text": ..., "text_pair": ...}}}}.'
        )


def _ranked(texts: list[Any], scores: Sequence[float], parameters: dict[str, Any]) -> Scored:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.get("top_k")]
    echoes = [{"text": text} if parameters.get("return_documents") else {} for text in texts]
    return [{"index": index, "score": scores[index], **echoes[index]} for index in order]


def _activation(name: str) -> Any:
    from torch import nn

    return {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(dim=-1), "none": nn.Identity()}[name]


def _load_classifier(source: Source) -> Task:
    if is_setfit(source.folder):
        return load_setfit(source)
    saved = Layout(source.folder)
    # Older releases of sentence-transformers saved no modules, and left only the scores' function in config.json.
    is_cross_encoder = saved.kind == CROSS_ENCODER or (saved.score_function is not None and not saved.modules)
    return _load_cross_encoder(source) if is_cross_encoder else load_plain(source)


def _load_cross_encoder(source: Source) -> Task:
    return load_sentence_model(source, CROSS_ENCODER, CrossEncoder, LibraryCrossEncoder, RANKING.fields)


_PAIRS = one_or_many(either(str, record({"text_pair": str}, text=str)))

CLASSIFICATION = TaskSpec(
    "text-classification",
    TaskSchema(_PAIRS, LABELS, "The soup was lovely."),
    batched_class=TextClassification,
    parameters=struct(
        HOSTED_API, SCORING, TOKENIZE, return_all_scores=bool, is_split_into_words=bool, return_tensors=bool | NAME
    ),
    aliases=("sentiment-analysis",),
    architectures="ForSequenceClassification",
    load=_load_classifier,
    on_neuron=True,
)
RANKING = TaskSpec(
    "text-ranking",
    TaskSchema(
        either(record(query=str, texts=list[str]), _PAIRS),
        either(array(RANK), LABELS),
        {"query": "Who makes honey?", "texts": ["The ferry is late.", "Bees make honey."]},
    ),
    batched_class=CrossEncoder,
    parameters=CLASSIFICATION.parameters,
    aliases=("sentence-ranking",),
    load=_load_cross_encoder,
    on_neuron=True,
)
