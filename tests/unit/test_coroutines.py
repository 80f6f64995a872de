"""Fibers, and coroutines made of blocking calls."""

import sys
import threading
from contextlib import closing, suppress

import pytest

from sagemaker_hf_inference.core.coroutines import (
    Fiber,
    Future,
    Interrupted,
    block_on,
    gather,
    run_until_complete,
    to_thread,
)


def after(steps, log):
    """A future that is done once its driver has put so many steps in the log."""
    return Future(lambda: len(log) >= steps, (lambda: log.append("step"),))


def test_a_fiber_yields_what_it_suspends_with_and_can_be_used_again():
    def work():
        fiber.suspend(None)
        fiber.suspend("second")
        return threading.get_ident()

    def run():
        threads.append((yield from fiber.run(work)))

    threads = []
    with closing(Fiber()) as fiber:
        assert [*run(), *run()] == [None, "second", None, "second"]
        with pytest.raises(SystemExit):
            list(fiber.run(sys.exit))
    assert threads[0] == threads[1] != threading.get_ident()


def test_a_call_is_resumed_only_once_its_future_is_done():
    log = []
    coro = to_thread(lambda: (block_on(future), log.append("resumed")))
    future = after(1, log)
    assert [next(coro), next(coro), log] == [future, future, []]
    run_until_complete(coro)
    assert log == ["step", "resumed"]


def test_closing_unwinds_a_call_even_if_it_catches_that():
    def stubborn():
        try:
            with suppress(Interrupted):
                block_on(after(9, log))
            block_on(after(9, log))
            log.append("went on")
        finally:
            log.append("unwound")

    log = []
    next(coro := to_thread(stubborn))
    coro.close()
    assert log == ["unwound"]


def test_gather_keeps_the_order_and_the_first_failure_cancels_the_rest():
    def work(steps, fails=False):
        try:
            yield Future(lambda: len(log) >= steps, drivers)
            assert not fails, "on purpose"
            return steps
        finally:
            ended.append(steps)

    log, ended = [], []
    drivers = (lambda: log.append("step"),)
    assert run_until_complete(gather([work(3), work(1)], lambda: True)) == [3, 1]
    assert (ended, len(log)) == ([1, 3], 3)
    with pytest.raises(AssertionError, match="on purpose"):
        run_until_complete(gather([work(99), work(5, fails=True)], lambda: True))
    assert (ended[2:], len(log)) == ([5, 99], 5)
