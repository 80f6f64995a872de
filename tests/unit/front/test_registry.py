import asyncio

import pytest

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import MIB
from tests.support.fake_pool import result_of, settle, until

pytestmark = pytest.mark.anyio


async def test_a_model_is_unavailable_while_it_loads_and_unknown_after_it_has_failed(front):
    front.backend.may_load.clear()
    loading = asyncio.create_task(front.load())
    await until(lambda: front.backend.pools)
    with pytest.raises(InferenceError, match="still loading"):
        front.registry.named("m")
    front.backend.load_failure = "No weights."
    front.backend.may_load.set()
    with pytest.raises(StartupError, match="No weights"):
        await result_of(loading)
    with pytest.raises(InferenceError, match="no model 'm'"):
        front.registry.named("m")
    assert not list(front.backend.supervisor.scratch.iterdir())


async def test_a_load_that_hangs_fails_at_its_timeout(front, clock):
    front.backend.may_load.clear()
    loading = asyncio.create_task(front.load(load_timeout=100))
    await until(lambda: front.backend.pools and front.backend.pools[0].workers)
    await clock.advance(103)
    with pytest.raises(StartupError, match="did not load within 100 s"):
        await result_of(loading)


async def test_a_failed_scaling_changes_nothing(front):
    worker = await front.load()
    front.backend.load_failure = "No memory."
    with pytest.raises(StartupError, match="No memory"):
        await result_of(front.registry.scale("m", 2))
    await until(lambda: not front.backend.pools[1].fakes)
    call = front.call("a")
    await until(lambda: worker.held)
    worker.answer_all()
    assert (await result_of(call)).body == b"a"
    front.backend.load_failure = None
    await result_of(front.registry.scale("m", 2))
    await until(lambda: [len(pool.fakes) for pool in front.backend.pools] == [0, 0, 2])


async def test_one_change_at_a_time(front):
    await front.load()
    front.backend.may_load.clear()
    scaling = asyncio.create_task(front.registry.scale("m", 2))
    await settle()
    with pytest.raises(InferenceError, match="Try again") as refusal:
        await result_of(front.registry.unload("m"))
    assert refusal.value.status == 409
    front.backend.may_load.set()
    await result_of(scaling)


async def test_unloading_waits_for_what_was_accepted_but_not_for_ever(front, clock):
    worker = await front.load(batches=False)
    quick, slow = front.call("quick"), front.call("slow")
    await until(lambda: worker.held)
    unloading = asyncio.create_task(front.registry.unload("m"))
    await clock.advance(1)
    worker.answer_all()
    await until(lambda: "slow" in worker.held)
    await clock.advance(20)
    await result_of(unloading)
    assert [(await result_of(call)).status for call in (quick, slow)] == [200, 503]
    await until(lambda: not worker.is_alive)


def reloaded(front):
    """Start a reload, and wait for the new worker to be the current one."""
    count = len(front.backend.pools)
    front.registry.in_background(front.registry.reload("m"))
    return until(lambda: front.model.current.pool in front.backend.pools[count:] and front.backend.pools[-1].fakes[0])


async def test_scaling_loses_nothing_that_waits_or_runs_however_long_that_takes(front, clock):
    old = await front.load(batches=False)
    calls = [front.call(str(number)) for number in range(100)]
    await until(lambda: old.held)
    scaling = asyncio.create_task(front.registry.scale("m", 2))
    await until(lambda: len(front.model.deployments) == 2)
    await clock.advance(600)
    await result_of(scaling)
    while sum(call.done() for call in calls) < 99:
        for worker in front.backend.pools[1].fakes:
            worker.answer_all()
        await settle()
    assert list(old.held) == ["0"]
    old.answer_all()
    assert [(await result_of(call)).body for call in calls] == [b"%d" % number for number in range(100)]
    await until(lambda: not old.is_alive)


async def test_scaling_to_none_answers_what_was_accepted_and_refuses_the_rest(front):
    old = await front.load(batches=False)
    calls = [front.call(name) for name in "ab"]
    front.registry.in_background(front.registry.scale("m", 0))
    await until(lambda: len(front.model.deployments) == 2)
    with pytest.raises(InferenceError, match="no workers"):
        await result_of(front.call("late"))
    for call in calls:
        await until(lambda: old.held)
        old.answer_all()
        assert (await result_of(call)).status == 200
    await until(lambda: not old.is_alive)


async def test_a_stream_outlives_a_reload(front):
    old = await front.load()
    pieces = aiter(await front.open_stream(old, "s"))
    await reloaded(front)
    old.push("s", b"still here")
    assert await result_of(anext(pieces)) == b"still here"
    old.end_stream("s")
    await until(lambda: not old.is_alive)


async def test_what_an_old_worker_loses_goes_to_the_new_version(front):
    old = await front.load()
    calls = [front.call("first")]
    await until(lambda: old.held)
    old.offer_room()
    calls.append(front.call("second"))
    await until(lambda: len(old.held) == 2)
    new = await reloaded(front)
    old.die()
    for call in calls:
        await until(lambda: new.held)
        new.answer_all()
        assert (await result_of(call)).status == 200


async def test_a_call_that_is_pinned_gets_all_its_answers_from_its_own_version(front):
    old = await front.load()
    with front.model.pinned() as deployment:
        new = await reloaded(front)
        await settle()
        pinned, _ = front.call("pinned", pin=deployment.version), front.call("free")
        await until(lambda: old.held and new.held)
        assert (list(old.held), list(new.held)) == (["pinned"], ["free"])
        old.answer_all()
        await result_of(pinned)
    await until(lambda: not old.is_alive)


async def test_a_failed_reload_is_logged_and_leaves_no_files(front, caplog):
    worker = await front.load()
    before = set(front.backend.supervisor.scratch.iterdir())
    front.backend.load_failure = "A typo on line 3."
    await result_of(front.registry.reload("m"))
    assert "A typo on line 3." in caplog.text
    assert (front.model.is_healthy, worker.is_alive) == (True, True)
    assert set(front.backend.supervisor.scratch.iterdir()) == before


async def test_unloading_ends_old_versions_too(front, clock):
    old = await front.load()
    stream = await front.open_stream(old, "s")
    await reloaded(front)
    unloading = asyncio.create_task(front.registry.unload("m"))
    await clock.advance(21)
    await result_of(unloading)
    with pytest.raises(InferenceError, match="unloaded"):
        await result_of(anext(aiter(stream)))
    assert not list(front.backend.supervisor.scratch.iterdir())


async def test_when_a_restarted_worker_reads_other_weights_the_rest_are_replaced_once_they_are_free(front):
    (front.folder / "model.safetensors").write_text("old")
    await front.load(workers=2)
    pool, call = front.backend.pools[0], front.call("a")
    busy = await until(lambda: next((one for one in pool.fakes if one.held), None))
    (front.folder / "model.safetensors").write_text("newer")
    next(one for one in pool.fakes if one is not busy).die()
    await until(lambda: len(pool.workers) == 1)
    new = pool.add_worker()
    await until(lambda: len(pool.ready) == 2)
    busy.answer_all()
    assert (await result_of(call)).status == 200
    await until(lambda: pool.fakes == [new])


async def test_where_memory_is_short_a_reload_starts_the_rest_once_the_old_have_ended(front, monkeypatch, caplog):
    await front.load(workers=3)
    call = front.call("a")
    busy = await until(lambda: next((one for one in front.backend.pools[0].fakes if one.held), None))
    monkeypatch.setattr(hardware, "free_memory_bytes", lambda: 500 * MIB)
    await result_of(front.registry.reload("m"))
    assert "500 MiB are free" in caplog.text
    monkeypatch.setattr(hardware, "free_memory_bytes", lambda: 1000 * MIB)
    await reloaded(front)
    await settle()
    assert len(front.model.current.pool.fakes) == 1
    busy.answer_all()
    await result_of(call)
    await until(lambda: len(front.model.current.pool.ready) == 3)
