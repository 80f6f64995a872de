"""`deploy`, as Python and the command line call it."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sagemaker_hf_inference.aws import variables, versions
from sagemaker_hf_inference.aws.account import Account
from sagemaker_hf_inference.aws.containers import Version
from sagemaker_hf_inference.aws.endpoints import changes, existing, plan
from sagemaker_hf_inference.aws.endpoints.options import Hosting, Safeguards
from sagemaker_hf_inference.aws.endpoints.rollout import Rollout
from sagemaker_hf_inference.aws.options import Container, Controls, Override, read_override
from sagemaker_hf_inference.aws.uploads import Bucket


def deploy(
    model: str,
    *,
    name: str,
    role: str,
    image: str,
    instance_type: str | None = None,
    min_instances: int | None = None,
    max_instances: int | None = None,
    scaling_target: float | None = None,
    volume_size: int | None = None,
    startup_timeout: int | None = None,
    download_timeout: int | None = None,
    ami_version: str | None = None,
    serverless: bool = False,
    memory: int = 4096,
    max_concurrency: int = 10,
    asynchronous: bool = False,
    async_output: str | None = None,
    multi_model: bool = False,
    code: str | None = None,
    revision: str | None = None,
    task: str | None = None,
    server: str | None = None,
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

    The arguments are the flags of `sagemaker-hf deploy`; see docs/endpoints.md. An update first prints what it changes.
    """
    environment = variables.from_flags(
        env, HF_MODEL_REVISION=revision, HF_TASK=task, SAGEMAKER_HF_SERVER=server, SAGEMAKER_HF_PRECISION=precision
    )
    container = Container(str(model), image, role, environment, code, multi_model)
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
        asynchronous=asynchronous or bool(async_output),
        async_output=async_output,
        multi_model=multi_model,
    )
    safeguards = Safeguards(canary, _listed(alarms), create_alarms, alarm_latency, test_request, target_model)
    patches = read_override(override, existing.RESOURCES)
    options = plan.Options(container, controls, hosting, safeguards, patches, _listed(unset))
    version_name = versions.new_name(name)
    account = Account(region, dry_run=dry_run)
    with tempfile.TemporaryDirectory() as scratch:
        planned = plan.make(Version(account, Bucket(account, bucket), name, version_name, Path(scratch)), options)
        if planned.before:
            print(*changes.lines(planned), sep="\n", flush=True)
        Rollout(planned).run()


def _listed(names: Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
