"""Read an adapter's weights, and match them to a model's layers as peft would. What does not fit is refused."""

import math
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex
import safetensors
import safetensors.torch
import torch

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.logs import listed
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.adapters.lora import Change
from sagemaker_hf_inference.engines.stand_ins import has_peft_layers
from sagemaker_hf_inference.models import lora_files
from sagemaker_hf_inference.models.lora_files import LABELS, ON_ITS_OWN, WEIGHTS, Labels, LoraConfig
from sagemaker_hf_inference.models.source import hub_id_in

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_UNREAD = re.compile(r"\.(modules_to_save|original_module)\.")  # copies that peft writes along with all biases
_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_OTHER_BASE = "Serve it on the model that it was trained on"
_MATCH_SECONDS, _MAX_REPEATS = 2, 10_000  # for all of a config's patterns, and in one of them


@dataclass(frozen=True)
class Saved:
    """An adapter as its files have it."""

    config: LoraConfig
    labels: Labels
    tensors: dict[str, Any]  # by their names in the base

    @classmethod
    def read(cls, folder: Path, settings: Settings) -> "Saved":
        config, labels = lora_files.read_config(folder, settings), lora_files.read_labels(folder)
        try:  # from bytes, since a mapped file that is then saved again would end the process
            tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes())
        except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
            raise StartupError(f"its {WEIGHTS} is damaged ({str(error)[:200]}). Save or copy it again") from None
        names = (name for name in tensors if not _UNREAD.search(name))
        named = {name.removeprefix("base_model.model.").replace(".base_layer.", "."): tensors[name] for name in names}
        return cls(config, labels, named)


def fit(saved: Saved, model: Any, missing: Iterable[str] = ()) -> tuple[dict[Any, Change], dict[str, Any]]:
    """The changes by layer, and the labels for the config. The adapter must bring the weights that are `missing`."""
    _require_same_base(saved.config, model)
    layers, patterns = dict(model.named_modules(remove_duplicate=False)), _Patterns(saved.config)
    factors: dict[str, dict[str, Any]] = defaultdict(dict)
    changes: dict[str, Change] = defaultdict(Change)
    scorer = _label_layer(model)
    for name, tensor in saved.tensors.items():
        if factor := _FACTOR.fullmatch(name):
            factors[factor[1]][factor[2]] = tensor
        elif "lora_embedding_" in name:
            raise StartupError(f"it adapts embeddings, with which it cannot share a base. {ON_ITS_OWN}")
        elif not _is_bases(name, tensor, layers):
            path, _, own_name = name.rpartition(".")
            changes[path].saved[own_name] = _replacement(name, tensor, layers[path], is_scorer=layers[path] is scorer)
    for path, pair in factors.items():
        changes[path].down, changes[path].up = _low_rank(path, pair, layers.get(path), patterns)

    wanted = [f"{path}.lora_A.weight" for path, one in layers.items() if _sizes_of(one) and patterns.must_adapt(path)]
    wanted += [f"{path}.weight" for path, one in layers.items() if _sizes_of(one) and patterns.is_saved(path)]
    if lacking := [name for name in dict.fromkeys([*wanted, *missing]) if name not in saved.tensors]:
        raise StartupError(f"it lacks {listed(lacking)}. {_OTHER_BASE}, or save it again with all that was trained")
    if not changes:
        raise StartupError("it has no weights that change the base. Save it again")
    uses = Counter(layers.values())
    if shared := [path for path in changes if uses[layers[path]] > 1]:
        raise StartupError(f"it changes {listed(shared)}, which the base uses under several names. {ON_ITS_OWN}")
    by_layer = {layers[path]: change for path, change in changes.items()}
    sums = (one.sum(dtype=torch.float32) for change in changes.values() for one in change.tensors)
    if not all(map(math.isfinite, sums)):  # which takes a tenth of the time of asking each weight
        raise StartupError("it has weights that are not finite, as after training has diverged. Train it again")
    return by_layer, _labels(saved.labels, scorer, by_layer.get(scorer, Change())) if scorer else {}


def _require_same_base(config: LoraConfig, model: Any) -> None:
    """Another model of the same shape would take the weights too, so names count where both are the Hub's."""
    kind, head = type(model).__name__, _HEADS.get(config.task_type, "")
    if has_peft_layers(model):
        raise StartupError(f"the {kind} has peft's layers already. Merge those, or load the plain base")
    if type(model).__module__.startswith("transformers.") and head not in kind:
        raise StartupError(f"it is for {head}, and the base is served as a {kind}. Set --task to the adapter's")
    names = hub_id_in(config.base_model_name_or_path), hub_id_in(model.name_or_path)
    if all(names) and len({str(name).rpartition("/")[2].lower() for name in names}) > 1:
        raise StartupError(
            f"it is for {names[0]}, and the base is {names[1]}. If those are the same model, correct "
            "base_model_name_or_path in its adapter_config.json"
        )


def _is_bases(name: str, tensor: Any, layers: Mapping[str, Any]) -> bool:
    """Whether a saved tensor is just a copy of the base's, as peft saves all of a module that it was told to."""
    path, _, own_name = name.rpartition(".")
    layer = layers.get(path)
    if layer is None or (base := (layer._parameters | layer._buffers).get(own_name)) is None:
        raise StartupError(f"the base has no {name[:200]}. {_OTHER_BASE}")
    return bool(base.shape == tensor.shape and torch.equal(base.detach().cpu(), tensor.to(base.dtype)))


def _replacement(name: str, tensor: Any, layer: Any, *, is_scorer: bool) -> Any:
    """A saved tensor. Only layers that models call, and do not read the weights of, can have their own."""
    base = layer._parameters.get(name.rpartition(".")[2])
    is_plain = _sizes_of(layer) or (type(layer).__name__.endswith("Norm") and not layer._modules)
    if base is None or not is_plain or not (base.is_floating_point() and tensor.is_floating_point()):
        raise StartupError(f"it has its own {name}, with which it cannot share a base. {ON_ITS_OWN}")
    if tensor.ndim != base.ndim or not tensor.numel() or tensor.shape[is_scorer:] != base.shape[is_scorer:]:
        raise StartupError(f"its {name} is {list(tensor.shape)}, and the base's {list(base.shape)}. {_OTHER_BASE}")
    return tensor.to(base.dtype)


def _low_rank(path: str, pair: Mapping[str, Any], layer: Any, patterns: "_Patterns") -> tuple[Any, Any]:
    if layer is None:
        raise StartupError(f"the base has no layer {path[:200]}. {_OTHER_BASE}, with the same task")
    if not (sizes := _sizes_of(layer)):
        raise StartupError(f"it adapts {path}, a {type(layer).__name__}, and only linear layers can be. {ON_ITS_OWN}")
    if not patterns.may_adapt(path):
        raise StartupError(f"it has weights for {path}, which its target_modules leave out. Save it again")
    rank, scale = patterns.rank_and_scale(path)
    shapes = {name: list(one.shape) for name, one in sorted(pair.items()) if one.is_floating_point()}
    if shapes != (fitting := {"A": [rank, sizes[0]], "B": [sizes[1], rank]}):
        raise StartupError(
            f"its factors for {path} are {shapes}, and at its rank the base needs {fitting}. {_OTHER_BASE}"
        )
    return pair["A"].float(), (pair["B"].float().T * scale).contiguous()


def _sizes_of(layer: Any) -> tuple[int, int] | None:
    """Of a linear layer's input and output. GPT-2 has a class of its own for those."""
    if isinstance(layer, torch.nn.Linear):
        return layer.in_features, layer.out_features
    return tuple(layer.weight.shape) if type(layer).__name__ == "Conv1D" else None


def _label_layer(model: Any) -> Any:
    """The layer that gives a classifier's logits."""
    if "Classification" not in type(model).__name__ and type(model).__module__.startswith("transformers."):
        return None
    linear = [one for one in model.modules() if isinstance(one, torch.nn.Linear)]
    return linear[-1] if linear and linear[-1].out_features == model.config.num_labels else None


def _labels(given: Labels, scorer: Any, change: Change) -> dict[str, Any]:
    """What differs from the base's config. A head of the base's size with no config.json keeps the base's labels."""
    sizes = {len(change.saved.get(name, own)) for name, own in scorer.named_parameters()}
    if len(sizes | (set() if change.up is None else {change.up.shape[1]})) > 1:
        raise StartupError("the weights of its head are for different numbers of labels. Save it again")
    (count,) = sizes
    if given.id2label and len(given.id2label) != count:
        raise StartupError(
            f"its head has {count} labels, and its {LABELS} {len(given.id2label)}. Correct id2label there"
        )
    if scorer.out_features == 1 != count:
        raise StartupError(f"it has {count} labels, and the base ranks by one score. {_OTHER_BASE}")
    if not given.id2label and count == scorer.out_features:
        return {"problem_type": given.problem_type} if given.problem_type else {}
    names = {number: given.id2label.get(number, f"LABEL_{number}") for number in range(count)}
    return {"id2label": names, "label2id": dict(map(reversed, names.items())), "problem_type": given.problem_type}  # type: ignore[arg-type]


class _Patterns:
    """What a config says of each layer, by its path. Its regular expressions are a stranger's, so they are timed."""

    def __init__(self, config: LoraConfig) -> None:
        self._config, self._deadline = config, time.monotonic() + _MATCH_SECONDS

    def may_adapt(self, path: str) -> bool:
        config = self._config
        is_target = config.target_modules in ([], "all-linear") or self._names(config.target_modules, path)
        return is_target and not (self._names(config.exclude_modules, path) or self.is_saved(path))

    def must_adapt(self, path: str) -> bool:
        config = self._config
        is_exact = config.target_modules not in ([], "all-linear") and config.layers_to_transform == []
        return is_exact and self.may_adapt(path)

    def is_saved(self, path: str) -> bool:
        self._require_time()
        return any(f".{name}." in f".{path}." for name in self._config.modules_to_save)

    def rank_and_scale(self, path: str) -> tuple[int, float]:
        config = self._config
        rank = next((value for key, value in config.rank_pattern.items() if self._ends(key, path)), config.r)
        alpha = next((value for key, value in config.alpha_pattern.items() if self._ends(key, path)), config.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if config.use_rslora else rank)

    def _names(self, modules: str | list[str], path: str) -> bool:
        if isinstance(modules, str):
            return bool(modules) and self._matches(modules, path)
        self._require_time()
        return any(f".{path}".endswith(f".{name}") for name in modules)

    def _ends(self, key: str, path: str) -> bool:
        """Most keys are plain names, of which an adapter may have one for each layer."""
        is_plain = key.replace(".", "").replace("_", "").isalnum()
        return self._names([key], path) if is_plain else self._matches(rf"(.*\.)?({key})", path)

    def _matches(self, pattern: str, path: str) -> bool:
        try:
            if math.prod(max(int(one), 1) for one in re.findall(r"\{\s*(\d+)", pattern)) > _MAX_REPEATS:
                raise ValueError("it repeats too often")  # which would take much memory to compile
            return bool(regex.fullmatch(pattern, path, timeout=self._require_time()))
        except (regex.error, ValueError, TimeoutError) as error:
            raise StartupError(f"the pattern {pattern[:100]!r} cannot be used: {error}. List the layers") from None

    def _require_time(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise StartupError("its adapter_config.json names too many layers or patterns. Name fewer")
        return left
