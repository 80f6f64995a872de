import logging

import boto3
import botocore.loaders
import botocore.session
import pytest
from botocore.client import BaseClient
from moto import mock_aws
from typer.testing import CliRunner

from sagemaker_hf_inference.aws import account
from sagemaker_hf_inference.cli.main import app
from sagemaker_hf_inference.core import logs
from tests.support.accounts import documented_permissions, permissions_for
from tests.support.fake_aws import Aws
from tests.support.loopback_aws import moto_on_loopback  # noqa: F401  (a fixture)
from tests.support.models import with_script

LOADER = botocore.loaders.create_loader()  # shared, as reading SageMaker's model takes most of a test's time
PRODUCT_CLIENTS, OUR_CLIENTS = {}, {}  # and making clients takes most of the rest


@pytest.fixture
def new_account(monkeypatch):
    """Gives an empty account each time. No test may see a call that the docs' table of permissions lacks."""
    made, pass_on, client_of = [], BaseClient._make_api_call, account.Account.client

    def client(self, service):
        if (key := (service, self.region)) not in PRODUCT_CLIENTS:
            PRODUCT_CLIENTS[key] = client_of(self, service)
        made[-1].product_clients.append(PRODUCT_CLIENTS[key])
        return PRODUCT_CLIENTS[key]

    monkeypatch.setattr(botocore.session, "create_loader", lambda _: LOADER)
    monkeypatch.setattr(BaseClient, "_make_api_call", lambda *call: made[-1].handle(*call))
    monkeypatch.setattr(account.Account, "client", client)
    monkeypatch.setattr(account, "POLL_SECONDS", 0)
    with mock_aws() as moto:
        clients, create = OUR_CLIENTS, boto3.client
        monkeypatch.setattr(boto3, "client", lambda name: clients.get(name) or clients.setdefault(name, create(name)))

        def new():
            moto.reset()
            made.append(Aws(pass_on))
            return made[-1]

        yield new
    assert permissions_for(call for aws in made for call in aws.calls) <= set().union(
        *documented_permissions().values()
    )


@pytest.fixture
def aws(new_account):
    return new_account()


@pytest.fixture
def model(tmp_path):
    return str(with_script(tmp_path / "model", "def load_fn(model_dir): return str.upper"))


@pytest.fixture
def request_file(tmp_path):
    (file := tmp_path / "request.json").write_text('{"inputs": "Good"}')
    return file


@pytest.fixture
def cli(monkeypatch, caplog):
    """The command line, in this process so that it reaches the stand-in."""
    monkeypatch.setattr(logs, "configure", lambda *_: caplog.set_level(logging.WARNING))
    return lambda *arguments: CliRunner(env={"COLUMNS": "200"}).invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
