"""Text Embeddings Inference: embeddings, similarity, reranking, classification and tokens."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit, require_width
from sagemaker_hf_inference.core.messages import Description, Response
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.calls import Body, Call, invocation, listed, reply_from, without_nulls
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.routes import ErrorBody, Route

WRONG_MODEL = 424

_Vector = Annotated[list[float], msgspec.Meta(min_length=1)]
_Texts = Annotated[list[str], msgspec.Meta(min_length=1)]
_Positive = Annotated[int, msgspec.Meta(ge=1)]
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
            fields |= fields.pop("parameters")
        return fields


class _Truncation(_TeiBody, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None
    long_text: Literal["mean", "max"] | None = None

    def parameters(self) -> dict[str, Any]:
        side = "left" if self.truncation_direction in ("Left", "left") else None
        return without_nulls(truncation=self.truncate, truncation_side=side, long_text=self.long_text)

    def scoring_parameters(self, settings: Settings, model: Description) -> dict[str, Any]:
        """A classifier truncates by default on these routes, unless the settings say otherwise."""
        parameters = self.parameters()
        is_open = {"truncation", "long_text"}.isdisjoint([*parameters, *(settings.parameters or ())])
        is_ours = _scores(model) and model.uses_defaults("predict")
        return parameters | ({"truncation": True} if is_open and is_ours else {})


class _Prompting(_Truncation, kw_only=True):
    prompt_name: str | None = None
    prompt: str | None = None

    def parameters(self) -> dict[str, Any]:
        return super().parameters() | without_nulls(prompt_name=self.prompt_name, prompt=self.prompt)


class EmbeddingOptions(_Prompting, kw_only=True):
    normalize: bool = True
    dimensions: _Positive | None = None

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


class Comparison(Body):
    source_sentence: str
    sentences: _Texts


class Similarity(_Prompting, kw_only=True):
    inputs: Comparison

    def translate(self, settings: Settings, model: Description) -> _Translation:
        body = invocation(msgspec.structs.asdict(self.inputs), self.parameters())
        return body, partial(_write_similarities, len(self.inputs.sentences))


class Rerank(_Prompting, kw_only=True):
    query: str
    texts: _Texts
    raw_scores: bool = False
    return_text: bool = False
    top_n: _Positive | None = None

    def translate(self, settings: Settings, model: Description) -> _Translation:
        texts = listed(self.texts, settings)
        inputs: Any = {"query": self.query, "texts": texts}
        if model.task == "text-classification":  # which is what a cross-encoder's architecture implies
            Limit.BODY_BYTES.check(len(texts) * len(self.query), settings)
            inputs = [{"text": self.query, "text_pair": text} for text in texts]
        parameters = self.scoring_parameters(settings, model)
        parameters["function_to_apply"] = "none" if self.raw_scores else "sigmoid"
        if "top_k" in (settings.parameters or {}):
            parameters["top_k"] = None
        write = partial(_write_ranks, len(texts), self.top_n, json.dumps(texts) if self.return_text else None)
        return invocation(inputs, parameters), write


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
        parameters = self.scoring_parameters(settings, model) | {"top_k": None} | activation
        return invocation(inputs, parameters), partial(_write_labels, len(rows), is_single)


class Tokenize(_TeiBody, kw_only=True):
    inputs: str | _Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None

    def translate(self, settings: Settings) -> tuple[bytes, bool]:
        """The body for the tokenizer, and whether it has a text alone."""
        fields = {"add_special_tokens": self.add_special_tokens, "prompt_name": self.prompt_name}
        return json.dumps({"inputs": listed(self.inputs, settings), **fields}).encode(), isinstance(self.inputs, str)


class Rank(msgspec.Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


class Label(msgspec.Struct):
    label: str | int
    score: float


class _Scored(msgspec.Struct):
    """One of the model's answers for reranking."""

    score: float
    index: int | None = None
    label: Any = None


class TextToken(msgspec.Struct):
    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


def embeds(model: Description) -> bool:
    return model.task in ("sentence-embeddings", "sentence-similarity")


def _scores(model: Description) -> bool:
    return model.task in ("text-classification", "text-ranking")


def _ranks(model: Description) -> bool:
    return model.task == "text-ranking" or (_scores(model) and model.facts.labels == 1)


def _tokenizes(model: Description) -> bool:
    return model.facts.has_tokenizer


_route = partial(Route, "POST", errors=TeiError, per_model=True)
_AN_EMBEDDER = "an embedding model, such as one served with --task sentence-embeddings"


@_route("/embed", "Embed texts", Embed, list[list[float]], suits=embeds)
async def embed(call: Call) -> Response:
    return await _relay(call, Embed.translate, embeds, _AN_EMBEDDER)


@_route("/similarity", "Compare sentences with one", Similarity, list[float], suits=embeds)
async def similarity(call: Call) -> Response:
    return await _relay(call, Similarity.translate, embeds, _AN_EMBEDDER)


@_route("/rerank", "Rank texts for a query", Rerank, list[Rank], suits=_ranks)
async def rerank(call: Call) -> Response:
    return await _relay(call, Rerank.translate, _ranks, "a cross-encoder with one score")


@_route("/predict", "Score texts or pairs with every label", Predict, list[Label | list[Label]], suits=_scores)
async def predict(call: Call) -> Response:
    return await _relay(call, Predict.translate, _scores, "a text classifier")


@_route("/tokenize", "List the tokens of texts", Tokenize, list[TextToken | list[TextToken]], suits=_tokenizes)
async def tokenize(call: Call) -> Response:
    call.choose(suits=_tokenizes)
    if not _tokenizes(call.description):
        raise _wrong_model(call, "a model with one tokenizer")
    body, is_single = await call.read(Tokenize.translate)
    (response,) = await call.invoke_all([body], msgspec.structs.replace(call.json_request(), only_tokenizes=True))
    if is_single and tgi.generates(call.description):  # TGI has this route too, and leaves out the outer list
        response.body = response.body[1:-1]
    return response


async def _relay(
    call: Call, translate: Callable[..., _Translation], suits: Callable[[Description], bool], needs: str
) -> Response:
    call.choose(suits=suits)
    if call.description.task and not suits(call.description):  # what a script's own model does shows only in its answer
        raise _wrong_model(call, needs)
    body, write = await call.read(translate, call.description)
    return await reply_from(await call.invoke_all([body]), write)


def write_vectors(count: int, dimensions: int | None, normalize: bool, answers: list[Any]) -> list[list[float]]:
    """The dense vector for each text. They are cut and normalized here, so that a script's are too."""
    answer = answers[0].get("embeddings") if isinstance(answers[0], dict) else answers[0]
    vectors = _rows(answer, _Vector, count, "one dense vector for each text")
    require_width(dimensions, len(vectors[0]))
    vectors = [vector[:dimensions] for vector in vectors]
    return list(map(_normalized, vectors)) if normalize else vectors


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def _write_similarities(count: int, answers: list[Any]) -> list[float]:
    answer = answers[0].get("similarities") if isinstance(answers[0], dict) else answers[0]
    return _rows(answer, float, count, "a similarity for each sentence")


def _write_ranks(count: int, top_n: int | None, texts_as_json: str | None, answers: list[Any]) -> list[Rank]:
    rows = _rows(answers[0], _Scored | tuple[_Scored], count, "a score for each text")
    scored = [row[0] if isinstance(row, tuple) else row for row in rows]
    # A classifier answers in the texts' order. From any other model, the order says nothing.
    indices = [place if one.index is None and one.label is not None else one.index for place, one in enumerate(scored)]
    if set(indices) != set(range(count)):
        raise _wrong_answer('each text\'s "index" beside its score')
    texts = json.loads(texts_as_json) if texts_as_json else [None] * count
    ranks = [Rank(index, one.score, texts[index]) for index, one in zip(indices, scored, strict=True)]
    return sorted(ranks, key=lambda rank: -rank.score)[:top_n]


def _write_labels(count: int, is_single: bool, answers: list[Any]) -> Any:
    _rows(answers[0], Label | list[Label], count, "labels with scores for each input")  # a script's other fields stay
    ordered = [sorted(row if isinstance(row, list) else [row], key=lambda one: -one["score"]) for row in answers[0]]
    return ordered[0] if is_single else ordered


def _rows(answer: Any, kind: Any, count: int, wanted: str) -> list[Any]:
    """The model's answer as a `kind` for each input. A script may have answered anything."""
    with suppress(msgspec.ValidationError):
        if len(rows := msgspec.convert(answer, list[kind])) == count:
            return rows
    raise _wrong_answer(wanted)


def _wrong_model(call: Call, needs: str) -> InferenceError:
    task = call.description.task or "its script's own"
    return InferenceError(f"This route needs {needs}. The task of {call.model.name} is {task}.", WRONG_MODEL)


def _wrong_answer(wanted: str) -> InferenceError:
    return InferenceError(
        f"This route needs {wanted}, and the model gives another answer. Use /invocations.", WRONG_MODEL
    )
