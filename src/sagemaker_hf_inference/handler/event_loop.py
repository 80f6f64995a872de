"""Async hooks run in one asyncio loop, in a thread of its own, so that their awaits go on while the worker computes.

To the worker, a hook's task is a coroutine like its own: one that yields a `Future` until the task has ended.
"""

import asyncio
import contextvars
import math
import sys
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from sagemaker_hf_inference.core.coroutines import Future, Result, ThreadSettings, hand_over
from sagemaker_hf_inference.handler.context import RequestProcessor, processors_of_task
from sagemaker_hf_inference.handler.waits import LoopClock, Wait, Waits
from sagemaker_hf_inference.patches import registry, threads
from sagemaker_hf_inference.tasks import caller

_MAX_THREADS = 128  # for `to_thread`, whose calls mostly wait. asyncio's own limit is the cores plus four
_GRACE_SECONDS = 1  # for the request that has blocked the loop to get its 504

# What `--batch-hooks` puts around the coroutine of each task that is made in this context.
wrap_task: contextvars.ContextVar[Callable[[Any], Any]] = contextvars.ContextVar("wrap_task", default=lambda coro: coro)
_waits_of_task: contextvars.ContextVar[Sequence[Waits]] = contextvars.ContextVar("waits_of_task", default=())


class EventLoop:
    """Starts no thread until a hook has returned something to await."""

    def __init__(self) -> None:
        self.clock = LoopClock()
        self.on_wake: Callable[[], None] = lambda: None  # called in the loop's thread, when a task needs the worker
        self.busy_since: float | None = None  # while a task has neither awaited nor had its first turn
        self.awaited_by: str | None = None  # the first hook that has had a request wait here
        # Held while the worker runs models for those who wait, and by a task that may change or inspect those models.
        self.turn = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken, self._closed = threading.Event(), threading.Event()
        self._watchdog: threading.Thread | None = None
        self._settings_of_load = ExitStack()

    def run(
        self,
        awaitable: Awaitable[Result],
        whose: tuple[list[RequestProcessor], caller.Caller] | None = None,
        is_wanted: Callable[[], bool] = lambda: True,
        waits: Sequence[Waits] = (),
    ) -> Generator[Any, None, Result | None]:
        """Await something in a task, and yield what it hands over. It is cancelled once it is closed or unwanted."""
        loop, task = self._started(), _HookTask(self)
        needs_worker = Future(lambda: task.has_ended or bool(task.handed) or not is_wanted(), is_external=True)
        variables = contextvars.copy_context()
        variables.run(hand_over.set, task.hand_over)
        variables.run(_waits_of_task.set, waits)
        variables.run(processors_of_task.set, whose and whose[0])
        variables.run(caller.of_task.set, weakref.ref(whose[1]) if whose else lambda: None)
        self.busy_since = self.busy_since or time.monotonic()
        loop.call_soon_threadsafe(task.start, awaitable, _torch_modes(), context=variables)
        try:
            while is_wanted():
                if task.has_ended:
                    return task.result()
                if task.handed:
                    work, reply = task.handed.popleft()
                    loop.call_soon_threadsafe(_resolve, reply, (yield from work))
                    continue
                task.wait = wait = Wait(self.clock.idle_time())
                for one in waits:
                    one.uncounted.append(wait)
                if not needs_worker.done():  # else the task may have missed `wait`, and would never end it
                    yield needs_worker
                wait.until = self.clock.idle_time() if wait.until is None else wait.until
            return None
        finally:
            if not (task.has_ended or loop.is_closed()):
                loop.call_soon_threadsafe(task.cancel)

    def load(self, load_fn: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Call a load_fn to its end. What an async one sets for its thread then holds for this thread too."""
        if not isinstance(loading := load_fn(*arguments, **keywords), Coroutine):
            return loading
        outcome: list[Any] = []

        async def main() -> None:
            outcome.extend([await loading, ThreadSettings()])

        for _ in self.run(main()):
            self.sleep()
        outcome[1].enter(self._settings_of_load)
        return outcome[0]

    def wake(self) -> None:
        self._woken.set()
        self.on_wake()

    def sleep(self, seconds: float = math.inf) -> bool:
        """Whether a task comes to need the worker within so many seconds."""
        is_woken = self._woken.wait(min(seconds, threading.TIMEOUT_MAX))
        self._woken.clear()
        return is_woken

    def if_blocked(self, seconds: float, then: Callable[[], None]) -> None:
        """Have `then` called if a hook keeps the loop from running for so many seconds."""

        def watch() -> None:
            while not self._closed.is_set():
                since = self.busy_since
                left = seconds + _GRACE_SECONDS - (time.monotonic() - since if since else 0)
                if left <= 0:
                    return then()
                self._closed.wait(min(left, threading.TIMEOUT_MAX))
            return None

        self._watchdog = self._watchdog or threading.Thread(target=watch, name="event loop's watchdog", daemon=True)

    def close(self) -> None:
        """Cancel the script's tasks, and end the thread once they have cleaned up."""
        if self._loop and not self._closed.is_set():
            self._closed.set()
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _started(self) -> asyncio.AbstractEventLoop:
        if self._watchdog and not self._watchdog.ident:
            self._watchdog.start()
        if self._loop is None:
            registry.install(threads.start_in_context, threads.submit_in_context, threads.encode_alone)
            self._loop = loop = _scripts_own_loop() or asyncio.new_event_loop()
            loop.set_default_executor(_Executor(_MAX_THREADS, "asyncio"))
            loop.set_task_factory(lambda loop, coro, **options: asyncio.Task(_Steps(coro, self), loop=loop, **options))
            serve = partial(ThreadSettings().run, partial(self._serve, loop))
            threading.Thread(target=serve, name="event loop", daemon=True).start()
        return self._loop

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        asyncio.set_event_loop(loop)
        while not self._closed.is_set():
            with suppress(SystemExit, KeyboardInterrupt):  # which asyncio lets out of a task, and so out of the loop
                loop.run_forever()
        for task in (tasks := asyncio.all_tasks(loop)):
            task.cancel()
        with suppress(RuntimeError):  # a request to stop may still have been on its way
            loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.close()


class _HookTask:
    """A hook's task. The worker's thread reads its state, and all that changes it runs in the loop's."""

    def __init__(self, owner: EventLoop) -> None:
        self.handed: deque[tuple[Generator[Any, None, Any], asyncio.Future[Any]]] = deque()
        self.has_ended = False
        self.wait = Wait(0)
        self._owner = owner
        self._replies: set[asyncio.Future[Any]] = set()

    def start(self, awaitable: Awaitable[Any], modes: "_TorchModes") -> None:
        coro = awaitable if isinstance(awaitable, Coroutine) else _awaited(awaitable)
        self._task = asyncio.Task(_Steps(coro, self._owner, modes))
        self._task.add_done_callback(self._end)

    def cancel(self) -> None:
        self._task.cancel()
        self._release_replies()

    def result(self) -> Any:
        try:
            return self._task.result()
        finally:
            del self._task  # whose error has this object in its traceback

    async def hand_over(self, work: Generator[Any, None, Any]) -> Any:
        if self.has_ended:
            return None
        self._replies.add(reply := asyncio.get_running_loop().create_future())
        self.handed.append((work, reply))
        self._wake()
        try:
            return await reply
        finally:
            self._replies.remove(reply)

    def _end(self, task: object) -> None:
        self.has_ended = True
        self._release_replies()
        self._wake()

    def _release_replies(self) -> None:
        for reply in self._replies:
            _resolve(reply, None)

    def _wake(self) -> None:
        if self.wait.until is None:
            self.wait.until = self._owner.clock.idle_time()
        self._owner.wake()


# Inference mode, gradient mode, and each kind of device that has autocast on, with its type.
_TorchModes = tuple[bool, bool, dict[str, Any]]


def _torch_modes() -> _TorchModes:
    if not hasattr(torch := sys.modules.get("torch"), "inference_mode") or not torch:
        return False, True, {}
    casts = {kind: torch.get_autocast_dtype(kind) for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda"))}
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled(), casts


class _Steps(Coroutine[Any, Any, Any]):
    """A task's coroutine, with torch modes of its own. torch keeps them by thread, and all tasks share one."""

    def __init__(self, coro: Any, owner: EventLoop, modes: _TorchModes | None = None) -> None:
        self._coro, self._owner, self._modes = wrap_task.get()(coro), owner, modes or _torch_modes()

    def send(self, value: Any) -> Any:
        return self._step(self._coro.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._coro.throw, *error)

    def close(self) -> None:
        self._coro.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coro.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coro, name)  # asyncio and anyio look at a task's frame

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        self._owner.busy_since = time.monotonic()
        self._owner.clock.start_turn(_waits_of_task.get())
        with ExitStack() as stack:
            if hasattr(torch := sys.modules.get("torch"), "inference_mode") and torch:
                is_inference, has_gradients, casts = self._modes
                stack.enter_context(torch.inference_mode(is_inference))  # whose exit puts the other two back as well
                torch.set_grad_enabled(has_gradients)
                for kind in ("cpu", "cuda"):
                    torch.set_autocast_enabled(kind, kind in casts)
                    torch.set_autocast_dtype(kind, casts.get(kind, torch.bfloat16 if kind == "cpu" else torch.float16))
            try:
                return resume(*arguments)
            finally:
                self._modes, self._owner.busy_since = _torch_modes(), None
                self._owner.clock.end_turn()


class _Executor(ThreadPoolExecutor):
    """Gives `to_thread` the torch settings of the hook that calls it."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return super().submit(ThreadSettings().run, partial(function, *arguments, **keywords))


async def _awaited(awaitable: Awaitable[Result]) -> Result:
    return await awaitable


def _resolve(reply: asyncio.Future[Any], result: Any) -> None:
    if not reply.done():
        reply.set_result(result)


def _scripts_own_loop() -> asyncio.AbstractEventLoop | None:
    """The loop in which a script has made its clients, as by `get_event_loop().run_until_complete` at import."""
    if not (caller.operator and caller.operator.names("_event_loop")):
        return None
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        if not ((loop := asyncio.get_event_loop()).is_running() or loop.is_closed()):
            asyncio.set_event_loop(asyncio.new_event_loop())  # for its plain hooks
            return loop
    return None
