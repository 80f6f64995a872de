"""The methods of a tokenizer that transformers 5 removed or changed, and the tokenizers that it loads otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.patches.registry import edits, for_each_subclass, wrap, wraps
from sagemaker_hf_inference.patches.transformers4 import FOR_SCRIPTS_ON_5
from sagemaker_hf_inference.patches.transformers4.results import is_called_by_script

_MODULE = "transformers.tokenization_utils_base"
_BASE = f"{_MODULE}:PreTrainedTokenizerBase"
_TYPES = "token_type_ids"
_PLACEHOLDERS = 10  # tokens beside the special ones, of which a tokenizer with no vocabulary may have a few
# These gave the two texts of a pair different types, and no longer do.
_LOST_TYPES = (
    *("TokenizersBackend", "AlbertTokenizer", "RemBertTokenizer", "RoFormerTokenizer", "XLNetTokenizer"),
    *("FunnelTokenizer", "HerbertTokenizer", "SplinterTokenizer", "BertJapaneseTokenizer", "RoCBertTokenizer"),
)


class _Removed:
    """Each is set on the base class, so a tokenizer that still has its own keeps that."""

    def encode_plus(self: Any, text: Any, text_pair: Any = None, **options: Any) -> Any:
        if isinstance(text, list | tuple) and not options.get("is_split_into_words"):
            if len(text) != 2 or text_pair is not None:
                raise TypeError("encode_plus takes one text or one pair. For several, call the tokenizer itself.")
            text, text_pair = text
        return self(text, text_pair=text_pair, **options)

    def batch_encode_plus(self: Any, batch_text_or_text_pairs: Any, **options: Any) -> Any:
        return self(list(batch_text_or_text_pairs), **options)

    def build_inputs_with_special_tokens(self: Any, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [token for token, _ in _framed(self, token_ids_0, token_ids_1)]

    def create_token_type_ids_from_sequences(self: Any, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [kind for _, kind in _framed(self, token_ids_0, token_ids_1)]

    @contextmanager
    def as_target_tokenizer(self: Any) -> Iterator[None]:
        # Only tokenizers with a language on each side have these.
        getattr(self, "_switch_to_target_mode", dict)()
        self._in_target_context_manager = True
        try:
            yield
        finally:
            self._in_target_context_manager = False
            getattr(self, "_switch_to_input_mode", dict)()

    def prepare_seq2seq_batch(self: Any, src_texts: Any, tgt_texts: Any = None, **options: Any) -> Any:
        options = {"padding": "longest", "truncation": True} | options
        target_length = options.pop("max_target_length", None) or options.get("max_length")
        for side in {"src_lang", "tgt_lang"} & options.keys():
            setattr(self, side, options.pop(side))
        batch = self(src_texts, **options)
        if tgt_texts is not None:
            batch["labels"] = self(text_target=tgt_texts, **options | {"max_length": target_length})["input_ids"]
        return batch

    @property
    def additional_special_tokens(self: Any) -> list[str]:
        return self.extra_special_tokens

    @property
    def additional_special_tokens_ids(self: Any) -> list[int]:
        return self.convert_tokens_to_ids(self.extra_special_tokens)


def _framed(tokenizer: Any, first: list[int], second: list[int] | None) -> list[tuple[int, int]]:
    """Ids between the special tokens, each with its type. The frame is read off a made-up text."""
    model = tokenizer("a", None if second is None else "a", return_token_type_ids=True)
    framed, texts = list[tuple[int, int]](), {0: first, 1: second}
    for token, kind, text in zip(model["input_ids"], model["token_type_ids"], model.sequence_ids(), strict=True):
        framed += [(token, kind)] if text is None else [(one, kind) for one in texts.pop(text, None) or ()]
    return framed


@edits(_MODULE, **FOR_SCRIPTS_ON_5)
def restore_methods(module: Any) -> None:
    """Brings back `encode_plus`, `as_target_tokenizer` and the other methods that transformers 5 removed."""
    base = module.PreTrainedTokenizerBase
    for name, member in vars(_Removed).items():
        if not name.startswith("_") and name not in vars(base):
            setattr(base, name, member)
    module.BatchEncoding.words = module.BatchEncoding.word_ids


@wraps(f"{_BASE}.decode", **FOR_SCRIPTS_ON_5)
def decode(decode: Any, tokenizer: Any, /, *arguments: Any, **options: Any) -> Any:
    """Follows `clean_up_tokenization_spaces`, which transformers 5 ignores for BPE."""
    text = decode(tokenizer, *arguments, **options)
    return _cleaned(tokenizer, text, options) if is_called_by_script() else text


@wraps(f"{_BASE}.batch_decode", **FOR_SCRIPTS_ON_5)
def batch_decode(decode: Any, tokenizer: Any, /, sequences: Any, *arguments: Any, **options: Any) -> Any:
    """Gives a text for each id of a flat list, and follows `clean_up_tokenization_spaces`."""
    if not is_called_by_script():
        return decode(tokenizer, sequences, *arguments, **options)
    rows = sequences.tolist() if hasattr(sequences, "tolist") else sequences
    rows = [row if getattr(row, "ndim", hasattr(row, "__len__")) else [int(row)] for row in rows]
    return [_cleaned(tokenizer, text, options) for text in decode(tokenizer, rows, *arguments, **options)]


def _cleaned(tokenizer: Any, text: Any, options: dict[str, Any]) -> Any:
    is_wanted = options.get("clean_up_tokenization_spaces") and isinstance(text, str)
    return tokenizer.clean_up_tokenization(text) if is_wanted else text


@edits(_BASE, **FOR_SCRIPTS_ON_5)
def take_vocabulary_files(base: type) -> None:
    """Follows `BertTokenizer(vocab_file=...)`, which in transformers 5 makes a tokenizer that knows no word."""

    def with_files(initialize: Any, tokenizer: Any, /, *arguments: Any, **options: Any) -> None:
        if not arguments and options.get("vocab") is None and is_called_by_script():
            for name in [name for name in ("vocab", "merges") if options.get(f"{name}_file")]:
                options[name] = str(options.pop(f"{name}_file"))
        initialize(tokenizer, *arguments, **options)

    def change(cls: type) -> None:
        code = getattr(vars(cls).get("__init__"), "__code__", None)
        takes = code.co_varnames[: code.co_argcount] if code else ()
        if "vocab" in takes and "vocab_file" not in takes:
            wrap(cls, "__init__", with_files)

    for_each_subclass(base, change)


@wraps(f"{_BASE}.from_pretrained", guard=True)
def load_tokenizer(load: Any, cls: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses a tokenizer whose files are missing, and gives token types to the models that were trained with them."""
    is_five = not is_transformers_before(5)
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
