import pytest

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.messages import piece_size
from tests.support.fake_pool import result_of, settle, until

pytestmark = pytest.mark.anyio

MEGABYTE = bytes(2**20)


async def read_all(stream, pieces):
    async for piece in stream:
        pieces.append(piece)


async def test_each_piece_arrives_before_the_next_is_made(front):
    worker = await front.load()
    pieces = aiter(await front.open_stream(worker, "s"))
    for data in (b"one", b"two"):
        worker.push("s", data)
        assert await result_of(anext(pieces)) == data
    worker.end_stream("s")
    assert await result_of(anext(pieces, None)) is None


async def test_a_death_in_mid_stream_is_an_error_after_the_pieces_that_came_and_is_not_retried(front):
    worker, pieces = await front.load(), []
    stream = await front.open_stream(worker, "s")
    worker.push("s", b"one")
    worker.die()
    with pytest.raises(InferenceError, match="worker ended"):
        await result_of(read_all(stream, pieces))
    assert (pieces, len(front.model.queue)) == ([b"one"], 0)


async def test_a_reader_who_leaves_stops_the_worker(front):
    worker = await front.load()
    (await front.open_stream(worker, "s")).close()
    assert await until(lambda: worker.cancelled) == ["s"]


async def test_so_does_one_who_left_before_the_stream_began(front):
    worker = await front.load()
    call = front.call("s")
    await until(lambda: worker.held)
    call.cancel()
    worker.start_stream("s")
    assert await until(lambda: worker.cancelled) == ["s"]


async def test_a_slow_reader_is_waited_for_and_one_who_reads_nothing_is_dropped(front, clock):
    worker = await front.load(timeout=10)
    stream = await front.open_stream(worker, "s")
    pieces = aiter(stream)
    for _ in range(3):
        worker.push("s", MEGABYTE)
    await until(lambda: not worker._writer.transport.get_write_buffer_size())
    for count in (1, 2):
        await clock.advance(8)
        assert worker.credit["s"] == (count - 1) * piece_size(MEGABYTE), "credit is for what has been read"
        worker.offer_room(0)
        assert await result_of(anext(pieces)) == MEGABYTE
    await settle()
    assert not worker.cancelled
    await clock.advance(8)
    worker.offer_room(0)
    await clock.advance(3)
    assert await until(lambda: worker.cancelled) == ["s"]
    with pytest.raises(InferenceError, match="not read in time"):
        await result_of(read_all(pieces, []))


async def test_a_slow_reader_holds_up_no_other_request_on_its_worker(front):
    worker = await front.load()
    await front.open_stream(worker, "unread")
    worker.push("unread", MEGABYTE * 8)
    worker.offer_room()
    other = await front.open_stream(worker, "other")
    worker.push("other", b"piece")
    assert await result_of(anext(aiter(other))) == b"piece"
