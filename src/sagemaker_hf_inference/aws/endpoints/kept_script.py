"""Stop an update whose new model would leave the endpoint without its script."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from sagemaker_hf_inference.aws import artifacts, scripts
from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.aws.options import Container
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.source import split_s3_uri

_MAX_MODELS = 10  # that are searched under a multi-model prefix, which may hold thousands


def check(version: Version, container: Container, earlier: Fields, variables: dict[str, str]) -> None:
    """`earlier` is the container in service, and `variables` are those of the new one."""
    old, new = artifacts.uri_in(earlier), artifacts.source_of(container, earlier)
    if not old or new == old or container.code or container.drops_code:
        return
    account, endpoint, old_variables = version.account, version.owner, earlier.get("Environment", {})
    before, after = (Settings.read(scripts.variables_in(one)) for one in (old_variables, variables))
    if scripts.is_outside_the_model(after) and (after.code or not scripts.is_outside_the_model(before)):
        return  # a script in the image comes first, or has just been named

    # Only the role must be able to read the models, so this user may not be.
    unreadable = None
    try:
        models = _models(account, new, is_multi=container.multi_model)
        lacking = [name for name, source in models.items() if not scripts.is_in(account, source, after)]
    except CallError as error:
        models, lacking, unreadable = {}, [], error
    if models and not lacking:
        return
    try:
        is_named = old_variables.get("SAGEMAKER_PROGRAM") and not scripts.is_outside_the_model(before)
        replaced = _replaced(account, earlier, lacking if len(lacking) < len(models) else None)
        if not is_named and not any(scripts.is_in(account, source, before) for source in replaced):
            return
        cause = f"{endpoint} has a script"
    except CallError as error:
        cause = f"{endpoint} may have a script ({error})"
    if unreadable:
        raise AwsError(
            f"{cause}, and whether {container.model} brings one cannot be seen, so nothing was changed. "
            f"Let this user read it, or add --unset code to deploy it as it is. {unreadable}"
        )
    which = f"{container.model} ({', '.join(lacking)})" if any(lacking) else container.model
    raise AwsError(f"{cause}, and {which} brings none, so nothing was changed. {_ways_on(container, after)}")


def _replaced(account: Account, earlier: Fields, names: list[str] | None) -> Iterable[str]:
    """The models in service. Where some new ones have a script, only those count whose `names` are without."""
    uri, is_multi = artifacts.uri_in(earlier), artifacts.is_multi_model(earlier)
    if names is None:
        return _models(account, uri, is_multi=is_multi).values()
    return [f"{uri}{name}" for name in names if is_multi]


def _models(account: Account, source: str | None, *, is_multi: bool) -> dict[str, str]:
    """Where each model is, by its name on a multi-model endpoint."""
    if not source:
        return {}
    if not is_multi:
        return {"": source}
    if not source.startswith("s3://"):
        return {name: str(path) for name, path in artifacts.models_in(Path(source).expanduser()).items()}
    bucket, prefix = split_s3_uri(source)
    listing = account.find_all("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
    keys = islice((entry["Key"] for entry in listing if entry["Size"]), _MAX_MODELS)
    return {key.removeprefix(prefix): f"s3://{bucket}/{key}" for key in keys}


def _ways_on(container: Container, settings: Settings) -> str:
    is_prefix = container.multi_model and container.model.startswith("s3://")
    give = "Pack each model with `sagemaker-hf package --code DIR`" if is_prefix else "Add --code DIR"
    message = f"{give} to give it one, or add --unset code to serve without. To keep both as they are, leave MODEL out."
    if (name := scripts.file_name(settings)) != scripts.file_name(Settings()):
        message += (
            f" SAGEMAKER_PROGRAM is set, and {name} is in none of the new model's folders; "
            "if its script is inference.py, add --unset env:SAGEMAKER_PROGRAM."
        )
    return message
