"""Compare engines and precisions in a process of their own, and write a folder with the fastest."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import EngineName, Settings
from sagemaker_hf_inference.engines import select, timing
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import CompileError
from sagemaker_hf_inference.engines.options import Choice
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.models.contents import is_junk
from sagemaker_hf_inference.models.named_adapters import expecting, fetch_with_adapters
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tasks.standalone import record
from sagemaker_hf_inference.tools.local_model import run_in_process
from sagemaker_hf_inference.workers import link
from sagemaker_hf_inference.workers.supervisor import Supervisor

_ON_RUNTIMES = [entry for entry in select.ENGINES if entry.kind == select.Kind.ENCODER and entry.engine in RUNTIMES]
COMPILED = [(entry.engine, precision) for entry in _ON_RUNTIMES for precision in entry.cpu]


class Measurement(NamedTuple):
    """One model on one engine."""

    alone: float  # seconds for a row by itself, or for a new token
    batched: float  # the same, in batches
    agreement: Any = None  # with the original, unless this is the original
    folder: Path | None = None  # the compiled engine's


@dataclass
class Benchmark:
    """One engine at one precision, over all the models that a request passes through."""

    engine: str
    precision: str
    failure: str | None = None
    generates: bool = False
    milliseconds: float = 0  # for a row alone, or a token
    per_second: float = 0  # in batches
    same: str = ""  # how its answers agree with the original's, in words
    drift: float = 0
    folders: list[Path] = field(default_factory=list)

    def run(self, measurements: Iterable[Measurement]) -> "Benchmark":
        """Fill in the figures, or why there are none. `measurements` are taken as they are read."""
        print(f"Trying {self.engine} at {self.precision}", file=sys.stderr)
        try:
            taken = list(measurements)
        except (CompileError, StartupError) as error:
            return replace(self, failure=str(error))
        self.milliseconds = 1000 * sum(one.alone for one in taken)
        self.per_second = 1 / sum(one.batched for one in taken)
        self.folders = [one.folder for one in taken if one.folder]
        if agreements := [one.agreement for one in taken if one.agreement]:
            self.same = "; ".join(one.summary + one.reason_at(self.precision) for one in agreements)
            self.drift = max(one.drift for one in agreements)
        return self


def optimize(source: str, output: Path, settings: Settings, report: Callable[[list[Benchmark]], None]) -> Benchmark:
    """Write `output`, and give the benchmark that won. `report` gets them all first, as none may be usable."""
    if output.exists() and (not output.is_dir() or not all(is_junk(one.name) for one in output.iterdir())):
        raise StartupError(f"{output} is in the way. Name a new or empty folder in --output.")
    choice = select.resolve(settings)
    with closing(Supervisor(output=sys.stderr.fileno())) as supervisor:
        scratch = supervisor.scratch
        local = fetch_with_adapters(source, settings, scratch)
        local = with_packages(local, settings, scratch, supervisor.watching)
        framework: EngineName = "tensorflow" if select.wants_tensorflow(choice) else "torch"
        as_saved = replace(settings, cache=str(scratch), engine=framework, precision="fp32", batch_hooks=False)
        threads = settings.threads or hardware.cpu_count()
        assignment = link.Assignment(settings.name, local, as_saved, str(scratch), threads)
        # As long as a load may take, for the load and for each engine and precision.
        seconds = settings.load_timeout * (1 + len(COMPILED))
        work = f"{__package__}.standalone_check:benchmark_and_check"
        results, stand_ins = run_in_process(work, assignment, supervisor=supervisor, seconds=seconds)
        report(results)
        best = _best(results, choice)
        note: dict[str, Any] = {"engine": best.engine, "precision": best.precision, "task": settings.task}
        if expecting(settings, local).expect_adapters:
            note["expect_adapters"] = True
        if not (choice.engine or best.generates or best.precision == "fp32"):
            note["measured_on"] = hardware.fast_instructions(best.precision)
        without = [scratch, Path(source).expanduser(), *_samples_in(local, settings)]
        runs_alone = stand_ins and not local.packages  # which may be other releases than this process would record
        complete = partial(record.write, stand_ins, best.engine, best.precision) if runs_alone else None
        optimized.write(local, output.resolve(), best.folders, without, complete, **note)
    return best


def _samples_in(model: LocalModel, settings: Settings) -> list[Path]:
    """The samples, which are not to be copied if they lie beside the model, unless the script reads them too."""
    code = Path(model.script).read_bytes() if model.script else b""
    return [path for path in map(Path, filter(None, [settings.samples])) if os.fsencode(path.name) not in code]


def _best(results: list[Benchmark], choice: Choice) -> Benchmark:
    precision = choice.precision or "fp32"
    usable = [one for one in results if not one.failure and select.allows(choice, one.engine)]
    if fitting := [one for one in usable if one.precision == precision]:
        if fitting[-1].generates:  # a few short texts do not show what batches and beams gain
            return fitting[-1]
        by_name = {one.engine: one for entry in select.ENGINES for one in fitting if one.engine == entry.engine}
        return by_name[timing.fastest({name: one.per_second for name, one in by_name.items()})]
    raise StartupError(
        f"Nothing was written, as no engine that was asked for works at {precision}. "
        "Give the --engine and --precision of a usable row."
    )
