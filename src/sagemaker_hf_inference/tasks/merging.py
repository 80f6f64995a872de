"""Merge a peft adapter into its base where that keeps its answers, so that every task and engine applies.

An adapter's folder may also have a whole model's weights: its base, the merged model, or another model.
"""

import gc
import logging
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from filelock import FileLock

from sagemaker_hf_inference.core.errors import MissingExtraError, StartupError, is_out_of_memory
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import devices
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.adapter import BASE, CONFIG, Adapter
from sagemaker_hf_inference.models.files import torch_weights
from sagemaker_hf_inference.models.source import fetch_base
from sagemaker_hf_inference.tasks.adapters import acts_outside_layers, for_pipeline, load_adapted, load_in_saved_dtype

logger = logging.getLogger(__name__)

_TOKENIZER_FILES = ("*token*", "vocab*", "merges.txt", "*.model", "*.spm", "chat_template.*")
_OTHER_FILES = ("*processor*.json", "*.py", "custom_generate")
_NOT_LINKED = (".safetensors", ".bin", ".h5", ".onnx", ".index.json", CONFIG)
_BASE_LINK = ".base"  # in the folder of an adapter that is not merged
_MERGED_UNCHECKED = ("LORA", "IA3")  # also into a model that reads no text, which cannot be tried
_DRIFT_IN_FP32, _DRIFT_IN_HALF = 1e-4, 0.05  # as a share of the largest output
_NEAR, _SURE = 0.25, 3  # a distance between shares of the adapter's change, and a number of standard deviations
_ADVICE = (
    f"If it goes on those, move them and their config.json to {BASE}/. If they have it merged in, remove {CONFIG}."
)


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
    device_map = "auto" if devices.needs_device_map(base, options) else None
    model = for_pipeline(load_adapted(adapter, base, settings, device_map))
    if device_map:
        devices.require_all_on_gpus(model)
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
        base = _link_whole_model(own, adapter)
    logger.info("Putting the adapter on %s", "the weights beside it" if base == own else base)
    loaded = [load_adapted(adapter, base, settings)]  # in a list, so that `_merge` can let go of it
    if base != own:
        _require_same_base(adapter, loaded[0])
    if base == own and _is_merged_already(adapter, loaded[0]):
        logger.info("Those weights have the adapter merged in already, and are served as they are")
        _link_whole_model(draft, adapter)
    else:
        config, name = loaded[0].get_base_model().config, type(loaded[0].get_base_model()).__name__
        config = config.from_dict(config.to_dict() | {"architectures": [name]})  # a copy from before merging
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
    expected = _sample_output(model)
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
        actual = _sample_output(load_in_saved_dtype(model_class, folder))
    except Exception as error:  # each kind of adapter that cannot be merged has an error of its own for that
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        return f"peft cannot merge it ({error})"
    drift = (actual - expected).abs().max() / expected.abs().max().clamp(min=1)
    is_same = drift <= (_DRIFT_IN_FP32 if dtype.itemsize >= 4 else _DRIFT_IN_HALF)
    return None if is_same else "merging changes its answers"


def _sample_output(model: Any) -> Any:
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
    paths = (*own.iterdir(), *from_base)
    _link_into(merged, (path for path in paths if path.name != BASE and not path.name.endswith(_NOT_LINKED)))


def _link_whole_model(folder: Path, adapter: Adapter) -> Path:
    """Make a folder with the whole model alone. Where it finds an adapter too, transformers applies that."""
    folder.mkdir(exist_ok=True)
    _link_into(folder, (path for path in adapter.folder.iterdir() if not path.name.startswith("adapter_")))
    return folder


def _link_into(folder: Path, paths: Iterable[Path]) -> None:
    for path in paths:
        if not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.absolute())


def _require_same_base(adapter: Adapter, adapted: Any) -> None:
    """Refuse the weights unless they are the adapter's base, merged or not, since they go unused."""
    from transformers.modeling_utils import load_state_dict

    # A layer that peft has wrapped has other names now, and one that is tied to it may be changed by merging.
    ours = adapted.get_base_model().state_dict(keep_vars=True)
    changed = {id(one) for name, one in ours.items() if ".base_layer." in name}
    trains_biases = getattr(adapted.active_peft_config, "bias", "none") != "none"
    for file in torch_weights(adapter.folder):
        for name, own in load_state_dict(str(file)).items():
            if name not in ours or id(ours[name]) in changed or (trains_biases and name.endswith("bias")):
                continue
            shared = min(own.numel(), ours[name].numel())  # tokens may have been added
            if not own.flatten()[:shared].equal(ours[name].flatten()[:shared].to(own)):
                raise StartupError(
                    f"{adapter.folder} has an adapter for {adapter.base_name}, and another model's weights. {_ADVICE}"
                )


def _is_merged_already(adapter: Adapter, adapted: Any) -> bool:
    """Tell the merged model from the base, which is not at hand. `adapted` is the adapter on the weights beside it."""
    if acts_outside_layers(adapted):
        return False
    wrappers = (one for one in adapted.modules() if hasattr(one, "original_module"))
    trained = (one for one in wrappers if "default" in getattr(one, "modules_to_save", ()))  # such as a head
    # An equal one proves nothing, as peft also saves a head that was frozen in training.
    if not all(_is_same(one.original_module, one.modules_to_save["default"]) for one in trained):
        return False
    if adapted.active_peft_config.peft_type == "LORA":
        share, noise = _share_of_change(adapted)
        for is_merged in (False, True):
            if abs(share - is_merged) <= max(_NEAR, _SURE * noise) < abs(share - (not is_merged)):
                return is_merged
    raise StartupError(
        f"{adapter.folder} has an adapter whose base, {adapter.base_name}, is not here, and a whole model's weights. "
        + _ADVICE
    )


def _is_same(layer: Any, other: Any) -> bool:
    pairs = zip(layer.parameters(), other.parameters(), strict=True)
    return all(one.float().allclose(two.float(), rtol=0.01, atol=1e-6) for one, two in pairs)  # it may have been cast


def _share_of_change(adapted: Any) -> tuple[float, float]:
    """How much of a LoRA's change the weights hold, which is 1 if merged and else 0, and how far chance moves that."""
    overlap = size = variance = 0.0
    for layer in [one for one in adapted.modules() if hasattr(one, "lora_A")]:
        change, weight = layer.get_delta_weight("default").detach().float(), layer.get_base_layer().weight.float()
        if change.shape == weight.shape:
            overlap += float((change * weight.detach()).sum())
            size += (own := float(change.square().sum()))
            variance += own * float(weight.detach().var())
    return (overlap / size, variance**0.5 / size) if size else (0, 0)
