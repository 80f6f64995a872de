"""The choices of one of OpenAI's calls: a request to the model for each, and their deltas as they come."""

import asyncio
import dataclasses
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Protocol

from msgspec.structs import replace

from sagemaker_hf_inference.codecs import media_types
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Delta, GenerationRequest, Token, ToolCall, pack, read_deltas
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.messages import Request, Response
from sagemaker_hf_inference.generation.history import CALL_ID_LENGTH
from sagemaker_hf_inference.generation.tools import Tools
from sagemaker_hf_inference.server.calls import Reply, StreamedBody, require_answer
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version

_Deltas = AsyncGenerator[Delta, None]
Indexed = AsyncGenerator[tuple[int, Delta], None]  # each with the index of its choice


@dataclasses.dataclass
class Asked:
    """A call, checked. Its prompts are packed, as they may be large and come from a helper process."""

    model: str
    prompts: list[bytes]
    each: int  # choices for a prompt
    request: GenerationRequest
    stream: bool
    with_usage: bool
    with_reasoning: bool
    tools: Tools | None = None

    def packed(self, index: int, tools: Tools | None) -> bytes:
        """The request for one choice."""
        request = tools.added_to(self.request) if tools else self.request
        seed = None if request.sampling.seed is None else (request.sampling.seed + index) % 2**64
        rest = pack(replace(request, sampling=replace(request.sampling, seed=seed)))
        return b'{"prompt": ' + self.prompts[index // self.each] + b", " + rest.removeprefix(b"{")


class Writer(Protocol):
    async def whole(self, deltas: Indexed) -> bytes: ...

    def events(self, first: tuple[int, Delta], rest: Indexed) -> AsyncIterator[bytes]: ...


async def reply(model: ServedModel, empty: Request, asked: Asked, writer: Writer) -> Reply:
    """`empty` has the headers to send."""
    deltas = _all_choices(model, empty, asked)
    if not asked.stream:
        return Response(200, await writer.whole(deltas), {"content-type": media_types.JSON})
    first = await anext(deltas)  # so that a refusal still gets its status
    head = Response(200, b"", {"content-type": media_types.EVENTS})
    return StreamedBody(head, writer.events(first, deltas), deltas.aclose)


async def _all_choices(model: ServedModel, empty: Request, asked: Asked) -> Indexed:
    """The deltas of all choices, from one version, as they come."""
    with model.pinned() as deployment:
        count = len(asked.prompts) * asked.each
        empty = replace(empty, parts=count, is_generation=True, adapters=model.adapters.table)
        ask = partial(_ask, model, deployment.version, empty, Budget(deployment.settings))
        arrived: asyncio.Queue[tuple[int, Delta] | Exception] = asyncio.Queue(1)

        async def work_on(remaining: Iterator[int]) -> None:
            try:
                for index in remaining:
                    async with aclosing(_one_choice(ask, asked, index)) as deltas:
                        async for delta in deltas:
                            await arrived.put((index, delta))
            except Exception as error:
                await arrived.put(error)

        settings, remaining = deployment.settings, iter(range(count))
        at_once = min(count, settings.batch_size, max(settings.queue_size // 4, 1))
        workers = [asyncio.create_task(work_on(remaining)) for _ in range(at_once)]
        try:
            while count:
                if isinstance(latest := await arrived.get(), Exception):
                    raise latest
                count -= latest[1].finish is not None
                yield latest
        finally:
            for worker in workers:
                worker.cancel()


async def _one_choice(ask: Callable[[bytes], _Deltas], asked: Asked, index: int) -> _Deltas:
    """Calls that may be to a strict function are held back, as they may have to be written again under its schema."""
    tools, held = asked.tools, list[ToolCall]()
    may_repeat = tools and tools.may_repeat and not asked.request.sampling.grammar
    async with aclosing(ask(asked.packed(index, tools))) as deltas:
        async for delta in deltas:
            if tools and may_repeat:
                held += delta.tool_calls
                delta.tool_calls = held if delta.finish else []
                if delta.finish and (strict := tools.to_repeat(Delta.joined([delta]).tool_calls)):
                    to_the_end = replace(asked.request, ignore_eos=None, stop_token_ids=None)  # of the schema
                    packed = dataclasses.replace(asked, request=to_the_end).packed(index, strict)
                    again = Delta.joined([one async for one in ask(packed)])
                    assert again.finish
                    again.finish.new_tokens += delta.finish.new_tokens
                    again.finish.reasoning_tokens += delta.finish.reasoning_tokens
                    delta.tool_calls, delta.finish = again.tool_calls, again.finish
            delta.reasoning = delta.reasoning if asked.with_reasoning else ""
            delta.tokens = [] if asked.request.logprobs is None else delta.tokens
            if not delta.is_empty():  # as it is while a hook holds text back
                yield delta


async def _ask(model: ServedModel, version: Version, empty: Request, budget: Budget, body: bytes) -> _Deltas:
    """Each choice of a call is a request of its own. They share one budget."""
    answer = await model.answer(replace(empty, body=body), version)
    if isinstance(answer, Response):
        require_answer(answer)
        budget.add(answer.usage.spent)
        yield Delta.joined(read_deltas(answer.body))
        return
    with closing(answer):
        require_answer(answer.head)
        budget.add(answer.head.usage.spent)
        async for piece in answer:
            for delta in read_deltas(piece):
                yield delta
                if delta.finish:
                    return
    raise InferenceError("The stream ended before its last token.", 500)


def new_call_id() -> str:
    return uuid.uuid4().hex[:CALL_ID_LENGTH]


def chat_logprobs(delta: Delta) -> list[dict[str, Any]]:
    def about(token: Token) -> dict[str, Any]:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}

    return [about(one) | {"top_logprobs": list(map(about, one.top))} for one in delta.tokens if not one.special]
