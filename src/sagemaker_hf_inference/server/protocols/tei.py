"""The calls and replies of Text Embeddings Inference."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from sagemaker_hf_inference.codecs.json_format import read_object, write_json
from sagemaker_hf_inference.core.checks import require_width
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.messages import Description, value_in
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.server.protocols import tgi
from sagemaker_hf_inference.server.protocols.fields import refuse_unknown
from sagemaker_hf_inference.server.protocols.invocations import Written, body_with, dense_vectors, members_of

WRONG_MODEL = 424

_Texts = Annotated[list[str], msgspec.Meta(min_length=1)]
_EMBEDDING_TASKS = ("sentence-embeddings", "sentence-similarity")
_SCORING_TASKS = ("text-classification", "text-ranking")


class Truncation(msgspec.Struct, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None
    long_text: Literal["mean", "max"] | None = None

    def as_parameters(self) -> dict[str, Any]:
        side = "left" if self.truncation_direction in ("Left", "left") else None
        return _without_nulls(truncation=self.truncate, truncation_side=side, long_text=self.long_text)


class Prompting(Truncation, kw_only=True):
    prompt_name: str | None = None
    prompt: str | None = None

    def as_parameters(self) -> dict[str, Any]:
        return super().as_parameters() | _without_nulls(prompt_name=self.prompt_name, prompt=self.prompt)


class Embedding(Prompting, kw_only=True):
    """The options for embeddings, which OpenAI's route takes too."""

    normalize: bool = True
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None

    def shaping(self) -> dict[str, Any]:
        """What only the model can do: leave its own normalization out, or be wider than it was saved."""
        return _without_nulls(dimensions=self.dimensions, normalize=None if self.normalize else False)

    def shaped(self, vectors: list[list[float]]) -> list[list[float]]:
        """Shorten and normalize in the front, so that it holds for a script's vectors too."""
        require_width(self.dimensions, len(vectors[0]))
        vectors = [vector[: self.dimensions] for vector in vectors]
        return list(map(_normalized, vectors)) if self.normalize else vectors


class EmbedCall(Embedding, kw_only=True):
    inputs: str | _Texts


class RerankCall(Prompting, kw_only=True):
    query: str
    texts: _Texts
    raw_scores: bool = False
    return_text: bool = False
    top_n: Annotated[int, msgspec.Meta(ge=1)] | None = None


class PredictCall(Truncation, kw_only=True):
    inputs: str | Annotated[list[str | list[str]], msgspec.Meta(min_length=1)]
    raw_scores: bool = False


class Comparison(msgspec.Struct, forbid_unknown_fields=True):
    source_sentence: str
    sentences: _Texts


class SimilarityCall(Prompting, kw_only=True):
    inputs: Comparison


class TokenizeCall(msgspec.Struct):
    inputs: str | _Texts
    add_special_tokens: bool = True
    prompt_name: str | None = None


Call = TypeVar("Call", bound=msgspec.Struct)


@dataclass
class _Form:
    """What a reply needs to know of its call."""

    count: int
    is_single: bool = False
    embedding: Embedding = field(default_factory=Embedding)
    top_n: int | None = None
    texts: str | None = None  # to send back, as JSON


def _read(body: bytes, kind: type[Call], settings: Settings) -> Call:
    return converted(read_object(body, settings), kind)


def converted(given: dict[str, Any], kind: type[Call], *also_known: str) -> Call:
    """A call's fields, checked. Options may stand in "parameters" too, and "model" names no option."""
    if isinstance(given.get("parameters"), dict):
        given = {name: value for name, value in given.items() if name != "parameters"} | given["parameters"]
    refuse_unknown(given, [*kind.__struct_fields__, *also_known, "model"])
    try:
        return msgspec.convert(_without_nulls(**given), kind)
    except msgspec.ValidationError as error:
        # For a value that is none of those listed, msgspec's message would repeat it.
        finding = f"Invalid value - at {str(error).rpartition(' - at ')[2]}" if "enum" in str(error) else error
        raise InferenceError(f"{finding}. GET /openapi.json shows this route's fields.") from None


def _without_nulls(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _truncating(call: Truncation, description: Description, settings: Settings) -> dict[str, Any]:
    """A call's parameters. A classifier truncates by default on these routes, unless the settings say otherwise."""
    parameters = call.as_parameters()
    is_open = {"truncation", "long_text"}.isdisjoint([*parameters, *(settings.parameters or ())])
    is_ours = _scores(description) and description.uses_defaults("predict")
    return parameters | ({"truncation": True} if is_open and is_ours else {})


def _listed(inputs: str | list[str], settings: Settings) -> list[str]:
    texts = [inputs] if isinstance(inputs, str) else inputs
    Limit.INPUTS.check(len(texts), settings)
    return texts


def read_embed(body: bytes, description: Description, settings: Settings) -> tuple[bytes, _Form]:
    call = _read(body, EmbedCall, settings)
    texts = _listed(call.inputs, settings)
    form = _Form(len(texts), embedding=Embedding(normalize=call.normalize, dimensions=call.dimensions))
    shaping = call.shaping() if _embeds(description) and description.uses_defaults("predict") else {}
    return body_with(json.dumps(texts), members_of(call.as_parameters() | shaping)), form


def write_embed(bodies: list[bytes], form: _Form) -> Written:
    if (vectors := dense_vectors(value_in(bodies[0]), form.count)) is None:
        raise _wrong_answer("one dense vector for each text")
    return write_json(form.embedding.shaped(vectors)), {}


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]


def read_similarity(body: bytes, description: Description, settings: Settings) -> tuple[bytes, _Form]:
    call = _read(body, SimilarityCall, settings)
    parameters, count = call.as_parameters(), len(call.inputs.sentences)
    return body_with(json.dumps(msgspec.structs.asdict(call.inputs)), members_of(parameters)), _Form(count)


def write_similarity(bodies: list[bytes], form: _Form) -> Written:
    answer = value_in(bodies[0])
    scores = answer.get("similarities") if isinstance(answer, dict) else answer
    if not _is_list_of(scores, form.count, lambda score: isinstance(score, int | float)):
        raise _wrong_answer("a similarity for each sentence")
    return write_json(scores), {}


def read_rerank(body: bytes, description: Description, settings: Settings) -> tuple[bytes, _Form]:
    call = _read(body, RerankCall, settings)
    texts = _listed(call.texts, settings)
    inputs: Any = {"query": call.query, "texts": texts}
    if description.task == "text-classification":  # which is what a cross-encoder's architecture implies
        Limit.BODY_BYTES.check(len(texts) * len(call.query), settings)
        inputs = [{"text": call.query, "text_pair": text} for text in texts]
    parameters = _truncating(call, description, settings) | {
        "function_to_apply": "none" if call.raw_scores else "sigmoid"
    }
    if "top_k" in (settings.parameters or {}):
        parameters["top_k"] = None
    form = _Form(len(texts), top_n=call.top_n, texts=json.dumps(texts) if call.return_text else None)
    return body_with(json.dumps(inputs), members_of(parameters)), form


def write_rerank(bodies: list[bytes], form: _Form) -> Written:
    answer = value_in(bodies[0])
    if _is_list_of(answer, form.count, lambda one: _is_list_of(one, 1, _has_score)):
        answer = [only for (only,) in answer]
    if not _is_list_of(answer, form.count, _has_score):
        raise _wrong_answer("a score for each text")
    ranks = [{"index": one.get("index", place), "score": one["score"]} for place, one in enumerate(answer)]
    is_in_order = all("label" in one for one in answer)  # as a classifier answers; else its order says nothing
    indices = {one.get("index") for one in answer if isinstance(one.get("index"), int)}
    if not (is_in_order or indices == set(range(form.count))):
        raise _wrong_answer('each text\'s "index" beside its score')
    if form.texts:
        texts = json.loads(form.texts)
        ranks = [rank | {"text": texts[rank["index"]]} for rank in ranks]
    return write_json(sorted(ranks, key=lambda rank: -rank["score"])[: form.top_n]), {}


def read_predict(body: bytes, description: Description, settings: Settings) -> tuple[bytes, _Form]:
    call, facts = _read(body, PredictCall, settings), description.facts
    is_single = isinstance(call.inputs, str) or all(isinstance(one, str) for one in call.inputs)
    rows: list[Any] = [[call.inputs]] if isinstance(call.inputs, str) else [call.inputs] if is_single else call.inputs
    if not all(isinstance(row, list) and len(row) in (1, 2) for row in rows):
        raise InferenceError('"inputs" is a text, a pair ["a", "b"], or a batch such as [["a"], ["b", "c"]].')
    inputs = [row[0] if len(row) == 1 else {"text": row[0], "text_pair": row[1]} for row in rows]
    parameters = _truncating(call, description, settings) | {"top_k": None}
    if call.raw_scores:
        parameters["function_to_apply"] = "none"
    elif facts.labels:
        parameters["function_to_apply"] = "sigmoid" if facts.labels == 1 or facts.is_multi_label else "softmax"
    return body_with(json.dumps(inputs), members_of(parameters)), _Form(len(rows), is_single)


def write_predict(bodies: list[bytes], form: _Form) -> Written:
    answer = value_in(bodies[0])
    rows = [row if isinstance(row, list) else [row] for row in answer] if isinstance(answer, list) else None
    if not _is_list_of(rows, form.count, lambda row: all(_has_score(one) and "label" in one for one in row)):
        raise _wrong_answer("labels with scores for each input")
    ordered = [sorted(row, key=lambda one: -one["score"]) for row in rows or ()]
    return write_json(ordered[0] if form.is_single else ordered), {}


def read_tokenize(body: bytes, description: Description, settings: Settings) -> tuple[bytes, _Form]:
    call = _read(body, TokenizeCall, settings)
    texts = _listed(call.inputs, settings)
    # Text Generation Inference has this route too, and answers one text without the outer list.
    form = _Form(len(texts), is_single=tgi.generates(description) and isinstance(call.inputs, str))
    return json.dumps(msgspec.structs.asdict(call) | {"inputs": texts}).encode(), form


def write_tokenize(bodies: list[bytes], form: _Form) -> Written:
    return bodies[0][1:-1] if form.is_single else bodies[0], {}


def _is_list_of(value: Any, count: int, accepts: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and len(value) == count and all(map(accepts, value))


def _has_score(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("score"), int | float)


def _wrong_answer(wanted: str) -> InferenceError:
    return InferenceError(
        f"This route needs {wanted}, and the model gives another answer. Use /invocations.", WRONG_MODEL
    )


@dataclass(frozen=True)
class Operation:
    call: type[msgspec.Struct]
    read: Callable[[bytes, Description, Settings], tuple[bytes, _Form]]
    write: Callable[[list[bytes], _Form], Written]
    suits: Callable[[Description], bool]
    needs: str  # the kind of model

    def may_suit(self, description: Description) -> bool:
        """Whether a call is worth trying. What a script's own model does shows only in its answer."""
        return self.suits(description) or (description.task is None and self.call is not TokenizeCall)


def _embeds(description: Description) -> bool:
    return description.task in _EMBEDDING_TASKS


def _scores(description: Description) -> bool:
    return description.task in _SCORING_TASKS


def _ranks(description: Description) -> bool:
    return description.task == "text-ranking" or (_scores(description) and description.facts.labels == 1)


def _tokenizes(description: Description) -> bool:
    return description.facts.has_tokenizer


_AN_EMBEDDER = "an embedding model, such as one served with --task sentence-embeddings"
OPERATIONS = {
    "/embed": Operation(EmbedCall, read_embed, write_embed, _embeds, _AN_EMBEDDER),
    "/similarity": Operation(SimilarityCall, read_similarity, write_similarity, _embeds, _AN_EMBEDDER),
    "/rerank": Operation(RerankCall, read_rerank, write_rerank, _ranks, "a cross-encoder with one score"),
    "/predict": Operation(PredictCall, read_predict, write_predict, _scores, "a text classifier"),
    "/tokenize": Operation(TokenizeCall, read_tokenize, write_tokenize, _tokenizes, "a model with one tokenizer"),
}


def error_body(path: str, error: InferenceError) -> Any:
    """An error in this protocol's shape."""
    if path not in OPERATIONS:
        return None
    is_callers = error.status < 500 and error.status != WRONG_MODEL
    kind = "Validation" if is_callers else "Overloaded" if error.status == 503 else "Backend"
    return {"error": reworded(error.message), "error_type": kind}


def reworded(message: str) -> str:
    """A message with this protocol's names in the place of those of /invocations."""
    return message.replace('"truncation"', '"truncate"')
