"""Every setting, parsed once. A flag beats a variable, which beats the default."""

import difflib
import logging
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import parsers
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.parsers import Parser

logger = logging.getLogger(__name__)

_OUR_PREFIX = "SAGEMAKER_HF_"
MIB = 2**20
SERVERS = ("native", "mms")
ENGINES = ("auto", "torch", "onnx", "openvino", "ctranslate2", "cuda-graphs", "tensorflow", "neuron")
PRECISIONS = ("fp32", "half", "int8")
# For the user's own files, such as a batch job's, whose chunks SageMaker fills by their bytes alone.
UNLIMITED_ROWS: dict[str, Any] = dict.fromkeys(
    ["max_values", "max_inputs", "max_tokens", "max_sequences", "max_generated_tokens", "max_generated_pixels"], 10**12
)
LONGER_TIMEOUT = (
    "raise SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS "
    "(or MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS or the model's response_timeout, which outrank it)"
)


def _setting(default: Any, *, secret: bool = False, **variables: Parser) -> Any:
    """Declare a setting with the variables that give it; the first one that is set wins."""
    return field(default=default, repr=not secret, metadata={"variables": variables})


@dataclass(frozen=True)
class Settings:
    # The model
    model_id: str | None = _setting(None, HF_MODEL_ID=str)
    revision: str | None = _setting(None, HF_MODEL_REVISION=str)
    hub_token: str | None = _setting(None, secret=True, HF_API_TOKEN=str, HF_TOKEN=str, HUGGING_FACE_HUB_TOKEN=str)
    trust_remote_code: bool = _setting(False, HF_TRUST_REMOTE_CODE=parsers.switch)
    allow_missing_weights: bool = _setting(False, SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=parsers.switch)
    base_dir: str = _setting("/opt/ml", SAGEMAKER_BASE_DIR=str)
    task: str | None = _setting(None, SAGEMAKER_HF_TASK=str, HF_TASK=str)
    parameters: dict[str, Any] | None = _setting(None, SAGEMAKER_HF_PARAMETERS=parsers.json_object)
    cache: str | None = _setting(None, SAGEMAKER_HF_CACHE=str)
    cache_bytes: int = _setting(10 * 1024 * MIB, SAGEMAKER_HF_CACHE_BYTES=parsers.count)

    # The script
    code: str | None = _setting(None, SAGEMAKER_HF_CODE=str)
    program: str = _setting("inference.py", SAGEMAKER_PROGRAM=str)
    submit_directory: str | None = _setting(None, SAGEMAKER_SUBMIT_DIRECTORY=str)
    reload: bool = _setting(False, SAGEMAKER_HF_RELOAD=parsers.switch)
    repository_arn: str | None = _setting(None, CA_REPOSITORY_ARN=str)

    # The server
    host: str | None = _setting(None, SAGEMAKER_HF_HOST=str)
    port: tuple[int, ...] = _setting((8080,), SAGEMAKER_HF_PORT=parsers.ports, SAGEMAKER_BIND_TO_PORT=parsers.ports)
    management_host: str = _setting("127.0.0.1", SAGEMAKER_HF_MANAGEMENT_HOST=str)
    management_port: int | None = _setting(None, SAGEMAKER_HF_MANAGEMENT_PORT=parsers.port)
    metrics_port: int | None = _setting(None, SAGEMAKER_HF_METRICS_PORT=parsers.port)
    name: str = _setting("model", SAGEMAKER_HF_NAME=str)
    server: str = _setting("native", SAGEMAKER_HF_SERVER=parsers.one_of(*SERVERS))
    multi_model: bool = _setting(False, SAGEMAKER_HF_MULTI_MODEL=parsers.switch, SAGEMAKER_MULTI_MODEL=parsers.switch)
    models: str | None = _setting(None, SAGEMAKER_HF_MODELS=str)
    model_store: str | None = _setting(None, SAGEMAKER_HF_MODEL_STORE=str)
    api_key: str | None = _setting(None, secret=True, SAGEMAKER_HF_API_KEY=str)
    allow_origins: tuple[str, ...] | None = _setting(None, SAGEMAKER_HF_ALLOW_ORIGINS=parsers.origins)
    allow_hosts: tuple[str, ...] | None = _setting(None, SAGEMAKER_HF_ALLOW_HOSTS=parsers.host_names)
    log_format: str = _setting("text", SAGEMAKER_HF_LOG_FORMAT=parsers.one_of("text", "json"))
    vmargs: str = _setting("", SAGEMAKER_MODEL_SERVER_VMARGS=str)
    log_level: int = _setting(logging.INFO, SAGEMAKER_CONTAINER_LOG_LEVEL=parsers.log_level)
    progress: bool = _setting(True, SAGEMAKER_HF_PROGRESS=parsers.switch)

    # Slow requests
    slow_request_seconds: float = _setting(10.0, SAGEMAKER_HF_SLOW_REQUEST_SECONDS=parsers.seconds)
    # OpenTelemetry's own. They may have been set for another program, so no value of theirs stops start-up.
    otlp_endpoint: str | None = _setting(None, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=str, OTEL_EXPORTER_OTLP_ENDPOINT=str)
    otlp_protocol: str = _setting(
        "http/protobuf", OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=str.lower, OTEL_EXPORTER_OTLP_PROTOCOL=str.lower
    )
    traces_exporter: str = _setting("otlp", OTEL_TRACES_EXPORTER=str.lower)

    # Speed
    engine: str | None = _setting(None, SAGEMAKER_HF_ENGINE=parsers.one_of(*ENGINES))
    precision: str | None = _setting(None, SAGEMAKER_HF_PRECISION=parsers.one_of(*PRECISIONS))
    cpu_fallback: bool = _setting(True, SAGEMAKER_HF_CPU_FALLBACK=parsers.switch)
    samples: str | None = _setting(None, SAGEMAKER_HF_SAMPLES=str)
    compile_timeout: float | None = _setting(None, SAGEMAKER_HF_COMPILE_TIMEOUT=parsers.seconds)
    batch_hooks: bool | None = _setting(None, SAGEMAKER_HF_BATCH_HOOKS=parsers.switch)
    workers: int | None = _setting(
        None,
        SAGEMAKER_HF_WORKERS=parsers.count,
        MMS_DEFAULT_WORKERS_PER_MODEL=parsers.count,
        SAGEMAKER_MODEL_SERVER_WORKERS=parsers.count,
    )
    threads: int | None = _setting(None, SAGEMAKER_HF_THREADS=parsers.count, OMP_NUM_THREADS=parsers.count)
    batch_size: int = _setting(32, SAGEMAKER_HF_BATCH_SIZE=parsers.count)
    batch_tokens: int | None = _setting(None, SAGEMAKER_HF_BATCH_TOKENS=parsers.count)
    kv_cache_tokens: int | None = _setting(None, SAGEMAKER_HF_KV_CACHE_TOKENS=parsers.whole_number(64))
    prefix_cache: bool = _setting(False, SAGEMAKER_HF_PREFIX_CACHE=parsers.switch)
    neuron_batch_size: int = _setting(1, HF_OPTIMUM_BATCH_SIZE=parsers.count)
    neuron_sequence_length: int | None = _setting(None, HF_OPTIMUM_SEQUENCE_LENGTH=parsers.count)
    neuron_cores_each: int | None = _setting(None, NEURON_RT_NUM_CORES=parsers.count)
    neuron_cores: tuple[int, ...] | None = _setting(None, NEURON_RT_VISIBLE_CORES=parsers.core_list)

    # Formats
    default_accept: str = _setting("application/json", SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT=str)
    bad_records: str = _setting("fail", SAGEMAKER_HF_BAD_RECORDS=parsers.one_of("fail", "report"))
    csv_column: str | None = _setting(None, SAGEMAKER_HF_CSV_COLUMN=str)
    csv_header: str | None = _setting(None, SAGEMAKER_HF_CSV_HEADER=str)
    csv_escape_formulas: bool = _setting(True, SAGEMAKER_HF_CSV_ESCAPE_FORMULAS=parsers.switch)
    text_lines: bool = _setting(False, SAGEMAKER_HF_TEXT_LINES=parsers.switch)
    media_hosts: str = _setting("", SAGEMAKER_HF_MEDIA_HOSTS=str)

    # Batch transform
    batch_job: bool = _setting(False, SAGEMAKER_BATCH=parsers.switch)
    batch_strategy: str = _setting("MULTI_RECORD", SAGEMAKER_BATCH_STRATEGY=parsers.batch_strategy)
    concurrent_transforms: int | None = _setting(None, SAGEMAKER_MAX_CONCURRENT_TRANSFORMS=parsers.whole_number(0))
    payload_megabytes: int | None = _setting(None, SAGEMAKER_MAX_PAYLOAD_IN_MB=parsers.whole_number(0))

    # Limits
    timeout: float = _setting(
        3600.0,
        MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS=parsers.seconds,
        SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS=parsers.seconds,
        MMS_DEFAULT_RESPONSE_TIMEOUT=parsers.minutes,
        SAGEMAKER_MODEL_SERVER_TIMEOUT=parsers.minutes,
    )
    load_timeout: float = _setting(
        3600.0, SAGEMAKER_HF_LOAD_TIMEOUT=parsers.seconds, SAGEMAKER_STARTUP_TIMEOUT=parsers.seconds
    )
    stall_seconds: float = _setting(20.0, SAGEMAKER_HF_STALL_SECONDS=parsers.seconds)
    max_header_bytes: int = _setting(2**16, SAGEMAKER_HF_MAX_HEADER_BYTES=parsers.count)
    max_request_bytes: int = _setting(
        100 * MIB, MMS_MAX_REQUEST_SIZE=parsers.count, SAGEMAKER_MAX_PAYLOAD_IN_MB=parsers.payload_megabytes
    )
    max_response_bytes: int = _setting(1024 * MIB, MMS_MAX_RESPONSE_SIZE=parsers.count)
    max_json_depth: int = _setting(200, SAGEMAKER_HF_MAX_JSON_DEPTH=parsers.count)
    max_values: int = _setting(20_000_000, SAGEMAKER_HF_MAX_VALUES=parsers.count)
    max_form_fields: int = _setting(1000, SAGEMAKER_HF_MAX_FORM_FIELDS=parsers.count)
    max_inputs: int = _setting(100_000, SAGEMAKER_HF_MAX_INPUTS=parsers.count)
    max_text_length: int = _setting(1_000_000, SAGEMAKER_HF_MAX_TEXT_LENGTH=parsers.count)
    max_tokens: int = _setting(20_000_000, SAGEMAKER_HF_MAX_TOKENS=parsers.count)
    max_sequence_length: int | None = _setting(None, SAGEMAKER_HF_MAX_SEQUENCE_LENGTH=parsers.count)
    max_beams: int = _setting(128, SAGEMAKER_HF_MAX_BEAMS=parsers.count)
    max_beam_tokens: int = _setting(100_000, SAGEMAKER_HF_MAX_BEAM_TOKENS=parsers.count)
    max_sequences: int = _setting(10_000, SAGEMAKER_HF_MAX_SEQUENCES=parsers.count)
    max_generated_tokens: int = _setting(2_000_000, SAGEMAKER_HF_MAX_GENERATED_TOKENS=parsers.count)
    max_generated_pixels: int = _setting(4096**2, SAGEMAKER_HF_MAX_GENERATED_PIXELS=parsers.count)
    max_image_pixels: int = _setting(128_000_000, SAGEMAKER_HF_MAX_IMAGE_PIXELS=parsers.count)
    max_audio_seconds: float = _setting(4 * 3600.0, SAGEMAKER_HF_MAX_AUDIO_SECONDS=parsers.seconds)
    queue_size: int = _setting(1024, MMS_JOB_QUEUE_SIZE=parsers.count)
    queue_bytes: int = _setting(1024 * MIB, SAGEMAKER_HF_QUEUE_BYTES=parsers.count)

    @classmethod
    def read(cls, environ: Mapping[str, str], **flags: object) -> "Settings":
        """Parse the variables in `environ`, and `flags`, which are named as the fields are. None and "" are unset."""
        values = {}
        for setting in fields(cls):
            variables: dict[str, Parser] = setting.metadata["variables"]
            sources = [(name, environ.get(name, "").strip(), parse) for name, parse in variables.items()]
            if (flag := flags.pop(setting.name, None)) is not None:
                sources.insert(0, ("--" + setting.name.replace("_", "-"), str(flag), sources[0][2]))
            if given := [source for source in sources if source[1]]:
                values[setting.name] = _parse(*given[0])
        if flags:
            raise TypeError(f"No such settings: {', '.join(flags)}")
        return cls(**(UNLIMITED_ROWS if values.get("batch_job") else {}) | values)

    def with_absolute_paths(self) -> "Settings":
        """A copy for a worker, which runs in the model's folder."""
        cache, samples = (path and os.path.abspath(os.path.expanduser(path)) for path in (self.cache, self.samples))
        return replace(self, cache=cache, samples=samples)

    def overridden(self, texts: Mapping[str, str], place: str) -> "Settings":
        """A copy with other values, which are parsed as their variables would be. `place` says where they stand."""
        parser_of = {setting.name: next(iter(setting.metadata["variables"].values())) for setting in fields(self)}
        values = {name: _parse(f"{place}, {name}", text, parser_of[name]) for name, text in texts.items() if text}
        return replace(self, **values)

    @property
    def secrets(self) -> list[str]:
        return [value for setting in fields(self) if not setting.repr and (value := getattr(self, setting.name))]

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "****")
        return text

    def cache_folder(self, scratch: Path | None) -> Path:
        """For downloads and compiled engines: a folder that outlasts this run if there can be one."""
        if self.cache:
            chosen = Path(self.cache).expanduser().absolute()
            if not is_writable(chosen):
                raise StartupError(f"SAGEMAKER_HF_CACHE is {self.cache!r}, but must be a folder that we can write to.")
            return chosen
        usual = Path(os.path.expanduser("~/.cache/sagemaker-hf"))
        if usual.is_absolute() and is_writable(usual):
            return usual
        return scratch / "cache" if scratch else Path(tempfile.mkdtemp(prefix="sagemaker-hf-"))


def other_names(variable: str) -> list[str]:
    """The other variables that give the same setting."""
    groups = [setting.metadata["variables"] for setting in fields(Settings)]
    return [name for group in groups if variable in group for name in group if name != variable]


def warn_of_unknown_variables(names: Iterable[str]) -> None:
    known = [name for setting in fields(Settings) for name in setting.metadata["variables"]]
    # Without the prefix that most of them share, which would make any two look alike.
    stems = {re.sub("^(SAGEMAKER_|MMS_)?(HF_)?", "", one): one for one in known}
    for name in [name for name in names if name.startswith(_OUR_PREFIX) and name not in known]:
        close = difflib.get_close_matches(name.removeprefix(_OUR_PREFIX), stems, 1, 0.6)
        advice = f"Did you mean {stems[close[0]]}?" if close else "docs/operations.md lists the settings."
        logger.warning("The variable %s is unknown, and is ignored. %s", name, advice)


def _parse(name: str, text: str, parse: Parser) -> Any:
    try:
        return parse(text)
    except ValueError as error:
        raise StartupError(f"{name} is {text!r}, but must be {error}.") from None


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
