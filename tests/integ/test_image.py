"""Builds and runs the images: `scripts/test -m image`, with `-k cpu`, `-k tensorflow` or `-k gpu` for one.

IMAGE_BUILD_FLAGS is added to the build command. The GPU image is given no GPU.
"""

import contextlib
import functools
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.fake_driver import nvidia_smi
from tests.support.servers import Server

pytestmark = pytest.mark.image

ON_LOOPBACK = ["SAGEMAKER_HF_HOST=127.0.0.1", "SAGEMAKER_BIND_TO_PORT={port}", "SAGEMAKER_MODEL_SERVER_WORKERS=1"]
NOT_ROOT = ["--user", "4321:4321"]  # who has no name and no home


@functools.cache
def has_docker():
    return shutil.which("docker") and not subprocess.run(["docker", "info"], capture_output=True).returncode


@functools.cache
def built(kind):
    tag, flags = f"localhost/sagemaker-hf-inference:{kind}", shlex.split(os.environ.get("IMAGE_BUILD_FLAGS", ""))
    build = ["docker", "build"] if has_docker() else ["buildah", "bud", "--isolation", "chroot", "--format", "docker"]
    root = Path(__file__).parents[2]
    subprocess.run([*build, *flags, "-f", f"docker/Dockerfile.{kind}", "-t", tag, "."], cwd=root, check=True)
    return tag


@contextlib.contextmanager
def command_in(kind, flags, *command):
    """What runs a command in the image, through its entry point, on this machine's loopback."""
    tag = built(kind)
    flags = [*flags, *(f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("AWS_"))]
    if has_docker():
        yield ["docker", "run", "--rm", "--network", "host", *flags, tag, *command]
        return
    name = subprocess.check_output(["buildah", "from", "--pull-never", tag], text=True).strip()
    about = "{{index .Docker.Config.Entrypoint 0}}"
    entrypoint = subprocess.check_output(["buildah", "inspect", "--format", about, tag], text=True).strip()
    try:
        yield ["buildah", "run", "--isolation", "chroot", *flags, name, "--", entrypoint, *command]
    finally:
        subprocess.run(["buildah", "rm", name], check=True)


@pytest.fixture
def serving(tmp_path):
    """The flags for a read-only model with a script."""
    folder = shutil.copytree(models.from_hub(models.SENTIMENT), tmp_path / "model")
    models.with_script(folder, "def postprocess_fn(prediction): return {'said': prediction[0]['label']}")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return ["-v", f"{folder}:/opt/ml/model:ro", *(f"--env={variable}" for variable in ON_LOOPBACK)]


@pytest.mark.parametrize(("server", "user"), [(None, []), (None, NOT_ROOT), ("native", NOT_ROOT)])
@pytest.mark.parametrize(("kind", "engine"), [("cpu", "onnx"), ("tensorflow", "tensorflow"), ("gpu", "onnx")])
def test_an_image_serves(serving, kind, engine, server, user):
    flags = [*serving, *user, *[f"--env=SAGEMAKER_HF_SERVER={server}"] * bool(server)]
    with command_in(kind, flags, "serve") as command, Server(None, command=command, TMPDIR="/tmp") as container:
        assert container.invoke({"inputs": "Lovely."}).json() == {"said": "POSITIVE"}
        assert f"on {engine}" in container.log
        assert ("com.amazonaws.ml.mms" in container.log) == (server is None)
        # buildah passes no signal on, so there it goes to the process that the entry point became.
        inside = [one for one in psutil.Process(container.process.pid).children(True) if one.name() == "serve"]
        next(iter(inside), container.process).terminate()
        assert container.process.wait(30) == 0
        assert "Stopping" in container.log


def test_the_gpu_image_stops_where_it_cannot_use_the_gpu(serving, tmp_path):
    nvidia_smi(tmp_path / "bin", [16_000])
    flags = [*serving, "-v", f"{tmp_path}/bin/nvidia-smi:/usr/local/bin/nvidia-smi:ro"]
    with command_in("gpu", flags, "serve") as command:
        container = Server(None, command=command, TMPDIR="/tmp")
        try:
            assert container.process.wait(120) == 1
            assert "There is a GPU, but we cannot use it" in container.log
        finally:
            container.stop()


def test_in_the_gpu_image_triton_compiles_its_c():
    program = (
        "from triton.runtime.build import compile_module_from_src as build\n"
        "build('#include <Python.h>\\nstatic PyModuleDef it = {PyModuleDef_HEAD_INIT, \"it\"};\\n'\n"
        "      'PyMODINIT_FUNC PyInit_it(void) { return PyModule_Create(&it); }', 'it')"
    )
    with command_in("gpu", NOT_ROOT, "python", "-c", program) as command:
        subprocess.run(command, check=True)
