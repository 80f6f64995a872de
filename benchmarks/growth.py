"""Time each reader and writer on awkward text at one and ten times a size. It fails where time grows much faster."""

import gzip
import io
import json
import logging
import sys
import timeit
from contextlib import suppress
from functools import partial

from sagemaker_hf_inference.codecs import embedded, http_body, media_types
from sagemaker_hf_inference.codecs.csv_writer import write_csv
from sagemaker_hf_inference.codecs.decoding import content_type_of, decode
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.generation import Delta, GenerationRequest
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.core.settings import UNLIMITED_ROWS, Settings
from sagemaker_hf_inference.generation.output import TextParser
from sagemaker_hf_inference.handler.request import RequestState
from sagemaker_hf_inference.server.protocols import open_inference, tf_serving, torchserve

SIZE, MOST_GROWTH = 20_000, 30
SETTINGS = Settings(hub_token="token", max_form_fields=10**9, **UNLIMITED_ROWS)
# Each is repeated to the size, between each of the starts and ends.
FILLERS = ['"', '""', '"a\n', '""\n', " ", "\n", "\r", " \n", ",", ";\n", "\t", "[", "[],", "\\", '\\"', "1", "=", "%"]
FILLERS += ["a,b\n", "{}\n", 'a="', "\r\n--b", "\r\n--b\r\na: b\r\n\r\n", "-"]
FRAMES = [("", ""), ('"', "x"), ("-", "x"), ("text,a\n", '"'), ("--b\r\n\r\n", "")]


def read(content_type, text):
    for reader in decode(body := text.encode(), content_type_of(content_type, body), SETTINGS).readers:
        reader()


def print_in_pieces(text):
    stream = logs.for_printing(io.StringIO(), SETTINGS)
    for start in range(0, len(text), 4):
        stream.write(text[start : start + 4])


def release_in_pieces(text):
    stops = TextParser(GenerationRequest(stop=["  x", '""x'], include_stop=False))
    for start in range(0, len(text), 4):
        stops.parse(Delta(text[start : start + 4]))


def find_keys(text):
    RequestState(Request("id", text.encode()), SETTINGS, has_own_postprocess=False).caller.names("a")


def echo_header(text):
    state = RequestState(Request("id", b"{}"), SETTINGS, has_own_postprocess=False)
    state.processor.add_response_property(text, text)
    state.response(b"", "")


def tensor(text):
    described = {"name": "TEXT", "datatype": "BYTES", "shape": [len(text)], "data": list(text)}
    open_inference.read_call(json.dumps({"inputs": [described]}).encode(), None, open_inference.TEXT, SETTINGS)


EMPTY_MEMBER = gzip.compress(b"")
WORK = {
    **{
        f"reading {kind}": partial(read, kind) for kind in ("text/csv", "application/json", "application/jsonlines", "")
    },
    "a wide CSV header": lambda text: read("text/csv", "text" + ",a" * (len(text) // 20) + "\na" * (len(text) // 20)),
    "writing CSV": lambda text: write_csv([{"text": text}], SETTINGS),
    "Accept": lambda text: media_types.negotiate(text, ("text/csv",)),
    "Accept, for a hook": lambda text: media_types.first_choice("a/b;" + text, media_types.JSON),
    "Content-Type": lambda text: media_types.MediaType.parse("a;" + text).parameter("charset"),
    "base64": lambda text: embedded.file_bytes(text, "image", Budget(SETTINGS)),
    "a multipart form": lambda text: torchserve.from_form(text.encode(), "a; boundary=b", SETTINGS),
    "a URL-encoded form": lambda text: torchserve.recognised(b"data=" + text.encode(), media_types.FORM),
    "gzip members": lambda text: http_body.expand(EMPTY_MEMBER * (len(text) // 20), 10**6, SETTINGS),
    "Triton's tensors": tensor,
    "TF Serving's rows": lambda text: tf_serving.TfPredict(text.split()).translate(SETTINGS),
    "OpenAI's stop texts": release_in_pieces,
    "a request's keys": find_keys,
    "a response header": echo_header,
    "a hook's prints": print_in_pieces,
}


def forget_headers():
    """Parsed headers are cached, and a repeat would only time the cache."""
    for cached in [*vars(media_types).values(), media_types.MediaType.parse]:
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()


def seconds(work, text):
    def run():
        with suppress(InferenceError):
            work(text)

    return min(timeit.repeat(run, setup=forget_headers, number=1, repeat=2))


def main():
    logging.disable()
    worst = 0
    print(f"{'Work':<34}{'Growth':>7}{'ms':>8}  On")
    for name, work in WORK.items():
        results = []
        for filler in FILLERS:
            for start, end in FRAMES:
                small, large = (seconds(work, start + filler * (n // len(filler)) + end) for n in (SIZE, 10 * SIZE))
                # Below a millisecond, caches and the clock say more than the algorithm.
                results.append((large / max(small, 1e-3), large, start + filler + end))
        growth, large, text = max(results)
        worst = max(worst, growth)
        print(f"{name:<34}{growth:>6.0f}x{large * 1000:>8.0f}  {text!r}", flush=True)
    sys.exit(1 if worst > MOST_GROWTH else 0)


if __name__ == "__main__":
    main()
