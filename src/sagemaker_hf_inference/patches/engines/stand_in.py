"""Wrap an engine that has no original as a transformers model."""

import importlib
from importlib.util import find_spec
from typing import Any

import numpy as np

from sagemaker_hf_inference.engines.backends.prebuilt import KNOWN_INPUTS
from sagemaker_hf_inference.engines.base import TOKENS, Engine, default_input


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
