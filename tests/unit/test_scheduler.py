"""A worker's turns, on real hooks and a small model, with a clock that only the model's calls move."""

import json

import pytest

from sagemaker_hf_inference.core.messages import STREAM_BUFFER_BYTES, Answered, Ended, Started, Streamed, piece_size
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import reference
from tests.support.every_task import load_case
from tests.support.models import with_script
from tests.support.services import close_to, request

TEXTS = [f"Text number {number}, " + "and more " * (number % 7) for number in range(400)]
STREAMS = """
    closed = []
    def load_fn(model_dir): return closed
    def postprocess_fn(prediction, accept):
        try:
            for _ in range(prediction["count"]):
                yield prediction["tag"] * prediction.get("size", 1)
            assert "fails" not in prediction
        finally:
            closed.append(prediction["tag"])
"""
ALONE = STREAMS + "    def predict_fn(data, model): return data"
TOGETHER = STREAMS + "    def predict_batch_fn(batch, model): return batch"
PIECES_IF_ASKED = (
    "\n    def postprocess_fn(prediction, accept): return pieces(prediction, accept) if prediction else {}"
)


class Worker:
    """A scheduler, with the size of each forward pass so far. Each takes a second."""

    def __init__(self, service, monkeypatch):
        self.service, self.passes, self.events = service, [], []
        self.scheduler = Scheduler(service, clock=lambda: len(self.passes))
        if engine := getattr(service.task, "engine", None):
            run = engine.run_rows
            monkeypatch.setattr(engine, "run_rows", lambda rows: self.passes.append(len(rows)) or run(rows))

    def submit(self, **bodies):
        self.scheduler.submit({name: request(body) for name, body in bodies.items()})

    def step(self, count=1):
        for _ in range(count):
            self.events += self.scheduler.step()

    def run(self):
        while self.scheduler.has_work:
            self.step()

    @property
    def answers(self):
        return {event.number: event.response for event in self.events if isinstance(event, Answered)}

    def pieces(self):
        return b"".join(event.piece[:1] for event in self.events if isinstance(event, Streamed))


@pytest.fixture
def classifier(load, tmp_path, monkeypatch):
    def start(source=None, **environ):
        folder = with_script(tmp_path, source) if source else tmp_path
        service = load_case(load, "text-classification", folder, SAGEMAKER_HF_BATCH_TOKENS="128", **environ)
        return Worker(service, monkeypatch)

    return start


@pytest.fixture
def script(load, tmp_path, monkeypatch):
    return lambda source, **environ: Worker(load(with_script(tmp_path, source), **environ), monkeypatch)


@pytest.mark.parametrize("large", [{"inputs": TEXTS}, "\n".join(json.dumps({"inputs": text}) for text in TEXTS)])
def test_a_small_request_is_answered_in_the_turn_after_it_comes(classifier, large, tmp_path):
    worker = classifier()
    worker.submit(large=large)
    worker.step(3)
    assert worker.scheduler.room == 32
    worker.submit(small={"inputs": "Quick."})
    worker.step()
    assert (list(worker.answers), len(worker.passes)) == (["small"], 4)
    worker.run()
    assert worker.answers["large"].body == worker.service.send(large).body
    assert json.loads(worker.answers["small"].body) == close_to(
        reference.pipeline("text-classification", tmp_path)("Quick.")
    )


def test_also_when_they_came_in_one_batch_and_small_ones_still_share_a_pass(classifier):
    worker = classifier()
    worker.submit(large={"inputs": TEXTS}, a={"inputs": "One."}, b={"inputs": "Two."})
    worker.step()
    assert (list(worker.answers), worker.passes) == (["a", "b"], [2])


def test_tokenizing_a_large_request_takes_turns_too(classifier):
    worker, ticks = classifier(), iter(range(10**6))
    worker.scheduler = Scheduler(worker.service, clock=lambda: next(ticks) / 1000)
    worker.submit(large={"inputs": TEXTS})
    worker.step(2)
    assert (worker.passes, worker.scheduler.room) == ([], 32)


def test_neither_the_oldest_nor_a_middling_request_starves_among_small_ones(classifier):
    worker = classifier()
    worker.submit(large={"inputs": TEXTS})
    worker.step()
    worker.submit(middling={"inputs": TEXTS[:60]})
    for number in range(1000):
        if "large" in worker.answers:
            break
        if worker.scheduler.room:
            worker.scheduler.submit({number: request({"inputs": "Quick."})})
        worker.step()
    assert [name for name in worker.answers if isinstance(name, str)] == ["middling", "large"]
    assert len(worker.answers) > 20


def test_the_work_stops_when_its_caller_leaves(classifier):
    worker = classifier()
    worker.submit(large={"inputs": TEXTS})
    worker.step(2)
    worker.scheduler.cancel("large")
    worker.run()
    assert (worker.events, len(worker.passes), len(worker.scheduler)) == ([Ended("large")], 2, 0)


def test_its_rows_are_left_out_of_a_shared_batch_too(classifier, caplog):
    worker = classifier()
    caplog.clear()
    worker.submit(short={"inputs": "Hi."}, leaves={"inputs": "word " * 70}, stays={"inputs": "word " * 100})
    worker.step()
    worker.scheduler.cancel("leaves")
    worker.run()
    assert ({name: one.status for name, one in worker.answers.items()}, worker.passes) == (
        {"short": 200, "stays": 200},
        [1, 1],
    )
    assert not caplog.text


def test_a_request_past_its_deadline_fails_alone(classifier):
    worker = classifier(SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS="10")
    worker.submit(large={"inputs": TEXTS}, middling={"inputs": TEXTS[:60]})
    worker.run()
    assert {name: one.status for name, one in worker.answers.items()} == {"middling": 200, "large": 504}
    assert len(worker.passes) < 22


def test_a_script_that_could_tell_gets_no_other_request_meanwhile_but_its_work_can_stop(classifier):
    worker = classifier("import json\ndef input_fn(body): return json.loads(body)\ndef output_fn(p): return p")
    worker.submit(large={"inputs": TEXTS}, small={"inputs": "Quick."})
    worker.step(5)
    assert (worker.scheduler.room, worker.answers) == (0, {})
    worker.scheduler.cancel("large")
    worker.run()
    assert (list(worker.answers), len(worker.passes)) == (["small"], 6)


def test_no_more_is_opened_than_memory_allows(classifier):
    worker = classifier(SAGEMAKER_HF_MAX_INPUTS="500")
    worker.submit(a={"inputs": TEXTS}, b={"inputs": TEXTS}, c={"inputs": TEXTS[:60]})
    worker.step()
    assert worker.scheduler.room == 0
    worker.run()
    assert next(iter(worker.answers)) == "a", "c is the cheapest, but was not opened beside both"


def test_streams_take_turns_only_where_the_script_has_asked(script):
    for source, expected in [(TOGETHER, b"aababb"), (ALONE, b"aaabbb")]:
        worker = script(source)
        worker.submit(a={"tag": "a", "count": 3}, b={"tag": "b", "count": 3})
        worker.run()
        assert worker.pieces() == expected


def test_every_stream_gets_a_piece_between_two_batches_of_small_requests(script):
    worker = script(TOGETHER.replace("def postprocess_fn", "def pieces") + PIECES_IF_ASKED)
    worker.submit(**{tag: {"tag": tag, "count": 100} for tag in "abc"})
    worker.step(12)
    worker.events.clear()
    for number in range(40):
        if worker.scheduler.room:
            worker.scheduler.submit({number: request({})})
        worker.step()
    assert (len(worker.answers), len(worker.pieces())) == (10, 30)


def test_a_stream_pauses_until_it_is_read_and_others_go_on(script):
    worker = script(TOGETHER)
    worker.submit(slow={"tag": "s", "count": 100, "size": STREAM_BUFFER_BYTES // 2})
    worker.run()
    worker.submit(other={"tag": "o", "count": 2})
    worker.run()
    worker.scheduler.credit("slow", piece_size(bytes(STREAM_BUFFER_BYTES // 2)))
    worker.run()
    assert worker.pieces() == b"ssoos"
    worker.scheduler.cancel("slow")
    assert worker.service.task.model == ["o", "s"]


def test_a_stream_that_fails_ends_with_its_error(script):
    worker = script(ALONE)
    worker.submit(a={"tag": "a", "count": 1, "fails": True})
    worker.run()
    assert [type(event) for event in worker.events] == [Started, Streamed, Ended]
    assert "AssertionError" in worker.events[-1].error


def test_an_endless_stream_that_is_wanted_whole_is_refused(script):
    service = script(ALONE, MMS_MAX_RESPONSE_SIZE="1000").service
    assert service.send({"tag": "a", "count": 10**12}).status == 413
    assert service.task.model == ["a"]


@pytest.mark.parametrize(("task", "sequences"), [("text-generation", 1), ("summarization", 1), ("summarization", 2)])
def test_others_pass_between_the_prompts_of_a_list(load, tmp_path, monkeypatch, task, sequences):
    worker, ticks = Worker(load_case(load, task, tmp_path), monkeypatch), iter(range(10**6))
    worker.scheduler = Scheduler(worker.service, clock=lambda: next(ticks))
    options = {
        "min_new_tokens": 20,
        "max_new_tokens": 20,
        "do_sample": False,
        "num_beams": sequences,
        "num_return_sequences": sequences,
    }
    worker.submit(large={"inputs": TEXTS[:5], "parameters": options})
    worker.step(2)
    assert worker.scheduler.room > 0
    worker.submit(small={"inputs": "Quick.", "parameters": options | {"min_new_tokens": 1, "max_new_tokens": 1}})
    worker.run()
    assert list(worker.answers) == ["small", "large"]
    # transformers 5 has no pipeline for summaries, so there ours answers the list by itself.
    stock = reference.pipeline(task, tmp_path) if task == "text-generation" else worker.service.pipeline
    assert json.loads(worker.answers["large"].body) == stock(TEXTS[:5], **options)
