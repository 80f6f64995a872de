import base64
import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from pathlib import Path

import boto3
import pytest
from botocore.stub import Stubber

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.requirements import with_packages
from sagemaker_hf_inference.models.source import LocalModel, fetch
from tests.support.models import write_wheel

TOKEN = "s3cret-t0ken"


@pytest.fixture
def code_artifact(tmp_path, monkeypatch):
    """An index that wants the token, and AWS's answers that lead to it."""
    wheel = write_wheel(tmp_path)

    class Index(BaseHTTPRequestHandler):
        def do_GET(self):
            pages = {
                "/simple/greeting/": f'<a href="/{wheel.name}">a</a>'.encode(),
                f"/{wheel.name}": wheel.read_bytes(),
            }
            is_known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"aws:{TOKEN}".encode()).decode()
            self.send_response(200 if is_known and self.path in pages else 404)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(pages.get(self.path, b""))

    client = boto3.client("codeartifact")
    monkeypatch.setattr(boto3, "client", lambda *_, **__: client)
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with HTTPServer(("127.0.0.1", 0), Index) as index, Stubber(client) as aws:
        where = {"domain": "team", "domainOwner": "111122223333"}
        aws.add_response("get_authorization_token", {"authorizationToken": TOKEN}, where)
        endpoint = {"repositoryEndpoint": f"http://127.0.0.1:{index.server_port}/"}
        aws.add_response("get_repository_endpoint", endpoint, where | {"repository": "wheels", "format": "pypi"})
        threading.Thread(target=index.serve_forever, args=[0.01]).start()
        yield Settings(repository_arn="arn:aws:codeartifact:eu-west-1:111122223333:repository/team/wheels")
        index.shutdown()


def install(tmp_path, line, settings):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/requirements.txt").write_text(line)
    return with_packages(LocalModel(str(tmp_path), None, str(tmp_path / "code/requirements.txt")), settings, tmp_path)


def test_packages_come_from_code_artifact(tmp_path, code_artifact, caplog):
    caplog.set_level(logging.DEBUG)
    packages = Path(install(tmp_path, "greeting\nnumpy", code_artifact).packages)
    assert (packages / "greeting.py").exists()
    assert not (packages / "numpy").exists()
    assert TOKEN not in caplog.text


def test_a_failure_gives_the_reason_without_the_token(tmp_path, code_artifact):
    with pytest.raises(StartupError, match="No matching distribution found for absent") as failure:
        install(tmp_path, "absent", code_artifact)
    assert TOKEN not in str(failure.value)


def test_a_bad_arn(tmp_path):
    with pytest.raises(StartupError, match="CA_REPOSITORY_ARN is 'wheels'"):
        install(tmp_path, "greeting", Settings(repository_arn="wheels"))


@pytest.mark.parametrize(
    ("lines", "installed"),
    [
        ("backbones", ["backbones-1.0", "vision-1.0"]),
        ("backbones\ntorch==1", ["backbones-1.0", "torch-1", "vision-2.0"]),
    ],
)
def test_the_installed_torch_is_kept_unless_the_file_pins_another(tmp_path, caplog, lines, installed):
    """As timm needs any torchvision, each release of which needs its own torch."""
    (index := tmp_path / "index").mkdir()
    write_wheel(index, "backbones", needs=["vision"])
    write_wheel(index, "vision", "1.0", [f"torch=={metadata.version('torch').partition('+')[0]}"])
    write_wheel(index, "vision", "2.0", ["torch==1"])
    write_wheel(index, "torch", "1")
    packages = Path(install(tmp_path, f"--no-index\n--find-links {index}\n{lines}", Settings()).packages)
    assert (
        sorted(one.stem for one in packages.glob("*.dist-info") if not one.name.startswith(("pip", "setup")))
        == installed
    )
    assert ("needs another torch" in caplog.text) == ("torch-1" in installed)


def test_a_torchserve_archive_may_give_the_file_another_name(tmp_path):
    (model := tmp_path / "model/MAR-INF").mkdir(parents=True)
    (model / "MANIFEST.json").write_text('{"model": {"requirementsFile": "serving.txt"}}')
    (model.parent / "serving.txt").write_text(f"--no-index\n{write_wheel(tmp_path)}")
    found = fetch(str(model.parent), Settings(), tmp_path)
    assert Path(with_packages(found, Settings(), tmp_path).packages, "greeting.py").exists()
