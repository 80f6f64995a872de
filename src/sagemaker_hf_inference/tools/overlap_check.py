"""Say whether a script keeps its answers under `--batch-hooks`, and what it would gain."""

import io
import math
import re
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import uvloop

from sagemaker_hf_inference.codecs.files import read_sample_bodies
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.logs import listed
from sagemaker_hf_inference.messages import Response, message_in, value_in
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tools.overlap_trial import Answers, answer_all
from sagemaker_hf_inference.tools.trial_process import run_in_process
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.sizing import Machine, size
from sagemaker_hf_inference.workers.supervisor import Supervisor

_DRIFT = {"half": 0.02, "int8": 0.05}  # batch-mates change a score by rounding
_FP32_DRIFT = 1e-3
_WORTHWHILE = 1.1
_NUMBER = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
_MAX_NAMED = 3


@dataclass
class Verdict:
    findings: dict[str, str]
    is_safe: bool = True


def check_overlap(source: str, settings: Settings, content_type: str | None) -> Verdict:
    assert settings.samples
    bodies = read_sample_bodies(Path(settings.samples), settings, content_type)
    with closing(Supervisor(output=sys.stderr.fileno())) as supervisor:
        scratch = supervisor.scratch
        local = with_packages(fetch(source, settings, scratch), settings, scratch, supervisor.watching)
        sizing = size(local, settings, Machine.this_one(settings))

        async def trial(batch_hooks: bool) -> Answers:
            own = replace(settings, batch_hooks=batch_hooks, samples=None if content_type else settings.samples)
            gpus = sizing.placement.of_worker(0)
            assignment = link.Assignment(settings.name, local, own, str(scratch), sizing.threads, gpus)
            seconds = 2 * settings.load_timeout  # for the load, and for the samples
            return await run_in_process(answer_all, assignment, bodies, supervisor=supervisor, seconds=seconds)

        async def both() -> Verdict:
            overlapped = await trial(True)
            if not overlapped.description.overlaps:
                return Verdict({"Overlapped": f"not possible. {overlapped.description.why_unbatched or ''}".strip()})
            return _verdict(await trial(False), overlapped)

        return uvloop.run(both())


def _verdict(alone: Answers, overlapped: Answers) -> Verdict:
    if all(response.status >= 400 for response in alone.first):
        raise StartupError(
            f"The script refused every sample, the first with: {message_in(alone.first[0].body)}\n"
            "Put a whole JSON request on each line, or name the lines' type with --content-type."
        )
    engine = alone.description.engine or ""
    drift = next((drift for precision, drift in _DRIFT.items() if precision in engine), _FP32_DRIFT)
    unstable = {place for pair in zip(alone.first, alone.again, strict=False) for place in _differences(*pair, drift)}
    pairs = enumerate(zip(alone.first, overlapped.first, strict=True), start=1)
    changed = [number for number, pair in pairs if set(_differences(*pair, drift)) - unstable]
    gain = overlapped.per_second / alone.per_second
    refused = sum(response.status >= 400 for response in alone.first)
    findings = {"Samples": f"{len(alone.first)}" + (f", of which the script refused {refused}" if refused else "")}
    if changed:
        findings["Overlapped"] = f"{len(changed)} answers differ, first that of sample {changed[0]}"
    else:
        findings["Overlapped"] = f"the same answers, within {drift:g}"
    if unstable:
        places = listed(sorted(unstable), _MAX_NAMED)
        findings["Not compared"] = f"{places}, which also differed from one run alone to the next"
    findings["Speed"] = (
        f"{gain:.1f}x: {alone.per_second:.1f} requests/s alone and {overlapped.per_second:.1f} overlapped, in a worker"
    )
    if overlapped.shared:
        findings["State"] = f"{listed(overlapped.shared, _MAX_NAMED)} changed while a request was at its model call"
    script = Path(alone.description.script or "").name
    if overlapped.changes_model:
        advice = f"Do not use --batch-hooks: {script} changes its model as it runs."
    elif changed:
        advice = (
            f"Do not use --batch-hooks yet: {script} keeps state across its model call, or in the thread that loaded "
            "it. Keep a request's state in local variables, or in the values that its hooks return."
        )
    elif not overlapped.waits:
        advice = (
            f"--batch-hooks batched no call. {script} makes them on a model that it has changed, under a lock, from "
            "another thread, or with more than the usual inputs and outputs."
        )
    elif overlapped.shared or unstable:
        advice = "--batch-hooks is safe if what is named above is harmless, as a counter or a timestamp is."
    elif gain < _WORTHWHILE:
        advice = "--batch-hooks keeps these answers, but gains little here."
    else:
        advice = f"Serve with --batch-hooks, or put BATCH_HOOKS = True in {script}."
    return Verdict(findings | {"Advice": advice}, is_safe=not (changed or overlapped.changes_model))


def _differences(one: Response, other: Response, drift: float) -> Iterator[str]:
    if one.status != other.status:
        yield "the status"
    for name in one.headers | other.headers:
        if one.headers.get(name) != other.headers.get(name):
            yield f"the header {name}"
    yield from _differing_fields(_value_of(one), _value_of(other), "", drift)


def _value_of(response: Response) -> Any:
    if response.body.startswith(b"\x93NUMPY"):
        import numpy as np

        with suppress(ValueError):
            return np.load(io.BytesIO(response.body), allow_pickle=False).tolist()
    return value_in(response.body)


def _differing_fields(one: Any, other: Any, field: str, drift: float) -> Iterator[str]:
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differing_fields(one[key], other[key], f"{field}.{key}" if field else key, drift)
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for pair in zip(one, other, strict=True):
            yield from _differing_fields(*pair, field, drift)
    elif not _is_close(one, other, drift):
        yield f'the field "{field}"' if field else "the body"


def _is_close(one: Any, other: Any, drift: float) -> bool:
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=drift, abs_tol=drift) or (math.isnan(one) and math.isnan(other))
    if one == other or not (isinstance(one, str) and isinstance(other, str)):
        return bool(one == other)
    left, right = _NUMBER.split(one), _NUMBER.split(other)  # as in CSV
    numbers = zip(left[1::2], right[1::2], strict=False)
    return left[::2] == right[::2] and all(_is_close(float(a), float(b), drift) for a, b in numbers)
