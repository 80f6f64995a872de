"""Async hooks: requests wait side by side, and each keeps its own context, deadline and failure.

Nothing is timed. Hooks wait for one another, so a worker that ran them in turn would never answer.
"""

import asyncio
import http.server
import json
import logging
import queue
import threading
from itertools import pairwise

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import STREAM_BUFFER_BYTES, Answered, Ended, Streamed, piece_size
from sagemaker_hf_inference.engines.substitutes import engines_within
from sagemaker_hf_inference.handler.scheduler import Scheduler
from sagemaker_hf_inference.testing import Client
from sagemaker_hf_inference.tools.check_trial import answer_all
from sagemaker_hf_inference.tools.differences import Comparison
from tests.support import models, reference
from tests.support.generation import GREEDY, PROMPTS, held_sequences, tokens_in, typed
from tests.support.services import close_to, request

LINES = "application/jsonlines"
TEXTS = [f"Review {number}: " + "rather good, " * number for number in range(4)]
HEAD = """
import asyncio, functools, json, logging, queue, sys, threading
from sagemaker_hf_inference import InferenceError
NOTES, MET, GO = queue.SimpleQueue(), [], asyncio.Event()
async def meet(count=4):
    MET.append(met := asyncio.Event())
    if len(MET) == count:
        for one in MET: one.set()
        MET.clear()
    await met.wait()
def load_fn(folder): pass
"""
ECHO = "def predict_fn(data, model): return data\n"


class Worker:
    """A scheduler whose clock only the test moves."""

    def __init__(self, service):
        self.service, self.now, self.events, self.script = service, 0, [], service.namespaces[0]
        self.scheduler = Scheduler(service, clock=lambda: self.now)

    def submit(self, *bodies, first=0, **keywords):
        for number, body in enumerate(bodies, start=first):
            one = body if hasattr(body, "headers") else request(body, tag=str(number), **keywords)
            one.id = f"id-{number}"
            self.scheduler.submit({number: one})

    def run(self, until=None):
        """It steps only when the scheduler has work, and sleeps otherwise, so a lost wake-up fails the test."""
        until = until or (lambda: not (len(self.scheduler) or self.scheduler.has_work))
        while not until():
            if self.scheduler.has_work:
                self.events += self.scheduler.step()
            else:
                assert self.service.hooks.loop.sleep(20), "nothing woke the worker"
        return self

    def settle(self):
        return self.run(lambda: not self.scheduler.has_work)

    def note(self):
        return self.script["NOTES"].get(timeout=20)

    def go(self):
        self.service.hooks.loop._loop.call_soon_threadsafe(self.script["GO"].set)
        return self

    def let_loop_run(self):
        """Return once the tasks that can go on have done so."""
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), self.service.hooks.loop._loop).result(20)
        return self

    def ask(self, *bodies, **keywords):
        self.events = []
        self.submit(*bodies, **keywords)
        self.run()
        return [self.body(number) for number in range(len(bodies))]

    def body(self, number):
        pieces = [one.piece for one in self.events if isinstance(one, Streamed) and one.number == number]
        body = self.answers[number].body if number in self.answers else b"".join(pieces)
        return json.loads(body) if body.count(b"\n") <= 1 else list(map(json.loads, body.splitlines()))

    @property
    def answers(self):
        return {one.number: one.response for one in self.events if isinstance(one, Answered)}

    @property
    def statuses(self):
        return {number: response.status for number, response in self.answers.items()}


@pytest.fixture
def script(load, tmp_path):
    services = []

    def start(source, model=None, **environ):
        folder = models.with_script(tmp_path / str(len(services)), HEAD + source, model)
        services.append(load(folder, **{f"SAGEMAKER_HF_{name.upper()}": value for name, value in environ.items()}))
        return Worker(services[-1])

    yield start
    for service in services:
        service.hooks.loop.close()


MEETING = "async def work(data, *others):\n    await meet()\n    return data\n"
FORMS = {
    "predict_fn": "async def predict_fn(data, model): return await work(data)",
    "input_fn": ECHO + "async def input_fn(body): return await work(json.loads(body))",
    "preprocess_fn": ECHO + "async def preprocess_fn(body): return await work(json.loads(body))",
    "output_fn": ECHO + "output_fn = work",
    "postprocess_fn": "def predict_batch_fn(batch, model): return batch\npostprocess_fn = work",
    "transform_fn": "async def transform_fn(model, body, kind, accept): return await work(body)",
    "predict_batch_fn": "async def predict_batch_fn(batch, model): return await asyncio.gather(*map(work, batch))",
    "partial": "predict_fn = functools.partial(functools.partial(work))",
    "object": "class Hook:\n    async def __call__(self, data, model): return await work(data)\npredict_fn = Hook()",
    "EndpointHandler": """
del load_fn
class EndpointHandler:
    def __init__(self, path): pass
    async def __call__(self, data): return await work(data)
""",
    "generator": ECHO + "async def postprocess_fn(prediction): yield await work(prediction)",
}
UNFORESEEN = {
    "decorator": "predict_fn = functools.wraps(work)(lambda *arguments: work(*arguments))",
    "in preprocess_fn": ECHO + "def preprocess_fn(body): return work(json.loads(body))",
    "returned generator": ECHO
    + "async def pieces(data): yield await work(data)\ndef output_fn(data): return pieces(data), 'text/plain'",
}


@pytest.mark.parametrize("name", [*FORMS, *UNFORESEEN])
def test_requests_wait_side_by_side_in_every_form_of_hook(script, name):
    worker, bodies = script(MEETING + (FORMS | UNFORESEEN)[name]), [{"inputs": text} for text in TEXTS]
    assert worker.service.description.mode.awaits == (name in FORMS)
    assert worker.ask(*bodies) == bodies
    assert " is async." in str(worker.service.mode)
    assert worker.service.changed_mode == (None if name in FORMS else worker.service.mode)


def test_a_script_that_awaits_nothing_for_us_has_no_loop_and_runs_alone(script):
    source = "async def work(data, model): return data\n"
    worker = script(source + "predict_fn = functools.wraps(work)(lambda *given: asyncio.run(work(*given)))")
    assert (worker.ask([1]), worker.service.mode.exclusive, worker.service.hooks.loop._loop) == ([[1]], "request", None)


@pytest.fixture(scope="module")
def store():
    """A feature store that answers only once four requests have come."""
    barrier = threading.Barrier(4)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            barrier.wait(20)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


CLIENTS = {
    "httpx at import": """
import httpx
CLIENT = httpx.AsyncClient(base_url=URL, trust_env=False)
async def predict_fn(data, model): return [(await CLIENT.get("/" + data[0])).text]
""",
    "aiohttp in load_fn": """
import aiohttp
async def model_fn(folder): return aiohttp.ClientSession(URL, timeout=aiohttp.ClientTimeout(20))
async def predict_fn(data, session):
    async with session.get("/" + data[0]) as reply: return [await reply.text()]
""",
    "aiohttp in the script's own loop": """
import aiohttp
async def connect(): return aiohttp.ClientSession(URL)
asyncio.set_event_loop(asyncio.new_event_loop())
SESSION = asyncio.get_event_loop().run_until_complete(connect())
async def predict_fn(data, model):
    async with SESSION.get("/" + data[0]) as reply: return [await reply.text()]
""",
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_that_is_made_once_serves_all_requests(tmp_path, store, name):
    with Client(models.with_script(tmp_path, f"{HEAD}URL = {store!r}{CLIENTS[name]}")) as client:
        for _ in range(2):
            answers = client.invoke_together([[key] for key in "abcd"])
            assert [one.json() for one in answers] == [["/a"], ["/b"], ["/c"], ["/d"]]


def test_the_client_works_inside_a_running_loop_and_ends_the_scripts_tasks(tmp_path):
    source = HEAD + WAITS + ECHO + "async def load_fn(folder): return asyncio.create_task(wait('ended'))"

    async def in_a_notebook():
        with Client(models.with_script(tmp_path, source)) as client:
            return client.invoke([1]).json(), client.script.NOTES

    answer, notes = asyncio.run(in_a_notebook())
    assert (answer, [notes.get(timeout=20) for _ in range(2)]) == ([1], ["waits", "ended"])


def test_a_background_task_runs_while_the_worker_is_idle_and_belongs_to_no_request(script):
    worker = script("""
async def refresh(context):
    await GO.wait()
    NOTES.put(context.get_request_id())
async def load_fn(folder, context): return asyncio.create_task(refresh(context))
def predict_fn(data, model): return data
""")
    assert (worker.ask([1]), worker.service.mode.awaits, worker.go().note()) == ([[1]], False, None)


def test_a_failed_async_load_shows_its_line(script):
    with pytest.raises(StartupError, match=r"(?s)load_fn failed.*await asyncio.sleep\('x'\)"):
        script(ECHO + "async def load_fn(folder): await asyncio.sleep('x')")


def test_awaits_go_on_while_a_blocking_hook_runs(script):
    worker = script("""
PREDICTS, HAS_WAITED = threading.Event(), threading.Event()
async def preprocess_fn(body):
    if body == '"waits"':
        await asyncio.to_thread(PREDICTS.wait)
        for _ in range(3): await asyncio.sleep(0.001)
        HAS_WAITED.set()
    return body
def predict_fn(data, model):
    PREDICTS.set()
    return [HAS_WAITED.wait(20), threading.current_thread().name]
""")
    assert worker.ask('"blocks"', '"waits"') == [[True, threading.current_thread().name]] * 2


def test_tasks_and_threads_of_a_hook_have_its_context_and_guards(script):
    worker = script("""
from concurrent.futures import ThreadPoolExecutor
from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.tasks import caller
POOL = ThreadPoolExecutor(1)
async def predict_fn(data, model, context):
    def whose():
        return context.get_request_id(), logs.request_id.get(), "id-" + next(filter(caller.current.sent, "0123"))
    async def later():
        await meet(12)
        return whose()
    seen = await asyncio.gather(later(), asyncio.create_task(later()), asyncio.wait_for(later(), 20))
    seen += [await asyncio.to_thread(whose), await asyncio.get_running_loop().run_in_executor(POOL, whose)]
    (thread := threading.Thread(target=lambda: seen.append(whose()))).start()
    thread.join()
    context.set_response_header(0, "x-tag", context.get_request_header(0, "tag"))
    context.set_response_status(201 + int(data[0]))
    return [len(seen), *{one for three in seen for one in three}]
""")
    worker.submit(*(request([tag], tag=tag) for tag in "0123"))
    for number in range(4):  # a header counts as sent, as a body does
        answer = worker.run().answers[number]
        assert (worker.body(number), answer.status) == ([6, f"id-{number}"], 201 + number)
        assert answer.headers["x-tag"] == str(number)


@pytest.mark.parametrize("hook", ["predict_fn", "postprocess_fn"])
def test_a_failure_is_only_its_own_requests(script, hook):
    worker = script(f"""
{"def predict_batch_fn(batch, model): return batch" if hook != "predict_fn" else ""}
async def leave(): sys.exit(3)
async def {hook}(data, model):
    await meet(7)
    if data == "cancels": asyncio.current_task().cancel()
    if data == "stops": asyncio.get_running_loop().stop()
    await asyncio.sleep(0)
    if data == "exits": await asyncio.create_task(leave())
    if data == "refuses": raise InferenceError("No.", 422)
    if data == "times out": await asyncio.wait_for(GO.wait(), 0.001)
    return [int(data) if data == "bad" else data]
""")
    worker.ask(*map(json.dumps, ["fine", "bad", "refuses", "cancels", "exits", "times out", "stops"]))
    assert worker.statuses == {0: 200, 1: 400, 2: 422, 3: 500, 4: 500, 5: 500, 6: 200}
    assert f"{hook} raised CancelledError" in worker.body(3)["message"]


WAITS = """
async def wait(data, *others):
    NOTES.put("waits")
    try:
        await GO.wait()
        return data
    finally:
        await asyncio.sleep(0)
        NOTES.put(data)
"""
BATCHES = "def predict_batch_fn(batch, model): return batch\n"
WAITING = {
    "preprocess": ECHO + "async def preprocess_fn(body): return await wait(json.loads(body))",
    "predict": "predict_fn = wait",
    "postprocess": BATCHES + "postprocess_fn = wait",
    "first piece": BATCHES + "async def postprocess_fn(data): yield await wait(data)",
}


@pytest.mark.parametrize("step", WAITING)
def test_a_deadline_or_a_caller_who_leaves_cancels_one_task(script, step, caplog):
    worker = script(WAITS + WAITING[step])
    timeout, scheduler = worker.service.settings.timeout, worker.scheduler
    worker.submit(["late"])
    worker.settle().let_loop_run().now = 10
    worker.submit(["leaves"], ["stays"], first=1)
    assert [worker.settle().note() for _ in range(3)] == ["waits"] * 3
    assert (scheduler.has_work, scheduler.seconds_to_deadline, scheduler.room) == (False, timeout - 10, 32)
    scheduler.cancel(1)
    assert (worker.settle().note(), worker.events) == (["leaves"], [Ended(1)])
    worker.let_loop_run().now = timeout
    assert (worker.settle().note(), worker.statuses, scheduler.seconds_to_deadline) == (["late"], {0: 504}, 10)
    assert worker.go().run().body(2) == ["stays"]
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []


def test_a_requests_waits_add_up_and_the_time_that_others_take_is_not_its_own(script):
    worker = script("""
async def preprocess_fn(body):
    await GO.wait()
    return json.loads(body)
def predict_fn(data, model): WORKER.let_loop_run().now += 1000
async def postprocess_fn(prediction): await asyncio.Event().wait()
""")
    worker.script["WORKER"] = worker
    worker.submit({}, {}, {})
    worker.settle().let_loop_run().now = 100
    worker.go()
    while sum(job.future.done() for job in worker.scheduler._opening) < 3:
        worker.service.hooks.loop.sleep(20)
    worker.settle()
    # The first has had 100 s in preprocess_fn, 1000 in predict_fn, and 2000 in postprocess_fn.
    assert sorted(left for left, *_ in worker.scheduler._times_left()) == [500, 1500, 2500]


def test_a_task_that_holds_the_loop_uses_only_its_own_requests_time(script):
    worker = script("""
MAY_END = threading.Event()
async def block(seconds):
    WORKER.now += seconds
    NOTES.put("blocks")
    if seconds > 3000: MAY_END.wait(20)
async def predict_fn(data, model):
    await GO.wait()
    await asyncio.create_task(block(data[0]))
    return data
""")
    worker.script["WORKER"] = worker
    worker.submit([2000], [2000], [4000], [1])
    worker.settle().let_loop_run().go()
    assert [worker.note() for _ in range(3)] == ["blocks"] * 3
    assert worker.settle().statuses == {2: 504}
    worker.script["MAY_END"].set()
    assert worker.run().statuses == {0: 200, 1: 200, 2: 504, 3: 200}


@pytest.mark.parametrize("form", ["return block(data)", "yield from map(block, [data] * 2)"])
@pytest.mark.parametrize("lines", [1, 3])
def test_blocking_hooks_after_an_await_take_turns_with_one_call_in_a_step(script, form, lines):
    worker = script(f"""{WAITS}
predict_fn = wait
def block(data):
    WORKER.let_loop_run().now += 1
    return data
def postprocess_fn(data): {form}
""")
    worker.script["WORKER"], times = worker, [0]
    worker.submit(*["[1]\n" * lines] * 4, content_type=LINES if lines > 1 else "application/json")
    assert [worker.settle().note() for _ in range(4 * lines)] == ["waits"] * 4 * lines
    worker.go().let_loop_run()
    worker.run(lambda: times.append(worker.now) or not len(worker.scheduler))
    calls_at_once = 2 if "yield" in form and lines > 1 else 1  # a line is made whole
    assert max(later - earlier for earlier, later in pairwise(times)) == calls_at_once


def test_a_batch_goes_on_until_all_its_callers_have_left(script):
    worker = script(WAITS + "predict_batch_fn = wait")
    worker.submit([0], [1])
    worker.settle().submit([2], [3], first=2)
    assert [worker.settle().note() for _ in range(2)] == ["waits"] * 2
    for number in (0, 2, 3):
        worker.scheduler.cancel(number)
    assert (worker.settle().note(), worker.go().run().body(1)) == ([[2], [3]], [1])


def test_a_failed_async_batch_is_tried_in_halves(script):
    worker = script("async def predict_batch_fn(batch, model): return [[1 / one[0]] for one in batch]")
    worker.ask([1], [0], [2])
    assert (worker.statuses, worker.body(2)) == ({0: 200, 1: 500, 2: 200}, [0.5])


COUNTS = """
UNDER_WAY = [0, 0]
async def predict_fn(data, model):
    UNDER_WAY[0] += 1
    UNDER_WAY[1] = max(UNDER_WAY)
    NOTES.put("waits")
    await GO.wait()
    await asyncio.sleep(data[0] % 3 / 1000)
    UNDER_WAY[0] -= 1
    return data
"""


@pytest.mark.parametrize("as_lines", [False, True])
def test_only_so_many_requests_or_lines_wait_at_once_and_lines_keep_their_order(script, as_lines):
    worker, bodies = script(COUNTS, batch_size="3"), [[number] for number in range(40)]
    worker.submit("\n".join(map(str, bodies)), content_type=LINES) if as_lines else worker.submit(*bodies)
    assert [worker.settle().note() for _ in range(6)] == ["waits"] * 6
    worker.go().run()
    assert (worker.body(0) if as_lines else list(map(worker.body, range(40)))) == bodies
    assert worker.script["UNDER_WAY"] == [0, 6]


def test_each_line_has_its_own_generator_and_failure(script):
    source = "async def postprocess_fn(data):\n    yield '['\n    await meet(3)\n    yield f'{int(data[0])}]'"
    worker = script(ECHO + source, bad_records="report")
    (lines,) = worker.ask('[1]\n["x"]\n[3]', content_type=LINES)
    assert (lines[0], list(lines[1]), lines[2]) == ([1], ["error"], [3])


def test_a_predict_fn_that_is_an_async_generator_gives_a_list_or_events(tmp_path):
    source = HEAD + "async def predict_fn(data, model):\n    for one in data: yield {'n': one}"
    with Client(models.with_script(tmp_path, source)) as client:
        assert client.invoke([1, 2]).json() == [{"n": 1}, {"n": 2}]
        assert client.invoke([1, 2], accept="text/event-stream").events() == [{"n": 1}, {"n": 2}]


STREAMS = """
MADE = []
async def postprocess_fn(data):
    task = asyncio.current_task()
    try:
        for _ in range(data["count"]):
            MADE.append(data["tag"])
            yield data["tag"] * data.get("size", 1)
            assert asyncio.current_task() is task
            if data.get("waits"): await GO.wait()
        assert "fails" not in data
    finally:
        await asyncio.sleep(0)
        NOTES.put(data["tag"])
"""


def test_a_generator_is_no_further_ahead_than_the_buffer_and_is_closed_when_its_reader_leaves(script):
    worker, size = script(ECHO + STREAMS), STREAM_BUFFER_BYTES // 4
    worker.submit({"tag": "a", "count": 100, "size": size}, {"tag": "b", "count": 9, "fails": True})
    worker.run(lambda: len(worker.scheduler) == 1 and len(worker.events) >= 16 and not worker.scheduler.has_work)
    assert (worker.script["MADE"].count("a"), worker.note()) == (4, "b")
    assert "AssertionError" in next(one.error for one in worker.events if isinstance(one, Ended))
    worker.let_loop_run().now += 10**6  # the reader's time is not the hook's
    worker.scheduler.credit(0, piece_size(b"a" * size))
    worker.run(lambda: len(worker.events) == 17).scheduler.cancel(0)
    assert (worker.note(), worker.script["MADE"].count("a")) == ("a", 5)


def test_each_piece_of_a_stream_has_a_deadline(script):
    worker = script(ECHO + STREAMS)
    worker.submit({"tag": "a", "count": 2, "waits": True})
    worker.run(lambda: len(worker.events) == 2).settle().let_loop_run().now += worker.service.settings.timeout
    assert (worker.run().events[-1].status, worker.note()) == (504, "a")


def test_a_hook_that_blocks_the_loop_is_reported(script, monkeypatch):
    monkeypatch.setattr("sagemaker_hf_inference.handler.event_loop._GRACE_SECONDS", 0)
    worker, reports = script("async def predict_fn(data, model): return [NOTES.get(timeout=20)]"), queue.SimpleQueue()
    worker.service.hooks.loop.if_blocked(0.01, lambda: [one.put("ended") for one in (reports, worker.script["NOTES"])])
    assert (worker.ask({}), reports.qsize()) == ([["ended"]], 1)


@pytest.mark.parametrize("scope", ["global kept", "pass"])
def test_check_finds_a_requests_data_in_a_global(script, scope):
    source = f"""
async def predict_fn(data, model):
    {scope}
    kept = data
    await asyncio.sleep(0.02)
    return {{"label": kept}}
"""
    answers = answer_all(script(source).service, [(b'"a"', "application/json"), (b'"b"', "application/json")], False)
    assert [json.loads(one.body)["label"] for one in answers.responses[:2]] == ["a", "b"]
    assert bool(Comparison(answers).unexplained) == (scope != "pass")


MODES = """
import torch
def modes():
    return [torch.is_grad_enabled(), torch.is_inference_mode_enabled(), str((torch.eye(1) @ torch.eye(1)).dtype)]
async def child(): return modes()
async def predict_fn(data, model):
    with eval(data[0]):
        before = modes()
        await meet()
        inside = [modes(), await asyncio.create_task(child()), await asyncio.to_thread(modes)]
    await meet()
    after = modes()
    torch.set_grad_enabled(not after[0])
    return [before, inside == [before] * 3, after]
"""


@pytest.mark.parametrize("load_fn", ["", "def", "async def"])
def test_torchs_modes_are_each_tasks_own_and_begin_as_load_fn_left_them(script, load_fn):
    import torch

    with torch.enable_grad():  # for this thread, afterwards
        worker = script(MODES + f"{load_fn} load_fn(folder): torch.set_grad_enabled(False)" * bool(load_fn))
        usual = [torch.is_grad_enabled(), False, "torch.float32"]
        expected = {
            "torch.no_grad()": [False, False, "torch.float32"],
            "torch.inference_mode()": [False, True, "torch.float32"],
            "torch.autocast('cpu')": [not load_fn, False, "torch.bfloat16"],
            "torch.enable_grad()": [True, False, "torch.float32"],
        }
        for _ in range(2):
            assert worker.ask(*([one] for one in expected)) == [[one, True, usual] for one in expected.values()]
        assert usual[0] == (not load_fn)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    models.tiny("BertForSequenceClassification", folder := tmp_path_factory.mktemp("bert"))
    return folder


def counting_batches(worker, monkeypatch):
    batches, (engine,) = [], engines_within(worker.service.pipeline) or [worker.service.task.engine]
    inner, engine.on_accelerator = getattr(engine, "inner", engine), True  # so that rows of any length share a pass
    run = inner.run_rows
    monkeypatch.setattr(inner, "run_rows", lambda rows: batches.append(len(rows)) or run(rows))
    return batches


def until_all_are_ready(worker, count):
    """Let requests meet in the loop before the worker goes on, as they do while it is busy."""
    scheduler = worker.settle().scheduler
    worker.go()
    while sum(job.future.done() for job in scheduler._jobs) < count:
        worker.service.hooks.loop.sleep(20)
    return worker.run()


PREPROCESS = "async def preprocess_fn(body):\n    await GO.wait()\n    return json.loads(body)\n"
PIPELINE = "import transformers\ndef load_fn(folder): return transformers.pipeline('text-classification', folder)\n"
PREDICT = "async def predict_fn(data, model):\n    await GO.wait()\n    return model(data['inputs'])\n"
WITH_MODEL = {
    "default prediction": ("del load_fn\n" + PREPROCESS + "def output_fn(answer): return answer", "", "batched", [4]),
    "plain predict_fn": (
        PIPELINE + PREPROCESS + ECHO.replace("data\n", "model(data['inputs'])"),
        "1",
        "overlapped",
        [4],
    ),
    "async predict_fn": (PIPELINE + PREDICT, "1", "overlapped", [4]),
    "without the flag": (PIPELINE + PREDICT, "", "concurrent", [1] * 4),
}


@pytest.mark.both_transformers
@pytest.mark.parametrize("name", WITH_MODEL)
def test_model_calls_run_on_the_engine_and_share_a_batch_where_the_mode_says_so(script, bert, monkeypatch, name):
    source, flag, sharing, sizes = WITH_MODEL[name]
    worker = script(source, bert, batch_hooks=flag, batch_tokens="4096")
    batches, stock = counting_batches(worker, monkeypatch), reference.pipeline("text-classification", bert)
    for number, text in enumerate(TEXTS):  # one by one, so that each is a job of its own
        worker.settle().submit({"inputs": text}, first=number)
    until_all_are_ready(worker, 4)
    assert list(map(worker.body, range(4))) == close_to([stock(text) for text in TEXTS])
    assert (worker.service.mode.sharing, batches) == (sharing, sizes)


def test_heavy_requests_whose_preprocess_fn_ends_at_once_are_answered(script, bert, monkeypatch):
    worker = script("del load_fn\nasync def preprocess_fn(body): return json.loads(body)", bert, max_inputs="4")
    worker.ask({"inputs": TEXTS[0]})
    loop = worker.service.hooks.loop._loop
    start = loop.call_soon_threadsafe

    def start_and_let_it_end(*arguments, **keywords):
        start(*arguments, **keywords)
        worker.service.hooks.loop.sleep(20)

    worker.service.hooks.loop.sleep(0)
    monkeypatch.setattr(loop, "call_soon_threadsafe", start_and_let_it_end)
    worker.ask({"inputs": TEXTS[:3]}, {"inputs": TEXTS[:3]}, {"inputs": TEXTS * 2})
    monkeypatch.setattr(loop, "call_soon_threadsafe", start)
    assert worker.statuses == {0: 200, 1: 200, 2: 413}


def test_a_task_that_waits_at_its_model_call_can_be_cancelled_or_started_again(script, bert):
    source = """
async def predict_fn(data, model):
    await asyncio.sleep(0)
    try:
        return model(data["inputs"])
    finally:
        NOTES.put(data["inputs"])
"""
    worker = script(PIPELINE + source, bert, batch_hooks="1")
    worker.submit({"inputs": "leaves"})
    worker.run(lambda: worker.service.batcher._pooled).scheduler.cancel(0)
    assert (worker.note(), worker.run().events, worker.service.batcher._pooled) == ("leaves", [Ended(0)], {})
    worker.submit({"inputs": "again"})
    worker.run(lambda: worker.service.batcher._pooled).service.pipeline.model.register_forward_hook(lambda *_: None)
    assert worker.run().body(0) == close_to(reference.pipeline("text-classification", bert)("again"))
    assert [worker.note(), worker.note()] == ["again"] * 2
    assert str(worker.service.changed_mode) == "concurrent, as predict_fn is async."


@pytest.mark.parametrize("flag", ["", "1"])
def test_a_task_that_outlives_its_request_keeps_its_context_but_not_its_budget(script, bert, flag):
    source = """
from sagemaker_hf_inference.tasks import caller
async def later(model, context):
    await GO.wait()
    NOTES.put((context.get_request_id(), caller.current.sent("first"), caller.current.sent("second"), model("a")))
async def predict_fn(data, model, context):
    global TASK
    if data == "first": TASK = asyncio.create_task(later(model, context))
    else: await TASK
"""
    worker = script(PIPELINE + source, bert, batch_hooks=flag)
    worker.ask('"first"')
    worker.submit('"second"', first=1)
    *seen, answer = worker.settle().go().run().note()
    assert (seen, answer) == (["id-0", False, False], close_to(reference.pipeline("text-classification", bert)("a")))


@pytest.mark.both_transformers
def test_threads_do_not_truncate_one_anothers_texts(script, bert):
    worker = script(
        """
import transformers
def load_fn(folder): return transformers.AutoTokenizer.from_pretrained(folder)
async def predict_fn(data, tokenizer):
    def lengths():
        return {len(tokenizer("word " * 20, truncation=True, max_length=data[0]).input_ids) for _ in range(300)}
    return await asyncio.to_thread(lengths)
""",
        bert,
    )
    assert worker.ask([4], [5], [6], [7]) == [[4], [5], [6], [7]]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))


@pytest.mark.both_transformers
@pytest.mark.parametrize("loop", ["async for", "for"])
def test_an_async_generator_filters_several_token_streams_at_once(script, llama, loop):
    source = f"""
del load_fn
CHAT_HOOKS = True
async def postprocess_fn(prediction):
    try:
        {loop} event in prediction:
            if event["index"] == 2: await meet(3)
            event["token"]["text"] = event["token"]["text"].upper()
            yield event
    finally:
        NOTES.put("closed")
"""
    worker = script(source, llama, engine="torch")
    worker.submit(typed(PROMPTS[0]), typed(PROMPTS[1]), typed("Long", GREEDY | {"max_new_tokens": 400}))
    worker.run(lambda: sum(isinstance(one, Ended) for one in worker.events) == 2).scheduler.cancel(2)
    assert ([worker.note() for _ in range(3)], held_sequences(worker.service.pipeline.model)) == (["closed"] * 3, 0)
    for number in range(2):
        (expected,) = reference.pipeline("text-generation", llama)(PROMPTS[number], return_full_text=False, **GREEDY)
        text = "".join(delta.get("text", "") for delta in tokens_in(worker.events, number))
        assert text == expected["generated_text"].upper()


@pytest.mark.both_transformers
@pytest.mark.parametrize("flag", ["", "1"])
def test_generate_in_an_async_hook_is_guarded_and_with_the_flag_joins_the_running_batch(script, llama, flag):
    source = """
del load_fn
async def predict_fn(data, model):
    await meet(3)
    NOTES.put("begins")
    answer = model(data["inputs"], **data["parameters"])
    NOTES.put("ends")
    return answer
"""
    worker, options = script(source, llama, engine="torch", batch_hooks=flag), [GREEDY, GREEDY, {"num_beams": 10**4}]
    answers = worker.ask(*({"inputs": text, "parameters": one} for text, one in zip(PROMPTS, options, strict=False)))
    assert answers[:2] == reference.pipeline("text-generation", llama)(PROMPTS[:2], **GREEDY)
    assert (worker.statuses[2], "ends" in [worker.note() for _ in range(3)]) == (413, not flag)
