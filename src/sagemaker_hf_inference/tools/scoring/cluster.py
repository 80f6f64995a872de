"""Score a data set's parts on Ray Data, which shares them out, and repeats those of an actor or a node that is lost."""

import json
import logging
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from sagemaker_hf_inference.core import hardware, libraries
from sagemaker_hf_inference.core.disk import link_files
from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.models import optimized, snapshot
from sagemaker_hf_inference.models.contents import files_to_ship
from sagemaker_hf_inference.models.named_adapters import fetch_with_adapters, with_given_adapters
from sagemaker_hf_inference.models.source import LocalModel
from sagemaker_hf_inference.tools.scoring.folder import Advance, Runner
from sagemaker_hf_inference.tools.scoring.options import Options
from sagemaker_hf_inference.tools.scoring.parts import Job, Part
from sagemaker_hf_inference.tools.scoring.storage import Folder
from sagemaker_hf_inference.tools.scoring.tally import Tally
from sagemaker_hf_inference.tools.scoring.tuning import with_large_batches
from sagemaker_hf_inference.workers import sizing

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.scoring.nodes import Model

LOCAL = "local"
_MAX_CPUS, _CPUS_FOR_A_GPU = 8, 4  # of one actor


class _Actors(NamedTuple):
    cpus: int  # of each
    gpus: int
    room: int  # how many the cluster has room for now
    settings: Settings


@contextmanager
def on_ray(model: str, options: Options, address: str) -> Iterator[Runner]:
    if not find_spec("ray"):
        raise MissingExtraError("--ray", "ray")
    if address.startswith("ray://"):
        raise StartupError(
            "Ray Data does not work through Ray's client. Run this on one of the cluster's nodes, or with "
            "`ray job submit`, and give --ray auto."
        )
    if options.settings.samples and address != LOCAL:
        raise StartupError("SAGEMAKER_HF_SAMPLES names a file of this machine. Leave it out, and run `optimize` first.")
    with TemporaryDirectory() as scratch:
        files = snapshot.with_sources(fetch_with_adapters(model, options.settings, Path(scratch)))
        yield _Cluster(files, address, Path(scratch))


@dataclass
class _Cluster:
    files: LocalModel
    address: str
    scratch: Path

    def score(self, job: Job, parts: list[Part], advance: Advance) -> Iterator[tuple[Part, Tally]]:
        with _connected(self.address) as ray:
            from sagemaker_hf_inference.tools.scoring.nodes import Actor

            nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
            actors = self._actors([node["Resources"] for node in nodes], job.options.settings)
            each = f"{actors.cpus} CPUs" + " and a GPU" * actors.gpus
            print(f"Ray has room for {actors.room} actors with {each} each", file=sys.stderr)
            if len(parts) < actors.room:
                print(f"Only {len(parts)} get work, as each takes whole files. Split the input.", file=sys.stderr)
            parts = sorted(parts, key=lambda part: -part.size)  # so that no large one is left for the end
            rows = [{"number": number, "part": pickle.dumps(part)} for number, part in enumerate(parts)]
            sizes = {"min_size": 1, "initial_size": min(actors.room, len(parts)), "max_size": len(parts)}
            results = ray.data.from_items(rows, override_num_blocks=len(rows)).map_batches(
                Actor,
                fn_constructor_args=(self._model(ray, job, actors, [node["NodeID"] for node in nodes]), job),
                batch_size=1,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(**sizes, max_tasks_in_flight_per_actor=1),
                num_cpus=actors.cpus,
                num_gpus=actors.gpus,
            )
            for batch in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for result in batch.to_pylist():
                    if result["refusal"]:
                        raise StartupError(result["refusal"])
                    part, tally = parts[result["number"]], msgspec.convert(json.loads(result["tally"]), Tally)
                    _require_seen(job, part, tally)
                    advance(part, tally.rows, 0)
                    yield part, tally

    def _actors(self, have: list[dict[str, float]], settings: Settings) -> _Actors:
        """All of one size, by what each node has. If any has a GPU, only GPUs are used."""
        if not have:
            raise StartupError("No node of the cluster has a CPU for tasks. Start a worker node, or raise its minimum.")
        choice = select.resolve(settings, optimized.read_note(Path(self.files.folder)))
        settings = with_large_batches(settings, self.files)
        settings = replace(settings, code=None, revision=None, adapters=None)  # which are all in the model's folder now
        if (with_gpus := [one for one in have if one.get("GPU", 0) >= 1]) and not select.wants_cpu(choice):
            cpus = int(min(_CPUS_FOR_A_GPU, *(max(1, one["CPU"] // one["GPU"]) for one in with_gpus)))
            count = sum(min(one["GPU"], one["CPU"] // cpus) for one in with_gpus)
            return _Actors(cpus, 1, int(count), replace(settings, workers=settings.workers or 1, threads=cpus))
        cpus = int(min(_MAX_CPUS, *(one["CPU"] for one in have)))
        memory = min(one.get("memory", hardware.memory_bytes()) * cpus / one["CPU"] for one in have)
        size = sizing.size(self.files, settings, sizing.Machine(cpus, int(memory)))
        count = sum(one["CPU"] // cpus for one in have)
        return _Actors(cpus, 0, int(count), replace(settings, workers=size.workers, threads=min(size.threads, cpus)))

    def _model(self, ray: Any, job: Job, actors: _Actors, ids: list[str]) -> "Model":
        """The files that `package` would take, and for each kind of processor the engines that one node has made."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        from sagemaker_hf_inference.tools.scoring import nodes
        from sagemaker_hf_inference.tools.scoring.shipping import Shipment, pieces_of

        data = [Path(one.root) for one in (job.inputs, job.outputs) if isinstance(one, Folder)]
        files = with_given_adapters(files_to_ship(Path(self.files.folder), self.files.script, data), self.files)
        if self.address == LOCAL:
            return nodes.Model(link_files(files, self.scratch / "linked"), actors.settings, {})

        def on(node: str, function: Any, cpus: int) -> Any:
            near = NodeAffinitySchedulingStrategy(node, soft=True)
            return ray.remote(function).options(scheduling_strategy=near, num_cpus=cpus).remote

        try:
            found = ray.get([on(node, nodes.about_node, 0)() for node in ids])
        except ray.exceptions.RayError as error:
            found = [(str(error).strip().splitlines()[-1], "")]
        if others := {version for version, _ in found} - {ours := libraries.own_version()}:
            raise StartupError(f"Install {libraries.DISTRIBUTION} {ours} on every node. One gives: {others.pop()}")
        with announced("Sending the model to the cluster"):
            model = nodes.Model(Shipment.of(pieces_of(files)), actors.settings, {})
        by_kind = {} if actors.gpus else {kind: node for node, (_, kind) in zip(ids, found, strict=True)}
        one_worker = replace(model, settings=replace(model.settings, workers=1))
        with announced("Loading it once on each kind of processor"):
            tasks = {kind: on(node, nodes.compile_engines, actors.cpus)(one_worker) for kind, node in by_kind.items()}
            try:
                return replace(model, engines={kind: Shipment.of(map(ray.get, task)) for kind, task in tasks.items()})
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    if address == LOCAL:
        libraries.keep_ray_on_loopback()
    import ray

    own = {"include_dashboard": False, "num_cpus": hardware.cpu_count()} if address == LOCAL else {}
    try:
        ray.init(address, logging_level=logging.ERROR, **own)
    except ConnectionError as error:
        raise StartupError(f"There is no Ray cluster at {address}: {error}") from None
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        yield ray
    finally:
        ray.shutdown()


def _require_seen(job: Job, part: Part, tally: Tally) -> None:
    if isinstance(job.outputs, Folder) and not (
        tally.faults or os.path.exists(job.outputs.place_of(job.note_of(part)))
    ):
        raise StartupError(
            f"A node has written to a {job.outputs.root} of its own, which this machine does not see. "
            "Give an s3:// --output, or a folder that all nodes share."
        )
