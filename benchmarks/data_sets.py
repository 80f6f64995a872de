"""Time the scoring of a data set: Scorer under Ray Data, `transform` beside its engine, and ten times the rows.

Run it where the extras `torch` and `ray` are installed.
"""

import argparse
import logging
import math
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet

from benchmarks.compare import fetched, read_texts
from benchmarks.contenders import PROGRAM
from benchmarks.race import ROUNDS, print_table
from sagemaker_hf_inference import Scorer
from sagemaker_hf_inference.core import hardware, libraries
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.batching import run_all
from sagemaker_hf_inference.engines.checking.samples import as_row
from sagemaker_hf_inference.tools.scoring.in_process import InProcess

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
CPUS = hardware.cpu_count()
_BLOCKS_FOR_A_CPU = 4
_NO_MODEL = "def load_fn(model_dir): pass\ndef predict_fn(data, model): return {'length': len(data['inputs'])}\n"


class Pipeline:
    """What a user would write without us."""

    def __init__(self, model: Path, batch_size: int) -> None:
        import transformers

        self._pipeline = transformers.pipeline("text-classification", str(model), batch_size=batch_size)

    def __call__(self, batch: Any) -> Any:
        answers = self._pipeline(batch["text"].to_pylist())
        for name in ("label", "score"):
            batch = batch.append_column(name, [[answer[name] for answer in answers]])
        return batch


class Timed:
    """Adds when each batch began and ended, so that loading the model does not count."""

    def __init__(self, kind: Any, *arguments: Any) -> None:
        self._score = kind(*arguments)
        self._score(pyarrow.table({"text": ["A warm-up."]}))

    def __call__(self, batch: Any) -> Any:
        began, scored = time.time(), self._score(batch)
        return scored.append_column("began", [[began] * len(batch)]).append_column(
            "ended", [[time.time()] * len(batch)]
        )


def under_ray(model: Path, texts: list[str], scratch: Path) -> None:
    libraries.keep_ray_on_loopback()
    import ray

    def run(actors: int, *arguments: Any) -> tuple[float, list[Any]]:
        table = pyarrow.table({"id": range(len(texts)), "text": texts})
        size = math.ceil(len(texts) / (_BLOCKS_FOR_A_CPU * CPUS))
        blocks = ray.data.from_arrow([table.slice(start, size) for start in range(0, len(texts), size)])
        pool = ray.data.ActorPoolStrategy(size=actors, max_tasks_in_flight_per_actor=2)
        options = {"batch_size": None, "batch_format": "pyarrow", "num_cpus": CPUS // actors, "compute": pool}
        rows = blocks.map_batches(Timed, fn_constructor_args=arguments, **options).take_all()
        seconds = max(row["ended"] for row in rows) - min(row["began"] for row in rows)
        return len(rows) / seconds, sorted(rows, key=lambda row: row["id"])

    entrants = {f"A pipeline on batches of {size}": (Pipeline, model, size) for size in (8, 32)} | {
        "Scorer": (Scorer, model)
    }
    with ray.init("local", num_cpus=CPUS, include_dashboard=False, logging_level=logging.ERROR):
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.data.DataContext.get_current().wait_for_min_actors_s = 600
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        results = {(name, actors): run(actors, *one) for actors in {CPUS, 1} for name, one in entrants.items()}
    best, reference = max(result for (name, _), result in results.items() if name != "Scorer")
    rows = []
    for (name, actors), (rate, answers) in results.items():
        pairs = list(zip(answers, reference, strict=True))
        drift = max(abs(one["score"] - other["score"]) + (one["label"] != other["label"]) for one, other in pairs)
        rows.append([name, f"{actors} x {CPUS // actors}", f"{rate:.0f}", f"{rate / best:.2f}x", f"{drift:.0e}"])
    print_table("Under Ray Data", ["", "Actors x CPUs", "Rows/s", "Of the best pipeline", "Largest difference"], rows)


def beside_engine(model: Path, texts: list[str], scratch: Path) -> None:
    """The engine gets all rows at once, tokenized. The command's start is the time that it takes for one row."""
    task = InProcess(str(model), Settings.read(os.environ), {}).load().task
    rows = [as_row(task.model.tokenizer(text)) for text in texts]
    many, one = _write(scratch / "many", texts, parts=2), _write(scratch / "one", texts[:1])
    rounds = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        run_all(task.engine, rows)
        engine = time.perf_counter() - began
        rounds.append((engine, _transform(model, many)[0], _transform(model, one)[0]))
    engine, whole, start = map(statistics.median, zip(*rounds, strict=True))
    share = statistics.median(engine / (whole - start) for engine, whole, start in rounds)
    figures = [f"{len(texts) / engine:.0f}", f"{len(texts) / (whole - start):.0f}", f"{share:.0%}", f"{start:.1f}"]
    print_table("On this machine", ["The engine, rows/s", "transform, rows/s", "Share", "Its start, s"], [figures])


def growth(model: Path, texts: list[str], scratch: Path) -> None:
    """With no model, which would hide all else, and in one file, which is the worst case for memory."""
    (scratch / "script/code").mkdir(parents=True)
    (scratch / "script/code/inference.py").write_text(_NO_MODEL)
    start, rows = _transform(scratch / "script", _write(scratch / "1", texts[:1]))[0], []
    for count in (20_000, 200_000):
        source = _write(scratch / str(count), list(islice(cycle(texts), count)))
        seconds, memory = _transform(scratch / "script", source, watches_memory=True)
        rows.append([f"{count:,}", f"{seconds - start:.1f}", f"{count / (seconds - start):.0f}", f"{memory / 1e6:.0f}"])
    print_table("With no model", ["Rows", "Seconds, less the start", "Rows/s", "Peak MB, all processes"], rows)


def _write(folder: Path, texts: list[str], parts: int = 1) -> Path:
    folder.mkdir()
    for part in range(parts):
        own = texts[part::parts]
        pyarrow.parquet.write_table(pyarrow.table({"id": range(len(own)), "text": own}), folder / f"{part}.parquet")
    return folder


def _transform(model: Path, source: Path, *, watches_memory: bool = False) -> tuple[float, int]:
    """Its seconds, and its peak of resident bytes."""
    with tempfile.TemporaryDirectory() as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen([*PROGRAM, "transform", model, source, "--output", output], stderr=subprocess.DEVNULL)
        while watches_memory and process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in [process, *process.children(recursive=True)]))
            time.sleep(0.1)
        if process.wait():
            raise SystemExit(f"transform failed on {source}")
        return time.perf_counter() - began, peak


PARTS = {"ray": under_ray, "engine": beside_engine, "growth": growth}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help=read_texts.__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            PARTS[name](fetched(MODEL), read_texts(arguments.texts) * 2, Path(folder))
