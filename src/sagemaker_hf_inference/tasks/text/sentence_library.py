"""What the tasks on a sentence-transformers folder share: its prompts, and the choice of who runs it.

The library itself runs a model that our own tasks cannot compute. The encoders inside still get an engine.
"""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

from PIL import Image

from sagemaker_hf_inference.core.coroutines import Coro
from sagemaker_hf_inference.core.errors import InferenceError, MissingExtraError, StartupError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.engines import devices
from sagemaker_hf_inference.engines.discovery import models_within
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, KINDS, MULTI_VECTOR, SPARSE, Layout
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.base import CHARACTERS_PER_TOKEN, Call, Prediction, Task, count_characters
from sagemaker_hf_inference.tasks.catalogue import open_pipeline
from sagemaker_hf_inference.tasks.exported import neuron_refusal
from sagemaker_hf_inference.tasks.kinds import text
from sagemaker_hf_inference.tasks.parameters import Fields, struct
from sagemaker_hf_inference.tasks.pipelines import needing_trust, require_own_code, trust_refusal
from sagemaker_hf_inference.tasks.spec import Source
from sagemaker_hf_inference.tasks.text.long_texts import TextTooLongError, Windows, clip, count_tokens, over

logger = logging.getLogger(__name__)

BATCH_ROWS = 16  # between two pauses
PROMPTS = struct(prompt=text(), prompt_name=text())
# Those that our own tasks build on, if not feature-extraction.
_PIPELINES = {SPARSE: "fill-mask", CROSS_ENCODER: "text-classification"}

Scored = list[dict[str, Any]]  # one text's labels with their scores


class SentenceModel(Task):
    layout: Layout

    def prompt_for(self, parameters: Mapping[str, Any]) -> str:
        if parameters.get("prompt") is not None:
            return parameters["prompt"]
        prompts = self.layout.prompts
        name = parameters.get("prompt_name") or self.layout.settings.get("default_prompt_name")
        if name and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InferenceError(f'The model has no such "prompt_name". It has: {known}. Or give a "prompt".')
        return prompts[name] if name else ""

    def cased(self, text: str) -> str:
        return text.lower() if self.layout.encoder.get("do_lower_case") else text

    def as_read(self, text: str, prompt_name: str | None) -> str:
        return self.cased(self.prompt_for({"prompt_name": prompt_name}) + text)


def load_sentence_model(
    source: Source, kind: str, ours: type[SentenceModel], library: type[SentenceModel], parameters: Fields
) -> Task:
    """Load a folder as the library's class `kind`, into `ours` if that computes all that the folder says."""
    layout = Layout(source.folder, kind)
    obstacle = layout.obstacle() or (needs_library(source) if layout.kind in (SPARSE, MULTI_VECTOR) else None)
    if obstacle:
        model = _load_in_library(source, layout, obstacle)
    else:
        model = open_as_saved(source, layout, _PIPELINES.get(layout.kind, "feature-extraction"))
    task = (library if obstacle else ours)(source.task, model, source.settings, parameters)
    task.layout = layout
    return task


def needs_library(source: Source) -> str | None:
    """Why a model must be the library's own object, where a pipeline alone would not give its answers."""
    if source.unmerged is not None:
        return "its adapter cannot be merged"
    return "the script's prediction is given it" if source.options.in_script else None


def open_as_saved(source: Source, layout: Layout, task: str) -> Any:
    """The pipeline for a folder's Transformer module."""
    if source.is_on_neuron and layout.kind in (SPARSE, MULTI_VECTOR):
        raise neuron_refusal(f"A {layout.kind}")
    pipeline = open_pipeline(source, task)
    if layout.encoder.get("max_seq_length"):  # which may be more than the tokenizer was saved with
        pipeline.tokenizer.model_max_length = layout.encoder["max_seq_length"]
    return pipeline


def _load_in_library(source: Source, base: Layout, reason: str) -> Any:
    if source.is_on_neuron:
        raise neuron_refusal(f"This sentence-transformers model, as {reason},")
    # The library puts an adapter on its base by itself.
    layout, settings = Layout(source.adapter_folder) if source.adapter_folder else base, source.settings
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
    logger.info("The model runs in sentence-transformers, one request at a time, as %s", reason)
    device = "cuda:0" if devices.uses_gpu(source.options) else "cpu"
    with needing_trust(layout.folder, settings):
        model = getattr(library, layout.kind)(
            str(layout.folder), device=device, trust_remote_code=settings.trust_remote_code, token=settings.hub_token
        )
    weights.require_trained(model, settings)
    for encoder in models_within(model):
        require_own_code(encoder, base.encoder_folder, settings)
    return model.eval()


def _major(version: str) -> int:
    return int(version.partition(".")[0])


class InLibrary(SentenceModel):
    def prepare(self, options: EngineOptions) -> None:
        super().prepare(replace(options, from_load_fn=True))

    def _spend(self, rows: Sequence[Any], shared: int, budget: Budget) -> None:
        budget.spend(Limit.INPUTS, len(rows))
        for row in rows:
            length = shared + (0 if image_in(row) is not None else count_characters(row))
            Limit.TEXT_LENGTH.check(length, self.settings)
            budget.spend(Limit.TOKENS, length / CHARACTERS_PER_TOKEN)

    def count_passes(self, estimate: Budget) -> float:
        return estimate.spent.get(Limit.INPUTS.name, 0) / BATCH_ROWS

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
            whole, windows = windows, [own[: call.parameters.get("max_chunks_per_doc")] for own in windows]
            prediction = self._measure(windows, reader, call)
            cut = (place for place, own in enumerate(windows) if len(own) < len(whole[place]))
            prediction.truncated = sorted({*prediction.truncated, *cut})
        flat, results = list(chain.from_iterable(windows)), list[Any]()
        for start in range(0, len(flat), BATCH_ROWS):
            if start:
                yield None
            results += run(flat[start : start + BATCH_ROWS])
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
        texts = ("a", "a") if self.layout.kind == CROSS_ENCODER else ("a",)
        written = self.model.preprocess([texts if len(texts) == 2 else texts[0]])["input_ids"]
        return max(written.shape[-1] - len(self.model.tokenizer(*texts)["input_ids"]), 0)

    def _require_data(self, texts: list[str]) -> None:
        """Refuse a text that could end its turn in a cross-encoder's template, and so write its own score."""
        if self.layout.kind == CROSS_ENCODER and self._template_tokens and any(map(self._special.search, texts)):
            raise InferenceError("A text holds one of the model's special tokens, such as a turn's end. Remove it.")

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return special_tokens_of(self.model.tokenizer)

    def _prompt(self, call: Call) -> str:
        """The longest prompt that the library may put first, as it can choose one by the input's role."""
        if call.parameters.get("prompt") is not None:
            return call.parameters["prompt"]
        saved = self.layout.prompts
        name = call.parameters.get("prompt_name") or self.layout.settings.get("default_prompt_name")
        return saved[name] if name in saved else max(saved.values(), key=len, default="") * is_comparison(call.inputs)

    def _measure(self, windows: list[list[Any]], reader: Windows, call: Call) -> Prediction:
        """An answer still without its value, that counts the tokens and names the rows which the library truncates."""
        tokenizer, limit, tokens, truncated = reader.tokenizer, reader.limit, 0, []
        for place, texts in [(place, one) for place, own in enumerate(windows) for one in own if isinstance(one, list)]:
            self._require_data([call.parameters.get("prompt") or "", *texts])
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


def special_tokens_of(tokenizer: Any) -> re.Pattern[str]:
    """Finds the texts that a tokenizer reads as its special tokens. `split` keeps them."""
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    longest_first = sorted({*added, *tokenizer.all_special_tokens}, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def is_comparison(inputs: Any) -> bool:
    return isinstance(inputs, dict) and "source_sentence" in inputs


def image_in(given: Any) -> Any:
    return given if isinstance(given, Image.Image) else given.get("image") if isinstance(given, dict) else None


def best_first(names: Sequence[str], scores: Sequence[float]) -> Scored:
    scored = [{"label": name, "score": float(score)} for name, score in zip(names, scores, strict=True)]
    return sorted(scored, key=lambda one: -one["score"])


def classified(inputs: Any, rows: list[Scored], parameters: dict[str, Any]) -> Any:
    """An answer as a text-classification pipeline's: the best label for each input, or with "top_k" a list of them."""
    if "top_k" in parameters:
        lists = [row[: parameters["top_k"]] for row in rows]
        return lists if isinstance(inputs, list) else lists[0]
    return rows[0][0] if isinstance(inputs, dict) else [row[0] for row in rows]
