"""Tasks whose model runs once on each row. The rows of all waiting requests share its forward passes."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines.adapters.mixing import AdaptedRow
from sagemaker_hf_inference.engines.adapters.selection import with_selection
from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.backends.media import TOKENS_IN_A_SECOND
from sagemaker_hf_inference.engines.base import Arrays, Engine, UnusualModelError, length_of
from sagemaker_hf_inference.engines.batching import count_sub_batches
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import without_own_samples
from sagemaker_hf_inference.engines.lookups import check_ids
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine, is_plain_torch
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, WrongInputError
from sagemaker_hf_inference.tasks.kinds import COMMON
from sagemaker_hf_inference.tasks.parameters import fields_of
from sagemaker_hf_inference.tasks.rows import Row, RowRunner
from sagemaker_hf_inference.tasks.text.long_texts import TextTooLongError

logger = logging.getLogger(__name__)


@dataclass
class Item:
    """One input: the rows that the model reads for it, and what turns their outputs into its answer."""

    rows: list[Arrays]
    finish: Callable[[list[Arrays]], Any]
    truncated: bool = False
    answer: Any = field(default=None, init=False)
    error: Exception | None = field(default=None, init=False)
    _outputs: dict[int, Arrays] = field(default_factory=dict, init=False)

    def add(self, position: int, outputs: Arrays) -> None:
        """Take a row's outputs, and finish at the last, as all the logits of every token are too much to keep."""
        self._outputs[position] = outputs
        if len(self._outputs) == len(self.rows):
            try:
                self.answer = self.finish([self._outputs.pop(index) for index in range(len(self.rows))])
            except (
                InferenceError
            ) as refusal:  # such as a limit, for item after item; a traceback would keep the outputs
                self.error = refusal.with_traceback(None)
            except Exception as error:  # it fails this item's request alone, and the handler gives it a status
                self.error = error


@dataclass
class Items:
    """One call's items, and what turns their answers into its prediction."""

    items: Iterable[Item]  # made one by one, as tokenizing thousands of texts must be pausable too
    assemble: Callable[[list[Any]], Any] = list

    @classmethod
    def of(cls, inputs: Any, item_for: Callable[[Any], Item]) -> "Items":
        """A list of inputs gives a list of answers, and a single input its answer."""
        if isinstance(inputs, list):
            return cls(item_for(one) for one in inputs)
        return cls([item_for(inputs)], lambda answers: answers[0])


class BatchedTask(Task, ABC):
    batches = True
    needs_engine = False  # as its pipeline alone would give another kind of answer
    is_compiled = True
    sample_defaults: Mapping[str, Any] = {}  # for the operator's samples
    engine: Engine
    table_sizes: Mapping[str, int] = {}  # for each input, how many values the model can look up
    oldest_transformers = (4, 28)  # before which the parts of the pipeline that it calls were different

    @classmethod
    def can_batch(cls, pipeline: Any) -> bool:
        """optimum-neuron's pipelines hold a model that is no transformers model, and can only be called."""
        is_foreign = any(kind.__module__.startswith("optimum.") for kind in type(pipeline.model).__mro__)
        return not is_foreign and not is_transformers_before(*cls.oldest_transformers)

    @property
    def mixes_adapters(self) -> bool:
        return self.batches and self.engine_model is not None

    @abstractmethod
    def built_in_samples(self) -> list[Arrays]:
        """Rows to check an engine on."""

    @abstractmethod
    def items_of(self, call: Call) -> Items: ...

    def suits_engine(self, call: Call) -> bool:
        """Whether a call is batched. The pipeline answers any other by itself."""
        return True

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
        self.engine_name, self.engine_model = str(self.engine), self.model.model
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

    def original_engine(self, samples: Sequence[Arrays]) -> Engine:
        """The model as it was loaded, before any engine is chosen."""
        return getattr(self.model.model, "stored_engine", None) or eager_engine(self.model.model, samples)

    def _samples(self, options: EngineOptions) -> Samples:
        built_in = self.built_in_samples()
        if not options.samples:
            return Samples(built_in)
        # Making items asks the engine for its limits, so the model itself stands in until one is chosen.
        self.engine = self.original_engine(built_in)
        try:
            self.measure_outputs(built_in)
            calls = (self.read(data, Budget(self.settings)) for data in options.samples)
            each = (self.items_of(replace(one, parameters={**self.sample_defaults, **one.parameters})) for one in calls)
            return Samples(built_in, [row for made in each for item in made.items for row in item.rows])
        except InferenceError as error:
            return without_own_samples(built_in, options, StartupError(f"A sample does not fit the task. {error}"))

    def count_passes(self, estimate: Budget) -> float:
        if not self.batches:
            return 0
        limits = Limit.INPUTS, Limit.TOKENS, Limit.AUDIO_SECONDS
        rows, tokens, seconds = (estimate.spent.get(limit.name, 0) for limit in limits)
        return count_sub_batches(rows, tokens + seconds * TOKENS_IN_A_SECOND, self.engine, self.settings.batch_tokens)

    def predict(self, calls: Sequence[Call]) -> Coro[list[Prediction | BaseException]]:
        if not self.batches:
            return (yield from super().predict(calls))
        runner, outcomes = RowRunner(self.engine, self.settings.batch_tokens), list[Items | Prediction | Exception]()

        def is_wanted(index: int) -> bool:
            return calls[index].is_wanted() and (index == len(outcomes) or isinstance(outcomes[index], Items))

        for index, call in enumerate(calls):
            items = self._each_item(call, outcomes.append)
            while item := with_selection(call.selection, next, items, None):
                for position, row in enumerate(item.rows):
                    take = partial(with_selection, call.selection, item.add, position)
                    runner.add(Row(row, take, partial(is_wanted, index)))
                yield None
        yield from runner.finish()
        return [_outcome(one) if isinstance(one, Items) else one for one in outcomes]

    def _each_item(self, call: Call, report: Callable[[Items | Prediction | Exception], None]) -> Iterator[Item]:
        """A call's items, as they are made. Then it reports them all, or how the call turned out without them."""
        try:
            if not self.suits_engine(call):
                report(self.answer(call))
                return
            items: list[Item] = []
            adapter = call.selection.adapter_on(self.engine_model) if call.selection else None
            try:
                made = self.items_of(replace(call, parameters=dict(call.parameters)))
                for item in made.items:
                    for row in item.rows:
                        check_ids(row, self.table_sizes)
                    if call.selection:
                        item.rows = [AdaptedRow(row, adapter) for row in item.rows]
                    items.append(item)
                    yield item
                report(Items(items, made.assemble))
            except TextTooLongError as error:
                report(InferenceError(f"Input {len(items)}: {error}") if isinstance(call.inputs, list) else error)
            except WrongInputError:
                if self.is_ours:
                    raise
                report(self.answer(call))  # the user's pipeline is the judge of what it takes
        except Exception as error:  # the handler gives it a status
            report(error)

    def split_parameters(self, parameters: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The pipeline's own reading of `parameters`: those for its preprocessing, and for its postprocessing."""
        for name in fields_of(COMMON):
            parameters.pop(name, None)
        before, _, after = self.model._sanitize_parameters(**parameters)
        return self.model._preprocess_params | before, self.model._postprocess_params | after

    def row_of(self, tensors: Any) -> Arrays:
        """The batch of one that a pipeline's preprocessing gave, as a row."""
        arrays = {name: tensors[name][0] for name in self.engine.signature.inputs if name in tensors}
        return {name: np.asarray(one.float() if "float16" in str(one.dtype) else one) for name, one in arrays.items()}

    def as_tensors(self, arrays: Arrays) -> dict[str, Any]:
        """A row as the batch of one that a pipeline's postprocessing expects."""
        if (framework := getattr(self.model, "framework", "pt")) == "np":
            return {name: values[np.newaxis] for name, values in arrays.items()}
        if framework == "tf":
            import tensorflow

            return {name: tensorflow.constant(values[np.newaxis]) for name, values in arrays.items()}
        import torch

        return {name: torch.from_numpy(values[np.newaxis]) for name, values in arrays.items()}


def _outcome(made: Items) -> Prediction | Exception:
    if error := next((item.error for item in made.items if item.error), None):
        return error
    try:
        tokens = sum(length_of(row) for item in made.items for row in item.rows)
        value = made.assemble([item.answer for item in made.items])
        return Prediction(value, [place for place, item in enumerate(made.items) if item.truncated], tokens)
    except Exception as error:
        return error
