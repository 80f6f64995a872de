"""Every setting, declared once and parsed once. A flag beats a variable, which beats the default.

A field's type is its check, and the field names its variables and, if it has one, describes its flag.
"""

import difflib
import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Meta

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.validation import expected

logger = logging.getLogger(__name__)

Server = Literal["native", "mms"]
EngineName = Literal["auto", "torch", "onnx", "openvino", "ctranslate2", "cuda-graphs", "tensorflow", "neuron"]
Precision = Literal["fp32", "half", "int8"]
Count = Annotated[int, Meta(ge=1)]
Whole = Annotated[int, Meta(ge=0)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Seconds = Annotated[float, Meta(gt=0, lt=1e7, description="a number of seconds above 0")]
Minutes = Annotated[float, Meta(gt=0, lt=1e7, description="a number of minutes above 0")]
JsonObject = Annotated[dict[str, Any], Meta(description='a JSON object, such as {"top_k": 2}')]
Origins = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^(\*|[a-z][\w+.-]*://[^/*\s]+)$")], ...],
    Meta(description="origins such as https://app.example.com or http://localhost:3000, with commas, or *"),
]
HostNames = Annotated[
    tuple[Annotated[str, Meta(pattern=r"^(\*|(\*\.)?[\w.-]+)$")], ...],
    Meta(description="names with no scheme or port, such as models.example.com or *.example.com, with commas, or *"),
]

MIB = 2**20
# For the user's own files, such as a batch job's, whose chunks SageMaker fills by their bytes alone.
UNLIMITED_ROWS: dict[str, Any] = dict.fromkeys(
    ["max_values", "max_inputs", "max_tokens", "max_sequences", "max_generated_tokens", "max_generated_pixels"], 10**12
)
LONGER_TIMEOUT = (
    "raise SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS "
    "(or MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS or the model's response_timeout, which outrank it)"
)

_OUR_PREFIX = "SAGEMAKER_HF_"
_TRUTHS = dict.fromkeys(["y", "yes", "t", "on"], True) | dict.fromkeys(["n", "no", "f", "off"], False)


@dataclass(frozen=True)
class Flag:
    """How a field appears on the command line."""

    help: str
    default: str | None = None  # as --help shows it, if not the field's own
    metavar: str | None = None
    name: str | None = None  # if not the field's own
    panel: str | None = None


def from_text(text: str, kind: Any) -> Any:
    """A variable's text as a `kind`. A list has commas, and case does not count in a list, a choice or a switch."""
    if get_origin(kind) in (Union, UnionType):  # with None, which no text stands for
        kind = get_args(kind)[0]
    bare = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    value: Any = text
    try:
        if bare is bool:
            value = _TRUTHS.get(text.lower(), text)
        elif bare in (int, float):  # msgspec would take only JSON's forms, and not .5
            value = bare(text)
        elif get_origin(bare) is Literal:  # SageMaker's API has MultiRecord, and its containers MULTI_RECORD
            value = {one.lower().replace("_", ""): one for one in get_args(bare)}.get(text.lower().replace("_", ""))
        elif get_origin(bare) is tuple:
            value = [part.strip().lower().rstrip("/.") for part in text.split(",")]
        elif get_origin(bare) is dict:
            value = json.loads(text)
        return msgspec.convert(value, kind, strict=False)
    except (ValueError, msgspec.ValidationError):
        raise ValueError(expected(kind)) from None


def _minutes(text: str) -> float:
    return 60 * from_text(text, Minutes)


def _payload_bytes(text: str) -> int:
    # A batch job says 0 for "no limit"; the largest body that SageMaker sends anywhere stands in for that.
    return (from_text(text, Whole) or 1024) * MIB


def _log_level(text: str) -> int:
    level = int(text) if text.isdecimal() else logging.getLevelName(text.upper())
    if not isinstance(level, int):
        raise ValueError("debug, info, warning, error, or Python's number for one of them")
    return level


def _core_list(text: str) -> tuple[int, ...]:
    spans = [part.strip().split("-") for part in text.split(",")]
    if not all(end.isdecimal() and len(end) < 4 for span in spans for end in span):
        raise ValueError("a core or a range of them, such as 0-3")
    return tuple(core for span in spans for core in range(int(span[0]), int(span[-1]) + 1))


def _named_sources(text: str) -> tuple[str, ...]:
    pairs = tuple(part.strip() for part in re.split(r",(?=\s*[\w.-]+=)", text))  # a path may have commas too
    if not all(re.fullmatch(r"[\w.-]+=.+", pair) for pair in pairs):
        raise ValueError("NAME=SOURCE, such as billing=./billing-lora")
    return pairs


def _setting(
    default: Any, *variables: str, flag: Flag | None = None, secret: bool = False, **parsed_by: Callable[[str], Any]
) -> Any:
    """Declare a setting. The first of its variables that is set wins; those in `parsed_by` have a form of their own."""
    metadata = {"variables": dict.fromkeys(variables) | parsed_by, "flag": flag}
    return field(default=default, repr=not secret, metadata=metadata)


@dataclass(frozen=True)
class Settings:
    # The model
    model_id: str | None = _setting(None, "HF_MODEL_ID")
    revision: str | None = _setting(None, "HF_MODEL_REVISION", flag=Flag("A Hub branch, tag or commit.", "main"))
    hub_token: str | None = _setting(None, "HF_API_TOKEN", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", secret=True)
    trust_remote_code: bool = _setting(False, "HF_TRUST_REMOTE_CODE")
    allow_missing_weights: bool = _setting(False, "SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS")
    base_dir: str = _setting("/opt/ml", "SAGEMAKER_BASE_DIR")
    task: str | None = _setting(None, "SAGEMAKER_HF_TASK", "HF_TASK", flag=Flag("The pipeline task.", "inferred"))
    parameters: JsonObject | None = _setting(None, "SAGEMAKER_HF_PARAMETERS")
    cache: str | None = _setting(None, "SAGEMAKER_HF_CACHE")
    cache_bytes: Count = _setting(10 * 1024 * MIB, "SAGEMAKER_HF_CACHE_BYTES")

    # The script
    code: str | None = _setting(None, "SAGEMAKER_HF_CODE", flag=Flag("The script's folder.", "MODEL/code", "DIR"))
    program: str = _setting("inference.py", "SAGEMAKER_PROGRAM")
    submit_directory: str | None = _setting(None, "SAGEMAKER_SUBMIT_DIRECTORY")
    reload: bool = _setting(False, "SAGEMAKER_HF_RELOAD", flag=Flag("Load again when the script changes."))
    repository_arn: str | None = _setting(None, "CA_REPOSITORY_ARN")

    # Adapters
    adapters: tuple[str, ...] | None = _setting(
        None,
        flag=Flag("A LoRA adapter for requests to choose.", metavar="NAME=SOURCE", name="--adapter"),
        SAGEMAKER_HF_ADAPTERS=_named_sources,
    )
    default_adapter: str | None = _setting(None, "SAGEMAKER_HF_DEFAULT_ADAPTER")
    expect_adapters: bool = _setting(
        False, "SAGEMAKER_HF_EXPECT_ADAPTERS", flag=Flag("Be ready for adapters that are added later.")
    )
    adapter_cache_bytes: Count = _setting(512 * MIB, "SAGEMAKER_HF_ADAPTER_CACHE_BYTES")

    # The server
    host: str | None = _setting(None, "SAGEMAKER_HF_HOST", flag=Flag("The address to listen on.", "127.0.0.1"))
    port: tuple[Port, ...] = _setting(
        (8080,), "SAGEMAKER_HF_PORT", "SAGEMAKER_BIND_TO_PORT", flag=Flag("To listen on.", "8080", "PORT")
    )
    management_host: str = _setting("127.0.0.1", "SAGEMAKER_HF_MANAGEMENT_HOST", flag=Flag("For --management-port."))
    management_port: Port | None = _setting(
        None, "SAGEMAKER_HF_MANAGEMENT_PORT", flag=Flag("For TorchServe's management API.", "off")
    )
    metrics_port: Port | None = _setting(None, "SAGEMAKER_HF_METRICS_PORT", flag=Flag("A port with only /metrics."))
    name: str = _setting("model", "SAGEMAKER_HF_NAME", flag=Flag("The model's name in routes."))
    server: Server = _setting("native", "SAGEMAKER_HF_SERVER", flag=Flag("What runs the workers."))
    multi_model: bool = _setting(
        False, "SAGEMAKER_HF_MULTI_MODEL", "SAGEMAKER_MULTI_MODEL", flag=Flag("Load models by POST /models.")
    )
    models: str | None = _setting(None, "SAGEMAKER_HF_MODELS", flag=Flag("A YAML list of models.", metavar="FILE"))
    model_store: str | None = _setting(
        None, "SAGEMAKER_HF_MODEL_STORE", flag=Flag("The only folder that callers may load from.", metavar="DIR")
    )
    api_key: str | None = _setting(None, "SAGEMAKER_HF_API_KEY", secret=True)
    allow_origins: Origins | None = _setting(
        None, "SAGEMAKER_HF_ALLOW_ORIGINS", flag=Flag("Web pages that may call the server.", "none", "ORIGIN,...")
    )
    allow_hosts: HostNames | None = _setting(
        None, "SAGEMAKER_HF_ALLOW_HOSTS", flag=Flag("The public names that a proxy passes on.", "none", "NAME,...")
    )
    log_format: Literal["text", "json"] = _setting("text", "SAGEMAKER_HF_LOG_FORMAT")
    vmargs: str = _setting("", "SAGEMAKER_MODEL_SERVER_VMARGS")
    log_level: int = _setting(logging.INFO, SAGEMAKER_CONTAINER_LOG_LEVEL=_log_level)
    progress: bool = _setting(True, "SAGEMAKER_HF_PROGRESS")

    # Slow requests
    slow_request_seconds: Seconds = _setting(10.0, "SAGEMAKER_HF_SLOW_REQUEST_SECONDS")
    # OpenTelemetry's own. They may have been set for another program, so no value of theirs stops start-up.
    otlp_endpoint: str | None = _setting(None, "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
    otlp_protocol: str = _setting(
        "http/protobuf", OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=str.lower, OTEL_EXPORTER_OTLP_PROTOCOL=str.lower
    )
    traces_exporter: str = _setting("otlp", OTEL_TRACES_EXPORTER=str.lower)

    # Speed
    engine: EngineName | None = _setting(None, "SAGEMAKER_HF_ENGINE", flag=Flag("What runs the model.", "auto"))
    precision: Precision | None = _setting(None, "SAGEMAKER_HF_PRECISION", flag=Flag("Of the weights.", "as saved"))
    cpu_fallback: bool = _setting(True, "SAGEMAKER_HF_CPU_FALLBACK")
    samples: str | None = _setting(
        None, "SAGEMAKER_HF_SAMPLES", flag=Flag("Inputs to check on: lines, CSV or a folder of images.", metavar="FILE")
    )
    compile_timeout: Seconds | None = _setting(
        None, "SAGEMAKER_HF_COMPILE_TIMEOUT", flag=Flag("The longest that compiling may take.", "60 under auto")
    )
    batch_hooks: bool | None = _setting(
        None, "SAGEMAKER_HF_BATCH_HOOKS", flag=Flag("Batch the model calls of several requests' hooks.")
    )
    workers: Count | None = _setting(
        None,
        "SAGEMAKER_HF_WORKERS",
        "MMS_DEFAULT_WORKERS_PER_MODEL",
        "SAGEMAKER_MODEL_SERVER_WORKERS",
        flag=Flag("Processes.", "by the CPUs and the memory"),
    )
    threads: Count | None = _setting(None, "SAGEMAKER_HF_THREADS", "OMP_NUM_THREADS")
    batch_size: Count = _setting(32, "SAGEMAKER_HF_BATCH_SIZE", flag=Flag("The most requests in a batch."))
    batch_tokens: Count | None = _setting(None, "SAGEMAKER_HF_BATCH_TOKENS")
    kv_cache_tokens: Annotated[int, Meta(ge=64)] | None = _setting(None, "SAGEMAKER_HF_KV_CACHE_TOKENS")
    prefix_cache: bool = _setting(
        False, "SAGEMAKER_HF_PREFIX_CACHE", flag=Flag("Reuse what prompts share. Only if callers trust each other.")
    )
    neuron_batch_size: Count = _setting(1, "HF_OPTIMUM_BATCH_SIZE")
    neuron_sequence_length: Count | None = _setting(None, "HF_OPTIMUM_SEQUENCE_LENGTH")
    neuron_cores_each: Count | None = _setting(None, "NEURON_RT_NUM_CORES")
    neuron_cores: tuple[int, ...] | None = _setting(None, NEURON_RT_VISIBLE_CORES=_core_list)

    # Formats
    default_accept: str = _setting("application/json", "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT")
    bad_records: Literal["fail", "report"] = _setting("fail", "SAGEMAKER_HF_BAD_RECORDS")
    csv_column: str | None = _setting(
        None, "SAGEMAKER_HF_CSV_COLUMN", flag=Flag("The column to read.", "inputs, text or sentence", name="--column")
    )
    csv_header: str | None = _setting(None, "SAGEMAKER_HF_CSV_HEADER")
    csv_escape_formulas: bool = _setting(True, "SAGEMAKER_HF_CSV_ESCAPE_FORMULAS")
    text_lines: bool = _setting(False, "SAGEMAKER_HF_TEXT_LINES")
    media_hosts: str = _setting("", "SAGEMAKER_HF_MEDIA_HOSTS")

    # Batch transform
    batch_job: bool = _setting(False, "SAGEMAKER_BATCH")
    batch_strategy: Literal["MULTI_RECORD", "SINGLE_RECORD"] = _setting("MULTI_RECORD", "SAGEMAKER_BATCH_STRATEGY")
    keep_columns: bool = _setting(False, "SAGEMAKER_HF_KEEP_COLUMNS")
    concurrent_transforms: Whole | None = _setting(None, "SAGEMAKER_MAX_CONCURRENT_TRANSFORMS")
    payload_megabytes: Whole | None = _setting(None, "SAGEMAKER_MAX_PAYLOAD_IN_MB")

    # Limits
    timeout: Seconds = _setting(
        3600.0,
        "MMS_DEFAULT_RESPONSE_TIMEOUT_SECONDS",
        "SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS",
        MMS_DEFAULT_RESPONSE_TIMEOUT=_minutes,
        SAGEMAKER_MODEL_SERVER_TIMEOUT=_minutes,
    )
    load_timeout: Seconds = _setting(3600.0, "SAGEMAKER_HF_LOAD_TIMEOUT", "SAGEMAKER_STARTUP_TIMEOUT")
    stall_seconds: Seconds = _setting(20.0, "SAGEMAKER_HF_STALL_SECONDS")
    max_header_bytes: Count = _setting(2**16, "SAGEMAKER_HF_MAX_HEADER_BYTES")
    max_request_bytes: Count = _setting(100 * MIB, "MMS_MAX_REQUEST_SIZE", SAGEMAKER_MAX_PAYLOAD_IN_MB=_payload_bytes)
    max_response_bytes: Count = _setting(1024 * MIB, "MMS_MAX_RESPONSE_SIZE")
    max_json_depth: Count = _setting(200, "SAGEMAKER_HF_MAX_JSON_DEPTH")
    max_values: Count = _setting(20_000_000, "SAGEMAKER_HF_MAX_VALUES")
    max_form_fields: Count = _setting(1000, "SAGEMAKER_HF_MAX_FORM_FIELDS")
    max_inputs: Count = _setting(100_000, "SAGEMAKER_HF_MAX_INPUTS")
    max_text_length: Count = _setting(1_000_000, "SAGEMAKER_HF_MAX_TEXT_LENGTH")
    max_tokens: Count = _setting(20_000_000, "SAGEMAKER_HF_MAX_TOKENS")
    max_sequence_length: Count | None = _setting(None, "SAGEMAKER_HF_MAX_SEQUENCE_LENGTH")
    max_beams: Count = _setting(128, "SAGEMAKER_HF_MAX_BEAMS")
    max_beam_tokens: Count = _setting(100_000, "SAGEMAKER_HF_MAX_BEAM_TOKENS")
    max_sequences: Count = _setting(10_000, "SAGEMAKER_HF_MAX_SEQUENCES")
    max_generated_tokens: Count = _setting(2_000_000, "SAGEMAKER_HF_MAX_GENERATED_TOKENS")
    max_generated_pixels: Count = _setting(4096**2, "SAGEMAKER_HF_MAX_GENERATED_PIXELS")
    max_image_pixels: Count = _setting(128_000_000, "SAGEMAKER_HF_MAX_IMAGE_PIXELS")
    max_audio_seconds: Seconds = _setting(4 * 3600.0, "SAGEMAKER_HF_MAX_AUDIO_SECONDS")
    max_adapters: Count = _setting(10_000, "SAGEMAKER_HF_MAX_ADAPTERS")
    max_adapter_bytes: Count = _setting(512 * MIB, "SAGEMAKER_HF_MAX_ADAPTER_BYTES")
    max_adapter_rank: Count = _setting(256, "SAGEMAKER_HF_MAX_ADAPTER_RANK")
    queue_size: Count = _setting(1024, "MMS_JOB_QUEUE_SIZE")
    queue_bytes: Count = _setting(1024 * MIB, "SAGEMAKER_HF_QUEUE_BYTES")

    @classmethod
    def read(cls, environ: Mapping[str, str], **flags: object) -> "Settings":
        """Parse the variables in `environ`, and `flags`, which are named as the fields are. None and "" are unset."""
        values = {}
        for setting in fields(cls):
            flag = flags.pop(setting.name, None)
            texts = {flag_name(setting): "" if flag is None else str(flag)}
            texts |= {name: environ.get(name, "").strip() for name in setting.metadata["variables"]}
            if source := next((name for name in texts if texts[name]), None):
                values[setting.name] = _parse(setting, source, texts[source])
        if flags:
            raise TypeError(f"No such settings: {', '.join(flags)}")
        return cls(**(UNLIMITED_ROWS if values.get("batch_job") else {}) | values)

    def with_absolute_paths(self) -> "Settings":
        """A copy for a worker, which runs in the model's folder."""
        cache, samples = (path and os.path.abspath(os.path.expanduser(path)) for path in (self.cache, self.samples))
        return replace(self, cache=cache, samples=samples)

    def overridden(self, texts: Mapping[str, str], place: str) -> "Settings":
        """A copy with other values, which are parsed as their variables would be. `place` says where they stand."""
        values = {name: _parse(FIELDS[name], f"{place}, {name}", text) for name, text in texts.items() if text}
        return replace(self, **values)

    @property
    def script_name(self) -> str:
        return self.program.removesuffix(".py") + ".py"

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


FIELDS = {setting.name: setting for setting in fields(Settings)}
# Only the fields keep the bounds, which are for what users write. A worker must decode any value that we derive.
Settings.__annotations__ = get_type_hints(Settings)


def flag_name(declared: Field[Any]) -> str:
    flag = declared.metadata.get("flag")
    return (flag and flag.name) or "--" + declared.name.replace("_", "-")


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


def _parse(setting: Field[Any], source: str, text: str) -> Any:
    """`source` is the variable, flag or place that gave `text`. The last two are parsed as the first variable is."""
    parsers = setting.metadata["variables"]
    parse = parsers.get(source, next(iter(parsers.values())))
    try:
        return parse(text) if parse else from_text(text, setting.type)
    except ValueError as error:
        raise StartupError(f"{source} is {text!r}, but must be {error}.") from None


def is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
