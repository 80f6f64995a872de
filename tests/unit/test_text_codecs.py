"""Properties of the CSV and JSON Lines readers, and of content negotiation."""

import csv
import io
import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sagemaker_hf_inference.codecs.decoding import content_type_of, decode
from sagemaker_hf_inference.codecs.media_types import MediaType, first_choice, negotiate
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings

texts = st.text("ab é語😀,;\t\"'\n=\u2028", min_size=1, max_size=12).filter(lambda text: text == text.strip())
line_ends = st.sampled_from(["\n", "\r\n", "\r"])
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
values = st.recursive(
    st.none() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)
OFFERED = ("application/json", "application/jsonlines", "text/csv")


def read(body, content_type, **settings):
    return [read() for read in decode(body, content_type_of(content_type, body), Settings(**settings)).readers]


def read_text(text, encoding, content_type, **settings):
    """UTF-8 needs no name, with a byte-order mark or without."""
    return read(text.encode(encoding), content_type + "; charset=utf-16" * (encoding == "utf-16"), **settings)


@given(
    rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    name=st.sampled_from(["inputs", "Text", " SENTENCE "]),
    title=st.sampled_from(["", "Reviews of March"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    encoding=encodings,
    has_notes=st.booleans(),
)
def test_a_written_csv_is_read_back(rows, delimiter, name, title, quoting, line_end, encoding, has_notes):
    file = io.StringIO()
    table = [["note", name], *rows] if has_notes else [[name], *([text] for _, text in rows)]
    above = [[title], []] if title and has_notes else []
    csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=line_end).writerows([*above, *table, []])
    assert read_text(file.getvalue(), encoding, "text/csv") == [{"inputs": [text for _, text in rows]}]


@given(st.lists(texts.filter(lambda text: "\n" not in text) | st.just(""), min_size=1, max_size=6))
def test_a_batch_job_reads_one_input_for_each_line(lines):
    file = io.StringIO()
    csv.writer(file).writerows([line] if line else [] for line in lines)
    assert read(file.getvalue().encode(), "text/csv", batch_job=True, csv_header="inputs") == [{"inputs": lines}]


@given(st.lists(values, min_size=2, max_size=5), line_ends, encodings, st.sampled_from(OFFERED[:2]), st.booleans())
def test_json_lines_are_read_back(records, line_end, encoding, content_type, has_blanks):
    records = [{"inputs": record} for record in records]
    text = (line_end * (1 + has_blanks)).join(json.dumps(record, ensure_ascii=False) for record in records)
    assert read_text(text, encoding, content_type) == records


@given(st.lists(texts.filter(lambda text: "\n" not in text), min_size=1, max_size=5), line_ends, encodings)
def test_text_is_one_input_or_one_for_each_line(lines, line_end, encoding):
    text = line_end.join(lines)
    assert read_text(text, encoding, "text/plain") == [{"inputs": text}]
    assert read_text(text, encoding, "text/plain", text_lines=True) == [{"inputs": line} for line in lines]


@given(values, encodings)
def test_indented_json_is_one_record(value, encoding):
    assert read_text(json.dumps({"inputs": value}, indent=2), encoding, "application/json") == [{"inputs": value}]


@given(
    st.binary(max_size=40) | st.text('{}[]":,;\t\r\ninputs\\1', max_size=40).map(str.encode), st.sampled_from(OFFERED)
)
def test_any_bytes_are_read_or_refused(body, content_type):
    try:
        assert read(body, content_type)
    except InferenceError as error:
        assert error.status == 400


@given(
    st.permutations([*OFFERED, "application/xml"]),
    st.lists(st.integers(0, 1000), min_size=4, max_size=4, unique=True),
    st.booleans(),
)
def test_the_heaviest_offered_type_wins(types, weights, shouts):
    accept = " , ".join(f"{name}; q={weight / 1000}" for name, weight in zip(types, weights, strict=True))
    best = max(OFFERED, key=lambda name: weights[types.index(name)])
    assert negotiate(accept.upper() if shouts else accept, OFFERED).kind == best


@given(st.sets(st.sampled_from(OFFERED)))
def test_a_wildcard_never_gives_a_type_that_was_ruled_out(unwanted):
    assume(len(unwanted) < len(OFFERED))
    accept = ",".join(["*/*", *(f"{name};q=0" for name in unwanted)])
    assert negotiate(accept, OFFERED).kind == next(name for name in OFFERED if name not in unwanted)


def test_a_refusal_lists_what_would_work():
    with pytest.raises(InferenceError, match="text/csv") as refusal:
        negotiate("application/xml", OFFERED)
    assert refusal.value.status == 406


def test_a_code_fence_is_not_taken_for_data():
    with pytest.raises(InferenceError, match="code fence"):
        read(b"```csv\ninputs\nhello\n```\n", "text/csv")


@pytest.mark.parametrize(
    ("encoding", "wrong", "right"),
    [
        ("utf-16", "", "; charset=utf-16"),
        ("utf-16-le", "", "; charset=utf-16"),
        ("cp1252", "", "; charset=cp1252"),
        ("utf-8-sig", "; charset=iso-8859-1", ""),
        ("utf-8-sig", "; charset=cp1252", '; Charset="UTF-8"'),
    ],
)
def test_text_in_another_charset_is_refused_until_that_is_named(encoding, wrong, right):
    body = "text\né\n".encode(encoding)
    with pytest.raises(InferenceError, match=r"name the charset in the Content-Type|Leave out the charset"):
        read(body, "text/csv" + wrong)
    assert read(body, "text/csv" + right) == [{"inputs": ["é"]}]


@pytest.mark.parametrize(
    ("encoding", "named"), [("utf-16-le", "utf-16le"), ("utf-16-le", "utf-16be"), ("utf-32-be", "utf-32be")]
)
def test_a_byte_order_mark_is_followed_and_dropped(encoding, named):
    assert read("\ufeffé".encode(encoding), f"text/plain; charset={named}") == [{"inputs": "é"}]


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("text/csv, application/json", "text/csv"),
        ("*/*, application/x-ndjson", "application/x-ndjson"),
        ("text/*, */*", "text/csv"),
        ("text/html, image/gif, *; q=.2", "application/json"),
        ('json, application/json; a="b,c"; q=0.1, text/csv; q=0.2', "text/csv"),
        ('a/"b,c", "d,e"/f, text/csv', "text/csv"),
        ("", "application/json"),
    ],
)
def test_the_clients_order_and_spelling_count(accept, expected):
    assert negotiate(accept, OFFERED).name == expected


def test_a_hook_gets_and_gives_parameters_as_they_were_sent():
    assert MediaType.parse("Multipart/Mixed; Charset=utf-8; boundary=A=b").without("charset") == (
        "multipart/mixed; boundary=A=b"
    )
    assert first_choice('*/*, a/b;q=0.1, video/mp4; codecs="a, b"; q=0.5', "") == 'video/mp4; codecs="a, b"'
