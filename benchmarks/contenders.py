"""The servers under test: how each is installed, started on loopback, and stopped."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, "-m", "sagemaker_hf_inference"]
JSON = {"Content-Type": "application/json"}
_START_SECONDS = 600
_INCUMBENT = [
    "sagemaker-huggingface-inference-toolkit==2.6.0",
    "multi-model-server",
    "transformers==4.57.*",
    "setuptools<80",
]
# MMS refuses the range that the kernel picks from. Two runs at once start at different places.
_ports = iter(range(24000 + os.getpid() % 200 * 30, 32000))


@dataclass
class Contender:
    name: str
    command: Callable[[int, Path], list[str]]  # from a port and a scratch folder
    environ: dict[str, str] = field(default_factory=dict)
    path: str = "/invocations"
    to_body: Callable[[Any], Any] = lambda request: request
    from_body: Callable[[Any], Any] = lambda answer: answer
    errs_while_loading: bool = True  # with other statuses than 503


@dataclass
class Running:
    contender: Contender
    url: str
    process: psutil.Process
    first_answer_seconds: float
    log: Path

    def memory_mb(self) -> float:
        """Proportional set size, which counts shared pages once."""
        return sum(one.memory_full_info().pss for one in [self.process, *self.process.children(recursive=True)]) / 1e6

    def own_memory_mb(self) -> float:
        """Resident set size. Unlike the proportional one, it does not shrink as other servers map the same files."""
        return sum(one.memory_info().rss for one in [self.process, *self.process.children(recursive=True)]) / 1e6


def environment(name: str, *requirements: str) -> str:
    """The Python of an environment with these in it."""
    folder = ROOT / "benchmarks/.envs" / name
    subprocess.run([ROOT / "scripts/env", folder, *requirements], check=True)
    return str(folder / "bin/python")


def ours(name: str, model: Path, *flags: str, program: Sequence[str] = PROGRAM, **environ: str) -> Contender:
    command = [*program, "serve", str(model), *flags]
    return Contender(name, lambda port, _: [*command, "--port", str(port)], environ, errs_while_loading=False)


def incumbent_python(*more: str) -> str:
    return environment("-".join(["incumbent", *more]), "torch", *_INCUMBENT, *more)


def body_for(contender: Contender, request: Any) -> tuple[bytes, dict[str, str]]:
    """A request's body and headers. Bytes are a recording."""
    if isinstance(request, bytes):
        return request, {"Content-Type": "audio/x-audio"}
    return json.dumps(contender.to_body(request)).encode(), JSON


def incumbent(model: Path, workers: int, threads: int, *packages: str, **environ: str) -> Contender:
    """Its handler under MMS, configured as its own launcher does, which would listen on every address."""
    python = incumbent_python(*packages)

    def command(port: int, scratch: Path) -> list[str]:
        (scratch / "model").symlink_to(model)
        (scratch / "config.properties").write_text(
            f"inference_address=http://127.0.0.1:{port}\nmanagement_address=http://127.0.0.1:{port}\n"
            f"default_workers_per_model={workers}\ndecode_input_request=false\nvmargs=-XX:-UseContainerSupport\n"
            "default_service_handler=sagemaker_huggingface_inference_toolkit.handler_service\n"
        )
        return [
            python,
            "-m",
            "mms.model_server",
            "--start",
            "--foreground",
            "--model-store",
            ".",
            "--models",
            "model=model",
        ]

    return Contender(f"incumbent, {workers} x {threads}", command, {"OMP_NUM_THREADS": str(threads), **environ})


def free_port() -> int:
    for port in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("No port is free.")


@contextlib.contextmanager
def started(contender: Contender, request: Any) -> Iterator[Running]:
    """Yields once the server has answered `request`."""
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "log").open("w+") as log:
        port = free_port()
        command, began = contender.command(port, Path(scratch)), time.perf_counter()
        environ = os.environ | {"TMPDIR": scratch, "TEMP": scratch, "PYTHONDONTWRITEBYTECODE": "1"} | contender.environ
        process = psutil.Popen(command, cwd=scratch, env=environ, stdout=log, stderr=log, start_new_session=True)
        try:
            url = f"http://127.0.0.1:{port}{contender.path}"
            while not _answers(contender, url, request):
                if process.poll() is not None or time.perf_counter() - began > _START_SECONDS:
                    sys.exit(f"{contender.name} did not start.")
                time.sleep(0.05)
            yield Running(contender, url, process, time.perf_counter() - began, Path(log.name))
        except SystemExit as error:
            lines = (line for line in Path(log.name).read_text().splitlines(True) if " gave 503 " not in line)
            sys.exit(f"{error}\nThe log of {contender.name} ends:\n{''.join(lines)[-3000:]}")
        finally:
            _stop(process)


def _answers(contender: Contender, url: str, request: Any) -> bool:
    try:
        urllib.request.urlopen(
            urllib.request.Request(url, *body_for(contender, request)), timeout=_START_SECONDS
        ).close()
    except urllib.error.HTTPError as error:
        if error.code != 503 and not contender.errs_while_loading:
            sys.exit(f"{contender.name} answers {error.code}: {error.read(1000).decode(errors='replace')}")
        return False
    except OSError:
        return False
    return True


def _stop(process: psutil.Popen) -> None:
    with contextlib.suppress(psutil.Error):
        family = process.children(recursive=True)
        process.terminate()
        psutil.wait_procs([process], timeout=10)
        for member in [process, *family]:
            with contextlib.suppress(psutil.Error):
                member.kill()
