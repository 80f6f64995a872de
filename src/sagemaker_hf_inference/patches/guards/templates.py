"""Check the use of a chat template: that it is not the caller's own Jinja, and opens none of the caller's paths."""

import functools
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.patches.guards import caller
from sagemaker_hf_inference.patches.guards.paths import refuse_callers_paths


def guard_tokenizers(module: Any) -> None:
    _guard(module.PreTrainedTokenizerBase, opens_files=False)


def guard_processors(module: Any) -> None:
    _guard(module.ProcessorMixin, opens_files=True)


def _guard(owner_class: Any, *, opens_files: bool) -> None:
    if not (apply := getattr(owner_class, "apply_chat_template", None)):  # an old release, which runs no templates
        return

    @functools.wraps(apply)
    def apply_chat_template(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        template = keywords.get("chat_template")
        if template is not None and (current := caller.current) and current.names("chat_template"):
            own = getattr(owner, "chat_template", None)
            if template not in ([*own, *own.values()] if isinstance(own, dict) else [own]):
                raise InferenceError('A request cannot bring its own "chat_template". Leave it out.')
        if opens_files and caller.current:
            refuse_callers_paths([*arguments[:1], keywords.get("conversation")], caller.current)
        return apply(owner, *arguments, **keywords)

    owner_class.apply_chat_template = apply_chat_template
