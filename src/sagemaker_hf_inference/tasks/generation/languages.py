"""Which languages a translation is between. T5 knows them by a prefix alone, and without one repeats its input."""

import logging
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError

logger = logging.getLogger(__name__)


def translations_of(config: Any) -> list[str]:
    """The translation tasks that a model has settings for."""
    return [task for task in getattr(config, "task_specific_params", None) or () if task.startswith("translation")]


def _by_prefix(pipeline: Any) -> list[str]:
    """The translation tasks that the model tells apart by a prefix; none if its tokenizer takes languages."""
    if not pipeline.task.startswith("translation") or hasattr(pipeline.tokenizer, "_build_translation_inputs"):
        return []
    return translations_of(pipeline.model.config)


def warn_of_unknown_pair(pipeline: Any) -> None:
    """Warn if the task has no prefix. A fine-tuned model may do without one, or get it from its callers."""
    if (known := _by_prefix(pipeline)) and pipeline.task not in known:
        logger.warning(
            "The model has a prefix for %s, and none for %s. Begin each text with the one that it was trained on",
            ", ".join(known),
            pipeline.task,
        )


def check_languages(pipeline: Any, parameters: dict[str, Any]) -> None:
    if pipeline.task not in (known := _by_prefix(pipeline)):
        return
    served = dict(zip(("src_lang", "tgt_lang"), pipeline.task.split("_")[1::2], strict=False))
    if wrong := [name for name, language in served.items() if parameters.get(name) not in (None, language)]:
        raise InferenceError(
            f'The model is served for {pipeline.task}, which "{wrong[0]}" cannot change. Leave it out; '
            f"HF_TASK chooses among {', '.join(known)}."
        )
