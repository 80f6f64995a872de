"""Calls to the root, as Hugging Face's Inference Endpoints take them and its InferenceClient sends and reads them.

Most tasks have a pipeline's form there. The tables here hold those that differ.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.codecs.decoding import content_type_of
from sagemaker_hf_inference.codecs.json_format import read_object
from sagemaker_hf_inference.codecs.query import read_query
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.calls import Call, offload, reply_from, require_answer
from sagemaker_hf_inference.server.protocols import chat, tgi
from sagemaker_hf_inference.server.protocols.task_schemas import FILE_ANSWERS, general_name
from sagemaker_hf_inference.server.routes import Route

Fields = dict[str, Any]

_CLIENT_RELEASE = re.compile(r"hf_hub/(\d{1,4})\.(\d{1,4})\.(\d{1,4})")
_FIRST_TO_READ_SCORED_LABELS = (1, 1, 5)
_FOR_THE_SPEECH_PIPELINE = ("forward_params", "generate_kwargs", "preprocess_params", "processor_kwargs", "batch_size")


class TaskBody(msgspec.Struct):
    """A task's inputs and parameters. Other fields go to the model as they are."""

    inputs: Any
    parameters: Fields = {}


@dataclass
class Form:
    """What a reply needs to know of its call."""

    task: str | None
    is_list: bool = False
    is_for_tgi: bool = False
    stream: bool = False
    may_be_any_task: bool = False  # the model's input is all that it needs to summarize or translate

    def is_reshaped(self, user_agent: str) -> bool:
        """Whether the client wants another answer than the pipeline's. For zero-shot, older releases do not."""
        if self.task == "zero-shot-classification" and (release := _CLIENT_RELEASE.search(user_agent)):
            return tuple(map(int, release.groups())) >= _FIRST_TO_READ_SCORED_LABELS
        return self.task in _ANSWERS


@Route("POST", "/", "Predict, as Inference Endpoints do", TaskBody, Any, tgi.TgiError, per_model=True)
async def infer(call: Call) -> Any:
    request, form = call.request(await call.body()), Form(None)
    call.choose()
    model, headers = call.description, request.headers
    # Where the caller names no type, a picture or a sound goes as a file.
    if headers.get("accept", "").strip() in ("", media_types.ANY) and model.uses_defaults("predict", "postprocess"):
        headers["accept"] = FILE_ANSWERS.get(model.task or "", headers.get("accept", ""))
    if content_type_of(headers.get("content-type"), request.body).kind == media_types.JSON:
        size = len(request.body)
        request.body, form = await offload(size, read_call, request.body, request.query, model, call.settings)
    if form.stream:
        return await tgi.stream_tokens(call, request.body)
    if form.is_for_tgi:
        return await reply_from(await call.invoke_all([request.body]), _write, form)
    answer = await call.while_connected(chat.invoke(call.model, request, call.deployment.version))
    if isinstance(answer, Response):
        require_answer(answer)
        is_json = answer.status == 200 and answer.headers["content-type"] == media_types.JSON
        if is_json and form.is_reshaped(headers.get("user-agent", "")):
            return await reply_from([answer], _write, form)
    return answer


def read_call(body: bytes, query: str, description: Description, settings: Settings) -> tuple[bytes, Form]:
    """The body for /invocations. A script's hooks get the call as it came, with the query as its parameters."""
    try:
        convert(call := read_object(body, settings), TaskBody)
    except InferenceError:  # which the worker will say, unless it is JSON Lines or a hook reads it
        return body, Form(None)
    task = general_name(description.task)
    form = Form(task, is_list=isinstance(call["inputs"], list))
    if query and not call.get("parameters"):
        call["parameters"] = read_query(query)
        body = json.dumps(call).encode()
    if tgi.generates(description) and isinstance(call["inputs"], str):
        _flatten_generation(call, call.get("parameters") or {})
        form.is_for_tgi, form.stream = True, call.get("stream") is True
        form.may_be_any_task = task == "text2text-generation" and not description.facts.needs_prefix
        return tgi.translated(call, form.stream, description, settings), form
    if task not in _CALLS | _DEFAULTS or not description.uses_defaults("preprocess", "predict"):
        return body, form
    parameters = call["parameters"] = call.get("parameters") or {}
    if task in _CALLS:
        _CALLS[task](call, parameters)
    elif _DEFAULTS[task].unless.isdisjoint([*call, *parameters, *read_query(query), *(settings.parameters or ())]):
        parameters |= _DEFAULTS[task].parameters
    return json.dumps(call).encode(), form


def _flatten_generation(call: Fields, parameters: Fields) -> None:
    if isinstance(parameters.get("generate_parameters"), dict):
        parameters |= parameters.pop("generate_parameters")


def _rename_generation(call: Fields, parameters: Fields) -> None:
    if "generation_parameters" in parameters:
        parameters["generate_kwargs"] = parameters.pop("generation_parameters")


def _nest_generation(call: Fields, parameters: Fields) -> None:
    _rename_generation(call, parameters)
    loose = {name: parameters.pop(name) for name in list(parameters) if name not in _FOR_THE_SPEECH_PIPELINE}
    if loose and isinstance(nested := parameters.get("generate_kwargs") or {}, dict):
        parameters["generate_kwargs"] = loose | nested


def _join_question(call: Fields, parameters: Fields) -> None:
    """The client sends the picture twice, and its question beside "inputs"."""
    if "question" in call and isinstance(call["inputs"], str):
        call["inputs"] = {"image": call["inputs"], "question": call.pop("question")}
        call.pop("image", None)


def _join_word_boxes(call: Fields, parameters: Fields) -> None:
    if "word_boxes" in parameters and isinstance(call["inputs"], dict):
        call["inputs"]["word_boxes"] = parameters.pop("word_boxes")


def _drop_model(call: Fields, parameters: Fields) -> None:
    """The client repeats its own `model` argument among the parameters."""
    parameters.pop("model", None)


# Each changes a call, and its parameters, in place.
_CALLS: dict[str | None, Callable[[Fields, Fields], None]] = {
    **dict.fromkeys(["summarization", "translation"], _flatten_generation),
    **dict.fromkeys(["automatic-speech-recognition", "image-to-text"], _rename_generation),
    "text-to-audio": _nest_generation,
    "visual-question-answering": _join_question,
    "document-question-answering": _join_word_boxes,
    "table-question-answering": _drop_model,
}


class _Default(NamedTuple):
    """Parameters that differ from a pipeline's defaults, unless a caller or the settings name one of `unless`."""

    parameters: Fields
    unless: set[str]


_DEFAULTS: dict[str | None, _Default] = {
    "text-classification": _Default({"top_k": None}, {"top_k", "top_n", "return_all_scores"}),
    "token-classification": _Default({"aggregation_strategy": "simple"}, {"aggregation_strategy", "grouped_entities"}),
}


def _write(answers: list[Any], form: Form) -> Any:
    """The answer in the client's form. One that a hook has given another form stays as it is."""
    if not form.is_for_tgi:
        return _ANSWERS[form.task](answers[0], form)
    generation = tgi.generation_in(answers)
    if form.may_be_any_task:  # `summarization` and `translation` send the same call, and would find no text
        generation |= dict.fromkeys(["summary_text", "translation_text"], generation["generated_text"])
    return [generation]


def _labels_by_input(answer: Any, form: Form) -> Any:
    """A list of labels for each input, even for one alone."""
    items = answer if isinstance(answer, list) else [answer]
    if not (items and all(isinstance(item, dict) and {"label", "score"} <= item.keys() for item in items)):
        return answer
    return [[item] for item in items] if form.is_list else [items]


def _scored_labels(answer: Any, form: Form) -> Any:
    match answer:
        case {"labels": list(labels), "scores": list(scores)} if len(labels) == len(scores):
            return [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
        case list() if form.is_list:
            return [_scored_labels(one, Form(form.task)) for one in answer]
    return answer


def _bare_numbers(answer: Any, form: Form) -> Any:
    is_ours = isinstance(answer, dict) and answer.keys() in ({"embeddings"}, {"similarities"})
    return next(iter(answer.values())) if is_ours else answer


_ANSWERS: dict[str | None, Callable[[Any, Form], Any]] = {
    "text-classification": _labels_by_input,
    "zero-shot-classification": _scored_labels,
    **dict.fromkeys(["sentence-embeddings", "sentence-similarity"], _bare_numbers),
}
