"""Tasks that answer for each token. Those that look for something in a text read all of it, in windows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.tasks.base import Call, check_count
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.text import TextTask

_AGGREGATIONS = ("none", "simple", "first", "average", "max")
_QUESTION_WINDOW = 384  # the pipeline's default


class TokenClassification(TextTask):
    csv_fields: Sequence[Fields] = ()

    def plan(self, call: Call) -> Plan:
        if str(call.parameters.get("aggregation_strategy")).lower() not in _AGGREGATIONS:
            raise InferenceError(f'The parameter "aggregation_strategy" must be one of {", ".join(_AGGREGATIONS)}.')
        check_count(call.parameters, "stride", lowest=0, highest=self.limit and self.limit - 8)
        stride = call.parameters.pop("stride", None)
        before, after = self.split_parameters(call.parameters)
        in_words = before.get("is_split_into_words")
        windows = {}
        if self.limit and self.model.tokenizer.is_fast:
            if stride is None:
                stride = before.get("tokenizer_params", {}).get("stride", self.limit // 4)
            windows = {"return_overflowing_tokens": True, "padding": True, "max_length": self.limit, "stride": stride}

        def item_for(text: Any) -> Item:
            for piece in text if in_words and isinstance(text, list) else [text]:
                self.text(piece)
            chunks = list(self.model.preprocess(text, **before | {"tokenizer_params": dict(windows)}))
            rows = [self.row_of(chunk) for chunk in chunks]
            was_cut = not windows and len(rows[0][TOKENS]) == self.limit
            return Item(rows, partial(self._entities, chunks, after), was_cut)

        is_one_text_in_words = in_words and isinstance(call.inputs, list) and isinstance(call.inputs[0], str)
        return Plan.of([call.inputs] if is_one_text_in_words else call.inputs, item_for)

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


class QuestionAnswering(TextTask):
    csv_fields: Sequence[Fields] = (("question", "context"),)
    example = '{"question": "Who?", "context": "A text with the answer in it."}'

    def plan(self, call: Call) -> Plan:
        for name in ("top_k", "topk", "max_answer_len"):
            check_count(call.parameters, name)
        check_count(call.parameters, "doc_stride", lowest=0, highest=self.limit)
        check_count(call.parameters, "max_seq_len", lowest=8, highest=self.limit)
        before, after = self.split_parameters(call.parameters)
        before.pop("padding", None)
        before.setdefault("max_seq_len", min(self.limit or _QUESTION_WINDOW, _QUESTION_WINDOW))

        def finish(chunks: list[dict[str, Any]], outputs: list[Arrays]) -> Any:
            scored = [
                {**chunk, **self.as_tensors({"start": output["start_logits"], "end": output["end_logits"]})}
                for chunk, output in zip(chunks, outputs, strict=True)
            ]
            return self.model.postprocess(scored, **after)

        def item_for(asked: Any) -> Item:
            chunks = self._windows(asked, before)
            return Item([self.row_of(chunk) for chunk in chunks], partial(finish, chunks))

        inputs = _paired(call.inputs)
        return Plan.of(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs, item_for)

    def _windows(self, asked: Any, options: dict[str, Any]) -> list[dict[str, Any]]:
        if not isinstance(asked, dict) or not {"question", "context"} <= asked.keys():
            raise self.misfit(asked)
        texts = {field: self.text(asked[field]) for field in ("question", "context")}
        if empty := [field for field, text in texts.items() if not text.strip()]:
            raise InferenceError(f'The "{empty[0]}" is empty. Give a question, and a context that may answer it.')
        tokenizer, window = self.model.tokenizer, options["max_seq_len"]
        room = window - len(tokenizer.tokenize(texts["question"])) - tokenizer.num_special_tokens_to_add(pair=True)
        overlap = options.get("doc_stride", min(window // 2, 128))
        # The tokenizer panics when its windows could not move on.
        if room <= overlap and len(tokenizer.tokenize(texts["context"])) > room:
            raise InferenceError(
                f"The question leaves {max(room, 0)} of {window} tokens for the context, and windows overlap by "
                f'{overlap}. Shorten the question, lower "doc_stride", or raise "max_seq_len".'
            )
        return list(self.model.preprocess(texts, **options))


def _paired(inputs: Any) -> Any:
    """A list of questions may stand beside one context, or beside a list of as many."""
    if not isinstance(inputs, dict) or not isinstance(questions := inputs.get("question"), list):
        return inputs
    context = inputs.get("context")
    contexts = context if isinstance(context, list) else [context] * len(questions)
    if len(contexts) != len(questions):
        raise InferenceError(f"There are {len(questions)} questions and {len(contexts)} contexts. Give one for each.")
    return [{"question": question, "context": text} for question, text in zip(questions, contexts, strict=True)]


class FillMask(TextTask):
    csv_fields: Sequence[Fields] = ()

    def plan(self, call: Call) -> Plan:
        check_count(call.parameters, "top_k", highest=self.model.model.config.vocab_size)
        before, after = self.split_parameters(call.parameters)
        tokenizer = self.model.tokenizer

        def finish(row: Arrays, outputs: list[Arrays]) -> Any:
            return self.model.postprocess(self.as_tensors({TOKENS: row[TOKENS].copy(), **outputs[0]}), **after)

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(text, **before.get("tokenizer_kwargs", {}))
            if tokenizer.mask_token_id not in row[TOKENS]:
                where = f" in its first {len(row[TOKENS])} tokens, which is all that the model reads" * truncated
                raise InferenceError(f"A text has no {tokenizer.mask_token}{where}. Put one where a word is missing.")
            return Item([row], partial(finish, row), truncated)

        inputs = call.inputs
        return Plan.of(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs, item_for)


class FeatureExtraction(TextTask):
    csv_fields: Sequence[Fields] = ()

    def plan(self, call: Call) -> Plan:
        before, _ = self.split_parameters(call.parameters)

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(text, **before)
            return Item([row], lambda outputs: [outputs[0][self.engine.signature.outputs[0]].tolist()], truncated)

        return Plan.of(call.inputs, item_for)
