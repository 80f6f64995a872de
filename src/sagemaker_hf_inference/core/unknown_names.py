"""Say that a variable or a field is being ignored, once for each, since it is most often a misspelling."""

import logging
from collections.abc import Collection, Iterable

logger = logging.getLogger(__name__)

_MAX_WARNINGS, _MAX_LENGTH = 100, 60  # callers choose the names

_warned: set[tuple[str, str]] = set()


def warn_of_unknown(names: Iterable[object], known: Collection[str], what: str, advice: str = "") -> None:
    """`what` is such as "The variable". `advice` is for a name that resembles no known one."""
    for name in (str(one)[:_MAX_LENGTH] for one in names if one not in known):
        if len(_warned) >= _MAX_WARNINGS:
            return
        if (what, name) not in _warned:
            import difflib

            _warned.add((what, name))
            close = difflib.get_close_matches(name, known, 1, 0.8)
            logger.warning(
                "%s %r is unknown, and is ignored. %s", what, name, f"Did you mean {close[0]!r}?" if close else advice
            )
