"""The flags that the commands for SageMaker share."""

from typing import Annotated

from typer import Option

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.settings import SERVERS, warn_of_unknown_variables

_PANEL, CONTROLS = "SageMaker", "Network, encryption and tags"

ROLE = Option(help="The name or ARN of the role that SageMaker runs the model as.", rich_help_panel=_PANEL)
IMAGE = Option(help="The URI of an image built from docker/, in your registry.", rich_help_panel=_PANEL)
InstanceType = Annotated[str | None, Option(help="Such as ml.c7i.xlarge.", rich_help_panel=_PANEL)]
AmiVersion = Annotated[
    str | None,
    Option(help="The host's image, with its drivers.", show_default="by the instance type", rich_help_panel=_PANEL),
]
Server = Annotated[
    str | None,
    Option(
        metavar="|".join(SERVERS),
        help="What runs the workers.",
        show_default="mms, as in the images; native if serverless",
    ),
]
Env = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="For the container; may be repeated.", rich_help_panel=_PANEL)
]
Bucket = Annotated[
    str | None, Option(help="For uploads.", show_default="sagemaker-REGION-ACCOUNT", rich_help_panel=_PANEL)
]
Region = Annotated[str | None, Option(show_default="your profile's", rich_help_panel=_PANEL)]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the changes and the calls, and change nothing.", rich_help_panel=_PANEL)
]
Override = Annotated[
    str | None, Option(metavar="FILE", help="JSON or YAML with raw API fields, merged in last.", rich_help_panel=_PANEL)
]
Subnets = Annotated[
    list[str] | None, Option("--subnet", metavar="ID", help="May be repeated.", rich_help_panel=CONTROLS)
]
SecurityGroups = Annotated[
    list[str] | None, Option("--security-group", metavar="ID", help="May be repeated.", rich_help_panel=CONTROLS)
]
NetworkIsolation = Annotated[
    bool, Option("--network-isolation", help="Give the container no network.", rich_help_panel=CONTROLS)
]
KmsKey = Annotated[
    str | None, Option(metavar="KEY", help="For the volume, and what goes to S3.", rich_help_panel=CONTROLS)
]
Tags = Annotated[
    list[str] | None, Option("--tag", metavar="KEY=VALUE", help="May be repeated.", rich_help_panel=CONTROLS)
]
Capture = Annotated[
    str | None, Option(metavar="S3_URI", help="Record requests and answers there.", rich_help_panel=CONTROLS)
]


def pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    if any("=" not in pair[1:] for pair in given or []):
        raise StartupError(f"Each {flag} must have the form NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in given or [])


def variables(env: list[str] | None) -> dict[str, str]:
    given = pairs("--env", env)
    warn_of_unknown_variables(given)
    return given
