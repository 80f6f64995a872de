"""A stand-in for AWS: moto, and our own services where moto drops fields, cannot update or has none.

It keeps the rules that AWS documents, and holds each request and each of its own replies to botocore's models.
"""

import copy
import io
import itertools
import json
import tarfile
from email.utils import format_datetime

import boto3
import regex
from botocore import xform_name
from botocore.validate import validate_parameters

from tests.support.aws_basics import NUMBER, error, now, place, write_log
from tests.support.fake_codebuild import CodeBuild
from tests.support.fake_components import Components

ROLE = f"arn:aws:iam::{NUMBER}:role/Hosting"
DIMENSION = "sagemaker:variant:DesiredInstanceCount"
COPIES = "sagemaker:inference-component:DesiredCopyCount"
ACTIONS = ("AlarmActions", "OKActions", "InsufficientDataActions")
JAVAS_ASTRAL_RANGE = r"\uD800\uDC00-\uDBFF\uDFFF"


def check_limits(value, shape):
    """What the service checks and botocore does not."""
    about = shape.metadata
    if "max" in about:
        assert (value if isinstance(value, int | float) else len(value)) <= about["max"], (shape.name, value)
    if shape.type_name == "string":
        assert value in about.get("enum", [value]), (shape.name, value)
        pattern = about.get("pattern", "(?s).*").replace(JAVAS_ASTRAL_RANGE, r"\U00010000-\U0010FFFF")
        assert regex.fullmatch(pattern, value), (shape.name, value)
    for name, member in value.items() if shape.type_name in ("structure", "map") else ():
        check_limits(member, shape.members[name] if shape.type_name == "structure" else shape.value)
    for member in value if shape.type_name == "list" else ():
        check_limits(member, shape.member)


class SageMaker(Components):
    def __init__(self, scaling):
        self.scaling = scaling
        self.models, self.configs, self.endpoints, self.jobs, self.tags = {}, {}, {}, {}, {}
        self.components, self.component_failures = {}, {}  # the reason for which each next fails to start
        self.container = None  # a function that answers requests, as (status, body)
        self.failure = None  # the reason for which the next start fails
        self.stale_reads = 0  # after each change, how many reads still show the state before it
        self.answer = None  # (status, body) of a container that refuses the next request
        self.requests = []
        self._stale, self._instances = [], itertools.count()

    def _store(self, kind, store, name, request):
        if name in store:
            raise error("ValidationException", f"Cannot create already existing {kind}")
        arn = f"arn:aws:sagemaker:us-east-1:{NUMBER}:{kind}/{name.lower()}"
        store[name], self.tags[arn] = request | {"CreationTime": now()}, {}
        self.add_tags(arn, store[name].pop("Tags", []))
        return arn

    def _get(self, kind, store, name):
        if name not in store:
            raise error("ValidationException", f'Could not find {kind} "{name}".')
        return store[name]

    def _idle(self, name):
        endpoint = self._get("endpoint", self.endpoints, name)
        if "polls" in endpoint:
            raise error("ValidationException", "Cannot update in-progress endpoint")
        return endpoint

    def list_tags(self, ResourceArn, NextToken="0"):
        tags, start = [{"Key": key, "Value": value} for key, value in self.tags[ResourceArn].items()], int(NextToken)
        return {"Tags": tags[start : start + 3]} | ({"NextToken": str(start + 3)} if len(tags) > start + 3 else {})

    def add_tags(self, ResourceArn, Tags):
        assert not any(tag["Key"].startswith("aws:") for tag in Tags)
        self.tags[ResourceArn] |= {tag["Key"]: tag["Value"] for tag in Tags}
        return {}

    def delete_tags(self, ResourceArn, TagKeys):
        self.tags[ResourceArn] = {key: value for key, value in self.tags[ResourceArn].items() if key not in TagKeys}
        return {}

    def create_model(self, **request):
        assert not {"ModelDataUrl", "ModelDataSource"} <= request.get("PrimaryContainer", {}).keys()
        arn = self._store("model", self.models, request["ModelName"], {"EnableNetworkIsolation": False} | request)
        self.models[request["ModelName"]]["ModelArn"] = arn
        return {"ModelArn": arn}

    def describe_model(self, ModelName):
        model = self._get("model", self.models, ModelName)
        container = model.get("PrimaryContainer", {})
        if "ModelDataUrl" not in container or container.get("Mode") == "MultiModel":
            return model
        # The description of an archive may have its place in the newer form too.
        source = {"S3Uri": container["ModelDataUrl"], "S3DataType": "S3Object", "CompressionType": "Gzip"}
        return model | {"PrimaryContainer": container | {"ModelDataSource": {"S3DataSource": source}}}

    def delete_model(self, ModelName):
        assert ModelName not in [one.get("ModelName") for name in self.endpoints for one in self._variants(name)]
        assert ModelName not in [one["Specification"].get("ModelName") for one in self.components.values()]
        del self.tags[self.describe_model(ModelName)["ModelArn"]], self.models[ModelName]
        return {}

    def create_endpoint_config(self, **request):
        for variant in request["ProductionVariants"]:
            if "ModelName" in variant:
                self.describe_model(variant["ModelName"])
                assert "EnableNetworkIsolation" not in request, "which is for inference components"
            else:
                assert request["ExecutionRoleArn"] and "AsyncInferenceConfig" not in request
            if "ServerlessConfig" in variant:
                assert variant.keys() <= {"VariantName", "ModelName", "ServerlessConfig", "InitialVariantWeight"}
            if "DataCaptureConfig" in request and "ModelName" in variant:
                is_multi = self.models[variant["ModelName"]].get("PrimaryContainer", {}).get("Mode") == "MultiModel"
                if is_multi or "AsyncInferenceConfig" in request:
                    raise error("ValidationException", "Data capture is not supported for this kind of endpoint")
        name = request["EndpointConfigName"]
        arn = self._store("endpoint-config", self.configs, name, {"EnableNetworkIsolation": False} | request)
        self.configs[name]["EndpointConfigArn"] = arn
        return {"EndpointConfigArn": arn}

    def describe_endpoint_config(self, EndpointConfigName):
        config = self._get("endpoint configuration", self.configs, EndpointConfigName)
        variants = config["ProductionVariants"]
        variants = [one | {"VolumeSizeInGB": 5} if "ServerlessConfig" in one else one for one in variants]
        return config | {"ProductionVariants": variants}

    def delete_endpoint_config(self, EndpointConfigName):
        for endpoint in self.endpoints.values():
            assert EndpointConfigName not in (endpoint["EndpointConfigName"], endpoint.get("next", [None])[0])
        del self.tags[self.describe_endpoint_config(EndpointConfigName)["EndpointConfigArn"]]
        del self.configs[EndpointConfigName]
        return {}

    def _variants(self, name):
        return self.configs.get(self.endpoints[name]["EndpointConfigName"], {}).get("ProductionVariants", [])

    def create_endpoint(self, **request):
        name, config = request["EndpointName"], self.describe_endpoint_config(request["EndpointConfigName"])
        guardrails = request.pop("DeploymentConfig", None)
        self._stale = [None] * self.stale_reads
        arn = self._store("endpoint", self.endpoints, name, request)
        self.endpoints[name]["EndpointArn"] = arn
        return self._start(name, "Creating", config, guardrails, None)

    def update_endpoint(self, EndpointName, EndpointConfigName, DeploymentConfig=None, **retention):
        endpoint, config = self._idle(EndpointName), self.describe_endpoint_config(EndpointConfigName)
        (old,), (new,) = self._variants(EndpointName), config["ProductionVariants"]
        if "ServerlessConfig" in new and "ServerlessConfig" not in old:
            raise error("ValidationException", "Cannot update to a serverless endpoint")
        if "ServerlessConfig" in old and "ServerlessConfig" not in new and old["VariantName"] == new["VariantName"]:
            raise error("ValidationException", "A serverless variant cannot become one with instances")
        if (
            "AsyncInferenceConfig" in self.configs[endpoint["EndpointConfigName"]]
            and "AsyncInferenceConfig" not in config
        ):
            raise error("ValidationException", "Cannot update an asynchronous endpoint to a synchronous one")
        is_scaled = f"endpoint/{EndpointName}/variant/{old['VariantName']}" in self.scaling.targets
        if is_scaled and any(old.get(key) != new.get(key) for key in ("InstanceType", "VariantName")):
            raise error("ValidationException", "The variant is a scalable target")
        self._stale = [copy.deepcopy(endpoint)] * self.stale_reads
        count = self.count(EndpointName) if retention.get("RetainAllVariantProperties") else None
        return self._start(EndpointName, "Updating", config, DeploymentConfig, count)

    def _start(self, name, status, config, guardrails, count):
        endpoint = self.endpoints[name]
        for alarm in (guardrails or {}).get("AutoRollbackConfiguration", {}).get("Alarms", []):
            kinds = ["MetricAlarm", "CompositeAlarm"]
            found = boto3.client("cloudwatch").describe_alarms(AlarmNames=[alarm["AlarmName"]], AlarmTypes=kinds)
            assert found["MetricAlarms"] or found["CompositeAlarms"]
        endpoint.pop("FailureReason", None)
        endpoint |= {"EndpointStatus": status, "LastModifiedTime": now(), "polls": 2}
        endpoint["next"] = config["EndpointConfigName"], guardrails, count
        variant, line = config["ProductionVariants"][0]["VariantName"], f"loading {config['EndpointConfigName']}"
        write_log(f"/aws/sagemaker/Endpoints/{name}", f"{variant}/i-{next(self._instances)}", line)
        return {"EndpointArn": endpoint["EndpointArn"]}

    def _finish(self, endpoint):
        (config, guardrails, count), (failure, self.failure) = endpoint.pop("next"), (self.failure, None)
        del endpoint["polls"]
        endpoint["LastModifiedTime"] = now()
        if failure:
            status = "Failed" if endpoint["EndpointStatus"] == "Creating" else "InService"
            endpoint |= {"EndpointStatus": status, "FailureReason": failure}
            return
        endpoint |= {"EndpointStatus": "InService", "EndpointConfigName": config}
        endpoint |= {"LastDeploymentConfig": guardrails} if guardrails else {}
        endpoint["ProductionVariants"] = []
        for variant in self.configs[config]["ProductionVariants"]:
            running = variant.get("InitialInstanceCount") if count is None else count
            counts = dict.fromkeys(["CurrentInstanceCount", "DesiredInstanceCount"], running)
            endpoint["ProductionVariants"].append(
                {"VariantName": variant["VariantName"]} | ({} if running is None else counts)
            )

    def describe_endpoint(self, EndpointName):
        if self._stale:
            stale = self._stale.pop()
            return self._get("endpoint", {EndpointName: stale} if stale else {}, EndpointName)
        endpoint = self._get("endpoint", self.endpoints, EndpointName)
        if "polls" in endpoint:
            endpoint["polls"] -= 1
            if not endpoint["polls"]:
                self._finish(endpoint)
        return {key: value for key, value in endpoint.items() if key not in ("polls", "next")}

    def count(self, name):
        return self.endpoints[name]["ProductionVariants"][0].get("DesiredInstanceCount")

    def resize(self, name, count):
        self.endpoints[name]["ProductionVariants"][0] |= {"CurrentInstanceCount": count, "DesiredInstanceCount": count}

    def update_endpoint_weights_and_capacities(self, EndpointName, DesiredWeightsAndCapacities):
        endpoint = self._idle(EndpointName)
        self.resize(EndpointName, DesiredWeightsAndCapacities[0]["DesiredInstanceCount"])
        endpoint["LastModifiedTime"] = now()
        return {"EndpointArn": endpoint["EndpointArn"]}

    def delete_endpoint(self, EndpointName):
        del self.tags[self._idle(EndpointName)["EndpointArn"]], self.endpoints[EndpointName]
        return {}

    def create_transform_job(self, **request):
        name = request["TransformJobName"]
        self.describe_model(request["ModelName"])
        assert request.get("MaxPayloadInMB", 6) * request.get("MaxConcurrentTransforms", 1) <= 100
        arn = self._store("transform-job", self.jobs, name, request)
        self.jobs[name] |= {"TransformJobArn": arn, "TransformJobStatus": "InProgress", "polls": 2}
        write_log("/aws/sagemaker/TransformJobs", f"{name}/i-0", f"scoring for {name}")
        return {"TransformJobArn": arn}

    def describe_transform_job(self, TransformJobName):
        job = self._get("requested job", self.jobs, TransformJobName)
        job["polls"] -= 1
        if not job["polls"] and job["TransformJobStatus"] == "InProgress":
            job |= (
                {"TransformJobStatus": "Failed", "FailureReason": self.failure}
                if self.failure
                else {"TransformJobStatus": "Completed"}
            )
        return {key: value for key, value in job.items() if key != "polls"}

    def stop_transform_job(self, TransformJobName):
        self.jobs[TransformJobName]["TransformJobStatus"] = "Stopped"
        return {}

    def invoke_endpoint(self, EndpointName, **request):
        self.requests.append(request | {"config": self._idle(EndpointName)["EndpointConfigName"]})
        self._check_called_component(EndpointName, request.get("InferenceComponentName"))
        answer, self.answer = self.answer, None
        status, body = answer or (self.container(request) if self.container else (200, "[]"))
        if status != 200:
            raise error("ModelError", OriginalStatusCode=status, OriginalMessage=body)
        return {"Body": io.BytesIO(body.encode())}

    def invoke_endpoint_async(self, EndpointName, InputLocation, **request):
        s3, config = boto3.client("s3"), self.configs[self._idle(EndpointName)["EndpointConfigName"]]
        self.requests.append(request | {"Body": s3.get_object(**place(InputLocation))["Body"].read()})
        output = config["AsyncInferenceConfig"]["OutputConfig"]
        places = {
            "OutputLocation": f"{output['S3OutputPath']}1.out",
            "FailureLocation": f"{output['S3FailurePath']}1.out",
        }
        answer, self.answer = self.answer, None
        s3.put_object(
            **place(places["FailureLocation" if answer else "OutputLocation"]), Body=answer[1] if answer else "[]"
        )
        return places


class Autoscaling:
    def __init__(self):
        self.targets, self._ids = {}, itertools.count()

    def _get(self, where):
        dimension = COPIES if where["ResourceId"].startswith("inference-component/") else DIMENSION
        assert (where.pop("ServiceNamespace"), where.pop("ScalableDimension")) == ("sagemaker", dimension)
        if (resource := where.pop("ResourceId")) not in self.targets:
            raise error("ObjectNotFoundException", "No scalable target registered")
        return self.targets[resource]

    def register_scalable_target(self, Tags=None, **request):
        resource = request["ResourceId"]
        assert not (Tags and resource in self.targets), "tags are for a new target"
        arn = f"arn:aws:application-autoscaling:us-east-1:{NUMBER}:scalable-target/{next(self._ids)}"
        about = {"RoleARN": ROLE, "CreationTime": now(), "ScalableTargetARN": arn}
        target = self.targets.setdefault(
            resource, {"about": about, "policies": {}, "schedules": {}, "tags": Tags or {}}
        )
        target["about"] |= request
        return {}

    def describe_scalable_targets(self, ServiceNamespace, ResourceIds, ScalableDimension):
        return {"ScalableTargets": [self.targets[one]["about"] for one in ResourceIds if one in self.targets]}

    def list_tags_for_resource(self, ResourceARN):
        return {
            "Tags": next(
                one["tags"] for one in self.targets.values() if one["about"]["ScalableTargetARN"] == ResourceARN
            )
        }

    def deregister_scalable_target(self, **where):
        for name in list(self._get(dict(where))["policies"]):
            self.delete_scaling_policy(**where, PolicyName=name)
        del self.targets[where["ResourceId"]]
        return {}

    def put_scaling_policy(self, **request):
        policies, name = self._get(dict(request))["policies"], request["PolicyName"]
        arn = f"arn:aws:autoscaling:us-east-1:{NUMBER}:scalingPolicy:{next(self._ids)}:resource/sagemaker/"
        arn = policies.get(name, {}).get("PolicyARN", f"{arn}{request['ResourceId']}:policyName/{name}")
        policies[name] = request | {"PolicyARN": arn, "CreationTime": now()}
        return {"PolicyARN": arn}

    def describe_scaling_policies(self, **where):
        policies = copy.deepcopy(list(self._get(where)["policies"].values()))
        for policy in policies:
            naming = self._alarms_naming(policy["PolicyARN"])
            policy["Alarms"] = [{"AlarmName": one["AlarmName"], "AlarmARN": one["AlarmArn"]} for one in naming]
        return {"ScalingPolicies": policies}

    def delete_scaling_policy(self, PolicyName, **where):
        arn, cloudwatch = self._get(where)["policies"].pop(PolicyName)["PolicyARN"], boto3.client("cloudwatch")
        taken = cloudwatch.meta.service_model.operation_model("PutMetricAlarm").input_shape.members
        for alarm in self._alarms_naming(arn):
            alarm |= {key: [one for one in alarm.get(key, []) if one != arn] for key in ACTIONS}
            cloudwatch.put_metric_alarm(**{key: value for key, value in alarm.items() if key in taken and value != []})
        return {}

    def _alarms_naming(self, arn):
        alarms = boto3.client("cloudwatch").describe_alarms()["MetricAlarms"]
        return [alarm for alarm in alarms if any(arn in alarm.get(key, []) for key in ACTIONS)]

    def put_scheduled_action(self, **request):
        more = {"ScheduledActionARN": "arn:aws:autoscaling:scheduled", "CreationTime": now()}
        self._get(dict(request))["schedules"][request["ScheduledActionName"]] = request | more
        return {}

    def describe_scheduled_actions(self, **where):
        return {"ScheduledActions": list(self._get(where)["schedules"].values())}


class PriceList:
    """A few rows in the form of AWS's, with made-up prices. Each page has one."""

    def __init__(self):
        hosting = {"component": "Hosting", "productFamily": "ML Instance"}
        self.rows = [
            (
                0.5,
                hosting
                | {"instanceName": "ml.m5.xlarge", "usagetype": "EU-Host:ml.m5.xlarge", "regionCode": "eu-west-1"},
            ),
            (0.7, {"component": "Training", "instanceName": "ml.m5.xlarge", "usagetype": "USE1-Train:ml.m5.xlarge"}),
            (0.25, hosting | {"instanceName": "ml.m5.xlarge", "usagetype": "USE1-Host:ml.m5.xlarge"}),
            (0.00004, {"productFamily": "ML Serverless", "usagetype": "USE1-ServerlessInf:Mem-2GB"}),
            (0.00008, {"productFamily": "ML Serverless", "usagetype": "USE1-ServerlessInf:Mem-4GB"}),
        ]

    def get_products(self, ServiceCode, Filters, NextToken="0"):
        assert ServiceCode == "AmazonSageMaker" and {one["Type"] for one in Filters} == {"TERM_MATCH"}
        found, terms, start = [], {one["Field"]: one["Value"] for one in Filters}, int(NextToken)
        for dollars, attributes in self.rows:
            if terms.items() <= (attributes := {"regionCode": "us-east-1"} | attributes).items():
                term = {"priceDimensions": {"SKU.TERM.RATE": {"pricePerUnit": {"USD": f"{dollars:.10f}"}}}}
                found.append(
                    json.dumps({"product": {"attributes": attributes}, "terms": {"OnDemand": {"SKU.TERM": term}}})
                )
        return {"PriceList": found[start : start + 1]} | ({"NextToken": str(start + 1)} if found[start + 1 :] else {})


class Aws:
    """Takes every call of every boto3 client. `calls` has the product's, as (service, operation, request)."""

    def __init__(self, pass_on):
        self._pass_on, self.autoscaling = pass_on, Autoscaling()
        self.sagemaker = SageMaker(self.autoscaling)
        self.codebuild, self.price_list = CodeBuild(), PriceList()
        self.composite_alarms = {}  # the state of each, as moto cannot create them
        self.product_clients, self.calls = [], []
        self.before = self.after = lambda operation: None  # may raise, in place of a call or of its answer

    def handle(self, client, operation, request):
        service, model = client.meta.service_model.service_name, client.meta.service_model.operation_model(operation)
        is_products = any(client is one for one in self.product_clients)
        validate_parameters(request, model.input_shape)
        if service != "s3":
            check_limits(request, model.input_shape)
        if is_products:
            self.calls.append((service, operation, request))
            self.before(operation)
        ours = {
            "sagemaker": self.sagemaker,
            "sagemaker-runtime": self.sagemaker,
            "application-autoscaling": self.autoscaling,
            "codebuild": self.codebuild,
            "pricing": self.price_list,
        }
        assert service != "pricing" or client.meta.region_name == "us-east-1"
        if client.meta.region_name != "us-east-1":  # where nothing was ever made
            ours["sagemaker"] = SageMaker(Autoscaling())
        if service in ours:
            accepted = now()  # before its instances write their logs, which here they do within the call
            reply = copy.deepcopy(getattr(ours[service], xform_name(operation))(**copy.deepcopy(request)))
            if model.output_shape and service != "pricing":  # whose texts botocore would take for values to encode
                validate_parameters(reply, model.output_shape)
            reply["ResponseMetadata"] = {"HTTPHeaders": {"date": format_datetime(accepted, usegmt=True)}}
        else:
            reply = self._pass_on(client, operation, request)
        if operation == "DescribeAlarms" and "CompositeAlarm" in request.get("AlarmTypes", []):
            names = self.composite_alarms.keys() & request["AlarmNames"]
            reply["CompositeAlarms"] = [{"AlarmName": one, "StateValue": self.composite_alarms[one]} for one in names]
        if is_products:
            self.after(operation)
        return reply

    def last(self, operation):
        return next(request for _, name, request in reversed(self.calls) if name == operation)

    @property
    def operations(self):
        return [operation for _, operation, _ in self.calls]

    @property
    def changes(self):
        return [
            one
            for one in self.operations
            if not one.startswith(("Describe", "List", "Get", "BatchGet", "Head", "Filter"))
        ]

    def live(self, name="reviews"):
        """The configuration that an endpoint runs, its one variant, and that variant's model."""
        config = self.sagemaker.configs[self.sagemaker.endpoints[name]["EndpointConfigName"]]
        (variant,) = config["ProductionVariants"]
        return config, variant, self.sagemaker.models[variant["ModelName"]]

    def files(self, name=""):
        """The contents of the archive that the endpoint serves, or of the one `name` of its many."""
        if not (uri := self.live()[2]["PrimaryContainer"].get("ModelDataUrl")):
            return {}
        with tarfile.open(fileobj=io.BytesIO(boto3.client("s3").get_object(**place(uri + name))["Body"].read())) as tar:
            files = {one.name: tar.extractfile(one).read().decode() for one in tar if one.isfile()}
        return {name.removeprefix("./"): text for name, text in files.items() if name != "sagemaker-hf-archive.json"}

    def state(self):
        """All that the account holds, less times and generated ids. An alarm's action must name a live policy."""
        sagemaker, s3 = self.sagemaker, boto3.client("s3")
        buckets = [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]
        kept = ("EndpointConfigName", "EndpointStatus", "ProductionVariants")
        state = {
            "endpoints": {name: [one.get(key) for key in kept] for name, one in sagemaker.endpoints.items()},
            "configs": sagemaker.configs,
            "models": sagemaker.models,
            "components": {
                name: [one.get(key) for key in ("InferenceComponentStatus", "Specification", "RuntimeConfig")]
                for name, one in sagemaker.components.items()
            },
            "tags": {arn: tags for arn, tags in sagemaker.tags.items() if ":transform-job/" not in arn},
            "scaling": self.autoscaling.targets,
            "alarms": {one["AlarmName"]: one for one in boto3.client("cloudwatch").describe_alarms()["MetricAlarms"]},
            "buckets": buckets,
            "objects": [one["Key"] for name in buckets for one in s3.list_objects_v2(Bucket=name).get("Contents", [])],
        }
        text = json.dumps(state, default=str)
        for target in self.autoscaling.targets.values():
            for name, policy in target["policies"].items():
                text = text.replace(policy["PolicyARN"], f"the policy {name}")
        passing = regex.compile("CreationTime|Timestamp|ScalableTargetARN|StateReason")
        return json.loads(
            text, object_hook=lambda one: {key: value for key, value in one.items() if not passing.search(key)}
        )
