"""What runs on a Ray cluster's nodes. Each actor has a server's workers, and scores one part after another."""

import json
import pickle
import platform
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from sagemaker_hf_inference.core import hardware, logs
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import own_version
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring import workers
from sagemaker_hf_inference.tools.scoring.parts import Job
from sagemaker_hf_inference.tools.scoring.shipping import Piece, Shipment, pieces_of
from sagemaker_hf_inference.workers.supervisor import Supervisor


@dataclass(frozen=True)
class Model:
    files: Shipment | Path  # with the script and the adapters. A path is for a cluster on this machine
    settings: Settings
    engines: Mapping[str, Shipment]  # by the kind of processor

    @contextmanager
    def started(self) -> Iterator[tuple[workers.Workers, Path]]:
        """Also gives the cache that its engines are in, if it was shipped."""
        logs.configure(self.settings, sys.stderr)
        with closing(Supervisor()) as supervisor:  # which removes its folder however this process ends
            folder, settings, cache = self.files, self.settings, supervisor.scratch / "cache"
            if isinstance(folder, Shipment):
                folder, settings = folder.unpack(supervisor.scratch / "model"), replace(settings, cache=str(cache))
                if engines := self.engines.get(processor_kind()):
                    engines.unpack(cache)
            with workers.started(str(folder), settings, settings.workers) as running:
                yield running, cache


def processor_kind() -> str:
    """All of a processor that an engine, or the choice of one, depends on."""
    return " ".join([platform.machine(), *hardware.fast_instructions("int8"), *hardware.fast_instructions("half")])


def about_node() -> tuple[str, str]:
    return own_version(), processor_kind()


def compile_engines(model: Model) -> Iterator[Piece]:
    with model.started() as (_, cache):
        files = (path for path in cache.glob("engines/*/**/*") if path.is_file())
        yield from pieces_of({str(path.relative_to(cache)): path for path in files})


class Actor:
    def __init__(self, model: Model, job: Job) -> None:
        self._model, self._job, self._resources = model, job, ExitStack()
        self._running: workers.Workers | None = None

    def __call__(self, batch: Any) -> dict[str, list[Any]]:
        """Takes and gives one row. It loads the model at the first, as Ray would repeat a constructor that fails."""
        (row,) = batch.to_pylist()
        try:
            self._running = self._running or self._resources.enter_context(self._model.started())[0]
        except StartupError as error:
            return {"number": [row["number"]], "tally": [""], "refusal": [str(error)]}
        tally = self._job.score(pickle.loads(row["part"]), self._running, lambda *_: None, keeps_rows=False)
        return {"number": [row["number"]], "tally": [json.dumps(msgspec.to_builtins(tally))], "refusal": [""]}

    def __del__(self) -> None:
        self._resources.close()
