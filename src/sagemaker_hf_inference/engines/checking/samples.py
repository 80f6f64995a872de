"""Inputs to check an engine on: the user's own, or else varied texts of many lengths, or pictures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np
from PIL import Image

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, default_input, length_of

_MAX_SAMPLE_TOKENS = 320  # longer rows cost more to check and show nothing new
_PICTURES = _MADE_UP_ROWS = 16


@dataclass(frozen=True)
class Samples:
    built_in: list[Arrays]  # only these are ever stored, as the user's own may be private
    own: list[Arrays] | None = None

    @property
    def rows(self) -> list[Arrays]:
        """The rows that an engine must agree on."""
        return self.own or self.built_in


def token_limit(tokenizer: Any, config: Any) -> int | None:
    """The most tokens that the model reads. Tokenizers saved without a limit claim 1e30."""
    limits = [tokenizer.model_max_length] if tokenizer.model_max_length < 1e6 else []
    if (positions := getattr(config, "max_position_embeddings", None) or 0) > 0:
        # These models count positions from just past the padding token's.
        has_offset = any(name in config.model_type for name in ("roberta", "camembert", "mpnet", "longformer"))
        limits.append(positions - 2 if has_offset else positions)
    return min(limits, default=None)


def built_in_texts(*, prose_only: bool = False) -> list[str]:
    """The lines of samples.txt: prose, and after a blank line odd texts, on which a generator has no clear choices."""
    prose, odd = resources.files(__package__).joinpath("samples.txt").read_text(encoding="utf-8").split("\n\n")
    return prose.splitlines() + ([] if prose_only else odd.splitlines())


def text_rows(
    tokenizer: Any, config: Any, own: Sequence[Any] | None = None, *, prose_only: bool = False
) -> list[Arrays]:
    """The user's `own` requests as rows, or else the texts and pairs in samples.txt, with a few joined to be long."""
    limit = token_limit(tokenizer, config) or _MAX_SAMPLE_TOKENS
    if own is not None:
        texts = [_texts_in(request) for request in own]
        return [as_row(tokenizer(*one, truncation=True, max_length=limit)) for several in texts for one in several]
    lines = built_in_texts(prose_only=prose_only)
    singles = [line for line in lines if "\t" not in line]
    for count in (3, 6, 12, 24):
        lines.insert(count // 3 * 2, " ".join(singles[count : 2 * count]))
    longest = min(limit, _MAX_SAMPLE_TOKENS)
    rows = [as_row(tokenizer(*line.split("\t")[:2], truncation=True, max_length=longest)) for line in lines]
    takes_pairs = getattr(config, "type_vocab_size", None) != 1
    return [row for row in rows if takes_pairs or not np.any(row.get("token_type_ids"))]


def bare_rows(rows: Sequence[Arrays]) -> list[Arrays]:
    """The shortest text cut down to its full stop, and to nothing. Rounding moves these embeddings the most."""
    row = min(rows, key=length_of)
    cuts = ([0, -2, -1], [0, -1]) if length_of(row) > 2 else ()
    return [{name: values[kept] for name, values in row.items()} for kept in cuts]


def made_up_rows(config: Any) -> list[Arrays]:
    """Random tokens, for a model that came without its tokenizer. They show a fault, but cannot measure rounding."""
    random = np.random.default_rng(0)
    longest = min(_MAX_SAMPLE_TOKENS, (getattr(config, "max_position_embeddings", None) or 2**20) - 2)
    lengths = np.geomspace(3, max(longest, 3), _MADE_UP_ROWS).astype(int)
    rows = (random.integers(config.vocab_size // 10, config.vocab_size, length) for length in lengths)
    names = ["attention_mask", *(["token_type_ids"] if hasattr(config, "type_vocab_size") else [])]
    return [{TOKENS: ids, **{name: default_input(name, ids) for name in names}} for ids in rows]


def _texts_in(value: Any) -> Iterator[list[str]]:
    """Each text or pair in a request."""
    if isinstance(value, str):
        yield [value]
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict) and "inputs" in value:
        yield from _texts_in(value["inputs"])
    elif isinstance(value, dict) and (fields := [text for text in value.values() if isinstance(text, str)]):
        yield fields[:2]
    else:
        raise StartupError("This model reads text, and a sample has none. Put a text or a request on each line.")


def as_row(encoding: Mapping[str, Any]) -> Arrays:
    return {name: np.asarray(values, np.int64) for name, values in encoding.items()}


def image_rows(image_processor: Any, own: Sequence[Any] | None = None) -> list[Arrays]:
    own_images = [request.get("inputs") if isinstance(request, dict) else request for request in own or ()]
    images = own_images or list(_made_up_pictures())
    if not all(isinstance(image, Image.Image) for image in images):
        raise StartupError("This model reads images. Give a folder of them in --samples.")
    form = "pt" if type(image_processor).__name__.startswith("Timm") else None  # which has no other
    processed = (image_processor(images=image, return_tensors=form)["pixel_values"][0] for image in images)
    return [{"pixel_values": np.asarray(pixels, np.float32)} for pixels in processed]


def _made_up_pictures() -> Iterator[Image.Image]:
    """Smooth fields of colour with detail at several scales, which is how photographs look to a network."""
    random = np.random.default_rng(0)
    for index in range(_PICTURES):
        size = (320 + 16 * index, 240)
        layers = [Image.fromarray(random.integers(0, 256, (n, n, 3), np.uint8)).resize(size) for n in (2, 5, 17, 60)]
        yield Image.fromarray(np.average(np.array(layers), axis=0, weights=random.random(4) ** 2).astype(np.uint8))
