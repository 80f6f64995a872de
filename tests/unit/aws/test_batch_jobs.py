import gzip
import itertools
import json

import boto3
import pytest

from sagemaker_hf_inference.aws import batch_inputs
from tests.support.accounts import KEY, VPC
from tests.support.fake_aws import ROLE, error
from tests.support.models import with_script

ECHO = """
def load_fn(model_dir): pass
def predict_fn(data, model):
    texts = data["inputs"]
    return [{"read": text} for text in texts] if isinstance(texts, list) else {"read": texts}
"""


@pytest.fixture
def echo(tmp_path):
    return with_script(tmp_path / "echo", ECHO)


@pytest.fixture
def transform(aws, cli, echo):
    def run(files, *flags, model=echo, instance_type="ml.m5.xlarge"):
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="data")
        for name, body in files.items():
            s3.put_object(Bucket="data", Key=f"in/{name}", Body=body)
        return cli("transform", model, "s3://data/in/", "--output", "s3://data/out/", "--role", ROLE,
                   "--image", "image:1", "--instance-type", instance_type, *flags)  # fmt: skip

    return run


@pytest.fixture
def score(aws, transform, echo, load):
    """Run a job, then send the first file to the real handler as SageMaker would, a line or two in each request."""

    def run(files, *flags):
        result = transform(files, *flags)
        assert result.exit_code == 0, result.output
        job, body = aws.last("CreateTransformJob"), next(iter(files.values()))
        variables = aws.last("CreateModel")["PrimaryContainer"]["Environment"] | job.get("Environment", {})
        service, reading = load(echo, SAGEMAKER_BATCH="true", **variables), job["TransformInput"]
        body = gzip.decompress(body) if reading["CompressionType"] == "Gzip" else body
        lines = body.splitlines(keepends=True) if reading["SplitType"] == "Line" else [body]
        assert max(map(len, lines)) <= job["MaxPayloadInMB"] * 10**6
        chunks = [b"".join(lines[start : start + 2]) for start in range(0, len(lines), 2)]
        answers = [
            service.send(chunk, reading["ContentType"], accept=job["TransformOutput"]["Accept"]) for chunk in chunks
        ]
        assert [answer.body for answer in answers if answer.status != 200] == []
        return [
            json.loads(line).get("prediction", json.loads(line)).get("read")
            for answer in answers
            for line in answer.body.splitlines()
        ]

    return run


def wide(columns):
    names = [f"column_number_{number}" for number in range(columns)]
    rows = [[*names, "text"], *([*["1"] * columns, text] for text in "abc")]
    return "".join(",".join(row) + "\n" for row in rows).encode()


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("a.txt", b'\xef\xbb\xbfinputs\r\n"So", she said\n{"inputs": 1}\n\n\nlast',
         ["inputs", '"So", she said', '{"inputs": 1}', None, None, "last"]),
        ("a.csv", b"\xef\xbb\xbfid;Text\r\n1;a\r\n2;b\r\n3;c\r\n", list("abc")),
        ("a.CSV", b"a\nb\nc\n", list("abc")),
        ("a.tsv", b"\ttext\tlabel\t\n0\ta\tx\t\n1\tb\ty\t\n2\tc\tz\t\n", list("abc")),
        ("a.jsonl", b'{"inputs": "a"}\n{"inputs": "b"}\n{"inputs": "c"}\n', list("abc")),
        ("a.csv", wide(100), list("abc")),
        ("a.csv", wide(5000), list("abc")),
        ("a.csv", b"text,notes\na,1\nb," + b"x" * 3_000_000 + b"\nc,2\n", list("abc")),
    ],
    ids=["text", "CSV", "no header", "pandas' index", "JSON Lines", "long header", "very long header", "long line"],
)  # fmt: skip
def test_each_line_gets_its_own_answer(score, name, body, expected, zipped):
    assert score({f"{name}.gz": gzip.compress(body)} if zipped else {name: body}) == expected


def test_an_encoding_and_a_column_are_passed_on(score):
    body = "n°,Résumé\n1,café\n2,thé\n3,eau\n".encode("cp1252")
    assert score({"a.csv": body}, "--encoding", "cp1252", "--column", "Résumé") == ["café", "thé", "eau"]


def test_a_text_file_can_still_be_one_document(score):
    assert score({"a.txt": b"one\ntwo\nthree\n"}, "--env", "SAGEMAKER_HF_TEXT_LINES=false") == ["one\ntwo\nthree\n"]


def test_short_lines_get_small_requests_and_reading_is_bounded(aws, transform, monkeypatch):
    monkeypatch.setattr(batch_inputs, "_MAX_BYTES_READ", 100_000)
    files = {"a.txt": b"short\n" * 100_000 + b"x" * 3_000_000}
    transform(files)
    assert aws.last("CreateTransformJob")["MaxPayloadInMB"] == 1
    aws.sagemaker.failure = "A record exceeds MaxPayloadInMB"
    assert "raise --max-payload" in transform(files, "--max-payload", 2).output
    assert aws.last("CreateTransformJob")["MaxPayloadInMB"] == 2


def test_a_file_of_one_long_line_is_not_read_whole_after_the_budget_is_spent(aws, transform, monkeypatch):
    monkeypatch.setattr(batch_inputs, "_MAX_BYTES_READ", 1)
    transform({"a.txt": b"short\n", "b.txt": b"x" * 5_000_000})
    assert aws.last("CreateTransformJob")["MaxPayloadInMB"] == 2


def test_a_long_header_is_read_whole_after_the_budget_is_spent(transform, monkeypatch):
    monkeypatch.setattr(batch_inputs, "_MAX_BYTES_READ", 1)
    body = b"text," + wide(5000).replace(b",text\n", b"\n")
    assert transform({"a.csv": body, "b.csv": body}).exit_code == 0
    other = body.replace(b"column_number_4999", b"another")
    assert "different headers" in transform({"a.csv": body, "b.csv": other}).output


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "nothing at"),
        ({"a.csv": b"id,text\n1,a\n", "b.csv": b"text,id\na,1\n"}, "different headers"),
        ({"a.csv": b"id,review\n1,a\n"}, "no known header"),
        ({"a.csv": b"text\na\n", "b.csv.gz": gzip.compress(b"text\na\n")}, "several kinds"),
        ({"a.txt": b"a\n", "b.jsonl": b"{}\n"}, "several kinds"),
        ({"a.csv.gz": b"text\na\n"}, "not a whole gzip file"),
        ({"a.txt": "a\n".encode("utf-16")}, "UTF-16"),
    ],
)
def test_input_that_would_be_misread_is_refused(aws, transform, files, words):
    result = transform(files)
    assert (result.exit_code, words in result.output, aws.changes) == (1, True, [])


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("s3://mine/model/", [], "S3 prefix"),
        ("an/id", ["--network-isolation"], "cannot be fetched"),
        ("an/id", ["--env", "SAGEMAKER_HF_API_KEY=k"], "Authorization"),
        ("an/id", ["--env", "A=" + "a" * 10241], "may have 10240"),
    ],
)
def test_a_job_that_cannot_work_is_refused(aws, transform, model, flags, words):
    assert words in transform({"a.txt": b"a\n"}, *flags, model=model).output and aws.changes == []


def test_a_local_file_takes_no_flag_of_a_job(cli, echo, request_file):
    assert "scored here" in cli("transform", echo, request_file, "--kms-key", KEY).output


@pytest.mark.parametrize(
    ("instance_type", "resources"),
    [
        ("ml.m5.xlarge", {"VolumeKmsKeyId": KEY}),
        ("ml.g4dn.xlarge", {"TransformAmiVersion": "al2-ami-sagemaker-batch-gpu-580"}),
    ],
)
def test_the_production_flags_reach_the_job(aws, transform, tmp_path, instance_type, resources):
    (tmp_path / "more.yaml").write_text("TransformJob:\n  MaxConcurrentTransforms: 3\n")
    transform(
        {"a.png": b"1", "b.jpg": b"2"}, "--subnet", "subnet-1", "--subnet", "subnet-2", "--security-group", "sg-1",
        "--network-isolation", "--kms-key", KEY, "--tag", "team=search", "--capture", "s3://audit/", "--instances", 3,
        "--override", tmp_path / "more.yaml", instance_type=instance_type,
    )  # fmt: skip
    job, model = aws.last("CreateTransformJob"), aws.last("CreateModel")
    assert (model["VpcConfig"], model["EnableNetworkIsolation"]) == (VPC, True)
    assert job["TransformResources"] == {"InstanceType": instance_type, "InstanceCount": 2} | resources
    assert job["DataCaptureConfig"] == {"DestinationS3Uri": "s3://audit/", "KmsKeyId": KEY}
    assert (job["TransformOutput"]["KmsKeyId"], job["MaxConcurrentTransforms"], job["BatchStrategy"]) == (
        KEY,
        3,
        "SingleRecord",
    )
    assert all({"Key": "team", "Value": "search"} in one["Tags"] for one in (job, model))


@pytest.mark.parametrize(("size", "payload", "at_once"), [(100, 1, 64), (7_500_000, 8, 12)])
def test_whole_files_are_sent_many_at_once(aws, transform, size, payload, at_once):
    assert transform({"0.jpg": b"a", "1.jpg": bytes(size)}).exit_code == 0
    job = aws.last("CreateTransformJob")
    assert (job["MaxPayloadInMB"], job["MaxConcurrentTransforms"]) == (payload, at_once)


def test_the_host_image_can_be_chosen(aws, transform):
    transform({"a.txt": b"a"}, "--ami-version", "al2-ami-sagemaker-batch-gpu-535", instance_type="ml.g5.xlarge")
    assert aws.last("CreateTransformJob")["TransformResources"]["TransformAmiVersion"].endswith("535")


@pytest.mark.parametrize("failure", [None, "The container did not pass the ping."])
def test_a_job_leaves_only_its_input_whatever_the_polls_do(aws, transform, failure):
    def throttle(operation):
        if operation == "DescribeTransformJob" and next(polls) % 10:
            raise error("ThrottlingException")

    aws.before, aws.sagemaker.failure, polls = throttle, failure, itertools.count(1)
    result = transform({"a.txt": b"a\n"})
    assert (result.exit_code, "scoring for transform-" in result.output) == ((1, True) if failure else (0, False))
    assert (aws.state()["models"], aws.state()["objects"]) == ({}, ["in/a.txt"])
    assert "StopTransformJob" not in aws.operations


def test_an_interrupt_stops_the_job(aws, transform):
    def interrupt(operation):
        if aws.operations[-2:] == ["CreateTransformJob", "DescribeTransformJob"]:
            raise KeyboardInterrupt

    aws.before = interrupt
    assert transform({"a.txt": b"a\n"}).exit_code
    assert ([job["TransformJobStatus"] for job in aws.sagemaker.jobs.values()], aws.state()["models"]) == (
        ["Stopped"],
        {},
    )


OUTPUT_FN = "def output_fn(prediction, accept): return __import__('json').dumps(prediction)"


@pytest.mark.parametrize("more", ["", OUTPUT_FN])
def test_each_answer_comes_with_its_row(aws, transform, load, tmp_path, more):
    assert transform({"a.csv": b"id,text\n1,a\n"}).exit_code == 0
    variables = aws.last("CreateModel")["PrimaryContainer"]["Environment"] | {"SAGEMAKER_BATCH": "true"}
    script = f"def load_fn(model_dir): return lambda inputs, **_: inputs\n{more}"
    service = load(with_script(tmp_path / "echo", script), **variables)

    def lines(body, content_type):
        return list(map(json.loads, service.send(body, content_type, accept="application/jsonlines").body.splitlines()))

    rows = [{"id": "2", "text": "b, c", "prediction": "b, c"}, {"id": "3", "text": "d", "prediction": "d"}]
    assert lines('2,"b, c"\n3,d\n', "text/csv") == rows
    assert lines('{"id": 4, "inputs": "e", "prediction": 1}\n\n"f"\n', "application/jsonlines") == [
        {"id": 4, "inputs": "e", "prediction": 1, "predicted_prediction": "e"},
        {"error": "The line is blank."},
        {"inputs": "f", "prediction": "f"},
    ]
