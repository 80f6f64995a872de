"""TensorFlow: a model's own forward pass, and SavedModels, served as they are or written from such a model."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import InputError, MissingExtraError, StartupError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, signature_for

_SIGNATURE = "serving_default"


class SavedModelEngine(Engine):
    name, precision = "tensorflow", "fp32"

    def __init__(self, folder: Path, config: Any) -> None:
        if not find_spec("tensorflow"):
            raise MissingExtraError("A SavedModel", "tensorflow")
        import tensorflow

        self._loaded = tensorflow.saved_model.load(str(folder))  # the function's weights live only as long as this
        self._function = self._loaded.signatures.get(_SIGNATURE)
        self._specs = self._function.structured_input_signature[1] if self._function else {}
        if not {TOKENS} <= self._specs.keys() <= {TOKENS, "attention_mask", "token_type_ids"}:
            raise StartupError(
                f"The {_SIGNATURE} signature of {folder} must take input_ids, and may take attention_mask and "
                f"token_type_ids; it takes {', '.join(self._specs) or 'nothing'}. Or load it in your own load_fn."
            )
        inputs = sorted(self._specs, key=lambda name: name != TOKENS)
        self.signature = signature_for(inputs, sorted(self._function.structured_outputs), config)

    def run(self, batch: Arrays) -> Arrays:
        import tensorflow

        tensors = {name: tensorflow.constant(batch[name], spec.dtype) for name, spec in self._specs.items()}
        try:
            return {name: tensor.numpy() for name, tensor in self._function(**tensors).items()}
        except tensorflow.errors.InvalidArgumentError:
            raise InputError(
                "The model refused these inputs: a token id may be unknown, or the row too long."
            ) from None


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
    tensorflow.saved_model.save(holder, str(folder), {_SIGNATURE: function})


class TensorFlowEngine(Engine):
    name = "tensorflow"
    precision = "fp32"

    def __init__(self, model: Any, signature: Signature) -> None:
        self.signature = signature
        self._model = model

    def forward(self, batch: Arrays) -> Any:
        return self._model(**batch, training=False)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self.forward(batch)
        return {name: outputs[name].numpy() for name in self.signature.outputs}
