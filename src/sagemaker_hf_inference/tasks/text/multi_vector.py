"""Late interaction (ColBERT): a vector for each token, as sentence-transformers' MultiVectorEncoder gives it."""

import logging
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, length_of
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import COLBERT_METADATA, Layout
from sagemaker_hf_inference.tasks.base import Call
from sagemaker_hf_inference.tasks.batched import Item
from sagemaker_hf_inference.tasks.text.embedder import DOCUMENT, QUERY, ROLES, Embedder, spend_numbers, tokenizing_in
from sagemaker_hf_inference.tasks.text.pooling import Step, Vectors, after_steps, normalized, projection_in, steps_of

logger = logging.getLogger(__name__)

_QUERY_TOKENS = 32


@dataclass(frozen=True)
class Expansion:
    """A short query is filled up with mask tokens, whose vectors count too."""

    length: int
    attend: bool = False  # whether the other tokens see them
    strategy: str = "fixed"  # which also truncates a query to that length
    token: str | None = None


@dataclass
class Recipe:
    """How a folder's queries and documents become vectors, whichever library saved it."""

    steps: list[Step]
    prompts: dict[str, str]
    lengths: dict[str, int | None]  # by role
    expansion: Expansion | None
    skipped_words: list[str]
    skipping_roles: list[str] = field(default_factory=lambda: [DOCUMENT])
    markers: dict[str, str] = field(default_factory=dict)  # by role; each starts its prompt, and is one token

    @classmethod
    def of(cls, layout: Layout) -> "Recipe":
        if layout.is_stanford:
            return cls._of_stanford(layout)
        saved, steps = layout.encoder | layout.settings, [step for one in layout.modules for step in steps_of(one)]
        lengths = {role: saved.get(f"{role}_length") for role in ROLES}
        expansion = Expansion(**saved["query_expansion"]) if saved.get("query_expansion") else None
        if not layout.is_pylate:
            mask = next((one.config for one in layout.modules if one.kind == "MultiVectorMask"), {})
            words, roles = mask.get("skiplist_words") or [], mask.get("skiplist_tasks", [DOCUMENT])
            return cls(steps, layout.prompts, lengths, expansion, words, roles)
        if "query_expansion" not in saved and saved.get("do_query_expansion") is not False:
            expansion = Expansion(lengths[QUERY] or _QUERY_TOKENS, bool(saved.get("attend_to_expansion_tokens")))
        markers, prompts = {role: saved.get(f"{role}_prefix") or "" for role in ROLES}, layout.prompts
        prompts |= {role: marker + prompts.get(role, "").removeprefix(marker) for role, marker in markers.items()}
        words = list(string.punctuation) if saved.get("skiplist_words") is None else saved["skiplist_words"]
        return cls([*steps, normalized], prompts, lengths, expansion, words, markers=markers)

    @classmethod
    def _of_stanford(cls, layout: Layout) -> "Recipe":
        if not (saved := read_settings(layout.folder / COLBERT_METADATA)):
            logger.info("The model has no %s, so it gets ColBERT's usual markers and query length", COLBERT_METADATA)
        tokens = saved.get("query_token_id") or "[unused0]", saved.get("doc_token_id") or "[unused1]"
        markers = {role: f"{token} " for role, token in zip(ROLES, tokens, strict=True)}
        expansion = Expansion(saved.get("query_maxlen") or _QUERY_TOKENS, bool(saved.get("attend_to_mask_tokens")))
        steps, lengths = [projection_in(layout.folder), normalized], {DOCUMENT: saved.get("doc_maxlen")}
        words = list(string.punctuation) if saved.get("mask_punctuation", True) else []
        return cls(steps, markers, lengths, expansion, words, markers=markers)


class MultiVectorEmbeddings(Embedder):
    def prepare(self, options: EngineOptions) -> None:
        recipe = self._recipe = Recipe.of(self.layout)
        tokenizer, expansion = self.model.tokenizer, recipe.expansion
        _keep_whole(list(recipe.markers.values()), tokenizer)
        self._lengths = {role: recipe.lengths.get(role) or tokenizer.model_max_length for role in ROLES}
        if expansion and expansion.strategy == "fixed":
            self._lengths[QUERY] = expansion.length
        tokenizer.model_max_length = max(self._lengths.values())
        vocabulary = tokenizer.get_vocab()
        self._skipped_ids = [vocabulary[word] for word in recipe.skipped_words if word in vocabulary]
        self._filler = vocabulary.get((expansion and expansion.token) or tokenizer.mask_token or tokenizer.eos_token)
        if expansion and self._filler is None:
            raise StartupError("The model fills up its queries with a token that its tokenizer lacks. Save both again.")
        super().prepare(options)
        if expansion and not expansion.attend and not self.engine.signature.computes_padding:
            self._leave_engine(options)
        ones = np.ones(int(self.count_outputs(self.output, 1)), np.float32)
        self._width = len(after_steps(ones, recipe.steps, is_raw=True))

    def _leave_engine(self, options: EngineOptions) -> None:
        reason = f"{self.engine.name} does not compute the masked tokens that fill up this model's queries"
        if not options.choice.may_fall_back:
            raise StartupError(f"The model needs --engine torch and no --precision, as {reason}.")
        logger.warning("The model runs on torch, which is slower, as %s", reason)
        self.engine = self.original_engine(self.built_in_samples())
        self.engine_name = str(self.engine)

    def prompt_for(self, parameters: Mapping[str, Any]) -> str:
        """A caller's own prompt goes after the marker, without which the model would not know the text's role."""
        name, prompts = role_in(parameters, self.layout), dict.fromkeys(ROLES, "") | self._recipe.prompts
        if name not in prompts:
            raise InferenceError(f'The model has no such "prompt_name". It has: {", ".join(prompts)}.')
        if (own := parameters.get("prompt")) is None:
            return prompts[name]
        marker = self._recipe.markers.get(QUERY if name == QUERY else DOCUMENT, "")
        return marker + own.removeprefix(marker)

    def items_for(self, texts: list[Any], call: Call, role: str | None = None) -> Iterator[Item]:
        parameters, recipe = call.parameters, self._recipe
        name = role_in(parameters, self.layout, role)
        prompt, role = self.prompt_for(parameters | {"prompt_name": name}), QUERY if name == QUERY else DOCUMENT
        options = {"truncation": True} | tokenizing_in(parameters)
        limit = min(options.get("max_length", self.limit), self._lengths[role], self.limit)

        def item_for(text: Any) -> Item:
            row, truncated = self.row_for(call, prompt, [self.text(text)], options | {"max_length": limit})
            if length_of(row) > limit:  # without truncation, the row was held only to the model's own limit
                raise self._too_long(f"{length_of(row)} tokens", limit)
            row = self._expanded(row, recipe.expansion, call) if role == QUERY and recipe.expansion else row
            is_kept = ~np.isin(row[TOKENS], self._skipped_ids if role in recipe.skipping_roles else [])
            spend_numbers(call, int(is_kept.sum()) * self._width)

            def finish(outputs: list[Arrays]) -> Vectors:
                normalize, tokens = parameters.get("normalize"), outputs[0][self.output][is_kept]
                vectors = after_steps(tokens, recipe.steps, is_raw=normalize is False)
                return normalized(vectors) if normalize else vectors

            return Item([row], finish, truncated)

        return map(item_for, texts)

    def _expanded(self, row: Arrays, expansion: Expansion, call: Call) -> Arrays:
        missing = max(min(expansion.length, self.limit) - length_of(row), 0)
        call.budget.spend(Limit.TOKENS, missing)
        fillers = {TOKENS: self._filler, "attention_mask": int(expansion.attend)}
        return {name: np.pad(one, (0, missing), constant_values=fillers.get(name, 0)) for name, one in row.items()}

    def similarities(self, source: Vectors, others: list[Vectors]) -> list[float]:
        """MaxSim: each of the query's tokens scores by the token of the document that is nearest to it."""
        total = np.mean if self.layout.settings.get("similarity_fn_name") == "meanmaxsim" else np.sum
        return [float(total((source @ one.T).max(axis=1))) if len(one) else 0.0 for one in others]


def role_in(parameters: Mapping[str, Any], layout: Layout, role: str | None = None) -> str:
    """The name of a text's prompt. It has a role even if none is named, as the model was never trained without."""
    return parameters.get("prompt_name") or role or layout.settings.get("default_prompt_name") or DOCUMENT


def _keep_whole(markers: list[str], tokenizer: Any) -> None:
    """Have the tokenizer find markers such as [unused0], which are in its vocabulary, and which it would split."""
    from tokenizers import AddedToken

    vocabulary = tokenizer.get_vocab()
    for marker in filter(None, markers):
        word = marker if marker in vocabulary else marker.strip()
        if word in vocabulary and tokenizer.tokenize(word) != [word]:
            tokenizer.add_tokens([AddedToken(word, normalized=False, special=True)], special_tokens=True)
