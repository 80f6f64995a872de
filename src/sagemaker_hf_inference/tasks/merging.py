"""Merge a peft adapter into its base where that keeps its answers, so that every task and engine applies."""

import gc
import logging
import shutil
import tempfile
import warnings
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError, is_out_of_memory
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.files import torch_weights
from sagemaker_hf_inference.models.source import fetch_base
from sagemaker_hf_inference.tasks import spreading, weights_beside
from sagemaker_hf_inference.tasks.adapters import acts_outside_layers, for_pipeline, load_adapted

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "chat_template.*")
_OTHER_FILES = ("*processor*.json", "*.py", "custom_generate")
_NOT_LINKED = (".safetensors", ".bin", ".h5", ".onnx", ".index.json", CONFIG)
_BASE_LINK = ".base"  # in the folder of an adapter that is not merged
_MERGED_UNCHECKED = ("LORA", "IA3")  # also into a model that reads no text, which cannot be tried
_DRIFT_IN_FP32, _DRIFT_IN_HALF = 1e-4, 0.05  # as a share of the largest output


def open_adapter(adapter: Adapter, settings: Settings, options: EngineOptions) -> tuple[Path, Any]:
    """A folder to serve, which lasts as long as this version, and the model if that has no merged weights."""
    if not find_spec("peft"):
        raise MissingExtraError("A folder with an adapter", "torch")
    if not any(adapter.folder.glob("adapter_model.*")):  # peft would look for them on the Hub
        raise StartupError(
            f"{adapter.folder} has no adapter_model.safetensors. Save the adapter again. "
            f"If the folder's own weights have the adapter merged in, remove {CONFIG}."
        )
    folder = (options.scratch or Path(tempfile.mkdtemp(prefix="adapter-", dir=options.cache))) / "merged"
    with FileLock(folder.with_suffix(".lock")):  # one worker merges for all
        if not folder.exists():
            _write(folder, adapter, settings)
    if torch_weights(folder):
        return folder, None
    import transformers

    base = (folder / _BASE_LINK).resolve()
    placement = {"device_map": "auto"} if spreading.must_spread(base, options) else {}
    model = for_pipeline(load_adapted(adapter, base, settings, **placement))
    if placement:
        spreading.require_all_on_gpus(model)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return folder, model


def _write(folder: Path, adapter: Adapter, settings: Settings) -> None:
    draft, own = folder.with_suffix(".draft"), folder.with_suffix(".own")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        base = fetch_base(adapter, settings)
    except StartupError:
        if not adapter.has_whole_weights:
            raise
        base = weights_beside.link_into(own, adapter)
    logger.info("Putting the adapter on %s", "the weights beside it" if base == own else base)
    loaded = [load_adapted(adapter, base, settings)]  # in a list, so that `_merge` can let go of it
    if base != own:
        weights_beside.require_same_base(adapter, loaded[0])
    if base == own and weights_beside.have_it_merged_in(adapter, loaded[0]):
        logger.info("Those weights have the adapter merged in already, and are served as they are")
        weights_beside.link_into(draft, adapter)
    else:
        model = loaded[0].get_base_model()
        config = model.config.from_dict(model.config.to_dict() | {"architectures": [type(model).__name__]})
        del model
        if obstacle := _merge(loaded, draft):
            logger.info("The adapter runs unmerged, as %s", obstacle)
            shutil.rmtree(draft, ignore_errors=True)
            config.save_pretrained(draft)
            (draft / _BASE_LINK).symlink_to(base)
        gc.collect()  # which is off during start-up
    _link_other_files(adapter.folder, base, draft)
    draft.rename(folder)


def _merge(loaded: list[Any], folder: Path) -> str | None:
    """Save the merged model, or say why it would not answer as the adapter does."""
    adapted = loaded.pop()
    model = adapted.get_base_model()
    if acts_outside_layers(adapted):
        return "it works on the prompt"
    if getattr(model, "is_quantized", False):
        return "its base is quantized"
    expected = _trial_output(model)
    if expected is None and adapted.active_peft_config.peft_type not in _MERGED_UNCHECKED:
        return "merging its kind cannot be checked on this model"
    if _untie(adapted) and model.config.is_encoder_decoder:  # whose config cannot say which parts are still tied
        return "it changes one use of a tied weight"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model = adapted.merge_and_unload(safe_merge=True)
        _note_ties(model)
        model.save_pretrained(folder)
        if expected is None:
            return None
        model_class, dtype = type(model), model.dtype
        del adapted, model
        gc.collect()
        keywords = {"torch_dtype" if is_transformers_before(4, 56) else "dtype": dtype}
        actual = _trial_output(model_class.from_pretrained(folder, **keywords))
    except Exception as error:  # each kind of adapter that cannot be merged has an error of its own for that
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        return f"peft cannot merge it ({error})"
    drift = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    is_same = drift <= (_DRIFT_IN_FP32 if dtype.itemsize >= 4 else _DRIFT_IN_HALF)
    return None if is_same else "merging changes its answers"


def _trial_output(model: Any) -> Any:
    """The model's first output for a few tokens, or None if it reads something else."""
    import torch

    if model.main_input_name != "input_ids":
        return None
    ends = getattr(model.config, "eos_token_id", None)  # where BART's classifier reads
    ids = torch.tensor([[*range(5, 12), ends if isinstance(ends, int) else 12]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    try:
        with torch.no_grad():
            return model(**inputs)[0].float()
    except (ValueError, TypeError, AttributeError, IndexError):  # it needs more, as CLIP needs a picture
        return None


def _untie(adapted: Any) -> bool:
    """Give each adapted layer a weight of its own, as merging would change all who share it. Says if any did."""
    import torch

    holders = [one for one in adapted.modules() if isinstance(vars(one)["_parameters"].get("weight"), torch.Tensor)]
    uses = Counter(id(one.weight) for one in holders)
    layers = {one.get_base_layer() for one in adapted.modules() if hasattr(one, "get_base_layer")}
    tied = [one for one in holders if one in layers and uses[id(one.weight)] > 1]
    for layer in tied:
        layer.weight = torch.nn.Parameter(layer.weight.detach().clone(), requires_grad=False)
    return bool(tied)


def _note_ties(model: Any) -> None:
    """Keep loading from tying the input and output embeddings again, if they now differ."""
    if (output := model.get_output_embeddings()) is None:
        return
    if not (embeddings := model.get_input_embeddings()).weight.equal(output.weight):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    elif getattr(model.config, "tie_word_embeddings", False):
        output.weight = embeddings.weight


def _link_other_files(own: Path, base: Path, merged: Path) -> None:
    """Give the merged model the adapter's tokenizer, modules and settings, and the base's where it has none."""
    if (own / "generation_config.json").exists():
        (merged / "generation_config.json").unlink(missing_ok=True)
    has_tokenizer = (own / "tokenizer_config.json").exists() or (own / "tokenizer.json").exists()
    patterns = _OTHER_FILES if has_tokenizer else _TOKENIZER_FILES + _OTHER_FILES
    from_base = [file for pattern in patterns for file in base.glob(pattern)]
    for path in (*own.iterdir(), *from_base):
        if path.name != BASE and not path.name.endswith(_NOT_LINKED) and not (merged / path.name).exists():
            (merged / path.name).symlink_to(path.absolute())
