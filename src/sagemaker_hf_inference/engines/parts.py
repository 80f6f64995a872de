"""Which parts of a script's model engines and generators run, and what each engine is made from."""

from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.engines import select, stand_ins
from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.base import CompileError, Engine, first_line
from sagemaker_hf_inference.engines.checking.agreement import compare
from sagemaker_hf_inference.engines.checking.samples import Samples
from sagemaker_hf_inference.engines.discovery import (
    has_decoder,
    has_engine_towers,
    is_encoder,
    models_within,
    samples_for,
    writes_text,
)
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.engines.stock import is_stock

NOT_STOCK = "it has hooks or layers from outside transformers"
_PICTURE_HEADS = ("", "ImageClassification", "ImageClassificationWithTeacher")
_MERGE_CHECK_ROWS = 4


@dataclass(frozen=True)
class Encoder:
    layer: Any  # whose `forward` an engine replaces
    model: Any  # the same, or a transformers model around it
    whole: Any = None  # the model whose tower it is

    def obstacle(self, options: EngineOptions) -> str | None:
        """Why it would not gain by an engine that nobody has asked for."""
        model, is_shared_torch = self.model, select.is_plain_torch(options.choice) and options.batches_hooks
        if options.choice.is_named and not is_shared_torch:
            return "the engine and precision that were chosen are not for it"
        if not self._is_usual():
            return "its usual call has other inputs or outputs than an engine"
        if options.batches_hooks:  # then even torch gains, by shared calls
            return None
        if not is_stock(model, with_peft=model.device.type == "cpu"):
            return NOT_STOCK
        if not (eager.is_on_gpu(model) or (model.device.type == "cpu" and eager.is_fp32(model))):
            return "its weights are neither on a GPU nor in fp32"
        if model.device.type == "cpu" and 2 * model.get_memory_footprint() > hardware.free_memory_bytes():
            return "there is too little memory for a second copy of its weights"
        return None

    def samples(self, holder: Any, options: EngineOptions) -> Samples:
        return samples_for(self.model, holder, options, self.whole)

    def engine(self, holder: Any, options: EngineOptions) -> Engine:
        samples = self.samples(holder, options)
        source = self.model if options.choice.engine == "torch" else self.source(samples, options)
        return select.choose_engine(source, samples, options)

    def source(self, samples: Samples, options: EngineOptions) -> Any:
        """What to compile: with any adapter merged in, where that keeps the answers."""
        model = self.model
        if not (stand_ins.has_adapter(model) and model.device.type == "cpu" and eager.is_fp32(model)):
            return model
        try:
            with eager.evaluating(model):
                twin, rows = stand_ins.merged(model), samples.built_in[:_MERGE_CHECK_ROWS]
                original = eager.eager_engine(model, samples.built_in)
                agreement = compare(original.run_each(rows), eager.TorchEngine(twin, original.signature).run_each(rows))
            if not agreement.holds_for("fp32"):
                raise CompileError(f"that changes its answers: {agreement}")
        except Exception as error:  # each kind of adapter refuses in its own way
            if options.choice.is_named or options.batches_hooks:  # then it is traced, or shared on torch
                return model
            raise CompileError(f"its adapter cannot be merged: {first_line(error)}") from None
        return twin

    def _is_usual(self) -> bool:
        """Whether its usual call is one that an engine can honour, so that making one is not in vain."""
        config, head = self.model.config, type(self.model).__name__.partition("For")[2]
        if config.output_attentions or config.output_hidden_states or not config.return_dict:
            return False
        if self.model.main_input_name == "pixel_values":  # detectors and the like take pictures of any size
            return head in _PICTURE_HEADS
        return bool(head) or self.whole is not None or not has_decoder(self.model)  # whose usual call returns a cache


def encoders_of(model: Any, options: EngineOptions) -> list[Encoder]:
    """What engines run of a model. A script's own class stays on torch around the encoders that it holds."""
    choice = options.choice
    if has_engine_towers(model, choice) and _is_library(model):
        return [Encoder(tower, around, model) for tower, around in stand_ins.towers_of(model) if is_encoder(around)]
    is_cast = choice.precision == "half" and (choice.engine == "torch" or eager.is_on_gpu(model))  # so all of it
    parts = [] if is_cast or (choice.is_named and not options.from_load_fn) else _parts_of(model)
    inner = [one for part in parts for one in encoders_of(part, options)]
    return inner or [Encoder(one, one) for one in filter(is_encoder, [model])]


def writers_of(model: Any) -> list[Any]:
    """What generators run of a model: itself, or those that a script's own class holds."""
    return [model] if writes_text(model) else [one for part in _parts_of(model) for one in writers_of(part)]


def _is_library(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.") or hasattr(model, "stored_engine")


def _parts_of(model: Any) -> list[Any]:
    return [] if _is_library(model) else models_within(list(model.children()))
