"""Have torchvision import beside any build of torch, and change no answer by being there."""

import functools
import logging
import sys
from typing import Any

logger = logging.getLogger(__name__)

_SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"


def allow_import(extension: Any) -> None:
    """PyPI's torchvision is built for CUDA. Beside a torch for CPUs it fails to import, and so would transformers."""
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


def supply_suppression(module: Any) -> None:
    """Non-maximum suppression, the one compiled operator that most detectors need."""

    def nms(boxes: Any, scores: Any, iou_threshold: float) -> Any:
        left, kept = scores.argsort(descending=True, stable=True), []
        while len(left):
            kept.append(int(left[0]))
            left = left[1:][~(module.box_iou(boxes[left[:1]], boxes[left[1:]])[0] > iou_threshold)]
        return left.new_tensor(kept)

    if not sys.modules["torchvision.extension"]._has_ops():
        module.nms = nms


def prefer_pillow(module: Any) -> None:
    """With torchvision installed, transformers 5 resizes by that, to other pixels than 4 did."""
    if not (resolve := getattr(module, "_resolve_backend", None)):
        return

    @functools.wraps(resolve)
    def resolve_backend(backend: str | None, use_fast: bool | None, name: str | None) -> str:
        is_open = backend is None and use_fast is None and not (name or "").endswith("Fast")
        return resolve("pil" if is_open else backend, use_fast, name)

    module._resolve_backend = resolve_backend
