"""The flags that the commands for SageMaker share."""

from typing import Annotated

from typer import Option

from sagemaker_hf_inference.errors import StartupError
from sagemaker_hf_inference.settings import warn_of_unknown_variables

_PANEL = "SageMaker"

ROLE = Option(help="The name or ARN of the role that SageMaker runs the model as.", rich_help_panel=_PANEL)
IMAGE = Option(help="The URI of an image built from docker/, in your registry.", rich_help_panel=_PANEL)
InstanceType = Annotated[str | None, Option(help="Such as ml.c7i.xlarge.", rich_help_panel=_PANEL)]
Env = Annotated[
    list[str] | None, Option(metavar="NAME=VALUE", help="For the container; may be repeated.", rich_help_panel=_PANEL)
]
Bucket = Annotated[
    str | None, Option(help="For uploads.", show_default="sagemaker-REGION-ACCOUNT", rich_help_panel=_PANEL)
]
Region = Annotated[str | None, Option(show_default="your profile's", rich_help_panel=_PANEL)]
DryRun = Annotated[
    bool, Option("--dry-run", help="Print the calls for a first run, and make none.", rich_help_panel=_PANEL)
]


def variables(pairs: list[str] | None) -> dict[str, str]:
    if any("=" not in pair[1:] for pair in pairs or []):
        raise StartupError("Each --env must have the form NAME=VALUE.")
    given = dict(pair.split("=", 1) for pair in pairs or [])
    warn_of_unknown_variables(given)
    return given
