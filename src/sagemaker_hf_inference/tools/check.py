"""Say how a model would be served, and whether its script repeats its answers and keeps them under `--batch-hooks`."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import uvloop

from sagemaker_hf_inference.codecs.samples import read_sample_bodies
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.messages import AdapterCheck, Description, Mode, PatchStatus, Response, message_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.named_adapters import fetch_with_adapters
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.tools.differences import Answers, Comparison
from sagemaker_hf_inference.tools.local_model import local_model, run_in_process
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.sizing import Machine, size
from sagemaker_hf_inference.workers.supervisor import Supervisor

_WORTHWHILE = 1.1
_MAX_NAMED = 3
_TRIAL = f"{__package__}.check_trial:answer_all"


@dataclass
class Verdict:
    findings: dict[str, str]
    error: str | None = None


def describe(source: str, settings: Settings, *, with_each_adapter: bool = False) -> Description:
    async def load() -> Description:
        async with local_model(source, settings) as model:
            description = model.description
            assert description
            for adapter in model.adapters.all() if with_each_adapter else ():
                description.adapters[adapter.name] = await model.facts_of(AdapterCheck(adapter))
            return description

    return uvloop.run(load())


def findings(source: str, description: Description, settings: Settings) -> dict[str, str]:
    mode = description.mode
    if settings.samples:  # which is what it would advise
        mode = msgspec.structs.replace(mode, advice="")
    engine = description.engine or "the model's own forward pass"
    if description.engine and not (description.uses_defaults("predict") or description.facts.engine.note):
        engine += f", if {description.steps['predict']} calls the model in the usual way"
        engine += "" if settings.samples else ". --samples shows what its calls run on"
    unbatched = "none, but requests wait together" if mode.awaits else "one request at a time"
    return {
        "Model": source,
        "Script": description.script or "none",
        **{step.capitalize(): function for step, function in description.steps.items()},
        "Task": description.task or "the script's own",
        "Engine": engine,
        **_lines("Found", description.models),
        **_lines("Adapters", [f"{name}: {facts}" for name, facts in description.adapters.items()]),
        "Mode": str(mode),
        "Batching": f"up to {settings.batch_size} requests" if mode.batches else unbatched,
        "Patches": _patch_summary(description.patches),
    }


def _lines(title: str, items: Sequence[object]) -> dict[str, str]:
    return {title: f"\n{'':<13}".join(map(str, items))} if items else {}


def _patch_summary(patches: list[PatchStatus]) -> str:
    applied = [one for one in patches if one.state == "applied"]
    failed = "".join(f" Failed: {one.target}." for one in patches if one.state == "failed")
    return f"{len(applied)} applied, {sum(one.guard for one in applied)} of them guards.{failed} --patches lists them"


def patch_table(patches: list[PatchStatus]) -> Iterator[str]:
    """A row for each patch, with its reason below it, as both are long. Those that are applied come first."""
    yield f"{'State':<14} {'Kind':<6} {'Releases':<13} Target and reason"
    for one in sorted(patches, key=lambda one: (one.state, not one.guard, one.target)):
        yield f"{one.state:<14} {'guard' if one.guard else 'patch':<6} {one.releases or 'all':<13} {one.target}"
        yield f"{'':<37} {one.reason}"


def check_script(source: str, description: Description, settings: Settings, content_type: str | None) -> Verdict:
    assert settings.samples
    bodies = read_sample_bodies(Path(settings.samples), settings, content_type)
    may_overlap = bool(description.mode.overlaps or description.mode.advice)
    with closing(Supervisor(output=sys.stderr.fileno())) as supervisor:
        scratch = supervisor.scratch
        local = fetch_with_adapters(source, settings, scratch)
        local = with_packages(local, settings, scratch, supervisor.watching)
        sizing = size(local, settings, Machine.this_one(settings))

        def trial(batch_hooks: bool, is_timed: bool) -> Answers:
            samples = None if content_type else settings.samples
            own = replace(settings, batch_hooks=batch_hooks and may_overlap, samples=samples)
            gpus = sizing.placement.of_worker(0)
            assignment = link.Assignment(settings.name, local, own, str(scratch), sizing.threads, gpus)
            seconds = 2 * settings.load_timeout  # for the load, and for the samples
            return run_in_process(_TRIAL, assignment, bodies, is_timed, supervisor=supervisor, seconds=seconds)

        return _verdict(trial, description.mode)


def _verdict(trial: Callable[[bool, bool], Answers], mode: Mode) -> Verdict:
    """`trial` is told whether to try --batch-hooks, and whether its speed is wanted."""
    other = trial(True, False)
    overlapped = other if other.description.mode.overlaps else None
    alone = trial(False, bool(overlapped))
    engines = (other if mode.overlaps else alone).engines
    found = {"Engine": "; ".join(map(str, engines))} if engines else {}
    latest = (other if mode.overlaps else alone).responses[-1].usage.running
    found |= _lines("Found", latest.models or []) if latest else {}
    if refusal := _refusal(alone.responses[: alone.count], found):
        # For a script that is batched already, the samples may be meant only for the engine's check.
        is_fault = mode.overlaps or mode.advice or any(one.status >= 500 for one in alone.responses)
        return Verdict(found, refusal) if is_fault else Verdict(found | {"Not compared": refusal})
    comparison = Comparison(alone)
    if not overlapped:
        comparison.add_run_alone(other)
    elif not comparison.unexplained and comparison.changed_in(overlapped):  # which may be so after any new start
        comparison.add_run_alone(trial(False, False))
    if alone.in_training:
        found["Training"] = f"{listed(alone.in_training, _MAX_NAMED)} is in training mode"
    if error := _variation(alone, comparison):
        return Verdict(found | {"Repeated": "the answers vary, so --batch-hooks was not judged"}, error)
    found["Repeated"] = comparison.sameness
    if comparison.left_out:
        found["Not compared"] = ", ".join(f"{place} ({kind})" for place, kind in comparison.left_out.items())
    if not overlapped:
        advice = other.description.mode.advice
        return Verdict(found | ({"Overlapped": f"not possible. {advice}"} if advice else {}))
    changed = comparison.changed_in(overlapped)
    found |= _overlap_findings(alone, overlapped, comparison, changed)
    if mode.overlaps and (overlapped.changed_mode or not overlapped.waits):
        found["Mode"] = str(overlapped.changed_mode or mode)
        found["Batching"] = "one request at a time, though the script is set up to overlap"
    if mode.overlaps and (changed or overlapped.changed_mode):
        return Verdict(found, "The script is set up to overlap requests, and must not. See the advice above.")
    return Verdict(found)


def _refusal(responses: list[Response], findings: dict[str, str]) -> str | None:
    """Note how the samples were answered, and say why there is nothing to compare, if so."""
    refused = sum(response.status >= 400 for response in responses)
    findings["Samples"] = f"{len(responses)}" + (f", of which the script refused {refused}" if refused else "")
    for number, response in enumerate(responses, start=1):
        if response.status >= 500:
            return f"Sample {number} failed with status {response.status}: {message_in(response.body)}"
    if refused < len(responses):
        return None
    return (
        f"The script refused every sample, the first with: {message_in(responses[0].body)}\n"
        "Put a whole JSON request on each line, or name the lines' type with --content-type."
    )


def _variation(alone: Answers, comparison: Comparison) -> str | None:
    """Why the script's answers cannot be relied on even without overlapping, if so."""
    places = comparison.unexplained
    if alone.in_training and (places or alone.has_drawn):  # dropout may leave the labels of a few samples as they were
        return (
            f"The script's answers vary from run to run, as {listed(alone.in_training, _MAX_NAMED)} is in training "
            "mode. Call .eval() on the model, and no .train() after that."
        )
    if not places:
        return None
    return (
        f"The same request got different answers, with no overlapping: {listed(list(places), _MAX_NAMED)} varied, "
        f"first for sample {min(places.values())}. Look for a random number, a layer whose weights are never loaded, "
        "or state that one request leaves for the next."
    )


def _overlap_findings(
    alone: Answers, overlapped: Answers, comparison: Comparison, changed: list[int]
) -> dict[str, str]:
    script, gain = Path(alone.description.script or "").name, overlapped.per_second / alone.per_second
    findings = {"Overlapped": comparison.sameness}
    if overlapped.changed_mode:
        findings["Overlapped"] = "switched off by the worker"
        advice = f"Do not use --batch-hooks: {script} changes its model as it runs."
    elif changed:
        findings["Overlapped"] = f"{len(changed)} answers differ, first that of sample {changed[0]}"
        advice = (
            f"Do not use --batch-hooks yet: {script} keeps state across its model call, or in the thread that loaded "
            "it. Keep a request's state in local variables, or in the values that its hooks return."
        )
    elif not overlapped.waits:
        findings["Overlapped"] = "no requests did"
        advice = (
            f"--batch-hooks batched no call. {script} makes none on a model with an engine, or makes them under a "
            "lock, from another thread, or in a way that runs on torch."
        )
    else:
        speeds = f"{alone.per_second:.1f} requests/s alone and {overlapped.per_second:.1f} overlapped, in a worker"
        findings["Speed"] = f"{gain:.1f}x: {speeds}"
        if not comparison.is_complete:
            advice = (
                "To learn whether --batch-hooks keeps the answers, check again with sampling off (do_sample false)."
            )
        elif overlapped.shared:
            advice = "--batch-hooks is safe if the state that is named above is harmless, as a counter is."
        elif gain < _WORTHWHILE:
            advice = "--batch-hooks keeps these answers, but gains little here."
        else:
            advice = f"Serve with --batch-hooks, or put BATCH_HOOKS = True in {script}."
    if overlapped.shared:
        findings["State"] = f"{listed(overlapped.shared, _MAX_NAMED)} changed while a request was at its model call"
    return findings | {"Advice": advice}
