"""Stop where a checkpoint does not fit its model. transformers only logs that, and answers from random weights."""

import functools
import logging
import re
import sys
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from sagemaker_hf_inference.engines.patching.discovery import find_within, modules_within
from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.logs import listed
from sagemaker_hf_inference.settings import Settings

logger = logging.getLogger(__name__)

_ONLY_FOR_TRAINING = ("masked_spec_embed", "mask_token", "num_batches_tracked")
_POOLER = re.compile(r"(^|\.)pooler\.")
_READS_POOLER = re.compile(r"For(Sequence|Image)Classification|ForMultipleChoice|ViltFor|NextSentence")
_IN_A_LAYER = re.compile(r"(.+\.\d+(?:\..+)?)\.\w+\.weight")
_HEAD = re.compile(r"For(Sequence|Token)Classification$")
_SAMPLE = 16


class _Untrained:
    """A weight that the checkpoint lacked. A script or an adapter may yet fill or replace it."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = ref(tensor)
        self._version = _version_of(tensor)
        self._sample = _sample_of(tensor)

    def is_unchanged(self, tensor: Any) -> bool:
        if tensor is None or tensor is not self._tensor() or _version_of(tensor) != self._version:
            return False
        return bool(_sample_of(tensor).allclose(self._sample, rtol=0.01, atol=1e-6, equal_nan=True))  # it may be cast


@dataclass
class _LoadReport:
    missing: dict[str, _Untrained]
    unused: list[str]


_reports: WeakKeyDictionary[Any, _LoadReport] = WeakKeyDictionary()


def watch_loading(module: Any) -> None:
    """Have `from_pretrained` note each model's missing and unused weights, for `require_trained`."""
    load = module.PreTrainedModel.from_pretrained.__func__

    @functools.wraps(load)
    def from_pretrained(*arguments: Any, **keywords: Any) -> Any:
        model, report = load(*arguments, **keywords | {"output_loading_info": True})
        tensors = _tensors_of(model)
        missing = [name for name in sorted(report["missing_keys"]) if name in tensors]
        untrained = {name: _Untrained(tensors[name]) for name in missing if not tensors[name].is_meta}
        _reports[model] = _LoadReport(untrained, sorted(report["unexpected_keys"]))
        return (model, report) if keywords.get("output_loading_info") else model

    module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def require_trained(holder: Any, settings: Settings, *, from_script: bool = False) -> None:
    """Check the models in `holder`. A script may have a use of its own for a part of a model with no head."""
    pipelines = sys.modules.get("transformers.pipelines.base")
    piped = [one.model for one in find_within(holder, pipelines.Pipeline)] if pipelines else []
    for model in [one for one in modules_within(holder) if one in _reports]:
        script_calls_it = from_script and not any(model is one for one in piped)
        missing = _missing_in(model)
        fault = _describe_missing(model, missing) or _describe_unused(model, script_calls_it=script_calls_it)
        if not fault:
            continue
        is_headless = model.base_model is model
        may_go_unused = script_calls_it and is_headless and next(model.named_parameters())[0] not in missing
        if not (settings.allow_missing_weights or may_go_unused):
            raise StartupError(
                f"{fault} If your answers do not depend on them, set SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=true."
            )
        logger.warning(fault)


def has_untrained_pooler(model: Any) -> bool:
    return model in _reports and any(map(_POOLER.search, _untrained_in(model)))


def _untrained_in(model: Any) -> list[str]:
    tensors = _tensors_of(model)
    return [name for name, weight in _reports[model].missing.items() if weight.is_unchanged(tensors.get(name))]


def _missing_in(model: Any) -> list[str]:
    names = [name for name in _untrained_in(model) if not name.endswith(_ONLY_FOR_TRAINING)]
    return names if _READS_POOLER.search(type(model).__name__) else [one for one in names if not _POOLER.search(one)]


def _describe_missing(model: Any, missing: list[str]) -> str | None:
    if not missing:
        return None
    kind, saved_as, unused = type(model).__name__, _saved_class(model), _reports[model].unused
    prefixes = (one.removesuffix(missing[0]) for one in unused if one.endswith(f".{missing[0]}"))
    if prefix := next(prefixes, None):
        advice = (
            f"The saved names start with {prefix!r}, as a wrapper's do. Save the model inside it with save_pretrained."
        )
    elif saved_as != kind:
        advice = f"It was saved as a {saved_as}. Serve a model that was trained for this task, or correct the task."
    else:
        advice = "Save the whole trained model with save_pretrained."
    return f"{model.name_or_path} lacks weights of a {kind}, which would be random: {listed(missing)}. {advice}"


def _describe_unused(model: Any, *, script_calls_it: bool) -> str | None:
    """Weights that are left over, unless they are just another task's head."""
    kind, saved_as, unused = type(model).__name__, _saved_class(model), _reports[model].unused
    start = f"{model.name_or_path} has weights that a {kind}"
    layers = {name for name, _ in (*model.named_modules(), *model.base_model.named_modules())}
    places = {name: match[1] for name in unused if (match := _IN_A_LAYER.fullmatch(name))}
    prefix = f"{model.base_model_prefix}."
    if inner := [name for name, place in places.items() if {place, place.removeprefix(prefix)} & layers]:
        return (
            f"{start} has no place for: {listed(inner)}. Load it with the code that saved it; "
            "if that was transformers 4, put transformers==4.57.* in code/requirements.txt."
        )
    if script_calls_it or saved_as == kind:
        return None
    if _HEAD.search(kind) and _HEAD.search(saved_as) and _HEAD.findall(kind) != _HEAD.findall(saved_as):
        return f"{start} would misread, as they are a {saved_as}'s. Correct the task."
    own = [name for name in unused if not _POOLER.search(name) and name.endswith("weight")]
    if own and not hasattr(sys.modules["transformers"], saved_as) and model.base_model is not model:
        return (
            f"{start} would leave out: {listed(own)}. They are a {saved_as}'s: load that class in a load_fn, "
            "or set HF_TRUST_REMOTE_CODE=true if its code comes with the model."
        )
    return None


def _saved_class(model: Any) -> str:
    return (model.config.architectures or [type(model).__name__])[0]


def _tensors_of(model: Any) -> dict[str, Any]:
    """What training sets. Other buffers, such as positions, are computed."""
    statistics = {name: one for name, one in model.named_buffers() if name.endswith(("running_mean", "running_var"))}
    return dict(model.named_parameters(remove_duplicate=False)) | statistics


def _version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _sample_of(tensor: Any) -> Any:
    return tensor.detach().flatten()[:_SAMPLE].float().cpu().clone()
