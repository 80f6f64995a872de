"""Builds and runs the images: `scripts/test -m image`, with `-k cpu`, `-k tensorflow` or `-k gpu` for one.

IMAGE_BUILD_FLAGS is added to the build command. The GPU image is given no GPU.
"""

import contextlib
import functools
import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from sagemaker_hf_inference import deploy
from tests.support import models
from tests.support.accounts import USUAL
from tests.support.fake_codebuild import DOCKER_V2
from tests.support.fake_driver import nvidia_smi
from tests.support.servers import Server
from tests.unit.aws.conftest import aws, moto_on_loopback, new_account  # noqa: F401  (fixtures)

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
def command_in(tag, flags, *command, by_docker=True):
    """What runs a command in the image, through its entry point, on this machine's loopback."""
    flags = [*flags, *(f"--env={name}={value}" for name, value in os.environ.items() if name.startswith("AWS_"))]
    if by_docker and has_docker():
        yield ["docker", "run", "--rm", "--network", "host", *flags, tag, *command]
        return
    name = subprocess.check_output(["buildah", "from", "--pull-never", tag], text=True).strip()
    about = "{{index .Docker.Config.Entrypoint 0}}"
    entrypoint = subprocess.check_output(["buildah", "inspect", "--format", about, tag], text=True).strip()
    try:
        yield ["buildah", "run", "--isolation", "chroot", *flags, name, "--", entrypoint, *command]
    finally:
        subprocess.run(["buildah", "rm", name], check=True)


def stop(container):
    """buildah passes no signal on, so there it goes to the process that the entry point became."""
    inside = [one for one in psutil.Process(container.process.pid).children(True) if one.name() == "serve"]
    next(iter(inside), container.process).terminate()
    return container.process.wait(30)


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
    with command_in(built(kind), flags, "serve") as command, Server(None, command=command, TMPDIR="/tmp") as container:
        assert container.invoke({"inputs": "Lovely."}).json() == {"said": "POSITIVE"}
        assert f"on {engine}" in container.log
        assert ("com.amazonaws.ml.mms" in container.log) == (server is None)
        assert stop(container) == 0
        assert "Stopping" in container.log


@pytest.mark.skipif(not shutil.which("buildah"), reason="the stand-in for CodeBuild builds with buildah")
def test_the_image_that_a_deployment_builds_serves(aws, serving):  # noqa: F811
    aws.codebuild.variables = {"BUILDAH": os.environ.get("IMAGE_BUILD_FLAGS", "")}
    deploy(models.SENTIMENT, **USUAL | {"image": None})
    image = aws.live()[2]["PrimaryContainer"]["Image"]
    about = subprocess.check_output(["buildah", "inspect", "--type=image", image])
    assert json.loads(json.loads(about)["Manifest"])["mediaType"] == DOCKER_V2
    with (
        command_in(image, serving, "serve", by_docker=False) as command,
        Server(None, command=command, TMPDIR="/tmp") as container,
    ):
        try:
            assert container.invoke({"inputs": "Lovely."}).json() == {"said": "POSITIVE"}
            assert "on onnx" in container.log and container.client.get("/page/main.js").status_code == 200
        finally:
            stop(container)


def test_the_gpu_image_stops_where_it_cannot_use_the_gpu(serving, tmp_path):
    nvidia_smi(tmp_path / "bin", [16_000])
    flags = [*serving, "-v", f"{tmp_path}/bin/nvidia-smi:/usr/local/bin/nvidia-smi:ro"]
    with command_in(built("gpu"), flags, "serve") as command:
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
    with command_in(built("gpu"), NOT_ROOT, "python", "-c", program) as command:
        subprocess.run(command, check=True)
