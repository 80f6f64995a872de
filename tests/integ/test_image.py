"""Builds and runs the CPU image: `scripts/test -m image`. IMAGE_BUILD_FLAGS is added to the build command."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.servers import Server

pytestmark = pytest.mark.image

TAG = "localhost/sagemaker-hf-inference:test"


@pytest.fixture(scope="module")
def tool():
    has_engine = shutil.which("docker") and not subprocess.run(["docker", "info"], capture_output=True).returncode
    build = (
        ["docker", "build"]
        if has_engine
        else ["buildah", "bud", "--isolation", "chroot", "--format", "docker", "--layers"]
    )
    flags = shlex.split(os.environ.get("IMAGE_BUILD_FLAGS", ""))
    subprocess.run(
        [*build, *flags, "-f", "docker/Dockerfile.cpu", "-t", TAG, "."], cwd=Path(__file__).parents[2], check=True
    )
    return build[0]


@pytest.fixture
def run_command(tool):
    """The command that runs `serve` in the image, on this machine's loopback."""
    if tool == "docker":
        yield lambda flags: ["docker", "run", "--rm", "--network", "host", *flags, TAG, "serve"]
        return
    name = subprocess.check_output(["buildah", "from", "--pull-never", TAG], text=True).strip()
    about = "{{index .Docker.Config.Entrypoint 0}}"
    entrypoint = subprocess.check_output(["buildah", "inspect", "--format", about, TAG], text=True).strip()
    yield lambda flags: ["buildah", "run", "--isolation", "chroot", *flags, name, "--", entrypoint, "serve"]
    subprocess.run(["buildah", "rm", name], check=True)


@pytest.mark.parametrize("server", [None, "native"])
def test_the_image_serves_a_read_only_model_with_a_script(run_command, tmp_path, server):
    folder = shutil.copytree(models.from_hub(models.SENTIMENT), tmp_path / "model")
    models.with_script(folder, "def postprocess_fn(prediction): return {'said': prediction[0]['label']}")
    variables = ["SAGEMAKER_HF_HOST=127.0.0.1", "SAGEMAKER_BIND_TO_PORT={port}", "SAGEMAKER_MODEL_SERVER_WORKERS=1"]
    variables += [f"SAGEMAKER_HF_SERVER={server}"] if server else []
    flags = ["-v", f"{folder}:/opt/ml/model:ro", *(f"--env={variable}" for variable in variables)]
    with Server(None, command=run_command(flags), TMPDIR="/tmp") as container:
        assert container.invoke({"inputs": "Lovely."}).json() == {"said": "POSITIVE"}
        assert "on onnx" in container.log
        assert ("com.amazonaws.ml.mms" in container.log) == (server is None)
        # buildah passes no signal on, so there it goes to the process that the entry point became.
        inside = [one for one in psutil.Process(container.process.pid).children(True) if one.name() == "serve"]
        next(iter(inside), container.process).terminate()
        assert container.process.wait(30) == 0
        assert "Stopping" in container.log
