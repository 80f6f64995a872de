"""Have scripts that were written for transformers 4 run on 5, and those written for 5 go on running."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from sagemaker_hf_inference.core.errors import raised_in
from sagemaker_hf_inference.patches.registry import after_import
from sagemaker_hf_inference.patches.transformers4 import loaders, models, names, tokenizers

ADVICE = (
    "If the script was written for transformers 4, the line transformers==4.57.* in code/requirements.txt "
    "brings that back."
)

_TWO_TOWERS = ("clip", "siglip", "siglip2", "clap", "blip", "align", "altclip", "chinese_clip")
_BRIDGES: list[tuple[str, Callable[[Any], None]]] = [
    ("utils.import_utils", names.restore),
    ("tokenization_utils_base", tokenizers.restore),
    ("modeling_utils", loaders.bridge_models),
    ("modeling_utils", models.bridge_calls),
    ("models.auto.auto_factory", loaders.bridge_auto_models),
    ("models.auto.feature_extraction_auto", loaders.bridge_feature_extractors),
    ("pipelines.base", loaders.bridge_pipelines),
    *(
        (f"models.auto.{kind}_auto", loaders.bridge_auto_class)
        for kind in ("configuration", "tokenization", "processing")
    ),
    ("models.auto.image_processing_auto", loaders.bridge_auto_class),
    *((f"models.{name}.modeling_{name}", models.bridge_features) for name in _TWO_TOWERS),
]


def install() -> None:
    for name, bridge in _BRIDGES:
        after_import(f"transformers.{name}", _on_five(bridge))


def finish_loading(holder: Any) -> None:
    if _is_five():
        models.move_generation_settings(holder)


def may_be_the_cause(error: BaseException) -> bool:
    """Whether an error is about something that transformers lacks or no longer takes."""
    if not (_is_five() and isinstance(error, AttributeError | ImportError | TypeError | NotImplementedError)):
        return False
    if isinstance(error, ImportError):  # which transformers also raises for another library
        return str(error.name).partition(".")[0] == "transformers"
    owner = getattr(error, "obj", None)
    places = raised_in(error), type(owner).__module__, getattr(owner, "__module__", None)
    return any(str(place).partition(".")[0] == "transformers" for place in places)


def _is_five() -> bool:
    return "transformers" in sys.modules and not sys.modules["transformers"].__version__.startswith("4.")


@cache
def _on_five(bridge: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda module: bridge(module) if _is_five() else None
