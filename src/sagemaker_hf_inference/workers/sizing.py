"""How many workers a model gets, with which threads and GPUs, and whether there is memory for them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.disk import bytes_in
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.hardware import Gpu
from sagemaker_hf_inference.core.schemas import TaskSchema
from sagemaker_hf_inference.core.settings import MIB, Settings
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.files import gpu_bytes, is_saved_in_half, read_json, weight_bytes
from sagemaker_hf_inference.models.optimized import may_run_alone, standalone_file, with_stored_task
from sagemaker_hf_inference.models.source import LocalModel

if TYPE_CHECKING:
    from sagemaker_hf_inference.tasks.spec import TaskSpec

_THREADS_THAT_PAY = 4  # past this, one forward pass gains less from a core than another worker would
_THREADS_FOR_DECODERS = 16  # one worker's batch reads the weights once for all its requests
_LIBRARIES_BYTES, _KV_CACHE_BYTES = 700 * MIB, 512 * MIB
_RUNTIME_BYTES = 150 * MIB  # in place of the libraries, for an engine that runs without the original model


@dataclass(frozen=True)
class Machine:
    cpus: int
    memory: int
    gpus: tuple[Gpu, ...] = ()
    neuron_cores: int = 0

    @classmethod
    def this_one(cls, settings: Settings) -> "Machine":
        # Where the CPU will not do, a GPU counts even if its driver is too broken to list it.
        gpus = hardware.gpus(devices=None if settings.cpu_fallback else Path("/dev"))
        return cls(hardware.cpu_count(), hardware.memory_bytes(), gpus, hardware.neuron_core_count())


@dataclass(frozen=True)
class Placement:
    """Which GPUs each of a model's workers sees."""

    gpus: tuple[tuple[str, ...], ...] = ()  # for each worker
    bytes_each: int = 0
    is_spread: bool = False  # else a worker's model is on the first of its GPUs

    def of_worker(self, index: int) -> tuple[str, ...]:
        return self.gpus[index % len(self.gpus)] if self.gpus else ()

    @property
    def claims(self) -> Counter[str]:
        """The bytes that the workers take of each GPU."""
        claims = Counter[str]()
        for own in self.gpus:
            used = own if self.is_spread else own[:1]
            claims.update(dict.fromkeys(used, self.bytes_each // len(used)))
        return claims


@dataclass(frozen=True)
class Sizing:
    workers: int
    threads: int
    placement: Placement = Placement()
    neuron_cores: int = 0  # for each worker
    runs_alone: bool = False  # the engine does, without the original model
    adapter_bytes: int = 0  # that each worker may hold


def size(model: LocalModel, settings: Settings, machine: Machine) -> Sizing:
    runs_alone = may_run_alone(model, settings)
    task = None if runs_alone else task_of(model, settings)  # such an engine is an encoder's
    if machine.neuron_cores:
        return _by_neuron_cores(model, task, settings, machine)
    by_cpus = machine.cpus // (settings.threads or _threads_that_pay(model, task))
    adapter_bytes = min(sum(one.size for one in model.adapters.values()), settings.adapter_cache_bytes)
    each = _worker_bytes(model, runs_alone) + adapter_bytes + _generator_bytes(model, task)
    by_memory = int(0.8 * machine.memory) // each
    if Adapter.of(Path(model.folder)) and not model.script:  # the size of its base shows only in a worker
        by_memory = 1
    on_gpu = gpu_bytes(Path(model.folder), settings.precision) if machine.gpus else 0
    by_gpus = 1 if needs_several(on_gpu, machine.gpus) else len(machine.gpus)
    workers = by_gpus or max(1, min(by_cpus, by_memory)) if settings.workers is None else settings.workers
    placement = place(on_gpu, workers, machine.gpus, shares_out_spare=not settings.multi_model)
    threads = settings.threads or max(1, machine.cpus // max(workers, 1))
    return Sizing(workers, threads, placement, runs_alone=runs_alone, adapter_bytes=adapter_bytes)


def task_of(model: LocalModel, settings: Settings) -> "TaskSpec | None":
    """The task that the settings or the model's files name. This loads nothing."""
    # Not at the top: the tasks import NumPy, which must wait until a worker has its threads and its own packages.
    from sagemaker_hf_inference.tasks.catalogue import infer_task
    from sagemaker_hf_inference.tasks.spec import TaskSpec, spec_named

    try:
        name = with_stored_task(settings, folder := Path(model.folder)).task or infer_task(folder)
    except StartupError:  # a SavedModel, a script's own files, or what the worker will refuse with the same message
        return None
    return spec_named(name) or TaskSpec(name, TaskSchema())


def _threads_that_pay(model: LocalModel, task: "TaskSpec | None") -> int:
    """Several where nearly all the work is in large forward passes. A script, or any other task, needs processes."""
    if model.script:
        return 1
    if task and task.name == "text-generation":
        return _THREADS_FOR_DECODERS
    return _THREADS_THAT_PAY if task is None or task.is_compiled else 1


def _generator_bytes(model: LocalModel, task: "TaskSpec | None") -> int:
    """What a worker takes beyond the usual if it generates: a cache, and weights that were saved in half, in fp32."""
    if not (task and task.has_kv_cache):
        return 0
    return _KV_CACHE_BYTES + 2 * is_saved_in_half(Path(model.folder)) * weight_bytes(Path(model.folder))


def _by_neuron_cores(model: LocalModel, task: "TaskSpec | None", settings: Settings, machine: Machine) -> Sizing:
    """Size by NeuronCores, each of which belongs to one process."""
    folder, cores = Path(model.folder), len(settings.neuron_cores or ()) or machine.neuron_cores
    compiled = read_json(folder / "neuron_config.json") or (read_json(folder / "config.json") or {}).get("neuron", {})
    each = settings.neuron_cores_each or compiled.get("tp_degree") or compiled.get("tensor_parallel_size")
    is_decoder = task and task.name == "text-generation"  # which is compiled for all that it gets
    each = each or (max(1, cores // (settings.workers or 1)) if is_decoder else 1)
    workers = max(1, cores // each) if settings.workers is None else settings.workers
    if workers * each > cores:
        fewer = f"Set --workers (SAGEMAKER_HF_WORKERS), or the model's own workers, to {cores // each}"
        advice = fewer if each <= cores else "Give each fewer, in NEURON_RT_NUM_CORES and when you compile the model"
        raise StartupError(
            f"{workers} workers need {workers * each} NeuronCores, and there are {cores}. "
            f"{advice}, or use a larger instance."
        )
    return Sizing(workers, settings.threads or max(1, machine.cpus // max(workers, 1)), neuron_cores=each)


def workers_that_fit(model: LocalModel, sizing: Sizing, replaced: tuple[LocalModel, Sizing] | None = None) -> int:
    """How many of a model's workers can start now. Fewer than all will do if the `replaced` ones make room later.

    Otherwise the model is refused, as the kernel might end another model's worker to make room.
    """
    each = _worker_bytes(model, sizing.runs_alone) + sizing.adapter_bytes
    free, freed_later = hardware.free_memory_bytes(), 0
    if replaced and free >= each:
        old_model, old = replaced
        freed_later = (_worker_bytes(old_model, old.runs_alone) + old.adapter_bytes) * old.workers
    if sizing.workers * each > free + freed_later:
        raise _no_room(sizing.workers * each, free)
    return min(sizing.workers, free // each)


def _worker_bytes(model: LocalModel, runs_alone: bool) -> int:
    if runs_alone and (file := standalone_file(Path(model.folder))):
        return _RUNTIME_BYTES + 2 * bytes_in(file.parent)
    return _LIBRARIES_BYTES + 2 * weight_bytes(Path(model.folder))


def needs_several(bytes_each: int, gpus: Sequence[Gpu]) -> bool:
    return len(gpus) > 1 and any(gpu.memory is not None and gpu.memory < bytes_each for gpu in gpus)


def place(bytes_each: int, workers: int, gpus: Sequence[Gpu], *, shares_out_spare: bool) -> Placement:
    """Give workers the GPUs in their order. Spare ones are for scripts that spread a model by themselves."""
    if not gpus:
        return Placement()
    is_spread = needs_several(bytes_each, gpus)
    count = max(1, len(gpus) // max(workers, 1)) if is_spread or shares_out_spare else 1
    own = (tuple(gpus[(index + n * workers) % len(gpus)].name for n in range(count)) for index in range(workers))
    return Placement(tuple(own), bytes_each, is_spread)


def roomiest_first(gpus: Sequence[Gpu], loaded: Iterable[Placement], loading: Iterable[Placement]) -> tuple[Gpu, ...]:
    """The GPUs by their free memory, less what models that are still loading will take."""
    coming = sum((one.claims for one in loading), Counter[str]())
    taken = sum((one.claims for one in loaded), coming)  # decides where the driver gives no figures
    left = [gpu if gpu.free is None else replace(gpu, free=max(0, gpu.free - coming[gpu.name])) for gpu in gpus]
    return tuple(sorted(left, key=lambda gpu: (-(gpu.free or 0), taken[gpu.name])))


def require_room(placement: Placement, gpus: Sequence[Gpu]) -> None:
    """Refuse a model that does not fit, as it could take the memory that others need to answer."""
    for gpu in gpus:
        if gpu.free is not None and (needed := placement.claims[gpu.name]) > gpu.free:
            raise _no_room(needed, gpu.free, f" on GPU {gpu.name}")


def _no_room(needed: int, free: int, where: str = "") -> StartupError:
    return StartupError(
        f"The model needs about {needed // MIB} MiB{where}, and {free // MIB} MiB are free. "
        "Unload another, use fewer workers, or use a larger instance.",
        507,
    )
