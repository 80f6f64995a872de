"""Embeddings and similarity, with the numbers that sentence-transformers gives."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.engines.backends.neuron import POOLED
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, length_of
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import EMBEDDER, Layout
from sagemaker_hf_inference.tasks.base import Call, each_input
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.parameters.tables import COMMON, LENGTH, TRUNCATION_SIDE
from sagemaker_hf_inference.tasks.text.base import TextTask
from sagemaker_hf_inference.tasks.text.pooling import PoolingConfig, is_causal, normalized
from sagemaker_hf_inference.tasks.text.prompts import PROMPTS, prompt_for, prompted
from sagemaker_hf_inference.tasks.text.windows import LONG_TEXT, combined_vector

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 6
SHAPING = {
    **dict.fromkeys(["normalize", "normalize_embeddings"], checks.FLAG),
    **dict.fromkeys(["dimensions", "truncate_dim"], checks.whole()),
}


class SentenceEmbeddings(TextTask):
    csv_fields: Sequence[Fields] = ()
    needs_engine = truncates = True
    known_parameters = PROMPTS | SHAPING | LENGTH | TRUNCATION_SIDE | LONG_TEXT | COMMON
    example = '"some text"}, a list of texts, or {"inputs": {"source_sentence": "one", "sentences": ["another"]}'

    input_fields: Sequence[str] = ("source_sentence", "sentences")

    def prepare(self, options: EngineOptions) -> None:
        self._layout = Layout(options.folder or Path(), EMBEDDER)
        self._pooling = PoolingConfig(self._layout, "mean" if self._layout.modules else self._own_pooling())
        if self._pooling.max_tokens:  # which may be more than the tokenizer was saved with
            self.model.tokenizer.model_max_length = self._pooling.max_tokens
        super().prepare(options)

    def _own_pooling(self) -> str:
        """The pooling for a folder that names none, which is said in the log."""
        engine = self.original_engine(rows := self.built_in_samples())
        if POOLED in engine.signature.outputs:
            return "mean"
        if is_causal(engine, next(row for row in rows if length_of(row) >= _PROBE_TOKENS)):
            logger.info("The model is causal and has no modules.json, so an embedding is the last token's vector")
            return "lasttoken"
        logger.info("The model has no modules.json, so an embedding is the mean of the tokens' vectors")
        return "mean"

    def cased(self, text: str) -> str:
        return text.lower() if self._pooling.lower_case else text

    def as_read(self, text: str, prompt_name: str | None) -> str:
        return prompted(text, prompt_name, self._layout)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        is_comparison = isinstance(call.inputs, dict)
        texts = each_input(call.inputs.get("sentences") if is_comparison else call.inputs)
        self.estimate_rows(call, texts, budget, shared=len(prompt_for(call.parameters, self._layout)))
        checks.require_width(dimensions_in(call.parameters), self._full_width)
        if not is_comparison:
            budget.spend_answer(
                numbers=len(texts) * min(self._full_width, self._dimensions(call.parameters) or self._full_width)
            )

    @property
    def width(self) -> int:
        """Of an embedding, unless a request shortens it."""
        return min(self._full_width, self._pooling.dimensions or self._full_width)

    @cached_property
    def _full_width(self) -> int:
        ones = {name: np.ones(int(self.count_outputs(name, 1)), np.float32) for name in self.engine.signature.outputs}
        return len(self._embed(ones | {self._output: ones[self._output][None]}))

    def _embed(self, outputs: Arrays, skipped: int = 0, *, is_raw: bool = False) -> Any:
        """`skipped` tokens are a prompt's, which a graph's own pooling cannot leave out."""
        if POOLED in outputs and not skipped:
            if is_raw and np.isclose(np.linalg.norm(outputs[POOLED]), 1, atol=0.01):
                raise always_normalized()
            return outputs[POOLED]
        return self._pooling.embed(outputs[self._output], skipped, is_raw=is_raw)

    @property
    def _output(self) -> str:
        return self.engine.signature.outputs[0]

    def _dimensions(self, parameters: dict[str, Any]) -> int | None:
        return dimensions_in(parameters) or self._pooling.dimensions

    def plan(self, call: Call) -> Plan:
        inputs = call.inputs
        if not isinstance(inputs, dict):
            items = self.items_for(inputs if isinstance(inputs, list) else [inputs], call)
            return Plan(items, lambda vectors: {"embeddings": vectors if isinstance(inputs, list) else vectors[0]})
        if "source_sentence" not in inputs or not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)

        def compared(vectors: list[Any]) -> Any:
            return {"similarities": self._pooling.similarities(vectors[0], np.array(vectors))[1:]}

        return Plan(self.items_for([inputs["source_sentence"], *inputs["sentences"]], call), compared)

    def items_for(self, texts: list[Any], call: Call) -> Iterator[Item]:
        pooling, parameters = self._pooling, call.parameters
        prompt, dimensions = prompt_for(parameters, self._layout), self._dimensions(parameters)
        normalize, is_raw = is_normalized(parameters), parameters.get("normalize") is False
        tokenizing = {name: parameters[name] for name in LENGTH | TRUNCATION_SIDE if name in parameters}
        skipped = 0
        if prompt and not pooling.pools_prompt:
            ids = self.tokenize(call.budget, prompt)[0][TOKENS]
            skipped = len(ids) - (ids[-1] in self.model.tokenizer.all_special_ids)

        def finish(outputs: list[Arrays]) -> Any:
            vectors = [self._embed(window, skipped, is_raw=is_raw) for window in outputs]
            vector = combined_vector(vectors, parameters["long_text"]) if len(vectors) > 1 else vectors[0]
            return normalized(vector[:dimensions]) if normalize else vector[:dimensions]

        def item_for(text: Any) -> Item:
            rows, truncated = self.rows_for(call, [text], tokenizing, prompt)
            return Item(rows, finish, truncated)

        return (item_for(text) for text in texts)


def dimensions_in(parameters: dict[str, Any]) -> int | None:
    return parameters.get("dimensions") or parameters.get("truncate_dim")


def always_normalized() -> InferenceError:
    """The refusal of "normalize": false, where the model's own normalization cannot be left out."""
    return InferenceError('This model gives only vectors of unit length. Leave out "normalize".')


def is_normalized(parameters: dict[str, Any]) -> bool:
    return bool(parameters.get("normalize") or parameters.get("normalize_embeddings"))
