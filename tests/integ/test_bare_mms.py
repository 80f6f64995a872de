"""Our handler under someone's own MMS, with no front."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.models import with_script
from tests.support.servers import eventually, free_port, needs_mms

SCRIPT = """
    def load_fn(model_dir): pass
    def predict_batch_fn(batch, model):
        texts = [data["inputs"] for data in batch]
        return [{"text": text.upper(), "batch": len(batch)} if text else ValueError("empty") for text in texts]
"""


@needs_mms
@pytest.mark.parametrize("mms_decodes", ["true", "false"])
def test_one_bad_request_in_a_batch_of_mms(tmp_path, mms_decodes):
    url = f"http://127.0.0.1:{free_port()}"
    with_script(tmp_path / "store/shout", SCRIPT)
    (tmp_path / "config.properties").write_text(
        f"inference_address={url}\nmanagement_address={url}\ndecode_input_request={mms_decodes}\n"
        "default_service_handler=sagemaker_hf_inference.workers.mms.handler\n"
    )
    mms = subprocess.Popen(
        [sys.executable, "-m", "mms.model_server", "--start", "--foreground", "--model-store", "store"],
        cwd=tmp_path,
        env=os.environ | dict.fromkeys(["TMPDIR", "TEMP"], str(tmp_path)),  # MMS puts its workers' sockets in TEMP
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    client = httpx.Client(base_url=url, timeout=60, trust_env=False)

    def register():
        try:
            return client.post(
                "/models?url=shout&model_name=shout&batch_size=4&max_batch_delay=20000&initial_workers=1"
            )
        except httpx.TransportError:
            return None

    try:
        assert eventually(register).status_code == 200
        requests = [{"json": {"inputs": text}} for text in ("a", "", "c")]
        requests.append({"content": "é".encode(), "headers": {"Content-Type": "text/plain"}})
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda request: client.post("/predictions/shout", **request), requests))
    finally:
        client.close()
        os.killpg(mms.pid, signal.SIGKILL)
        mms.wait()
    assert [reply.status_code for reply in replies] == [200, 400, 200, 200]
    assert [replies[index].json() for index in (0, 2, 3)] == [{"text": text, "batch": 4} for text in "ACÉ"]
    assert replies[1].json()["message"] == "empty"
