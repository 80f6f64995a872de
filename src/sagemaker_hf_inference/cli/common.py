"""The flags that several commands share, and how a command starts and fails."""

import functools
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, ParamSpec, TextIO

from typer import Argument, Option

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import AwsError, InferenceError, StartupError
from sagemaker_hf_inference.core.settings import ENGINES, PRECISIONS, SERVERS, Settings, warn_of_unknown_variables

Parameters = ParamSpec("Parameters")

MODEL_HELP = "A folder, a model.tar.gz, an s3:// URI or a Hub id."

Model = Annotated[str, Argument(help=MODEL_HELP, show_default=False)]
Task = Annotated[str | None, Option(help="The pipeline task, if not the one that the model's files imply.")]
Revision = Annotated[str | None, Option(help="The branch, tag or commit of a Hub model.", show_default="main")]
Code = Annotated[str | None, Option(metavar="DIR", help="The folder with your inference.py, if not the model's code/.")]
Engine = Annotated[str | None, Option(metavar="|".join(ENGINES), help="What runs the model.", show_default="auto")]
Precision = Annotated[str | None, Option(metavar="|".join(PRECISIONS), show_default="as the weights were saved")]
Samples = Annotated[
    str | None, Option(metavar="FILE", help="Your own inputs to check on: lines, CSV, or a folder of images.")
]
BatchHooks = Annotated[
    bool | None,
    Option(
        "--batch-hooks/--no-batch-hooks", help="Batch the model calls of several requests' hooks.", show_default="off"
    ),
]
Server = Annotated[str | None, Option(metavar="|".join(SERVERS), help="What runs the workers.", show_default="native")]


def start(log_to: TextIO, *, quiet: bool = False, **flags: object) -> Settings:
    """Read the settings and set up the log."""
    settings = Settings.read(os.environ, **flags).with_absolute_paths()
    if quiet and not os.environ.get("SAGEMAKER_CONTAINER_LOG_LEVEL"):
        settings = replace(settings, log_level=logging.WARNING)
    logs.configure(settings, log_to)
    warn_of_unknown_variables(os.environ)
    return settings


def without_traceback(command: Callable[Parameters, None]) -> Callable[Parameters, None]:
    """Make a command exit with our errors' messages alone, as a traceback would bury their advice."""

    @functools.wraps(command)
    def run(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> None:
        try:
            command(*arguments, **keywords)
        except (StartupError, InferenceError, AwsError) as error:
            sys.exit(f"Error: {error}")

    return run
