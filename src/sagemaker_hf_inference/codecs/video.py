"""Count a video's frames, since WebM and other containers do not state their number."""

from itertools import islice
from typing import Any


def count_frames(container: Any, at_most: int | None = None) -> int:
    """Count the packets that are shown, so that nothing is decoded."""
    shown = (packet for packet in container.demux(video=0) if packet.size and not packet.is_discard)
    return sum(1 for _ in islice(shown, at_most))
