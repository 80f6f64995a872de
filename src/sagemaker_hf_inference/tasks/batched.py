"""Tasks whose model runs once on each row. The rows of all waiting requests share its forward passes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.base import Arrays, Engine, length_of
from sagemaker_hf_inference.engines.batching import sub_batches
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.errors import UnusualModelError
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine, is_plain_torch
from sagemaker_hf_inference.errors import InferenceError, StartupError
from sagemaker_hf_inference.limits import Budget
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, WrongInputError
from sagemaker_hf_inference.tasks.parameters.tables import COMMON

logger = logging.getLogger(__name__)


@dataclass
class Item:
    """One input: the rows that the model reads for it, and what turns their outputs into its answer."""

    rows: list[Arrays]
    finish: Callable[[list[Arrays]], Any]
    truncated: bool = False


@dataclass
class Plan:
    """One record's items, and what turns their answers into its prediction."""

    items: list[Item]
    assemble: Callable[[list[Any]], Any] = list

    @classmethod
    def of(cls, inputs: Any, item_for: Callable[[Any], Item]) -> "Plan":
        """A list of inputs gives a list of answers, and a single input its answer."""
        if isinstance(inputs, list):
            return cls([item_for(one) for one in inputs])
        return cls([item_for(inputs)], lambda answers: answers[0])


@dataclass
class _Progress:
    item: Item
    outputs: dict[int, Arrays] = field(default_factory=dict)
    answer: Any = None
    error: Exception | None = None

    def add(self, position: int, outputs: Arrays) -> None:
        """Finishes the item as soon as it can: a vocabulary of logits for every token is too much to keep."""
        self.outputs[position] = outputs
        if len(self.outputs) == len(self.item.rows):
            try:
                self.answer = self.item.finish([self.outputs.pop(index) for index in range(len(self.item.rows))])
            except Exception as error:  # it fails this item's request alone, and the handler gives it a status
                self.error = error


class BatchedTask(Task, ABC):
    batches = True
    needs_engine = False  # as its pipeline alone would give another kind of answer
    engine: Engine

    @abstractmethod
    def built_in_samples(self) -> list[Arrays]:
        """Rows to check an engine on."""

    @abstractmethod
    def plan(self, call: Call) -> Plan: ...

    def plan_any(self, call: Call) -> Plan:
        """Like `plan`, but also for the inputs that a family of tasks has in common."""
        return self.plan(call)

    def prepare(self, options: EngineOptions) -> None:
        try:
            samples = self._samples(options)
            self.engine = choose_engine(self.model.model, samples, options)
        except UnusualModelError as error:
            if self.needs_engine or not (options.choice.may_fall_back or is_plain_torch(options.choice)):
                raise
            logger.warning("The model takes other inputs than usual, so its pipeline runs it unbatched: %s", error)
            self.batches = False
            return
        self.engine_name = str(self.engine)
        self.measure_outputs(samples.built_in)

    def measure_outputs(self, samples: Sequence[Arrays]) -> None:
        row, per_token = min(samples, key=length_of), self.engine.signature.per_token
        outputs = self.engine.run_rows([row])[0]
        self._widths = {name: one.size // (len(one) if name in per_token else 1) for name, one in outputs.items()}

    def count_outputs(self, name: str, tokens: float) -> float:
        """The numbers in one of the model's outputs, for a row of so many tokens."""
        return self._widths[name] * (tokens if name in self.engine.signature.per_token else 1)

    def encoders(self, options: EngineOptions) -> list[tuple[Any, Samples]]:
        return [(self.model.model, self._samples(options))] if self.batches else []

    def _samples(self, options: EngineOptions) -> Samples:
        built_in = self.built_in_samples()
        if not options.samples:
            return Samples(built_in)
        # Planning asks the engine for its limits, so the model itself stands in until one is chosen.
        model = self.model.model
        self.engine = getattr(model, "stored_engine", None) or eager_engine(model, built_in)
        try:
            self.measure_outputs(built_in)
            plans = [self.plan(self.read(data, Budget(self.settings))) for data in options.samples]
        except InferenceError as error:
            raise StartupError(f"A sample does not fit the task. {error}") from None
        return Samples(built_in, [row for plan in plans for item in plan.items for row in item.rows])

    def predict(self, calls: Sequence[Call]) -> list[Prediction | BaseException]:
        if not self.batches:
            return super().predict(calls)
        plans = [self._plan_or_outcome(call) for call in calls]
        progress = [[_Progress(item) for item in plan.items] if isinstance(plan, Plan) else [] for plan in plans]
        self._run([one for record in progress for one in record])
        return [
            _outcome(plan, done) if isinstance(plan, Plan) else plan for plan, done in zip(plans, progress, strict=True)
        ]

    def _plan_or_outcome(self, call: Call) -> Plan | Prediction | Exception:
        try:
            try:
                return self.plan_any(replace(call, parameters=dict(call.parameters)))
            except WrongInputError:
                if self.is_ours:
                    raise
                return self.answer(call)  # the user's pipeline is the judge of what it takes
        except Exception as error:  # the handler gives it a status
            return error

    def _run(self, progress: list[_Progress]) -> None:
        places = [(one, position) for one in progress for position in range(len(one.item.rows))]
        places.sort(key=lambda place: length_of(place[0].item.rows[place[1]]))
        rows = [one.item.rows[position] for one, position in places]
        for part in sub_batches(rows, self.engine, self.settings.batch_tokens):
            for (one, position), outputs in zip(places[part], self.engine.run_rows(rows[part]), strict=True):
                one.add(position, outputs)

    def split_parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The pipeline's own reading of `parameters`: those for its preprocessing, and for its postprocessing."""
        for name in COMMON:
            parameters.pop(name, None)
        before, _, after = self.model._sanitize_parameters(**parameters)
        return self.model._preprocess_params | before, self.model._postprocess_params | after

    def row_of(self, tensors: Any) -> Arrays:
        """The batch of one that a pipeline's preprocessing gave, as a row."""
        arrays = {name: tensors[name][0] for name in self.engine.signature.inputs if name in tensors}
        return {name: np.asarray(one.float() if "float16" in str(one.dtype) else one) for name, one in arrays.items()}

    def as_tensors(self, arrays: Arrays) -> dict[str, Any]:
        """A row as the batch of one that a pipeline's postprocessing expects."""
        if getattr(self.model, "framework", "pt") == "tf":
            import tensorflow

            return {name: tensorflow.constant(values[np.newaxis]) for name, values in arrays.items()}
        import torch

        return {name: torch.from_numpy(values[np.newaxis]) for name, values in arrays.items()}


def _outcome(plan: Plan, progress: list[_Progress]) -> Prediction | Exception:
    if error := next((one.error for one in progress if one.error), None):
        return error
    try:
        tokens = sum(length_of(row) for item in plan.items for row in item.rows)
        return Prediction(
            plan.assemble([one.answer for one in progress]), sum(item.truncated for item in plan.items), tokens
        )
    except Exception as error:
        return error
