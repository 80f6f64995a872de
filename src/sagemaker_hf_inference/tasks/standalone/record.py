"""What `optimize` stores beside an engine so that it runs without its model, and the check that this still holds."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import msgspec

from sagemaker_hf_inference.core.libraries import DISTRIBUTION, releases_of
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.backends.onnx import RUNTIMES
from sagemaker_hf_inference.engines.base import CompileError, Engine, first_line
from sagemaker_hf_inference.engines.compile.cache import host_facts
from sagemaker_hf_inference.engines.compile.compiler import open_engine
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.models import optimized
from sagemaker_hf_inference.tasks.standalone import entities, pipelines
from sagemaker_hf_inference.tasks.standalone.pipelines import StandaloneModel, StandalonePipeline
from sagemaker_hf_inference.tasks.standalone.tokenizer import StandaloneTokenizer, TokenizerFacts

logger = logging.getLogger(__name__)

PIPELINES: dict[str, type[StandalonePipeline]] = {
    kind.__name__: kind
    for kind in (
        pipelines.FeatureExtractionPipeline,
        pipelines.TextClassificationPipeline,
        pipelines.ZeroShotClassificationPipeline,
        pipelines.FillMaskPipeline,
        pipelines.QuestionAnsweringPipeline,
        entities.TokenClassificationPipeline,
    )
}
_TOKENIZER = "tokenizer.json"
_LIBRARIES = (DISTRIBUTION, "transformers", "tokenizers")  # whose releases were compared with each other


class Parts(msgspec.Struct):
    """What the stand-ins are made from, as it was in the loaded model."""

    task: str
    parameters: list[str]  # that the task knew
    pipeline: str  # the name of its class
    config: dict[str, Any]
    positions: int | None
    tokenizer: TokenizerFacts

    def pipeline_on(self, engine: Engine, tokenizer_definition: str, settings: Settings) -> StandalonePipeline:
        config = SimpleNamespace(**self.config)
        config.id2label = {int(number): label for number, label in config.id2label.items()}
        tokenizer = StandaloneTokenizer(tokenizer_definition, self.tokenizer, settings)
        return PIPELINES[self.pipeline](StandaloneModel(config, engine, self.positions), tokenizer)


class Record(msgspec.Struct):
    engine: str
    precision: str
    releases: dict[str, str]
    host: list[Any]
    checksums: dict[str, str]
    parts: Parts


def write(stand_ins: tuple[Parts, str], engine: str, precision: str, folder: Path, engine_folder: Path) -> None:
    """Complete an engine's folder, once the model's own files lie in `folder`."""
    parts, tokenizer = stand_ins
    releases = releases_of([*_LIBRARIES, RUNTIMES[engine].distribution])
    record = Record(engine, precision, releases, _host(engine, precision), optimized.checksums(folder), parts)
    (engine_folder / _TOKENIZER).write_text(tokenizer, encoding="utf-8")
    (engine_folder / optimized.STANDALONE).write_text(json.dumps(msgspec.to_builtins(record), indent=2) + "\n")


def open_pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions) -> StandalonePipeline | None:
    """The stand-in for a folder's pipeline, or None if the original is to be loaded."""
    if not (file := optimized.standalone_file(folder)):
        return None
    try:
        record = msgspec.convert(json.loads(file.read_bytes()), Record)
        if asked := _what_else_is_asked(record, task, settings, options):
            logger.info("The original model is loaded, for %s", asked)
            return None
        _require_same_host(record)
        with ThreadPoolExecutor(1) as reader:  # opening an engine uses one core, and leaves the GIL free
            check = reader.submit(_require_same_files, record, folder)
            if record.engine == "openvino":  # whose threads would hang the fork that then compiles changed weights
                check.result()
            engine = open_engine(file.parent, RUNTIMES[record.engine], record.precision, options.threads)
        check.result()
        pipeline = record.parts.pipeline_on(engine, file.with_name(_TOKENIZER).read_text(encoding="utf-8"), settings)
    except Exception as error:  # a damaged file fails in each library's own way
        advice = "Run `optimize` again for a quicker start"
        logger.warning(
            "The original model is loaded, as the engine cannot run alone: %s. %s", first_line(error), advice
        )
        return None
    logger.info("The engine runs alone, without the original model")
    return pipeline


def _what_else_is_asked(record: Record, task: str, settings: Settings, options: EngineOptions) -> str | None:
    if task != record.parts.task:
        return f"a task other than {record.parts.task}"
    if options.choice != Choice(record.engine, record.precision):
        return f"an engine other than {record.engine} at {record.precision}"
    if unknown := sorted((settings.parameters or {}).keys() - record.parts.parameters):
        return f'the default parameter "{unknown[0]}", which only its pipeline may know'
    return "checking the engine on the samples" if options.samples else None


def _require_same_files(record: Record, folder: Path) -> None:
    if changed := record.checksums.items() ^ optimized.checksums(folder).items():
        raise CompileError(f"{min(changed)[0]} was changed, added or removed after it was stored")


def _require_same_host(record: Record) -> None:
    if others := record.releases.items() - releases_of(record.releases).items():
        raise CompileError(f"it was stored with {' and '.join(map(' '.join, sorted(others)))}")
    if record.host != _host(record.engine, record.precision):
        raise CompileError("it was stored for another kind of processor")


def _host(engine: str, precision: str) -> list[Any]:
    return [*host_facts(RUNTIMES[engine], precision), select.usable_precision(precision, on_cpu=True)]
