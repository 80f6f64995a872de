"""What all rerankers share: a request with a query and texts, its parameters, and its answer."""

from collections.abc import Callable, Sequence
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.tasks.base import Call, Task
from sagemaker_hf_inference.tasks.kinds import whole
from sagemaker_hf_inference.tasks.parameters import struct
from sagemaker_hf_inference.tasks.text.long_texts import first_tokens

RANKING_FIELDS = ("query", "texts", "text", "text_pair")
RANKING_PARAMETERS = struct(return_documents=bool, max_tokens_per_doc=whole(), max_chunks_per_doc=whole())


class Ranker(Task):
    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        call = super().read(data, budget, is_callers)
        if call.parameters.get("max_chunks_per_doc"):
            call.parameters["long_text"] = call.parameters.get("long_text") or "max"
        if is_ranking(data) and "inputs" not in data and is_callers("texts"):  # TEI's body gets TEI's scores
            call.parameters.setdefault("function_to_apply", "sigmoid")
        return call

    def shortened(self, document: Any, call: Call) -> Any:
        """A document within "max_tokens_per_doc"."""
        if not (count := call.parameters.get("max_tokens_per_doc")):
            return document
        return first_tokens(self.text(document), count, self.model.tokenizer, self.settings)


def is_ranking(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "query" in inputs


def require_no_documents(parameters: dict[str, Any]) -> None:
    if parameters.get("return_documents"):
        raise InferenceError('Only a ranking can return its texts. Send {"inputs": {"query": ..., "texts": [...]}}.')


def require_rankable(labels: int) -> None:
    if labels != 1:
        raise InferenceError(
            f'The model has {labels} labels, so it cannot rank. Send {{"inputs": {{"text": ..., "text_pair": ...}}}}.'
        )


def ranked(texts: list[Any], scores: Sequence[float], parameters: dict[str, Any]) -> list[dict[str, Any]]:
    order = sorted(range(len(scores)), key=lambda index: -scores[index])[: parameters.get("top_k")]
    echoes = [{"text": text} if parameters.get("return_documents") else {} for text in texts]
    return [{"index": index, "score": scores[index], **echoes[index]} for index in order]
