"""Inputs to check an engine on: varied texts of many lengths, or pictures."""

from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.engines.base import Arrays

_LONGEST = 320  # tokens; longer rows cost more to check and show nothing new
_PICTURES = 16


def token_limit(tokenizer: Any, config: Any) -> int | None:
    """The most tokens that the model reads. Tokenizers saved without a limit claim 1e30."""
    limits = [tokenizer.model_max_length] if tokenizer.model_max_length < 1e6 else []
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        # These models count positions from just past the padding token's.
        counts_late = any(name in config.model_type for name in ("roberta", "camembert", "mpnet", "longformer"))
        limits.append(positions - 2 * counts_late)
    return min(limits, default=None)


def text_rows(tokenizer: Any, config: Any) -> list[Arrays]:
    lines = resources.files(__package__).joinpath("samples.txt").read_text(encoding="utf-8").splitlines()
    singles = [line for line in lines if "\t" not in line]
    for count in (3, 6, 12, 24):
        lines.insert(count // 3 * 2, " ".join(singles[count : 2 * count]))
    longest = min(token_limit(tokenizer, config) or _LONGEST, _LONGEST)
    return [as_row(tokenizer(*line.split("\t")[:2], truncation=True, max_length=longest)) for line in lines]


def as_row(encoding: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(values, np.int64) for name, values in encoding.items()}


def image_rows(image_processor: Any) -> list[Arrays]:
    """Smooth fields of colour with detail at several scales, which is how photographs look to a network."""
    random = np.random.default_rng(0)
    rows = []
    for index in range(_PICTURES):
        size = (320 + 16 * index, 240)
        layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (2, 5, 17, 60)]
        pixels = np.average(np.array(layers), axis=0, weights=random.random(4) ** 2).astype(np.uint8)
        processed = image_processor(images=Image.fromarray(pixels), return_tensors=None)
        rows.append({"pixel_values": np.asarray(processed["pixel_values"][0], np.float32)})
    return rows
