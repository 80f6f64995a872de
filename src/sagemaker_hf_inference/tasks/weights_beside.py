"""A whole model's weights in an adapter's folder. They may be its base, the merged model, or another model."""

from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.files import torch_weights
from sagemaker_hf_inference.tasks.adapters import acts_outside_layers

_ADVICE = (
    f"If it goes on those, move them and their config.json to {BASE}/. If they have it merged in, remove {CONFIG}."
)
_NEAR, _SURE = 0.25, 3  # a distance between shares of the adapter's change, and a number of standard deviations


def link_into(folder: Path, adapter: Adapter) -> Path:
    """Make a folder with the whole model alone. Where it finds an adapter too, transformers applies that."""
    folder.mkdir(exist_ok=True)
    for path in adapter.folder.iterdir():
        if not path.name.startswith("adapter_") and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.absolute())
    return folder


def require_same_base(adapter: Adapter, adapted: Any) -> None:
    """Refuse the weights unless they are the adapter's base, merged or not, since they go unused."""
    from transformers.modeling_utils import load_state_dict

    # A layer that peft has wrapped has other names now, and one that is tied to it may be changed by merging.
    ours = adapted.get_base_model().state_dict(keep_vars=True)
    changed = {id(one) for name, one in ours.items() if ".base_layer." in name}
    trains_biases = getattr(adapted.active_peft_config, "bias", "none") != "none"
    for file in torch_weights(adapter.folder):
        for name, own in load_state_dict(str(file)).items():
            if name not in ours or id(ours[name]) in changed or (trains_biases and name.endswith("bias")):
                continue
            shared = min(own.numel(), ours[name].numel())  # tokens may have been added
            if not own.flatten()[:shared].equal(ours[name].flatten()[:shared].to(own)):
                raise StartupError(
                    f"{adapter.folder} has an adapter for {adapter.base_name}, and another model's weights. {_ADVICE}"
                )


def have_it_merged_in(adapter: Adapter, adapted: Any) -> bool:
    """Tell the merged model from the base, which is not at hand. `adapted` is the adapter on the weights beside it."""
    if acts_outside_layers(adapted):
        return False
    copies = [
        one
        for one in adapted.modules()
        if hasattr(one, "original_module") and "default" in getattr(one, "modules_to_save", ())
    ]
    if copies:  # whole layers that were trained, such as a head
        return all(_is_same(one.original_module, one.modules_to_save["default"]) for one in copies)
    if adapted.active_peft_config.peft_type == "LORA":
        share, noise = _share_of_change(adapted)
        for is_merged in (False, True):
            if abs(share - is_merged) <= max(_NEAR, _SURE * noise) < abs(share - (not is_merged)):
                return is_merged
    raise StartupError(
        f"{adapter.folder} has an adapter whose base, {adapter.base_name}, is not here, and a whole model's weights. "
        + _ADVICE
    )


def _is_same(layer: Any, other: Any) -> bool:
    pairs = zip(layer.parameters(), other.parameters(), strict=True)
    return all(one.float().allclose(two.float(), rtol=0.01, atol=1e-6) for one, two in pairs)  # it may have been cast


def _share_of_change(adapted: Any) -> tuple[float, float]:
    """How much of a LoRA's change the weights hold, which is 1 if merged and else 0, and how far chance moves that."""
    overlap = size = variance = 0.0
    for layer in [one for one in adapted.modules() if hasattr(one, "lora_A")]:
        change, weight = layer.get_delta_weight("default").detach().float(), layer.get_base_layer().weight.float()
        if change.shape == weight.shape:
            overlap += float((change * weight.detach()).sum())
            size += (own := float(change.square().sum()))
            variance += own * float(weight.detach().var())
    return (overlap / size, variance**0.5 / size) if size else (0, 0)
