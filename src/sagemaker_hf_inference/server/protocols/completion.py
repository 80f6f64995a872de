"""From OpenAI's options to a generation request, and from its answer to the text that each step adds."""

from collections.abc import AsyncGenerator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.checks import STOP_TEXTS
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.limits import Budget
from sagemaker_hf_inference.messages import Request, Response, Token, value_in
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.offload import offload
from sagemaker_hf_inference.server.protocols.fields import whole_number
from sagemaker_hf_inference.server.protocols.invocations import body_with, members_of, require_answer, task_of

# Ignoring one of these would give another answer than the caller asked for.
_UNSUPPORTED = (
    "tools",
    "functions",
    "logprobs",
    "logit_bias",
    "frequency_penalty",
    "presence_penalty",
    "echo",
    "suffix",
)
_COMPLETION_TOKENS = 16  # OpenAI's default


@dataclass
class Delta:
    choice: int
    text: str
    finish_reason: str | None = None  # the last delta of a choice has this, and the counts
    prompt_tokens: int = 0
    new_tokens: int = 0


Deltas = AsyncGenerator[Delta, None]


def messages_in(call: dict[str, Any]) -> list[dict[str, str]]:
    def text_of(content: Any) -> str:
        return content if isinstance(content, str) else "".join(part["text"] for part in content)

    try:
        roles = [{"developer": "system"}.get(message["role"], message["role"]) for message in call["messages"]]
        chat = [
            {"role": role, "content": text_of(one["content"])}
            for role, one in zip(roles, call["messages"], strict=True)
        ]
    except (KeyError, TypeError):
        chat = []
    if not chat:
        raise InferenceError('"messages" must be a list of {"role", "content"}, with only text as content.')
    return chat


def options_in(call: dict[str, Any], *, is_chat: bool) -> dict[str, Any]:
    refused = [name for name in _UNSUPPORTED if call.get(name)]
    if refused := refused or ["response_format"] * (call.get("response_format") not in (None, {"type": "text"})):
        raise InferenceError(f'"{refused[0]}" is not supported. Leave it out.')
    options: dict[str, Any] = {
        name: call[name] for name in ("temperature", "top_p", "seed") if call.get(name) is not None
    }
    if not all(type(value) in (int, float) and 0 <= value < 2**64 for value in options.values()):
        raise InferenceError('"temperature", "top_p" and "seed" must be numbers from 0 up.')
    sampling: dict[str, Any] = {name: float(options.pop(name)) for name in ("temperature", "top_p") if name in options}
    if sampling:
        options |= {"do_sample": True, **sampling} if all(sampling.values()) else {"do_sample": False}
    length = next((name for name in ("max_completion_tokens", "max_tokens") if call.get(name) is not None), None)
    if length or not is_chat:
        options["max_new_tokens"] = whole_number(call, length or "max_tokens", _COMPLETION_TOKENS, lowest=1)
    stops = [call["stop"]] if isinstance(call.get("stop"), str) else call.get("stop") or []
    STOP_TEXTS.check("stop", stops)
    return options | ({"stop": stops} if stops else {})


async def generate(model: ServedModel, empty: Request, prompts: list[str], options: dict[str, Any]) -> Deltas:
    """The text for each prompt in turn, from one version. Prompts are JSON, and `empty` has the headers to send."""
    with model.pinned() as deployment:
        budget = Budget(deployment.settings)
        # Hooks expect a whole prediction, and say nothing of tokens.
        streams = bool(deployment.description and deployment.description.streams)
        if not streams and task_of(deployment.description) == "text-generation":
            options = options | {"return_full_text": False}
        for choice, prompt in enumerate(prompts):
            own = options | ({"seed": options["seed"] + choice} if "seed" in options else {})
            body = body_with(prompt, members_of(own), stream=streams)
            request = replace(empty, body=body, parts=len(prompts), wants_whole=not streams)
            answer, stops = await model.answer(request, deployment.version), _Stops(options.get("stop", []))
            if isinstance(answer, Response):
                require_answer(answer)
                budget.add(answer.usage.spent)
                text = await offload(len(answer.body), _text_in, answer.body, model.name)
                yield Delta(choice, stops.release(text, is_last=True), "stop")
                continue
            with closing(answer):
                budget.add(answer.head.usage.spent)
                async for token in answer:
                    if not isinstance(token, Token):
                        raise InferenceError(f"{model.name} streams something else than tokens.", 500)
                    text = stops.release(token.text, is_last=token.finish is not None)
                    if token.finish:
                        reason = "length" if token.finish.reason == "length" else "stop"
                        yield Delta(choice, text, reason, token.finish.prompt_tokens, token.index)
                    elif text:
                        yield Delta(choice, text)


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
