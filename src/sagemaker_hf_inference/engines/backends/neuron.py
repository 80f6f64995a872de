"""Models on Inferentia 2, through optimum-neuron. No part of this has run on the hardware.

A model that comes without its compiled graph is compiled at start-up, by one worker for all, and checked.
"""

import importlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from sagemaker_hf_inference.core.errors import InputError, MissingExtraError, StartupError
from sagemaker_hf_inference.core.progress import announced
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.backends.eager import eager_engine
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, CompileError, Engine, signature_for
from sagemaker_hf_inference.engines.batching import pad_to, shape_of, trim_to
from sagemaker_hf_inference.engines.checking.agreement import check
from sagemaker_hf_inference.engines.options import EngineOptions

POOLED = "sentence_embedding"  # the output of a graph that has sentence-transformers' own pooling in it
_NAMES_IN_POOLED_GRAPHS = {"last_hidden_state": "token_embeddings"}
RowsOf = Callable[[int | None], list[Arrays]]  # samples of at most so many tokens


class Head(NamedTuple):
    name: str  # the end of its class's, in optimum-neuron and in transformers' Auto classes
    outputs: tuple[str, ...] = ("logits",)
    is_per_token: bool = False


# The pipelines whose forward pass becomes an engine.
HEADS = {
    "text-classification": Head("ForSequenceClassification"),
    "zero-shot-classification": Head("ForSequenceClassification"),
    "token-classification": Head("ForTokenClassification", is_per_token=True),
    "fill-mask": Head("ForMaskedLM", is_per_token=True),
    "question-answering": Head("ForQuestionAnswering", ("start_logits", "end_logits"), is_per_token=True),
    "feature-extraction": Head("ForFeatureExtraction", ("last_hidden_state",), is_per_token=True),
    "image-classification": Head("ForImageClassification"),
    "image-segmentation": Head("ForSemanticSegmentation"),
}


def is_compiled(folder: Path) -> bool:
    """Whether a folder holds a model compiled for Neuron. Decoders have no .neuron file."""
    return any(folder.glob("*.neuron")) or (folder / "neuron_config.json").exists()


def sdk() -> Any:
    try:
        return importlib.import_module("optimum.neuron")
    except ImportError:
        raise MissingExtraError("A model on Inferentia 2", "neuron") from None


class NeuronEngine(Engine):
    """One of optimum-neuron's traced models, which takes batches of one shape only."""

    name, on_accelerator = "neuron", True

    def __init__(self, model: Any, head: Head) -> None:
        shapes, stored = model.input_static_shapes, model.config.neuron
        self._model, self._names = model, {name: name for name in head.outputs}  # our outputs, and the graph's
        if model.library_name == "sentence_transformers":
            self._names = {name: _NAMES_IN_POOLED_GRAPHS.get(name, name) for name in (*head.outputs, POOLED)}
        # It passes on whatever it is given, so only these inputs may be.
        self.signature = signature_for(list(shapes), list(self._names), model.config)
        self.signature.per_token = list(head.outputs) if head.is_per_token else []
        if TOKENS not in shapes:
            self.signature.shapes = {name: tuple(shape[1:]) for name, shape in shapes.items()}
        rows, tokens = shapes.get(TOKENS) or (next(iter(shapes.values()))[0], 0)
        self._shape, self.max_rows, self.max_tokens = (rows, tokens), rows, tokens or None
        is_cast = stored.get("auto_cast") not in (None, "none") or stored.get("float_dtype", "fp32") != "fp32"
        self.precision = "half" if is_cast else "fp32"

    def run(self, batch: Arrays) -> Arrays:
        (rows, tokens), (step, longest) = shape_of(batch), self._shape
        for name, shape in self.signature.shapes.items():
            if batch[name].shape[1:] != shape:
                raise InputError(f"The model was compiled for pictures of {shape}, and got {batch[name].shape[1:]}.")
        if tokens > longest:
            raise InputError(f"The model was compiled for {longest} tokens, and got {tokens}. Truncate the text.")
        parts = [self._run({n: v[start : start + step] for n, v in batch.items()}) for start in range(0, rows, step)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _run(self, batch: Arrays) -> Arrays:
        import torch

        inputs = {name: torch.from_numpy(values) for name, values in pad_to(batch, self._shape, self.signature).items()}
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self._model.config.neuron.get("float_dtype")):
            inputs = {name: one.to(dtype) if one.is_floating_point() else one for name, one in inputs.items()}
        outputs = self._model(**inputs)
        arrays = {ours: outputs[theirs].detach().float().numpy() for ours, theirs in self._names.items()}
        return trim_to(arrays, shape_of(batch), self.signature)

    def __str__(self) -> str:
        each = f"x {self.max_tokens} tokens" if self.max_tokens else "pictures"
        return f"{super().__str__()}, {self.max_rows} {each}"


@dataclass(frozen=True)
class Loader:
    folder: Path
    settings: Settings
    options: EngineOptions

    def encoder(self, head: Head, rows_of: RowsOf, *, is_pooled: bool) -> Engine:
        """`is_pooled` says that its graph, exported from sentence-transformers, also pools."""
        model_class = getattr(sdk(), "NeuronSentenceTransformers" if is_pooled else f"NeuronModel{head.name}")
        return NeuronEngine(self._load(model_class, lambda: self._trace(model_class, head, rows_of)), head)

    def spectrogram_model(self, frames: int, bands: int) -> Any:
        """An Audio Spectrogram Transformer, which reads the same number of frames of any recording."""
        model_class, head = sdk().NeuronModelForAudioClassification, Head("ForAudioClassification")
        noise = np.random.default_rng(0).standard_normal((self.settings.neuron_batch_size, frames, bands), np.float32)
        rows = [{"input_values": row} for row in noise]
        return self._load(model_class, lambda: self._trace(model_class, head, lambda _: rows))

    def decoder(self, *, needs_scores: bool = False) -> Any:
        """A decoder, compiled for all this worker's cores. It is not checked, as the host may not hold the original.

        With `needs_scores`, one that is compiled here leaves it to the host to draw the tokens.
        """
        model_class = sdk().NeuronModelForCausalLM

        def compile_decoder() -> Any:
            shapes = {"batch_size": self.settings.neuron_batch_size, "sequence_length": self._length()}
            config = model_class.get_neuron_config(str(self.folder), **shapes)
            config.on_device_sampling = config.on_device_sampling and not needs_scores
            return model_class.export(str(self.folder), neuron_config=config, load_weights=True)

        return self._load(model_class, compile_decoder)

    def _load(self, model_class: Any, compile_model: Callable[[], Any]) -> Any:
        """The folder's own compiled model, or one that the first worker compiles and leaves in the scratch folder."""
        if is_compiled(self.folder):
            return model_class.from_pretrained(str(self.folder))
        scratch = self.options.scratch
        compiled = (scratch or self.options.cache) / "neuron"
        with FileLock(compiled.with_suffix(".lock")):
            if not (scratch and compiled.exists()):
                with announced("Compiling the model for Neuron, which can take many minutes"), _in_temporary_folder():
                    model = compile_model()
                if scratch:
                    model.save_pretrained(str(compiled.with_suffix(".draft")))
                    shutil.move(compiled.with_suffix(".draft"), compiled)
                return model
        return model_class.from_pretrained(str(compiled))

    def _trace(self, model_class: Any, head: Head, rows_of: RowsOf) -> Any:
        """Compile a model for the shape of its samples, and check it on them."""
        import transformers

        keywords: dict[str, Any] = {"batch_size": self.settings.neuron_batch_size}
        if "pixel_values" in (first := rows_of(self.settings.neuron_sequence_length)[0]):
            keywords |= zip(("num_channels", "height", "width"), first["pixel_values"].shape, strict=True)
        elif TOKENS in first:
            keywords["sequence_length"] = self._length()
        else:
            keywords["audio_sequence_length"] = len(first["input_values"])
        if self.options.choice.precision == "half":
            keywords |= {"auto_cast": "matmul", "auto_cast_type": "bf16"}
        # Neuron's cache would look the model up on the Hub.
        model = model_class.from_pretrained(str(self.folder), export=True, disable_neuron_cache=True, **keywords)
        engine = NeuronEngine(model, head)
        samples = rows_of(engine.max_tokens)
        auto_class = getattr(transformers, "AutoModel" + head.name.removeprefix("ForFeatureExtraction"))
        original = eager_engine(auto_class.from_pretrained(self.folder), samples)
        original.signature.outputs = engine.signature.outputs
        try:
            check(engine, original, samples)
        except CompileError as error:
            advice = "To accept that, compile it beforehand with `optimum-cli export neuron`."
            raise StartupError(f"The model cannot run on Neuron: {error}. {advice}") from None
        return model

    def _length(self) -> int:
        if not self.settings.neuron_sequence_length:
            raise StartupError(
                "The model is not compiled for Neuron, which needs a fixed shape. Set HF_OPTIMUM_SEQUENCE_LENGTH, in "
                "tokens, or compile it beforehand with `optimum-cli export neuron`, which starts faster."
            )
        return self.settings.neuron_sequence_length


@contextmanager
def _in_temporary_folder() -> Iterator[None]:
    """The compiler writes to the working directory. That is the model's folder, which SageMaker makes read-only."""
    before = os.getcwd()
    with TemporaryDirectory(prefix="neuron-") as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)
