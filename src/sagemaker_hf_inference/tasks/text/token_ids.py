"""Requests that bring their own token ids, and get the model's raw outputs."""

from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine
from sagemaker_hf_inference.engines.checking.probing import probe
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.generation.limits import WITHOUT_OWN_LIMIT
from sagemaker_hf_inference.tasks.base import Call, each_input
from sagemaker_hf_inference.tasks.batched import BatchedTask, Item, Items

_MAX_TOKEN_ID = 2**31


def has_token_ids(inputs: Any) -> bool:
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    return isinstance(first, dict) and TOKENS in first


def raw_outputs(engine: Engine) -> list[str]:
    """The outputs to answer with: the logits alone, where a model gives hidden states beside them."""
    return [name for name in engine.signature.outputs if name.endswith("logits")] or engine.signature.outputs


def items_of_ids(call: Call, task: BatchedTask, limit: int, config: Any = None) -> Items:
    vocabulary, types = (getattr(config, name, 0) or _MAX_TOKEN_ID for name in ("vocab_size", "type_vocab_size"))
    highest = {TOKENS: vocabulary, "attention_mask": 2, "token_type_ids": types}
    outputs_wanted = raw_outputs(task.engine)

    def item_for(given: Any) -> Item:
        if not has_token_ids(given) or isinstance(given, list) or not given.keys() <= highest.keys():
            raise InferenceError(f"Token ids come as an object with {', '.join(highest)}; only the first is needed.")
        for name, values in given.items():
            are_ids = isinstance(values, list) and all(type(n) is int and 0 <= n < highest[name] for n in values)
            if not (values and are_ids):
                raise InferenceError(f'"{name}" must be a list of whole numbers from 0 to {highest[name] - 1}.')
        if len(set(map(len, given.values()))) > 1 or (length := len(given[TOKENS])) > limit:
            raise InferenceError(f"The lists of a row must be equally long, and {limit} at most.")
        call.budget.spend(Limit.TOKENS, length)
        call.budget.spend_answer(numbers=sum(task.count_outputs(name, length) for name in outputs_wanted))
        row = {name: np.array(values, np.int64) for name, values in given.items()}
        return Item([row], lambda outputs: {name: outputs[0][name] for name in outputs_wanted})

    return Items.of(call.inputs, item_for)


class TokenIds(BatchedTask):
    """The task of a graph that came with no tokenizer. Its `model` is the engine."""

    example = '{"input_ids": [101, 102]}, as the model has no tokenizer.json and config.json beside it'

    def built_in_samples(self) -> list[Arrays]:
        return [{TOKENS: np.arange(1, length)} for length in (4, 9)]

    def prepare(self, options: EngineOptions) -> None:
        self.engine, self.engine_name = self.model, str(self.model)
        probe(self.engine, self.built_in_samples())
        self.measure_outputs(self.built_in_samples())

    def estimate(self, call: Call, budget: Budget) -> None:
        budget.spend(Limit.INPUTS, len(each_input(call.inputs)))

    def items_of(self, call: Call) -> Items:
        if not has_token_ids(call.inputs):
            raise self.wrong_input(call.inputs)
        return items_of_ids(call, self, self.settings.max_sequence_length or WITHOUT_OWN_LIMIT)

    def tensors(self) -> dict[str, dict[str, int]]:
        return tensors_of(self.engine)


def tensors_of(engine: Engine) -> dict[str, dict[str, int]]:
    signature = engine.signature
    ranks = {name: 2 + (name in signature.per_token and not name.endswith("_logits")) for name in raw_outputs(engine)}
    return {"inputs": dict.fromkeys(signature.inputs, 2), "outputs": ranks}
