"""Keep a caller's Jinja from being rendered as a chat template."""

import functools
from typing import Any

from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.tasks.guards import caller


def guard_tokenizers(module: Any) -> None:
    _guard(module.PreTrainedTokenizerBase)


def guard_processors(module: Any) -> None:
    _guard(module.ProcessorMixin)


def _guard(owner_class: Any) -> None:
    apply = owner_class.apply_chat_template

    @functools.wraps(apply)
    def apply_chat_template(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        template = keywords.get("chat_template")
        if template is not None and (current := caller.current) and current.names("chat_template"):
            own = getattr(owner, "chat_template", None)
            if template not in ([*own, *own.values()] if isinstance(own, dict) else [own]):
                raise InferenceError('A request cannot bring its own "chat_template". Leave it out.')
        return apply(owner, *arguments, **keywords)

    owner_class.apply_chat_template = apply_chat_template
