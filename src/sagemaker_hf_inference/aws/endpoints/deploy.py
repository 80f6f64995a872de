"""`deploy`, as Python and the command line call it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sagemaker_hf_inference.aws import artifacts, variables, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.endpoints import changes, existing, plan
from sagemaker_hf_inference.aws.endpoints.options import FLAG_VARIABLES, Hosting, Options, Safeguards
from sagemaker_hf_inference.aws.endpoints.rollout import Rollout
from sagemaker_hf_inference.aws.options import Container, Controls, Override, read_override
from sagemaker_hf_inference.aws.uploads import Bucket
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.core.errors import AwsError


def deploy(
    model: str | os.PathLike[str] | None = None,
    *,
    name: str,
    role: str | None = None,
    image: str | None = None,
    instance_type: str | None = None,
    min_instances: int | None = None,
    max_instances: int | None = None,
    scaling_target: float | None = None,
    volume_size: int | None = None,
    startup_timeout: int | None = None,
    download_timeout: int | None = None,
    ami_version: str | None = None,
    serverless: bool | None = None,
    memory: int | None = None,
    max_concurrency: int | None = None,
    asynchronous: bool | None = None,
    async_output: str | None = None,
    multi_model: bool | None = None,
    code: str | None = None,
    revision: str | None = None,
    task: str | None = None,
    server: str | None = None,
    engine: str | None = None,
    precision: str | None = None,
    env: Mapping[str, str] | None = None,
    subnets: Sequence[str] | None = None,
    security_groups: Sequence[str] | None = None,
    network_isolation: bool = False,
    kms_key: str | None = None,
    tags: Mapping[str, str] | None = None,
    capture: str | None = None,
    override: Override | None = None,
    unset: Sequence[str] | None = None,
    canary: int | None = None,
    alarms: Sequence[str] | None = None,
    create_alarms: bool = False,
    alarm_latency: float | None = None,
    test_request: str | os.PathLike[str] | None = None,
    target_model: str | None = None,
    bucket: str | None = None,
    region: str | None = None,
    dry_run: bool = False,
) -> None:
    """Create the endpoint `name`, or update it in place, and wait until it serves. Raises AwsError if it does not.

    The arguments are the flags of `sagemaker-hf deploy`; see docs/endpoints.md.
    An update keeps all that it is not given, the model included, and first prints what it changes.
    """
    flags = {"revision": revision, "task": task, "server": server, "engine": engine, "precision": precision}
    environment = variables.from_flags(env, **{FLAG_VARIABLES[flag]: value for flag, value in flags.items()})
    # An empty text, as from a shell's variable that is not set, must not pass for "keep it".
    for flag, value in {"MODEL": model, "--role": role, "--image": image}.items():
        if value == "":
            raise AwsError(f"{flag} is empty. Give it a value, or leave it out.")
    container = Container(str(model or ""), image or "", role or "", environment, code)
    controls = Controls(
        subnets=_listed(subnets),
        security_groups=_listed(security_groups),
        network_isolation=network_isolation,
        kms_key=kms_key,
        tags=tags or {},
        capture=capture,
        ami_version=ami_version,
    )
    hosting = Hosting(
        instance_type=instance_type,
        min_instances=min_instances,
        max_instances=max_instances,
        scaling_target=scaling_target,
        volume_size=volume_size,
        startup_timeout=startup_timeout,
        download_timeout=download_timeout,
        serverless=serverless,
        memory=memory,
        max_concurrency=max_concurrency,
        asynchronous=True if async_output else asynchronous,
        async_output=async_output,
        multi_model=multi_model,
    )
    safeguards = Safeguards(canary, _listed(alarms), create_alarms, alarm_latency, test_request, target_model)
    patches = read_override(override, existing.RESOURCES)
    options = Options(container, controls, hosting, safeguards, bucket, patches, _listed(unset))
    version_name = versions.new_name(name)
    account = Account(region, dry_run=dry_run)
    with tempfile.TemporaryDirectory() as scratch:
        planned = plan.make(Version(account, Bucket(account, bucket), name, version_name, Path(scratch)), options)
        if planned.before:
            print(*changes.lines(planned, options), sep="\n", flush=True)
        Rollout(planned).run()
    if not dry_run:
        print(_next_steps(planned, f" --region {region}" if region else ""))


def _next_steps(planned: plan.Plan, region_flag: str) -> str:
    name = planned.version.owner
    target = " --target-model NAME.tar.gz" if artifacts.is_multi_model(planned.model.container) else ""
    call = f"`sagemaker-hf invoke --endpoint {name}{region_flag}{target} TEXT`"
    if "AsyncInferenceConfig" in planned.config:
        call = "boto3's invoke_endpoint_async"
    is_ours = not planned.before or planned.before.is_ours
    end = f" It bills until `sagemaker-hf delete {name}{region_flag}`." if is_ours else ""
    return f"{name} is in service. Call it with {call}.{end}"


def _listed(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
