"""`compare`: what counts as the same answer, what it reads, and what it reports."""

import gzip
import json
import re
import shutil
import time
import tracemalloc
import uuid
from html.parser import HTMLParser

import numpy as np
import pytest
import uvloop

from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.tools.compare import replay, report
from sagemaker_hf_inference.tools.compare.meaning import Meaning
from sagemaker_hf_inference.tools.compare.records import Records
from sagemaker_hf_inference.tools.compare.tally import Outcome
from sagemaker_hf_inference.tools.targets import Reply
from tests.support import models
from tests.support.captures import as_lines, event, write_capture
from tests.support.servers import Server, run_cli

FP32 = Meaning.of([None], None, None, ())
VECTOR = np.random.default_rng(0).normal(size=64)


def ranked(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def zero_shot(**scores):
    return {"sequence": "a", "labels": list(scores), "scores": list(scores.values())}


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ({"a": 0.5, "b": 1}, {"b": 1.0, "a": 0.5009}, True),
        ({"a": 0.5}, {"a": 0.502}, False),
        ({"price": 250_000.0}, {"price": 250_001.0}, True),
        ({"start": 100_000}, {"start": 100_001}, False),
        ({"box": {"xmin": 4}}, {"box": {"xmin": 5}}, True),
        ({"box": {"xmin": 4}}, {"box": {"xmin": 6}}, False),
        ([True], [1], False),
        ([float("nan")], [float("nan")], True),
        ([float("nan")], [0.5], False),
        ({"a": None}, {}, False),
        ([1, 2], [1, 2, 3], False),
        ("It costs 3.1415", "It costs 3.1416", False),
        (ranked(a=0.5001, b=0.4999), ranked(b=0.5001, a=0.4999), False),
        (ranked(a=0.8, b=0.1001, c=0.1), ranked(a=0.8, c=0.1001, b=0.1), True),
        (ranked(a=0.7, b=0.2, c=0.1), ranked(a=0.7, c=0.2, b=0.1), False),
        (ranked(a=0.8, b=0.1), ranked(a=0.8, c=0.1002), True),
        (ranked(a=0.7, b=0.2, c=0.1), ranked(a=0.7, d=0.2, c=0.1), False),
        (zero_shot(a=0.8, b=0.1001, c=0.1), zero_shot(a=0.8, c=0.1001, b=0.1), True),
        (zero_shot(a=0.7, b=0.3), zero_shot(a=0.6, b=0.4), False),
        (VECTOR, VECTOR + 0.005, True),
        (VECTOR, VECTOR + 0.05, False),
        (VECTOR, VECTOR / np.linalg.norm(VECTOR), False),
        ({"logits": VECTOR}, {"logits": VECTOR + 0.005}, False),
        (abs(VECTOR), abs(VECTOR) + 0.005, False),
        (b'{"a": 0.5}\n{"a": 1}\n', b'{"a":0.5001}\n{"a":1}', True),
        (b'{"a": 0.5}\n{"a": 1}\n', b'{"a":0.5}\n{"a":2}', False),
        (b"\xff\x00", b"\xfe\x00", False),
        (b"[" * 100_000, b"[" * 100_001, False),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_same_meaning(one, other, is_same):
    bodies = [it if isinstance(it, bytes) else json.dumps(it, default=list).encode() for it in (one, other)]
    assert (not FP32.compare(*bodies).differences) == is_same == (not FP32.compare(*bodies[::-1]).differences)


@pytest.mark.parametrize(
    ("other", "places"),
    [
        (b'\xef\xbb\xbf"label","score"\n"a",0.90001\nb,1e-1\n', []),
        (b"label,score\r\na,0.9\r\nc,0.2\r\n", ['the field "label"', 'the field "score"']),
        (b"label,score\r\na,0.9\r\n", ["the body"]),
    ],
)
def test_csv_is_compared_by_its_cells(other, places):
    verdict = FP32.compare(b"label,score\r\na,0.9\r\nb,0.1\r\n", other, is_csv=True)
    assert [one.place for one in verdict.differences] == places


def read(path):
    return list(Records(str(path), Settings(), None))


def test_captured_events_become_the_requests_that_they_were(tmp_path):
    events = [
        event({"inputs": "é"}, [1], customAttributes=["top_k=2"]),
        event(b"inputs\na\n", b"1\n", "text/csv", "text/csv"),
        event(b"\xff\xd8", None, "image/jpeg"),
    ]
    write_capture(tmp_path, events, 2)
    (tmp_path / "_SUCCESS").write_text("done")
    first, second, third = read(tmp_path)
    assert (json.loads(first.body), first.answer, first.headers["x-amzn-sagemaker-custom-attributes"]) == (
        {"inputs": "é"},
        b"[1]",
        "top_k=2",
    )
    assert (second.body, second.headers) == (b"inputs\na\n", {"content-type": "text/csv", "accept": "text/csv"})
    assert (third.body, third.answer, third.event) == (b"\xff\xd8", None, events[2]["eventMetadata"]["eventId"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'\xef\xbb\xbf{"inputs": "a"}\r\n\r\n"b"'),
        ("a.jsonl.gz", gzip.compress(b'{"inputs": "a", "stream": true}\n{"inputs": "b"}\n', mtime=0)),
        ("a.json", b'[\n {"inputs": "a"},\n {"inputs": "b"}\n]\n'),
        ("a.jsonl", b'[\n {"inputs": "a"},\n {"inputs": "b"}\n]\n'),
        ("a.json", b'{"inputs": "a"}\n{"inputs": "b"}\n'),
        ("requests", b'{"inputs": "a"}\r{"inputs": "b"}\r'),
        ("a.txt", b"a\r\nb\r\n"),
        ("a.CSV", b"id;text\n1;a\n2;b\n"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_of_requests(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [json.loads(record.body) for record in read(tmp_path / name)] == [{"inputs": "a"}, {"inputs": "b"}]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.jsonl", b'{"captureData": {"endpointInput": {"da', "line 1.*not JSON"),
        ("a.jsonl", b'{"captureData": {}}', "endpointInput"),
        ("a.jsonl", as_lines([event(b"a", b"b", "a/b\r\nHost: other")]).encode(), "its content-type"),
        ("a.jsonl", '{"inputs": "a"}'.encode("utf-16"), "Save it as UTF-8"),
        ("a.json", b'[{"prefix": "s3://data/in/"}, "a.csv"]', "batch job's capture"),
        ("a.jsonl.gz", gzip.compress(b"{}" * 1000, mtime=0)[:20], "ended before"),
        ("a.docx", b"PK", "no JSON Lines"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named_and_costs_the_rest_nothing(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "b.txt").write_text("good")
    bad, good = read(tmp_path)
    assert re.search(words, f"{bad.name} {bad.fault}") and json.loads(good.body) == {"inputs": "good"}


def test_a_folder_has_the_files_that_transform_would_score(tmp_path):
    (tmp_path / "_day=1").mkdir()
    for name in ("_DSC0001.jpg", "_day=1/a.txt", "README.md", "Thumbs.db", "_SUCCESS", "report.html"):
        (tmp_path / name).write_text("good")
    assert [(record.place, record.fault) for record in read(tmp_path)] == [
        ("_DSC0001.jpg", None),
        ("_day=1/a.txt, row 1", None),
    ]


class Answering:
    """A target that answers with a function of the request."""

    name, precision = "ours", None

    def __init__(self, answer):
        self.answer = answer

    async def send(self, body, headers):
        answer = self.answer(json.loads(body))
        return answer if isinstance(answer, Reply) else Reply(200, json.dumps(answer).encode(), 0.01)


def replayed(folder, events, answer, meaning=FP32):
    records = Records(str(write_capture(folder, events, 1000)), Settings(), None)
    return uvloop.run(replay.Replay(Answering(answer), None, meaning, 4, None).run(records, lambda: None))


def test_ids_clocks_and_durations_are_left_out_and_the_rest_is_still_compared(tmp_path):
    def answer(request):
        about = {"request_id": uuid.uuid4().hex, "created": int(time.time()), "took_ms": time.perf_counter() % 1}
        return about | {"at": time.strftime("%Y-%m-%d %H:%M"), "score": request["inputs"]}

    old = {"request_id": "a", "created": 1_700_000_000, "took_ms": 31.5, "at": "2020-01-01 10:00", "score": 0.5}
    tally = replayed(tmp_path, [event({"inputs": score}, old) for score in (0.5, 0.5001, 0.6)], answer)
    assert tally.counts == {Outcome.SAME: 2, Outcome.DIFFERENT: 1} and len(tally.left_out) == 4
    assert "1 differ only in scores or vectors, and 0 in a label" in report.page(tally)
    assert tally.worst[0].summary == 'the field "score": 0.5 became 0.6' and tally.gaps.largest == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"label_id": 1}, lambda: {"label_id": time.perf_counter_ns()}),
        ({"label": "a"}, lambda: {"label": uuid.uuid4().hex[:8]}),
        ({"score": 2.0}, lambda: {"score": time.perf_counter() % 1}),
        ({"id": 7}, lambda: {"id": 8}),
        ({"timestamp": [0.0, 2.0]}, lambda: {"timestamp": [0.0, 3.0]}),
        ({"due": "2020-01-01 10:00"}, lambda: {"due": "2020-01-02 10:00"}),
        ({"generated_text": "a"}, lambda: {"generated_text": "b"}),
    ],
)
def test_an_answer_is_never_excused_as_incidental_or_sampled(tmp_path, old, new):
    assert replayed(tmp_path, [event({}, old)], lambda _: new()).counts == {Outcome.DIFFERENT: 1}


def test_sampled_texts_are_left_out_and_prove_nothing(tmp_path):
    def answer(request):
        return [{"generated_text": "b" if "parameters" in request else uuid.uuid4().hex[:9]}]

    requests = [{"inputs": "a"}, {"inputs": "a", "parameters": {"do_sample": True}}]
    tally = replayed(tmp_path, [event(request, [{"generated_text": "a"}]) for request in requests], answer)
    assert tally.counts == {Outcome.SAMPLED: 2} and not tally.has_passed
    assert re.search("model samples +2(?s:.*)No answers could be compared", "\n".join(report.lines(tally)))


def test_a_busy_target_is_asked_again_and_one_that_is_gone_ends_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "RETRY_SECONDS", (0, 0))
    busy = [Reply(503, b"busy", 0)]

    def answer(request):
        return Reply(0, b"refused", 0) if request["inputs"] == 2 else busy.pop() if busy else 1

    tally = replayed(tmp_path, [event({"inputs": number}, 1) for number in range(4)], answer)
    assert tally.counts == {Outcome.SAME: 2} and "line 3" in tally.stopped and not tally.has_passed


def test_memory_does_not_grow_with_the_records(tmp_path):
    def peak(count):
        events = [event({"inputs": number}, {"score": 2.0}) for number in range(count)]
        records = Records(str(write_capture(tmp_path / str(count), events, count)), Settings(), None)
        tracemalloc.start()
        tally = uvloop.run(
            replay.Replay(Answering(lambda _: {"score": 1.0}), None, FP32, 4, None).run(records, lambda: None)
        )
        most, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert tally.counts == {Outcome.DIFFERENT: count}
        return most

    assert peak(6000) < 1.3 * peak(600)


def test_captured_text_stays_text_in_the_report_and_the_terminal(tmp_path):
    attack = '</pre></summary></title><script>alert(1)</script><img src=x onerror="a">\x1b[2J\n\ud800'
    events = [event({"inputs": attack}, {attack: attack, "score": 0.1}, eventId=attack[:-1])]
    tally = replayed(tmp_path, events, lambda _: {attack: "b", "score": 0.1001})
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report.page(tally).encode().decode())
    assert "svg" in tags and not tags & {"script", "img"} and sum("<script>alert(1)" in text for text in texts) >= 3
    assert all(line.isprintable() for line in report.lines(tally))


SCRIPT = """
def load_fn(model_dir): pass
def predict_fn(data, model):
    if not data["inputs"]:
        raise ValueError("It is empty.")
    return {"label": data["inputs"].upper(), "score": SCORE, "version": SCORE}
"""


@pytest.mark.slow
def test_a_model_against_captures_a_server_and_another_model(tmp_path):
    new, old = (
        models.with_script(tmp_path / name, f"SCORE = {score}{SCRIPT}") for name, score in (("new", 0.5), ("old", 0.6))
    )
    events = [event({"inputs": text}, {"label": text.upper(), "score": 0.5001, "version": 0.5}) for text in "abcde"]
    assert run_cli("compare", new, write_capture(tmp_path / "good", events)).stdout.endswith(
        "5 of 5 answers agree (100%).\n"
    )
    events[3] = event({"inputs": "d"}, {"label": "E", "score": 0.5, "version": 0.5})
    events.append(event({"inputs": ""}, {}))
    result = run_cli("compare", new, write_capture(tmp_path / "bad", events), "--report", tmp_path / "report.html")
    assert result.returncode == 1 and "4 of 6 answers agree" in (tmp_path / "report.html").read_text()
    assert re.findall(r"^  (\S+) .*\n    (.*)", result.stdout, re.MULTILINE) == [
        (events[5]["eventMetadata"]["eventId"], "the status: 200 became 400: It is empty."),
        (events[3]["eventMetadata"]["eventId"], 'the field "label": "E" became "D"'),
    ]

    with Server(old, "--workers", 1) as server:
        assert "Add --against" in run_cli("compare", server.url, shutil.copy(__file__, tmp_path / "a.txt")).stderr
        result = run_cli("compare", server.url, tmp_path / "bad", "--against", new, "--ignore", "version")
        assert re.search(r"Different +5\nLeft out, as both refused them +1\n(?s:.*)New +\d.*\nOld +\d", result.stdout)
        assert run_cli("compare", new, tmp_path / "bad", "--against", server.url, "--tolerance", 0.2).returncode == 0


@pytest.mark.slow
def test_whether_int8_changes_the_answers(tmp_path):
    (tmp_path / "texts.txt").write_text("The soup was lovely.\nNever again.\nIt came a day late, but whole.\n")
    result = run_cli("compare", models.from_hub(models.EMBEDDINGS), tmp_path / "texts.txt", "--precision", "int8")
    assert result.returncode == 0 and re.search(r"int8\)\nOld: .*\(torch, fp32\)", result.stdout), result
    assert 0.98 < float(re.search(r"lowest cosine is (\S+)\. ", result.stdout)[1]) < 1
