"""Wait for SageMaker. A poll that fails says nothing about the work, so it is only repeated."""

import sys
from collections.abc import Callable, Collection
from typing import TypeVar

from sagemaker_hf_inference.aws.account import CallError, pause
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.core.errors import AwsError

_Result = TypeVar("_Result")

MAX_FAILED_POLLS = 90  # in a row
_MAX_STALE_POLLS = 12


class LostContactError(AwsError):
    """The work goes on at AWS, but we can no longer see it. Nothing is taken back."""


def with_retries(read: Callable[[], _Result], name: str) -> _Result:
    """Call `read` until it works, or give up watching the endpoint or job `name`."""
    for attempt in range(MAX_FAILED_POLLS):
        try:
            return read()
        except CallError as error:
            reason = str(error)
            if not attempt:
                print(f"Trying again: {reason}", file=sys.stderr)
        pause()
    raise LostContactError(
        f"Gave up watching {name}: {reason}\nIt was left as it is, and may be well. "
        f"See `sagemaker-hf status {name}`, with the same --region."
    )


def wait(
    describe: Callable[[], Fields],
    name: str,
    field: str,
    busy: Collection[str],
    is_stale: Callable[[Fields], bool] = lambda _: False,
) -> Fields:
    """Poll until `field` is not `busy`. Just after a change, a read may still show the state before it: `is_stale`."""
    shown, stale_polls = None, 0
    while True:
        state = with_retries(describe, name)
        if state.get(field) in busy:
            if state[field] != shown:
                shown = state[field]
                print(f"{shown}; this usually takes some minutes", file=sys.stderr)
        elif not is_stale(state) or (stale_polls := stale_polls + 1) > _MAX_STALE_POLLS:
            return state
        pause()
