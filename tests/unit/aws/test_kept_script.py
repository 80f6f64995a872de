"""No update loses an endpoint's script unless it is told to."""

import io
import os
import tarfile
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import ReadTimeoutError
from botocore.response import StreamingBody

from sagemaker_hf_inference import AwsError, deploy
from tests.support.accounts import USUAL, their_endpoint
from tests.support.fake_aws import error, place

PLAIN = {"config.json": "{}", "model.safetensors": "weights"}
OLD, NEW = {"code/inference.py": "old", "code/helper.py": "old"}, {"code/inference.py": "new"}
FORMS = ["folder", "archive", "S3 archive", "S3 prefix"]
ASKS = r"has a script, and .* brings none.*--code DIR.*--unset code"


@pytest.fixture
def stored(aws, tmp_path):
    """Stores files as another tool would, and gives the MODEL for them."""
    s3, count = boto3.client("s3"), iter(range(100))
    s3.create_bucket(Bucket="mine")

    def store(files, form="folder", name=None):
        name, packed = name or f"model{next(count)}", io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for path, text in files.items():
                member = tarfile.TarInfo(f"./{path}")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        contents = {f"{name}/{path}": text.encode() for path, text in files.items()}
        if "archive" in form:
            contents = {(name := f"{name}.tar.gz"): packed.getvalue()}
        for path, body in contents.items():
            if "S3" in form:
                s3.put_object(Bucket="mine", Key=path, Body=body)
            else:
                (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / path).write_bytes(body)
        return f"s3://mine/{name}{'/' if 'prefix' in form else ''}" if "S3" in form else str(tmp_path / name)

    return store


@pytest.fixture
def code(stored):
    return f"{stored(NEW)}/code"


def environment(aws):
    return aws.live()[2]["PrimaryContainer"]["Environment"]


def assert_asks(aws, model, words=ASKS, **options):
    aws.calls.clear()
    with pytest.raises(AwsError, match=words):
        deploy(model, name="reviews", **options)
    assert aws.changes == []


@pytest.mark.parametrize("form", [*FORMS, "Hub id"])
def test_a_new_model_without_a_script_needs_one_of_the_two_flags(aws, stored, code, form):
    new, files = ("new/id", {}) if form == "Hub id" else (stored(PLAIN, form), PLAIN)
    deploy(stored(PLAIN | OLD), **USUAL)
    assert_asks(aws, new)
    assert_asks(aws, new, dry_run=True)
    deploy(new, name="reviews", code=code)
    assert (aws.files(), len([key for key in aws.state()["objects"] if "reviews" in key])) == (files | NEW, 1)
    if form != "Hub id":
        assert_asks(aws, new)
    deploy(new, name="reviews", unset=["code"])
    assert form == "S3 prefix" or aws.files() == files
    deploy(stored(PLAIN), name="reviews")


@pytest.mark.parametrize("form", FORMS)
def test_a_script_is_found_in_each_form_of_either_model(aws, stored, form):
    deploy(stored(PLAIN | OLD, form), **USUAL)
    assert_asks(aws, stored(PLAIN))
    deploy(stored(PLAIN | NEW, form), name="reviews")


@pytest.mark.parametrize("form", ["folder", "S3 archive"])
@pytest.mark.parametrize(
    ("files", "variables", "has_script"),
    [
        (PLAIN | {"inference.py": "old"}, {}, True),
        ({"._model": "", "model/config.json": "{}", "model/code/inference.py": "old"}, {}, True),
        (PLAIN | {"MAR-INF/MANIFEST.json": '{"model": {"handler": "mine.py"}}', "mine.py": "old"}, {}, True),
        (PLAIN | {"handler.py": "old"}, {"SAGEMAKER_PROGRAM": "handler.py"}, True),
        (PLAIN | {"src/inference.py": "old"}, {"SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/src"}, True),
        (PLAIN | {"examples/inference.py": "", "code/requirements.txt": ""}, {"SAGEMAKER_PROGRAM": ""}, False),
        # This script is in the image, so it stays with its variables.
        (PLAIN, {"SAGEMAKER_PROGRAM": "serve.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/program"}, False),
        (PLAIN, {"SAGEMAKER_HF_CODE": "/opt/program"}, False),
    ],
)
def test_a_script_is_found_wherever_the_container_would(aws, stored, form, files, variables, has_script):
    deploy(stored(files, form), **USUAL, env=variables)
    if has_script:
        assert_asks(aws, stored(PLAIN))
    deploy(stored(files if has_script else PLAIN, form), name="reviews")
    assert environment(aws) == variables


@pytest.mark.parametrize("form", FORMS)
def test_another_script_or_none_for_the_same_model(aws, stored, code, form):
    # What is left out of a folder is part of a model that someone has packed.
    files = PLAIN | ({} if form == "folder" else {".env": "A=b", "optimizer.pt": "state"})
    deploy(stored(files | OLD | {"inference.py": "older"}, form), **USUAL)
    theirs = [key for key in aws.state()["objects"] if "reviews" not in key]
    for options, script in [({"code": code}, NEW), ({"unset": ["code"]}, {}), ({"unset": ["code"]}, {})]:
        deploy(name="reviews", **options)
        assert aws.files() == files | script
        assert len(objects := aws.state()["objects"]) == len(theirs) + 1 and set(theirs) < set(objects)


@pytest.mark.parametrize("form", FORMS)
def test_unset_code_leaves_a_new_models_script_out_too(aws, stored, form):
    deploy(stored(PLAIN | OLD), **USUAL)
    deploy(stored(PLAIN | NEW, form), name="reviews", unset=["code"])
    assert aws.files() == PLAIN


def test_a_hub_model_keeps_its_script_through_revisions(aws, stored, code):
    deploy("an/id", **USUAL, code=f"{stored(OLD)}/code")
    deploy("an/id", name="reviews", revision="v2")
    assert aws.files() == OLD
    deploy(name="reviews", code=code)
    assert aws.files() == NEW
    deploy(name="reviews", unset=["code"])
    assert (aws.state()["objects"], environment(aws)) == ([], {"HF_MODEL_ID": "an/id", "HF_MODEL_REVISION": "v2"})


@pytest.mark.parametrize("way", ["--code", "--unset code", "--unset env:SAGEMAKER_PROGRAM"])
def test_the_variables_of_their_script_do_not_outlast_it(aws, stored, code, way):
    variables = {"SAGEMAKER_PROGRAM": "entry.py", "SAGEMAKER_HF_CODE": "/opt/ml/model/code", "A": "b"}
    their_endpoint(container={"ModelDataUrl": stored({"code/entry.py": ""}, "S3 archive"), "Environment": variables})
    new = stored(PLAIN | OLD)
    assert_asks(aws, new, ASKS + ".*--unset env:SAGEMAKER_PROGRAM")
    deploy(new, name="reviews", **({"code": code} if way == "--code" else {"unset": way.split()[1]}))
    assert aws.files() == PLAIN | {"--code": NEW, "--unset code": {}}.get(way, OLD)
    assert environment(aws).keys() == {"A"} | ({"SAGEMAKER_HF_CODE"} if "env:" in way else set())


def test_a_script_of_the_same_name_keeps_its_variable(aws, stored):
    deploy(stored(PLAIN | {"code/entry.py": "old"}), **USUAL, env={"SAGEMAKER_PROGRAM": "entry.py"})
    deploy(name="reviews", code=stored({"entry.py": "new"}))
    assert (aws.files(), environment(aws)) == (PLAIN | {"code/entry.py": "new"}, {"SAGEMAKER_PROGRAM": "entry.py"})


def test_an_archive_that_lies_beside_the_script_goes_in_once(aws, stored):
    deploy(
        stored(PLAIN, "archive", name="project/model"), **USUAL, code=stored({"inference.py": "new"}, name="project")
    )
    assert aws.files() == PLAIN | NEW


def test_a_folder_without_the_script_does_not_leave_the_old_one_in_service(aws, stored):
    deploy(model := stored(PLAIN | OLD), **USUAL)
    for source in (None, model):
        assert_asks(aws, source, r"must be the folder that holds inference\.py", code=stored({"infrence.py": ""}))


def test_a_dry_run_downloads_no_model_to_change_its_script(aws, stored, code, capsys):
    deploy(stored(PLAIN | OLD, "S3 archive"), **USUAL)
    boto3.client("s3").delete_object(Bucket="mine", Key=aws.state()["objects"][0])  # so a download would fail
    aws.calls.clear()
    deploy(name="reviews", code=code, dry_run=True)
    printed = capsys.readouterr().out
    assert aws.changes == [] and f"Script: from {code}" in printed and "packed again" in printed


def test_a_failed_change_of_script_is_taken_back(aws, stored, code):
    deploy(stored(PLAIN | OLD), **USUAL)
    before, aws.sagemaker.failure = aws.state(), "The script failed."
    with pytest.raises(AwsError, match="The script failed"):
        deploy(name="reviews", code=code)
    assert (aws.state(), aws.files()) == (before, PLAIN | OLD)


def test_a_new_script_under_network_isolation_needs_no_index(aws, stored):
    deploy(stored(PLAIN | OLD), **USUAL, network_isolation=True)
    assert_asks(aws, None, "pip cannot install", code=stored({"inference.py": "", "requirements.txt": "emoji"}))


def test_where_the_models_cannot_be_read_it_asks(aws, stored):
    def deny(operation):
        if operation == "GetObject":
            raise error("AccessDenied")

    deploy(stored(PLAIN | OLD, "S3 archive"), **USUAL)
    new, aws.before = stored(PLAIN | NEW, "S3 archive"), deny
    deploy(name="reviews", image="image:2")
    assert_asks(aws, new, "cannot be seen.*--unset code")
    assert_asks(aws, stored(PLAIN), "may have a script.*--code DIR.*--unset code")
    assert_asks(aws, None, "Give a MODEL without one", unset=["code"])
    deploy(new, name="reviews", unset=["code"])
    assert aws.files() == PLAIN | NEW
    deploy(stored(PLAIN | OLD), name="reviews")
    assert aws.files() == PLAIN | OLD


def test_the_weights_of_our_own_archive_are_not_read_in_search_of_a_script(aws, stored):
    Path(model := stored(PLAIN), "model.safetensors").write_bytes(os.urandom(2**20))
    deploy(model, **USUAL)
    bodies, handle = [], aws._pass_on
    aws._pass_on = lambda *call: bodies.append(reply := handle(*call)) or reply
    deploy(stored(PLAIN), name="reviews")
    (body,) = (reply["Body"] for reply in bodies if "Body" in reply)
    assert body._amount_read < 2**17


def test_many_models(aws, stored, code, tmp_path):
    stored(PLAIN | OLD, name="many/one")
    stored(PLAIN, "archive", name="many/two")
    many = str(tmp_path / "many")
    deploy(many, **USUAL, multi_model=True)
    deploy(many, name="reviews")
    deploy(many, name="reviews", code=code)
    assert aws.files("one.tar.gz") == aws.files("two.tar.gz") == PLAIN | NEW
    assert_asks(aws, many, r"\(two\.tar\.gz\) brings none")
    stored(PLAIN, "S3 archive", name="others/three")
    assert_asks(aws, "s3://mine/others", "package --code DIR.*--unset code")
    assert_asks(aws, stored(PLAIN), unset=["multi-model"])
    for options in ({"code": code}, {"unset": ["code"]}):
        assert_asks(aws, None, "Give a local folder of models", **options)
    deploy(many, name="reviews", unset=["code"])
    assert (aws.files("one.tar.gz"), aws.files("two.tar.gz")) == (PLAIN | OLD, PLAIN)
    stored(PLAIN | NEW, "S3 archive", name="others/three")
    deploy("s3://mine/others", name="reviews")
    assert place(aws.live()[2]["PrimaryContainer"]["ModelDataUrl"])["Key"] == "others/"


def test_a_download_that_breaks_off_does_not_pass_for_a_model_without_a_script(aws, stored, monkeypatch):
    def time_out(*_):
        raise ReadTimeoutError(endpoint_url="s3")

    deploy(stored(PLAIN | OLD), **USUAL)
    monkeypatch.setattr(StreamingBody, "readinto", time_out)
    assert_asks(aws, stored(PLAIN), "may have a script")
