"""What has run the latest model calls, so that `/info` and `check` report that, and not what was made ready."""

from sagemaker_hf_inference.core.messages import EngineUse

_uses: set[EngineUse] = set()
has_sampled = False  # whether any call of `generate` has drawn its tokens at random


def note(use: EngineUse) -> None:
    _uses.add(use)


def take() -> list[EngineUse]:
    """The uses since this was last called."""
    return sorted((_uses.pop() for _ in range(len(_uses))), key=str)  # a script's thread may add one meanwhile
