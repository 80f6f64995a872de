"""Delete an endpoint, and all else that we made for it."""

import logging

from sagemaker_hf_inference.aws import containers, versions
from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.endpoints import alarms, existing
from sagemaker_hf_inference.aws.endpoints.scaling import Target
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)


def delete(name: str, *, region: str | None = None) -> None:
    """Delete an endpoint that `deploy` made, with its configuration, model, upload, autoscaling and alarms."""
    account = Account(region)
    if not (endpoint := existing.when_idle(account, name)):
        raise AwsError(f"There is no endpoint {name} in {account.region}. Check the name and --region.")
    if versions.tags_of(account, endpoint["EndpointArn"]).get(versions.OWNER_TAG) != name:
        raise AwsError(
            f"`deploy` did not make {name}, so it stays. Use `aws sagemaker delete-endpoint` if you mean it."
        )
    for variant in endpoint.get("ProductionVariants", []):
        Target(account, name, variant["VariantName"]).remove()
    account.call("sagemaker", "delete_endpoint", EndpointName=name)
    try:
        alarms.remove(account, alarms.all_names(name))
    except CallError as error:  # those who never made an alarm need no permission for them
        logger.warning("Any alarms whose names start with %s stay. %s", alarms.name_of(name, ""), error)
    remove_version(account, name, endpoint["EndpointConfigName"])


def remove_version(
    account: Account, endpoint: str, config_name: str, successor: containers.Model | None = None
) -> None:
    """Delete a configuration of ours, with its model, but nothing that the model's `successor` uses."""
    config = account.find("sagemaker", "describe_endpoint_config", EndpointConfigName=config_name)
    if config and versions.is_ours(endpoint, config_name, versions.tags_of(account, config["EndpointConfigArn"])):
        for variant in config["ProductionVariants"]:
            containers.remove_model(account, endpoint, variant["ModelName"], successor)
        account.call("sagemaker", "delete_endpoint_config", EndpointConfigName=config_name)
