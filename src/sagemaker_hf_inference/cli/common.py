"""Flags made from declared fields, and how a command starts and fails."""

import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, replace
from types import UnionType
from typing import Annotated, Any, Literal, TextIO, Union, get_args, get_origin

from typer import Argument, Option

from sagemaker_hf_inference.core import logs
from sagemaker_hf_inference.core.errors import AwsError, InferenceError, StartupError
from sagemaker_hf_inference.core.settings import FIELDS, Settings, flag_name, warn_of_unknown_variables

Command = Callable[..., None]

MODEL_HELP = "A folder, a model.tar.gz, an s3:// URI or a Hub id."
MODEL_SETTINGS = ("revision", "task", "code", "engine", "precision")

Model = Annotated[str, Argument(help=MODEL_HELP, show_default=False)]
Component = Annotated[str | None, Option(metavar="NAME", help="One of the endpoint's inference components.")]
Region = Annotated[str | None, Option(help="Of AWS.", show_default="your profile's")]


def with_flags(declared: Iterable[Field[Any]]) -> Callable[[Command], Command]:
    """Give a command a flag for each field that describes one. They reach its `**flags`, as None where not given."""

    def decorate(command: Any) -> Command:
        own = [one for one in inspect.signature(command).parameters.values() if one.kind != one.VAR_KEYWORD]
        command.__signature__ = inspect.Signature(own + [_flag(one) for one in declared if one.metadata.get("flag")])
        return command

    return decorate


def with_settings(*names: str) -> Callable[[Command], Command]:
    return with_flags(FIELDS[name] for name in names)


def _flag(declared: Field[Any]) -> inspect.Parameter:
    """A field as the parameter from which typer makes its flag. The field's owner checks the value."""
    flag, name, kind = declared.metadata["flag"], flag_name(declared), declared.type
    while get_origin(kind) in (Union, UnionType, Annotated):
        kind = get_args(kind)[0]
    text, metavar, default = flag.help, flag.metavar, flag.default
    if get_origin(kind) is Literal:
        metavar, kind = "|".join(map(str, get_args(kind))), type(get_args(kind)[0])
    elif get_origin(kind) in (tuple, Sequence, Mapping):
        text, kind = f"{text} May be repeated.", list[str]
    elif kind is bool and "variables" in declared.metadata:  # so that a flag can overrule a variable either way
        name, default = f"{name}/--no-{name[2:]}", "on" if declared.default else "off"
    if not default and declared.default not in (None, False, (), MISSING):
        default = str(declared.default)
    option = Option(name, help=text, metavar=metavar, show_default=default or False, rich_help_panel=flag.panel)
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(declared.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def start(log_to: TextIO | None = None, **flags: object) -> Settings:
    """Read the settings and set up the log. Unless it goes to `log_to`, it has only warnings, on standard error."""
    flags = {name: ",".join(value) if isinstance(value, list) else value for name, value in flags.items()}
    settings = Settings.read(os.environ, **flags).with_absolute_paths()
    if not (log_to or os.environ.get("SAGEMAKER_CONTAINER_LOG_LEVEL")):
        settings = replace(settings, log_level=logging.WARNING)
    logs.configure(settings, log_to or sys.stderr)
    warn_of_unknown_variables(os.environ)
    return settings


def with_chosen_adapter(settings: Settings, given: Sequence[str], *, chooses: bool = True) -> Settings:
    """For an `--adapter` that is NAME, or NAME=SOURCE to add it too. With `chooses`, all requests get that one."""
    if chooses and len(given) > 1:
        raise StartupError("A run has one --adapter. To choose one for each row, add --adapter-column.")
    if not chooses and (names := [one for one in given if "=" not in one]):
        raise StartupError(f"--adapter-column chooses for each row. Leave out --adapter {names[0]}.")
    sources = ",".join([*(settings.adapters or ()), *(one for one in given if "=" in one)])
    chosen = given[0].partition("=")[0] if given and chooses else ""
    return settings.overridden({"adapters": sources, "default_adapter": chosen}, "In --adapter")


def without_traceback(command: Command) -> Command:
    """Make a command exit with our errors' messages alone, as a traceback would bury their advice."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
        except (StartupError, InferenceError, AwsError) as error:
            sys.exit(f"Error: {error}")

    return run
