"""SageMaker's container contract, and the routes of its own front door, so that boto3 can be tried on a laptop."""

import struct
import zlib
from collections.abc import Mapping
from typing import Any

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description, Response, error_response
from sagemaker_hf_inference.core.schemas import Schema, array, either, one_or_many, record
from sagemaker_hf_inference.core.settings import MIB
from sagemaker_hf_inference.server.calls import Call, Reply, StreamedBody, json_response
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols import about
from sagemaker_hf_inference.server.protocols.invocations import GUESTS, invoke
from sagemaker_hf_inference.server.routes import MODEL_PREFIX, Route

_DEFAULT_PAYLOAD_MB, _MAX_MB_AT_ONCE = 6, 100
_EVENT_STREAM = "application/vnd.amazon.eventstream"
_STRING = 7  # the type of a header in that encoding


def _describe_invocations(model: Description, schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    """The task's own schemas. A step that a hook has taken over may read or write anything."""
    hooks = ", ".join(dict.fromkeys(hook for hook in model.steps.values() if hook != "default"))
    parameters = {"type": "object", "properties": model.facts.parameters or {}}
    guests = [one for one in GUESTS if one.suits(model) and (model.facts.has_chat_template or one.field != "messages")]
    bodies = _bodies(model, parameters, [schemas[one.body_type] for one in guests])
    answers = _answers(model, [schemas[one.answer_type] for one in guests])
    in_query = {"name": "parameters", "in": "query", "description": "If the body is a file", "schema": parameters}
    return {
        "summary": (model.task or "The script's own task") + (f", with {hooks}" if hooks else ""),
        "parameters": [in_query] if model.facts.medium and model.uses_defaults("preprocess") else [],
        "requestBody": {"required": True, "content": bodies},
        "responses": {"200": {"description": "The answer", "content": answers}},
    }


def _bodies(model: Description, parameters: Schema, others: list[Schema]) -> dict[str, Any]:
    task, facts = model.facts.schema, model.facts
    body: dict[str, Any] = {"schema": {}}
    if model.uses_defaults("preprocess", "predict"):
        ids = [one_or_many(record(input_ids=array(int)))] if model.tensors else []
        options = {"parameters": parameters} | ({"stream": bool} if model.streams else {})
        own = record(options, inputs=either(task.inputs, *ids))
        body["schema"] = either(own, *others) if others else own
    if (example := task.example) is not None:
        example = example.replace("[MASK]", facts.mask_token or "[MASK]") if model.task == "fill-mask" else example
        body["example"] = {"inputs": example} | ({"parameters": task.parameters} if task.parameters else {})
    if not model.uses_defaults("preprocess"):
        return {media_types.JSON: body, media_types.ANY: {}}
    files = {f"{facts.medium}/*": {"x-example-parameters": task.parameters}} if facts.medium else {}
    return {media_types.JSON: body, **files}


def _answers(model: Description, others: list[Schema]) -> dict[str, Any]:
    streams: dict[str, Any] = {media_types.EVENTS: {}} if model.streams else {}
    if not model.uses_defaults("postprocess"):
        return {media_types.ANY: {}, **streams}
    forms = [model.facts.schema.answer if model.uses_defaults("predict") else {}, *others]
    if outputs := model.tensors.get("outputs"):
        forms.append(one_or_many(record(**{name: array({}) for name in outputs})))
    file_type = model.facts.schema.file_type if model.uses_defaults("predict") else None
    return {media_types.JSON: {"schema": either(*forms)}, **streams} | ({file_type: {}} if file_type else {})


@Route("POST", "/invocations", "Predict", per_model=True, suits=lambda model: True, describe=_describe_invocations)
async def invocations(call: Call) -> Reply:
    """Give the model the request as it came, and the caller the answer as it comes."""
    return await _pass_on(call, call.find_model())


async def _pass_on(call: Call, model: ServedModel, *, with_query: bool = True) -> Reply:
    request = call.request(await call.body())
    request.query = request.query if with_query else ""
    call.release_body()
    return await call.while_connected(invoke(model, request))


invoke_model = Route("POST", f"{MODEL_PREFIX}/invoke", None)(invocations.handler)
ping = Route("GET POST", "/ping", "Whether requests can be answered", needs_key=False)(about.health.handler)


@Route("GET", "/execution-parameters", "What a batch job should do where its own settings are silent")
async def execution_parameters(call: Call) -> dict[str, Any]:
    model = call.registry.default_model()
    settings, payload = model.settings, model.settings.payload_megabytes
    if payload is None:
        payload = max(1, min(_DEFAULT_PAYLOAD_MB, settings.max_request_bytes // MIB))
    # A request of one record, such as an image, fills no batch by itself.
    each = settings.batch_size if settings.batch_strategy == "SINGLE_RECORD" else 1
    at_once = settings.concurrent_transforms or max(
        1, min(model.current.pool.sizing.workers * each, _MAX_MB_AT_ONCE // (payload or 1))
    )
    return {"MaxConcurrentTransforms": at_once, "BatchStrategy": settings.batch_strategy, "MaxPayloadInMB": payload}


@Route("POST", "/endpoints/{endpoint}/invocations", None)
async def invoke_endpoint(call: Call) -> Reply:
    registry, endpoint = call.registry, call.path_params["endpoint"]
    # A call for a stream has no TargetModel, so the endpoint's name may choose too.
    target = call.target_model or (endpoint if endpoint in registry.models and not registry.main_name else None)
    try:
        model = registry.named(target) if target else registry.default_model()
        answer = await _pass_on(call, model, with_query=False)  # as SageMaker passes none on
    except InferenceError as error:
        answer = error_response(error)
    return _model_error(answer) if isinstance(answer, Response) and answer.status >= 400 else answer


@Route("POST", "/endpoints/{endpoint}/invocations-response-stream", None)
async def invoke_endpoint_with_stream(call: Call) -> Reply:
    answer: Reply = await invoke_endpoint.handler(call)
    head = answer.head if isinstance(answer, StreamedBody) else answer
    if head.status >= 400 and isinstance(answer, StreamedBody):
        await answer.close()  # or it would keep its worker until the timeout
        return _model_error(head)
    if head.status >= 400:
        return answer
    headers = head.headers | {"x-amzn-sagemaker-content-type": head.headers["content-type"]}
    headers["content-type"] = _EVENT_STREAM
    if isinstance(answer, Response):
        return Response(200, _payload_part(answer.body), headers)
    parts = (_payload_part(chunk) async for chunk in answer.chunks)
    return StreamedBody(Response(head.status, b"", headers), parts, answer.close)


def _model_error(response: Response) -> Response:
    """A container's refusal as SageMaker's callers see it."""
    original = response.body.decode(errors="replace")
    message = f"The model answered {response.status}: {original}"
    reply = json_response({"Message": message, "OriginalStatusCode": response.status, "OriginalMessage": original}, 424)
    reply.headers["x-amzn-errortype"] = "ModelError"
    return reply


def _payload_part(payload: bytes) -> bytes:
    """One message of AWS's event stream encoding."""
    fields = {b":event-type": b"PayloadPart", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack("!BH", _STRING, len(v)) + v for name, v in fields.items()
    )
    prelude = struct.pack("!II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack("!I", zlib.crc32(message))
