import asyncio

import pytest

from sagemaker_hf_inference.errors import InferenceError, StartupError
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
