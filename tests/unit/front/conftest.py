import time

import pytest

from tests.support.fake_pool import Clock, open_front


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", clock := Clock())
    return clock


@pytest.fixture
async def front(tmp_path, clock):
    async with open_front(tmp_path) as front:
        yield front
