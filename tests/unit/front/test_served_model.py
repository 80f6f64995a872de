import pytest

from sagemaker_hf_inference.errors import InferenceError
from tests.support.fake_pool import result_of, settle, until

pytestmark = pytest.mark.anyio


async def behind_one(front, worker, names):
    """Calls that wait in the queue, while the worker holds another."""
    front.call("first")
    await until(lambda: worker.held)
    calls = [front.call(name) for name in names]
    await until(lambda: len(front.model.queue) == len(names))
    return calls


async def test_what_waits_becomes_one_batch_and_each_caller_gets_its_own_answer(front):
    worker = await front.load()
    calls = await behind_one(front, worker, "abc")
    worker.answer_all()
    await until(lambda: list(worker.held) == ["a", "b", "c"])
    worker.answer_all()
    assert [(await result_of(call)).body for call in calls] == [b"a", b"b", b"c"]


async def test_a_caller_who_leaves_the_queue_is_never_run_and_frees_its_place(front):
    worker = await front.load(queue_size=2)
    leaving, _ = await behind_one(front, worker, "ab")
    with pytest.raises(InferenceError, match="queue is full"):
        await result_of(front.call("refused"))
    leaving.cancel()
    await settle()
    front.call("c")
    await until(lambda: len(front.model.queue) == 2)
    worker.answer_all()
    assert list(await until(lambda: worker.held)) == ["b", "c"]


async def test_a_lost_batch_is_retried_singly_and_only_the_request_at_fault_fails(front):
    worker = await front.load()
    calls = await behind_one(front, worker, ["bad", "good"])
    worker.answer_all()
    for expected in (["bad", "good"], ["bad"]):
        assert list(await until(lambda worker=worker: worker.held)) == expected
        worker.die()
        worker = front.backend.pools[0].add_worker()
    assert list(await until(lambda: worker.held)) == ["good"]
    worker.answer_all()
    assert [(await result_of(call)).status for call in calls] == [500, 200]


async def test_a_silent_worker_is_given_up_after_the_timeout(front, clock):
    worker = await front.load(timeout=10)
    call = front.call("a")
    await until(lambda: worker.held)
    await clock.advance(9)
    assert not call.done()
    await clock.advance(4)
    assert (await result_of(call)).status == 504
    assert not front.model.is_healthy


async def test_closing_refuses_what_runs_what_waits_and_what_comes(front):
    worker = await front.load()
    running = front.call("running")
    await until(lambda: worker.held)
    waiting = front.call("waiting")
    await settle()
    front.registry.refuse_all("Stopping.")
    assert [(await result_of(call)).status for call in (running, waiting)] == [503, 503]
    with pytest.raises(InferenceError, match="Stopping"):
        await result_of(front.call("late"))
