"""Have torchvision import beside any build of torch, and change no answer by being there."""

import functools
import logging
import sys
from typing import Any

logger = logging.getLogger(__name__)

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


def allow_import(extension: Any) -> None:
    """Declare the operators without which a torchvision for CUDA fails to import beside a torch for CPUs."""
    import torch

    if extension._has_ops():
        return
    logger.warning(
        "torchvision was built for another torch, so its compiled operators are missing. Few models need them; "
        "for those, install both from the same index"
    )
    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", _SCHEMA)


def supply_nms(module: Any) -> None:
    """Supply non-maximum suppression, the one compiled operator that most detectors need."""

    def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
        left, kept = scores.argsort(descending=True, stable=True), []
        while len(left):
            kept.append(int(left[0]))
            left = left[1:][~(module.box_iou(boxes[left[:1]], boxes[left[1:]])[0] > iou_threshold)]
        return left.new_tensor(kept)

    if not sys.modules["torchvision.extension"]._has_ops():
        module.nms = nms


def prefer_pillow(module: Any) -> None:
    """Resize with Pillow, as transformers 4 did. Version 5 prefers torchvision, which gives other pixels."""
    if not (resolve := getattr(module, "_resolve_backend", None)):
        return

    @functools.wraps(resolve)
    def resolve_backend(backend: str | None, use_fast: bool | None, name: str | None) -> str:
        is_unspecified = backend is None and use_fast is None and not (name or "").endswith("Fast")
        return resolve("pil" if is_unspecified else backend, use_fast, name)

    module._resolve_backend = resolve_backend
