"""A typed request to generate, where hooks stand in its way: they get plain values, and their answer becomes deltas."""

import json
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from sagemaker_hf_inference.codecs.json_format import read_json
from sagemaker_hf_inference.core.coroutines import READY, Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import (
    Delta,
    Finish,
    FinishReason,
    GenerationRequest,
    Thinking,
    Token,
    write_delta,
)
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Description, value_in
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.output import TokenStream
from sagemaker_hf_inference.generation.parsing import TextParser
from sagemaker_hf_inference.generation.prompt import protocol_defaults
from sagemaker_hf_inference.handler.hooks import Hooks
from sagemaker_hf_inference.handler.request import Body, RequestState
from sagemaker_hf_inference.patches.guards.neuron import samples_on_device
from sagemaker_hf_inference.tasks.base import Task
from sagemaker_hf_inference.tasks.generation import Generation
from sagemaker_hf_inference.tasks.spec import spec_named

_TASKS_WITH_PICTURES = ("image-text-to-text", "any-to-any")


def accept(state: RequestState, description: Description, hooks: Hooks, task: Task) -> None:
    """Read a request. If it cannot reach the task as it is, its body becomes the one that hooks are written for."""
    state.generation = convert(read_json(state.request.body.decode(), state.settings), GenerationRequest)
    _require_support(state.generation, description, hooks, task)
    if not description.takes_requests:
        is_ours = task.name in _TASKS_WITH_PICTURES and task.known_parameters is not None and not hooks.own_prediction
        defaults = protocol_defaults(state.generation, task.model) if is_ours else {}
        state.request.body, state.request.is_generation = _plain_body(state.generation, description, defaults), False


def _require_support(request: GenerationRequest, description: Description, hooks: Hooks, task: Task) -> None:
    """Refuse what only our own prediction would honour, by the names that OpenAI has for it."""
    if (spec := spec_named(task.name)) and not spec.writes_text and not (hooks.preprocess or hooks.own_prediction):
        raise InferenceError(
            f"This route needs a model that writes text, and the task is {task.name}. Use /invocations."
        )
    if not request.wants_deltas:
        return
    sampling = request.sampling
    has_pictures = isinstance(request.prompt, list) and isinstance(request.prompt[0]["content"], list)
    if has_pictures and task.name not in _TASKS_WITH_PICTURES:
        raise InferenceError("This model reads only text. Leave out the pictures, or serve one for image-text-to-text.")
    if task.name in _TASKS_WITH_PICTURES and sampling.seed is not None and sampling.do_sample is not False:
        raise InferenceError('A model that reads pictures takes no "seed". Leave it out, or set "temperature" to 0.')
    if request.stop and request.stop_after and not description.takes_requests:
        raise InferenceError('With this model\'s hooks, "stop" cannot wait for "min_tokens". Leave out one of them.')
    asked = {
        "tools": request.tool_choice,
        "response_format": sampling.grammar,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": sampling.sequence_bias,
        "logprobs": request.logprobs is not None,
        "reasoning_effort": (request.chat_template_kwargs or {}).get("reasoning_effort"),
        **request.own_options(),
    }
    if not (name := next((name for name, value in asked.items() if value), None)):
        return
    if hooks.own_prediction or not (isinstance(task, Generation) and task.takes_requests):
        raise InferenceError(f'"{name}" needs the default prediction on a stock PyTorch pipeline. Leave it out.')
    if asked["logprobs"] and samples_on_device(task.model.model):
        raise InferenceError('The chip draws this model\'s tokens, and gives no scores. Leave out "logprobs".')
    if asked["logprobs"] and not description.streams:
        raise InferenceError(
            '"logprobs" needs a postprocess_fn that passes tokens on, and says so by CHAT_HOOKS = True.'
        )


def _plain_body(request: GenerationRequest, description: Description, defaults: dict[str, Any]) -> bytes:
    parameters, stream = request.parameters(), request.stream
    if request.wants_deltas:
        stream = description.streams  # other hooks expect a whole prediction
        if description.task in _TASKS_WITH_PICTURES:  # whose stop texts are cut off only afterwards
            outer = {k: parameters.pop(k) for k in ["continue_final_message"] if k in parameters}
            outer |= {"return_full_text": False} if outer.get("continue_final_message") else {}  # only the new text
            inner = {k: v for k, v in parameters.items() if k not in ("stop", "seed")}
            parameters = outer | {"generate_kwargs": defaults | inner}
        elif description.task == "text-generation" and not stream:
            parameters["return_full_text"] = False
    optional = {"parameters": parameters, "stream": stream}
    return json.dumps({"inputs": request.prompt} | {name: value for name, value in optional.items() if value}).encode()


def without_parameters(request: GenerationRequest, hooks: Hooks) -> GenerationRequest:
    """What a task still needs of a request whose prompt and parameters it gets through the hooks."""
    inner = GenerationRequest(defaults=request.defaults, is_turn=request.is_turn, fills_context=request.fills_context)
    if hooks.postprocess:  # which gets the usual events, and whose own are then parsed
        return inner
    return replace(
        inner,
        logprobs=request.logprobs,
        wants_deltas=request.wants_deltas,
        include_stop=request.include_stop,
        tool_choice=request.tool_choice,
    )


def _parser_for(request: GenerationRequest, task: Task) -> TextParser:
    """For a text that has been through hooks. If its prompt opened the reasoning, the text begins with that mark."""
    chat = task.chat_format if isinstance(task, Generation) and task.is_stock else ChatFormat()
    return TextParser(request, chat, chat.thinking_marks and Thinking(*chat.thinking_marks, is_open=False))


class _EventToken(msgspec.Struct):
    text: str
    id: int = 0
    logprob: float | None = 0
    special: bool = False


class _Details(msgspec.Struct):
    finish_reason: FinishReason = "stop_sequence"


class _Event(msgspec.Struct):
    token: _EventToken
    top_tokens: list[Token] = []
    details: _Details | None = None


def filtered(body: Body, source: TokenStream, state: RequestState, task: Task) -> TokenStream:
    """The stream that a postprocess_fn has made of `source`. Nothing that the hook took out gets by."""
    assert state.generation
    parts = iter([body.decode(errors="replace")]) if isinstance(body, bytes) else body
    parser = _parser_for(state.generation, task)
    return TokenStream(_deltas_in(parts, source, state, parser), as_deltas=state.generation.wants_deltas)


def _deltas_in(
    parts: Iterator[Any], source: TokenStream, state: RequestState, parser: TextParser
) -> Generator[Delta | Future, None, None]:
    last = None
    try:
        for part in parts:
            if isinstance(part, Future):  # an async hook waits
                yield part
                continue
            event = _read_event(part)
            if last:  # the hook had held text back
                last.token.text += event.token.text
            elif event.details:
                last = event
            else:
                yield parser.parse(_delta_of(event))
    finally:
        getattr(parts, "close", lambda: None)()
        source.close()
    reason = last.details.finish_reason if last and last.details else source.finish and source.finish.reason
    usage = state.usage.generation
    delta = _delta_of(last or _Event(_EventToken("", special=True)))
    yield parser.parse(replace(delta, finish=Finish(reason or "stop_sequence", usage.prompt_tokens, usage.new_tokens)))


def _read_event(part: Any) -> _Event:
    try:
        return _Event(_EventToken(part)) if isinstance(part, str) else msgspec.convert(part, _Event)
    except msgspec.ValidationError as error:
        raise InferenceError(f"postprocess_fn must yield a stream's events, or texts: {error}.", 500) from None


def _delta_of(event: _Event) -> Delta:
    about, text = event.token, _encodable(event.token.text)
    return Delta(text, [Token(about.id, about.logprob, event.top_tokens, text, about.special)])


def as_one_delta(
    body: Body, encode: Callable[[Any], bytes], state: RequestState, task: Task
) -> Generator[bytes | Future, None, None]:
    """The text in an answer that a hook or another kind of pipeline has written, once all of that is there."""
    assert state.generation
    whole, usage = bytearray(), state.usage.generation
    try:
        for chunk in [body] if isinstance(body, bytes) else body:
            whole += b"" if isinstance(chunk, Future) else encode(chunk)
            Limit.ANSWER_BYTES.check(len(whole), state.settings)
            yield chunk if isinstance(chunk, Future) else READY
    finally:
        getattr(body, "close", lambda: None)()
    is_cut = usage.new_tokens == state.generation.parameters().get("max_new_tokens")
    finish = Finish("length" if is_cut else "eos_token", usage.prompt_tokens, usage.new_tokens)
    yield write_delta(_parser_for(state.generation, task).parse(Delta(_text_in(value_in(bytes(whole))), finish=finish)))


def _text_in(prediction: Any) -> str:
    while not isinstance(prediction, str):
        keys = [key for key in prediction if key.endswith(("_text", "content"))] if isinstance(prediction, dict) else []
        if not (keys or (isinstance(prediction, list) and prediction)):
            raise InferenceError("This model does not write text. Serve a text-generation model for this route.")
        prediction = prediction[keys[-1] if keys else -1]
    return _encodable(prediction)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
