"""Stop where a checkpoint does not fit its model. transformers only logs that, and answers from random weights."""

import copy
import functools
import gc
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakSet

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.discovery import find_within, is_encoder, modules_within

logger = logging.getLogger(__name__)

HOW_TO_ALLOW = "If your answers do not depend on them, set SAGEMAKER_HF_ALLOW_MISSING_WEIGHTS=true."

_REPORT = "_sagemaker_hf_untrained"
_LEFT_TO_ADAPTERS = "_sagemaker_hf_left_to_adapters"
_TRAINED_HEAD = re.compile(r"For(\w+Classification|QuestionAnswering)$")
_ONLY_FOR_TRAINING = ("masked_spec_embed", "mask_token", "num_batches_tracked")
_POOLER = re.compile(r"(^|\.)pooler\.")
_READS_POOLER = re.compile(r"For(Sequence|Image)Classification|ForMultipleChoice|ViltFor|NextSentence")
_IN_A_LAYER = re.compile(r"(.+\.\d+(?:\..+)?)\.\w+\.weight")
_HEAD = re.compile(r"For(Sequence|Token)Classification$")
_SAMPLE = 16


class _Untrained:
    """A weight that the checkpoint lacked. A script or an adapter may yet fill or replace it."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.tensor = name, tensor
        self._version, self._sample = _version_of(tensor), _sample_of(tensor)

    def is_unchanged(self) -> bool:
        if _version_of(self.tensor) != self._version:
            return False
        sample = _sample_of(self.tensor)
        return bool(sample.allclose(self._sample, rtol=0.01, atol=1e-6, equal_nan=True))  # it may have been cast


@dataclass
class _LoadReport:
    """Kept on a model, on the models within it, and on the layers that lack weights, as a script may take any out."""

    missing: dict[str, _Untrained]  # by their names in this module
    unused: list[str]
    source: str
    kind: str  # the class that was loaded
    advice: str

    def __deepcopy__(self, memo: dict[int, Any]) -> "_LoadReport":
        left = {name: one for name, one in self.missing.items() if one.is_unchanged()}
        copies = {name: _Untrained(one.name, copy.deepcopy(one.tensor, memo)) for name, one in left.items()}
        return replace(self, missing=copies)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a model which a script saves opens without this package."""
        return type(None), ()


class Incomplete:
    """The incomplete models that a script loads as it starts, wherever it keeps them."""

    current: "Incomplete | None" = None

    def __init__(self) -> None:
        self.loaded: WeakSet[Any] = WeakSet()
        self.called: set[Any] = set()  # these are kept, as their results or their traces may outlive them

    @contextmanager
    def collecting(self) -> Iterator[None]:
        Incomplete.current = self
        try:
            yield
        finally:
            Incomplete.current = None

    def models(self) -> list[Any]:
        if any(map(fault_in, self.loaded)):
            gc.collect()  # which is off during start-up, so the script may have dropped that model
        return list(self.loaded)


def note_loaded(model: Any, loading_info: dict[str, Any]) -> None:
    """Note the missing and unused weights that `from_pretrained` has reported."""
    # Those of another shape are left random too, with ignore_mismatched_sizes.
    reshaped = (one if isinstance(one, str) else one[0] for one in loading_info.get("mismatched_keys", ()))
    missing = _as_untrained(model, sorted({*loading_info["missing_keys"], *reshaped}))
    unused = sorted(loading_info["unexpected_keys"])
    advice = _advice(model, list(missing), unused)
    _attach(model, _LoadReport(missing, unused, model.name_or_path, type(model).__name__, advice))
    if not (missing or _describe_unused(model, script_calls_it=False)):
        del vars(model)[_REPORT]
    elif Incomplete.current:
        Incomplete.current.loaded.add(model)


def note_misnamed(model: Any, missing: list[str], unused: list[str]) -> None:
    """Note the weights that `load_state_dict(strict=False)` passed over, as their saved names have another prefix.

    Any other that it lacks may have been loaded before.
    """
    saved = {end: name for name in unused for end in _ends_of(name)}
    twins = {name: saved.get(name) or next((end for end in _ends_of(name) if end in unused), "") for name in missing}
    tensors = _tensors_of(model)
    filled = {id(one) for name, one in tensors.items() if name not in twins}  # also under the name of a tied one
    names = [name for name in missing if twins[name] and id(tensors.get(name)) not in filled]
    if untrained := _as_untrained(model, names):
        name = next(iter(untrained))
        advice = f"It has {name} as {twins[name]}. Rename its keys, and leave out strict=False."
        _attach(model, _LoadReport(untrained, [], "The state dict", type(model).__name__, advice))


def _ends_of(name: str) -> list[str]:
    """A weight's name with ever fewer of its prefixes, down to that of its own layer."""
    return [name.split(".", count)[-1] for count in range(name.count("."))]


def _as_untrained(model: Any, names: list[str]) -> dict[str, _Untrained]:
    tensors = {name: one for name, one in _tensors_of(model).items() if not one.is_meta}
    used = (name for name in names if name in tensors and not name.endswith(_ONLY_FOR_TRAINING))
    return {name: _Untrained(name, tensors[name]) for name in used}


def _attach(model: Any, report: _LoadReport) -> None:
    owners = {name.rpartition(".")[0] for name in report.missing if not _POOLER.search(name)}
    for path, part in list(model.named_modules())[1:]:
        if path in owners or hasattr(part, "base_model_prefix"):
            own = {name[len(path) + 1 :]: one for name, one in report.missing.items() if name.startswith(f"{path}.")}
            if own:
                vars(part)[_REPORT] = replace(report, missing=own, unused=[])
    vars(model)[_REPORT] = report


def is_incomplete(layer: Any) -> bool:
    """Whether a module's checkpoint did not fit it. That may have been mended since."""
    return layer.__dict__.get(_REPORT) is not None


def leave_head_to_adapters(model: Any) -> None:
    """If a model lacks only its head, note that each adapter must bring one. No request then gets the model's own."""
    import torch

    if not (is_incomplete(model) and _TRAINED_HEAD.search(type(model).__name__) and (names := _missing_in(model))):
        return
    in_base = (name for name in names if name.startswith(f"{model.base_model_prefix}.") and not _POOLER.search(name))
    if any(in_base) or (vars(model)[_REPORT].unused and _describe_unused(model, script_calls_it=False)):
        return
    random = torch.Generator().manual_seed(0)  # the same at each start, so that its engine is found in the cache
    for weight in [one for one in map(_tensors_of(model).get, names) if one is not None and one.ndim > 1]:
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=random))
    for part in model.modules():
        vars(part).pop(_REPORT, None)
    vars(model)[_LEFT_TO_ADAPTERS] = tuple(names)


def left_to_adapters(model: Any) -> tuple[str, ...]:
    return vars(model).get(_LEFT_TO_ADAPTERS, ())


def require_trained(holder: Any, settings: Settings, *, from_script: bool = False) -> None:
    """Check the models in `holder`."""
    pipelines = sys.modules.get("transformers.pipelines.base")
    piped = [one.model for one in find_within(holder, pipelines.Pipeline)] if pipelines else []
    checked: set[Any] = set()
    for model in modules_within(holder):
        if model in checked or not (is_incomplete(model) and hasattr(model, "base_model_prefix")):
            continue
        checked.update(model.modules())
        script_calls_it = from_script and not any(model is one for one in piped)
        if not (fault := fault_in(model, script_calls_it=script_calls_it)):
            continue
        if settings.allow_missing_weights:
            logger.warning(fault)
        elif not (script_calls_it and _lacks_only_whole_parts(model)):
            raise StartupError(f"{fault} {HOW_TO_ALLOW}")


def fault_in(layer: Any, *, script_calls_it: bool = True) -> str | None:
    """Why a call of an incomplete module would give a wrong answer, if it would."""
    report = vars(layer)[_REPORT]
    if missing := [report.missing[name].name for name in _missing_in(layer)]:
        start = f"{report.source} lacks weights of a {report.kind}"
        return f"{start}, which would be random: {listed(missing)}. {report.advice}"
    return _describe_unused(layer, script_calls_it=script_calls_it) if report.unused else None


def has_untrained_pooler(model: Any) -> bool:
    return is_incomplete(model) and any(map(_POOLER.search, _untrained_in(model)))


def _lacks_only_whole_parts(model: Any) -> bool:
    """Whether a script may use just what a model has, such as T5's encoder or one of CLIP's towers."""
    if model.base_model is not model or (is_encoder(model) and not hasattr(model, "decoder")):
        return False
    missing = set(_missing_in(model))
    present = {name.partition(".")[0] for name, _ in model.named_parameters() if name not in missing}
    return bool(missing and present) and present.isdisjoint(name.partition(".")[0] for name in missing)


def _untrained_in(layer: Any) -> list[str]:
    def is_in_place(name: str, weight: _Untrained) -> bool:
        found = functools.reduce(lambda part, step: getattr(part, step, None), name.split("."), layer)
        return found is weight.tensor or callable(found)  # a quantized layer has methods that give its weights

    missing = vars(layer)[_REPORT].missing
    return [name for name, weight in missing.items() if is_in_place(name, weight) and weight.is_unchanged()]


def _missing_in(layer: Any) -> list[str]:
    names = _untrained_in(layer)
    return names if _READS_POOLER.search(type(layer).__name__) else [one for one in names if not _POOLER.search(one)]


def _advice(model: Any, missing: list[str], unused: list[str]) -> str:
    prefixes = (one.removesuffix(name) for name in missing[:1] for one in unused if one.endswith(f".{name}"))
    if prefix := next(prefixes, None):
        return (
            f"The saved names start with {prefix!r}, as a wrapper's do. Save the model inside it with save_pretrained."
        )
    if (saved_as := _saved_class(model)) != type(model).__name__:
        return f"It was saved as a {saved_as}. Serve a model that was trained for this task, or correct the task."
    return "Save the whole trained model with save_pretrained."


def _describe_unused(model: Any, *, script_calls_it: bool) -> str | None:
    """Weights that are left over, unless they are just another task's head."""
    kind, saved_as, unused = type(model).__name__, _saved_class(model), vars(model)[_REPORT].unused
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
