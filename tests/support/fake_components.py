"""The calls for inference components of the stand-in for SageMaker, which moto lacks."""

import copy

import boto3

from tests.support.aws_basics import error, now, place, write_log

PRIVATE = ("polls", "next")
HEADER_NEEDED = "Inference Component Name header is required for endpoints to which you plan to deploy components."


def refuse_if(condition, message):
    if condition:
        raise error("ValidationException", message)


class Components:
    """A part of `SageMaker`."""

    def _idle_component(self, name):
        component = self._get("inference component", self.components, name)
        refuse_if("polls" in component, "Cannot change an inference component that is in progress")
        return component

    def _check_specification(self, endpoint, specification, runtime):
        config = self.configs[self._idle(endpoint)["EndpointConfigName"]]
        (variant,) = config["ProductionVariants"]
        refuse_if(self.endpoints[endpoint]["EndpointStatus"] != "InService", "The endpoint is not in service")
        refuse_if("ModelName" in variant, "The endpoint does not support inference components")
        if base := specification.get("BaseInferenceComponentName"):
            assert self._idle_component(base)["EndpointName"] == endpoint and not runtime
            assert specification.keys() == {"BaseInferenceComponentName", "Container"}
            assert list(specification["Container"]) == ["ArtifactUrl"]
            boto3.client("s3").head_object(**place(specification["Container"]["ArtifactUrl"]))
            return
        assert "Container" not in specification
        model, needs = self.describe_model(specification["ModelName"]), specification["ComputeResourceRequirements"]
        for setting in ("VpcConfig", "EnableNetworkIsolation"):
            refuse_if(model.get(setting) != config.get(setting), f"{setting} must be that of the endpoint")
        has_accelerator = variant["InstanceType"].startswith(("ml.g", "ml.p", "ml.inf"))
        refuse_if(has_accelerator != ("NumberOfAcceleratorDevicesRequired" in needs), "Wrong number of accelerators")

    def _start_component(self, component, status, specification, runtime):
        component.pop("FailureReason", None)
        component |= {"InferenceComponentStatus": status, "LastModifiedTime": now(), "polls": 2}
        component["next"] = specification, runtime
        if specification:
            name = specification.get("BaseInferenceComponentName") or component["InferenceComponentName"]
            line = f"loading {specification.get('ModelName') or 'an adapter'}"
            write_log(f"/aws/sagemaker/InferenceComponents/{name}", f"AllTraffic/i-{next(self._instances)}", line)
        return {"InferenceComponentArn": component["InferenceComponentArn"]}

    def create_inference_component(self, Specification, RuntimeConfig=None, **request):
        name, endpoint = request["InferenceComponentName"], request["EndpointName"]
        self._check_specification(endpoint, Specification, RuntimeConfig)
        variant = self._variants(endpoint)[0]["VariantName"]
        if "ModelName" in Specification:
            assert RuntimeConfig and request["VariantName"] == variant
        arn = self._store("inference-component", self.components, name, request)
        about = {"InferenceComponentArn": arn, "EndpointArn": self.endpoints[endpoint]["EndpointArn"]}
        self.components[name] |= about | {"VariantName": variant, "Specification": Specification}
        return self._start_component(self.components[name], "Creating", Specification, RuntimeConfig)

    def update_inference_component(self, InferenceComponentName, Specification, RuntimeConfig=None, **more):
        component = self._idle_component(InferenceComponentName)
        self._check_specification(component["EndpointName"], Specification, RuntimeConfig)
        component |= {f"Last{name}": value for name, value in more.items()}
        return self._start_component(component, "Updating", Specification, RuntimeConfig)

    def update_inference_component_runtime_config(self, InferenceComponentName, DesiredRuntimeConfig):
        component = self._idle_component(InferenceComponentName)
        return self._start_component(component, "Updating", None, DesiredRuntimeConfig)

    def delete_inference_component(self, InferenceComponentName):
        component = self._idle_component(InferenceComponentName)
        bases = [one["Specification"].get("BaseInferenceComponentName") for one in self.components.values()]
        assert InferenceComponentName not in bases
        self._start_component(component, "Deleting", None, None)
        return {}

    def describe_inference_component(self, InferenceComponentName):
        component = self._get("inference component", self.components, InferenceComponentName)
        if "polls" in component:
            component["polls"] -= 1
            if not component["polls"]:
                self._finish_component(component)
                return self.describe_inference_component(InferenceComponentName)
        shown = copy.deepcopy({key: value for key, value in component.items() if key not in PRIVATE})
        if model := self.models.get(shown["Specification"].get("ModelName")):  # with the image that it has resolved
            image = {"SpecifiedImage": model["PrimaryContainer"]["Image"]}
            shown["Specification"]["Container"] = {"DeployedImage": image}
        return shown

    def _finish_component(self, component):
        (specification, runtime), status = component.pop("next"), component["InferenceComponentStatus"]
        del component["polls"]
        component |= {"InferenceComponentStatus": "InService", "LastModifiedTime": now()}
        if status == "Deleting":
            del self.tags[component["InferenceComponentArn"]], self.components[component["InferenceComponentName"]]
        elif failure := self.component_failures.pop(component["InferenceComponentName"], None):
            component["FailureReason"] = failure
            component["InferenceComponentStatus"] = "Failed" if status == "Creating" else "InService"
        else:
            component["Specification"] = specification or component["Specification"]
            if runtime:
                self.set_copies(component["InferenceComponentName"], runtime["CopyCount"])

    def set_copies(self, name, count):
        self.components[name]["RuntimeConfig"] = {"DesiredCopyCount": count, "CurrentCopyCount": count}

    def list_inference_components(self, EndpointNameEquals, NextToken="0"):
        fields = ("CreationTime", "LastModifiedTime", "VariantName", "EndpointName", "EndpointArn")
        found = [
            {key: value for key, value in one.items() if key in fields or key.startswith("InferenceComponent")}
            for one in self.components.values()
            if one["EndpointName"] == EndpointNameEquals
        ]
        start = int(NextToken)
        more = {"NextToken": str(start + 2)} if len(found) > start + 2 else {}
        return {"InferenceComponents": found[start : start + 2]} | more

    def _check_called_component(self, endpoint, name):
        if "ModelName" in self._variants(endpoint)[0]:
            assert name is None
            return
        if name is None:
            raise error("ValidationError", HEADER_NEEDED)
        component = self._get("inference component", self.components, name)
        model = self.components.get(component["Specification"].get("BaseInferenceComponentName"), component)
        if not model["RuntimeConfig"]["CurrentCopyCount"]:
            raise error("ValidationError", "Inference Component has no capacity to process this request.")
