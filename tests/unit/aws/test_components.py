"""Several models and their adapters on one endpoint, and scaling to zero. Refusals are in test_advice_works.py."""

import io
import re
import tarfile

import boto3
import pytest
from botocore.exceptions import ConnectionClosedError

from sagemaker_hf_inference import AwsError, delete, deploy
from tests.support.accounts import KEY, USUAL, VPC
from tests.support.aws_basics import error, place
from tests.support.fake_aws import ROLE

TRACKING = "TargetTrackingScalingPolicyConfiguration"
SECOND = {"name": "reviews", "component": "b", "image": "image:2"}
ADAPTER = {"name": "reviews", "component": "shop", "adapter_of": "a"}


@pytest.fixture
def adapter(tmp_path):
    (folder := tmp_path / "shop").mkdir()
    files = {"adapter_config.json": '{"peft_type": "LORA"}', "adapter_model.safetensors": "1", "optimizer.pt": ""}
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def config_of(aws):
    config = aws.sagemaker.configs[aws.sagemaker.endpoints["reviews"]["EndpointConfigName"]]
    return config, config["ProductionVariants"][0]


def model_of(aws, component):
    return aws.sagemaker.models[aws.sagemaker.components[component]["Specification"]["ModelName"]]


def scaling_of(aws, component):
    target = aws.autoscaling.targets[f"inference-component/{component}"]
    return (target["about"]["MinCapacity"], target["about"]["MaxCapacity"]), target["policies"]


def changes_of(aws, *arguments, **options):
    aws.calls.clear()
    deploy(*arguments, **options)
    return aws.changes


def is_empty(aws):
    return not any(value for name, value in aws.state().items() if name != "buckets")


def test_two_models_share_an_endpoint_and_neither_disturbs_the_other(aws, model):
    network = {"subnets": VPC["Subnets"], "security_groups": VPC["SecurityGroupIds"]}
    deploy(model, **USUAL | {"instance_type": "ml.g5.12xlarge"}, **network, component="a", memory=2048, kms_key=KEY)
    config, variant = config_of(aws)
    assert (config["ExecutionRoleArn"], config["VpcConfig"], config["KmsKeyId"]) == (ROLE, VPC, KEY)
    assert variant.keys() == {
        "VariantName",
        "InstanceType",
        "InitialInstanceCount",
        "RoutingConfig",
        "InferenceAmiVersion",
    }

    assert changes_of(aws, "an/id", **SECOND, accelerators=2) == ["CreateModel", "CreateInferenceComponent"]
    assert (model_of(aws, "b")["VpcConfig"], model_of(aws, "b")["ExecutionRoleArn"]) == (VPC, ROLE)
    needs = [one["Specification"]["ComputeResourceRequirements"] for one in aws.sagemaker.components.values()]
    assert [(one["MinMemoryRequiredInMb"], one["NumberOfAcceleratorDevicesRequired"]) for one in needs] == [
        (2048, 1),
        (1024, 2),
    ]

    first, upload = (
        aws.sagemaker.components["a"]["Specification"],
        model_of(aws, "a")["PrimaryContainer"]["ModelDataUrl"],
    )
    changes = changes_of(aws, name="reviews", component="a", precision="half")
    assert changes == ["CreateModel", "UpdateInferenceComponent", "DeleteModel"]
    assert aws.sagemaker.components["a"]["Specification"] | {"ModelName": 0} == first | {"ModelName": 0}
    assert model_of(aws, "a")["PrimaryContainer"]["ModelDataUrl"] == upload and aws.state()["objects"]
    assert changes_of(aws, name="reviews", component="a", min_copies=2) == ["UpdateInferenceComponentRuntimeConfig"]
    changes = changes_of(aws, name="reviews", component="b", max_instances=3)
    assert changes == ["CreateEndpointConfig", "UpdateEndpoint", "DeleteEndpointConfig"]
    assert config_of(aws)[1]["ManagedInstanceScaling"] == {
        "Status": "ENABLED",
        "MinInstanceCount": 1,
        "MaxInstanceCount": 3,
    }

    delete("reviews", component="a")
    assert (list(aws.sagemaker.components), len(aws.sagemaker.models), aws.state()["objects"]) == (["b"], 1, [])
    delete("reviews")
    assert is_empty(aws)


def test_a_real_time_endpoint_scales_to_zero_and_wakes(aws, cli):
    deploy("an/id", **USUAL, min_instances=0)
    assert config_of(aws)[1]["ManagedInstanceScaling"] == {
        "Status": "ENABLED",
        "MinInstanceCount": 0,
        "MaxInstanceCount": 1,
    }
    bounds, policies = scaling_of(aws, "reviews")
    metric = policies["sagemaker-hf"][TRACKING]["PredefinedMetricSpecification"]["PredefinedMetricType"]
    assert (bounds, metric) == ((0, 1), "SageMakerInferenceComponentInvocationsPerCopy")
    (alarm,) = aws.state()["alarms"].values()
    assert (alarm["MetricName"], alarm["AlarmActions"]) == (
        "NoCapacityInvocationFailures",
        ["the policy sagemaker-hf-wake"],
    )
    assert alarm["Dimensions"] == [{"Name": "InferenceComponentName", "Value": "reviews"}]
    assert cli("invoke", "--endpoint", "reviews", "Good").stdout == "[]"

    aws.sagemaker.set_copies("reviews", 0)
    aws.sagemaker.resize("reviews", 0)
    assert "this request has woken it" in cli("invoke", "--endpoint", "reviews", "Good").output
    assert changes_of(aws, name="reviews", task="fill-mask") == [
        "CreateModel",
        "UpdateInferenceComponent",
        "DeleteModel",
    ]
    assert aws.last("UpdateInferenceComponent")["RuntimeConfig"] == {"CopyCount": 1}, "or the model would go untried"

    deploy(name="reviews", min_instances=1, max_instances=3, cpus=3)
    bounds, policies = scaling_of(aws, "reviews")
    assert (bounds, list(policies), aws.state()["alarms"]) == ((1, 3), ["sagemaker-hf"], {})
    assert policies["sagemaker-hf"][TRACKING]["TargetValue"] == 8 and "Concurrent" in str(policies)
    deploy(name="reviews", unset=["autoscaling"])
    assert "ManagedInstanceScaling" not in config_of(aws)[1] and not aws.autoscaling.targets
    deploy(name="reviews", min_instances=0)
    delete("reviews")
    assert is_empty(aws)


def test_every_component_must_sleep_for_the_endpoint_to(aws, caplog):
    deploy("an/id", **USUAL, component="a")
    deploy("an/id", **SECOND, min_instances=0)
    assert "a keeps an instance running until it is deployed with --min-copies 0" in caplog.text
    deploy(name="reviews", component="a", min_copies=0)
    deploy("an/id", **SECOND | {"component": "c"})
    assert [scaling_of(aws, name)[0] for name in "abc"] == [(0, 1)] * 3


def test_an_adapter_joins_its_base_and_is_replaced_and_deleted(aws, adapter, request_file):
    deploy("an/id", **USUAL, component="a")
    deploy(adapter, **ADAPTER, role=ROLE, test_request=request_file)
    assert model_of(aws, "a")["PrimaryContainer"]["Environment"] == {
        "HF_MODEL_ID": "an/id",
        "SAGEMAKER_HF_EXPECT_ADAPTERS": "true",
    }
    assert aws.sagemaker.requests[-1]["InferenceComponentName"] == "shop"

    (adapter / "adapter_model.safetensors").write_text("2")
    assert changes_of(aws, adapter, name="reviews", component="shop") == [
        "PutObject",
        "UpdateInferenceComponent",
        "DeleteObject",
    ]
    uri = aws.sagemaker.components["shop"]["Specification"]["Container"]["ArtifactUrl"]
    with tarfile.open(fileobj=io.BytesIO(boto3.client("s3").get_object(**place(uri))["Body"].read())) as tar:
        assert tar.extractfile("adapter_model.safetensors").read() == b"2" and "optimizer.pt" not in tar.getnames()
    deploy(name="reviews", image="image:2")  # the only model
    assert model_of(aws, "a")["PrimaryContainer"]["Image"] == "image:2"
    delete("reviews")
    assert is_empty(aws)


def test_what_is_no_lora_is_refused_before_any_change(aws, model):
    deploy("an/id", **USUAL, component="a")
    aws.calls.clear()
    with pytest.raises(Exception, match=r"no adapter_config\.json"):
        deploy(model, **ADAPTER)
    assert aws.changes == []


def test_status_logs_and_invoke(aws, cli, adapter):
    deploy("an/id", **USUAL, component="a", max_copies=3, cpus=1.5)
    deploy("other/id", **SECOND)
    deploy(adapter, **ADAPTER)
    listed = re.findall("Component +(.*)", cli("status", "reviews").stdout)
    assert listed == [
        *(f"{name}: InService, 1 of 1 copies running" for name in "ab"),
        "shop: InService, an adapter of a",
    ]
    shown = cli("status", "reviews", "--component", "a").stdout
    assert all(words in shown for words in ("1024 MB, 1.5 CPUs", "1 to 3, by sagemaker-hf", "an/id"))
    assert [line.split()[1] for line in cli("logs", "reviews").stdout.splitlines()] == list("abaa")
    assert cli("logs", "reviews", "--component", "shop").stdout.endswith("loading an adapter\n")
    assert "Name one with --component: a, b" in cli("invoke", "--endpoint", "reviews", "Good").output
    assert cli("invoke", "--endpoint", "reviews", "--component", "shop", "Good").stdout == "[]"
    aws.sagemaker.components["b"]["InferenceComponentStatus"] = "Failed"
    assert [cli("status", "reviews", *flags).exit_code for flags in ([], ["--component=a"], ["--component=b"])] == [
        1,
        0,
        1,
    ]


def test_anothers_component_is_never_deleted(aws):
    deploy("an/id", **USUAL, component="a")
    deploy("an/id", **SECOND)
    aws.sagemaker.tags[aws.sagemaker.components["b"]["InferenceComponentArn"]].clear()
    aws.calls.clear()
    for component in (None, "b"):
        with pytest.raises(AwsError, match="did not make the component b"):
            delete("reviews", component=component)
    assert aws.changes == []


def first(aws):
    deploy("an/id", **USUAL, component="a", max_copies=2)


def asleep(aws):
    deploy("an/id", **USUAL, component="a", min_instances=0)
    aws.sagemaker.set_copies("a", 0)


SCENARIOS = {
    "creation": (lambda _: None, USUAL | {"component": "a", "min_instances": 0}),
    "update": (first, USUAL | {"instance_type": "ml.c5.large", "component": "a", "min_copies": 0, "tags": {"a": "b"}}),
    "adapter": (asleep, ADAPTER),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_component_that_does_not_start_or_answer_is_taken_back(aws, model, adapter, request_file, scenario):
    prepare, options = SCENARIOS[scenario]
    prepare(aws)
    state, source = aws.state(), adapter if scenario == "adapter" else model
    aws.sagemaker.component_failures[options["component"]] = "It did not pass the ping."
    with pytest.raises(AwsError, match=r"(?s)did not pass the ping.*loading"):
        deploy(source, **options)
    assert aws.state() == state
    aws.sagemaker.answer = (500, "no")
    with pytest.raises(AwsError, match="failed its test request"):
        deploy(source, **options, test_request=request_file)
    assert aws.state() == state


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_failure_at_each_change_leaves_the_account_as_it_was(new_account, model, adapter, scenario):
    (prepare, options), source = SCENARIOS[scenario], adapter if scenario == "adapter" else model
    prepare(aws := new_account())
    # What the old version leaves is removed only once the deployment has succeeded.
    changes = [one for one in changes_of(aws, source, **options) if not one.startswith("Delete")]
    prepare(aws := new_account())
    state = aws.state()
    for number in range(len(changes)):
        for when, failure in {"before": error("AccessDenied"), "after": ConnectionClosedError(endpoint_url="")}.items():
            failures = [failure]

            def fail(operation, number=number, failures=failures):
                if len(aws.changes) == number + 1 and failures:
                    raise failures.pop()

            aws.calls.clear()
            setattr(aws, when, fail)
            with pytest.raises(AwsError):
                deploy(source, **options)
            setattr(aws, when, lambda _: None)
            assert aws.state() == state, (when, changes[number])
