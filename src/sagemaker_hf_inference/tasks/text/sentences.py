"""Embeddings and similarity, with the numbers that sentence-transformers gives."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.codecs import embedded, images
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit, require_width
from sagemaker_hf_inference.core.schemas import NUMBERS, TEXTS, TaskSchema, either, one_or_many, record
from sagemaker_hf_inference.engines.backends.neuron import POOLED
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, length_of
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import EMBEDDER, MULTI_VECTOR
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, each_input
from sagemaker_hf_inference.tasks.batched import Item, Items
from sagemaker_hf_inference.tasks.kinds import COMMON, LENGTH, whole
from sagemaker_hf_inference.tasks.parameters import fields_of, struct
from sagemaker_hf_inference.tasks.spec import Source, TaskSpec
from sagemaker_hf_inference.tasks.text.base import TRUNCATION_SIDE, TextTask
from sagemaker_hf_inference.tasks.text.long_texts import LONG_TEXT, combined_vector
from sagemaker_hf_inference.tasks.text.pooling import PoolingConfig, is_causal, normalized
from sagemaker_hf_inference.tasks.text.sentence_library import (
    BATCH_ROWS,
    PROMPTS,
    InLibrary,
    SentenceModel,
    image_in,
    is_comparison,
    load_sentence_model,
)

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 6
_ROLES = ("query", "document")
_MAX_STRETCH = 200  # of an image's longer side over its shorter, which a processor may scale up
_SHAPING = struct(normalize=bool, normalize_embeddings=bool, dimensions=whole(), truncate_dim=whole())
_TOKENIZING = struct(LENGTH, TRUNCATION_SIDE)


class SentenceEmbeddings(SentenceModel, TextTask):
    needs_engine = truncates = True
    input_fields: Sequence[str] = ("source_sentence", "sentences")
    example = '"some text"}, a list of texts, or {"inputs": {"source_sentence": "one", "sentences": ["another"]}'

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
        compares = isinstance(call.inputs, dict)
        texts = each_input(call.inputs.get("sentences") if compares else call.inputs)
        self.estimate_rows(call, texts, budget, shared=len(self.prompt_for(call.parameters)))
        require_width(_dimensions_in(call.parameters), self._full_width)
        if not compares:
            budget.spend_answer(numbers=len(texts) * self.width(call.parameters))

    def width(self, parameters: dict[str, Any]) -> int:
        """Of an embedding, which the folder or a request may shorten."""
        return min(self._full_width, _dimensions_in(parameters) or self._pooling.dimensions or self._full_width)

    @cached_property
    def _full_width(self) -> int:
        ones = {name: np.ones(int(self.count_outputs(name, 1)), np.float32) for name in self.engine.signature.outputs}
        return len(self._embed(ones | {self._output: ones[self._output][None]}))

    def _embed(self, outputs: Arrays, skipped: int = 0, *, is_raw: bool = False) -> Any:
        """`skipped` tokens are a prompt's, which a graph's own pooling cannot leave out."""
        if POOLED in outputs and not skipped:
            if is_raw and np.isclose(np.linalg.norm(outputs[POOLED]), 1, atol=0.01):
                raise _always_normalized()
            return outputs[POOLED]
        return self._pooling.embed(outputs[self._output], skipped, is_raw=is_raw)

    @property
    def _output(self) -> str:
        return self.engine.signature.outputs[0]

    def items_of_texts(self, call: Call) -> Items:
        inputs = call.inputs
        if not isinstance(inputs, dict):
            items = self.items_for(inputs if isinstance(inputs, list) else [inputs], call)
            return Items(items, lambda vectors: {"embeddings": vectors if isinstance(inputs, list) else vectors[0]})
        if "source_sentence" not in inputs or not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)

        def compared(vectors: list[Any]) -> Any:
            return {"similarities": self._pooling.similarities(vectors[0], np.array(vectors))[1:]}

        return Items(self.items_for([inputs["source_sentence"], *inputs["sentences"]], call), compared)

    def items_for(self, texts: list[Any], call: Call) -> Iterator[Item]:
        pooling, parameters = self._pooling, call.parameters
        prompt, dimensions = self.prompt_for(parameters), self.width(parameters)
        normalize, is_raw = _is_normalized(parameters), parameters.get("normalize") is False
        tokenizing = {name: parameters[name] for name in fields_of(_TOKENIZING) if name in parameters}
        skipped = 0
        if prompt and not pooling.pools_prompt:
            ids = self.tokenize(call.budget, prompt)[0][TOKENS]
            skipped = len(ids) - (ids[-1] in self.model.tokenizer.all_special_ids)

        def finish(outputs: list[Arrays]) -> Any:
            vectors = [self._embed(window, skipped, is_raw=is_raw) for window in outputs]
            vector = combined_vector(vectors, parameters["long_text"]) if len(vectors) > 1 else vectors[0]
            return normalized(vector[:dimensions]) if normalize else vector[:dimensions]

        def item_for(text: Any) -> Item:
            rows, truncated = self.rows_for(call, [text], tokenizing)
            return Item(rows, finish, truncated)

        return (item_for(text) for text in texts)


class LibraryEmbeddings(InLibrary):
    csv_fields = ()
    input_fields: Sequence[str] = ("source_sentence", "sentences", "image")
    example = SentenceEmbeddings.example

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        shaping = [_SHAPING] if self.layout.kind == EMBEDDER else []
        windows = [LONG_TEXT] if self.layout.kind != MULTI_VECTOR else []  # whose windows differ in shape
        self.known_parameters = fields_of(struct(COMMON, PROMPTS, *shaping, *windows, truncation=bool))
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
        parameters = call.parameters
        asked = parameters.get("prompt_name")
        role = asked if asked in _ROLES else role if self._is_asymmetric else None
        encode = getattr(self.model, f"encode_{role}", self.model.encode)
        width = _dimensions_in(parameters)
        if parameters.get("normalize") is False and self.layout.modules[-1].kind == "Normalize":
            raise _always_normalized()
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": BATCH_ROWS}
        if parameters.get("prompt") is not None or (
            asked and not (asked in _ROLES and hasattr(self.model, "encode_query"))
        ):
            options["prompt"] = self.text(self.prompt_for(parameters))
        if self.layout.kind == EMBEDDER:
            options["normalize_embeddings"] = _is_normalized(parameters)
            options |= {"truncate_dim": width} if width else {}

        def run(part: list[Any]) -> Any:
            import torch

            rows = [self._row(one, call.budget) for one in part]
            # One by one where texts and images mix, which not every model takes in a batch.
            batches = [rows] if len(set(map(type, rows))) == 1 else [[row] for row in rows]
            vectors = [torch.as_tensor(one).cpu().float() for batch in batches for one in encode(batch, **options)]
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
    return load_sentence_model(source, EMBEDDER, SentenceEmbeddings, LibraryEmbeddings, EMBEDDINGS.fields)


_INPUTS = either(TEXTS, record(source_sentence=str, sentences=list[str]))
_SPARSE = one_or_many(record(indices=list[int], values=list[float]))
_ANSWER = either(record(embeddings=either(NUMBERS, _SPARSE)), record(similarities=list[float]))
_COMPARISON = {"source_sentence": "Bees make honey.", "sentences": ["Honey comes from hives.", "The ferry is late."]}

EMBEDDINGS = TaskSpec(
    "sentence-embeddings",
    TaskSchema(_INPUTS, _ANSWER, "Bees make honey."),
    batched_class=SentenceEmbeddings,
    parameters=struct(PROMPTS, _SHAPING, _TOKENIZING, LONG_TEXT),
    load=_load,
    on_neuron=True,
)
SIMILARITY = replace(EMBEDDINGS, name="sentence-similarity", schema=TaskSchema(_INPUTS, _ANSWER, _COMPARISON))
