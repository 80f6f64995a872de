"""No command ships a credential, and no log shows a token."""

import io
import tarfile

import boto3
import numpy as np
import pytest
from moto import mock_aws

from sagemaker_hf_inference import deploy
from sagemaker_hf_inference.aws import account
from tests.support import models
from tests.support.loopback_aws import moto_on_loopback  # noqa: F401  (a fixture)
from tests.support.servers import eventually, run_cli

SECRET = "not-a-real-secret"
CREDENTIALS = [".env", ".env.local", "prod.env", ".netrc", ".git-credentials", ".aws/credentials", ".ssh/config"]
CREDENTIALS += ["code/.pypirc", "code/.docker/config.json", "code/.huggingface/token"]
HARMLESS = [".gitattributes", "environment.yml", "code/env.py", "code/ca.pem", "code/.keep"]
SCRIPT = "def load_fn(model_dir): return len"


def with_secrets(folder, outside):
    for name, text in (dict.fromkeys(CREDENTIALS, SECRET) | dict.fromkeys(HARMLESS, "")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "code/deploy.key").write_text(f"-----BEGIN OPENSSH {'PRIVATE'} KEY-----\n{SECRET}")
    (outside / ".aws").mkdir()
    (outside / ".aws/config").write_text(SECRET)
    (folder / "code/settings.ini").symlink_to(outside / ".aws/config")
    return folder


def contents_of(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


def assert_clean(files, report):
    assert [name for name, data in files.items() if SECRET.encode() in data] == []
    assert set(HARMLESS) <= files.keys()
    for name in (".env.local", ".netrc", ".git-credentials", ".aws", ".ssh", "code/deploy.key", "code/settings.ini"):
        assert name in report


def test_package(tmp_path):
    model = with_secrets(models.with_script(tmp_path / "model", SCRIPT), tmp_path)
    result = run_cli("package", model, "--no-check", cwd=tmp_path)
    assert_clean(contents_of((tmp_path / "model.tar.gz").read_bytes()), result.stderr)


@pytest.mark.parametrize("kind", ["folder", "several", "hub"])
def test_deploy(tmp_path, caplog, monkeypatch, kind):
    model = with_secrets(models.with_script(tmp_path / "models/one", SCRIPT), tmp_path)
    (tmp_path / "models/.ssh").mkdir()
    source, options = {
        "folder": (model, {}),
        "several": (model.parent, {"multi_model": True}),
        "hub": ("someone/model", {"code": str(model / "code")}),
    }[kind]
    monkeypatch.setattr(account, "POLL_SECONDS", 0)
    with mock_aws():
        role = "arn:aws:iam::123456789012:role/Hosting"
        deploy(str(source), name="reviews", role=role, image="image:1", instance_type="ml.m5.xlarge", **options)
        (upload,) = boto3.resource("s3").Bucket("sagemaker-us-east-1-123456789012").objects.all()
        files = contents_of(upload.get()["Body"].read())
    assert "code/inference.py" in files
    assert [name for name, data in files.items() if SECRET.encode() in data] == []
    assert "code/.pypirc" in caplog.text


@pytest.mark.slow
def test_optimize_stores_neither_credentials_nor_the_users_samples(tmp_path):
    models.tiny("BertModel", tmp_path / "model", hidden_size=64, initializer_range=0.02)
    (tmp_path / "samples.txt").write_text("".join(f"zebra patient {'is well ' * n}\n" for n in range(8)))
    with_secrets(tmp_path / "model", tmp_path)
    result = run_cli("optimize", "model", "--output=fast", "--samples=samples.txt", "--precision=int8", cwd=tmp_path)
    paths = [path for path in (tmp_path / "fast").rglob("*") if path.is_file()]
    assert_clean({str(path.relative_to(tmp_path / "fast")): path.read_bytes() for path in paths}, result.stderr)
    (stored,) = (np.load(path) for path in paths if path.suffix == ".npz")
    texts = [models.tokenizer().decode(ids) for name, ids in stored.items() if name.endswith("input_ids")]
    assert len(texts) == 3
    assert not any("zebra" in text for text in texts)
    assert ", int8" in run_cli("check", tmp_path / "fast", SAGEMAKER_HF_CACHE=str(tmp_path / "empty")).stdout


def test_a_token_is_masked_however_a_hook_writes_it(serve, tmp_path):
    source = """
        import io, os, sys
        TOKEN = os.environ["HF_TOKEN"]
        wrapped = io.TextIOWrapper(sys.stdout.buffer, line_buffering=True)
        def load_fn(model_dir): pass
        def predict_fn(data, model):
            sys.stdout.writelines(["lines ", TOKEN[:5], TOKEN[5:], "\\n"])
            sys.stderr.buffer.write(f"bytes {TOKEN}\\n".encode())
            print("wrapped", TOKEN, file=wrapped)
            sys.stderr = io.TextIOWrapper(sys.stderr.detach(), line_buffering=True)
            print("detached", TOKEN, sys.stderr.fileno(), file=sys.stderr)
            raise ValueError(f"refused with {TOKEN}")
    """
    server = serve(models.with_script(tmp_path, source), "--workers", 1, HF_TOKEN=SECRET)
    assert server.invoke("a").json()["message"] == "refused with ****"
    eventually(lambda: all(f"{way} ****" in server.log for way in ("lines", "bytes", "wrapped", "detached")), 10)
    assert SECRET not in server.log
