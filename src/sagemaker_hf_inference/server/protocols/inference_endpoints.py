"""Calls to the root, as Hugging Face's Inference Endpoints take them and its InferenceClient sends and reads them.

Most tasks have a pipeline's form there. This module translates those that differ.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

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
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.protocols.invocations import invoke
from sagemaker_hf_inference.server.protocols.tei import EMBEDDING_TASKS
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
        return self.task in ("text-classification", "zero-shot-classification", *EMBEDDING_TASKS)


@Route("POST", "/", "Predict, as Inference Endpoints do", TaskBody, Any, tgi.TgiError, per_model=True)
async def infer(call: Call) -> Any:
    request, form = call.request(await call.body()), Form(None)
    call.choose()
    model, headers = call.description, request.headers
    # Where the caller names no type, a picture or a sound goes as a file.
    if headers.get("accept", "").strip() in ("", media_types.ANY) and model.uses_defaults("predict", "postprocess"):
        headers["accept"] = model.facts.schema.file_type or headers.get("accept", "")
    if content_type_of(headers.get("content-type"), request.body).kind == media_types.JSON:
        size = len(request.body)
        request.body, form = await offload(size, read_call, request.body, request.query, model, call.settings)
    if form.stream:
        return await tgi.stream_tokens(call, request.body)
    if form.is_for_tgi:
        return await reply_from(await tgi.generate_whole(call, request.body), _write, form)
    answer = await call.while_connected(invoke(call.model, request, call.deployment.version))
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
    task = (description.task or "").partition("_")[0]  # translation_en_to_de is translation
    form = Form(task, is_list=isinstance(call["inputs"], list))
    if query and not call.get("parameters"):
        call["parameters"] = read_query(query)
        body = json.dumps(call).encode()
    if tgi.generates(description) and isinstance(call["inputs"], str):
        _flatten_generation(call.get("parameters") or {})
        form.is_for_tgi, form.stream = True, call.get("stream") is True
        form.may_be_any_task = task == "text2text-generation" and not description.facts.needs_prefix
        return tgi.translated(call, form.stream, description, settings), form
    if not description.uses_defaults("preprocess", "predict"):
        return body, form
    parameters = call["parameters"] = call.get("parameters") or {}
    named = {*call, *parameters, *read_query(query), *(settings.parameters or ())}
    return json.dumps(call).encode() if _adapt(task, call, parameters, named) else body, form


def _adapt(task: str, call: Fields, parameters: Fields, named: set[str]) -> bool:
    """Change a call in place to the pipeline's form, if that differs. What is `named` already gets no default."""
    match task:
        case "text-classification" if named.isdisjoint({"top_k", "top_n", "return_all_scores"}):
            parameters["top_k"] = None
        case "token-classification" if named.isdisjoint({"aggregation_strategy", "grouped_entities"}):
            parameters["aggregation_strategy"] = "simple"
        case "summarization" | "translation":
            _flatten_generation(parameters)
        case "automatic-speech-recognition" | "image-to-text" if "generation_parameters" in parameters:
            parameters["generate_kwargs"] = parameters.pop("generation_parameters")
        case "text-to-audio":
            nested = parameters.pop("generation_parameters", parameters.get("generate_kwargs")) or {}
            loose = {name: parameters.pop(name) for name in list(parameters) if name not in _FOR_THE_SPEECH_PIPELINE}
            if nested or loose:
                parameters["generate_kwargs"] = loose | nested if isinstance(nested, dict) else nested
        case "visual-question-answering" if "question" in call and isinstance(call["inputs"], str):
            call["inputs"] = {"image": call["inputs"], "question": call.pop("question")}
            call.pop("image", None)  # the client sends the picture twice
        case "document-question-answering" if "word_boxes" in parameters and isinstance(call["inputs"], dict):
            call["inputs"]["word_boxes"] = parameters.pop("word_boxes")
        case "table-question-answering":
            parameters.pop("model", None)  # the client repeats its own argument there
        case _:
            return False
    return True


def _flatten_generation(parameters: Fields) -> None:
    if isinstance(parameters.get("generate_parameters"), dict):
        parameters |= parameters.pop("generate_parameters")


def _write(answers: list[Any], form: Form) -> Any:
    """The answer in the client's form. One that a hook has given another form stays as it is."""
    (answer,) = answers
    if form.is_for_tgi:
        generation = tgi.generation_in(answers)
        if form.may_be_any_task:  # `summarization` and `translation` send the same call, and would find no text
            generation |= dict.fromkeys(["summary_text", "translation_text"], generation["generated_text"])
        return [generation]
    if form.task == "zero-shot-classification":
        return (
            list(map(_scored_labels, answer)) if form.is_list and isinstance(answer, list) else _scored_labels(answer)
        )
    if form.task in EMBEDDING_TASKS:  # the bare numbers
        is_ours = isinstance(answer, dict) and answer.keys() in ({"embeddings"}, {"similarities"})
        return next(iter(answer.values())) if is_ours else answer
    items = answer if isinstance(answer, list) else [answer]
    if not (items and all(isinstance(item, dict) and {"label", "score"} <= item.keys() for item in items)):
        return answer
    return [[item] for item in items] if form.is_list else [items]  # a list of labels for each input, even for one


def _scored_labels(answer: Any) -> Any:
    match answer:
        case {"labels": list(labels), "scores": list(scores)} if len(labels) == len(scores):
            return [{"label": label, "score": score} for label, score in zip(labels, scores, strict=True)]
    return answer
