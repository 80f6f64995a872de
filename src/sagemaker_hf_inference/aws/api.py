"""Hold requests against botocore's models of AWS's API, so that a bad one is refused before anything is uploaded."""

import difflib
import json
import logging
from collections.abc import Iterator
from functools import cache
from typing import Any

import botocore.session
import regex
from botocore.validate import ParamValidator

from sagemaker_hf_inference.aws.fields import Fields
from sagemaker_hf_inference.core.errors import AwsError

logger = logging.getLogger(__name__)


@cache
def _service_model(service: str) -> Any:
    return botocore.session.get_session().get_service_model(service)


def _input_shape(service: str, operation: str) -> Any:
    return _service_model(service).operation_model(operation).input_shape


def accepted_by(service: str, operation: str, description: Fields) -> Fields:
    """The fields of a description that `operation` takes, whether or not we know of them."""
    return {name: value for name, value in description.items() if name in _input_shape(service, operation).members}


def check(operation: str, request: Fields) -> None:
    """Refuse a request that SageMaker would. boto3 itself checks only names, types and minimums."""
    shape = _input_shape("sagemaker", operation)
    report = ParamValidator().validate(request, shape)
    if report.has_errors():
        raise AwsError(f"SageMaker would refuse {operation}. {report.generate_report()}")
    if violation := next(_violations(request, shape, operation.removeprefix("Create")), None):
        raise AwsError(f"SageMaker would refuse this: {violation}.")


def _violations(value: Any, shape: Any, path: str) -> Iterator[str]:
    limit, pattern = shape.metadata.get("max"), shape.metadata.get("pattern")
    if limit is not None and isinstance(value, int | float) and value > limit:
        yield f"{path} is {value}, but may be at most {limit}"
    if limit is not None and isinstance(value, str | list | dict) and len(value) > limit:
        yield f"{path} has {len(value)} {'characters' if isinstance(value, str) else 'items'}, but may have {limit}"
    if isinstance(value, str):
        if pattern and not _matches(pattern, value):
            yield f"{path} is {value!r}, but must match {pattern}"
        _warn_if_unlisted(value, shape.metadata.get("enum"), path)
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


def _matches(pattern: str, value: str) -> bool:
    """Match one of AWS's patterns, which are Java's. `regex` has their \\p{...}; any that it cannot read passes."""
    try:
        return bool(regex.fullmatch(pattern, value))
    except regex.error:
        return True


def _warn_if_unlisted(value: str, choices: list[str] | None, path: str) -> None:
    """Warn of a value outside an enum. It is no error, as AWS adds instance types sooner than users upgrade boto3."""
    if choices and value not in choices:
        (close,) = difflib.get_close_matches(value, choices, 1, 0)
        logger.warning("%s is %r, which this boto3 does not know. Did you mean %r?", path, value, close)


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
