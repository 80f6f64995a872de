"""Real servers in subprocesses, on loopback."""

import contextlib
import ipaddress
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import httpx
import psutil
import pytest

BIN = Path(sys.executable).parent
HAS_MMS = bool(find_spec("mms") and shutil.which("java"))
needs_mms = pytest.mark.skipif(not HAS_MMS, reason="needs the mms extra and a Java runtime")
_PORTS = range(20000, 32000)  # MMS refuses the range that the kernel picks from
_BLOCK = 400


def _ports_of_this_process():
    """Goes round a block of ports, which it keeps from other test processes by holding the first."""
    for first in _PORTS[::_BLOCK]:
        with socket.socket() as holder, contextlib.suppress(OSError):
            holder.bind(("127.0.0.1", first))
            yield from cycle(range(first + 1, first + _BLOCK))


_ports = _ports_of_this_process()


def free_port():
    for port in islice(_ports, _BLOCK):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no free port")


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return result


def run_cli(*arguments, stdin="", cwd=None, **environ):
    command = [BIN / "sagemaker-hf", *map(str, arguments)]
    return subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | environ, cwd=cwd, timeout=300
    )


class Server:
    def __init__(self, model, *flags, command=None, **environ):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.temp = Path(tempfile.mkdtemp())
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        ours = {"SAGEMAKER_HF_HOST": "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": str(self.port), "TMPDIR": str(self.temp)}
        command = command or [BIN / "sagemaker-hf", "serve", *([model] if model else []), *flags]
        self.process = subprocess.Popen(
            [str(part).replace("{port}", str(self.port)) for part in command],
            env=os.environ | ours | {name: str(value) for name, value in environ.items()},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        self.client = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def __enter__(self):
        try:
            return self.wait_until_healthy()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def ping(self):
        try:
            return self.client.get("/ping").status_code
        except httpx.TransportError:
            return None

    def wait_until_healthy(self):
        eventually(lambda: self.process.poll() is not None or ("Ready: " in self.log and self.ping() == 200), 240)
        assert self.process.poll() is None, self.log
        return self

    def invoke(self, json=None, **keywords):
        return self.client.post("/invocations", json=json, **keywords)

    def metric(self, name):
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"sagemaker_hf_{name}"))

    def stop(self):
        self.client.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            shutil.rmtree(self.temp, ignore_errors=True)


def assert_on_loopback(process):
    family = [process, *process.children(recursive=True)]
    sockets = [one for member in family if member.is_running() for one in _sockets_of(member) if one.status == "LISTEN"]
    addresses = {ipaddress.ip_address(one.laddr.ip.removeprefix("::ffff:")) for one in sockets}
    assert addresses and all(address.is_loopback for address in addresses), sockets


def _sockets_of(process):
    try:
        return process.net_connections("inet")
    except psutil.Error:
        return []
