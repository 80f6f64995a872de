"""What a caller may have loaded: what is in the model store or, if no store is named, a Hub model."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models.archive import leads_outside
from sagemaker_hf_inference.models.source import fetch, is_hub_id
from sagemaker_hf_inference.server.models.specs import ModelSpec, among_others, own_settings

MAX_WORKERS = 256  # that a call may ask for
_SNAPSHOT = re.compile(r"models--([\w.-]+)/snapshots/(\w+)")
# Default parameters pass as the operator's own, who may name code, a template, or a file to open.
_OPERATORS_PARAMETERS = re.compile(r'custom_generate|trust_remote_code|"chat_template"|tesseract_config')
_PATH_IN_JSON = re.compile(r'"(~\w*|/+[^/\s"]+|([^"]*/)?\.\.)/')


@dataclass(frozen=True)
class Store:
    """The only folder from which a caller may have a model or a script loaded."""

    root: Path
    start: Path  # of relative paths

    @classmethod
    def of(cls, settings: Settings) -> "Store":
        """--model-store, or else the folder in which SageMaker puts its models."""
        root = Path(settings.model_store or settings.base_dir).expanduser().absolute()
        return cls(root, root if settings.model_store else root / "models")

    def locate(self, name: str, field: str) -> Path:
        """The path that a caller's `field` names. One outside is refused whether or not it exists."""
        if not name.isprintable():
            raise InferenceError(f'"{field}" must be a path in the model store.')
        self.require_inside(path := self.start / name, f'"{field}"')
        return path

    def require_inside(self, path: Path, what: str) -> None:
        if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.root)):
            raise InferenceError(
                f"{what} leads outside the model store, {self.root}. Copy it there, or start the server with a "
                "--model-store (SAGEMAKER_HF_MODEL_STORE) that holds it."
            )

    def require_model_inside(self, path: Path, settings: Settings) -> None:
        """Refuse a folder whose script, or the model that it wraps, is a link that leads outside. Weights may be."""
        if not path.is_dir():  # an archive's links are checked as it is unpacked
            return
        model = fetch(str(path), settings, scratch=path)  # which writes nothing for a folder
        for place in map(Path, filter(None, [model.folder, model.script, model.requirements])):
            if place.is_relative_to(path.resolve()):  # else it is in the operator's own --code
                self.require_inside(place, f"The model's {place.relative_to(path.resolve())}")


def requested_spec(name: str, source: str, given: Mapping[str, Any], shared: Settings) -> ModelSpec:
    store = Store.of(shared)
    settings = _requested_settings(given, shared, store)
    if not os.path.exists(path := store.locate(source, "url")):
        has_owner = "/" in source  # so that a mistyped folder is not sought on the Hub
        if has_owner and is_hub_id(source) and not os.path.exists(source):
            _require_hub_allowed(path, shared)
            return ModelSpec(name, source, settings)
        raise InferenceError(f"There is no folder or archive at {str(path)[:300]}.", 404)
    if snapshot := _SNAPSHOT.fullmatch(_untrusted_place(path, settings) or ""):
        return ModelSpec(name, snapshot[1].replace("--", "/"), replace(settings, revision=snapshot[2]))
    _require_own_code(path, settings)
    store.require_model_inside(path, settings)
    return ModelSpec(name, str(path), settings)


def _requested_settings(given: Mapping[str, Any], shared: Settings, store: Store) -> Settings:
    settings = replace(
        own_settings(given, among_others(shared), "In POST /models"), adapters=None, default_adapter=None
    )
    if settings.program != shared.program and ("/" in settings.program or not settings.program.isprintable()):
        raise InferenceError('"program" must be the name of a file. Give its folder as "code".')
    if settings.code and settings.code != shared.code:
        code = store.locate(settings.code, "code")
        for file in (settings.script_name, "requirements.txt"):
            store.require_inside(code / file, f'{file[:100]} in "code"')
        _require_own_code(code, settings)
        settings = replace(settings, code=str(code))
    if settings.revision != shared.revision and leads_outside(settings.revision or ""):  # the cache makes it a path
        raise InferenceError('"revision" must be a branch, a tag or a commit.')
    parameters = json.dumps(settings.parameters if settings.parameters != shared.parameters else None)
    if found := _OPERATORS_PARAMETERS.search(parameters) or _PATH_IN_JSON.search(parameters):
        what = "a path" if found.re is _PATH_IN_JSON else found[0]
        raise InferenceError(f'"parameters" cannot hold {what} here. Leave it out, or list the model in --models.')
    if given.get("threads") and (settings.threads or 0) > hardware.cpu_count():
        raise InferenceError(f'"threads" must be at most {hardware.cpu_count()}, the number of CPUs.')
    if given.get("workers") and (settings.workers or 0) > MAX_WORKERS:
        raise InferenceError(f'"workers" must be at most {MAX_WORKERS}.')
    return settings


def _require_hub_allowed(path: Path, shared: Settings) -> None:
    if shared.model_store:
        raise InferenceError(
            f"There is no folder or archive at {str(path)[:300]}, and with --model-store nothing is loaded from the "
            "Hub. Save the model in that folder.",
            404,
        )
    if shared.trust_remote_code and not shared.api_key:
        raise InferenceError(
            "With HF_TRUST_REMOTE_CODE=true, any caller could run any code that is on the Hub. "
            "To load a Hub id, start the server with a key in SAGEMAKER_HF_API_KEY.",
            403,
        )


def _require_own_code(path: Path, settings: Settings) -> None:
    if _untrusted_place(path, settings):
        raise InferenceError("That folder is in the Hub's cache, whose code runs only with HF_TRUST_REMOTE_CODE=true.")


def _untrusted_place(path: Path, settings: Settings) -> str | None:
    """Where a path is within the Hub's cache. One call could download a script there, and the next run it as local."""
    from huggingface_hub import constants

    cache, real = Path(constants.HF_HUB_CACHE).resolve(), path.resolve()
    return str(real.relative_to(cache)) if real.is_relative_to(cache) and not settings.trust_remote_code else None
