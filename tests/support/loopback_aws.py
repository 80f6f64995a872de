"""A fixture that lets moto answer clients whose endpoint is on loopback, as all are in tests. Import it to use it."""

import copy
import os
import re

import pytest
from moto.core.botocore_stubber import BotocoreStubber


@pytest.fixture(autouse=True)
def moto_on_loopback(monkeypatch):
    """moto tells services by their hosts, so it gets a copy of each request that names one."""
    answer, endpoint = BotocoreStubber.process_request, os.environ["AWS_ENDPOINT_URL"]

    def by_signature(stubber, request):
        region, service = re.search(r"/([\w-]+)/([\w-]+)/aws4_request", str(request.headers["Authorization"])).groups()
        host = "iam" if service == "iam" else f"{'api.' * (service in ('sagemaker', 'ecr'))}{service}.{region}"
        request = copy.copy(request)
        request.url = request.url.replace(endpoint, f"https://{host}.amazonaws.com")
        return answer(stubber, request)

    monkeypatch.setattr(BotocoreStubber, "process_request", by_signature)
