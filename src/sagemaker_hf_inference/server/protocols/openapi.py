"""The OpenAPI document for the loaded models: the routes that suit each, with its own task's schemas.

A step that a hook has taken over may read or write anything, and is described so.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.version import DISTRIBUTION, own_version
from sagemaker_hf_inference.server.protocols import tei, tgi
from sagemaker_hf_inference.server.protocols.task_schemas import (
    CHAT,
    FILE_ANSWERS,
    FLAG,
    INTEGER,
    LABEL,
    NULL,
    NUMBER,
    RANK,
    TEXT,
    VECTOR,
    Schema,
    array,
    either,
    one_or_many,
    record,
    schema_of,
)

Operation = dict[str, Any]

_ERROR = record(code=INTEGER, type=TEXT, message=TEXT)
_HUGGING_FACE_ERROR = record(error=TEXT, error_type=TEXT)
_OPENAI_ERROR = record(error=record(message=TEXT, type=TEXT))
_TOKEN = record(id=INTEGER, text=TEXT, special=FLAG, start=either(INTEGER, NULL), stop=either(INTEGER, NULL))
_TEI_ANSWERS = {
    "/embed": ("Embed texts", array(VECTOR)),
    "/similarity": ("Compare sentences with one", VECTOR),
    "/rerank": ("Rank texts for a query", array(RANK)),
    "/predict": ("Score texts or pairs with every label", array(one_or_many(LABEL))),
    "/tokenize": ("List the tokens of texts", array(one_or_many(_TOKEN))),
}
_SAMPLING = {"model": TEXT, "max_tokens": INTEGER, "temperature": NUMBER, "top_p": NUMBER, "stream": FLAG}
_CHAT_CALL = record(_SAMPLING, messages=CHAT)
_CHAT_ANSWER = record(choices=array(record(message=record(role=TEXT, content=either(TEXT, NULL)))))
_STREAM = {media_types.EVENTS: {"schema": TEXT}}


def document(models: Mapping[str, Description], *, needs_key: bool) -> dict[str, Any]:
    """`models` are by the prefix of their paths, which is relative to where the document itself is."""
    health = _get("Whether requests can be answered", record(status=TEXT))
    health["responses"]["503"] = health["responses"]["200"] | {"description": "Loading, or without a worker"}
    paths = {"/health": {"get": health}, "/info": {"get": _get("What is served, and how", record(version=TEXT))}}
    for prefix, description in models.items():
        paths |= {prefix + path: {"post": one} for path, one in _operations(description).items()}
    calls = [tei.Embedding, *(operation.call for operation in tei.OPERATIONS.values())]
    _, schemas = msgspec.json.schema_components(calls, ref_template="#/components/schemas/{name}")
    return {
        "openapi": "3.1.0",
        "info": {"title": DISTRIBUTION, "version": own_version()},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}] if needs_key else [],
    }


def _operations(description: Description) -> dict[str, Operation]:
    operations, task = {"/invocations": _invocations(description)}, description.task
    for path, operation in tei.OPERATIONS.items():
        if operation.suits(description):
            summary, answer = _TEI_ANSWERS[path]
            call = {"$ref": f"#/components/schemas/{operation.call.__name__}"}
            operations[path] = _post(summary, _json(call), _json(answer), _HUGGING_FACE_ERROR)
    if "/embed" in operations:
        call = record({"model": TEXT}, input=one_or_many(TEXT)) | {"$ref": "#/components/schemas/Embedding"}
        answer = record(data=array(record(index=INTEGER, embedding=either(VECTOR, TEXT))))
        operations["/v1/embeddings"] = _post("Embed texts, as OpenAI does", _json(call), _json(answer), _OPENAI_ERROR)
    if tgi.generates(description):
        operations |= _generation(description)
    if (task == "text-generation" and description.facts.has_chat_template) or task == "image-text-to-text":
        answers = _json(_CHAT_ANSWER) | _STREAM
        operations["/v1/chat/completions"] = _post("Chat, as OpenAI does", _json(_CHAT_CALL), answers, _OPENAI_ERROR)
    if task == "automatic-speech-recognition":
        form = {"multipart/form-data": {"schema": record({"language": TEXT, "prompt": TEXT}, file={})}}
        answers = _json(record(text=TEXT))
        operations["/v1/audio/transcriptions"] = _post("Transcribe, as OpenAI does", form, answers, _OPENAI_ERROR)
    return operations


def _invocations(description: Description) -> Operation:
    hooks = ", ".join(dict.fromkeys(hook for hook in description.steps.values() if hook != "default"))
    summary = (description.task or "The script's own task") + (f", with {hooks}" if hooks else "")
    operation = _post(summary, _bodies(description), _answers(description), _ERROR)
    if description.facts.medium and description.uses_defaults("preprocess"):
        parameters = {"type": "object", "properties": description.facts.parameters or {}}
        about = "The parameters, if the body is a file"
        operation["parameters"] = [{"name": "parameters", "in": "query", "description": about, "schema": parameters}]
    return operation


def _bodies(description: Description) -> dict[str, Any]:
    task, facts = schema_of(description.task), description.facts
    example: dict[str, Any] = {"inputs": task.example} | ({"parameters": task.parameters} if task.parameters else {})
    if description.task == "fill-mask":
        example["inputs"] = task.example.replace("[MASK]", facts.mask_token or "[MASK]")
    call: Schema = {}
    if description.uses_defaults("preprocess", "predict"):
        options = {"parameters": {"type": "object", "properties": facts.parameters or {}}}
        ids = [one_or_many(record(input_ids=array(INTEGER)))] if description.tensors else []
        call = record(options | ({"stream": FLAG} if description.streams else {}), inputs=either(task.inputs, *ids))
        call = either(call, _CHAT_CALL) if description.takes_chat_calls and facts.has_chat_template else call
    bodies = _json(call)
    if task.example is not None:
        bodies[media_types.JSON]["example"] = example
    if not description.uses_defaults("preprocess"):
        return bodies | {media_types.ANY: {}}
    if facts.medium:
        return bodies | {f"{facts.medium}/*": {"x-example-parameters": task.parameters}}
    return bodies


def _answers(description: Description) -> dict[str, Any]:
    if not description.uses_defaults("postprocess"):
        return {media_types.ANY: {}} | (_STREAM if description.streams else {})
    forms = [schema_of(description.task).answer if description.uses_defaults("predict") else {}]
    if description.takes_chat_calls and description.facts.has_chat_template:
        forms.append(_CHAT_ANSWER)
    if outputs := description.tensors.get("outputs"):
        forms.append(one_or_many(record(**{name: array({}) for name in outputs})))
    answers = _json(either(*forms)) | (_STREAM if description.streams else {})
    if description.task in FILE_ANSWERS and description.uses_defaults("predict"):
        answers[FILE_ANSWERS[description.task]] = {}
    return answers


def _generation(description: Description) -> dict[str, Operation]:
    parameters = {"type": "object", "properties": description.facts.parameters or {}}
    call, answer = _json(record({"parameters": parameters}, inputs=TEXT)), _json(record(generated_text=TEXT))
    completion = _json(record(_SAMPLING, prompt=one_or_many(TEXT)))
    choices = _json(record(choices=array(record(text=TEXT)))) | _STREAM
    operations = {
        "/generate": _post("Write the new text", call, answer, _HUGGING_FACE_ERROR),
        "/v1/completions": _post("Complete a text, as OpenAI does", completion, choices, _OPENAI_ERROR),
    }
    if description.streams:
        operations["/generate_stream"] = _post("Write it token by token", call, _STREAM, _HUGGING_FACE_ERROR)
    return operations


def _json(schema: Schema) -> dict[str, Any]:
    return {media_types.JSON: {"schema": schema}}


def _get(summary: str, answer: Schema) -> Operation:
    return {"summary": summary, "responses": {"200": {"description": "The answer", "content": _json(answer)}}}


def _post(summary: str, bodies: dict[str, Any], answers: dict[str, Any], error: Schema) -> Operation:
    return {
        "summary": summary,
        "requestBody": {"required": True, "content": bodies},
        "responses": {
            "200": {"description": "The answer", "content": answers},
            "default": {"description": "What went wrong, and what to do about it", "content": _json(error)},
        },
    }
