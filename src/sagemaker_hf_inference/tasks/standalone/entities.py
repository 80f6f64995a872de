"""The stand-in for transformers' token classification: from each token's scores to words, and to entities."""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.engines.base import TOKENS, softmax
from sagemaker_hf_inference.tasks.standalone.pipelines import Options, StandalonePipeline, Steps

Member = TypeVar("Member")

# How a word gets its scores from those of its tokens.
_OF_WORD: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "first": lambda scores: scores[0],
    "max": lambda scores: scores[scores.max(axis=1).argmax()],
    "average": lambda scores: scores.mean(axis=0),
}


class _Piece(NamedTuple):
    """A token or a word."""

    text: str
    start: int
    end: int
    scores: NDArray[Any]
    place: int
    continues: bool  # the word of the token before it


class TokenClassificationPipeline(StandalonePipeline):
    def _sanitize_parameters(self, **parameters: Any) -> Steps:
        strategy = (parameters.get("aggregation_strategy") or "none").lower()
        grouped, whole_words = parameters.get("grouped_entities"), parameters.get("ignore_subwords")
        if (grouped, whole_words) != (None, None):
            strategy = "none" if not grouped else "first" if whole_words else "simple"
        before = {name: parameters.get(name) for name in ("is_split_into_words", "delimiter")}
        ignored = parameters.get("ignore_labels")
        return before, {}, {"strategy": strategy, "ignored": ["O"] if ignored is None else ignored}

    def preprocess(
        self, text: Any, tokenizer_params: Options, is_split_into_words: bool | None, delimiter: str | None
    ) -> Iterator[Options]:
        """A chunk for each window. Its offsets are in the whole text, also where that came as words."""
        wanted = {"return_special_tokens_mask": True, "return_offsets_mapping": True, **tokenizer_params}
        encoded = self.tokenizer(text, truncation=True, is_split_into_words=bool(is_split_into_words), **wanted)
        if is_split_into_words:
            delimiter = " " if delimiter is None else delimiter
            starts = np.array([0, *accumulate(len(word) + len(delimiter) for word in text)])
            text = delimiter.join(text)
        for number, window in enumerate(encoded.encodings):
            chunk: Options = {name: np.array([values[number]]) for name, values in encoded.items()}
            if is_split_into_words:
                chunk["word_ids"] = [word or 0 for word in window.word_ids]
                chunk["offset_mapping"] += starts[chunk["word_ids"], None]
            yield chunk | {"sentence": text}

    def postprocess(self, chunks: list[Options], strategy: str, ignored: list[str]) -> list[Options]:
        key = "entity" if strategy == "none" else "entity_group"
        found = [one for chunk in chunks for one in self._entities(chunk, strategy) if one[key] not in ignored]
        return _without_overlaps(found) if len(chunks) > 1 else found

    def _entities(self, chunk: Options, strategy: str) -> list[Options]:
        pieces, join = list(self._tokens(chunk)), self.tokenizer.convert_tokens_to_string
        if strategy in _OF_WORD:
            pieces = [self._word(run, strategy) for run in _runs(pieces, lambda _, piece: piece.continues)]
        names = self.model.config.id2label
        labelled: list[Options] = [
            {"entity": names[int(scores.argmax())], "score": scores.max(), "index": place, "word": text}
            | {"start": start, "end": end}
            for text, start, end, scores, place, _ in pieces
        ]
        if strategy == "none":
            return labelled
        return [
            {"entity_group": run[0]["entity"].split("-", 1)[-1], "score": np.mean([one["score"] for one in run])}
            | {"word": join([one["word"] for one in run]), "start": run[0]["start"], "end": run[-1]["end"]}
            for run in _runs(labelled, _continues_entity)
        ]

    def _tokens(self, chunk: Options) -> Iterator[_Piece]:
        tokenizer, text, ids = self.tokenizer, chunk["sentence"], chunk[TOKENS][0].tolist()
        marks_subwords = getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        names, scores = tokenizer.convert_ids_to_tokens(ids), softmax(chunk["logits"][0])
        for place in np.flatnonzero(chunk["special_tokens_mask"][0] == 0).tolist():
            name, (start, end) = names[place], chunk["offset_mapping"][0, place].tolist()
            if ids[place] == tokenizer.unk_token_id:
                name, continues = text[start:end], False
            elif marks_subwords:
                continues = len(name) != len(text[start:end])
            else:
                continues = start > 0 and " " not in text[start - 1 : start + 1]
            yield _Piece(name, start, end, scores[place], place, continues)

    def _word(self, tokens: list[_Piece], strategy: str) -> _Piece:
        text = self.tokenizer.convert_tokens_to_string([one.text for one in tokens])
        scores = _OF_WORD[strategy](np.stack([one.scores for one in tokens]))
        return tokens[0]._replace(text=text, end=tokens[-1].end, scores=scores)


def _runs(members: list[Member], continues: Callable[[Member, Member], bool]) -> list[list[Member]]:
    """Groups of neighbours. `continues` is given the member before, and the one in question."""
    runs: list[list[Member]] = []
    for member in members:
        if not (runs and continues(runs[-1][-1], member)):
            runs.append([])
        runs[-1].append(member)
    return runs


def _continues_entity(before: Options, one: Options) -> bool:
    kinds = {name[2:] if name.startswith(("B-", "I-")) else name for name in (before["entity"], one["entity"])}
    return len(kinds) == 1 and not one["entity"].startswith("B-")


def _without_overlaps(entities: list[Options]) -> list[Options]:
    """Where windows found entities in one place, the longest stays, or of equally long ones the surest."""
    entities = sorted(entities, key=lambda one: one["start"])
    kept = entities[:1]  # which then comes twice if it is empty, as it does from the pipeline
    for entity in entities:
        if entity["start"] < kept[-1]["end"]:
            entity = max(kept.pop(), entity, key=lambda one: (one["end"] - one["start"], one["score"]))
        kept.append(entity)
    return kept
