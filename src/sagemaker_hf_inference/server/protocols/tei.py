"""Text Embeddings Inference: dense, sparse and token vectors, similarity, reranking, classification and tokens."""

import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import (
    Body,
    Call,
    invocation,
    listed,
    offload,
    read_body,
    reply_from,
    without_nulls,
)
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.protocols.tei_answers import (
    WRONG_MODEL,
    Label,
    Rank,
    SparseValue,
    write_labels,
    write_ranks,
    write_similarities,
    write_sparse,
    write_token_vectors,
    write_vectors,
)
from sagemaker_hf_inference.server.routes import ErrorBody, Route

EMBEDDING_TASKS = ("sentence-embeddings", "sentence-similarity", "sparse-embeddings")

_Texts = Annotated[list[str], msgspec.Meta(min_length=1)]
Positive = Annotated[int, msgspec.Meta(ge=1)]
_Translation = tuple[bytes, Callable[[list[Any]], Any]]  # the body for the model, and what writes the reply


class TeiError(ErrorBody):
    error: str
    error_type: str

    @classmethod
    def of(cls, error: InferenceError) -> "TeiError":
        is_callers = error.status < 500 and error.status != WRONG_MODEL
        kind = "Validation" if is_callers else "Overloaded" if error.status == 503 else "Backend"
        return cls(error.message.replace('"truncation"', '"truncate"'), kind)


class _TeiBody(Body, kw_only=True):
    model: Any = None
    nested: dict[str, Any] | None = msgspec.field(default=None, name="parameters")

    @classmethod
    def respell(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Options may stand in "parameters" too."""
        while isinstance(fields.get("parameters"), dict):
            fields |= without_nulls(**fields.pop("parameters"))
        return fields


class _Truncation(_TeiBody, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None
    long_text: Literal["mean", "max"] | None = None
    adapter_id: str | None = None

    def parameters(self) -> dict[str, Any]:
        side = "left" if self.truncation_direction in ("Left", "left") else None
        return without_nulls(
            truncation=self.truncate, truncation_side=side, long_text=self.long_text, adapter_id=self.adapter_id
        )

    def truncating_parameters(self, settings: Settings) -> dict[str, Any]:
        """These routes truncate by default, unless the settings say otherwise. Not every task does."""
        parameters = self.parameters()
        is_open = {"truncation", "long_text"}.isdisjoint([*parameters, *(settings.parameters or ())])
        return parameters | ({"truncation": True} if is_open else {})

    def scoring_parameters(self, settings: Settings, model: Description) -> dict[str, Any]:
        is_ours = _scores(model) and model.uses_defaults("predict")
        return self.truncating_parameters(settings) if is_ours else self.parameters()


class _Prompting(_Truncation, kw_only=True):
    prompt_name: str | None = None
    prompt: str | None = None

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | without_nulls(prompt_name=self.prompt_name, prompt=self.prompt)


class EmbeddingOptions(_Prompting, kw_only=True):
    normalize: bool = True
    dimensions: Positive | None = None

    def shape_parameters(self) -> dict[str, Any]:
        """What only the model can do: leave its own normalization out, or be wider than it was saved."""
        return without_nulls(dimensions=self.dimensions, normalize=None if self.normalize else False)


class Embed(EmbeddingOptions, kw_only=True):
    inputs: str | _Texts

    def translate(self, settings: Settings, model: Description) -> _Translation:
        texts = listed(self.inputs, settings)
        shape = self.shape_parameters() if embeds(model) and model.uses_defaults("predict") else {}
        write = partial(write_vectors, len(texts), self.dimensions, self.normalize)
        return invocation(texts, self.parameters() | shape), write


class EmbedSparse(_Prompting, kw_only=True):
    inputs: str | _Texts

    def translate(self, settings: Settings, model: Description) -> _Translation:
        texts = listed(self.inputs, settings)
        return invocation(texts, self.parameters()), partial(write_sparse, len(texts))


class EmbedAll(_Prompting, kw_only=True):
    inputs: str | _Texts

    def translate(self, settings: Settings, model: Description) -> _Translation:
        texts, parameters = listed(self.inputs, settings), self.parameters()
        if self.long_text:
            raise InferenceError('"long_text" is for one vector for each text. Leave it out, and split long texts.')
        if model.facts.vectors == "dense":
            parameters["output_value"] = "token_embeddings"
        if is_plain := model.task == "feature-extraction" and model.uses_defaults("predict"):
            parameters = self.truncating_parameters(settings)
        return invocation(texts, parameters), partial(write_token_vectors, len(texts), is_plain)


class Comparison(Body):
    source_sentence: str
    sentences: _Texts


class Similarity(_Prompting, kw_only=True):
    inputs: Comparison

    def translate(self, settings: Settings, model: Description) -> _Translation:
        body = invocation(msgspec.structs.asdict(self.inputs), self.parameters())
        return body, partial(write_similarities, len(self.inputs.sentences))


class RankingOptions(_Prompting, kw_only=True):
    query: str
    raw_scores: bool = False
    top_n: Positive | None = None
    instruction: str | None = None
    max_tokens_per_doc: Positive | None = None
    max_chunks_per_doc: Positive | None = None

    def invocation(self, texts: list[str], settings: Settings, model: Description) -> bytes:
        inputs: Any = {"query": self.query, "texts": listed(texts, settings)}
        # A cross-encoder's architecture implies that task, whose hooks expect pairs. A template needs the ranking.
        if model.task == "text-classification" and "instruction" not in (model.facts.parameters or ()):
            Limit.BODY_BYTES.check(len(texts) * len(self.query), settings)
            inputs = [{"text": self.query, "text_pair": text} for text in texts]
        parameters = self.scoring_parameters(settings, model) | without_nulls(
            instruction=self.instruction,
            max_tokens_per_doc=self.max_tokens_per_doc,
            max_chunks_per_doc=self.max_chunks_per_doc,
            function_to_apply="none" if self.raw_scores else "sigmoid",
        )
        if "top_k" in (settings.parameters or {}):
            parameters["top_k"] = None
        return invocation(inputs, parameters)


class Rerank(RankingOptions, kw_only=True):
    texts: _Texts
    return_text: bool = False

    def translate(self, settings: Settings, model: Description) -> _Translation:
        write = partial(write_ranks, len(self.texts), self.top_n, json.dumps(self.texts) if self.return_text else None)
        return self.invocation(self.texts, settings, model), write


class Predict(_Truncation, kw_only=True):
    inputs: str | Annotated[list[str | list[str]], msgspec.Meta(min_length=1)]
    raw_scores: bool = False

    def translate(self, settings: Settings, model: Description) -> _Translation:
        given = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        is_single = all(isinstance(one, str) for one in given)
        rows: list[Any] = [given] if is_single else given
        if not all(isinstance(row, list) and len(row) in (1, 2) for row in rows):
            raise InferenceError('"inputs" is a text, a pair ["a", "b"], or a batch such as [["a"], ["b", "c"]].')
        inputs = [row[0] if len(row) == 1 else {"text": row[0], "text_pair": row[1]} for row in rows]
        activation = without_nulls(function_to_apply="none" if self.raw_scores else model.facts.activation)
        if model.takes_adapters and not self.raw_scores:  # each of which has its own
            activation = {"raw_scores": False} if model.uses_defaults("preprocess", "predict") and activation else {}
        parameters = self.scoring_parameters(settings, model) | {"top_k": None} | activation
        return invocation(inputs, parameters), partial(write_labels, len(rows), is_single)


class Tokenize(_TeiBody, kw_only=True):
    inputs: str | _Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def translate(self, settings: Settings) -> tuple[bytes, bool]:
        """The body for the tokenizer, and whether it has a text alone."""
        fields = {"add_special_tokens": self.add_special_tokens, "prompt_name": self.prompt_name}
        return json.dumps({"inputs": listed(self.inputs, settings), **fields}).encode(), isinstance(self.inputs, str)


class _Named(msgspec.Struct):
    model: Any = None


class TextToken(msgspec.Struct):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


def embeds(model: Description) -> bool:
    return model.task in EMBEDDING_TASKS


def _kind_of(model: Description) -> str | None:
    """Of a model's vectors, unless a hook may answer with others."""
    return model.facts.vectors if model.uses_defaults("predict", "postprocess") else None


def embeds_densely(model: Description) -> bool:
    return embeds(model) and _kind_of(model) in (None, "dense")


def _embeds_sparsely(model: Description) -> bool:
    return embeds(model) and _kind_of(model) in (None, "sparse")


def _embeds_tokens(model: Description) -> bool:
    return model.task == "feature-extraction" or (embeds(model) and _kind_of(model) != "sparse")


def require_vectors(model: Description, suits: Callable[[Description], bool], status: int = WRONG_MODEL) -> None:
    """Refuse an embedding model whose vectors are of another kind than the route's."""
    if (kind := _kind_of(model)) and not suits(model):
        raise InferenceError(
            f"This is a {kind} model, and this route gives other vectors. Use {_ROUTE_FOR[kind]}.", status
        )


def _scores(model: Description) -> bool:
    return model.task in ("text-classification", "text-ranking")


def ranks(model: Description) -> bool:
    return model.task == "text-ranking" or (_scores(model) and model.facts.labels == 1)


def _tokenizes(model: Description) -> bool:
    return model.facts.has_tokenizer


_route = partial(Route, "POST", errors=TeiError, per_model=True)
_AN_EMBEDDER = "an embedding model, such as one served with --task sentence-embeddings"
A_RANKER = "a cross-encoder with one score, or a causal reranker served with --task text-ranking"
_ROUTE_FOR = {"dense": "/embed", "sparse": "/embed_sparse", "multi-vector": "/embed_all"}


@_route("/embed", "Embed texts", Embed, list[list[float]], suits=embeds_densely)
async def embed(call: Call) -> Response:
    return await _relay(call, Embed, embeds_densely, _AN_EMBEDDER)


@_route("/embed_sparse", "Embed texts as sparse vectors", EmbedSparse, list[list[SparseValue]], suits=_embeds_sparsely)
async def embed_sparse(call: Call) -> Response:
    return await _relay(call, EmbedSparse, _embeds_sparsely, "a SPLADE model, served with --task sparse-embeddings")


@_route("/embed_all", "Embed each token of texts", EmbedAll, list[list[list[float]]], suits=_embeds_tokens)
async def embed_all(call: Call) -> Response:
    return await _relay(call, EmbedAll, _embeds_tokens, _AN_EMBEDDER)


@_route("/similarity", "Compare sentences with one", Similarity, list[float], suits=embeds)
async def similarity(call: Call) -> Response:
    return await _relay(call, Similarity, embeds, _AN_EMBEDDER)


@_route("/rerank", "Rank texts for a query", Rerank, list[Rank], suits=ranks)
async def rerank(call: Call) -> Response:
    return await _relay(call, Rerank, ranks, A_RANKER)


@_route("/predict", "Score texts or pairs with every label", Predict, list[Label | list[Label]], suits=_scores)
async def predict(call: Call) -> Response:
    return await _relay(call, Predict, _scores, "a text classifier")


@_route("/tokenize", "List the tokens of texts", Tokenize, list[TextToken | list[TextToken]], suits=_tokenizes)
async def tokenize(call: Call) -> Response:
    call.choose(suits=_tokenizes)
    if not _tokenizes(call.description):
        raise wrong_model(call, "a model with one tokenizer")
    body, is_single = await call.read(Tokenize.translate)
    (response,) = await call.invoke_all([body], msgspec.structs.replace(call.json_request(), only_tokenizes=True))
    if is_single and tgi.generates(call.description):  # TGI has this route too, and leaves out the outer list
        response.body = response.body[1:-1]
    return response


async def _relay(call: Call, kind: type[Any], suits: Callable[[Description], bool], needs: str) -> Response:
    name = await model_named(call, body := await call.body())
    is_known = name and (name in call.registry.models or any(map(_has_adapters, call.registry.models.values())))
    call.choose(name if is_known else None, suits)
    if kind in (Embed, EmbedSparse, EmbedAll):
        require_vectors(call.description, suits)
    if call.description.task and not suits(call.description):  # what a script's own model does shows only in its answer
        raise wrong_model(call, needs)
    translated, write = await offload(len(body), _translate, body, kind, call.settings, call.description)
    return within_limit(await reply_from(await call.invoke_all([translated]), write), call.settings)


def _translate(body: bytes, kind: type[Any], settings: Settings, model: Description) -> _Translation:
    return read_body(body, kind, settings).translate(settings, model)


async def model_named(call: Call, body: bytes) -> str | None:
    """A body's "model", if there is a choice. It is read apart, as the rest of the body depends on the model."""
    is_only_one = call.registry.main_name and not any(map(_has_adapters, call.registry.models.values()))
    return None if is_only_one else await offload(len(body), _model_in, body, call.settings)


def _has_adapters(model: ServedModel) -> bool:
    return model.adapters.have_been_used


def _model_in(body: bytes, settings: Settings) -> str | None:
    return str(name) if (name := read_body(body, _Named, settings).model) else None


def within_limit(reply: Response, settings: Settings) -> Response:
    """A protocol's form can be larger than the model's own answer, which the worker has checked."""
    Limit.ANSWER_BYTES.check(len(reply.body), settings)
    return reply


def wrong_model(call: Call, needs: str) -> InferenceError:
    task = call.description.task or "its script's own"
    return InferenceError(f"This route needs {needs}. The task of {call.model.name} is {task}.", WRONG_MODEL)
