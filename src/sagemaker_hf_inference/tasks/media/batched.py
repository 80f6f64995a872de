"""Tasks on pictures and sound that no engine compiles, batched across requests on torch."""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.engines.backends.eager import is_torch
from sagemaker_hf_inference.engines.backends.media import LABELS, SoundEngine, ZeroShotEngine
from sagemaker_hf_inference.engines.base import Arrays, Engine, first_line
from sagemaker_hf_inference.engines.checking.probing import is_refusal, probe_batching
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task
from sagemaker_hf_inference.tasks.batched import BatchedTask, Item, Items
from sagemaker_hf_inference.tasks.kinds import LABEL_FORMAT, whole
from sagemaker_hf_inference.tasks.media.attachments import attachments_in
from sagemaker_hf_inference.tasks.media.base import MEDIA_LABELS, MediaTask
from sagemaker_hf_inference.tasks.parameters import struct

logger = logging.getLogger(__name__)

ZERO_SHOT = struct(candidate_labels=MEDIA_LABELS, hypothesis_template=LABEL_FORMAT, top_k=whole())
CANDIDATES = {"candidate_labels": ["animal", "food", "vehicle"]}

_MAX_BATCHED_SECONDS = 120  # the pipeline keeps one chunk of a longer recording in memory, and batching all
_SAMPLE_SECONDS = (0.5, 0.52, 0.81, 1.5)  # odd and even numbers of frames, which strided layers tell apart
_SAMPLE_LABELS = (["a cat", "a dog"], ["a dog", "rain on the roof of a small tent at night"])


class _Precomputed:
    """Stands in for a model in its pipeline's `_forward`, with outputs that have already been computed."""

    def __init__(self, model: Any, outputs: Any) -> None:
        self._model, self._outputs = model, outputs

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class BatchedMedia(MediaTask, BatchedTask):
    """A task whose model calls are batched across requests. Its pipeline does all the rest."""

    is_compiled, output = False, "logits"

    def open_engine(self) -> Engine:
        return SoundEngine(self.model.model)

    def built_in_samples(self) -> list[Arrays]:
        return [self.item_for(one, self.sample_parameters(n)).rows[0] for n, one in enumerate(self._sample_inputs())]

    def sample_parameters(self, number: int) -> dict[str, Any]:
        return {}

    def _sample_inputs(self) -> list[Any]:
        random = np.random.default_rng(0)
        if self.medium == "image":
            return [Image.fromarray(random.integers(0, 256, (64, 64, 3), np.uint8)) for _ in _SAMPLE_LABELS]
        return [random.normal(0, 0.1, int(seconds * self.rate)).astype(np.float32) for seconds in _SAMPLE_SECONDS]

    def prepare(self, options: EngineOptions) -> None:
        Task.prepare(self, options)
        self.batches = is_torch(self.model.model)
        if not self.batches:
            return
        self.engine = self.open_engine()
        try:
            probe_batching(self.engine, self.built_in_samples())
        except Exception as error:
            if not is_refusal(error):
                raise
            logger.warning("The model takes other inputs than usual, so its pipeline runs it: %s", first_line(error))
            self.engine.signature.batching = "none"
        self.batches = self.engine.signature.batching != "none"
        self.engine_name = str(self.engine) if self.batches else self.engine_name

    def encoders(self, options: EngineOptions) -> list[tuple[Any, Samples]]:
        return []

    def suits_engine(self, call: Call) -> bool:
        sounds = [one for one in attachments_in(call.inputs) if one.kind == "audio"]
        return sum(one.seconds(self.rate) for one in sounds) <= _MAX_BATCHED_SECONDS

    def items_of(self, call: Call) -> Items:
        call = self.decoded(call)
        return Items.of(call.inputs, lambda one: self.item_for(one, call.parameters))

    def item_for(self, value: Any, parameters: dict[str, Any]) -> Item:
        if not (isinstance(value, Image.Image) if self.medium == "image" else getattr(value, "ndim", 0) == 1):
            raise self.wrong_input(value)
        before, after = self.split_parameters(dict(parameters))
        prepared = self.model.preprocess(value, **before)
        chunks = [prepared] if isinstance(prepared, Mapping) else list(prepared)
        return Item(list(map(self.row_of, chunks)), partial(self._finish, chunks, isinstance(prepared, Mapping), after))

    def row_of(self, tensors: Any) -> Arrays:
        row = {name: _array(value)[0] for name, value in tensors.items() if getattr(value, "ndim", 0)}
        (labels,) = tensors.get("text_inputs", [{}])
        return row | {LABELS + name: _array(value) for name, value in labels.items()}

    def _finish(self, chunks: list[Any], is_whole: bool, after: dict[str, Any], outputs: list[Arrays]) -> Any:
        from transformers.utils import ModelOutput

        pipeline = copy.copy(self.model)
        results = []
        for chunk, own in zip(chunks, outputs, strict=True):
            pipeline.model = _Precomputed(self.model.model, ModelOutput(self.as_tensors({self.output: own["logits"]})))
            results.append(pipeline._forward(chunk))
        return self.model.postprocess(results[0] if is_whole else results, **after)


def _array(tensor: Any) -> Any:
    return np.asarray(tensor.float() if tensor.is_floating_point() else tensor)


class ZeroShotMedia(BatchedMedia):
    def open_engine(self) -> Engine:
        return ZeroShotEngine(self.model.model, self.output, self.model.tokenizer.pad_token_id or 0)

    def sample_parameters(self, number: int) -> dict[str, Any]:
        return {"candidate_labels": _SAMPLE_LABELS[number % len(_SAMPLE_LABELS)]}

    def predict(self, calls: Sequence[Call]) -> Coro[list[Prediction | BaseException]]:
        """Keep to "top_k", which these pipelines take and pass over."""
        outcomes = yield from super().predict(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            if isinstance(outcome, Prediction) and (top_k := call.parameters.get("top_k")):
                is_list = isinstance(call.inputs, list)
                outcome.value = [labels[:top_k] for labels in outcome.value] if is_list else outcome.value[:top_k]
        return outcomes
