"""Models that only sentence-transformers computes. It runs them, and the encoders inside still get an engine."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from PIL import Image

from sagemaker_hf_inference import checks
from sagemaker_hf_inference.codecs import embedded, images
from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import InferenceError, MissingExtraError, StartupError
from sagemaker_hf_inference.limits import Budget, Limit
from sagemaker_hf_inference.models.sentence_layout import EMBEDDER, KINDS, Layout
from sagemaker_hf_inference.settings import Settings
from sagemaker_hf_inference.tasks import spreading, weights
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Prediction, Task, count_characters, each_input
from sagemaker_hf_inference.tasks.parameters.tables import COMMON, SCORE_FUNCTION
from sagemaker_hf_inference.tasks.pipelines import needing_trust, trust_refusal
from sagemaker_hf_inference.tasks.text import cross_encoders, sentences
from sagemaker_hf_inference.tasks.text.clipping import clip, count_tokens
from sagemaker_hf_inference.tasks.text.labels import best_first, classified, ranked
from sagemaker_hf_inference.tasks.text.prompts import PROMPTS, prompt_for, prompted
from sagemaker_hf_inference.waiting import Pausable

logger = logging.getLogger(__name__)

_ROWS = 16  # between two pauses
_ROLES = ("query", "document")
_MAX_STRETCH = 200  # of an image's longer side over its shorter, which a processor may scale up
_TRUNCATION = {"truncation": checks.FLAG}


def load_in_library(layout: Layout, settings: Settings, options: EngineOptions) -> Any:
    reason = layout.obstacle()
    if layout.kind not in KINDS:
        raise StartupError(f"The model in {layout.folder} is a {layout.kind}. Load it in a load_fn.")
    if not find_spec("sentence_transformers"):
        raise MissingExtraError(f"Only sentence-transformers runs this model, as {reason}. That library", "common")
    if layout.foreign_functions and not settings.trust_remote_code:
        raise trust_refusal(layout.folder)
    import sentence_transformers as library

    saved_by = (layout.settings.get("__version__") or {}).get("sentence_transformers", "0")
    if not hasattr(library, layout.kind) or _major(saved_by) > _major(library.__version__):
        raise StartupError(
            f"The model was saved by sentence-transformers {saved_by}, and {library.__version__} may misread it. "
            f"Put sentence-transformers>={saved_by} in code/requirements.txt."
        )
    _keep_texts_as_texts()
    logger.info("The model runs in sentence-transformers, one request at a time, as %s", reason)
    device = "cuda:0" if spreading.uses_gpu(options) else "cpu"
    with needing_trust(layout.folder, settings):
        model = getattr(library, layout.kind)(
            str(layout.folder), device=device, trust_remote_code=settings.trust_remote_code, token=settings.hub_token
        )
    weights.require_trained(model, settings)
    return model.eval()


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _keep_texts_as_texts() -> None:
    """The library would open a caller's text as a file or a URL if it looks like that of a picture or a sound."""
    module = sys.modules.get("sentence_transformers.base.modality")
    for name in [name for name in dir(module) if name.endswith("_url_or_path")]:
        setattr(module, name, lambda *arguments: False)


class _InLibrary(Task):
    def prepare(self, options: EngineOptions) -> None:
        assert options.folder
        self._layout = Layout(options.folder, type(self.model).__name__)
        super().prepare(replace(options, from_load_fn=True))

    def as_read(self, text: str, prompt_name: str | None) -> str:
        return prompted(text, prompt_name, self._layout)

    def _spend(self, rows: Sequence[Any], shared: int, budget: Budget) -> None:
        budget.spend(Limit.INPUTS, len(rows))
        for row in rows:
            length = shared + (0 if _image_in(row) is not None else count_characters(row))
            Limit.TEXT_LENGTH.check(length, self.settings)
            budget.spend(Limit.TOKENS, length / CHARACTERS_PER_TOKEN)

    def count_passes(self, estimate: Budget) -> float:
        return estimate.spent.get(Limit.INPUTS.name, 0) / _ROWS

    def _in_parts(self, rows: list[Any], run: Callable[[list[Any]], Any]) -> Pausable[list[Any]]:
        results: list[Any] = []
        for start in range(0, len(rows), _ROWS):
            if start:
                yield None
            results += list(run(rows[start : start + _ROWS]))
        return results

    def _measure(self, rows: Sequence[Sequence[str]], call: Call) -> Prediction:
        """An answer still without its value, that counts the tokens and the rows which the library will truncate."""
        measured, tokenizer = Prediction(None), getattr(self.model, "tokenizer", None)
        limit = getattr(self.model, "max_seq_length", None)
        if not (hasattr(tokenizer, "num_special_tokens_to_add") and isinstance(limit, int)):
            return measured
        limit, prompt = min(limit, self.settings.max_text_length), call.parameters.get("prompt") or ""
        for texts in rows:
            parts = (clip(text, limit, tokenizer, self.settings) for text in (prompt, *texts) if text)
            count = sum(count_tokens(part, tokenizer) for part in parts)
            count += tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)  # type: ignore[union-attr]
            measured.tokens += min(count, limit)
            measured.truncated += count > limit
        if measured.truncated and call.parameters.get("truncation") is False:
            raise InferenceError(f'A text has over {limit} tokens. Shorten it, or leave out "truncation": false.')
        return measured


class LibraryEmbeddings(_InLibrary):
    csv_fields: Sequence[Fields] = ()
    input_fields: Sequence[str] = ("source_sentence", "sentences", "image")
    example = sentences.SentenceEmbeddings.example

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        own = sentences.SHAPING if self._layout.kind == EMBEDDER else {}
        self.known_parameters = PROMPTS | own | _TRUNCATION | COMMON
        # Those that read a query otherwise than a document, beyond its prompt.
        self._is_asymmetric = self._layout.kind != EMBEDDER or any(one.kind == "Router" for one in self._layout.modules)

    def estimate(self, call: Call, budget: Budget) -> None:
        inputs = call.inputs
        rows = [inputs["source_sentence"], *each_input(inputs.get("sentences"))] if _is_comparison(inputs) else inputs
        self._spend(each_input(rows), len(call.parameters.get("prompt") or ""), budget)

    def answer_in_parts(self, call: Call) -> Pausable[Prediction]:
        inputs = call.inputs
        if not _is_comparison(inputs):
            prediction = yield from self.embed(each_input(inputs), call)
            values = list(map(_as_data, prediction.value))
            return replace(prediction, value={"embeddings": values if isinstance(inputs, list) else values[0]})
        if not isinstance(inputs.get("sentences"), list):
            raise self.wrong_input(inputs)
        source = yield from self.embed([inputs["source_sentence"]], call, "query")
        others = yield from self.embed(inputs["sentences"], call, "document")
        scores = [float(self.model.similarity(source.value[0], one)) for one in others.value]
        return Prediction({"similarities": scores}, source.truncated + others.truncated, source.tokens + others.tokens)

    def embed(self, given: list[Any], call: Call, role: str | None = None) -> Pausable[Prediction]:
        """A prediction whose value is the library's tensor for each input."""
        parameters = call.parameters
        asked = parameters.get("prompt_name")
        role = asked if asked in _ROLES else role if self._is_asymmetric else None
        encode = getattr(self.model, f"encode_{role}", self.model.encode)
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": _ROWS}
        if parameters.get("prompt") is not None or (
            asked and not (asked in _ROLES and hasattr(self.model, "encode_query"))
        ):
            options["prompt"] = self.text(prompt_for(parameters, self._layout))
        if self._layout.kind == EMBEDDER:
            options["normalize_embeddings"] = sentences.is_normalized(parameters)
            options |= {"truncate_dim": width} if (width := sentences.dimensions_in(parameters)) else {}

        def run(part: list[Any]) -> Any:
            import torch

            rows = [self._row(one, call.budget) for one in part]
            # One by one where texts and images mix, which not every model takes in a batch.
            batches = [rows] if len(set(map(type, rows))) == 1 else [[row] for row in rows]
            vectors = [torch.as_tensor(one).cpu().float() for batch in batches for one in encode(batch, **options)]
            call.budget.spend_answer(numbers=sum(one._nnz() if one.is_sparse else one.numel() for one in vectors))
            return vectors

        prediction = self._measure([[self.text(one)] for one in given if _image_in(one) is None], call)
        return replace(prediction, value=(yield from self._in_parts(given, run)))

    def _row(self, given: Any, budget: Budget) -> Any:
        if (image := _image_in(given)) is None:
            return given
        if "image" not in getattr(self.model, "modalities", ()) or not isinstance(image, str | Image.Image):
            raise self.wrong_input(given)
        if isinstance(image, str):
            data = embedded.file_bytes(image, "image", budget)
            budget.spend(Limit.PIXELS, math.prod(images.size_of(data, self.settings)))
            image = images.read_image(data, self.settings)
        if max(image.size) > _MAX_STRETCH * min(image.size):
            raise InferenceError(f"An image is over {_MAX_STRETCH} times as long as it is wide. Crop it.")
        return image


class LibraryCrossEncoder(_InLibrary):
    csv_fields: Sequence[Fields] = (("text", "text_pair"),)
    example, input_fields = cross_encoders.EXAMPLE, cross_encoders.FIELDS
    known_parameters = cross_encoders.RANKING | {"top_k": checks.whole()} | SCORE_FUNCTION | _TRUNCATION | COMMON

    def prepare(self, options: EngineOptions) -> None:
        cross_encoders.require_one_score(self.name if self.settings.task else None, self.model.num_labels)
        super().prepare(options)

    def estimate(self, call: Call, budget: Budget) -> None:
        self._spend(self._pairs(call.inputs), len(prompt_for(call.parameters, self._layout)), budget)

    def answer_in_parts(self, call: Call) -> Pausable[Prediction]:
        inputs, pairs, labels = call.inputs, self._pairs(call.inputs), self.model.num_labels
        prompt = self.text(prompt_for(call.parameters, self._layout))
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": _ROWS}
        if prompt:
            options["prompt"] = prompt
        if function := call.parameters.get("function_to_apply"):
            options["activation_fn"] = _activation(function.lower())
        prediction = self._measure(pairs, call)
        scores = yield from self._in_parts(
            pairs, lambda part: self.model.predict(part, **options).reshape(-1, labels).tolist()
        )
        if cross_encoders.is_ranking(inputs):
            return replace(prediction, value=ranked(inputs["texts"], [row[0] for row in scores], call.parameters))
        known = self._layout.model_config.get("id2label") or {}
        names = [known[str(index)] if len(known) == labels else f"LABEL_{index}" for index in range(labels)]
        return replace(
            prediction, value=classified(inputs, [best_first(names, row) for row in scores], call.parameters)
        )

    def _pairs(self, inputs: Any) -> list[Any]:
        if cross_encoders.is_ranking(inputs) and isinstance(inputs.get("texts"), list):
            cross_encoders.require_rankable(self.model.num_labels)
            query = self.text(inputs["query"])
            return [[query, self.text(text)] for text in inputs["texts"]]
        for one in each_input(inputs):
            if not isinstance(one, dict) or not {"text", "text_pair"} <= one.keys():
                raise self.wrong_input(one)
        return [[self.text(one["text"]), self.text(one["text_pair"])] for one in each_input(inputs)]


def _activation(name: str) -> Any:
    from torch import nn

    return {"sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(dim=-1), "none": nn.Identity()}[name]


def _is_comparison(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "source_sentence" in inputs


def _image_in(given: Any) -> Any:
    return given if isinstance(given, Image.Image) else given.get("image") if isinstance(given, dict) else None


def _as_data(vector: Any) -> Any:
    if not vector.is_sparse:
        return vector.numpy()
    vector = vector.coalesce()
    return {"indices": vector.indices()[0].tolist(), "values": vector.values().tolist()}
