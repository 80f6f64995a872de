"""Ask a model for the choices of a chat or completion call, side by side, and give what each step adds to them."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.messages import Description, Request, Response, Token, value_in
from sagemaker_hf_inference.server.calls import offload, require_answer
from sagemaker_hf_inference.server.models.deployment import Deployment
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols.invocations import (
    body_with,
    members_of,
    require_writer,
    task_of,
)
from sagemaker_hf_inference.server.protocols.tool_calls import CallFinder, ToolCall, Tools

# Only our own prediction knows these, by the names that a caller gave them.
_OUR_PARAMETERS = {
    "grammar": "response_format",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "sequence_bias": "logit_bias",
}
_TASKS_WITH_PICTURES = ("image-text-to-text", "any-to-any")


@dataclass
class CompletionCall:
    model: str
    is_chat: bool
    prompts: list[str]  # each as JSON
    each: int  # choices for a prompt
    options: dict[str, Any]
    tools: Tools | None
    has_logprobs: bool
    stream: bool
    with_usage: bool
    has_pictures: bool


@dataclass
class Delta:
    choice: int
    text: str
    tokens: list[Token] = field(default_factory=list)  # if their log probabilities are wanted
    finish_reason: str | None = None  # the last delta of a choice has this, and the rest
    prompt_tokens: int = 0
    new_tokens: int = 0
    calls: list[ToolCall] = field(default_factory=list)


Deltas = AsyncGenerator[Delta, None]


async def generate(model: ServedModel, empty: Request, call: CompletionCall) -> Deltas:
    """The deltas of all choices, from one version, as they come. `empty` has the headers to send."""
    with model.pinned() as deployment:
        _require_support(call, deployment.description)
        choices, count = _Choices(model, deployment, empty, call), len(call.prompts) * call.each
        arrived: asyncio.Queue[Delta | Exception] = asyncio.Queue(1)

        async def work_on(remaining: Iterator[int]) -> None:
            try:
                for choice in remaining:
                    async with aclosing(choices.deltas_of(choice)) as deltas:
                        async for delta in deltas:
                            await arrived.put(delta)
            except Exception as error:
                await arrived.put(error)

        settings, remaining = deployment.settings, iter(range(count))
        at_once = min(count, settings.batch_size, max(settings.queue_size // 4, 1))
        workers = [asyncio.create_task(work_on(remaining)) for _ in range(at_once)]
        try:
            while count:
                if isinstance(delta := await arrived.get(), Exception):
                    raise delta
                count -= delta.finish_reason is not None
                yield delta
        finally:
            for worker in workers:
                worker.cancel()


def _require_support(call: CompletionCall, description: Description | None) -> None:
    require_writer(description)
    if call.has_pictures and task_of(description) not in _TASKS_WITH_PICTURES:
        raise InferenceError("This model reads only text. Leave out the pictures, or serve one for image-text-to-text.")
    is_used = {"tools": bool(call.tools), **{name: own in call.options for own, name in _OUR_PARAMETERS.items()}}
    ours = [name for name, value in (is_used | {"logprobs": call.has_logprobs}).items() if value]
    if ours and not (description and description.reads_parameters):
        raise InferenceError(f'"{ours[0]}" needs the default prediction on a stock PyTorch pipeline. Leave it out.')
    if call.has_logprobs and description and description.lacks_scores:
        raise InferenceError('The chip draws this model\'s tokens, and gives no scores. Leave out "logprobs".')
    if call.has_logprobs and not (description and description.streams):
        raise InferenceError(
            '"logprobs" needs a postprocess_fn that passes tokens on, and says so by CHAT_HOOKS = True.'
        )


class _Choices:
    def __init__(self, model: ServedModel, deployment: Deployment, empty: Request, call: CompletionCall) -> None:
        self._model, self._version, self._call = model, deployment.version, call
        self._budget, self._options = Budget(deployment.settings), call.options
        # Other hooks expect a whole prediction.
        self._streams = bool(deployment.description and deployment.description.streams)
        if not self._streams and task_of(deployment.description) == "text-generation":
            self._options = self._options | {"return_full_text": False}
        self._reads_pictures = task_of(deployment.description) in _TASKS_WITH_PICTURES
        self._empty = replace(
            empty,
            parts=len(call.prompts) * call.each,
            wants_whole=not self._streams,
            wants_tokens=True,
            fills_context=call.is_chat,
        )

    async def deltas_of(self, choice: int) -> Deltas:
        tools = self._call.tools
        async with aclosing(self._with_calls(choice, tools)) as deltas:
            async for delta in deltas:
                if tools and not tools.is_required:
                    await self._make_strict(delta, tools)
                yield delta

    async def _make_strict(self, delta: Delta, tools: Tools) -> None:
        """Have calls written again under their schemas if one is strict, as the model chose them under none."""
        names = [one.name for one in delta.calls]
        if any(tools.allowed[name].get("strict") for name in names) and "grammar" not in self._options:
            async with aclosing(self._with_calls(delta.choice, tools.forcing(*names))) as deltas:
                last = [one async for one in deltas][-1]
            delta.calls, delta.finish_reason = last.calls, last.finish_reason
            delta.new_tokens += last.new_tokens

    async def _with_calls(self, choice: int, tools: Tools | None) -> Deltas:
        options = self._options | (tools.options(self._options.get("grammar")) if tools else {})
        finder = CallFinder(tools) if tools else None
        async with aclosing(self._texts(choice, options)) as deltas:
            async for delta in deltas:
                delta.text = finder.release(delta.text) if finder else delta.text
                if finder and delta.finish_reason:
                    rest, delta.calls = finder.finish()
                    delta.text += rest
                    delta.finish_reason = "tool_calls" if delta.calls else delta.finish_reason
                if delta.text or delta.tokens or delta.finish_reason:
                    yield delta

    async def _texts(self, choice: int, options: dict[str, Any]) -> Deltas:
        own = options | ({"seed": (options["seed"] + choice) % 2**64} if "seed" in options else {})
        own = _for_pictures(own) if self._reads_pictures else own
        body = body_with(self._call.prompts[choice // self._call.each], members_of(own), stream=self._streams)
        answer = await self._model.answer(replace(self._empty, body=body), self._version)
        stops = _Stops(options.get("stop", []))
        if isinstance(answer, Response):
            require_answer(answer)
            self._budget.add(answer.usage.spent)
            text = await offload(len(answer.body), _text_in, answer.body, self._model.name)
            usage = answer.usage.generation
            released = stops.release(text, is_last=True)
            reason = "length" if released == text and usage.new_tokens == options.get("max_new_tokens") else "stop"
            yield Delta(choice, released, [], reason, usage.prompt_tokens, usage.new_tokens)
            return
        with closing(answer):
            self._budget.add(answer.head.usage.spent)
            async for token in answer:
                if not isinstance(token, Token):
                    raise InferenceError(f"{self._model.name} streams something else than tokens.", 500)
                delta = Delta(choice, stops.release(token.text, is_last=token.finish is not None))
                delta.tokens = [token] if self._call.has_logprobs and not token.special else []
                if token.finish:
                    delta.finish_reason = "length" if token.finish.reason == "length" else "stop"
                    delta.prompt_tokens, delta.new_tokens = token.finish.prompt_tokens, token.index
                yield delta
                if token.finish:
                    return
        raise InferenceError("The stream ended before its last token.", 500)


def _for_pictures(options: dict[str, Any]) -> dict[str, Any]:
    """The options as the pipelines with pictures take them. A stop text is cut off only afterwards."""
    if "seed" in options and options.get("do_sample") is not False:
        raise InferenceError('A model that reads pictures takes no "seed". Leave it out, or set "temperature" to 0.')
    return {"generate_kwargs": {name: value for name, value in options.items() if name not in ("stop", "seed")}}


def _text_in(body: bytes, model: str) -> str:
    prediction = value_in(body)
    while not isinstance(prediction, str):
        if isinstance(prediction, list) and prediction:
            prediction = prediction[-1]
        elif isinstance(prediction, dict) and (
            keys := [key for key in prediction if key.endswith(("_text", "content"))]
        ):
            prediction = prediction[keys[-1]]
        else:
            raise InferenceError(f"{model} does not write text. Serve a text-generation model for this route.")
    return prediction


class _Stops:
    """Removes the stop text, as OpenAI does. Whatever might be the start of one is held back."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""

    def release(self, text: str, *, is_last: bool) -> str:
        text = self._held + text
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if not is_last:
            starts += [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)]
        end = min(starts, default=len(text))
        self._held = text[end:]
        return text[:end]
