"""Which GPUs each of a model's workers sees, and whether they have memory for it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.hardware import Gpu
from sagemaker_hf_inference.core.settings import MIB


@dataclass(frozen=True)
class Placement:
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
            raise StartupError(
                f"The model needs about {needed // MIB} MiB on GPU {gpu.name}, and {gpu.free // MIB} MiB are free. "
                "Unload another, use fewer workers, or use a larger instance.",
                507,
            )
