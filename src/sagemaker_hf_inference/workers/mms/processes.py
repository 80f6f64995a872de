"""Find the processes that MMS started for a model, which it does not end by itself."""

import contextlib
from pathlib import Path

import psutil


def family_of(folder: Path) -> list[psutil.Process]:
    """The processes that MMS started for the model in `folder`, and theirs."""
    family = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if str(folder) in process.cmdline():
                family += [process, *process.children(recursive=True)]
    return family


def sockets_of(family: list[psutil.Process]) -> set[str]:
    """The socket files of these processes. MMS makes one for each model, and never removes it."""
    sockets = set()
    for process in family:
        with contextlib.suppress(psutil.Error):
            sockets |= {word for word in process.cmdline() if Path(word).name.startswith(".mms.sock.")}
    return sockets


def holds_memory(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
