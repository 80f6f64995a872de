"""Which half precision a model gets on a GPU.

bf16 cannot overflow, but GPUs before Ampere, such as the T4, only emulate it, and are slower at that than at fp32.
There a model gets fp16 if its numbers stay well inside that type's range.
"""

import logging
from dataclasses import replace
from typing import Any

from sagemaker_hf_inference.engines.backends import eager
from sagemaker_hf_inference.engines.base import TOKENS, first_line
from sagemaker_hf_inference.engines.discovery import models_within, samples_for
from sagemaker_hf_inference.engines.options import Choice, EngineOptions

logger = logging.getLogger(__name__)

_MAX_IN_FP16 = 65504 / 4  # on the samples, which leaves room for other inputs
_ROWS = 16
_SHARE_OF_FREE = 0.5  # that widening to fp32 may take


def halve(model: Any, holder: Any, options: EngineOptions) -> None:
    """Cast a model on a GPU to half precision, if it is not in that already."""
    import torch

    if eager.is_fp32(model):
        eager.cast(model, torch.float16 if _is_better_in_fp16(model, holder, options) else torch.bfloat16)


def leave_emulated_bf16(holder: Any, options: EngineOptions) -> None:
    """Move the bf16 models in `holder` to fp16, or else to fp32, if their GPU only emulates bf16."""
    for model in _emulated_within(holder) if options.choice.precision != "fp32" else ():
        import torch

        if _is_better_in_fp16(model, holder, options):
            eager.cast(model, torch.float16)
        elif not options.choice.precision and _has_room_for_fp32(model):
            model.float()
        logger.info("This GPU only emulates bf16, and %s runs in %s", type(model).__name__, model.dtype)


def warn_if_emulated(holder: Any) -> None:
    for model in _emulated_within(holder):
        logger.warning(
            "%s runs in bf16, which this GPU only emulates, slowly. Use fp32, fp16 if the model does not overflow "
            "in that, or a newer GPU such as that of ml.g5",
            type(model).__name__,
        )


def _emulated_within(holder: Any) -> list[Any]:
    in_bf16 = (model for model in models_within(holder) if str(model.dtype) == "torch.bfloat16")
    on_gpu = [model for model in in_bf16 if eager.is_on_gpu(model) and not getattr(model, "is_quantized", False)]
    return on_gpu if on_gpu and not eager.gpu_has_bf16() else []


def _is_better_in_fp16(model: Any, holder: Any, options: EngineOptions) -> bool:
    # The samples would reach only one of a model's towers.
    if eager.gpu_has_bf16() or model.main_input_name not in (TOKENS, "pixel_values") or model.config.sub_configs:
        return False
    try:
        rows = samples_for(model, holder, replace(options, choice=Choice(), samples=None)).built_in
        return _largest_number(model, rows[:: max(1, len(rows) // _ROWS)]) < _MAX_IN_FP16
    except Exception as error:  # a model may take any inputs, and works without this
        logger.info("Whether %s overflows in fp16 is not known: %s", type(model).__name__, first_line(error))
        return False


def _largest_number(model: Any, rows: list[dict[str, Any]]) -> float:
    """In the weights, and in what each layer reads and gives for these rows."""
    import torch

    sizes = [max(-weight.min().item(), weight.max().item()) for weight in model.parameters() if weight.numel()]

    def note(layer: Any, inputs: Any, output: Any) -> None:
        if not any(layer.children()):  # a larger part may be given a mask, which holds the lowest number there is
            tensors = (one for one in (*inputs, output) if torch.is_tensor(one) and one.is_floating_point())
            sizes.extend(one.abs().max().item() for one in tensors if one.numel())

    hooks = [layer.register_forward_hook(note) for layer in model.modules()]
    try:
        for row in rows:
            values = torch.as_tensor(row[model.main_input_name], device=model.device)[None]
            inputs = {model.main_input_name: values.to(model.dtype) if values.is_floating_point() else values}
            with torch.no_grad(), eager.evaluating(model):
                model(**inputs, **{"decoder_input_ids": values} if model.config.is_encoder_decoder else {})
    finally:
        for hook in hooks:
            hook.remove()
    return torch.tensor(sizes).max().item()  # which is NaN if any is


def _has_room_for_fp32(model: Any) -> bool:
    import torch

    devices = {weight.device for weight in model.parameters()}
    return len(devices) == 1 and model.get_memory_footprint() < _SHARE_OF_FREE * torch.cuda.mem_get_info(*devices)[0]
