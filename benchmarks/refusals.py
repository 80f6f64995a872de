"""Send hostile requests to real servers under a cap on memory, and time each reply and /ping beside it."""

import argparse
import gzip
import json
import resource
import socket
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil
from PIL import Image

from tests.support import models
from tests.support.media import in_base64, tone
from tests.support.servers import Server

MOST_SECONDS, MOST_BYTES = 2, 2 * 10**9
PROSE = "The queue did not move, and nobody on the quay could say why. "
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask(inputs, **parameters):
    return {"content": json.dumps({"inputs": inputs, "parameters": parameters}).encode()}


def body(content, content_type="application/json", url="/invocations", **headers):
    return {"url": url, "content": content, "headers": {"Content-Type": content_type, **headers}}


def cases():
    """For each server: its model, its variables, and each request with the status that it should get."""
    letters, part = ["a"] * 10**6, b'--b\r\nContent-Disposition: form-data; name="%d"\r\n\r\na\r\n'
    form = b"".join(part % number for number in range(130_000)) + b"--b--\r\n"
    instances = b'{"instances": [%s1]}' % (b"[]," * 2_300_000)
    empty_members = gzip.compress(b"") * 100_000
    yield models.SENTIMENT, {}, {
        "a million inputs": (413, ask(letters)),
        "a million lines": (413, body(b'"a"\n' * 10**6, "application/jsonlines")),
        "a million rows": (413, body(b"a\n" * 10**6, "text/csv")),
        "700,000 blank rows": (400, body(b"\n" * 700_000, "text/csv")),
        "100 MB of empty lists": (413, body(b"[" + b"[]," * 33_000_000 + b"1]")),
        "a 5 MB text": (200, ask(PROSE * 80_000, truncation=True)),
        "a 5 MB text, not to be cut": (400, ask(PROSE * 80_000)),
        "a 5 MB text, in windows": (413, ask(PROSE * 80_000, long_text="max")),
        "5 MB of spaces": (413, ask(" " * 5_000_000)),
        "100,000 empty gzip members": (400, body(empty_members, **{"Content-Encoding": "gzip"})),
        "a gzip bomb": (413, body(gzip.compress(bytes(10**7)) * 100, **{"Content-Encoding": "gzip"})),
        "7 MB for TF Serving": (413, body(instances, url="/v1/models/model:predict")),
        "a 7 MB form": (413, body(form, "multipart/form-data; boundary=b", "/predictions/model")),
        "a 30 MB header": (431, b"GET /ping HTTP/1.1\r\nX: " + b"a" * 30_000_000 + b"\r\n\r\n"),
    }  # fmt: skip
    yield models.SENTIMENT, {"HF_TASK": "zero-shot-classification"}, {
        "texts times labels": (413, ask(letters[:2000], candidate_labels=letters[:2000])),
        "long texts times labels": (413, ask([PROSE * 40] * 300, candidate_labels=letters[:300])),
    }  # fmt: skip
    yield models.EMBEDDINGS, {"HF_TASK": "feature-extraction"}, {
        "an answer of 10 GB": (413, ask([PROSE * 10] * 10_000)),
    }  # fmt: skip
    yield models.QUESTIONS, {}, {
        "a 5 MB context": (413, ask({"question": "Who?", "context": PROSE * 80_000})),
        "windows that hardly move": (413, ask({"question": "Who?", "context": PROSE * 8000}, doc_stride=378)),
    }  # fmt: skip
    yield models.GENERATION, {}, {
        "code": (400, ask("a", custom_generate="/tmp", trust_remote_code=True)),
        "20,000 beams": (413, ask("a", num_beams=20_000)),
        "1e8 tokens in a static cache": (413, ask("a", max_new_tokens=10**8, cache_implementation="static")),
        "1e6 tokens in a static cache": (400, ask("a", max_new_tokens=10**6, cache_implementation="static")),
    }  # fmt: skip
    yield CHAT, {}, {
        "a template": (400, ask([{"role": "user", "content": "a"}], tokenizer_encode_kwargs={"chat_template": "a"})),
        "a 9,000-token prompt": (400, ask("word " * 9000)),
        "a 9,000-token chat": (400, ask([{"role": "user", "content": "word " * 9000}])),
        "a 5 MB prompt": (400, ask(PROSE * 80_000)),
    }  # fmt: skip
    yield "google/vit-base-patch16-224", {}, {
        "twenty 100-megapixel images": (413, ask([in_base64(Image.new("1", (10_000, 10_000)))] * 20)),
    }  # fmt: skip
    yield models.SPEECH, {}, {
        "five hours in 300 files": (413, ask([in_base64(tone(60, 1000))] * 300)),
    }  # fmt: skip


def cap_memory(server):
    """Let each process grow by no more than the cap. Threads and libraries reserve much that they never use."""
    front = psutil.Process(server.process.pid)
    for process in [front, *front.children(recursive=True)]:
        if process.name() != "java":
            cap = process.memory_info().vms + MOST_BYTES - process.memory_info().rss
            resource.prlimit(process.pid, resource.RLIMIT_AS, (cap, cap))


def send(server, request):
    if isinstance(request, dict):
        return server.client.post(**{"url": "/invocations"} | request).status_code
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        with suppress(ConnectionError):
            connection.sendall(request)
        return int(connection.recv(12)[9:])


def timed(server, request):
    """The status, the seconds that it took, and the slowest /ping meanwhile."""
    is_done, pings = threading.Event(), []

    def ping():
        with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as client:
            while not (pings and is_done.wait(0.01)):
                pings.append(client.get("/ping").elapsed.total_seconds())

    (pinging := threading.Thread(target=ping)).start()
    started = time.perf_counter()
    try:
        status, seconds = send(server, request), time.perf_counter() - started
    finally:
        is_done.set()
        pinging.join()
    return status, seconds, max(pings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="native", choices=["native", "mms"])
    kind, failures = parser.parse_args().server, 0
    print(f"{'Request':<32}{'Status':>7}{'Seconds':>9}{'Slowest /ping, ms':>19}")
    for model, environ, requests in cases():
        with Server(model, "--server", kind, "--workers", 1, **environ) as server:
            cap_memory(server)
            for name, (expected, request) in requests.items():
                status, seconds, ping = timed(server, request)
                failures += (has_failed := status != expected or seconds > MOST_SECONDS)
                print(f"{name:<32}{status:>7}{seconds:>9.2f}{ping * 1000:>19.0f}{'  FAILED' * has_failed}", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
