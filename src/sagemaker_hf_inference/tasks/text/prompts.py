"""The prompt that goes before a sentence-transformers model's texts."""

from typing import Any

from sagemaker_hf_inference.core import checks
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.models.sentence_layout import Layout

PROMPTS = dict.fromkeys(["prompt", "prompt_name"], checks.text())


def prompted(text: str, prompt_name: str | None, layout: Layout) -> str:
    """A text as sentence-transformers gives it to the tokenizer."""
    whole = prompt_for({"prompt_name": prompt_name}, layout) + text
    return whole.lower() if layout.encoder.get("do_lower_case") else whole


def prompt_for(parameters: dict[str, Any], layout: Layout) -> str:
    if parameters.get("prompt") is not None:
        return parameters["prompt"]
    prompts = layout.settings.get("prompts") or {}
    name = parameters.get("prompt_name") or layout.settings.get("default_prompt_name")
    if name and name not in prompts:
        known = ", ".join(prompts) or "none"
        raise InferenceError(f'The model has no such "prompt_name". It has: {known}. Or give a "prompt".')
    return (prompts[name] or "") if name else ""
