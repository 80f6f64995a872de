"""The adapters that a model starts with: those in its folder's adapters/, and those of `--adapter`."""

import logging
import re
from dataclasses import replace
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import AdapterSource
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.models import lora_files
from sagemaker_hf_inference.models.adapter import CONFIG, Adapter
from sagemaker_hf_inference.models.contents import OPTIMIZED_NOTE, Files, is_junk
from sagemaker_hf_inference.models.files import read_note, read_settings
from sagemaker_hf_inference.models.source import LocalModel, as_folder, fetch, require_hub_id

logger = logging.getLogger(__name__)

FOLDER = "adapters"
_NAME = re.compile(r"\w[\w.:/@+-]{0,199}", re.ASCII)  # which a header and a URL can hold
_HANDLES_ADAPTERS = re.compile(rb"""(import|from) peft\b|_adapter\(|["'/]adapters["'/]""")
_TASKS = {"SEQ_CLS": "text-classification", "TOKEN_CLS": "token-classification", "QUESTION_ANS": "question-answering"}
_WITHOUT_HEAD = ("ForMaskedLM", "ForPreTraining", "ForCausalLM", "Model")


def fetch_with_adapters(model_source: str, settings: Settings, scratch: Path) -> LocalModel:
    """Make a model and its adapters local. Whether their weights fit shows only in a worker."""
    model = fetch(model_source, settings, scratch)
    folders = {folder.name: (folder, str(folder)) for folder in _in_folder(model, settings)}
    given = [pair.partition("=")[::2] for pair in settings.adapters or ()]
    if len(dict(given)) < len(given):
        raise StartupError("Two adapters have the same name. Give each --adapter its own.")
    for name, source in given:
        with lora_files.refusing(name):
            folders[name] = fetch_adapter(source, replace(settings, revision=None), scratch), source
    require_room(len(folders), settings)
    adapters = {name: checked(name, folder, origin, model, settings) for name, (folder, origin) in folders.items()}
    if settings.default_adapter and settings.default_adapter not in adapters:
        raise StartupError(
            f"The model has no adapter {settings.default_adapter!r}. Save it in {FOLDER}/{settings.default_adapter}/ "
            f"in the model's folder, or give --adapter {settings.default_adapter}=SOURCE."
        )
    return replace(model, adapters=adapters)


def checked(name: str, folder: Path, origin: str, model: LocalModel, settings: Settings) -> AdapterSource:
    with lora_files.refusing(name[:200]):
        if not _NAME.fullmatch(name):
            raise StartupError("a name has up to 200 ASCII letters, digits and _ . : / @ + -. Rename it")
        if Adapter.of(Path(model.folder)) and not model.script:
            raise StartupError("the model is an adapter itself. Serve its base, with both as adapters")
        lora_files.require_same_use(folder, lora_files.read_config(folder, settings), Path(model.folder))
        return AdapterSource(name, str(folder), origin, (folder / lora_files.WEIGHTS).stat().st_size)


def require_room(count: int, settings: Settings) -> None:
    if count > settings.max_adapters:
        raise StartupError(
            f"A model may have {settings.max_adapters} adapters. Remove one, or raise SAGEMAKER_HF_MAX_ADAPTERS."
        )


def expecting(settings: Settings, model: LocalModel) -> Settings:
    """The settings, with `expect_adapters` on wherever a model has adapters, or is plainly meant to get some."""
    is_store_for_them = settings.model_store and not (settings.multi_model or settings.management_port)
    is_meant = is_store_for_them or read_note(Path(model.folder, OPTIMIZED_NOTE)).get("expect_adapters")
    return replace(settings, expect_adapters=True) if model.adapters or is_meant else settings


def task_for_heads(model: LocalModel) -> str | None:
    """The task of the heads that all the adapters bring, if the base was saved with none."""
    kinds = {read_settings(Path(one.folder, CONFIG)).get("task_type") for one in model.adapters.values()}
    if len(kinds) != 1 or (task := _TASKS.get(str(kinds.pop()))) is None:
        return None
    saved_as = read_settings(Path(model.folder, "config.json")).get("architectures") or ["Model"]
    return task if saved_as[0].endswith(_WITHOUT_HEAD) else None


def with_given_adapters(files: Files, model: LocalModel) -> Files:
    """A model's files to ship, with the adapters from outside its folder in adapters/."""
    given = [one for one in model.adapters.values() if Path(one.folder) != Path(model.folder, FOLDER, one.name)]
    replaced = tuple(f"{FOLDER}/{one.name}/" for one in given)
    own = {f"{FOLDER}/{one.name}/{name}": Path(one.folder, name) for one in given for name in lora_files.FILES}
    kept = {name: path for name, path in files.items() if not name.startswith(replaced)}
    return kept | {name: path for name, path in own.items() if path.is_file()}


def _in_folder(model: LocalModel, settings: Settings) -> list[Path]:
    places = [Path(model.folder, FOLDER)]
    if model.is_from_hub and settings.model_id:  # SageMaker's archive then holds what goes with the Hub's model
        places.append(Path(settings.base_dir, "model", FOLDER))
    entries = [one for place in places if place.is_dir() for one in sorted(place.iterdir()) if not is_junk(one.name)]
    if entries and _script_handles_adapters(model):
        logger.info("%s/ is left to the script, which names it or loads adapters itself", FOLDER)
        return []
    folders = [one for one in entries if (one / CONFIG).is_file() and "peft_type" in read_settings(one / CONFIG)]
    for other in [one for one in entries if one not in folders and (one.is_dir() or one.name == CONFIG)]:
        logger.warning("%s is no adapter. Each needs a folder with peft's %s, right in %s/", other, CONFIG, FOLDER)
    return folders


def _script_handles_adapters(model: LocalModel) -> bool:
    files = Path(model.script).parent.rglob("*.py") if model.script else ()
    return any(_HANDLES_ADAPTERS.search(file.read_bytes()) for file in files if file.is_file())


def fetch_adapter(source: str, settings: Settings, scratch: Path) -> Path:
    if folder := as_folder(source, settings, scratch):
        return folder
    from sagemaker_hf_inference.models import hub  # huggingface_hub takes a while to import

    return hub.download(require_hub_id(source), settings)
