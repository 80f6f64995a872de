"""Any bytes are read or refused. `python -m tests.fuzz` searches for longer, and what it has found is kept here."""

import gzip
import json
import resource
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sagemaker_hf_inference.codecs import http_body
from sagemaker_hf_inference.codecs.csv_writer import cell_text, write_csv
from sagemaker_hf_inference.codecs.media_types import MediaType
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import fetch
from tests.support import readers

FORM = MediaType.parse("multipart/form-data; boundary=b")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", readers.EXAMPLES, ids=lambda target: target.__name__)
@given(data=st.data())
def test_a_damaged_example_is_read_or_refused(target, data):
    body = data.draw(st.sampled_from(readers.EXAMPLES[target]))
    for _ in range(data.draw(st.integers(0, 3))):
        start, new = data.draw(st.integers(0, len(body))), data.draw(st.binary(max_size=3))
        body = body[:start] + new + body[start + data.draw(st.sampled_from([len(new), 0, 9])) :]
    readers.read_or_refuse(target, body)


def test_a_damaged_lzma_member_of_a_zip():
    archive = readers.EXAMPLES[readers.archives][3]
    with pytest.raises(StartupError, match="is refused"):
        readers.archives(archive[:60] + b"\xff" * 8 + archive[68:])


def test_a_zip_member_with_no_name():
    with pytest.raises(StartupError, match="is refused"):
        readers.archives(readers.EXAMPLES[readers.archives][1].replace(b"h.py", b"\0.py"))


@pytest.mark.parametrize("kind", ["gztar", "zip"])
def test_a_full_disk_is_not_blamed_on_the_archive(tmp_path, kind):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(bytes(2**23))
    packed, limits = shutil.make_archive(str(folder), kind, folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(StartupError, match="Make room in TMPDIR") as refusal:
            fetch(packed, Settings(), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert refusal.value.status == 507


def test_an_npy_header_with_keys_of_two_types():
    with pytest.raises(InferenceError, match="NPY"):
        readers.arrays(readers.EXAMPLES[readers.arrays][0].replace(b" 'shape'", b"b'shape'"))


@pytest.mark.parametrize(
    ("body", "content_type", "words"),
    [
        (b"1" * 5000, "application/json", "digits"),
        (b"[" + b"[]," * 600 + b"1]", "application/json", "MAX_VALUES"),
        (b"[1,1,1]\n" * 400, "application/jsonlines", "MAX_VALUES"),
        (b"1\n" * 501, "application/jsonlines", "MAX_INPUTS"),
        (b"\n" * 5000, "text/csv", "MAX_INPUTS"),
        (b"text" + b"," * 2000, "text/csv", "MAX_VALUES"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_of_too_many_parts_is_refused_before_it_is_parsed(body, content_type, words):
    with pytest.raises(InferenceError, match=words):
        readers.echo(body, content_type, Settings(max_values=1000, max_inputs=500))


def test_brackets_and_commas_in_texts_do_not_count():
    value = {"inputs": ['[{,\\"' * 2000]}
    assert readers.echo(json.dumps(value).encode(), "application/json", Settings(max_values=5)) == [value]


def test_gzip_members_are_joined_and_counted():
    data = b"".join(gzip.compress(b"%d," % number * (number % 3)) for number in range(3000))
    assert http_body.expand(data, 10**6, Settings()) == gzip.decompress(data)
    assert http_body.expand(data, 1000, Settings()) is None
    with pytest.raises(InferenceError, match="MAX_INPUTS"):
        http_body.expand(data, 10**6, Settings(max_inputs=2999))


def test_a_forms_fields():
    body = readers.EXAMPLES[readers.forms][-1]
    with pytest.raises(InferenceError, match="Write it with CRLF line ends"):
        http_body.read_multipart(body.replace(b"\r\n", b"\n"), FORM, Settings())
    with pytest.raises(InferenceError, match="a name twice"):
        http_body.read_multipart(body.replace(b'name="b"', b'name="a"'), FORM, Settings())
    fields = http_body.read_multipart(body, FORM, Settings())
    assert fields == {"a": http_body.Field(b"YQ==", "text/plain"), "b": http_body.Field(b"a", "")}


def test_the_values_of_a_name_that_ends_in_brackets_are_joined():
    body = readers.EXAMPLES[readers.forms][-1].replace(b'name="a"', b'name="a[]"').replace(b'name="b"', b'name="a[]"')
    assert http_body.read_multipart(body, FORM, Settings())["a[]"].content == b"YQ==,a"


def test_a_form_that_is_cut_short_or_has_too_many_fields():
    body = readers.EXAMPLES[readers.forms][-1]
    with pytest.raises(InferenceError, match="cut short"):
        http_body.read_multipart(body[:-10], FORM, Settings())
    with pytest.raises(InferenceError, match="MAX_FORM_FIELDS"):
        http_body.read_multipart(body, FORM, Settings(max_form_fields=1))


def test_a_long_url_encoded_field():
    assert http_body.read_url_encoded(b"a" + b"%C3%A9+" * 30_000) == b"a" + "é ".encode() * 30_000


def test_a_csv_answer_is_not_much_larger_than_its_prediction():
    with pytest.raises(InferenceError, match="MMS_MAX_RESPONSE_SIZE"):
        write_csv([{str(number): 1} for number in range(50_000)], Settings())


@pytest.mark.parametrize(("text", "is_number"), [("-1.5e3", True), ("+1,", True), ("-.5", True), ("-1.2.3", False)])
def test_only_a_number_may_start_as_a_formula(text, is_number):
    assert cell_text(text, escape_formulas=True) == (text if is_number else "'" + text)
