"""Create, update and delete endpoints. Whatever fails is taken back."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from sagemaker_hf_inference.aws import containers, scaling
from sagemaker_hf_inference.aws.account import OWNER_TAG, Account, Undo, tag_list
from sagemaker_hf_inference.aws.hosting import Hosting
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.errors import AwsError

logger = logging.getLogger(__name__)

_BUSY = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


def deploy(
    model: str,
    *,
    name: str,
    role: str,
    image: str,
    instance_type: str | None = None,
    min_instances: int | None = None,
    max_instances: int | None = None,
    serverless: bool = False,
    memory: int = 4096,
    max_concurrency: int = 10,
    asynchronous: bool = False,
    async_output: str | None = None,
    multi_model: bool = False,
    code: str | None = None,
    task: str | None = None,
    server: str | None = None,
    precision: str | None = None,
    env: Mapping[str, str] | None = None,
    bucket: str | None = None,
    region: str | None = None,
    dry_run: bool = False,
) -> None:
    """Create the endpoint `name`, or update it in place, and wait until it serves. Raises AwsError if it does not."""
    asynchronous = asynchronous or bool(async_output)
    hosting = Hosting(
        instance_type, min_instances, max_instances, serverless, memory, max_concurrency, asynchronous, multi_model
    )
    environment = hosting.environment | containers.variables(env, task, server, precision)
    account, version = Account(region, dry_run=dry_run), containers.versioned(name)
    before = _settled(account, name)
    if before and before["EndpointStatus"] != "InService":
        raise AwsError(f"The endpoint {name} is {before['EndpointStatus']}, and cannot be updated. Delete it first.")

    with Undo() as undo:
        store, container = (
            Bucket(account, bucket, undo),
            containers.Container(str(model), image, role, environment, code, multi_model),
        )
        containers.create_model(account, undo, store, name, version, container)
        running = sum(variant.get("CurrentInstanceCount", 0) for variant in before.get("ProductionVariants", []))
        config: dict[str, Any] = {"ProductionVariants": [hosting.variant(version, running)], "Tags": tag_list(name)}
        if asynchronous:
            answers = async_output or f"s3://{store.name}/sagemaker-hf/{name}/answers/"
            config["AsyncInferenceConfig"] = {"OutputConfig": {"S3OutputPath": answers}}
        account.call("sagemaker", "create_endpoint_config", EndpointConfigName=version, **config)
        undo.add(f"delete the configuration {version}", partial(_delete_config, account, version))
        _roll_out(account, undo, name, version, before, hosting)
    if before:
        try:
            _remove_version(account, name, before["EndpointConfigName"], still_used=str(model))
        except AwsError as error:
            logger.warning("The update is done, but the version before it was not removed. %s", error)


def _roll_out(account: Account, undo: Undo, name: str, version: str, before: dict[str, Any], hosting: Hosting) -> None:
    wanted = earlier = scaling.current(account, name) if before else None
    if earlier:  # SageMaker refuses to change the instance type under it
        scaling.remove(account, name)
        undo.add(f"put back the autoscaling of {name}", partial(scaling.apply, account, name, earlier))
    if before:
        account.call("sagemaker", "update_endpoint", EndpointName=name, EndpointConfigName=version)
        undo.add(
            f"return {name} to its configuration", partial(_roll_back, account, name, before["EndpointConfigName"])
        )
    else:
        account.call("sagemaker", "create_endpoint", EndpointName=name, EndpointConfigName=version, Tags=tag_list(name))
        undo.add(f"delete the endpoint {name}", partial(_delete_endpoint, account, name))

    # A failed update ends InService too, on the configuration that it had.
    after = _settled(account, name)
    if not account.dry_run and (after.get("EndpointStatus"), after.get("EndpointConfigName")) != ("InService", version):
        reason = after.get("FailureReason", "SageMaker gave no reason")
        raise AwsError(
            f"{name} did not come up: {reason}\n{account.last_log_lines(f'/aws/sagemaker/Endpoints/{name}')}"
        )

    minimum = hosting.min_instances or 1
    if hosting.min_instances or hosting.max_instances or hosting.serverless:
        maximum = hosting.max_instances or minimum
        wanted = (
            scaling.planned(name, minimum, maximum, asynchronous=hosting.asynchronous) if maximum > minimum else None
        )
    if wanted:
        undo.add(f"take the autoscaling off {name}", partial(scaling.remove, account, name))
        scaling.apply(account, name, wanted)


def delete(name: str, *, region: str | None = None) -> None:
    """Delete an endpoint that `deploy` made, with its configuration, model, upload and autoscaling."""
    account = Account(region)
    if not (endpoint := _settled(account, name)):
        raise AwsError(f"There is no endpoint {name} in {account.region}. Check the name and --region.")
    if account.tags(endpoint["EndpointArn"]).get(OWNER_TAG) != name:
        raise AwsError(
            f"`deploy` did not make {name}, so it stays. Use `aws sagemaker delete-endpoint` if you mean it."
        )
    scaling.remove(account, name)
    _delete_endpoint(account, name)
    _remove_version(account, name, endpoint["EndpointConfigName"])


def _settled(account: Account, name: str) -> dict[str, Any]:
    """Wait until an endpoint is not changing, as until then it can be neither updated nor deleted."""
    return account.wait(
        partial(account.find, "sagemaker", "describe_endpoint", EndpointName=name), "EndpointStatus", _BUSY
    )


def _roll_back(account: Account, name: str, config: str) -> None:
    if _settled(account, name).get("EndpointConfigName") != config:
        account.call("sagemaker", "update_endpoint", EndpointName=name, EndpointConfigName=config)
        _settled(account, name)


def _delete_endpoint(account: Account, name: str) -> None:
    if _settled(account, name):
        account.call("sagemaker", "delete_endpoint", EndpointName=name)


def _delete_config(account: Account, config: str) -> None:
    account.call("sagemaker", "delete_endpoint_config", EndpointConfigName=config)


def _remove_version(account: Account, name: str, config_name: str, still_used: str = "") -> None:
    config = account.find("sagemaker", "describe_endpoint_config", EndpointConfigName=config_name)
    if config and account.tags(config["EndpointConfigArn"]).get(OWNER_TAG) == name:
        for variant in config["ProductionVariants"]:
            containers.remove_model(account, name, variant["ModelName"], still_used)
        _delete_config(account, config_name)
