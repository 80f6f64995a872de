"""MMS's processes: start it where only the front can reach it, and end the workers that it leaves behind."""

import asyncio
import logging
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import resources
from importlib.util import find_spec
from pathlib import Path

import psutil

from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError
from sagemaker_hf_inference.core.settings import Settings

logger = logging.getLogger(__name__)

INFERENCE_SOCKET, MANAGEMENT_SOCKET = "inference.sock", "management.sock"

_INSTALL = "on Debian: apt-get install default-jre-headless"
_JAVA_INT = 2**31 - 1
# MMS only passes bytes along, so it is set up for a quick start and a small heap. No files are left in /tmp.
_VMARGS = (
    "-XX:+UseSerialGC -XX:TieredStopAtLevel=1 -XX:-UsePerfData -Xms8m -Dlog4j2.disableJmx=true "
    "-Dio.netty.allocator.maxOrder=6"  # its pools of buffers grow by 512 KiB at a time, where they would by 4 or 16 MiB
)
_LINES = {
    "text": "%d{ISO8601} [%-5p] %t %c - %m%n",
    "json": '{"time": "%d{ISO8601}", "level": "%p", "logger": "%c", "message": "%enc{%m %ex}{JSON}"}%n',
}
# The front does what these ask for, or they would start models and ports behind its back.
_TAKEN_BY_THE_FRONT = (
    "config_file",
    "default_response_timeout",
    "default_service_handler",
    "default_workers_per_model",
    "load_models",
    "model_store",
)


def require_mms(environ: Mapping[str, str]) -> None:
    if find_spec("mms") is None:
        raise MissingExtraError("--server mms", "mms")
    home = environ.get("JAVA_HOME")
    if not shutil.which(_java(environ), path=environ.get("PATH")):
        where = f"in JAVA_HOME ({home}). Correct or unset that" if home else f"on the PATH. Install one ({_INSTALL})"
        raise StartupError(
            f"--server mms needs a Java runtime, and there is none {where}, "
            "or use --server native (SAGEMAKER_HF_SERVER=native), which needs none."
        )


def prepare(scratch: Path, settings: Settings) -> tuple[list[str], dict[str, str]]:
    """Write MMS's configuration under `scratch`, and give the command and environment that use it."""
    properties = {
        "inference_address": f"unix:{scratch / INFERENCE_SOCKET}",
        "management_address": f"unix:{scratch / MANAGEMENT_SOCKET}",
        "decode_input_request": "false",
        "preload_model": "false",
        "enable_envvars_config": "true",
        # The front enforces the limits for each request; what MMS sees is a whole batch.
        "max_request_size": _JAVA_INT,
        "max_response_size": _JAVA_INT,
        "job_queue_size": 1000,
        "default_response_timeout_seconds": _JAVA_INT,  # a busy worker's call may stay open for as long as it serves
    }
    config, log_config = scratch / "mms.properties", scratch / "log4j2.xml"
    config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    log_config.write_text(
        resources.files(__package__)
        .joinpath("log4j2.xml")
        .read_text()
        .replace("@PATTERN@", _LINES[settings.log_format])
    )

    ours = {f"MMS_{key.upper()}" for key in (*properties, *_TAKEN_BY_THE_FRONT)}
    if os.environ.get("MMS_CONFIG_FILE"):
        logger.warning(
            "MMS_CONFIG_FILE is not read. Use the variables in docs/operations.md and "
            "docs/limits.md, such as MMS_JOB_QUEUE_SIZE"
        )
    environ = {
        name: value for name, value in os.environ.items() if name not in ours and (value or not name.startswith("MMS_"))
    }
    return _java_command(scratch, config, log_config, settings), environ | {"TEMP": str(scratch)}


def _java_command(scratch: Path, config: Path, log_config: Path, settings: Settings) -> list[str]:
    """What MMS's own launcher would run. That would cost a tenth of a second, and stay in memory only to wait."""
    spec = find_spec("mms")
    assert spec and spec.origin
    package = Path(spec.origin).resolve().parent
    vmargs = settings.vmargs if "GC" in settings.vmargs else f"{_VMARGS} {settings.vmargs}"
    paths = {"model_server_home": package.parent, "java.io.tmpdir": scratch}
    return [
        _java(os.environ),
        *(f"-D{name}={path}" for name, path in paths.items()),
        *vmargs.split(),
        f"-Dlog4j.configurationFile={log_config.as_uri()}",
        *("-cp", f"{package}/frontend/*", "com.amazonaws.ml.mms.ModelServer"),
        *("--python", sys.executable, "-f", str(config), "-s", str(scratch)),
    ]


def _java(environ: Mapping[str, str]) -> str:
    return f"{home}/bin/java" if (home := environ.get("JAVA_HOME")) else "java"


def processes_of(folder: Path) -> list[psutil.Process]:
    """The processes that MMS started for the model in `folder`, and theirs."""
    family = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if str(folder) in process.cmdline():
                family += [process, *process.children(recursive=True)]
    return family


def sockets_of(family: list[psutil.Process]) -> set[Path]:
    """The socket files of these processes. MMS makes one for each model, and never removes it."""
    words: set[Path] = set()
    for process in family:
        with suppress(psutil.Error):
            words.update(map(Path, process.cmdline()))
    return {word for word in words if word.name.startswith(".mms.sock.")}


async def kill(family: list[psutil.Process]) -> None:
    """End processes, which ignore MMS's own signal, and wait until their memory is free."""
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    for process in family:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.01)
