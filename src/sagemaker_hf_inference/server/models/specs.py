"""The models that a server is asked to hold, each with its own settings: from arguments, a file or POST /models."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, get_type_hints

import msgspec
import yaml

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.core.validation import convert

# The settings that a model may have of its own.
FIELDS = (
    *("revision", "task", "code", "program", "parameters"),
    *("engine", "precision", "batch_hooks", "prefix_cache", "batch_size", "workers", "threads"),
)
_SETTING_TYPES = get_type_hints(Settings, include_extras=True)
# Each may be given as its variable's text too, so its value is left for `Settings` to check.
_OPTIONS = [
    (name, Annotated[Any, msgspec.Meta(extra_json_schema=msgspec.json.schema(_SETTING_TYPES[name] | None))], None)
    for name in FIELDS
]
ModelOptions: Any = msgspec.defstruct("ModelOptions", [("source", str, ""), *_OPTIONS], forbid_unknown_fields=True)
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_NEXT_FIELD = re.compile(r",(?=\s*[\w-]+=)")  # a comma inside a path or JSON is not followed so


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str
    settings: Settings


def among_others(settings: Settings) -> Settings:
    """The settings for a model that shares the machine: one worker unless told otherwise, and no spare GPUs."""
    return replace(settings, workers=settings.workers or 1, multi_model=True)


def own_settings(given: Mapping[str, Any], shared: Settings, place: str) -> Settings:
    """The server's settings, with the `FIELDS` that a model has been given."""
    texts = {name: _as_text(value) for name, value in given.items() if name in FIELDS and value is not None}
    return replace(shared, model_id=None).overridden(texts, place)


def specs_for(arguments: Sequence[str], settings: Settings) -> list[ModelSpec]:
    """The models in the arguments of `serve`, and in the file that the settings name."""
    for file in [one for one in arguments if one.endswith((".yaml", ".yml")) and os.path.isfile(one)]:
        raise StartupError(f"For a list of models, use --models {file}.")
    if settings.adapters and (len(arguments) != 1 or settings.models or settings.multi_model):
        raise StartupError("--adapter is for a server with one model. Put each model's in adapters/ in its folder.")
    if len(arguments) == 1 and not _is_named(arguments[0]) and not settings.models:
        return [ModelSpec(settings.name, arguments[0], settings)]
    entries = [*map(_read_argument, arguments), *(_read_file(settings.models) if settings.models else ())]
    if repeated := [name for name, count in Counter(name for name, _ in entries).items() if count > 1]:
        raise StartupError(f"Two models are named {repeated[0]}. Give each its own name, as in NAME=SOURCE.")
    shared = among_others(settings) if len(entries) > 1 or settings.multi_model else settings
    return [_spec(name, given, shared) for name, given in entries]


def _spec(name: str, given: dict[str, Any], shared: Settings) -> ModelSpec:
    try:
        source = convert(given, ModelOptions).source
    except InferenceError as error:
        raise StartupError(f"For the model {name}: {error}") from None
    if not source:
        raise StartupError(f"The model {name} needs a source: a folder, a model.tar.gz, an s3:// URI or a Hub id.")
    return ModelSpec(name, source, own_settings(given, shared, f"For the model {name}"))


def _is_named(argument: str) -> bool:
    """Whether an argument is NAME=SOURCE, and not a folder such as epoch=3."""
    name, equals, _ = argument.partition("=")
    return bool(equals and _NAME.fullmatch(name)) and not os.path.exists(argument)


def _read_argument(argument: str) -> tuple[str, dict[str, Any]]:
    """Read SOURCE, which is named by its last part, or NAME=SOURCE[,FIELD=VALUE...]."""
    if not _is_named(argument):
        return PurePosixPath(os.path.abspath(argument)).name.removesuffix(".tar.gz"), {"source": argument}
    (name, _, source), *others = (part.partition("=") for part in _NEXT_FIELD.split(argument))
    if "," in source and not (source.startswith("s3://") or os.path.exists(source)):
        raise StartupError(f"In {argument}, write each option as FIELD=VALUE, such as precision=int8.")
    return name, {"source": source} | {field.strip().replace("-", "_"): value for field, _, value in others}


def _read_file(path: str) -> list[tuple[str, dict[str, Any]]]:
    file = Path(path).expanduser().absolute()
    try:
        listed = yaml.load(file.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise StartupError(f"The list of models in {path} cannot be read: {error}") from None
    if not (isinstance(listed, dict) and listed and all(_NAME.fullmatch(name) for name in listed)):
        raise StartupError(f"{path} must give each model's name, and under it `source:` and any other fields.")
    if listed.keys() == {"models"} and isinstance(listed["models"], dict) and "source" not in listed["models"]:
        raise StartupError(f"In {path}, the models' names stand at the top. Remove the line `models:`.")
    return [(name, _read_entry(entry, file.parent)) for name, entry in listed.items()]


def _read_entry(entry: Any, folder: Path) -> dict[str, Any]:
    """An entry's fields, with its paths taken from the file's folder. It may be a source alone."""
    given = (
        {name.replace("-", "_"): one for name, one in entry.items()} if isinstance(entry, dict) else {"source": entry}
    )
    for field in ("source", "code"):
        if isinstance(given.get(field), str) and given[field]:
            path = folder / os.path.expanduser(given[field])
            if field == "code" or given[field].startswith(".") or os.path.exists(path):
                given[field] = str(path)
    return given


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice, and keeps a revision such as 1.10 or 0123456 as it is written."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name} stands twice", problem_mark=key.start_mark)
            seen.add(name)
            if name == "revision" and isinstance(value, yaml.ScalarNode) and not value.tag.endswith(":null"):
                value.tag = "tag:yaml.org,2002:str"
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _as_text(value: Any) -> str:
    return value.strip() if isinstance(value, str) else json.dumps(value, default=str)
