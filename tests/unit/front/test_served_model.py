import pytest

from sagemaker_hf_inference.core.errors import InferenceError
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


@pytest.mark.parametrize(("deaths", "status"), [(1, 200), (2, 500)])
async def test_a_request_of_an_async_script_is_not_blamed_for_one_death(front, deaths, status):
    front.backend.awaits = True
    worker, call = await front.load(), front.call("a")
    for _ in range(deaths):
        await until(lambda worker=worker: worker.held)
        worker.die()
        worker = front.backend.pools[0].add_worker()
    await until(lambda: worker.held or call.done())
    worker.answer_all()
    assert (await result_of(call)).status == status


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


async def test_a_caller_who_leaves_stops_its_own_request_alone(front):
    worker = await front.load()
    leaving, staying = await behind_one(front, worker, "ab")
    worker.answer_all()
    await until(lambda: "a" in worker.held)
    leaving.cancel()
    assert await until(lambda: worker.cancelled) == ["a"]
    worker.answer_all()
    assert (await result_of(staying)).body == b"b"


async def test_a_busy_worker_gets_no_more_than_it_has_room_for(front):
    worker = await front.load()
    await behind_one(front, worker, "abc")
    worker.offer_room(2)
    await until(lambda: len(worker.held) > 1)
    await settle()
    assert list(worker.held) == ["first", "a", "b"]


async def test_a_small_request_passes_a_large_one_that_waits_behind_another(front):
    worker = await front.load()
    front.call("large", bytes(2**21))
    await until(lambda: worker.held)
    front.call("large too", bytes(2**21))
    small = front.call("small")
    worker.offer_room()
    await until(lambda: "small" in worker.held)
    assert list(worker.held) == ["large", "small"]
    worker.answer("small")
    assert (await result_of(small)).status == 200
    worker.answer("large")
    await until(lambda: "large too" in worker.held)


async def test_an_idle_worker_is_preferred_to_a_busy_one_with_room(front):
    await front.load(workers=2)
    front.call("large")
    busy = await until(lambda: next((one for one in front.backend.pools[0].fakes if one.held), None))
    busy.offer_room()
    await settle()
    front.call("small")
    await until(lambda: all(one.held for one in front.backend.pools[0].fakes))
    assert list(busy.held) == ["large"]


async def test_a_worker_that_reports_progress_is_not_given_up(front, clock):
    worker = await front.load(timeout=10)
    call = front.call("a")
    await until(lambda: worker.held)
    for _ in range(5):
        await clock.advance(9)
        worker.offer_room(0)
    worker.answer_all()
    assert (await result_of(call)).status == 200
