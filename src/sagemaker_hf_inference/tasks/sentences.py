"""Embeddings, similarity and ranking, with the numbers that sentence-transformers gives."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.base import TOKENS, Arrays
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.tasks.base import Call, check_count, check_names
from sagemaker_hf_inference.tasks.batched import Item, Plan
from sagemaker_hf_inference.tasks.pooling import Recipe, normalized
from sagemaker_hf_inference.tasks.text import TextTask

_TOKENIZING = ("truncation", "max_length")
_EMBEDDING = ("prompt", "prompt_name", "normalize", "normalize_embeddings", "dimensions", "truncate_dim")


class SentenceEmbeddings(TextTask):
    csv_fields: Sequence[Fields] = ()
    needs_engine = True
    example = '"some text"}, a list of texts, or {"inputs": {"source_sentence": "one", "sentences": ["another"]}'

    def prepare(self, options: EngineOptions) -> None:
        self._recipe = Recipe(options.folder or Path())
        super().prepare(options)

    @cached_property
    def limit(self) -> int | None:
        return min(filter(None, [super().limit, self._recipe.max_tokens]), default=None)

    def plan(self, call: Call) -> Plan:
        inputs = call.inputs
        if not isinstance(inputs, dict):
            items = self._items(inputs if isinstance(inputs, list) else [inputs], call.parameters)
            return Plan(items, lambda vectors: {"embeddings": vectors if isinstance(inputs, list) else vectors[0]})
        if "source_sentence" not in inputs or not isinstance(inputs.get("sentences"), list):
            raise self.misfit(inputs)

        def compared(vectors: list[Any]) -> Any:
            return {"similarities": self._recipe.similarities(vectors[0], np.array(vectors))[1:]}

        return Plan(self._items([inputs["source_sentence"], *inputs["sentences"]], call.parameters), compared)

    def _items(self, texts: list[Any], parameters: dict[str, Any]) -> list[Item]:
        check_names(parameters, (*_EMBEDDING, *_TOKENIZING))
        for name in ("dimensions", "truncate_dim"):
            check_count(parameters, name)
        recipe, prompt = self._recipe, self._prompt(parameters)
        dimensions = parameters.get("dimensions") or parameters.get("truncate_dim") or recipe.dimensions
        normalize = parameters.get("normalize") or parameters.get("normalize_embeddings")
        tokenizing = {name: parameters[name] for name in _TOKENIZING if name in parameters}
        skipped = 0
        if prompt and not recipe.pools_prompt:
            ids = self.tokenize(prompt)[0][TOKENS]
            skipped = len(ids) - (ids[-1] in self.model.tokenizer.all_special_ids)

        def finish(outputs: list[Arrays]) -> Any:
            vector = recipe.embed(outputs[0][self.engine.signature.outputs[0]], skipped)[:dimensions]
            return normalized(vector) if normalize else vector

        def item_for(text: Any) -> Item:
            whole = prompt + self.text(text)
            row, truncated = self.tokenize(whole.lower() if recipe.lower_case else whole, **tokenizing)
            return Item([row], finish, truncated)

        return [item_for(text) for text in texts]

    def _prompt(self, parameters: dict[str, Any]) -> str:
        if parameters.get("prompt") is not None:
            return self.text(parameters["prompt"])
        name = parameters.get("prompt_name") or self._recipe.default_prompt
        if name and str(name) not in self._recipe.prompts:
            known = ", ".join(self._recipe.prompts) or "none"
            raise InferenceError(f'The model has no such "prompt_name". It has: {known}. Or give a "prompt".')
        return self._recipe.prompts[name] if name else ""


class Ranking(TextTask):
    csv_fields: Sequence[Fields] = ()
    needs_engine = True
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

    def plan(self, call: Call) -> Plan:
        inputs, parameters = call.inputs, call.parameters
        if not isinstance(inputs, dict) or "query" not in inputs or not isinstance(inputs.get("texts"), list):
            raise self.misfit(inputs)
        check_names(parameters, ("top_k", "return_documents", *_TOKENIZING))
        check_count(parameters, "top_k")
        tokenizing = {name: parameters[name] for name in _TOKENIZING if name in parameters}

        def score(outputs: list[Arrays]) -> float:
            logit = float(outputs[0]["logits"][0])
            return logit if self._gives_logits else float(np.exp(-np.logaddexp(0, -logit)))

        def item_for(text: Any) -> Item:
            row, truncated = self.tokenize(inputs["query"], self.text(text), **tokenizing)
            return Item([row], score, truncated)

        def best_first(scores: list[float]) -> Any:
            order = sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.get("top_k")]
            texts = [{"text": text} if parameters.get("return_documents") else {} for text in inputs["texts"]]
            return [{"index": index, "score": scores[index], **texts[index]} for index in order]

        return Plan([item_for(text) for text in inputs["texts"]], best_first)
