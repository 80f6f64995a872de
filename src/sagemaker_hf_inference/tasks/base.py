"""What every task shares: reading `inputs` and `parameters`, and keeping one record's failure from the others."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sagemaker_hf_inference.codecs.csv_reader import ANY_TASK_FIELDS
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.messages import GenerationUsage
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import require_encodable
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.adapters.selection import Selection
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import encoders_within, find_within, tokenizers_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.parameters import Fields, check_parameters
from sagemaker_hf_inference.tasks.standalone.tokenizer import StandaloneTokenizer

NO_TRUNCATION = (False, "do_not_truncate")
CHARACTERS_PER_TOKEN = 4  # for estimates, before a text is tokenized
_WRONG_KEYWORD = re.compile(r"got (?:an unexpected|multiple values for) (?:keyword )?argument '(\w+)'")


@dataclass
class Prediction:
    value: Any
    truncated: Sequence[int] = ()  # the places of the inputs of which the model read only a part
    tokens: int = 0


@dataclass
class Call:
    """A record that has been checked for the default prediction."""

    inputs: Any
    parameters: dict[str, Any]
    budget: Budget  # of its request, for what shows only once the work has begun
    stream: bool = False
    is_wanted: Callable[[], bool] = lambda: True  # false once its caller has gone
    generation: GenerationRequest | None = None  # what a protocol has filled in; the parameters add to it
    is_callers: Callable[[str], bool] = lambda name: True  # whether a parameter came from the request, not a hook
    usage: GenerationUsage = field(default_factory=GenerationUsage)
    selection: Selection | None = None  # its adapter, for a task that mixes them


class WrongInputError(InferenceError):
    """`inputs` has a form that the task does not know."""


class UserModelError(Exception):
    """The user's own model or pipeline has raised this error's cause, which gets the status that a hook's would."""


class Task:
    """Calls a model as `model(inputs, **parameters)`, one record at a time. Subclasses know their task."""

    batches = streams = takes_files = False
    generates = False  # its requests each wait for a generator, which does the batching
    csv_fields: Sequence[tuple[str, ...]] = ANY_TASK_FIELDS
    input_fields: Sequence[str] = ()  # that it reads of an input which is an object; if none, the model is the judge
    request_fields: Sequence[str] = ()  # that it reads beside "inputs"
    example = '"some text"'  # of `inputs`, for error messages

    def __init__(
        self,
        name: str | None,
        model: Any,
        settings: Settings,
        parameters: Fields | None,
        kind: str | None = None,
        *,
        is_ours: bool = True,
    ) -> None:
        self.name, self.model, self.settings = name, model, settings
        self.known_parameters = parameters  # None for a user's own class of model, which the guards protect
        self.kind = kind  # the name of the pipeline's stock class, less "Pipeline"
        self.is_ours = is_ours  # rather than from the user's load_fn
        self.engine_name: str | None = None
        self.engine_options: EngineOptions | None = None  # for the models in `model`, if they are to get engines
        self.engine_model: Any = None  # the one for which the task has opened an engine or generators itself

    @property
    def scaling(self) -> str | None:
        """A classifier's `score_function`."""
        return None

    @property
    def mixes_adapters(self) -> bool:
        """Whether one prediction may have calls for several adapters."""
        return False

    def prepare(self, options: EngineOptions) -> None:
        """Get ready to predict. It only calls its model, into which the handler may then put engines."""
        if select.patches_models(options):
            select.cast_models(self.model, options)
            self.engine_options = options

    def tensors(self) -> dict[str, dict[str, int]]:
        """What a request with token ids gives and gets, if the task takes those."""
        return {}

    def encoders(self, options: EngineOptions) -> list[tuple[Any, Samples]]:
        """The models that an engine could run, each with rows to check it on."""
        return list(encoders_within(self.model, options))

    @cached_property
    def sole_tokenizer(self) -> Any:
        """The model's tokenizer, if it has exactly one. It is sought once, as a script's object may be large."""
        found = tokenizers_within(self.model) or find_within(self.model, StandaloneTokenizer)
        return found[0] if len(found) == 1 else None

    def read(self, data: Any, budget: Budget, is_callers: Callable[[str], bool] = lambda name: True) -> Call:
        """Check a record."""
        if not isinstance(data, dict):
            data = {"inputs": data}
        if not isinstance(given := data.get("parameters"), dict | None):
            raise InferenceError(f'"parameters" must be an object such as {{"top_k": 2}}, not {kind_of(given)}.')
        given, defaults = dict(given or {}), copy.deepcopy(self.settings.parameters or {})
        asks_stream = self.streams and given.pop("stream", defaults.pop("stream", None)) is True
        if (stream := data.get("stream") is True or asks_stream) and self.is_ours and not self.streams:
            raise InferenceError(f'{self.name} answers all at once. Leave out "stream".')
        if (known := self.known_parameters) is not None:
            given = check_parameters(given, known, is_callers)
            defaults = check_parameters(defaults, known, lambda name: False)
        inputs = data["inputs"] if "inputs" in data else {key: data[key] for key in data if key != "parameters"}
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind == "U":
            Limit.INPUTS.check(inputs.size, self.settings)
            inputs = inputs.tolist()
        return Call(inputs, _over_defaults(given, defaults), budget, stream, is_callers=is_callers)

    def estimate(self, call: Call, budget: Budget) -> None:
        """Spend what a call will cost, as far as that shows without doing the work."""
        if self.known_parameters is not None:
            budget.spend(Limit.INPUTS, len(each_input(call.inputs)) * count_labels(call.parameters))

    def count_passes(self, estimate: Budget) -> float:
        """About how many parts a request's prediction has, between which it can be paused."""
        return 0

    def predict(self, calls: Sequence[Call]) -> Coro[list[Prediction | BaseException]]:
        """An outcome for each call. An exception from this method itself means that any of them may be at fault."""
        outcomes: list[Prediction | BaseException] = []
        for call in calls:
            if outcomes:
                yield None
            outcomes.append((yield from self.outcome_of(call)))
        return outcomes

    def outcome_of(self, call: Call) -> Coro[Prediction | BaseException]:
        try:
            return (yield from self.answer_in_parts(call))
        except Exception as error:  # the handler gives it a status
            return error

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        """Like `answer`, for a task that can pause between a call's inputs."""
        yield from ()
        return self.answer(call)

    def answer(self, call: Call) -> Prediction:
        return Prediction(self.call_model(call.inputs, call.parameters))

    def call_model(self, inputs: Any, parameters: Mapping[str, Any]) -> Any:
        with self.blaming_model(parameters):
            return self.model(inputs, **parameters)

    @contextmanager
    def blaming_model(self, parameters: Mapping[str, Any]) -> Iterator[None]:
        """Put a failure down to the user's own model, or to a parameter that ours does not take."""
        try:
            yield
        except Exception as error:
            if not self.is_ours or self.known_parameters is None:
                raise UserModelError from error
            # The task's parameters are known, but one kind of model may lack one or set it itself.
            match = isinstance(error, TypeError) and _WRONG_KEYWORD.search(str(error))
            if match and match[1] in flattened(parameters):
                raise InferenceError(f'This model does not take the parameter "{match[1]}". Leave it out.') from None
            raise

    def text(self, value: Any) -> str:
        if not isinstance(value, str):
            raise self.wrong_input(value)
        require_encodable(value)
        return value

    def as_read(self, text: str, prompt_name: str | None) -> str:
        """A text as the tokenizer would be given it."""
        if prompt_name:
            raise InferenceError('This model has no prompts. Leave out "prompt_name".')
        return text

    def wrong_input(self, value: Any) -> WrongInputError:
        return WrongInputError(
            f'For {self.name}, send {{"inputs": {self.example}}}. This request has {kind_of(value)}.'
        )


def _over_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A request's parameters over the defaults. Its "truncation" replaces their "long_text", and the reverse."""
    if any(level.get("long_text") and _asks_truncation(level) for level in (given, defaults)):
        raise InferenceError('"long_text" reads all of a text, and "truncation" a part. Leave out "truncation".')
    replaced = "long_text" if _asks_truncation(given) else "truncation" if given.get("long_text") else None
    return {name: value for name, value in defaults.items() if name != replaced} | given


def _asks_truncation(parameters: dict[str, Any]) -> bool:
    return parameters.get("truncation") not in (None, *NO_TRUNCATION)


def count_labels(parameters: Mapping[str, Any]) -> int:
    """How many times each input is read: once for each of a zero-shot task's labels."""
    labels = parameters.get("candidate_labels")
    return labels.count(",") + 1 if isinstance(labels, str) else len(labels) if isinstance(labels, list) else 1


def score_function(labels: int, problem_type: str | None) -> str:
    """The "function_to_apply" that makes a classifier's logits scores from 0 to 1."""
    return "sigmoid" if labels == 1 or problem_type == "multi_label_classification" else "softmax"


def flattened(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Parameters, with those that they hold in objects such as "generate_kwargs"."""
    nested = (value for value in parameters.values() if isinstance(value, dict))
    return {name: value for level in (parameters, *nested) for name, value in level.items()}


def each_input(inputs: Any) -> list[Any]:
    """The inputs of a call, which has a list of them or one alone. A chat is one."""
    return inputs if isinstance(inputs, list) and not is_chat(inputs) else [inputs]


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(one, dict) and "role" in one for one in value)


def count_characters(value: Any) -> int:
    """The length of all the texts in an input. Any other value, such as a token id, counts as a token's worth."""
    if isinstance(value, dict | list):
        return sum(map(count_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else CHARACTERS_PER_TOKEN


def kind_of(value: Any) -> str:
    """Describes a value without repeating it."""
    if isinstance(value, dict):
        keys = ", ".join(repr(str(key)[:30]) for key in list(value)[:5])
        return f"an object with the keys {keys}" if keys else "an empty object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    names = {bytes: "a file", str: "a text", bool: "true or false", int: "a number", float: "a number"}
    return "null" if value is None else names.get(type(value), f"a value of type {type(value).__name__}")
