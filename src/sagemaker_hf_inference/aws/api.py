"""Build AWS's requests, and check them against botocore's models, so that a bad one is refused before any upload.

Until a request is sent, its `Tags` are a dict and its one production variant stands without a list, so that both merge
and compare like any other field.
"""

import difflib
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import botocore.session
import regex
import yaml
from botocore.validate import ParamValidator

from sagemaker_hf_inference.aws.options import File
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)

Fields = dict[str, Any]

VARIANT = "ProductionVariants"

_OUR_NAMES = {
    f"{one}Name" for one in ("Model", "EndpointConfig", "Endpoint", "InferenceComponent", "TransformJob", "Variant")
}


def merged(fields: Mapping[str, Any], *patches: Mapping[str, Any]) -> Fields:
    """Apply JSON merge patches: objects merge, None deletes, and all else replaces."""
    result = deepcopy(dict(fields))
    for name, value in (item for patch in patches for item in patch.items()):
        if value is None:
            result.pop(name, None)
        elif isinstance(value, Mapping):
            result[name] = merged(result[name] if isinstance(result.get(name), dict) else {}, value)
        else:
            result[name] = deepcopy(value)
    return result


def given(**fields: Any) -> Fields:
    """Those of `fields` that have a value."""
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def as_request(fields: Fields, **patch: Any) -> Fields:
    """`fields` and a merge patch, with the tags and the variant in the lists that AWS takes."""
    request = merged(fields, patch)
    if tags := request.pop("Tags", None):
        request["Tags"] = [{"Key": key, "Value": value} for key, value in tags.items()]
    if VARIANT in request:
        request[VARIANT] = [request[VARIANT]]
    return request


def read_override(override: File | Mapping[str, Any] | None, resources: Collection[str]) -> dict[str, Fields]:
    """A merge patch for each resource, from a JSON or YAML file or a dict."""
    try:
        is_file = override and not isinstance(override, Mapping)
        patches = yaml.safe_load(Path(str(override)).expanduser().read_bytes()) if is_file else override or {}
    except (OSError, yaml.YAMLError) as error:
        raise AwsError(f"--override must be a JSON or YAML file that can be read: {error}") from None
    if not isinstance(patches, Mapping) or not all(
        name in resources and isinstance(patch, Mapping) for name, patch in patches.items()
    ):
        raise AwsError(f"At its top, --override may have only these, each with an object: {', '.join(resources)}.")
    return {name: _as_patch(name, dict(patches.get(name, {}))) for name in resources}


def _as_patch(resource: str, fields: Fields) -> Fields:
    """Check a resource's override, and take its tags and variant out of their lists."""
    try:
        if isinstance(fields.get("Tags"), list):
            fields["Tags"] = {tag["Key"]: tag["Value"] for tag in fields["Tags"]}
        if isinstance(fields.get(VARIANT), list):
            (fields[VARIANT],) = fields[VARIANT]
        variant, container, _ = [dict(fields.get(name, {})) for name in (VARIANT, "PrimaryContainer", "Tags")]
        values = dict(container.get("Environment") or {}).values()
    except (TypeError, KeyError, ValueError):
        raise AwsError(
            f"In --override, {resource} may have one production variant, one PrimaryContainer whose Environment is an "
            "object, and Tags that each have a Key and a Value."
        ) from None
    if not all(isinstance(value, str | None) for value in values):
        raise AwsError("In --override, Environment must give each variable a text. Put quotes around numbers.")
    if ours := sorted((_OUR_NAMES & {*fields, *variant}) | ({"Containers", "ShadowProductionVariants"} & {*fields})):
        raise AwsError(f"--override cannot set {ours[0]}: this command names its resources, and runs one container.")
    return fields


@cache
def _service_model(service: str) -> Any:
    return botocore.session.get_session().get_service_model(service)


def accepted_by(service: str, operation: str, description: Fields) -> Fields:
    """The fields of a description that `operation` takes, whether or not we know of them."""
    shape = _service_model(service).operation_model(operation).input_shape
    return {name: value for name, value in description.items() if name in shape.members}


def check(resource: str, request: Fields) -> None:
    """Refuse a request to create a resource if SageMaker would. boto3 itself checks only names, types and minimums."""
    shape = _service_model("sagemaker").operation_model(f"Create{resource}").input_shape
    if (report := ParamValidator().validate(request, shape)).has_errors():
        raise AwsError(f"SageMaker would refuse Create{resource}. {report.generate_report()}")
    for violation in _violations(request, shape, resource):
        raise AwsError(f"SageMaker would refuse this: {violation}.")


def _violations(value: Any, shape: Any, path: str) -> Iterator[str]:
    limit, pattern, choices = map(shape.metadata.get, ("max", "pattern", "enum"))
    if limit is not None and isinstance(value, int | float) and value > limit:
        yield f"{path} is {value}, but may be at most {limit}"
    if limit is not None and isinstance(value, str | list | dict) and len(value) > limit:
        yield f"{path} has {len(value)} {'characters' if isinstance(value, str) else 'items'}, but may have {limit}"
    if isinstance(value, str):
        with suppress(regex.error):  # AWS's patterns are Java's. `regex` has their \p{...}, but cannot read them all
            if pattern and not regex.fullmatch(pattern, value):
                yield f"{path} is {value!r}, but must match {pattern}"
        if choices and value not in choices:  # no error, as AWS adds instance types sooner than users upgrade boto3
            (close,) = difflib.get_close_matches(value, choices, 1, 0)
            logger.warning("%s is %r, which this boto3 does not know. Did you mean %r?", path, value, close)
    elif shape.type_name == "structure":
        for name, member in value.items():
            yield from _violations(member, shape.members[name], f"{path}.{name}")
    elif shape.type_name == "list":
        for member in value:
            yield from _violations(member, shape.member, path)
    elif shape.type_name == "map":
        for name, member in value.items():
            yield from _violations(name, shape.key, f"a name in {path}")
            yield from _violations(member, shape.value, f"{path}.{name}")


def warn_of_newer_fields(http_response: Any, parsed: Fields, **_: object) -> None:
    """Warn of fields in a reply that botocore has dropped as unknown. An update would lose them too."""
    if "Error" not in parsed and (lost := list(_missing(json.loads(http_response.content), parsed))):
        logger.warning("This boto3 does not know %s, so an update would lose that. Upgrade boto3", ", ".join(lost))


def _missing(sent: Any, parsed: Any) -> Iterator[str]:
    if isinstance(sent, list) and isinstance(parsed, list):
        for pair in zip(sent, parsed, strict=False):
            yield from _missing(*pair)
    elif isinstance(sent, dict) and isinstance(parsed, dict):
        for name, value in sent.items():
            if name in parsed:
                yield from _missing(value, parsed[name])
            elif value:
                yield name
