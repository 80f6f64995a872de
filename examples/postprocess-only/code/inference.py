"""Change only the answer. Loading, reading and predicting stay the defaults, so they stay compiled and batched."""

from typing import Any

SURE = 0.9


def postprocess_fn(prediction: list[dict[str, Any]], accept: str) -> list[str]:
    return [item["label"].lower() if item["score"] >= SURE else "unsure" for item in prediction]
