"""Whether a deployment keeps the image that is there, or gets ours."""

import shlex
from collections.abc import Iterator

from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.api import VARIANT, Fields
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.images.image import (
    Image,
    built_kind,
    leaves_the_toolkit,
    needed_kind,
    toolkit_framework,
)
from sagemaker_hf_inference.aws.instances import Instance
from sagemaker_hf_inference.aws.options import EndpointOptions

_FOR_OUR_SERVER = {"model", "code", "engine", "precision", "server"}
# These say where and how to deploy, and are no change in themselves.
_NO_CHANGE = {"role", "region", "bucket", "dry_run", "component", "canary", "alarms", "test_request", "target_model"}


def image_to_build(account: Account, options: EndpointOptions, before: Existing, kept: str | None) -> Image | None:
    """`kept` is the earlier image, unless that is unset."""
    instance = Instance(options.instance_type or before.variant.get("InstanceType", ""))
    if options.image or (kept and not (options.base_image or options.build_role or _is_due(options, before, instance))):
        return None
    return Image.needed_by(account, options, instance, before.container.get("Image", ""))


def _is_due(options: EndpointOptions, before: Existing, instance: Instance) -> bool:
    earlier = before.container["Image"]
    if kind := built_kind(earlier):
        return kind != needed_kind(options, instance, earlier)
    # Who only turns on capture for the toolkit's endpoint, or gives it more instances, expects no other server.
    changes = options.given.keys() - _NO_CHANGE
    changes -= {"create_alarms", "alarm_latency"} if options.canary or options.alarms or options.test_request else set()
    changes -= {"instance_type"} if instance.type == before.variant.get("InstanceType") else set()
    return bool(toolkit_framework(earlier)) and (not changes or bool(changes & _FOR_OUR_SERVER))


def notes_on_the_server(options: EndpointOptions, before: Existing, image: str, config: Fields) -> Iterator[str]:
    earlier = before.container.get("Image", "")
    if toolkit_framework(image) and not options.image and before.adapter is None:
        yield "Server: still AWS's toolkit. To move to ours as well, add --unset image."
    elif leaves_the_toolkit(earlier, image):
        back = ["sagemaker-hf", "deploy", "--name", options.name, "--image", earlier]
        back += ["--component", before.component.name] if before.component else []
        back += ["--region", options.region] if options.region else []
        if (ami := before.variant.get("InferenceAmiVersion")) != config[VARIANT].get("InferenceAmiVersion"):
            back += ["--ami-version", ami] if ami else ["--unset", "ami-version"]
        yield f"Server: ours, in place of AWS's toolkit. To go back: {shlex.join(back)}"
