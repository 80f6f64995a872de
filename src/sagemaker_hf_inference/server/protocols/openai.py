"""OpenAI's calls and replies for embeddings, and the form of its errors."""

import base64
import json
import struct
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols import tei
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, dense_vectors, members_of


def texts_in(call: dict[str, Any], field: str, settings: Settings) -> list[str]:
    texts = [call[field]] if isinstance(call.get(field), str) else call.get(field)
    if not isinstance(texts, list) or not texts or not all(isinstance(text, str) for text in texts):
        raise InferenceError(f'"{field}" must be a text or a list of texts. Token ids would be of another tokenizer.')
    Limit.INPUTS.check(len(texts), settings)
    return texts


@dataclass
class _EmbeddingCall:
    model: str
    count: int
    in_base64: bool
    options: tei.Embedding


def read_embedding_call(body: bytes, settings: Settings) -> tuple[bytes, _EmbeddingCall]:
    call = read_object(body, settings)
    texts, form = texts_in(call, "input", settings), call.get("encoding_format") or "float"
    if form not in ("float", "base64"):
        raise InferenceError('"encoding_format" must be float or base64.')
    options = tei.converted(call, tei.Embedding, "input", "encoding_format", "user")
    asked = _EmbeddingCall(str(call.get("model") or ""), len(texts), form == "base64", options)
    return body_with(json.dumps(texts), members_of(options.as_parameters() | options.shaping())), asked


def write_embeddings(bodies: list[bytes], call: _EmbeddingCall, tokens: int) -> Written:
    vectors: Any = dense_vectors(value_in(bodies[0]), call.count)
    if vectors is None:
        raise InferenceError(
            f"{call.model} does not give one dense vector for each text. "
            "Use /invocations, or serve an embedding model with --task sentence-embeddings."
        )
    vectors = call.options.shaped(vectors)
    if call.in_base64:
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    usage = dict.fromkeys(["prompt_tokens", "total_tokens"], tokens)
    return write_json({"object": "list", "model": call.model, "data": data, "usage": usage}), {}


def error_body(path: str, error: InferenceError) -> Any:
    if not path.startswith("/v1/"):
        return None
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    code = {401: "invalid_api_key", 404: "model_not_found"}.get(error.status)
    message = tei.reworded(error.message) if path == "/v1/embeddings" else error.message
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
