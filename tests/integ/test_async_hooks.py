"""Async hooks under both servers."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.models import with_script
from tests.support.servers import eventually

SCRIPT = """
    import asyncio, os, time
    MET, ENDED = [], []
    async def load_fn(folder): return asyncio.Event()
    async def predict_fn(data, all_have_come):
        try:
            if "meets" in data:
                MET.append(data)
                if len(MET) == 8: all_have_come.set()
                await all_have_come.wait()
            await asyncio.sleep(data.get("waits", 0))
            time.sleep(data.get("blocks", 0))
            return {"pid": os.getpid(), "ended": list(ENDED)}
        finally:
            ENDED.append(data.get("name"))
    async def postprocess_fn(prediction):
        yield prediction
"""


def test_requests_wait_together_and_only_a_blocked_loop_ends_the_worker(serve, tmp_path):
    server = serve(with_script(tmp_path, SCRIPT), "--workers", "1", SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS="2")
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(server.invoke, [{"meets": "a large body " * 20_000}] * 8))
        assert [reply.status_code for reply in replies] == [200] * 8
        worker = psutil.Process(replies[0].json()["pid"])

        late = pool.submit(server.invoke, {"name": "late", "waits": 60})
        with pytest.raises(httpx.ReadTimeout):
            server.invoke({"name": "leaves", "waits": 60}, timeout=0.2)
        assert eventually(lambda: [name for name in server.invoke({}).json()["ended"] if name])[0] == "leaves"
        switches = sum(worker.num_ctx_switches())
        time.sleep(0.3)
        assert sum(worker.num_ctx_switches()) - switches < 10  # it sleeps, and does not poll
        assert late.result().status_code == 504
    assert eventually(lambda: "late" in server.invoke({}).json()["ended"]) and worker.is_running()

    assert server.invoke({"blocks": 60}).status_code == 504
    assert eventually(lambda: not worker.is_running())
    assert "in predict_fn" in server.log
