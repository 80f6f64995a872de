"""Fixtures that keep boto3 on loopback, also under moto. Import both to use them."""

import copy
import re
import socket

import pytest
from moto.core.botocore_stubber import BotocoreStubber


@pytest.fixture(scope="session")
def closed_port():
    with socket.socket() as held:  # bound, so that nothing else can listen there
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def loopback_endpoint(monkeypatch, closed_port):
    """Every client's endpoint is on loopback. moto tells services by their hosts, so it gets a copy that names one."""
    answer = BotocoreStubber.process_request

    def by_signature(stubber, request):
        region, service = re.search(r"/([\w-]+)/([\w-]+)/aws4_request", str(request.headers["Authorization"])).groups()
        host = {"iam": "iam", "sagemaker": f"api.sagemaker.{region}"}.get(service, f"{service}.{region}")
        request = copy.copy(request)
        request.url = request.url.replace(closed_port, f"https://{host}.amazonaws.com")
        return answer(stubber, request)

    monkeypatch.setenv("AWS_ENDPOINT_URL", closed_port)
    monkeypatch.setattr(BotocoreStubber, "process_request", by_signature)
