"""Two faults of transformers 4.57 that show only with TensorFlow."""

import functools
from typing import Any


def allow_pipelines(pipelines: Any) -> None:
    """Let `pipeline` run without torch, where it looks up its default dtype."""
    if not hasattr(pipelines, "torch"):
        pipelines.pipeline.__defaults__ = tuple(
            None if one == "auto" else one for one in pipelines.pipeline.__defaults__
        )


def allow_safetensors(module: Any) -> None:
    """Let TensorFlow models read PyTorch's safetensors, whose open file transformers wrongly iterates over."""
    load = module.load_pytorch_state_dict_in_tf2_model

    @functools.wraps(load)
    def load_from_file_or_dict(model: Any, weights: Any, *arguments: Any, **keywords: Any) -> Any:
        if hasattr(weights, "get_tensor"):
            weights = {name: weights.get_tensor(name) for name in weights.keys()}  # noqa: SIM118
        return load(model, weights, *arguments, **keywords)

    module.load_pytorch_state_dict_in_tf2_model = load_from_file_or_dict
