"""Each message that names a flag or a variable is provoked, and each way that it gives is followed and works.

Those about an endpoint's script are in test_kept_script.py.
"""

import json
import re
import shlex
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import boto3
import pytest
from moto.logs.models import logs_backends

from sagemaker_hf_inference import AwsError, deploy
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import requirements
from sagemaker_hf_inference.models.source import fetch
from tests.support.accounts import ALARM, KEY, USUAL, their_endpoint
from tests.support.fake_aws import NUMBER, ROLE, error

UPDATE = "deploy --name reviews"
WHO = f"--role {ROLE} --image image:1"
BARE = f"{UPDATE} an/id {WHO}"
CPU, GPU = "--instance-type ml.m5.large", "--instance-type ml.g5.xlarge"
NEW, SERVERLESS = f"{BARE} {CPU}", f"{BARE} --serverless"
MANY = f"{UPDATE} s3://data/models/ {WHO} --multi-model"
FIRST, SECOND = f"{NEW} --component a", f"{UPDATE} an/id --image image:1 --component b"
ADAPTER = f"{UPDATE} adapter --component one --adapter-of a"
VPC = "--subnet subnet-1 --security-group sg-1"
UNGUARDED = "--unset alarm --unset canary"
JOB = f"transform an/id {WHO} {CPU} --output s3://data/out"

FILES = {
    "request.json": "{}",
    "model/config.json": "{}",
    "many/one/config.json": "{}",
    "adapter/adapter_config.json": '{"peft_type": "LORA"}',
    "adapter/adapter_model.safetensors": "weights",
    "number.yaml": "Model: {PrimaryContainer: {Environment: {A: 1}}}",
    "text.yaml": "Model: {PrimaryContainer: {Environment: {A: '1'}}}",
    "top.yaml": "KmsKeyId: key",
    "provisioned.yaml": "EndpointConfig: {ProductionVariants: [{ServerlessConfig: {ProvisionedConcurrency: 4}}]}",
}
OBJECTS = {"a.csv": "text\nGood\n"}


def firing(aws):
    boto3.client("cloudwatch").set_alarm_state(AlarmName="theirs", StateValue="ALARM", StateReason="test")


def alarm_deleted(aws):
    boto3.client("cloudwatch").delete_alarms(AlarmNames=["sagemaker-hf/reviews/errors"])


def with_a_key(aws):
    their_endpoint(container={"Environment": {"SAGEMAKER_HF_API_KEY": "k"}})


def failed(aws):
    aws.sagemaker.endpoints["reviews"]["EndpointStatus"] = "Failed"


def component_failed(aws):
    aws.sagemaker.components["a"]["InferenceComponentStatus"] = "Failed"


# What is there first, the command, words of its error, and the commands that follow the advice.
CASES = [
    ([], f"{UPDATE} --image image:1 {CPU}", "give MODEL and --role to create it", [NEW]),
    ([NEW], f"{UPDATE} --region eu-west-1", "Check the name and --region", [f"{UPDATE} --region us-east-1"]),
    ([NEW], "status reviews --region eu-west-1", "and --region", ["status reviews --region us-east-1"]),
    ([NEW], "logs reviews --region eu-west-1", "and --region", ["logs reviews --region us-east-1"]),
    ([NEW], "delete reviews --region eu-west-1", "and --region", ["delete reviews --region us-east-1"]),
    ([NEW], f"{UPDATE} ''", "MODEL is empty", [UPDATE]),
    ([NEW], f"{UPDATE} --unset Model.PrimaryContainer", "without MODEL",
     [f"{UPDATE} an/id --unset Model.PrimaryContainer --image image:1"]),
    ([NEW, failed], UPDATE, "Delete it first", [f"delete reviews; {NEW}"]),
    ([], f"{NEW} --role Absent", "Give the name or ARN of a role", [f"{NEW} --role Hosting"]),
    ([], f"{NEW} --env A", "NAME=VALUE", [f"{NEW} --env A=b"]),
    ([], f"{NEW} --tag aws:a=b", "Give it another name", [f"{NEW} --tag a=b"]),
    ([], f"{NEW} --capture audit", "must be an s3:// prefix", [f"{NEW} --capture s3://audit"]),
    ([], f"{NEW} --async-output out", "must be an s3:// prefix", [f"{NEW} --async-output s3://out"]),
    *(([f"{NEW} {flag} s3://data/model/out"], f"{UPDATE} s3://data/model/", f"Give {flag} a place outside",
       [f"{UPDATE} s3://data/model/ {flag} s3://data/model-out"]) for flag in ("--capture", "--async-output")),
    ([], f"{NEW} --subnet subnet-1", "both --subnet and --security-group", [f"{NEW} {VPC}"]),
    ([], f"{NEW} --override number.yaml", "Put quotes around numbers", [f"{NEW} --override text.yaml"]),
    ([], f"{NEW} --override top.yaml", "only these.*Model", [f"{NEW} --override text.yaml"]),
    ([], f"{NEW} --env SAGEMAKER_HF_API_KEY=k", "Leave the variable out", [NEW]),
    ([with_a_key], UPDATE, "add --unset env:SAGEMAKER_HF_API_KEY", [f"{UPDATE} --unset env:SAGEMAKER_HF_API_KEY"]),
    ([], f"{NEW} --network-isolation", "give that folder", [f"{UPDATE} model {WHO} {CPU} --network-isolation"]),
    ([f"{UPDATE} model {WHO} {CPU}"], f"{UPDATE} --revision v1", "Give a Hub id", [f"{UPDATE} an/id --revision v1"]),
    # Kinds
    ([], BARE, "Give --instance-type.*--serverless", [NEW, SERVERLESS]),
    ([SERVERLESS], f"{UPDATE} --unset serverless", "Give --instance-type", [f"{UPDATE} --unset serverless {CPU}"]),
    ([], f"{NEW} --async --multi-model", "Choose one of", [f"{NEW} --async"]),
    ([SERVERLESS], f"{UPDATE} --async", "give --instance-type", [f"{UPDATE} --async {CPU}"]),
    ([f"{NEW} --async"], MANY, "deploy under another name", [f"{MANY} {CPU} --name other"]),
    ([f"{NEW} --async"], f"{UPDATE} --unset async", "cannot change. Deploy under another", [f"{NEW} --name other"]),
    ([f"{NEW} --capture s3://audit"], f"{UPDATE} --async", "add --unset capture",
     [f"{UPDATE} --async --unset capture"]),
    ([], f"{MANY} {CPU} --capture s3://audit", "Leave out --capture", [f"{MANY} {CPU}"]),
    ([f"{MANY} {CPU}"], f"{UPDATE} --async", "one MODEL and --unset multi-model",
     [f"{UPDATE} an/id --async --unset multi-model"]),
    ([f"{MANY} {CPU}"], f"{UPDATE} --unset multi-model", "Give MODEL", [f"{UPDATE} model --unset multi-model"]),
    ([NEW], f"{UPDATE} --multi-model", "Give MODEL", [f"{UPDATE} many --multi-model"]),
    ([], f"{UPDATE} model {WHO} {CPU} --multi-model", "leave out --multi-model", [f"{UPDATE} model {WHO} {CPU}"]),
    ([f"{UPDATE} many {WHO} {CPU} --multi-model"], f"{UPDATE} --kms-key {KEY}", "Give a local folder",
     [f"{UPDATE} many --kms-key {KEY}"]),
    ([], f"{MANY} {GPU}", "Choose a CPU instance type", [f"{MANY} {CPU}"]),
    ([NEW], SERVERLESS, "under another name", [f"{SERVERLESS} --name other"]),
    ([SERVERLESS], f"{NEW} --test-request request.json", "Leave that out, or deploy under another name",
     [NEW, f"{NEW} --test-request request.json --name other"]),
    ([SERVERLESS], f"{UPDATE} --max-instances 2", "size it with --memory, or give --instance-type without",
     [f"{UPDATE} --memory 2048", f"{UPDATE} --max-instances 2 {CPU}"]),
    ([], f"{SERVERLESS} --memory 1000", "one of 1024.*6144", [f"{SERVERLESS} --memory {mb}" for mb in (1024, 6144)]),
    ([NEW], f"{UPDATE} --memory 2048", "only for a serverless endpoint.* Leave them out", [UPDATE]),
    ([], f"{SERVERLESS} --ami-version al2-ami-sagemaker-inference-gpu-2", "Leave it out", [SERVERLESS]),
    *(([SERVERLESS], f"{UPDATE} model {flags}", "Give --instance-type instead", [f"{UPDATE} model {flags} {CPU}"])
      for flags in (VPC, "--network-isolation", "--capture s3://audit/")),
    ([SERVERLESS], f"{UPDATE} s3://data/model/", r"Give a \.tar\.gz or a folder",
     [f"{UPDATE} s3://data/model.tar.gz", f"{UPDATE} model"]),
    ([f"{SERVERLESS} --override provisioned.yaml"], f"{UPDATE} --max-concurrency 3", "must be 4 or more",
     [f"{UPDATE} --max-concurrency 4"]),
    ([f"{NEW} --volume-size 50"], f"{UPDATE} {GPU} --volume-size 50", "out --volume-size and.*--unset volume-size",
     [f"{UPDATE} {GPU} --unset volume-size"]),
    # Autoscaling
    ([NEW], f"{UPDATE} --min-instances 0", "deploy under another name, or add --async",
     [f"{NEW} --min-instances 0 --name other", f"{UPDATE} --min-instances 0 --async"]),
    ([], f"{MANY} {CPU} --min-instances 0", r"must be 1 or more\.$", [f"{MANY} {CPU} --min-instances 1"]),
    ([], f"{NEW} --min-instances 2 --max-instances 1", "not below", [f"{NEW} --min-instances 2 --max-instances 2"]),
    ([f"{NEW} --min-instances 3"], f"{UPDATE} --max-instances 3 --scaling-target 2", "--max-instances above the number",
     [f"{UPDATE} --max-instances 4 --scaling-target 2"]),
    ([f"{NEW} --max-instances 3"], f"{UPDATE} --instance-type ml.t2.large --max-instances 3",
     "leave out the flags for scaling and.*--unset autoscaling",
     [f"{UPDATE} --instance-type ml.t2.large --unset autoscaling"]),
    # Components
    ([NEW], f"{NEW} --component a", "Leave out --component, or deploy under",
     [NEW, f"{NEW} --component a --name other"]),
    ([], f"{NEW} --cpus 1", "Add --component NAME, or leave it out", [f"{NEW} --cpus 1 --component a"]),
    ([FIRST], f"{UPDATE} --component b", "no component b to update.*give MODEL", [f"{UPDATE} an/id --component b"]),
    ([FIRST, SECOND], f"{UPDATE} --cpus 1", "Name one with --component: a, b", [f"{UPDATE} --cpus 1 --component b"]),
    ([FIRST], f"{FIRST} --name other", "is on the endpoint reviews", [f"{NEW} --name other --component b"]),
    ([], f"{FIRST} --capture s3://audit", "--capture cannot be used with inference components", [FIRST]),
    ([], f"{FIRST} --accelerators 1", "Leave out --accelerators", [f"{BARE} {GPU} --component a --accelerators 1"]),
    ([FIRST], f"{UPDATE} {GPU}", "would not suit", [f"{UPDATE} --instance-type ml.c5.large"]),
    ([FIRST], f"{SECOND} {VPC}", "share its network", [f"{FIRST} {VPC} --name other --component b"]),
    ([], f"{NEW} --min-instances 0 --max-instances 3", "add --cpus",
     [f"{NEW} --min-instances 0 --max-instances 3 --cpus 1.5"]),
    ([f"{BARE} {GPU} --component a --image a:cu124"], SECOND, "add --ami-version al2023.*gpu-4-1",
     [f"{SECOND} --ami-version al2023-ami-sagemaker-inference-gpu-4-1"]),
    ([FIRST], f"{UPDATE} adapter --adapter-of a", "Add --component NAME", [ADAPTER]),
    ([FIRST], f"{ADAPTER} --precision int8", "Give --precision to --component a",
     [f"{UPDATE} --precision int8 --component a"]),
    ([FIRST], f"{ADAPTER} --adapter-of b", "status reviews` lists", ["status reviews"]),
    ([FIRST, ADAPTER], f"{ADAPTER} --component two --adapter-of one", "Give --adapter-of a",
     [f"{ADAPTER} --component two"]),
    ([FIRST, SECOND], f"{ADAPTER} --component b", "a model of its own",
     [f"delete reviews --component b; {ADAPTER} --component b"]),
    ([FIRST, ADAPTER], "delete reviews --component a", "First delete those: one",
     ["delete reviews --component one; delete reviews --component a"]),
    ([FIRST, component_failed], FIRST, "delete reviews --component a", [f"delete reviews --component a; {FIRST}"]),
    # Images
    ([], f"{NEW} --build-role Hosting", "Leave them out, or --image", [NEW]),
    ([], "build --for ml.inf2.xlarge", "Add --base-image REGISTRY/neuron/",
     ["build --for ml.inf2.xlarge --base-image a/b:1"]),
    ([], "build --for ml.g5.xlarge --tensorflow", "Choose another type", ["build --for ml.c5.large --tensorflow"]),
    ([], "build --for g5.xlarge", "such as ml.g5.xlarge", ["build --for ml.g5.xlarge"]),
    # Roll-outs
    ([NEW], f"{UPDATE} --canary 25", "Add --alarm NAME or --create-alarms",
     [f"{UPDATE} --canary 25 --alarm theirs", f"{UPDATE} --canary 25 --create-alarms"]),
    ([], f"{NEW} --canary 51 --create-alarms", "1 to 50", [f"{NEW} --canary 50 --create-alarms"]),
    ([SERVERLESS], f"{UPDATE} --canary 25", "--test-request in place of", [f"{UPDATE} --test-request request.json"]),
    ([], f"{NEW} --alarm absent", "Name one that exists with --alarm", [f"{NEW} --alarm theirs", f"{NEW} {UNGUARDED}"]),
    ([f"{NEW} --canary 25 --create-alarms", alarm_deleted], UPDATE, f"add --unset alarm.*add {UNGUARDED}",
     [f"{UPDATE} --alarm theirs --unset alarm", f"{UPDATE} {UNGUARDED}; {UPDATE}"]),
    ([f"{NEW} --canary 25 --alarm theirs", firing], f"{UPDATE} --canary 25", f"leave out .*--canary.*add {UNGUARDED}",
     [f"{UPDATE} {UNGUARDED}; {UPDATE}"]),
    ([], f"{NEW} --alarm-latency 2", "needs --create-alarms", [f"{NEW} --alarm-latency 2 --create-alarms"]),
    ([], f"{NEW} --test-request absent", "must be a file", [f"{NEW} --test-request request.json"]),
    ([f"{MANY} {CPU}"], f"{UPDATE} --target-model one.tar.gz", "needs --test-request",
     [f"{UPDATE} --target-model one.tar.gz --test-request request.json"]),
    ([f"{MANY} {CPU}"], f"{UPDATE} --test-request request.json", "needs a --target-model",
     [f"{UPDATE} --target-model one.tar.gz --test-request request.json"]),
    ([NEW], f"{UPDATE} --test-request request.json --target-model one.tar.gz", "Leave it out",
     [f"{UPDATE} --test-request request.json"]),
    # Batch jobs
    ([], f"{JOB} s3://data/a.csv --encoding nonsense", "such as cp1252", [f"{JOB} s3://data/a.csv --encoding cp1252"]),
    ([], f"{JOB} s3://data/a.csv".replace("an/id", "s3://data/model/"), r"Give a \.tar\.gz or a folder",
     [f"{JOB} s3://data/a.csv".replace("an/id", model) for model in ("s3://data/model.tar.gz", "model")]),
]  # fmt: skip


@pytest.fixture
def run(cli):
    """Runs commands, which ";" divides, and gives the last one's result. All before it must work."""

    def run_commands(commands):
        *first, last = (cli(*shlex.split(command)) for command in commands.split(";"))
        assert [result.output for result in first if result.exit_code] == []
        return last

    return run_commands


@pytest.fixture
def prepared(new_account, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)

    def prepare(steps=()):
        aws = new_account()
        boto3.client("iam").create_role(RoleName="Hosting", AssumeRolePolicyDocument="{}")
        boto3.client("cloudwatch").put_metric_alarm(AlarmName="theirs", **ALARM)
        boto3.client("s3").create_bucket(Bucket="data")
        for key, text in OBJECTS.items():
            boto3.client("s3").put_object(Bucket="data", Key=key, Body=text)
        for step in steps:
            step(aws) if callable(step) else works(run(step))
        return aws

    return prepare


def works(result):
    assert result.exit_code == 0, result.output
    return result.output


@pytest.mark.parametrize(("steps", "command", "words", "ways"), CASES, ids=[case[2] for case in CASES])
def test_an_error(prepared, run, steps, command, words, ways):
    prepared(steps)
    refusal = run(command)
    assert refusal.exit_code == 1 and re.search(words, refusal.output.strip()), refusal.output
    for number, way in enumerate(ways):
        if number:
            prepared(steps)
        works(run(way))


def test_unset_takes_each_name_that_it_lists(prepared, run):
    prepared([NEW])
    field, names = re.search(r"such as (\S+), or one of: (.*)\.", run(f"{UPDATE} --unset it").output).groups()
    works(run(UPDATE + "".join(f" --unset {name}" for name in ["env:A", "tag:a", field, *names.split(", ")])))


@pytest.mark.parametrize("flags", ["--instance-type ml.m5.xlrge", "--env SAGEMAKER_HF_PRECISON=int8"])
def test_did_you_mean(prepared, run, caplog, flags):
    prepared()
    works(run(f"{NEW} {flags} --dry-run"))
    meant = re.search(r"Did you mean '?([\w.]+)", caplog.text)[1]
    caplog.clear()
    works(run(f"{NEW} {re.sub(' [^=]+', f' {meant}', flags)}"))
    assert caplog.text == ""


@pytest.mark.parametrize("command", [NEW, f"{MANY} {CPU}"])
def test_the_commands_that_a_deployment_ends_with(prepared, run, monkeypatch, command):
    aws = prepared()
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    printed = works(run(f"{command} --region us-east-1"))
    works(run(";".join(re.findall("`sagemaker-hf (.*?)`", printed))))
    assert ["TargetModel" in one for one in aws.sagemaker.requests] == [command != NEW] and not aws.sagemaker.endpoints


def test_delete_is_not_advised_for_an_endpoint_that_it_would_refuse(aws, run):
    their_endpoint()
    assert "sagemaker-hf delete" not in works(run(UPDATE))


def test_no_region(prepared, run, monkeypatch):
    prepared([NEW])
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert "Add --region, or set AWS_DEFAULT_REGION" in run("status reviews").output
    works(run("status reviews --region us-east-1"))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    works(run("status reviews"))


def test_no_credentials(run, monkeypatch, tmp_path):
    """With real clients, as the stand-in never asks for credentials."""
    signatures = []

    class Empty(BaseHTTPRequestHandler):
        def do_POST(self):
            signatures.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(400)
            self.end_headers()
            self.wfile.write(b'{"__type": "ValidationException", "message": "Could not find it."}')

    (tmp_path / "credentials").write_text("[mine]\naws_access_key_id = MINE\naws_secret_access_key = testing")
    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        before = run("status reviews").output
        monkeypatch.setenv("AWS_PROFILE", "mine")
        after = run("status reviews").output
        server.shutdown()
    assert "set AWS_PROFILE" in before and "There is no endpoint" in after and "Credential=MINE/" in signatures[0]


def test_looking_further_back(prepared, run):
    prepared([NEW])
    for stream in logs_backends[NUMBER]["us-east-1"].groups["/aws/sagemaker/Endpoints/reviews"].streams.values():
        for event in stream.events:
            event.timestamp -= 2 * 3600 * 1000
    assert "Look further back with --since" in works(run("logs reviews"))
    assert "loading reviews-" in works(run("logs reviews --since 180"))


def test_status_after_contact_was_lost(prepared, run):
    def expired(operation):
        if "CreateEndpoint" in aws.operations[:-1]:
            raise error("ExpiredTokenException")

    aws = prepared()
    aws.before = expired
    (command,) = re.findall("`sagemaker-hf (.*?)`", run(NEW).output)
    aws.before = lambda _: None
    assert "Creating" in works(run(command))


def test_giving_the_canary_again_after_a_rollback_reset_it(prepared, run, caplog):
    def forget(operation):
        if operation == "UpdateEndpoint" and aws.sagemaker.requests:
            aws.sagemaker.endpoints["reviews"].pop("LastDeploymentConfig", None)

    aws = prepared([f"{NEW} --canary 25 --alarm theirs"])
    guardrails = aws.last("CreateEndpoint")["DeploymentConfig"]
    aws.before, aws.sagemaker.answer = forget, (500, "no")
    assert run(f"{UPDATE} --test-request request.json").exit_code == 1 and "Give them in the next update" in caplog.text
    works(run(f"{UPDATE} --canary 25 --alarm theirs"))
    assert aws.last("UpdateEndpoint")["DeploymentConfig"] == guardrails


def test_raising_the_payload(prepared, run):
    aws = prepared()
    aws.sagemaker.failure = "Too much data for max payload size"
    assert "longer than 1 MB, raise --max-payload" in run(f"{JOB} s3://data/a.csv").output
    aws.sagemaker.failure = None
    works(run(f"{JOB} s3://data/a.csv --max-payload 2"))
    assert aws.last("CreateTransformJob")["MaxPayloadInMB"] == 2


def test_an_adapters_base_under_network_isolation(aws, model):
    Path(model, "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "an/id"}))
    with pytest.raises(AwsError, match="Save it in") as refusal:
        deploy(model, **USUAL, network_isolation=True)
    (base := Path(re.search(r"Save it in (.*)\.$", str(refusal.value))[1])).mkdir()
    (base / "config.json").write_text("{}")
    (base / "model.safetensors").write_text("weights")
    deploy(model, **USUAL, network_isolation=True)
    assert "base/config.json" in aws.files()


@pytest.mark.slow
def test_wheels_beside_the_requirements_under_network_isolation(aws, model, tmp_path):
    (listed := Path(model, "code/requirements.txt")).write_text("ourwheel\n")
    with pytest.raises(AwsError, match="put their wheels beside it") as refusal:
        deploy(model, **USUAL, network_isolation=True)
    listed.write_text("\n".join([*re.findall("`(.*?)`", str(refusal.value)), "ourwheel"]))
    with zipfile.ZipFile(listed.with_name("ourwheel-1-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("ourwheel.py", "")
        wheel.writestr("ourwheel-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: ourwheel\nVersion: 1\n")
        wheel.writestr("ourwheel-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("ourwheel-1.dist-info/RECORD", "")
    deploy(model, **USUAL, network_isolation=True)
    served = fetch(aws.live()[2]["PrimaryContainer"]["ModelDataUrl"], Settings(), tmp_path)
    assert Path(requirements.with_packages(served, Settings(), tmp_path).packages, "ourwheel.py").is_file()
