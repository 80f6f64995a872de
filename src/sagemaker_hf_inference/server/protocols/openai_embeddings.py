"""OpenAI's embeddings, which take the options of Text Embeddings Inference too."""

import base64
import struct
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Call, invocation, listed, reply_from
from sagemaker_hf_inference.server.protocols.openai import OpenAIError
from sagemaker_hf_inference.server.protocols.tei import EmbeddingOptions, TeiError, embeds_densely, require_vectors
from sagemaker_hf_inference.server.protocols.tei_answers import WRONG_MODEL, write_vectors
from sagemaker_hf_inference.server.routes import Route

_Text = Annotated[str, msgspec.Meta(description="a text (token ids would be of another tokenizer)")]


class EmbeddingsError(OpenAIError):
    @classmethod
    def of(cls, error: InferenceError) -> OpenAIError:
        return super().of(InferenceError(TeiError.of(error).error, error.status))  # which has this route's option names


class EmbeddingsBody(EmbeddingOptions, kw_only=True):
    input: str | Annotated[list[_Text], msgspec.Meta(min_length=1)]
    encoding_format: Annotated[Literal["float", "base64", ""], msgspec.Meta(description="float or base64")] = "float"
    user: Any = None

    def translate(self, settings: Settings) -> tuple[str, bytes, Callable[..., "Embeddings"]]:
        """The model's name, its body, and what writes the reply."""
        texts = listed(self.input, settings)
        write = partial(
            _write, partial(write_vectors, len(texts), self.dimensions, self.normalize), self.encoding_format
        )
        return str(self.model or ""), invocation(texts, self.parameters() | self.shape_parameters()), write


class Embedding(msgspec.Struct, tag="embedding", tag_field="object"):
    index: int
    embedding: list[float] | str


class Embeddings(msgspec.Struct, tag="list", tag_field="object"):
    model: str
    data: list[Embedding]
    usage: dict[str, int]


@Route(
    "POST", "/v1/embeddings", "Embed texts, as OpenAI does", EmbeddingsBody, Embeddings, EmbeddingsError,
    per_model=True, suits=embeds_densely,
)  # fmt: skip
async def embeddings(call: Call) -> Response:
    name, body, write = await call.read(EmbeddingsBody.translate)
    call.choose(name)
    require_vectors(call.description, embeds_densely, 400)
    responses = await call.invoke_all([body])
    return await reply_from(responses, write, call.model.name_for(call.json_request()), responses[0].usage.tokens)


def _write(shaped: Callable[..., list[Any]], encoding: str, answers: list[Any], model: str, tokens: int) -> Embeddings:
    try:
        vectors = shaped(answers)
    except InferenceError as error:
        advice = " Or serve an embedding model with --task sentence-embeddings." * (error.status == WRONG_MODEL)
        raise InferenceError(error.message + advice) from None
    if encoding == "base64":
        vectors = [base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() for vector in vectors]
    data = [Embedding(index, vector) for index, vector in enumerate(vectors)]
    return Embeddings(model, data, {"prompt_tokens": tokens, "total_tokens": tokens})
