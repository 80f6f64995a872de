"""What dense, sparse and multi-vector models share: a request for embeddings, or for similarities."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.tasks.base import Call, each_input
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.kinds import LENGTH
from sagemaker_hf_inference.tasks.parameters import fields_of, struct
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.sentence_library import SentenceModel, is_comparison

ROLES = QUERY, DOCUMENT = "query", "document"
TOKENIZING = struct(LENGTH, TRUNCATION_SIDE)
_FLOAT_BYTES = 4


class Embedder(SentenceModel, TextTask, ABC):
    needs_engine = truncates = True
    input_fields: Sequence[str] = ("source_sentence", "sentences")
    example = '"some text"}, a list of texts, or {"inputs": {"source_sentence": "one", "sentences": ["another"]}'

    @abstractmethod
    def items_for(self, texts: list[Any], call: Call, role: str | None = None) -> Iterator[Item]:
        """Items whose answers are the embeddings. In a comparison, the texts have a `role`."""

    @abstractmethod
    def similarities(self, source: Any, others: list[Any]) -> Any: ...

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        texts = each_input(call.inputs.get("sentences") if isinstance(call.inputs, dict) else call.inputs)
        self.estimate_rows(call, texts, budget, shared=len(self.prompt_for(call.parameters)))

    def items_of_texts(self, call: Call) -> Items:
        inputs = call.inputs
        if not isinstance(inputs, dict):
            items = self.items_for(inputs if isinstance(inputs, list) else [inputs], call)
            return Items(items, lambda vectors: {"embeddings": vectors if isinstance(inputs, list) else vectors[0]})
        if not is_comparison(inputs) or not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)
        source, others = [inputs["source_sentence"]], inputs["sentences"]
        items = chain(self.items_for(source, call, QUERY), self.items_for(others, call, DOCUMENT))
        return Items(items, lambda vectors: {"similarities": self.similarities(vectors[0], vectors[1:])})

    @property
    def output(self) -> str:
        return self.engine.signature.outputs[0]


def tokenizing_in(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {name: parameters[name] for name in fields_of(TOKENIZING) if parameters.get(name) is not None}


def spend_numbers(call: Call, count: float) -> None:
    """Spend an embedding whose size depends on its text. In a comparison it takes only memory."""
    if is_comparison(call.inputs):
        call.budget.spend(Limit.PREDICTION_BYTES, count * _FLOAT_BYTES)
    else:
        call.budget.spend_answer(numbers=count)


def wants_tokens(call: Call) -> bool:
    """Whether a dense model is asked for its tokens' vectors. An operator's defaults for pooled ones then lapse."""
    if call.parameters.get("output_value") != "token_embeddings":
        return False
    if isinstance(call.inputs, dict):
        raise InferenceError('Only texts to embed have a vector for each token. Leave out "output_value".')
    for name in ("long_text", "dimensions", "truncate_dim", "normalize", "normalize_embeddings"):
        if call.parameters.pop(name, None) and call.is_callers(name):
            raise InferenceError(f'"{name}" is for one vector for each text. Leave it out, or "output_value".')
    return True
