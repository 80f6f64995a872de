"""Each reader of a caller's or a user's bytes, as a function for fuzzers, with examples to start from.

A target returns or raises InferenceError or StartupError. Anything else is a fault, as is a broken assertion in it.
"""

import contextlib
import gzip
import io
import json
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from sagemaker_hf_inference.codecs import http_body, json_format, media_types, query
from sagemaker_hf_inference.codecs.decoding import content_type_of, decode
from sagemaker_hf_inference.codecs.encoding import encode
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.generation import pack
from sagemaker_hf_inference.core.messages import Description
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import fetch
from sagemaker_hf_inference.server.calls import read_body
from sagemaker_hf_inference.server.protocols import (
    inference_endpoints,
    invocations,
    open_inference,
    openai,
    openai_audio,
    openai_embeddings,
    openai_requests,
    tei,
    tf_serving,
    tgi,
    torchserve,
)
from tests.support.media import file_of, picture

SETTINGS = Settings(max_image_pixels=10**6)
OFFERED = ("application/json", "application/jsonlines", "text/csv")


def echo(body, content_type, settings=SETTINGS):
    decoded = decode(body, content_type_of(content_type, body), settings)
    values = [read() for read in decoded.readers]
    if content_type == "text/csv":
        encode([values[0]["inputs"]], "text/csv", decoded, settings)
    return values


def csv(data):
    options = [{}, {"batch_job": True}, {"csv_header": "id;text"}, {"csv_column": "a"}][len(data) % 4]
    (value,) = echo(data, "text/csv", Settings(**options))
    assert all(isinstance(row, str | dict) for row in value["inputs"])


def json_lines(data):
    """Also holds the quick count of depth to the parser's own result."""

    def depth(value):
        items = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth, items), default=0) if isinstance(value, dict | list) else 0

    with contextlib.suppress(ValueError, RecursionError):
        levels = depth(json.loads(text := data.decode(), object_pairs_hook=lambda pairs: [one for _, one in pairs]))
        json_format.check_json_limits(text, Settings(max_json_depth=levels))
        with contextlib.suppress(InferenceError):
            json_format.check_json_limits(text, Settings(max_json_depth=levels - 1))
            assert not levels
    echo(data, OFFERED[len(data) % 2])


def accept(data):
    header = data.decode("latin-1")
    media_types.first_choice(header, OFFERED[0])
    with contextlib.suppress(InferenceError):
        echo(b'{"inputs": "\xc3\xa9"}', header)
    assert media_types.negotiate(header, OFFERED).kind in OFFERED


def tensors(data):
    length = data.find(b"\0") if b"\0" in data else None
    layout = open_inference.ZERO_SHOT if b"sequence" in data else open_inference.TEXT
    body = data.replace(b"\0", b"", 1)
    assert all(json.loads(one) for one in open_inference.read_call(body, length, layout, SETTINGS)[0])


def forms(data):
    with contextlib.suppress(InferenceError):
        openai_audio.read_form(data, "multipart/form-data; boundary=b", "transcribe", SETTINGS)
    torchserve.recognised(b"data=" + data, media_types.FORM)
    torchserve.recognised(*torchserve.from_form(data, "multipart/form-data; boundary=b", SETTINGS))


TASKS_AT_THE_ROOT = (
    *("text-generation", "text-classification", "sentence-embeddings", "summarization", "text-to-audio"),
    *("visual-question-answering", "document-question-answering", "automatic-speech-recognition"),
)


def described(task):
    return Description(
        None, dict.fromkeys(["load", "preprocess", "predict", "postprocess"], "default"), task, None, True
    )


def queries(data):
    text = data.decode(errors="replace")
    json.dumps([query.read_query(text), query.read_attributes({query.CUSTOM_ATTRIBUTES: text})])


def calls(data):
    for kind, *more in (
        *([kind] for kind in (tf_serving.TfPredict, openai_embeddings.EmbeddingsBody, tei.Tokenize)),
        *([kind, described("text-classification")] for kind in (tei.Embed, tei.Similarity, tei.Rerank, tei.Predict)),
    ):
        with contextlib.suppress(InferenceError):
            read_body(data, kind, SETTINGS).translate(SETTINGS, *more)
    for read, *more in (
        [
            lambda data, settings: openai_requests.read_chat(
                read_body(data, openai_requests.ChatBody, settings), settings
            )
        ],
        [lambda data, settings: openai.read_completion(read_body(data, openai.CompletionBody, settings), settings)],
        *(
            [lambda data, settings, place=place: invocations._read(data, "", [place], settings, described("any"))]
            for place in range(len(invocations.GUESTS))
        ),
        [tgi._read_call, False, described("text-generation")],
        *([inference_endpoints.read_call, "a=1", described(task)] for task in TASKS_AT_THE_ROOT),
    ):
        with contextlib.suppress(InferenceError):
            if tools := getattr(asked := read(data, *more, SETTINGS), "tools", None):
                pack(tools.added_to(asked.request))


def compressed(data):
    body = http_body.expand(data, 10**5, SETTINGS)
    with contextlib.suppress(OSError, EOFError):
        assert body is None or body == gzip.decompress(data)


def arrays(data):
    echo(data, "application/x-npy")


def images(data):
    assert echo(data, "image/png")[0]["inputs"].mode == "RGB"


def archives(data):
    with tempfile.TemporaryDirectory() as root:
        (scratch := Path(root, "a/b/scratch")).mkdir(parents=True)
        Path(root, "model.tar").write_bytes(data if data.startswith(b"PK") else with_checksums(data))
        try:
            assert Path(fetch(f"{root}/model.tar", SETTINGS, scratch).folder).is_relative_to(scratch)
        finally:
            outside = {path.name for folder in (Path(root), *scratch.parents[:2]) for path in folder.iterdir()}
            assert outside == {"model.tar", "a", "b", "scratch"}


def with_checksums(tar):
    """Mend each header's checksum, or hardly any change would get past it."""
    blocks = [tar[start : start + 512] for start in range(0, len(tar), 512)]

    def mended(block):
        return block[:148] + b"%06o\0 " % (sum(block[:148] + block[156:]) + 256) + block[156:]

    return b"".join(mended(block) if block[257:262] == b"ustar" else block for block in blocks)


def _tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, kind in [("m/config.json", b"0"), ("m/link", b"2"), ("m/hard", b"1"), ("m/é" * 30, b"5")]:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, {b"2": "config.json", b"1": "m/config.json"}.get(kind, "")
            tar.addfile(member)
    return file.getvalue()[:3584]


def _mar(compression):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as mar:
        mar.writestr("MAR-INF/MANIFEST.json", '{"model": {"handler": "h.py", "requirementsFile": "r"}}')
        mar.writestr("h.py", "pass")
    return file.getvalue()


def _npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _tensor(name, shape, **more):
    return {"name": name, "shape": shape, "datatype": "BYTES", **more}


def _json(value):
    return json.dumps(value).encode()


_PART = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n%s\r\n\r\nYQ==\r\n'
_BINARY = _json({"inputs": [_tensor("TEXT", [1], parameters={"binary_data_size": 5})], "id": "a", "parameters": {}})
EXAMPLES = {
    csv: [b'Title\n\nid;text\r\n1;"a ""b"";\nc"\n', b"sep=,\nquestion,context\n-1,=b\n", "inputs\na".encode("utf-16")],
    json_lines: [b'{"inputs": "a\\"["}\n\n{"inputs": [1e9, {"b": NaN}]}\r\n', b'{\n "a": [[["\\\\", "]"]]]\n}'],
    accept: [b'text/csv;q=0.5, */*;q=0, application/json; charset="utf-8"', b"text/plain; charset=utf-16"],
    tensors: [
        _BINARY + b"\0" + struct.pack("<I", 1) + b"a",
        _json({"inputs": [_tensor("sequence", [1, 1], data=["a"]), _tensor("labels", [1, 2], data=[["b", ""]])]}),
        _json({"inputs": [_tensor("TEXT", [1], data=["a"])], "outputs": [{"name": "PREDICTION", "parameters": {}}]}),
    ],
    forms: [
        _PART % (b"file", b"Content-Type: audio/wav") + _PART % (b"temperature", b"A: b") + b"--b--\r\n",
        _PART % (b"a", b"Content-Type: text/plain")
        + _PART % (b"b", b"Content-Transfer-Encoding: base64")
        + b"--b--\r\n",
    ],
    calls: [
        b'{"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": "{}"}}]}], '
        b'"tools": [{"function": {"name": "a", "parameters": {"$ref": "#"}}}], "tool_choice": "required", '
        b'"logit_bias": {"1": 2}, "logprobs": true, "response_format": {"type": "json_object"}, "parameters": {}}',
        b'{"input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}, {"type": "reasoning"}, '
        b'{"type": "function_call", "name": "a"}, {"type": "function_call_output", "output": "a"}], "tool_choice": '
        b'{"type": "function", "name": "a"}, "tools": [{"type": "function", "name": "a"}], "text": {"format": null}}',
        b'{"query": "a", "documents": ["b", {"text": "c"}], "rank_fields": ["text"], "top_n": 1, "api_version": 2}',
        b'{"inputs": "a", "parameters": {"top_k": 2, "return_full_text": false}, "stream": true}',
        b'{"instances": [{"b64": "YQ=="}, [1], {"text": {"b64": "/w=="}}], "signature_name": ""}',
        b'{"inputs": {"input_ids": [[1]], "a": [2]}, "input": ["a"], "dimensions": 2, "encoding_format": "float"}',
        b'{"messages": [{"role": "user", "content": [{"text": "a"}]}], "prompt": "a", "n": 2, "stop": ["a"], '
        b'"seed": 1, "temperature": 0.5, "max_tokens": 3, "stream_options": {"include_usage": true}}',
        b'{"inputs": [["a"], ["b", "c"]], "query": "a", "texts": ["b"], "truncate": true, "return_text": true}',
        b'{"inputs": "a", "question": "b", "truncation_direction": "Left", "parameters": {"generate_parameters": {}, '
        b'"generation_parameters": {"a": 1}, "word_boxes": [], "top_k": 1}}',
        b'{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}',
    ],
    queries: [b"top_k=2&labels=a,b&x=%5B1%5D&x=True", b'a=1; b=c,d, e={"f": [1]}', b'{"parameters": {"a": NaN}}'],
    compressed: [gzip.compress(b"ab" * 300) + gzip.compress(b"")],
    arrays: [_npy(np.eye(2)), _npy(np.array(["a", "bc"])), _npy(np.zeros(2, [("a", "i4", (2,))]))],
    images: [file_of(picture(size=(4, 4)), kind) for kind in ("PNG", "JPEG", "GIF", "TIFF", "WEBP", "BMP", "PPM")],
    archives: [_tar(), _mar(zipfile.ZIP_STORED), _mar(zipfile.ZIP_DEFLATED), _mar(zipfile.ZIP_LZMA)],
}


def read_or_refuse(target, data):
    try:
        target(data)
    except InferenceError as error:
        assert error.status in (400, 406, 413, 415)
    except StartupError:
        pass
