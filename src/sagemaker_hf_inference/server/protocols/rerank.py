"""Reranking as Cohere and Jina have it, on their own routes and on /invocations."""

import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from sagemaker_hf_inference.codecs.query import read_query
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import Description, Request, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.server.calls import Body, Call, offload, read_body, reply_from, require_answer
from sagemaker_hf_inference.server.models.served_model import ServedModel, Version
from sagemaker_hf_inference.server.protocols import tei
from sagemaker_hf_inference.server.protocols.tei_answers import write_ranks
from sagemaker_hf_inference.server.routes import ErrorBody, Route

_V2_TOKENS_PER_DOC = 4096  # Cohere's default

Document = dict[str, Any]


class RerankError(ErrorBody):
    id: str
    message: str  # which Cohere's clients read
    detail: str  # and Jina's

    @classmethod
    def of(cls, error: InferenceError) -> "RerankError":
        message = tei.TeiError.of(error).error  # which has this route's option names
        return cls(logs.request_id.get(), message, message)


class RelevantSpans(Body):
    mode: Annotated[Literal["disabled"], Meta(description="disabled, as these models score whole documents")]
    threshold: float | None = None
    max_spans: int | None = None


class RerankBody(tei.RankingOptions, kw_only=True):
    documents: Annotated[list[str | Document], Meta(min_length=1)]
    rank_fields: Annotated[list[str], Meta(max_length=100)] | None = None
    return_documents: bool | None = None
    relevant_spans: RelevantSpans | None = None
    return_embeddings: Annotated[bool, Meta(description="false")] = False
    api_version: Literal[1, 2] | None = None  # which Cohere's client for SageMaker sends in place of a path
    priority: Annotated[int, Meta(ge=0)] = 0  # these two change no answer
    user: Any = None

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        fields = super().respell(fields)
        if fields.get("truncate") is None:  # which Jina calls truncation
            fields["truncate"] = fields.pop("truncation", None)
        return fields

    def __post_init__(self) -> None:
        if self.return_embeddings:
            raise InferenceError('A cross-encoder makes no embeddings. Leave out "return_embeddings".')

    def translate(self, settings: Settings, model: Description, version: int | None) -> tuple[bytes, "_Form"]:
        """`version` is Cohere's. A call with none may be Jina's, which gets its documents back unasked."""
        version = self.api_version or version
        if version == 2 and (model.facts.max_tokens or 0) > _V2_TOKENS_PER_DOC and model.uses_defaults("predict"):
            reads_all = self.truncate is False or self.long_text or self.max_chunks_per_doc
            self.max_tokens_per_doc = self.max_tokens_per_doc or (None if reads_all else _V2_TOKENS_PER_DOC)
        body = self.invocation([self._text_of(place) for place in range(len(self.documents))], settings, model)
        echoes = version is None if self.return_documents is None else self.return_documents
        return body, _Form(
            len(self.documents),
            self.top_n,
            json.dumps(self.documents) if echoes else None,
            version,
            str(self.model or ""),
        )

    def _text_of(self, place: int) -> str:
        if isinstance(document := self.documents[place], str):
            return document
        parts = [
            document[name] for name in dict.fromkeys(self.rank_fields or ["text"]) if document.get(name) is not None
        ]
        if not parts or not all(isinstance(part, str) for part in parts):
            advice = 'Each of "rank_fields" that it has must be a text' if self.rank_fields else 'It must have a "text"'
            raise InferenceError(f'Document {place} has no text to rank. {advice}. "rank_fields" names what is read.')
        return "\n".join(parts)


@dataclass
class _Form:
    """What a reply needs to know of its call."""

    count: int
    top_n: int | None
    documents_as_json: str | None
    version: int | None
    model: str


_Asked = tuple[bytes, _Form]  # with the body for the model


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: Document | None = None


class Reranking(Struct):
    id: str
    results: list[RerankResult]
    meta: dict[str, dict[str, Any]]
    model: str  # these two are Jina's
    usage: dict[str, int]


@Route(
    "POST", ["/v1/rerank", "/v2/rerank"], "Rank documents for a query, as Cohere and Jina do", RerankBody, Reranking,
    RerankError, per_model=True, suits=tei.ranks,
)  # fmt: skip
async def rerank(call: Call) -> Response:
    call.choose(await tei.model_named(call, body := await call.body()), tei.ranks)
    if call.description.task and not tei.ranks(call.description):
        raise InferenceError(tei.wrong_model(call, tei.A_RANKER).message)
    is_cohere = call.headers.get("x-fern-sdk-name", "").startswith("cohere")  # which all its clients send
    version = 2 if call.path.endswith("/v2/rerank") else 1 if is_cohere else None
    asked = await offload(len(body), _read, body, call.settings, call.description, version)
    return await call.while_connected(answer(call.model, call.json_request(), asked, call.deployment.version))


def takes_calls(model: Description) -> bool:
    """Whether such a body on /invocations is ours to read, and not a hook's."""
    return tei.ranks(model) and model.uses_defaults("preprocess", "predict")


def _read(body: bytes, settings: Settings, model: Description, version: int | None) -> _Asked:
    return read_body(body, RerankBody, settings).translate(settings, model, version)


def read_invocation(fields: dict[str, Any], query: str, settings: Settings, model: Description) -> _Asked | None:
    if "texts" in fields or "text" in fields:
        return None
    options = {name: value for name, value in read_query(query).items() if name in RerankBody.__struct_fields__}
    return convert(RerankBody.respell(options | fields), RerankBody).translate(settings, model, None)


async def answer(model: ServedModel, empty: Request, asked: _Asked, pin: Version | None) -> Response:
    body, form = asked
    empty = model.choosing(empty, form.model)
    ranks = await model.answer(replace(empty, body=body, query="", wants_whole=True), pin)
    assert isinstance(ranks, Response)
    require_answer(ranks)
    reply = await reply_from([ranks], _write, form, empty.id, model.name_for(empty), ranks.usage.tokens)
    return tei.within_limit(reply, model.settings)


def _write(answers: list[Any], form: _Form, request_id: str, model: str, tokens: int) -> Reranking:
    ranks = write_ranks(form.count, form.top_n, None, answers)
    results = [RerankResult(rank.index, rank.score) for rank in ranks]
    documents = json.loads(form.documents_as_json or "[]")
    for result in results if documents else ():
        result.document = {"text": given} if isinstance(given := documents[result.index], str) else given
    meta: dict[str, Any] = {"api_version": {"version": str(form.version or 1)}, "tokens": {"input_tokens": tokens}}
    return Reranking(request_id, results, meta, model, {"total_tokens": tokens})
