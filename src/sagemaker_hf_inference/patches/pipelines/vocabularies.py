"""Tokenizers that transformers 5 loads otherwise than 4 did, with other answers and no word of it."""

import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before

_TYPES = "token_type_ids"
_PLACEHOLDERS = 10  # tokens beside the special ones, of which a tokenizer with no vocabulary may have a few
# These gave the two texts of a pair different types, and no longer do.
_LOST_TYPES = (
    *("TokenizersBackend", "AlbertTokenizer", "RemBertTokenizer", "RoFormerTokenizer", "XLNetTokenizer"),
    *("FunnelTokenizer", "HerbertTokenizer", "SplinterTokenizer", "BertJapaneseTokenizer", "RoCBertTokenizer"),
)


def restore(module: Any) -> None:
    load = module.PreTrainedTokenizerBase.from_pretrained.__func__
    is_five = not is_transformers_before(5)

    @functools.wraps(load)
    def from_pretrained(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        name = arguments[0] if arguments else keywords.get("pretrained_model_name_or_path")
        folder = Path(str(name), keywords.get("subfolder") or "")
        try:
            tokenizer = load(cls, *arguments, **keywords)
        except Exception:  # version 4 fails, though with no word of the cause
            if folder.is_dir():
                _require_files(cls, folder)
            raise
        if is_five and len(tokenizer) - len(tokenizer.added_tokens_decoder) < _PLACEHOLDERS:
            _require_files(cls, folder)
        if "model_input_names" not in keywords:
            _settle_types(tokenizer, keywords, restores=is_five)
        return tokenizer

    module.PreTrainedTokenizerBase.from_pretrained = classmethod(from_pretrained)


class NoVocabularyError(OSError):
    """An OSError, as scripts catch that to fall back on another tokenizer."""


def _require_files(cls: Any, folder: Path) -> None:
    files = sorted({*cls.vocab_files_names.values()} - {"tokenizer_config.json"})
    if files and not any((folder / name).exists() for name in files):
        raise NoVocabularyError(
            f"{folder} has no tokenizer: none of {', '.join(files)} is there. Save the tokenizer beside the model, "
            "with tokenizer.save_pretrained."
        )


def _settle_types(tokenizer: Any, keywords: dict[str, Any], *, restores: bool) -> None:
    """Give token types to the models that read them, and to no other."""
    from transformers import PretrainedConfig

    config: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        where = {name: keywords[name] for name in ("subfolder", "revision", "cache_dir") if keywords.get(name)}
        config = PretrainedConfig.get_config_dict(tokenizer.name_or_path, local_files_only=True, **where)[0]
    names = list(tokenizer.model_input_names)
    kind = config.get("model_type")
    reads_types = (config.get("type_vocab_size") or 0) > 1 or kind in ("xlnet", "funnel")
    has_lost_them = type(tokenizer).__name__ in _LOST_TYPES and "model_input_names" not in tokenizer.init_kwargs
    was_saved_by_four = not str(config.get("transformers_version")).startswith("5.")
    if kind == "distilbert":  # whose tokenizer version 5 saves as BERT's, so 4 needs this too
        tokenizer.model_input_names = [name for name in names if name != _TYPES]
    elif restores and reads_types and has_lost_them and was_saved_by_four and _TYPES not in names:
        tokenizer.model_input_names = [names[0], _TYPES, *names[1:]]
