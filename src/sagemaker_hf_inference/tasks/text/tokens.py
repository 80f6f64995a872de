"""Tasks that answer for each token. Those that look for something in a text read all of it, in windows."""

import math
from abc import ABC
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.schemas import (
    FLOAT32,
    NUMBERS,
    STORY,
    TEXTS,
    TaskSchema,
    array,
    kind_of_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, length_of
from sagemaker_hf_inference.tasks import kinds
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.parameters import each, require, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.long_texts import count_tokens

_QUESTION_WINDOW = 384  # the pipeline's default
_DEFAULT_READINGS = 4  # of each token, by windows that overlap
_FILLED_CHARACTERS = len('{"score":0.5,"token":1,"token_str":"","sequence":""}')


class WindowedTask(TextTask, ABC):
    """Reads all of a text, so the text's length is bounded in place of the row's."""

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        budget.spend(Limit.INPUTS, len(texts := each_input(call.inputs)))
        for length in map(count_characters, texts):
            Limit.TEXT_LENGTH.check(length, self.settings)
            budget.spend(Limit.TOKENS, length / CHARACTERS_PER_TOKEN)

    def spend_windows(self, text: str, room: int, overlap: int, window: int, budget: Budget) -> None:
        """Spend a text's windows before they are made. Each has `room` for it, and repeats `overlap` of the last."""
        step = max(room - overlap, 1)
        if len(text) > window:  # narrow steps multiply the work, so they lower the limit
            Limit.TEXT_LENGTH.check(len(text) * max(window / step / _DEFAULT_READINGS, 1), self.settings)
        tokens = count_tokens(text, self.model.tokenizer)
        if tokens > room and room <= overlap:  # the tokenizer panics when its windows could not move on
            option = f', or set "doc_stride": {room // 2}' if room > 1 else ""
            raise InferenceError(
                f"The question leaves {max(room, 0)} of {window} tokens for the context, and windows overlap by "
                f"{overlap}. Shorten the question{option}."
            )
        count = 1 + max(math.ceil((tokens - room) / step), 0)
        budget.spend(Limit.INPUTS, count)
        budget.spend(Limit.TOKENS, count * window if count > 1 else tokens + window - room)


class TokenClassification(WindowedTask):
    own_parameters = struct(truncation=kinds.TRUNCATION)  # which it never needs

    def items_of_texts(self, call: Call) -> Items:
        if (stride := call.parameters.pop("stride", None)) is not None:
            require("stride", stride, kinds.whole(0, self.limit - 8))
        call.parameters.pop("truncation", None)
        before, after = self.split_parameters(call.parameters)
        in_words, tokenizer, windows = before.get("is_split_into_words"), self.model.tokenizer, {}
        if stride is None:
            stride = before.get("tokenizer_params", {}).get("stride", self.limit // 4)
        if tokenizer.is_fast:
            windows = {"return_overflowing_tokens": True, "padding": True, "max_length": self.limit, "stride": stride}

        def item_for(text: Any) -> Item:
            if in_words and not (isinstance(text, list) and text):
                raise self.wrong_input(text)
            whole = " ".join(map(self.text, text if in_words else [text]))
            self.spend_windows(
                whole, self.limit - tokenizer.num_special_tokens_to_add(), stride, self.limit, call.budget
            )
            chunks = list(self.model.preprocess(text, **before | {"tokenizer_params": dict(windows)}))
            rows = [self.row_of(chunk) for chunk in chunks]
            truncated = not windows and len(rows[0][TOKENS]) == self.limit
            return Item(rows, partial(self._entities, chunks, after), truncated)

        is_one_text_in_words = in_words and isinstance(call.inputs, list) and str in map(type, call.inputs[:1])
        return Items.of([call.inputs] if is_one_text_in_words else call.inputs, item_for)

    def _entities(self, chunks: list[dict[str, Any]], options: dict[str, Any], outputs: list[Arrays]) -> Any:
        scored = [{"offset_mapping": None, **c, **self.as_tensors(o)} for c, o in zip(chunks, outputs, strict=True)]
        entities = self.model.postprocess(scored, **options)
        if len(chunks) > 1 and "word_ids" not in chunks[0]:
            # The pipeline numbers tokens within their window; callers count from the start of the text.
            spans = {tuple(span) for chunk in chunks for span in np.asarray(chunk["offset_mapping"][0]).tolist()}
            numbers = {span: number for number, span in enumerate(sorted(spans | {(0, 0)}))}
            for entity in entities:
                if "index" in entity:
                    entity["index"] = numbers[int(entity["start"]), int(entity["end"])]
        return entities


class QuestionAnswering(WindowedTask):
    csv_fields = (("question", "context"),)
    input_fields = ("question", "context")
    example = '{"question": "Who?", "context": "A text with the answer in it."}'

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        super().estimate_texts(replace(call, inputs=_paired(call.inputs, self.settings)), budget)

    def items_of_texts(self, call: Call) -> Items:
        for name, lowest in (("doc_stride", 0), ("max_seq_len", 8)):
            if call.parameters.get(name) is not None:
                require(name, call.parameters[name], kinds.whole(lowest, self.limit))
        before, after = self.split_parameters(call.parameters)
        before.pop("padding", None)
        before.setdefault("max_seq_len", min(self.limit, _QUESTION_WINDOW))

        def finish(chunks: list[dict[str, Any]], outputs: list[Arrays]) -> Any:
            scored = [
                {**chunk, **self.as_tensors({"start": output["start_logits"], "end": output["end_logits"]})}
                for chunk, output in zip(chunks, outputs, strict=True)
            ]
            return self.model.postprocess(scored, **after)

        def item_for(asked: Any) -> Item:
            chunks = self._windows(asked, before, call.budget)
            return Item([self.row_of(chunk) for chunk in chunks], partial(finish, chunks))

        inputs = _paired(call.inputs, self.settings)
        return Items.of(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs, item_for)

    def _windows(self, asked: Any, options: dict[str, Any], budget: Budget) -> list[dict[str, Any]]:
        if not isinstance(asked, dict) or not {"question", "context"} <= asked.keys():
            raise self.wrong_input(asked)
        texts = {field: self.text(asked[field]) for field in ("question", "context")}
        if empty := [field for field, text in texts.items() if not text.strip()]:
            raise InferenceError(f'The "{empty[0]}" is empty. Give a question, and a context that may answer it.')
        tokenizer, window = self.model.tokenizer, options["max_seq_len"]
        room = window - count_tokens(texts["question"], tokenizer) - tokenizer.num_special_tokens_to_add(pair=True)
        self.spend_windows(texts["context"], room, options.get("doc_stride", min(window // 2, 128)), window, budget)
        return list(self.model.preprocess(texts, **options))


def _paired(inputs: Any, settings: Settings) -> Any:
    """Questions with their contexts. A list of them may stand beside one context, or a list of as many."""
    if not isinstance(inputs, dict) or not isinstance(questions := inputs.get("question"), list):
        return inputs
    Limit.INPUTS.check(len(questions), settings)
    context = inputs.get("context")
    contexts = context if isinstance(context, list) else [context] * len(questions)
    if len(contexts) != len(questions):
        raise InferenceError(f"There are {len(questions)} questions and {len(contexts)} contexts. Give one for each.")
    return [{"question": question, "context": text} for question, text in zip(questions, contexts, strict=True)]


class FillMask(TextTask):
    own_parameters = struct(TRUNCATION_SIDE, truncation=kinds.TRUNCATION)
    oldest_transformers = (4, 0)

    def items_of_texts(self, call: Call) -> Items:
        if call.parameters.get("top_k") is not None:
            require("top_k", call.parameters["top_k"], kinds.whole(1, self.model.model.config.vocab_size))
        targets = call.parameters.get("targets")
        if targets is not None and not sum(count_tokens(one, self.model.tokenizer) for one in each_input(targets)):
            raise InferenceError('"targets" has no word to choose from. Name one, or leave it out.')
        tokenizing = _pop_truncation(call.parameters)
        before, after = self.split_parameters(call.parameters)
        tokenizer, tokenizing = self.model.tokenizer, before.get("tokenizer_kwargs", {}) | tokenizing

        def finish(row: Arrays, outputs: list[Arrays]) -> Any:
            return self.model.postprocess(self.as_tensors({TOKENS: row[TOKENS].copy(), **outputs[0]}), **after)

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(call.budget, text, **tokenizing)
            if not (masks := int((row[TOKENS] == tokenizer.mask_token_id).sum())):
                where = f" in its first {len(row[TOKENS])} tokens, which is all that the model reads" * truncated
                raise InferenceError(f"A text has no {tokenizer.mask_token}{where}. Put one where a word is missing.")
            # Each candidate for each mask repeats the whole text.
            candidates = masks * min(after.get("top_k", 5), len(after.get("target_ids", tokenizer)))
            call.budget.spend_answer(characters=candidates * (_FILLED_CHARACTERS + 2 * length_of(row)))
            return Item([row], partial(finish, row), truncated)

        inputs = call.inputs
        return Items.of(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs, item_for)


class FeatureExtraction(TextTask):
    own_parameters = TRUNCATION_SIDE
    oldest_transformers = (4, 0)

    def items_of_texts(self, call: Call) -> Items:
        tokenizing = _pop_truncation(call.parameters)
        (before, _), name = self.split_parameters(call.parameters), self.engine.signature.outputs[0]

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(call.budget, text, **before | tokenizing)
            call.budget.spend_answer(numbers=self.count_outputs(name, length_of(row)))
            return Item([row], lambda outputs: [outputs[0][name].tolist()], truncated)

        return Items.of(call.inputs, item_for)


def _pop_truncation(parameters: dict[str, Any]) -> dict[str, Any]:
    """Take out the options for truncation, which these two pipelines read only in part."""
    given = {name: parameters.pop(name, None) for name in ("truncation", "max_length", "truncation_side")}
    return {name: value for name, value in given.items() if value is not None}


_ENTITY = record({"entity": str, "entity_group": str}, word=str, score=float, start=int | None, end=int | None)
_FILLED = record(sequence=str, score=float, token=int, token_str=str)

_SPAN = {"start": int, "end": int}
TOKEN_CLASSIFICATION = TaskSpec(
    "token-classification",
    TaskSchema(one_or_many(str, 2), array(one_or_many(_ENTITY)), STORY, {"aggregation_strategy": "simple"}),
    batched_class=TokenClassification,
    parameters=struct(
        aggregation_strategy=kinds.any_case("none", "simple", "first", "average", "max"),
        ignore_labels=kinds.list_of(kinds.NAME, 1000),
        **each("grouped_entities ignore_subwords is_split_into_words", bool),
        stride=kinds.whole(0),
        delimiter=kinds.text(10),
    ),
    aliases=("ner",),
    architectures="ForTokenClassification",
    on_neuron=True,
    rows=kind_of_rows([{"entity": str, "entity_group": str, "word": str, "score": float, "index": int} | _SPAN]),
)
QUESTION_ANSWERING = TaskSpec(
    "question-answering",
    TaskSchema(
        one_or_many(record(question=TEXTS, context=TEXTS)),
        one_or_many(record(answer=str, score=float, start=int, end=int), 2),
        {"question": "Why was the ferry late?", "context": STORY},
    ),
    batched_class=QuestionAnswering,
    parameters=kinds.QUESTIONS,
    architectures="ForQuestionAnswering(Simple)?",
    on_neuron=True,
    rows=kind_of_rows({"answer": str, "score": float} | _SPAN, "top_k", unless=("topk",)),
)
FILL_MASK = TaskSpec(
    "fill-mask",
    TaskSchema(TEXTS, one_or_many(_FILLED, 3), "Bees make [MASK]."),
    batched_class=FillMask,
    parameters=struct(
        top_k=kinds.whole(), targets=kinds.NAME | kinds.list_of(kinds.NAME, 10_000), tokenizer_kwargs=kinds.TOKENIZE
    ),
    architectures="ForMaskedLM",
    on_neuron=True,
    rows=kind_of_rows([{"sequence": str, "score": float, "token": int, "token_str": str}]),
)
FEATURE_EXTRACTION = TaskSpec(
    "feature-extraction",
    TaskSchema(TEXTS, NUMBERS, "Bees make honey."),
    batched_class=FeatureExtraction,
    parameters=struct(
        kinds.HOSTED_API, kinds.FITTING, tokenize_kwargs=kinds.TOKENIZE, return_tensors=bool | kinds.NAME
    ),
    on_neuron=True,
    rows=kind_of_rows([[FLOAT32]], unless=("long_text",)),
)
