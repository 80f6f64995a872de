"""What a run has done, and how it ends."""

import json
import re
import shlex
import sys
from collections.abc import Callable, Iterable

import msgspec

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.scoring.journal import Outcome

_PARAMETER = re.compile(r'(?<=set )"\w+": (?:"\w+"|true|false|[1-9][0-9]*)')


class Tally(msgspec.Struct):
    rows: int = 0
    truncated: int = 0
    errors: int = 0
    first_error: str = ""  # with its place
    may_pass: bool = False  # a row has failed through no fault of its own, and so is worth another try
    faults: list[str] = []  # of the files that have no output

    @classmethod
    def of(cls, outcomes: Iterable[Outcome], place: Callable[[int], str], advice: Callable[[str], str]) -> "Tally":
        """`place` names a row by its index, and `advice` follows an error's message."""
        tally = cls()
        for outcome in outcomes:
            if outcome.is_error:
                tally.first_error = tally.first_error or f"{place(tally.rows)}: {outcome.value}{advice(outcome.value)}"
            tally.add(cls(1, outcome.is_truncated, outcome.is_error, may_pass=outcome.status >= 500))
        return tally

    def add(self, other: "Tally") -> None:
        self.rows += other.rows
        self.truncated += other.truncated
        self.errors += other.errors
        self.first_error = self.first_error or other.first_error
        self.may_pass |= other.may_pass
        self.faults += other.faults

    def conclude(self) -> None:
        """Raises StartupError unless every row has its prediction."""
        if self.truncated:
            print(f"{self.truncated} rows were longer than the model reads, and were truncated.", file=sys.stderr)
        lines = [f"{len(self.faults)} of the files have no output:", *sorted(self.faults)] if self.faults else []
        if self.errors:
            lines.append(
                f"{self.errors} of {self.rows} rows have an error in place of a prediction; {self.first_error}"
            )
        if lines:
            raise StartupError("\n".join(lines))


def advice_on(message: str, settings: Settings, *, reads_parameters: bool, has_columns: bool) -> str:
    """What to do on the command line about an error that was worded for a request."""
    if has_columns and "unexpected keyword argument" in message:  # as from model(inputs, **data)
        return "\nIf the script is not to get the row's columns, add --no-columns."
    if reads_parameters and (found := _PARAMETER.search(message)):
        example = shlex.quote(json.dumps((settings.parameters or {}) | json.loads(f"{{{found[0]}}}")))
        return f"\nParameters for every row go in a variable, as in SAGEMAKER_HF_PARAMETERS={example}"
    return ""
