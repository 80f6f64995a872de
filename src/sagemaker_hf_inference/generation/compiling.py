"""Compile a caller's grammar beside the worker's thread, and only after a child process has done so within limits.

llguidance limits most of its work, but some patterns take it minutes, and only a process can be stopped.
"""

import atexit
import json
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

_MAX_SECONDS, _MAX_BYTES = 2, 2**30  # of the processor's time, so that load refuses nothing
_TRIAL = f"""
import json, resource, signal, sys
sys.path[:] = json.loads(sys.argv[1])
from llguidance import LLMatcher
signal.signal(signal.SIGINT, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
    resource.setrlimit(resource.RLIMIT_DATA, ({_MAX_BYTES}, {_MAX_BYTES}))
print(flush=True)
for line in sys.stdin:
    signal.setitimer(signal.ITIMER_PROF, {_MAX_SECONDS})
    LLMatcher.validate_grammar(json.loads(line))
    print(flush=True)
"""

_threads = ThreadPoolExecutor(2, "grammar")  # so that one slow grammar holds up no other
_idle: "SimpleQueue[subprocess.Popen[bytes]]" = SimpleQueue()


def prepare() -> None:
    """Have a child ready, as it takes longer to start than most grammars take to compile."""
    _idle.put(_child())


def compiled(vocabulary: Any, source: str) -> Future[Any]:
    """llguidance's matcher, or a ValueError that says why there is none."""
    return _threads.submit(_compile, vocabulary, source)


def _compile(vocabulary: Any, source: str) -> Any:
    from llguidance import LLMatcher

    if not _answers(child := _child(), json.dumps(source).encode() + b"\n"):
        _end(child)
        prepare()
        raise ValueError("it takes too much time or memory to compile")
    _idle.put(child)
    if (matcher := LLMatcher(vocabulary, source, log_level=0)).is_error():  # which lets other threads run
        raise ValueError(matcher.get_error())
    return matcher


def _child() -> "subprocess.Popen[bytes]":
    with suppress(Empty):
        while (child := _idle.get_nowait()).poll() is not None:
            _end(child)
        return child
    command = [sys.executable, "-I", "-c", _TRIAL, json.dumps(sys.path, default=str)]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    if not _answers(child, b""):
        _end(child)
        raise RuntimeError("The process that tries grammars did not start")
    return child


def _answers(child: Any, line: bytes) -> bool:
    with suppress(BrokenPipeError):
        child.stdin.write(line)
        child.stdin.flush()
    return bool(child.stdout.readline())


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


@atexit.register
def _end_all() -> None:
    while not _idle.empty():
        _end(_idle.get())
