"""Outlives the front just long enough to end its process groups and remove its scratch folder, however it died.

Reads "+GROUP" and "-GROUP" lines until the pipe closes. Run as a file, so that it imports next to nothing.
"""

import contextlib
import os
import shutil
import signal
import sys
import time


def main(scratch: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    if os.fork():  # so that it is no child of the front, as Ray kills all those of an actor that it ends
        os._exit(0)
    groups: set[int] = set()
    for line in sys.stdin:
        (groups.add if line.startswith("+") else groups.discard)(int(line[1:]))
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    for _ in range(20):  # a dying process may still be writing there
        shutil.rmtree(scratch, ignore_errors=True)
        if not os.path.exists(scratch):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
