"""Embeddings, similarity and ranking, with the numbers that sentence-transformers gives."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference import checks
from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.limits import Budget
from sagemaker_hf_inference.tasks.base import Call, count_characters, each_input
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.parameters.tables import COMMON, LENGTH
from sagemaker_hf_inference.tasks.text.base import TextTask
from sagemaker_hf_inference.tasks.text.pooling import PoolingConfig, normalized

_EMBEDDING = {
    **dict.fromkeys(["prompt", "prompt_name"], checks.text()),
    **dict.fromkeys(["normalize", "normalize_embeddings"], checks.FLAG),
    **dict.fromkeys(["dimensions", "truncate_dim"], checks.whole()),
}
_RANKING = {"top_k": checks.whole(), "return_documents": checks.FLAG}


class SentenceEmbeddings(TextTask):
    csv_fields: Sequence[Fields] = ()
    needs_engine = True
    known_parameters = _EMBEDDING | LENGTH | COMMON
    example = '"some text"}, a list of texts, or {"inputs": {"source_sentence": "one", "sentences": ["another"]}'

    def prepare(self, options: EngineOptions) -> None:
        self._pooling = PoolingConfig(options.folder or Path())
        super().prepare(options)

    @cached_property
    def limit(self) -> int:
        limit = super().limit
        return min(limit, self._pooling.max_tokens or limit)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        is_comparison = isinstance(call.inputs, dict)
        texts = each_input(call.inputs.get("sentences") if is_comparison else call.inputs)
        self.estimate_rows(texts, budget, shared=len(self._prompt(call.parameters)))
        if not is_comparison:
            budget.spend_answer(numbers=len(texts) * min(self._width, self._dimensions(call.parameters) or self._width))

    @cached_property
    def _width(self) -> int:
        return len(self._pooling.embed(np.ones((1, int(self.count_outputs(self._output, 1))), np.float32)))

    @property
    def _output(self) -> str:
        return self.engine.signature.outputs[0]

    def _dimensions(self, parameters: dict[str, Any]) -> int | None:
        return parameters.get("dimensions") or parameters.get("truncate_dim") or self._pooling.dimensions

    def plan(self, call: Call) -> Plan:
        inputs = call.inputs
        if not isinstance(inputs, dict):
            items = self._items(inputs if isinstance(inputs, list) else [inputs], call)
            return Plan(items, lambda vectors: {"embeddings": vectors if isinstance(inputs, list) else vectors[0]})
        if "source_sentence" not in inputs or not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)

        def compared(vectors: list[Any]) -> Any:
            return {"similarities": self._pooling.similarities(vectors[0], np.array(vectors))[1:]}

        return Plan(self._items([inputs["source_sentence"], *inputs["sentences"]], call), compared)

    def _items(self, texts: list[Any], call: Call) -> Iterator[Item]:
        pooling, parameters = self._pooling, call.parameters
        prompt, dimensions = self._prompt(parameters), self._dimensions(parameters)
        normalize = parameters.get("normalize") or parameters.get("normalize_embeddings")
        tokenizing = {name: parameters[name] for name in LENGTH if name in parameters}
        skipped = 0
        if prompt and not pooling.pools_prompt:
            ids = self.tokenize(call.budget, prompt)[0][TOKENS]
            skipped = len(ids) - (ids[-1] in self.model.tokenizer.all_special_ids)

        def finish(outputs: list[Arrays]) -> Any:
            vector = pooling.embed(outputs[0][self._output], skipped)[:dimensions]
            return normalized(vector) if normalize else vector

        def item_for(text: Any) -> Item:
            whole = prompt + self.text(text)
            row, truncated = self.tokenize(call.budget, whole.lower() if pooling.lower_case else whole, **tokenizing)
            return Item([row], finish, truncated)

        return (item_for(text) for text in texts)

    def _prompt(self, parameters: dict[str, Any]) -> str:
        if parameters.get("prompt") is not None:
            return self.text(parameters["prompt"])
        name = parameters.get("prompt_name") or self._pooling.default_prompt
        if name and str(name) not in self._pooling.prompts:
            known = ", ".join(self._pooling.prompts) or "none"
            raise InferenceError(f'The model has no such "prompt_name". It has: {known}. Or give a "prompt".')
        return self._pooling.prompts[name] if name else ""


class Ranking(TextTask):
    csv_fields: Sequence[Fields] = ()
    needs_engine = True
    known_parameters = _RANKING | LENGTH | COMMON
    example = '{"query": "a question", "texts": ["one", "another"]}'

    def prepare(self, options: EngineOptions) -> None:
        config = self.model.model.config
        if config.num_labels != 1:
            raise StartupError(
                f"Ranking needs a cross-encoder with one score, and this model has {config.num_labels} labels. "
                "Use --task text-classification, and send pairs."
            )
        named = getattr(config, "sentence_transformers", {}).get("activation_fn")
        named = named or getattr(config, "sbert_ce_default_activation_function", None)
        self._gives_logits = str(named).endswith("Identity")
        super().prepare(options)

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        if isinstance(inputs := call.inputs, dict):
            self.estimate_rows(each_input(inputs.get("texts")), budget, shared=count_characters(inputs.get("query")))

    def plan(self, call: Call) -> Plan:
        inputs, parameters = call.inputs, call.parameters
        if not isinstance(inputs, dict) or "query" not in inputs or not isinstance(inputs.get("texts"), list):
            raise self.wrong_input(inputs)
        tokenizing = {name: parameters[name] for name in LENGTH if name in parameters}

        def score(outputs: list[Arrays]) -> float:
            logit = float(outputs[0]["logits"][0])
            return logit if self._gives_logits else float(np.exp(-np.logaddexp(0, -logit)))

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(call.budget, inputs["query"], self.text(text), **tokenizing)
            return Item([row], score, truncated)

        def best_first(scores: list[float]) -> Any:
            order = sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.get("top_k")]
            texts = [{"text": text} if parameters.get("return_documents") else {} for text in inputs["texts"]]
            return [{"index": index, "score": scores[index], **texts[index]} for index in order]

        return Plan((item_for(text) for text in inputs["texts"]), best_first)
