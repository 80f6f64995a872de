import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.models.queue import BATCH_BYTES, Queue

steps = st.lists(
    st.one_of(
        st.tuples(st.just("put"), st.sampled_from([0, 10, BATCH_BYTES // 2, 2 * BATCH_BYTES])),
        st.tuples(st.just("take"), st.integers(1, 5), st.integers(1, 3), st.booleans()),
        st.tuples(st.just("leave"), st.integers(0, 60)),
    ),
    max_size=60,
)


@given(steps)
def test_nothing_is_lost_run_twice_or_starved(steps):
    queue = Queue(8, 3 * BATCH_BYTES)
    sizes, waiting, answered, gone, suspects = {}, [], [], [], set()

    def take(most, free, worker_dies):
        batch = queue.take(most, free)
        assert batch == waiting[: len(batch)], "the oldest go first"
        assert bool(batch) == bool(waiting), "a free worker never idles"
        assert len(batch) <= most
        assert len(batch) <= 1 or (sum(map(sizes.get, batch)) <= BATCH_BYTES and not suspects & set(batch))
        if worker_dies and len(batch) > 1:
            suspects.update(batch)
            for entry in reversed(batch):
                queue.put_back(entry, sizes[entry], alone=True)
        else:
            del waiting[: len(batch)]
            answered.extend(batch)

    for entry, (action, *arguments) in enumerate(steps):
        if action == "take":
            take(*arguments)
        elif action == "leave":
            assert queue.remove(arguments[0]) == (arguments[0] in waiting)
            if arguments[0] in waiting:
                waiting.remove(arguments[0])
                gone.append(arguments[0])
        elif len(waiting) >= 8 or (waiting and queue.bytes + arguments[0] > 3 * BATCH_BYTES):
            with pytest.raises(InferenceError, match="queue is full"):
                queue.put(entry, arguments[0])
        else:
            queue.put(entry, arguments[0])
            sizes[entry] = arguments[0]
            waiting.append(entry)
        assert queue.bytes == sum(map(sizes.get, waiting))
    while waiting:
        take(4, 1, False)
    assert sorted(answered + gone) == sorted(sizes)


def test_free_workers_share_what_is_waiting():
    queue = Queue(100, 100)
    for entry in range(7):
        queue.put(entry, 1)
    assert [queue.take(32, free) for free in (3, 2, 1)] == [[0, 1, 2], [3, 4], [5, 6]]
