"""What a caller of POST /models may load: what is on this machine, and Hub models without their code."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference import hardware
from sagemaker_hf_inference.errors import InferenceError
from sagemaker_hf_inference.models.source import is_hub_id
from sagemaker_hf_inference.server.models.specs import ModelSpec, among_others, own_settings
from sagemaker_hf_inference.settings import Settings

MAX_WORKERS = 256  # that a call may ask for
_SNAPSHOT = re.compile(r"models--([\w.-]+)/snapshots/(\w+)")


def requested_spec(name: str, source: str, given: Mapping[str, Any], shared: Settings) -> ModelSpec:
    settings = own_settings(given, among_others(shared), "In POST /models")
    store = Path(shared.model_store or Path(shared.base_dir, "models"))
    if given.get("code"):
        settings = replace(settings, code=str((store / str(settings.code)).absolute()))
        _require_own_code(Path(str(settings.code)), settings)
    if given.get("program") and "/" in settings.program:
        raise InferenceError('"program" must be the name of a file in the folder "code".')
    if given.get("threads") and (settings.threads or 0) > hardware.cpu_count():
        raise InferenceError(f'"threads" must be at most {hardware.cpu_count()}, the number of CPUs.')
    if given.get("workers") and (settings.workers or 0) > MAX_WORKERS:
        raise InferenceError(f'"workers" must be at most {MAX_WORKERS}.')
    path = (store / source).absolute()
    if not os.path.exists(path):
        has_owner = "/" in source  # so that a mistyped folder is not sought on the Hub
        if has_owner and is_hub_id(source) and not os.path.exists(source):
            return ModelSpec(name, source, settings)
        raise InferenceError(f"There is no folder or archive at {str(path)[:300]}.", 404)
    if snapshot := _SNAPSHOT.fullmatch(_untrusted_place(path, settings) or ""):
        return ModelSpec(name, snapshot[1].replace("--", "/"), replace(settings, revision=snapshot[2]))
    _require_own_code(path, settings)
    return ModelSpec(name, str(path), settings)


def _require_own_code(path: Path, settings: Settings) -> None:
    if _untrusted_place(path, settings):
        raise InferenceError(
            "That folder is in the Hub's cache, whose code runs only with HF_TRUST_REMOTE_CODE=true. Give a Hub id."
        )


def _untrusted_place(path: Path, settings: Settings) -> str | None:
    """Where a path is within the Hub's cache. One call could download a script there, and the next run it as local."""
    from huggingface_hub import constants

    cache, real = Path(constants.HF_HUB_CACHE).resolve(), path.resolve()
    return str(real.relative_to(cache)) if real.is_relative_to(cache) and not settings.trust_remote_code else None
