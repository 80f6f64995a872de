"""Answers in the form of text classification, for classifiers that are no pipeline."""

from collections.abc import Sequence
from typing import Any

Scored = list[dict[str, Any]]  # one text's labels with their scores


def best_first(names: Sequence[str], scores: Sequence[float]) -> Scored:
    scored = [{"label": name, "score": float(score)} for name, score in zip(names, scores, strict=True)]
    return sorted(scored, key=lambda one: -one["score"])


def classified(inputs: Any, rows: list[Scored], parameters: dict[str, Any]) -> Any:
    """The best label for each input, or with "top_k" a list of them."""
    if "top_k" in parameters:
        lists = [row[: parameters["top_k"]] for row in rows]
        return lists if isinstance(inputs, list) else lists[0]
    return rows[0][0] if isinstance(inputs, dict) else [row[0] for row in rows]


def ranked(texts: list[Any], scores: Sequence[float], parameters: dict[str, Any]) -> Scored:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.get("top_k")]
    echoes = [{"text": text} if parameters.get("return_documents") else {} for text in texts]
    return [{"index": index, "score": scores[index], **echoes[index]} for index in order]
