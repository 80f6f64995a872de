"""Models that only sentence-transformers computes. It runs them, and the encoders inside still get an engine."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

from PIL import Image

from sagemaker_hf_inference.codecs import embedded, images
from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError, MissingExtraError, StartupError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, EMBEDDER, KINDS, MULTI_VECTOR, Layout
from sagemaker_hf_inference.tasks import spreading, weights
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Prediction, Task, count_characters, each_input
from sagemaker_hf_inference.tasks.parameters.tables import COMMON, SCORE_FUNCTION
from sagemaker_hf_inference.tasks.pipelines import needing_trust, trust_refusal
from sagemaker_hf_inference.tasks.text import cross_encoders, sentences
from sagemaker_hf_inference.tasks.text.clipping import TextTooLongError, clip, count_tokens, over
from sagemaker_hf_inference.tasks.text.labels import best_first, classified, ranked
from sagemaker_hf_inference.tasks.text.prompts import PROMPTS, prompt_for, prompted
from sagemaker_hf_inference.tasks.text.windows import LONG_TEXT, Windows, combined, combined_vector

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

    def _run(
        self, rows: list[Any], call: Call, run: Callable[[list[Any]], Any], combine: Callable[[list[Any], str], Any]
    ) -> Coro[Prediction]:
        """A prediction with `run`'s result for each row, which is a list of one or two texts, or else an image."""
        prediction, windows = Prediction(None), [[row] for row in rows]
        tokenizer, limit = getattr(self.model, "tokenizer", None), getattr(self.model, "max_seq_length", None)
        if hasattr(tokenizer, "num_special_tokens_to_add") and isinstance(limit, int):
            limit = min(limit - self._template_tokens, self.settings.max_text_length)
            reader = Windows(tokenizer, limit, call.budget, self._prompt(call))
            if call.parameters.get("long_text") and self._has_windows:
                windows = [reader.of_row(row) if isinstance(row, list) else [row] for row in rows]
            prediction = self._measure(windows, reader, call)
        flat, results = list(chain.from_iterable(windows)), list[Any]()
        for start in range(0, len(flat), _ROWS):
            if start:
                yield None
            results += run(flat[start : start + _ROWS])
        rest = iter(results)
        groups = (list(islice(rest, len(own))) for own in windows)
        values = [combine(group, call.parameters["long_text"]) if len(group) > 1 else group[0] for group in groups]
        return replace(prediction, value=values)

    @property
    def _has_windows(self) -> bool:
        return "long_text" in (self.known_parameters or ())

    @cached_property
    def _template_tokens(self) -> int:
        """How many tokens a chat template adds to each row, if the library puts texts in one."""
        if "message" not in getattr(self.model, "modalities", ()):
            return 0
        texts = ("a", "a") if self._layout.kind == CROSS_ENCODER else ("a",)
        written = self.model.preprocess([texts if len(texts) == 2 else texts[0]])["input_ids"]
        return max(written.shape[-1] - len(self.model.tokenizer(*texts)["input_ids"]), 0)

    def _prompt(self, call: Call) -> str:
        """The longest prompt that the library may put first, as it can choose one by the input's role."""
        if call.parameters.get("prompt") is not None:
            return call.parameters["prompt"]
        saved = {name: text or "" for name, text in (self._layout.settings.get("prompts") or {}).items()}
        name = call.parameters.get("prompt_name") or self._layout.settings.get("default_prompt_name")
        return saved[name] if name in saved else max(saved.values(), key=len, default="") * _is_comparison(call.inputs)

    def _measure(self, windows: list[list[Any]], reader: Windows, call: Call) -> Prediction:
        """An answer still without its value, that counts the tokens and names the rows which the library truncates."""
        tokenizer, limit, tokens, truncated = reader.tokenizer, reader.limit, 0, []
        for place, texts in [(place, one) for place, own in enumerate(windows) for one in own if isinstance(one, list)]:
            parts = [clip(text, limit, tokenizer, self.settings) for text in (reader.prompt + texts[0], *texts[1:])]
            count = sum(count_tokens(part, tokenizer) for part in parts)
            count += tokenizer.num_special_tokens_to_add(pair=len(texts) == 2)
            if count > limit and call.parameters.get("truncation") is False:
                size = over(sum(map(len, texts)), limit)
                raise TextTooLongError(size, limit, has_windows=self._has_windows)
            tokens += min(count, limit)
            truncated += [place] * (count > limit)
        call.budget.spend(Limit.TOKENS, tokens)
        return Prediction(None, truncated, tokens)


class LibraryEmbeddings(_InLibrary):
    csv_fields: Sequence[Fields] = ()
    input_fields: Sequence[str] = ("source_sentence", "sentences", "image")
    example = sentences.SentenceEmbeddings.example

    def prepare(self, options: EngineOptions) -> None:
        super().prepare(options)
        own = sentences.SHAPING if self._layout.kind == EMBEDDER else {}
        own = own | (LONG_TEXT if self._layout.kind != MULTI_VECTOR else {})  # whose windows differ in shape
        self.known_parameters = PROMPTS | own | _TRUNCATION | COMMON
        # Those that read a query otherwise than a document, beyond its prompt.
        self._is_asymmetric = self._layout.kind != EMBEDDER or any(one.kind == "Router" for one in self._layout.modules)

    def estimate(self, call: Call, budget: Budget) -> None:
        inputs = call.inputs
        rows = [inputs["source_sentence"], *each_input(inputs.get("sentences"))] if _is_comparison(inputs) else inputs
        self._spend(each_input(rows), len(call.parameters.get("prompt") or ""), budget)

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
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
        truncated = [*source.truncated, *(place + 1 for place in others.truncated)]
        return Prediction({"similarities": scores}, truncated, source.tokens + others.tokens)

    def embed(self, given: list[Any], call: Call, role: str | None = None) -> Coro[Prediction]:
        """A prediction whose value is the library's tensor for each input."""
        parameters = call.parameters
        asked = parameters.get("prompt_name")
        role = asked if asked in _ROLES else role if self._is_asymmetric else None
        encode = getattr(self.model, f"encode_{role}", self.model.encode)
        width = sentences.dimensions_in(parameters)
        if parameters.get("normalize") is False and self._layout.modules[-1].kind == "Normalize":
            raise sentences.always_normalized()
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": _ROWS}
        if parameters.get("prompt") is not None or (
            asked and not (asked in _ROLES and hasattr(self.model, "encode_query"))
        ):
            options["prompt"] = self.text(prompt_for(parameters, self._layout))
        if self._layout.kind == EMBEDDER:
            options["normalize_embeddings"] = sentences.is_normalized(parameters)
            options |= {"truncate_dim": width} if width else {}

        def run(part: list[Any]) -> Any:
            import torch

            rows = [self._row(one, call.budget) for one in part]
            # One by one where texts and images mix, which not every model takes in a batch.
            batches = [rows] if len(set(map(type, rows))) == 1 else [[row] for row in rows]
            vectors = [torch.as_tensor(one).cpu().float() for batch in batches for one in encode(batch, **options)]
            checks.require_width(width, vectors[0].shape[-1])
            call.budget.spend_answer(numbers=sum(one._nnz() if one.is_sparse else one.numel() for one in vectors))
            return vectors

        rows = [[self.text(one)] if _image_in(one) is None else one for one in given]
        return (yield from self._run(rows, call, run, _combined_tensor))

    def _row(self, given: Any, budget: Budget) -> Any:
        if (image := _image_in(given)) is None:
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


class LibraryCrossEncoder(_InLibrary):
    csv_fields: Sequence[Fields] = (("text", "text_pair"),)
    example, input_fields = cross_encoders.EXAMPLE, cross_encoders.FIELDS
    known_parameters = (
        cross_encoders.RANKING | {"top_k": checks.whole()} | SCORE_FUNCTION | _TRUNCATION | LONG_TEXT | COMMON
    )

    def prepare(self, options: EngineOptions) -> None:
        cross_encoders.require_one_score(self.name if self.settings.task else None, self.model.num_labels)
        self.scaling = "sigmoid" if self.model.num_labels == 1 else "softmax"
        super().prepare(options)

    def estimate(self, call: Call, budget: Budget) -> None:
        self._spend(self._pairs(call.inputs), len(prompt_for(call.parameters, self._layout)), budget)

    def answer_in_parts(self, call: Call) -> Coro[Prediction]:
        inputs, pairs, labels = call.inputs, self._pairs(call.inputs), self.model.num_labels
        prompt = self.text(prompt_for(call.parameters, self._layout))
        options: dict[str, Any] = {"show_progress_bar": False, "batch_size": _ROWS}
        if prompt:
            options["prompt"] = prompt
        if function := call.parameters.get("function_to_apply"):
            options["activation_fn"] = _activation(function.lower())
        prediction = yield from self._run(
            pairs, call, lambda part: self.model.predict(part, **options).reshape(-1, labels).tolist(), combined
        )
        scores = prediction.value
        if cross_encoders.is_ranking(inputs):
            return replace(prediction, value=ranked(inputs["texts"], [row[0] for row in scores], call.parameters))
        cross_encoders.require_no_documents(call.parameters)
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


def _combined_tensor(vectors: list[Any], how: str) -> Any:
    import torch

    whole = torch.from_numpy(combined_vector([one.to_dense().numpy() for one in vectors], how))
    return whole.to_sparse() if vectors[0].is_sparse else whole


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
