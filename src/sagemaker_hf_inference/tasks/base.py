"""What every task shares: reading `inputs` and `parameters`, and keeping one record's failure from the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import ANY_TASK_FIELDS, Fields
from sagemaker_hf_inference.engines.acceleration import accelerate_within, encoders_within, models_within
from sagemaker_hf_inference.engines.adapter import engine_of
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.samples import Samples
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.settings import Settings


@dataclass
class Prediction:
    value: Any
    truncated: int = 0  # texts cut to the model's limit
    tokens: int = 0


@dataclass
class Call:
    inputs: Any
    parameters: dict[str, Any]
    stream: bool = False


class MisfitError(InferenceError):
    """`inputs` has a form that the task does not know."""


class Task:
    """Calls a model as `model(inputs, **parameters)`, one record at a time. Subclasses know their task."""

    batches = streams = takes_files = False
    csv_fields: Sequence[Fields] = ANY_TASK_FIELDS
    example = '"some text"'  # of `inputs`, for error messages

    def __init__(self, name: str | None, model: Any, settings: Settings, *, is_ours: bool = True) -> None:
        self.name = name
        self.model = model
        self.engine_name: str | None = None
        self.settings = settings
        self.is_ours = is_ours  # rather than from the user's load_fn

    def prepare(self, options: EngineOptions) -> None:
        """Get ready to predict; `options` says on which engine."""
        if options.is_explicit and options.engine not in ("tensorflow", "neuron"):
            accelerate_within(self.model, options)
        self.engine_name = "; ".join(map(str, filter(None, map(engine_of, models_within(self.model))))) or None

    def tensors(self) -> dict[str, dict[str, int]]:
        """What a request with token ids gives and gets, if the task takes those."""
        return {}

    def encoders(self, options: EngineOptions) -> list[tuple[Any, Samples]]:
        """The models that an engine could run, each with rows to check it on."""
        return list(encoders_within(self.model, options))

    def predict(self, batch: Sequence[Any]) -> list[Prediction | BaseException]:
        """An outcome for each record. An exception from the call itself means that any of them may be at fault."""
        outcomes: list[Prediction | BaseException] = []
        for data in batch:
            try:
                outcomes.append(self.answer(self.read(data)))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def answer(self, call: Call) -> Prediction:
        return Prediction(self.model(call.inputs, **call.parameters))

    def read(self, data: Any) -> Call:
        defaults = self.settings.parameters or {}
        if isinstance(data, np.ndarray) and data.dtype.kind == "U":
            data = data.tolist()
        if not isinstance(data, dict):
            return Call(data, dict(defaults))
        parameters = data.get("parameters")
        if not isinstance(parameters, dict | None):
            raise InferenceError(f'"parameters" must be an object such as {{"top_k": 2}}, not {kind_of(parameters)}.')
        parameters = {**defaults, **(parameters or {})}
        stream = data.get("stream") is True or (self.streams and parameters.pop("stream", None) is True)
        if stream and self.is_ours and not self.streams:
            raise InferenceError(f'{self.name} answers all at once. Leave out "stream".')
        inputs = data["inputs"] if "inputs" in data else {key: data[key] for key in data if key != "parameters"}
        return Call(inputs, parameters, stream)

    def text(self, value: Any) -> str:
        if not isinstance(value, str):
            raise self.misfit(value)
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InferenceError("A text has half of a surrogate pair, as when it is cut inside an emoji.") from None
        return value

    def misfit(self, value: Any) -> MisfitError:
        return MisfitError(f'For {self.name}, send {{"inputs": {self.example}}}. This request has {kind_of(value)}.')


def check_count(parameters: dict[str, Any], name: str, *, lowest: int = 1, highest: int | None = None) -> None:
    value = parameters.get(name)
    if value is not None and (type(value) is not int or value < lowest or (highest and value > highest)):
        upper = f"to {highest}" if highest else "up"
        raise InferenceError(f'The parameter "{name}" must be a whole number from {lowest} {upper}.')


def check_names(parameters: dict[str, Any], known: Sequence[str]) -> None:
    if unknown := [name for name in parameters if name not in (*known, "batch_size")]:
        raise InferenceError(f"There is no parameter {unknown[0][:30]!r}. This task takes: {', '.join(known)}.")


def kind_of(value: Any) -> str:
    """Describes a value without repeating it."""
    if isinstance(value, dict):
        keys = ", ".join(repr(str(key)[:30]) for key in list(value)[:5])
        return f"an object with the keys {keys}" if keys else "an empty object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    names = {
        bytes: "a file",
        str: "a text",
        bool: "true or false",
        int: "a number",
        float: "a number",
        type(None): "null",
    }
    return names.get(type(value), f"a value of type {type(value).__name__}")
