"""A job's files: every row gets its answer, no job takes in another's, and the advice of each refusal works."""

import shlex

import boto3
import pytest

from tests.support.fake_aws import ROLE
from tests.unit.aws.test_batch_jobs import echo, score, transform  # noqa: F401  (fixtures)

# ruff: noqa: F811

JOB = ["--role", ROLE, "--image", "image:1", "--instance-type", "ml.m5.xlarge"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"id,text\n1,a\nid,text\n2,b\n", ["a", "text", "b"]),
        (b"a\nb\nText", ["a", "b", "Text"]),
        (b'text\n"two\nlines"\nb\n', ["two\nlines", "b"]),
        (b'id,text\n1,"two\nlines"\n2,b\n', ["two\nlines", "b"]),
        (b"id,text,channel\n1,a,web\nn2,b,text\n3,c,web\n", ["a", "b", "c"]),
    ],
)
def test_no_row_is_lost_or_cut_where_a_part_of_the_file_would_start(score, body, expected):
    assert score({"a.csv": body}) == expected


def test_a_quote_inside_a_cell_does_not_keep_a_file_from_being_split(aws, score):
    assert score({"a.csv": b'id,text\n1,a 12" disc\n2,"b"\n'}) == ['a 12" disc', "b"]
    assert aws.last("CreateTransformJob")["TransformInput"]["SplitType"] == "Line"


@pytest.mark.parametrize(
    ("body", "flags", "advice", "mended", "followed"),
    [
        ("id,note\n1,é\n".encode(), [], "--column picks another", None, ["--column", "note"]),
        ("1,é\n".encode(), [], "in --env SAGEMAKER_HF_CSV_HEADER=", None, ["--env", "SAGEMAKER_HF_CSV_HEADER=id,text"]),
        ("text\né\n".encode(), ["--column", "note"], "no column 'note'", None, ["--column", "text"]),
        ("text\né\n".encode("cp1252"), [], "name its encoding in --encoding", None, ["--encoding", "cp1252"]),
        ("text\né\n".encode("cp1252"), ["--encoding", "x"], "one such as cp1252", None, ["--encoding", "cp1252"]),
        ("text\né\n".encode("utf-8-sig"), ["--encoding", "cp1252"], "Leave out --encoding", None, []),
        ("March\nid,text\n1,é\n".encode(), [], "Remove the lines above it", "id,text\n1,é\n".encode(), []),
        ("sep=;\nid;text\n1;é\n".encode(), [], "Remove the lines above it", "id;text\n1;é\n".encode(), []),
        ("text\né\n".encode(), ["--resume"], "Leave them out", None, []),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_advice_on_a_jobs_file(aws, transform, score, body, flags, advice, mended, followed):
    assert (advice in transform({"a.csv": body}, *flags).output, aws.changes) == (True, [])
    assert score({"a.csv": mended or body}, *followed) == ["é"]


@pytest.mark.parametrize(
    ("source", "flags", "advice"),
    [
        ("s3://data/in/", "--output s3://data/in", "Give --output a prefix that starts otherwise"),
        ("s3://data/in/", "--output s3://data/in/scored/", "Give --output a prefix that starts otherwise"),
        ("s3://data/in", "--output s3://data/in-scored/", "Give --output a prefix that starts otherwise"),
        ("s3://data/in/", "--output s3://data/out/ --capture s3://data/in/seen", "Give --capture a prefix"),
        ("s3://data/", "--output s3://other/ --bucket data", "Give the files a prefix of their own"),
    ],
)
def test_a_job_writes_nothing_where_its_input_is(aws, cli, transform, echo, source, flags, advice):
    assert transform({"a.csv": b"text\na\n"}, "--bucket", "data").exit_code == 0
    before = list(aws.changes)
    assert advice in cli("transform", echo, source, *flags.split(), *JOB).output
    assert aws.changes == before


def test_a_later_file_may_lack_a_header_but_not_have_another(transform):
    assert transform({"a.csv": b"id,text,channel\n1,a,web\n", "b.csv": b"2,b,web\n"}).exit_code == 0
    assert "different headers" in transform({"b.csv": b"id,channel,message\n2,web,b\n"}).output


def test_a_job_does_not_take_in_earlier_answers(aws, transform):
    assert "an earlier job's answers. Move" in transform({"a.jsonl": b"{}\n", "a.jsonl.out": b"{}\n"}).output
    boto3.client("s3").delete_object(Bucket="data", Key="in/a.jsonl.out")
    assert transform({}).exit_code == 0


def test_advice_after_a_failed_job_suits_a_job(aws, transform):
    aws.sagemaker.failure = "A record exceeds MaxPayloadInMB"
    assert "100 MB, split it" in transform({"a.txt": b"a\n"}, "--max-payload", 100).output
    aws.sagemaker.failure = 'Shorten it, or set "truncation": true to drop the rest.'
    assert "--env NAME=VALUE, and parameters as JSON in SAGEMAKER_HF_PARAMETERS" in transform({}).output
    transform({}, "--env", 'SAGEMAKER_HF_PARAMETERS={"truncation": true}')
    assert (
        aws.last("CreateModel")["PrimaryContainer"]["Environment"]["SAGEMAKER_HF_PARAMETERS"] == '{"truncation": true}'
    )


def test_the_command_that_package_prints_next_works(aws, cli, echo, tmp_path):
    printed = cli("package", echo, "--no-check", "--output", tmp_path / "my model.tar.gz").stdout.splitlines()[-1]
    result = cli(*shlex.split(printed.replace("ROLE", ROLE))[1:])
    assert (result.exit_code, "my model.tar.gz" in result.output) == (0, True)
