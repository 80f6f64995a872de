"""Make the pieces of a streamed answer, each inside its request's step."""

from collections.abc import Generator, Iterator
from typing import Any

from sagemaker_hf_inference.core.coroutines import Coro, Future
from sagemaker_hf_inference.core.messages import Piece
from sagemaker_hf_inference.handler.replies import as_piece
from sagemaker_hf_inference.handler.steps import Step

Pieces = Generator[Piece | Future, None, None]


def first_piece_ready(parts: Iterator[Any], content_type: str, step: Step, closing: Step) -> Coro[Pieces]:
    """The pieces, once the first has been made, so that a failure up to there still gets its status."""
    pieces = _pieces(parts, content_type, step, closing)
    try:
        while isinstance(wait := next(pieces), Future):
            yield wait
    except GeneratorExit:
        pieces.close()
        raise
    return pieces


def _pieces(parts: Iterator[Any], content_type: str, step: Step, closing: Step) -> Pieces:
    """An empty piece says that the first is ready."""

    def pull() -> Piece | Future | None:
        with step:
            return next((as_piece(part, content_type) for part in parts), None)

    try:
        while isinstance(piece := pull(), Future):
            yield piece
        yield b""
        while piece is not None:
            yield piece
            piece = pull()
    finally:
        with closing:
            getattr(parts, "close", lambda: None)()
