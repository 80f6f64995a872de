"""Take back what a failed or interrupted command has done."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sagemaker_hf_inference.aws.account import LostContactError
from sagemaker_hf_inference.core.disk import exit_on_stop_signals
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)


@dataclass
class _Step:
    what: str
    run: Callable[[], object]
    is_removal: bool


class Undo:
    """The steps back, which run last first.

    Add each before the call that it reverses, since a call whose answer was lost may still have taken effect.
    """

    def __init__(self) -> None:
        self._steps: list[_Step] = []

    def add(self, what: str, step: Callable[[], object]) -> None:
        self._steps.append(_Step(what, step, is_removal=False))

    def add_removal(self, what: str, step: Callable[[], object]) -> None:
        """Add a step that deletes `what`. It is skipped once an `add` step has failed, as `what` may be in use."""
        self._steps.append(_Step(f"delete {what}", step, is_removal=True))

    def __bool__(self) -> bool:
        return bool(self._steps)

    def run(self) -> None:
        is_stuck = False
        for step in reversed(self._steps):
            if is_stuck and step.is_removal:
                logger.error("Did not %s, as it may be in use", step.what)
                continue
            try:
                step.run()
            except AwsError as error:
                logger.error("Could not %s; do that yourself, as it may bill. %s", step.what, error)
                is_stuck |= not step.is_removal


@contextmanager
def undone_on_failure() -> Iterator[Undo]:
    undo = Undo()
    try:
        with exit_on_stop_signals():
            yield undo
    except LostContactError:
        raise
    except BaseException:
        if undo:
            print("Taking back what was done so far", file=sys.stderr)
        undo.run()
        raise


@contextmanager
def temporarily() -> Iterator[Undo]:
    """For what is taken back whether or not the work succeeds."""
    undo = Undo()
    try:
        yield undo
    finally:
        undo.run()
