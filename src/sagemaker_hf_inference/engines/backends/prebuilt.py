"""ONNX graphs and SavedModels that are served as they are, with no original to check them against."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sagemaker_hf_inference.core.errors import InputError, MissingExtraError, StartupError
from sagemaker_hf_inference.engines.backends.onnx import PaddedEngine, Session
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, default_input, signature_for

KNOWN_INPUTS = {TOKENS, "attention_mask", "token_type_ids", "pixel_values"}
_USUAL_OUTPUTS = {"": ["last_hidden_state"], "QuestionAnswering": ["start_logits", "end_logits"]}
_SERVING = "serving_default"  # a SavedModel's signature


class PrebuiltEngine(Engine):
    """A graph from elsewhere. Outputs that lack the names which its `config` calls for get them by position."""

    precision = "fp32"

    def __init__(self, name: str, forward: Callable[[Arrays], Arrays], own: Signature, config: Any) -> None:
        self.name, self._forward = name, forward
        names = own.outputs
        if config and "last_hidden_state" not in own.outputs:
            head = (config.architectures or [""])[0].partition("For")[2]
            usual = _USUAL_OUTPUTS.get(head, ["logits"])
            names = own.outputs if set(usual) <= set(own.outputs) else usual
        self._own_names = dict(zip(names, own.outputs, strict=False))
        self.signature = signature_for(own.inputs, list(self._own_names), config)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self._forward(batch)
        return {name: outputs[own] for name, own in self._own_names.items()}


def onnx_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))


def open_onnx(runtime: type[Session], folder: Path, config: Any, threads: int) -> Engine:
    """The graph of a folder that has at least one."""
    graphs = onnx_files(folder)
    graph = next((graph for graph in graphs if graph.name == "model.onnx" or len(graphs) == 1), None)
    if not graph:
        names = ", ".join(graph.name for graph in graphs)
        raise StartupError(f"{folder} has several ONNX models ({names}). Name the one to serve model.onnx.")
    session = runtime(graph, "fp32", threads)
    if unknown := session.inputs.keys() - KNOWN_INPUTS:
        raise StartupError(
            f"{graph} takes {', '.join(sorted(unknown))}, which no tokenizer gives. Export it with the usual "
            f"inputs ({', '.join(sorted(KNOWN_INPUTS))}), or run it in your own load_fn and predict_fn."
        )
    own = Signature(list(session.inputs), session.outputs)
    return PrebuiltEngine(session.name, PaddedEngine(session, own).run, own, config)


def open_saved_model(folder: Path, config: Any) -> Engine:
    if not find_spec("tensorflow"):
        raise MissingExtraError("A SavedModel", "tensorflow")
    import tensorflow

    loaded = tensorflow.saved_model.load(str(folder))
    function = loaded.signatures.get(_SERVING)
    specs = function.structured_input_signature[1] if function else {}
    if not {TOKENS} <= specs.keys() <= KNOWN_INPUTS - {"pixel_values"}:
        raise StartupError(
            f"The {_SERVING} signature of {folder} must take input_ids, and may take attention_mask and "
            f"token_type_ids; it takes {', '.join(specs) or 'nothing'}. Or load it in your own load_fn."
        )

    def forward(batch: Arrays) -> Arrays:
        tensors = {name: tensorflow.constant(batch[name], spec.dtype) for name, spec in specs.items()}
        try:  # through `loaded`, as the function's weights live only as long as that
            return {name: tensor.numpy() for name, tensor in loaded.signatures[_SERVING](**tensors).items()}
        except tensorflow.errors.InvalidArgumentError:
            raise InputError("The model refused these inputs: a token id may be unknown, or a row too long.") from None

    own = Signature(sorted(specs, key=lambda name: name != TOKENS), sorted(function.structured_outputs))
    return PrebuiltEngine("tensorflow", forward, own, config)


def write_saved_model(model: Any, signature: Signature, folder: Path) -> None:
    import tensorflow

    def serve(**tensors: Any) -> dict[str, Any]:
        outputs = model(**tensors, training=False)
        return {name: outputs[name] for name in signature.outputs}

    specs = {name: tensorflow.TensorSpec([None, None], tensorflow.int32, name) for name in signature.inputs}
    # Only the weights are tracked: saving the Keras model itself would trace each of its layers again.
    holder = tensorflow.Module()
    holder.weights = list(model.weights)
    function = tensorflow.function(serve).get_concrete_function(**specs)
    tensorflow.saved_model.save(holder, str(folder), {_SERVING: function})


def as_model(engine: Engine, config: Any) -> Any:
    """A transformers model with no weights, whose forward pass is `engine`, for pipelines and hooks to call."""
    import transformers

    has_torch = find_spec("torch") is not None
    framework = importlib.import_module("torch" if has_torch else "tensorflow")
    to_tensor = framework.from_numpy if has_torch else framework.constant

    def forward(model: Any, input_ids: Any = None, **tensors: Any) -> Any:
        given = {TOKENS: input_ids, **tensors}
        batch = {name: np.asarray(given[name]) for name in KNOWN_INPUTS if given.get(name) is not None}
        batch |= {name: default_input(name, batch[TOKENS]) for name in engine.signature.inputs if name not in batch}
        return transformers.utils.ModelOutput({name: to_tensor(values) for name, values in engine.run(batch).items()})

    # Pipelines check a model by the name of its class.
    name = ("" if has_torch else "TF") + (config.architectures or ["Model"])[0]
    base = transformers.PreTrainedModel if has_torch else transformers.TFPreTrainedModel
    members = {"config_class": type(config), "stored_engine": engine, "forward": forward, "call": forward}
    members |= {"main_input_name": engine.signature.inputs[0], "__module__": __name__}
    config._attn_implementation = "eager"
    model = type(name, (base,), members)(config)
    if has_torch:
        model.anchor = framework.nn.Parameter(framework.zeros(1))  # a model's device and dtype are its first weight's
        model.eval()
    return model
