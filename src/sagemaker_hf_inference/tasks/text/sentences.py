"""Embeddings and similarity, with the numbers that sentence-transformers gives."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import embedded, images
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.limits import Budget, Limit, require_width
from sagemaker_hf_inference.core.schemas import (
    FLOAT32,
    NUMBERS,
    TEXTS,
    Kind,
    TaskSchema,
    either,
    kind_of_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.engines.backends.neuron import POOLED
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, length_of
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import EMBEDDER, MULTI_VECTOR, SPARSE, Layout
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, each_input
from sagemaker_hf_inference.tasks.batched import Item
from sagemaker_hf_inference.tasks.kinds import COMMON, whole
from sagemaker_hf_inference.tasks.parameters import Struct, fields_of, struct
from sagemaker_hf_inference.tasks.spec import Source, TaskSpec
from sagemaker_hf_inference.tasks.text.embedder import (
    DOCUMENT,
    QUERY,
    ROLES,
    TOKENIZING,
    Embedder,
    spend_numbers,
    tokenizing_in,
    wants_tokens,
)
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT, combined_vector
from sagemaker_hf_inference.tasks.text.multi_vector import MultiVectorEmbeddings, role_in
from sagemaker_hf_inference.tasks.text.pooling import PoolingConfig, is_causal, normalized, similarity
from sagemaker_hf_inference.tasks.text.sentence_library import (
    BATCH_ROWS,
    PROMPTS,
    InLibrary,
    image_in,
    is_comparison,
    load_sentence_model,
)
from sagemaker_hf_inference.tasks.text.sparse import SparseEmbeddings

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 6
_MAX_STRETCH = 200  # of an image's longer side over its shorter, which a processor may scale up
_SHAPING = struct(normalize=bool, normalize_embeddings=bool, dimensions=whole(), truncate_dim=whole())
_OUTPUT = struct(output_value=Literal["sentence_embedding", "token_embeddings"])
_ONLY_TOKENS = struct(output_value=Literal["token_embeddings"])


class SentenceEmbeddings(Embedder):
    def prepare(self, options: EngineOptions) -> None:
        self._pooling = PoolingConfig(self.layout, "mean" if self.layout.modules else self._own_pooling())
        super().prepare(options)

    def _own_pooling(self) -> str:
        """The pooling for a folder that names none, which is said in the log."""
        engine = self.original_engine(rows := self.built_in_samples())
        if POOLED in engine.signature.outputs:
            return "mean"
        if is_causal(engine, next(row for row in rows if length_of(row) >= _PROBE_TOKENS)):
            logger.info("The model is causal and has no modules.json, so an embedding is the last token's vector")
            return "lasttoken"
        logger.info("The model has no modules.json, so an embedding is the mean of the tokens' vectors")
        return "mean"

    def estimate_texts(self, call: Call, budget: Budget) -> None:
        as_tokens = wants_tokens(call)
        super().estimate_texts(call, budget)
        require_width(_dimensions_in(call.parameters), self._full_width)
        if not (as_tokens or isinstance(call.inputs, dict)):
            budget.spend_answer(numbers=len(each_input(call.inputs)) * self.width(call.parameters))

    def width(self, parameters: dict[str, Any]) -> int:
        """Of an embedding, which the folder or a request may shorten."""
        return min(self._full_width, _dimensions_in(parameters) or self._pooling.dimensions or self._full_width)

    @cached_property
    def _full_width(self) -> int:
        ones = {name: np.ones(int(self.count_outputs(name, 1)), np.float32) for name in self.engine.signature.outputs}
        return len(self._embed(ones | {self.output: ones[self.output][None]}))

    def _embed(self, outputs: Arrays, skipped: int = 0, *, is_raw: bool = False) -> Any:
        """`skipped` tokens are a prompt's, which a graph's own pooling cannot leave out."""
        if POOLED in outputs and not skipped:
            if is_raw and np.isclose(np.linalg.norm(outputs[POOLED]), 1, atol=0.01):
                raise _always_normalized()
            return outputs[POOLED]
        return self._pooling.embed(outputs[self.output], skipped, is_raw=is_raw)

    def similarities(self, source: Any, others: list[Any]) -> Any:
        measure = self.layout.settings.get("similarity_fn_name") or "cosine"
        return similarity(measure, source, np.array([source, *others]))[1:]

    def _tokens_item(self, text: Any, call: Call) -> Item:
        if self.output not in self.engine.signature.per_token:
            raise _no_tokens()
        rows, truncated = self.rows_for(call, [text], tokenizing_in(call.parameters))
        spend_numbers(call, self.count_outputs(self.output, length_of(rows[0])))
        return Item(rows, lambda outputs: outputs[0][self.output], truncated)

    def items_for(self, texts: list[Any], call: Call, role: str | None = None) -> Iterator[Item]:
        if wants_tokens(call):
            return (self._tokens_item(text, call) for text in texts)
        pooling, parameters = self._pooling, call.parameters
        prompt, dimensions = self.prompt_for(parameters), self.width(parameters)
        normalize, is_raw = _is_normalized(parameters), parameters.get("normalize") is False
        skipped = 0
        if prompt and not pooling.pools_prompt:
            ids = self.tokenize(call.budget, prompt)[0][TOKENS]
            skipped = len(ids) - (ids[-1] in self.model.tokenizer.all_special_ids)

        def finish(outputs: list[Arrays]) -> Any:
            vectors = [self._embed(window, skipped, is_raw=is_raw) for window in outputs]
            vector = combined_vector(vectors, parameters["long_text"]) if len(vectors) > 1 else vectors[0]
            return normalized(vector[:dimensions]) if normalize else vector[:dimensions]

        def item_for(text: Any) -> Item:
            rows, truncated = self.rows_for(call, [text], tokenizing_in(parameters))
            return Item(rows, finish, truncated)

        return (item_for(text) for text in texts)


class LibraryEmbeddings(InLibrary):
    csv_fields = ()
    input_fields: Sequence[str] = ("source_sentence", "sentences", "image")
    example = SentenceEmbeddings.example

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        own = {EMBEDDER: [_SHAPING, _OUTPUT, LONG_TEXT], SPARSE: [LONG_TEXT], MULTI_VECTOR: [_ONLY_TOKENS]}
        self.known_parameters = fields_of(struct(COMMON, PROMPTS, *own[self.layout.kind], truncation=bool))
        # Those that read a query otherwise than a document, beyond its prompt.
        self._is_asymmetric = self.layout.kind != EMBEDDER or any(one.kind == "Router" for one in self.layout.modules)

    def estimate(self, call: Call, budget: Budget) -> None:
        inputs = call.inputs
        rows = [inputs["source_sentence"], *each_input(inputs.get("sentences"))] if is_comparison(inputs) else inputs
        self._spend(each_input(rows), len(call.parameters.get("prompt") or ""), budget)

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        inputs = call.inputs
        if not is_comparison(inputs):
            prediction = yield from self.embed(each_input(inputs), call)
            values = list(map(_as_data, prediction.value))
            return replace(prediction, value={"embeddings": values if isinstance(inputs, list) else values[0]})
        if not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)
        source = yield from self.embed([inputs["source_sentence"]], call, "query")
        others = yield from self.embed(inputs["sentences"], call, "document")
        scores = [float(self.model.similarity(source.value[0], one)) for one in others.value]
        truncated = [*source.truncated, *(place + 1 for place in others.truncated)]
        return Prediction({"similarities": scores}, truncated, source.tokens + others.tokens)

    def embed(self, given: list[Any], call: Call, role: str | None = None) -> Coro[Prediction]:
        """A prediction whose value is the library's tensor for each input."""
        parameters, as_tokens = call.parameters, self.layout.kind == EMBEDDER and wants_tokens(call)
        asked = parameters.get("prompt_name")
        if self.layout.kind == MULTI_VECTOR:
            role = QUERY if role_in(parameters, self.layout, role) == QUERY else DOCUMENT
        role = asked if asked in ROLES else role if self._is_asymmetric else None
        encode = getattr(self.model, f"encode_{role}", self.model.encode)
        width = _dimensions_in(parameters)
        if parameters.get("normalize") is False and self.layout.modules[-1].kind == "Normalize":
            raise _always_normalized()
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": BATCH_ROWS}
        if parameters.get("prompt") is not None or (
            asked and not (asked in ROLES and hasattr(self.model, "encode_query"))
        ):
            options["prompt"] = self.text(self.prompt_for(parameters))
        if as_tokens:
            options["output_value"] = "token_embeddings"
        elif self.layout.kind == EMBEDDER:
            options["normalize_embeddings"] = _is_normalized(parameters)
            options |= {"truncate_dim": width} if width else {}

        def run(part: list[Any]) -> Any:
            import torch

            rows = [self._row(one, call.budget) for one in part]
            # One by one where texts and images mix, which not every model takes in a batch.
            batches = [rows] if len(set(map(type, rows))) == 1 else [[row] for row in rows]
            try:
                vectors = [torch.as_tensor(one).cpu().float() for batch in batches for one in encode(batch, **options)]
            except KeyError as error:  # the library's modules have left none
                raise _no_tokens() if as_tokens else error from None
            require_width(width, vectors[0].shape[-1])
            call.budget.spend_answer(numbers=sum(one._nnz() if one.is_sparse else one.numel() for one in vectors))
            return vectors

        rows = [[self.text(one)] if image_in(one) is None else one for one in given]
        return (yield from self._run(rows, call, run, _combined_tensor))

    def _row(self, given: Any, budget: Budget) -> Any:
        if (image := image_in(given)) is None:
            return given[0]
        if "image" not in getattr(self.model, "modalities", ()) or not isinstance(image, str | Image.Image):
            raise self.wrong_input(given)
        if isinstance(image, str):
            data = embedded.file_bytes(image, "image", budget)
            budget.spend(Limit.PIXELS, math.prod(images.size_of(data, self.settings)))
            image = images.read_image(data, self.settings)
        if max(image.size) > _MAX_STRETCH * min(image.size):
            raise InferenceError(f"An image is over {_MAX_STRETCH} times as long as it is wide. Crop it.")
        return image


def _dimensions_in(parameters: dict[str, Any]) -> int | None:
    return parameters.get("dimensions") or parameters.get("truncate_dim")


def _always_normalized() -> InferenceError:
    """The refusal of "normalize": false, where the model's own normalization cannot be left out."""
    return InferenceError('This model gives only vectors of unit length. Leave out "normalize".')


def _no_tokens() -> InferenceError:
    return InferenceError("This model has no vector for each token. Ask for one for each text, as /embed does.")


def _is_normalized(parameters: dict[str, Any]) -> bool:
    return bool(parameters.get("normalize") or parameters.get("normalize_embeddings"))


def _combined_tensor(vectors: list[Any], how: str) -> Any:
    import torch

    whole = torch.from_numpy(combined_vector([one.to_dense().numpy() for one in vectors], how))
    return whole.to_sparse() if vectors[0].is_sparse else whole


def _as_data(vector: Any) -> Any:
    if not vector.is_sparse:
        return vector.numpy()
    vector = vector.coalesce()
    return {"indices": vector.indices()[0].tolist(), "values": vector.values().tolist()}


def _load(source: Source) -> Task:
    layout = Layout(source.folder, SPARSE if source.task == SPARSE_EMBEDDINGS.name else EMBEDDER)
    if layout.kind == SPARSE and not (layout.modules or layout.architecture.endswith("ForMaskedLM")):
        raise StartupError(
            f"Sparse vectors need a SPLADE model, which is a masked language model, or a SparseEncoder's folder. "
            f"This is a {layout.architecture}. Correct the task."
        )
    ours, parameters = _BY_KIND.get(layout.kind, (SentenceEmbeddings, EMBEDDINGS.parameters))
    return load_sentence_model(source, layout.kind, ours, LibraryEmbeddings, fields_of(struct(COMMON, parameters)))


_INPUTS = either(TEXTS, record(source_sentence=str, sentences=list[str]))
_SPARSE = one_or_many(record(indices=list[int], values=list[float]))
_ANSWER = either(record(embeddings=either(NUMBERS, _SPARSE)), record(similarities=list[float]))
_COMPARISON = {"source_sentence": "Bees make honey.", "sentences": ["Honey comes from hives.", "The ferry is late."]}


def _kind_of_rows(parameters: Mapping[str, Any], folder: Path) -> Kind | None:
    if (kind := Layout(folder).kind) == SPARSE:
        return _SPARSE_ROW
    if parameters.get("precision", "float32") != "float32":
        return None
    is_by_token = kind == MULTI_VECTOR or parameters.get("output_value") == "token_embeddings"
    return {"embeddings": [[FLOAT32]] if is_by_token else [FLOAT32]}


_SPARSE_ROW = {"embeddings": {"indices": [int], "values": [FLOAT32]}}
EMBEDDINGS = TaskSpec(
    "sentence-embeddings",
    TaskSchema(_INPUTS, _ANSWER, "Bees make honey."),
    batched_class=SentenceEmbeddings,
    parameters=struct(PROMPTS, _SHAPING, _OUTPUT, TOKENIZING, LONG_TEXT),
    load=_load,
    on_neuron=True,
    rows=_kind_of_rows,
)
SIMILARITY = replace(
    EMBEDDINGS, name="sentence-similarity", schema=TaskSchema(_INPUTS, _ANSWER, _COMPARISON), rows=None
)
SPARSE_EMBEDDINGS = TaskSpec(
    "sparse-embeddings",
    EMBEDDINGS.schema,
    batched_class=SparseEmbeddings,
    parameters=struct(PROMPTS, TOKENIZING, LONG_TEXT),
    load=_load,
    rows=kind_of_rows(_SPARSE_ROW),
)
_BY_KIND: dict[str, tuple[type[Embedder], Struct]] = {
    SPARSE: (SparseEmbeddings, SPARSE_EMBEDDINGS.parameters),
    MULTI_VECTOR: (MultiVectorEmbeddings, struct(PROMPTS, TOKENIZING, _ONLY_TOKENS, normalize=bool)),
}
