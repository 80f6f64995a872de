"""Refuse a model that would not start on SageMaker, or that would leave an endpoint without its script."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path

from sagemaker_hf_inference.aws.account import Account, CallError
from sagemaker_hf_inference.aws.artifacts import Artifacts, Source, is_multi_model, models_in, uri_in
from sagemaker_hf_inference.aws.scripts import ScriptPlace, requirements_in
from sagemaker_hf_inference.core.errors import AwsError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.adapter import BASE, Adapter

logger = logging.getLogger(__name__)

MAX_VARIABLE_BYTES = 1024

_MAX_MODELS = 10  # that are searched under a multi-model prefix, which may hold thousands
_REQUIREMENT = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)
_NO_INDEX = re.compile(rb"^[ \t]*--no-index\b", re.MULTILINE)


def check_variables(variables: Mapping[str, str], settings: Settings) -> None:
    for name in (name for name, value in variables.items() if len(value.encode()) > MAX_VARIABLE_BYTES):
        raise AwsError(f"{name} is longer than SageMaker's {MAX_VARIABLE_BYTES:,} bytes. Put it in the model's files.")
    if sum(len((name + value).encode()) for name, value in variables.items()) > 32 * 1024:
        raise AwsError("The variables are longer than SageMaker's 32 KB in all. Put some in the model's files.")
    if settings.api_key:
        raise AwsError(
            "With SAGEMAKER_HF_API_KEY every request would be refused, as SageMaker passes no Authorization header on. "
            "IAM guards it there. Leave the variable out and, in an update, add --unset env:SAGEMAKER_HF_API_KEY."
        )


def check_isolated(account: Account, artifacts: Artifacts, variables: Mapping[str, str]) -> None:
    """Refuse a model that must download something, as its container will have no network."""
    switched_on = {name for name, value in variables.items() if value.lower() in ("1", "true", "yes", "on")}
    if "HF_HUB_OFFLINE" not in switched_on:  # which says that the image's cache holds the model
        _check_weights(artifacts, variables.get("HF_MODEL_ID"))
    for place, text in () if "PIP_NO_INDEX" in switched_on else _requirements(account, artifacts):
        if _REQUIREMENT.search(text) and not _NO_INDEX.search(text):
            raise AwsError(
                f"Under network isolation, pip cannot install the requirements.txt of {place}. Build its packages into "
                "the image and remove it, or put their wheels beside it and add `--no-index` and `--find-links .`."
            )


def _check_weights(artifacts: Artifacts, model_id: str | None) -> None:
    if model_id:
        raise AwsError(
            f"Under network isolation, {model_id} cannot be fetched from the Hub. "
            f"Run `hf download {model_id} --local-dir model`, and give that folder."
        )
    for adapter in (Adapter.of(Path(one.local.folder)) for one in artifacts.uploads.values() if one.local):
        if adapter and not (adapter.local_base() or adapter.has_whole_weights):
            raise AwsError(
                f"Under network isolation, the adapter's base, {adapter.base_name}, cannot be fetched from the Hub. "
                f"Save it in {adapter.folder / BASE}."
            )


def _requirements(account: Account, artifacts: Artifacts) -> Iterator[tuple[object, bytes]]:
    uploads = artifacts.uploads.values()
    for file in (Path(one.local.requirements) for one in uploads if one.local and one.local.requirements):
        yield file.parent, file.read_bytes()
    with_own_script = [one.stored for one in uploads if one.is_unchanged or not one.old_script]
    for model in filter(None, with_own_script if uploads else [artifacts.uri]):
        try:
            yield model, requirements_in(account, model)
        except CallError as error:  # only the role must be able to read it
            logger.warning("Could not see whether %s has a requirements.txt. %s", model, error)


def check_script_is_kept(source: Source, variables: Mapping[str, str]) -> None:
    """Stop an update that brings a model without a script to an endpoint with one. `variables` are the new ones."""
    account, endpoint, old = source.version.account, source.version.owner, uri_in(source.earlier)
    if not old or source.files == old or source.options.code or source.drops_code:
        return
    old_variables = source.earlier.get("Environment", {})
    before, after = ScriptPlace(old_variables), ScriptPlace(variables)
    if after.is_outside_the_model and (variables.get("SAGEMAKER_HF_CODE") or not before.is_outside_the_model):
        return  # a script in the image comes first, or has just been named

    # Only the role must be able to read the models, so this user may not be.
    try:
        models = _models(account, source.files, is_multi=source.multi_model)
        lacking = [name for name, model in models.items() if not after.is_filled_in(account, model)]
        which = f"{source.model} ({', '.join(lacking)})" if any(lacking) else source.model
        finding = f"{which} brings none, so nothing was changed. {_ways_on(source, after)}"
    except CallError as error:
        models, lacking = {}, []
        finding = (
            f"whether {source.model} brings one cannot be seen, so nothing was changed. "
            f"Let this user read it, or add --unset code to deploy it as it is. {error}"
        )
    if models and not lacking:
        return
    try:
        replaced: Iterable[str]
        if len(lacking) < len(models):  # some of the new models have a script, so only the others' namesakes count
            replaced = [old + name for name in lacking if is_multi_model(source.earlier)]
        else:
            replaced = _models(account, old, is_multi=is_multi_model(source.earlier)).values()
        is_named = old_variables.get("SAGEMAKER_PROGRAM") and not before.is_outside_the_model
        if is_named or any(before.is_filled_in(account, model) for model in replaced):
            raise AwsError(f"{endpoint} has a script, and {finding}")
    except CallError as error:
        raise AwsError(f"{endpoint} may have a script ({error}), and {finding}") from None


def _models(account: Account, files: str | None, *, is_multi: bool) -> dict[str, str]:
    """Where each model is, by its name on a multi-model endpoint."""
    if not (files and is_multi):
        return {"": files} if files else {}
    if not files.startswith("s3://"):
        return {name: str(path) for name, path in models_in(Path(files).expanduser()).items()}
    uris = islice((uri for uri, size in account.objects(files) if size), _MAX_MODELS)
    return {uri.removeprefix(files): uri for uri in uris}


def _ways_on(source: Source, place: ScriptPlace) -> str:
    is_prefix = source.multi_model and source.model.startswith("s3://")
    give = "Pack each model with `sagemaker-hf package --code DIR`" if is_prefix else "Add --code DIR"
    message = f"{give} to give it one, or add --unset code to serve without. To keep both as they are, leave MODEL out."
    if place.file_name != Settings.program:
        message += (
            f" SAGEMAKER_PROGRAM is set, and {place.file_name} is in none of the new model's folders; "
            "if its script is inference.py, add --unset env:SAGEMAKER_PROGRAM."
        )
    return message
