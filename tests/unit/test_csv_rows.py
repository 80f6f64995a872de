"""Every row of a table gets its answer, in its place, or the table is refused: on the server and in `transform`."""

import contextlib
import csv
import io
import json

import openpyxl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sagemaker_hf_inference.codecs.csv_reader import read_csv
from sagemaker_hf_inference.codecs.samples import read_samples
from sagemaker_hf_inference.codecs.tables import Reading, TableFile
from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from tests.support.models import with_script

MESSAGES = [f"message {number}" for number in range(1, 31)]
CHANNELS = "id,message,channel\n" + "".join(
    f"n{number},{message},{'text' if number == 20 else 'web'}\n" for number, message in enumerate(MESSAGES, 1)
)
REFUSED = (InferenceError, StartupError)


def in_file(path, settings):
    return [row.request["inputs"] for row in TableFile(path, settings, Reading()).rows()]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def server(text, **settings):
        return read_csv(text, Settings(**settings))[1]

    def file(text, **settings):
        (folder / "in.csv").write_bytes(text.encode())
        return in_file(folder / "in.csv", Settings(**settings))

    def sheet(text, **settings):
        book = openpyxl.Workbook()
        for row in csv.reader(io.StringIO(text)):
            book.active.append([cell or None for cell in row])
        book.save(folder / "in.xlsx")
        return in_file(folder / "in.xlsx", Settings(**settings))

    def samples(text, **settings):
        (folder / "in.csv").write_bytes(text.encode())
        return [sample["inputs"] for sample in read_samples(folder / "in.csv", Settings(**settings))]

    return {read.__name__: read for read in (server, file, sheet, samples)}


@pytest.fixture(params=["server", "file"])
def read(request, readers):
    return readers[request.param]


@pytest.mark.parametrize("place", ["server", "file", "sheet", "samples"])
def test_a_row_with_a_columns_name_in_it_is_no_header(readers, place):
    with pytest.raises(REFUSED, match="no known header, and line 1 has 3 columns: 'id', 'message', 'channel'"):
        readers[place](CHANNELS)
    assert readers[place](CHANNELS, csv_column="message") == MESSAGES


@pytest.mark.parametrize("place", ["server", "file", "sheet"])
@pytest.mark.parametrize(
    "text",
    [
        "id,message,channel\n\na,hi,text\nb,yo,web\n",
        "id,message,channel\na,text,text\nb,yo,web\n",
        "#,message,channel\na,hi,text\nb,yo,web\n",
        "message,channel\nhi,\nyo,text\nho,web\n",
        ",message\na,text\nb,yo\n",
        "message,channel\na,hi,text\nb,yo,web\n",
        "message,\nhi,\ntext,urgent\nyo,\nho,\n",
        "hi,\nyo,\nho,\ntext,good\nha,bad\n",
        "1,hi,text\n2,yo,web\n",
        "2024-01-05,text\n2024-01-06,yo\n",
        "1,hi,\n,,\n2,yo,text\n3,ho,web\n",
        "Great\ntext, please\nAwful\nFine\n",
        "kind,part\nquestion,context\nanswer,title\n",
        "good\nbad\ninputs\nfine\n",
        "March\n\ntext\ngood\n",
        "# Exported: today\ntext\ngood\n",
    ],
)
def test_what_could_be_a_row_is_never_dropped_as_a_title(readers, place, text):
    with pytest.raises(REFUSED, match=r"no known header|not clear where"):
        readers[place](text)


@pytest.mark.parametrize("place", ["server", "file", "sheet"])
@pytest.mark.parametrize(
    "text",
    [
        "March\nid,text\n1,a\n2,b\n",
        "March,\n,\nid,text\n1,a\n2,b\n",
        "Shop\nReviews\nMarch\nDraft\nid,text\n1,a\n2,b\n",
        "March,\ntext,label\na,x\nb,y\n",
        "March,\n,\ntext,note\na,\nb,\n",
        "Reviews, March\n\nid,text,lang\n1,a,en\n2,b,de\n",
        "Exported:,today,\nBy:,us,\n,,\nid,text,lang\n1,a,en\n2,b,de\n",
        "# Exported: today\n# Source: shop\n# Rows: 2\nid,text\n1,a\n2,b\n",
        ",March,\n,id,text\n,1,a\n,2,b\n",
        "March\n\n,text\n0,a\n1,b\n",
        '"Best" of March\n\nid,text\n1,a\n2,b\n',
        "\n\ntext,2023,2024\na,1,2\n,,\nb,3,4\n",
    ],
)
def test_a_title_is_passed_over(readers, place, text):
    assert readers[place](text) == ["a", "b"]


@pytest.mark.parametrize(
    "text",
    [
        '"March\n\nid,text\n1,a\n2,b\n',
        '"March\r\nid;text\r\n1;"a"\r\n2;"b"\r\n',
        'Shop\n"March\n\n"id","text","note"\n"1","a","two\nlines"\n"2","b",""\n',
        '"Reviews of\nMarch"\n\nid,text\n1,a\n2,b\n',
    ],
)
def test_a_quote_that_a_title_never_closes_takes_in_no_rows(read, text):
    assert read(text) == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,text\n1,a\nid,text\n2,b\n", ["a", "text", "b"]),
        ("inputs\ninputs\n", ["inputs"]),
        ("good\ntext\nbad\n", ["good", "text", "bad"]),
        ('text\na\n""\nb\n\n', ["a", "", "b"]),
        ("id,text\n1,\n2,b\n", ["", "b"]),
        ('text\n"Great film\nbad\n"two\nlines"\n', ['"Great film', "bad", "two\nlines"]),
        ('"Great film\nbad\n"two, or\nthree, lines"\n', ['"Great film', "bad", "two, or\nthree, lines"]),
        ('text\n "a\nb"\n', [' "a', 'b"']),
        ('id, text, lang\n1, "a\nb", en\n', ["a\nb"]),
        ("sep=:\nid:text\n1:a, b\n", ["a, b"]),
        ("sep=,\na\nb\n", ["a", "b"]),
        ('id,text\r\r\n1,"a\r\r\nb"\r\r\n2,c\r\r\n', ["a\r\nb", "c"]),
        ("good\nbad;text;worse\nfine\n", ["good", "bad;text;worse", "fine"]),
    ],
)
def test_rows_keep_their_places(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('id,text\n1, "Great\n2,it is 12"\n', "Line 2 of the CSV has a stray quote"),
        ('id,text\n1,a\n2,"Great\n3,b\n', "Line 3 of the CSV has a stray quote"),
        ('"text\n(raw)";id\na;1\nb;2\n', "no known header"),
        ('"Great,1\nbad,0\nfine,1\n', "no known header"),
        ('"March\n\ntext\ngood\n', "not clear where"),
        ("id\tmessage\n1\thi, text, you\n2\ta, b, c\n", "no known header"),
        ("id,message\n1,a;text;b\n2,c;d;e\n", "no known header"),
    ],
)
def test_rows_that_would_be_joined_or_parted_wrongly_are_refused(read, text, words):
    with pytest.raises(REFUSED, match=words):
        read(text)


def test_a_cell_of_several_lines_stays_whole_far_into_a_file(read):
    texts = ['he said, "hi', *(f"part {number}\nand its end" for number in range(3000))]
    assert read(f"text\n{texts[0]}\n" + "".join(f'"{text}"\n' for text in texts[1:])) == texts


def test_a_first_row_under_a_supplied_header_is_not_taken_for_another(read):
    supplied = {"csv_header": "id,text,channel"}
    assert read("1,hi,text\n2,yo,web\n", **supplied) == ["hi", "yo"]
    for own in ["id,text,channel\n1,hi,web\n", "channel,id,text\nweb,1,hi\n", "text\nhi\n"]:
        assert read(own, **supplied) == ["hi"]
    with pytest.raises(REFUSED, match="could be its header, or a row"):
        read("a,hi,text\nb,yo,web\n", **supplied)


CELLS = st.sampled_from(["text", "Inputs", "sentence", "question", "context", "message", "7", "#", "", ""]) | st.text(
    'a,;\t"\n', min_size=1, max_size=4
).map(lambda text: f"x{text}y")


@given(
    names=st.permutations(["id", "channel"]),
    name=st.sampled_from(["text", "message"]),
    place=st.integers(0, 2),
    width=st.integers(1, 3),
    rows=st.lists(st.lists(CELLS, min_size=3, max_size=3) | st.just([]), min_size=1, max_size=8),
    title=st.sampled_from([[], [["March"]], [["March"], []]]),
    delimiter=st.sampled_from(",;\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_is_read_whole_or_refused(
    readers, names, name, place, width, rows, title, delimiter, line_end, quoting
):
    header, rows = names[: width - 1], [row[:width] for row in rows]
    header.insert(place := min(place, width - 1), name)
    filled = [row for row in rows if any(row) or len(row) == 1]
    assume(filled)
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerows([*(title if width > 1 else []), header, *rows])
    text, expected = file.getvalue(), [row[place] for row in filled]
    for read in (readers["server"], readers["file"]):
        with contextlib.suppress(REFUSED) if title and width > 1 else contextlib.nullcontext():
            assert read(text, csv_column=name) == expected
        with contextlib.suppress(REFUSED):
            # One column with no known name has no header, so its first line is a text too.
            assert read(text) == (expected if name == "text" or width > 1 else [name, *expected])


def test_a_csv_answer_has_a_row_for_each_row(load, tmp_path):
    script = """
        def names_in(text): return [{"name": word} for word in text.split() if word.istitle()]
        def load_fn(model_dir): return lambda texts: list(map(names_in, texts))
    """
    answer = load(with_script(tmp_path, script)).send("text\nnobody\nAda met Bo\nCy\n", "text/csv", accept="text/csv")
    nobody, two, one = csv.DictReader(io.StringIO(answer.body.decode()))
    assert (nobody["prediction"], one["name"]) == ("[]", "Cy")
    assert json.loads(two["prediction"]) == [{"name": "Ada"}, {"name": "Bo"}]


@pytest.mark.parametrize("named", ["utf-16", "utf-16-le", "UTF-16BE"])
def test_a_files_byte_order_mark_is_no_part_of_its_first_text(tmp_path, named):
    (tmp_path / "in.txt").write_text("a\nb\n", "utf-16")
    rows = TableFile(tmp_path / "in.txt", Settings(), Reading(named)).rows()
    assert [row.request["inputs"] for row in rows] == ["a", "b"]
