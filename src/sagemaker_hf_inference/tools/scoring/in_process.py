"""A model and its script in this process, with the CPUs and the GPU that Ray or Spark has given it."""

import os
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib import metadata
from typing import TYPE_CHECKING, NamedTuple

from sagemaker_hf_inference.core import hardware, libraries
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import requirements, snapshot
from sagemaker_hf_inference.models.named_adapters import expecting, fetch_with_adapters
from sagemaker_hf_inference.tools.scoring.journal import Outcome
from sagemaker_hf_inference.tools.scoring.tuning import with_large_batches
from sagemaker_hf_inference.workers.link import Assignment
from sagemaker_hf_inference.workers.loop import answer_whole
from sagemaker_hf_inference.workers.process import open_service
from sagemaker_hf_inference.workers.supervisor import Supervisor

if TYPE_CHECKING:
    from sagemaker_hf_inference.handler.service import HandlerService


class Share(NamedTuple):
    """What a cluster has given this process."""

    cpus: int
    gpus: tuple[str, ...]
    is_rays: bool = False


def share_of_cluster() -> Share | None:
    if (ray := sys.modules.get("ray")) and ray.is_initialized():
        context = ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE:
            cpus = int(context.get_assigned_resources().get("CPU", 1))
            return Share(max(cpus, 1), tuple(context.get_accelerator_ids().get("GPU", ())), is_rays=True)
    if (spark := sys.modules.get("pyspark")) and (task := spark.TaskContext.get()):
        gpu = task.resources().get("gpu")
        return Share(int(task.cpus()) or 1, tuple(gpu.addresses) if gpu else ())
    return None


class InProcess:
    """Making it fetches the model. The first call of `load` or `outcomes` loads it."""

    def __init__(self, source: str, settings: Settings, variables: Mapping[str, str]) -> None:
        self.process = os.getpid()
        with ExitStack() as resources:
            resources.callback((supervisor := Supervisor()).release)
            self._scratch = supervisor.scratch  # which goes however this process ends
            self.files = snapshot.with_sources(fetch_with_adapters(source, settings, self._scratch))
            self._resources = resources.pop_all()
        weakref.finalize(self, self._resources.close)
        self.settings = with_large_batches(expecting(settings, self.files), self.files, {**os.environ, **variables})
        self._variables = variables
        self._stamps = self._stamps_now()
        self.service: HandlerService | None = None

    @property
    def is_outdated(self) -> bool:
        """Whether its files have changed since."""
        before, now = self._stamps, self._stamps_now()
        return bool(snapshot.first_changed(before, now)) or not before.keys() <= now.keys()

    def load(self) -> "HandlerService":
        if self.service is None:
            threads, gpus = self._claim(share_of_cluster())
            from sagemaker_hf_inference.handler.isolation import ScriptState

            files = requirements.with_packages(self.files, self.settings, self._scratch)
            self._state = ScriptState(files, self._variables)
            with self._state.entered():
                if files.packages:
                    _require_unimported(files.packages)
                    requirements.activate(files.packages)
                self.service = open_service(
                    Assignment(self.settings.name, files, self.settings, str(self._scratch), threads, gpus)
                )
            self._resources.callback(self.service.hooks.loop.close)
        return self.service

    def outcomes(self, requests: Sequence[Request]) -> list[Outcome]:
        """They run from the shortest to the longest, so that a batch needs little padding."""
        service, order = self.load(), sorted(range(len(requests)), key=lambda place: len(requests[place].body))
        with self._state.entered():
            responses = answer_whole(service, [requests[place] for place in order], may_exit=False)
        return [Outcome.of(response) for _, response in sorted(zip(order, responses, strict=True), key=lambda p: p[0])]

    def _claim(self, share: Share | None) -> tuple[int, tuple[str, ...]]:
        """The threads and the GPUs. A notebook keeps all of its own."""
        threads = self.settings.threads or (share.cpus if share else _omp_threads() or hardware.cpu_count())
        if share or self.settings.threads:
            libraries.configure_worker(threads)
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(threads)
        if share and not (share.is_rays and share.gpus):  # Ray hides the others itself
            libraries.claim_gpus(share.gpus)
        return threads, share.gpus if share else tuple(gpu.name for gpu in hardware.gpus())

    def _stamps_now(self) -> snapshot.Stamps:
        return snapshot.data_stamps(self.files) | snapshot.code_stamps(self.files)


def _omp_threads() -> int | None:
    return Settings.read({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "")}).threads


def _require_unimported(packages: str) -> None:
    """A package that this process has imported already would stay, in the place of the release that is pinned."""
    for found in metadata.distributions(path=[packages]):
        tops = {file.parts[0].removesuffix(".py") for file in found.files or ()}
        modules = (sys.modules[name] for name in tops & sys.modules.keys())
        if any(modules) and libraries.releases_of([found.name]).get(found.name, found.version) != found.version:
            raise StartupError(
                f"requirements.txt needs {found.name} {found.version}, and this process has imported another. "
                "Install that release in its environment, and start it again."
            )
