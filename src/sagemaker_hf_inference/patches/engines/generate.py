"""Put generators in the place of a model's `generate`. A call that none can honour runs on the original."""

import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from sagemaker_hf_inference.core.coroutines import Future, block_on, can_suspend
from sagemaker_hf_inference.core.messages import EngineUse, GenerationUsage
from sagemaker_hf_inference.engines import sharing
from sagemaker_hf_inference.generation.generators.base import Failed, Finished, Generator, Job, NewToken, Resources
from sagemaker_hf_inference.generation.generators.stepwise import Randomness, StepwiseGenerator, option_of
from sagemaker_hf_inference.patches.engines import record
from sagemaker_hf_inference.patches.engines.code import has_own_method
from sagemaker_hf_inference.patches.engines.plans import Plan, is_pausable, plan_of
from sagemaker_hf_inference.patches.engines.substitute import Substitute
from sagemaker_hf_inference.patches.guards import caller

logger = logging.getLogger(__name__)

ATTRIBUTE = "_sagemaker_hf_generators"


@dataclass(frozen=True)
class Extras:
    """What our own tasks ask of a call beyond `generate`'s arguments."""

    seed: int | None = None
    on_prompt: Callable[[list[int]], None] | None = None  # these two are for a call with one sequence
    on_token: Callable[[NewToken], None] | None = None
    alternatives: int = 0  # for each of those tokens
    fills_context: bool = False  # the length is only a bound, and may be lowered to what there is room for


# Context variables, since a pipeline stands between a task and `generate`, and would refuse them as arguments.
extras: ContextVar[Extras | None] = ContextVar("extras", default=None)
meter: ContextVar[GenerationUsage | None] = ContextVar("meter", default=None)


@contextmanager
def asking(wanted: Extras | None) -> Iterator[None]:
    """Apply these extras to the calls of `generate` within."""
    token = extras.set(wanted)
    try:
        yield
    finally:
        extras.reset(token)


class Generators(Substitute):
    """A model's generators, best first."""

    def __init__(self, model: Any, ready: list[Generator], stepwise: StepwiseGenerator | None) -> None:
        """`stepwise` is there if the model's calls may overlap."""
        import torch

        super().__init__(model, "`generate`")
        self.seed_at_load = torch.initial_seed()
        self.ready, self.stepwise = ready, stepwise
        self.open_fallback: Callable[[], Generator | None] | None = None  # at the first call that the others refuse

    @property
    def preferred(self) -> Generator | None:
        return self.ready[0] if self.ready else self.stepwise

    def candidates(self) -> Iterator[Generator]:
        """The generators to offer this thread's call to, in order."""
        if self.stepwise is None or not can_suspend():
            yield from (one for one in self.ready if not one.only_for_overlap)
            return
        yield from self.ready
        if self.open_fallback:
            fallback = self.open_fallback()
            self.open_fallback = None
            if fallback:
                self.ready.append(fallback)
                yield fallback
        yield self.stepwise

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as None, since these generators run on the first model's weights."""
        return type(None), ()

    def __str__(self) -> str:
        return str(self.preferred)


def generators_of(model: Any) -> Generators | None:
    return vars(model).get(ATTRIBUTE)


def patch(module: Any) -> None:
    """Wrap `generate` in the base class, as Whisper's own calls that one for each window."""
    original = module.GenerationMixin.generate
    if getattr(original, "uses_generators", False):
        return
    positional = list(inspect.signature(original).parameters)[1:]

    @functools.wraps(original)
    def generate(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if generators_of(model) is None and extras.get() is None:
            return original(model, *arguments, **keywords)
        keywords = dict(zip(positional, arguments, strict=False)) | keywords
        return _Call(model, functools.partial(original, model), keywords).run()

    vars(generate)["uses_generators"] = True
    module.GenerationMixin.generate = generate


class _Call:
    """One call of a patched `generate`."""

    def __init__(self, model: Any, generate: Callable[..., Any], keywords: dict[str, Any]) -> None:
        self._model, self._generate, self._keywords = model, generate, keywords
        self._extras = extras.get() or Extras()
        self._logprobs = self._extras.alternatives if self._extras.on_token else None
        self._has_shown_tokens = False

    def run(self) -> Any:
        ids = self._keywords.get("input_ids", self._keywords.get("inputs"))
        if self._extras.on_prompt and ids is not None:
            self._extras.on_prompt(ids[0].tolist())
        if option_of(self._model, self._keywords, "do_sample") and caller.current:
            caller.current.usage.has_sampled = True
        generators = generators_of(self._model)
        if generators and not generators.is_current():
            sharing.report_change()
            generators = None
        if generators and (reason := self._scripts_setting(generators)):
            generators.note_original(reason)
            generators = None
        if not generators:
            return self._on_original(None)
        plan = plan_of(self._model, self._generate, self._keywords)
        output = self._on_generator(plan, generators) if plan else None
        if output is None:
            is_torchs = generators.preferred is None or generators.preferred.name == "torch"
            record.note(generators.on_original(None if is_torchs else f"{generators} does not honour the call"))
            output = self._on_original(generators.stepwise)
        if can_suspend() and not generators.is_current():  # another request has changed it meanwhile
            sharing.report_change()
        return output

    def _scripts_setting(self, generators: Generators) -> str | None:
        """What the script has set for its own calls that no generator would follow, if anything."""
        import torch

        from sagemaker_hf_inference.patches.engines import modes

        if not modes.is_plain():
            return modes.REASON
        if has_own_method(self._model):  # as peft's prompt tuning has during a call
            return "a method of the model has been replaced"
        # torch's own seed has more than 32 bits. A script that sets one expects the very text that `generate` makes.
        is_seeded = torch.initial_seed() < 2**32 or torch.initial_seed() != generators.seed_at_load
        if is_seeded and extras.get() is None and option_of(self._model, self._keywords, "do_sample"):
            return "the script has seeded torch"
        return None

    def _on_generator(self, plan: Plan, generators: Generators) -> Any:
        """The answer, or None if no generator takes the call, or if one fails before anyone has seen a token."""
        for generator in generators.candidates():
            jobs = [self._fitted(job, row, generator) for row, job in enumerate(plan.jobs)]
            if all(map(generator.accepts, jobs)):
                is_second = generator.name != (generators.preferred or generator).name
                note = f"{generators} does not honour the call" if is_second else None
                record.note(EngineUse(generator.name, generator.precision, note))
                try:
                    with running(generator, jobs):
                        return self._follow(plan, generator, jobs)
                except _FailedError as failure:
                    if self._has_shown_tokens or not all(map(_is_stateless, jobs)):
                        raise failure.args[0] from None
                    logger.warning("A call is repeated on `generate`, as %s failed: %r", generator, failure.args[0])
                    return None
        return None

    def _fitted(self, job: Job, row: int, generator: Generator) -> Job:
        """The job with the call's extras: a seed for its row, log probabilities, and a length that fits the cache."""
        assert job.options
        job.seed = None if self._extras.seed is None else self._extras.seed + row
        job.logprobs = self._logprobs
        room = generator.cache_tokens - len(job.prompt)
        if self._extras.fills_context and job.source is None and 0 < room < job.options.max_new_tokens:
            job.options = replace(job.options, max_new_tokens=room)
        return job

    def _follow(self, plan: Plan, generator: Generator, jobs: list[Job]) -> Any:
        """Put the jobs' tokens together as `generate` would, with its streamer and its stopping criteria."""
        import torch

        streamer = self._keywords.get("streamer")
        ids = plan.input_ids
        live = set(range(len(jobs)))  # the rows that have not ended
        is_watched = streamer is not None or bool(plan.criteria) or bool(self._extras.on_token)
        if not is_watched:
            wait_for_all(generator, jobs)
        if streamer is not None:
            self._has_shown_tokens = True
            streamer.put(ids.cpu())
        columns: list[list[int | None]] = []
        while True:
            tokens = {row: token for row in sorted(live) if (token := _next_token(generator, jobs[row]))}
            if not (live := set(tokens)):
                break
            columns.append([tokens[row].id if row in tokens else plan.pad_id for row in range(len(jobs))])
            self._has_shown_tokens = is_watched
            if self._extras.on_token:
                self._extras.on_token(tokens[0])
            if streamer is not None:
                streamer.put(torch.tensor(columns[-1]))
            if plan.criteria:
                ids = torch.cat([ids, ids.new_tensor(columns[-1])[:, None]], -1)
                for row in _rows_that_stop(plan.criteria, ids) & live:
                    live.remove(row)
                    generator.cancel(jobs[row])
        if streamer is not None:
            streamer.end()
        return torch.cat([plan.input_ids, plan.input_ids.new_tensor(columns).T], -1).long()

    def _on_original(self, shared: StepwiseGenerator | None) -> Any:
        """Run `generate` itself: a step at a time if anyone gains by that, and if it then calls no script."""
        keywords, on_token = self._keywords, self._extras.on_token
        if not (on_token or (shared and can_suspend() and is_pausable(self._model, keywords))):
            with Randomness(self._extras.seed, self._model.device).in_use():
                return self._generate(**keywords)
        generator = shared or StepwiseGenerator(self._model, Resources(threads=1, cache_tokens=1, batch_size=1))
        job = Job(None, seed=self._extras.seed, logprobs=self._logprobs, generate=self._generate, keywords=keywords)
        with running(generator, [job]):
            while True:
                block_on(Future(lambda: bool(job.events if on_token else job.is_done), (generator.step,)))
                while job.events:
                    match job.events.popleft():
                        case Failed(error):
                            raise error
                        case Finished(output):
                            return output
                        case token if on_token:
                            on_token(token)


class _FailedError(Exception):
    """A generator has failed a job. The only argument is the job's error."""


@contextmanager
def running(generator: Generator, jobs: Sequence[Job], *, is_metered: bool = True) -> Iterator[None]:
    """Have jobs run for as long as their caller waits, and meter them."""
    for job in jobs:
        generator.add(job)
    try:
        yield
    finally:
        for job in jobs:
            generator.cancel(job)
            if is_metered and (usage := meter.get()) and job.written:
                usage.add(GenerationUsage(0, len(job.written), job.first_token_at))
                if job.first_token_at and job.last_token_at:
                    usage.gaps += len(job.written) - 1
                    usage.gap_seconds += job.last_token_at - job.first_token_at


def wait_for_all(generator: Generator, jobs: Sequence[Job]) -> None:
    block_on(Future(lambda: all(job.is_done for job in jobs), (generator.step,)))


def _next_token(generator: Generator, job: Job) -> NewToken | None:
    if not job.events:
        block_on(Future(lambda: bool(job.events), (generator.step,)))
    if isinstance(event := job.events.popleft(), Failed):
        raise _FailedError(event.error)
    return event if isinstance(event, NewToken) else None


def _is_stateless(job: Job) -> bool:
    """Whether a job's processors could start again."""
    return bool(job.options and job.options.rules is not None)


def _rows_that_stop(criteria: list[Any], ids: Any) -> set[int]:
    from transformers import StoppingCriteriaList

    return set(StoppingCriteriaList(criteria)(ids, None).nonzero().flatten().tolist())
