"""Engines that were made elsewhere and are served as they are, with no original to check them against."""

import importlib
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from sagemaker_hf_inference.engines.backends.eager import probe
from sagemaker_hf_inference.engines.backends.sessions import RUNTIMES, PaddedEngine
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, default_input, signature_for
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import StartupError

_KNOWN_INPUTS = {TOKENS, "attention_mask", "token_type_ids", "pixel_values"}


def find_onnx(folder: Path) -> Path | None:
    graphs = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    usual = [graph for graph in graphs if graph.name == "model.onnx"]
    if len(graphs) > 1 and not usual:
        names = ", ".join(graph.name for graph in graphs)
        raise StartupError(f"{folder} has several ONNX models ({names}). Name the one to serve model.onnx.")
    return next(iter(usual or graphs), None)


def open_onnx(graph: Path, config: Any, samples: list[Arrays], options: EngineOptions) -> Engine:
    runtime = "onnx" if options.engine in (None, "auto") else str(options.engine)
    if runtime not in RUNTIMES or options.precision not in (None, "fp32"):
        raise StartupError(
            f"{graph} is served as it is, on {' or '.join(RUNTIMES)}. For another engine or precision, "
            "give the folder with the original weights."
        )
    session = RUNTIMES[runtime](graph, "fp32", options.threads)
    if unknown := session.inputs.keys() - _KNOWN_INPUTS:
        raise StartupError(
            f"{graph} takes {', '.join(sorted(unknown))}, which no tokenizer gives. Export it with the usual "
            f"inputs ({', '.join(sorted(_KNOWN_INPUTS))}), or run it in your own load_fn and predict_fn."
        )
    return probed(PaddedEngine(session, signature_for(list(session.inputs), session.outputs, config)), config, samples)


def probed(engine: Engine, config: Any, samples: list[Arrays]) -> Engine:
    """Exporters name outputs as they like, so where the usual names are missing they go by position."""
    probe(engine, samples)
    head = (config.architectures or [""])[0].partition("For")[2]
    usual = {"": ["last_hidden_state"], "QuestionAnswering": ["start_logits", "end_logits"]}.get(head, ["logits"])
    is_named = set(usual) <= set(engine.signature.outputs) or "last_hidden_state" in engine.signature.outputs
    return engine if is_named else _Renamed(engine, usual)


class _Renamed(Engine):
    def __init__(self, engine: Engine, names: list[str]) -> None:
        self._engine, self._old_names = engine, dict(zip(names, engine.signature.outputs, strict=False))
        self.name, self.precision = engine.name, engine.precision
        self.max_rows, self.max_tokens = engine.max_rows, engine.max_tokens
        per_token = [name for name, old in self._old_names.items() if old in engine.signature.per_token]
        self.signature = replace(engine.signature, outputs=list(self._old_names), per_token=per_token)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self._engine.run(batch)
        return {name: outputs[old] for name, old in self._old_names.items()}


def as_model(engine: Engine, config: Any) -> Any:
    """A transformers model with no weights, whose forward pass is `engine`, for pipelines and hooks to call."""
    import transformers

    has_torch = find_spec("torch") is not None
    framework = importlib.import_module("torch" if has_torch else "tensorflow")
    to_tensor = framework.from_numpy if has_torch else framework.constant

    def forward(model: Any, input_ids: Any = None, **tensors: Any) -> Any:
        given = {TOKENS: input_ids, **tensors}
        batch = {name: np.asarray(given[name]) for name in _KNOWN_INPUTS if given.get(name) is not None}
        batch |= {name: default_input(name, batch[TOKENS]) for name in engine.signature.inputs if name not in batch}
        return transformers.utils.ModelOutput({name: to_tensor(values) for name, values in engine.run(batch).items()})

    # Pipelines check a model by the name of its class.
    name = ("" if has_torch else "TF") + (config.architectures or ["Model"])[0]
    base = transformers.PreTrainedModel if has_torch else transformers.TFPreTrainedModel
    members = {"config_class": type(config), "stored_engine": engine, "forward": forward, "call": forward}
    config._attn_implementation = "eager"
    model = type(name, (base,), members | {"main_input_name": engine.signature.inputs[0], "__module__": __name__})(
        config
    )
    if has_torch:
        model.anchor = framework.nn.Parameter(framework.zeros(1))  # a model's device and dtype are its first weight's
        model.eval()
    return model
