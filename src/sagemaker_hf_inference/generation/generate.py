"""Run a call of `generate` on the first of a model's generators that honours all of it, or else on the original."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.core.coroutines import Coro, Future
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import GenerationRequest
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.messages import EngineUse, GenerationUsage
from sagemaker_hf_inference.engines.adapters import selection
from sagemaker_hf_inference.engines.adapters.lora import Lora
from sagemaker_hf_inference.engines.discovery import writes_text
from sagemaker_hf_inference.engines.stock import has_own_method
from sagemaker_hf_inference.engines.substitutes import Substitute, note_use, report_change
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.generators.base import Generator, Resources, Sequence
from sagemaker_hf_inference.generation.generators.stepwise import Randomness, StepwiseGenerator, WholeCall, option_of
from sagemaker_hf_inference.generation.grammar import Constraint
from sagemaker_hf_inference.generation.output import OutputProcessor
from sagemaker_hf_inference.generation.resolve import ResolvedCall, is_pausable, resolve

logger = logging.getLogger(__name__)

ATTRIBUTE = "_sagemaker_hf_generators"  # of a model

# For the patches of `generate`. They are context variables, as a pipeline may stand between a task and that call.
is_direct = ContextVar("is_direct", default=False)  # the call has been checked, and offered to the generators
listener: "ContextVar[Listener | None]" = ContextVar("listener", default=None)


@dataclass(frozen=True)
class Listener:
    """The request that a call of `generate` answers."""

    request: GenerationRequest
    chat: ChatFormat
    output: OutputProcessor | None = None  # gets each token as it comes, if the call has one sequence


@dataclass
class GenerateCall:
    """One call of a model's `generate`, by a task of ours or by a script."""

    generate: Callable[..., Any]  # the model's own
    kwargs: dict[str, Any]
    usage: GenerationUsage = field(default_factory=GenerationUsage)
    request: GenerationRequest | None = None  # as in `Listener`. A script's own call has neither
    output: OutputProcessor | None = None
    may_overlap: bool = False  # other requests run while this one waits
    has_shown_tokens: bool = False
    adapter: Lora | None = None

    @property
    def seed(self) -> int | None:
        return self.request.sampling.seed if self.request else None

    @property
    def logprobs(self) -> int | None:
        return self.request.logprobs if self.request and self.output else None


class Generators(Substitute):
    """A model's generators, best first. With none, every call runs on the original."""

    def __init__(self, model: Any, ready: list[Generator], stepwise: StepwiseGenerator | None = None) -> None:
        """`stepwise` is there if the model's calls may overlap."""
        import torch

        super().__init__(model, "`generate`")
        self.seed_at_load = torch.initial_seed()
        self.ready, self.stepwise = ready, stepwise
        self.open_fallback: Callable[[], Generator | None] | None = None  # at the first call that the others refuse

    @property
    def preferred(self) -> Generator | None:
        return self.ready[0] if self.ready else self.stepwise

    def generate(self, call: GenerateCall) -> Coro[Any]:
        """What `generate` would return. Closing the coroutine frees the call's place."""
        if call.output and is_transformers_before(4, 28):
            raise InferenceError("transformers before 4.28 can neither stream tokens nor list them. Pin a later one.")
        call.adapter = selection.current().adapter_on(self.model)
        for processor in call.kwargs.get("logits_processor") or ():
            if isinstance(processor, Constraint):
                yield from processor.until_compiled()
        ids = call.kwargs.get("input_ids", call.kwargs.get("inputs"))
        if call.output and ids is not None:
            call.output.start(ids[0].tolist())
        if not (self.preferred and self._may_answer(call)):
            return (yield from self._on_original(call, None))
        resolved = resolve(self.model, call.generate, call.kwargs)
        output = (yield from self._on_generator(call, resolved)) if resolved else None
        if output is None:
            note_use(self.on_original(None if self.preferred.name == "torch" else f"{self} does not honour the call"))
            output = yield from self._on_original(call, self.stepwise)
        if call.may_overlap and not self.is_current():  # another request has changed the model meanwhile
            report_change()
        return output

    def _may_answer(self, call: GenerateCall) -> bool:
        """Whether a script has left the model, and torch, so that a generator computes what `generate` would."""
        import torch

        from sagemaker_hf_inference.engines import watch

        if not self.is_current():
            report_change()
            return False
        # torch's own seed has more than 32 bits. A script that sets one expects the very text that `generate` makes.
        is_seeded = torch.initial_seed() < 2**32 or torch.initial_seed() != self.seed_at_load
        if not watch.in_plain_mode():
            self.note_original(watch.IN_A_MODE)
        elif has_own_method(self.model):  # as peft's prompt tuning has during a call
            self.note_original("a method of the model has been replaced")
        elif is_seeded and not call.request and option_of(self.model, call.kwargs, "do_sample"):
            self.note_original("the script has seeded torch")
        else:
            return True
        return False

    def _candidates(self, call: GenerateCall) -> Iterator[Generator]:
        if not (self.stepwise and call.may_overlap):
            yield from (one for one in self.ready if not one.only_for_overlap)
            return
        yield from self.ready
        open_fallback, self.open_fallback = self.open_fallback, None
        if open_fallback and (fallback := open_fallback()):
            self.ready.append(fallback)
            yield fallback
        yield self.stepwise

    def _on_generator(self, call: GenerateCall, resolved: ResolvedCall) -> Coro[Any]:
        """The output, or None if no generator takes the call, or if one fails before anyone has seen a token."""
        params = resolved.seqs[0].params
        for generator in self._candidates(call):
            for row, seq in enumerate(resolved.seqs):
                seq.logprobs, seq.stream, seq.adapter = call.logprobs, call.output is not None, call.adapter
                seq.params = replace(
                    params, seed=call.seed + row if params.do_sample and call.seed is not None else None
                )
                room = generator.cache_tokens - len(seq.prompt)
                if call.request and call.request.fills_context and seq.source is None and room > 0:
                    seq.params.max_new_tokens = min(room, params.max_new_tokens)
            if all(map(generator.accepts, resolved.seqs)):
                is_second = generator.name != (self.preferred or generator).name
                note = f"{self} does not honour the call" if is_second else None
                note_use(EngineUse(generator.name, generator.precision, note))
                try:
                    with running(generator, resolved.seqs, call.usage):
                        return (yield from _follow(call, resolved, generator))
                except Exception as error:
                    is_generators = any(error is seq.error for seq in resolved.seqs)
                    if call.has_shown_tokens or params.has_state or not is_generators:
                        raise
                    logger.warning("A call is repeated on `generate`, as %s failed: %r", generator, error)
                    return None
        return None

    def _on_original(self, call: GenerateCall, shared: StepwiseGenerator | None) -> Coro[Any]:
        """Run `generate` itself: a step at a time if anyone gains by that, and if it then calls no script."""
        if not (call.output or (shared and call.may_overlap and is_pausable(self.model, call.kwargs))):
            with Randomness(call.seed, self.model.device).in_use():
                return call.generate(**call.kwargs)
        generator = shared or StepwiseGenerator(self.model, Resources(threads=1, cache_tokens=1, batch_size=1))
        seq = WholeCall(logprobs=call.logprobs, adapter=call.adapter, generate=call.generate, kwargs=call.kwargs)
        seq.params.seed = call.seed
        with running(generator, [seq], call.usage):
            count = 0
            while call.output and (yield from _has_token(generator, seq, count)):
                call.output.add(seq.tokens[count])
                count += 1
            yield from until_done(generator, [seq])
        return seq.output

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as None, since these generators run on the first model's weights."""
        return type(None), ()

    def __str__(self) -> str:
        return str(self.preferred)


def generators_of(model: Any) -> Generators | None:
    return vars(model).get(ATTRIBUTE)


@contextmanager
def setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def has_stock_generate(model: Any) -> bool:
    """Whether `generate` is transformers' own. A model with another, or a wrapper of one, must be called as it is."""
    return getattr(model.generate, "__qualname__", "") == "GenerationMixin.generate" and writes_text(model)


def unpatched_generate(model: Any, **kwargs: Any) -> Any:
    with setting(is_direct, True):
        return model.generate(**kwargs)


@contextmanager
def running(generator: Generator, seqs: list[Sequence], usage: GenerationUsage) -> Iterator[None]:
    """Have sequences run for as long as their caller waits, and count their tokens."""
    for seq in seqs:
        generator.add(seq)
    try:
        yield
    finally:
        for seq in seqs:
            generator.cancel(seq)
            usage.add(GenerationUsage(0, len(seq.tokens), seq.first_token_at))
            if seq.first_token_at and seq.last_token_at:
                usage.gaps += len(seq.tokens) - 1
                usage.gap_seconds += seq.last_token_at - seq.first_token_at


def until_done(generator: Generator, seqs: list[Sequence]) -> Coro[None]:
    """Wait for all the sequences, and raise the first one's error."""
    yield from _until(generator, lambda: all(seq.is_done for seq in seqs))
    if error := next((seq.error for seq in seqs if seq.error), None):
        raise error


def _until(generator: Generator, condition: Callable[[], bool]) -> Coro[None]:
    while not condition():
        yield Future(condition, (generator.step,))


def _has_token(generator: Generator, seq: Sequence, index: int) -> Coro[bool]:
    """Wait until a sequence has the token at `index`, or has ended without it."""
    yield from _until(generator, lambda: len(seq.tokens) > index or seq.is_done)
    if len(seq.tokens) <= index and seq.error:
        raise seq.error
    return len(seq.tokens) > index


def _follow(call: GenerateCall, resolved: ResolvedCall, generator: Generator) -> Coro[Any]:
    """Put the sequences' tokens together as `generate` would, with its streamer and its stopping criteria."""
    import torch
    from transformers import StoppingCriteriaList

    seqs, ids, streamer = resolved.seqs, resolved.input_ids, call.kwargs.get("streamer")
    is_watched = streamer is not None or bool(resolved.criteria or call.output)
    if not is_watched:
        yield from until_done(generator, seqs)
    if streamer is not None:
        call.has_shown_tokens = True
        streamer.put(ids.cpu())
    steps: list[list[int | None]] = []
    stopped: set[int] = set()  # the rows that a criterion has ended
    while True:
        tokens = {}
        for row, seq in enumerate(seqs):
            if row not in stopped and (yield from _has_token(generator, seq, len(steps))):
                tokens[row] = seq.tokens[len(steps)]
        if not tokens:
            break
        steps.append([tokens[row].id if row in tokens else resolved.pad_id for row in range(len(seqs))])
        call.has_shown_tokens = is_watched
        if call.output:
            call.output.add(tokens[0])
        if streamer is not None:
            streamer.put(torch.tensor(steps[-1]))
        if resolved.criteria:
            ids = torch.cat([ids, ids.new_tensor(steps[-1])[:, None]], -1)
            for row in StoppingCriteriaList(resolved.criteria)(ids, None).nonzero().flatten().tolist():
                stopped.add(row)
                generator.cancel(seqs[row])
    if streamer is not None:
        streamer.end()
    return torch.cat([resolved.input_ids, resolved.input_ids.new_tensor(steps).T], -1).long()
