"""The methods of a tokenizer that transformers 5 removed, or gave another meaning."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sagemaker_hf_inference.patches.transformers4.both_forms import in_both_forms, is_called_by_script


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


def restore(module: Any) -> None:
    base = module.PreTrainedTokenizerBase
    for name, member in vars(_Removed).items():
        if not name.startswith("_") and name not in vars(base):
            setattr(base, name, member)
    module.BatchEncoding.words = module.BatchEncoding.word_ids
    _bridge_decoding(base)
    _bridge_chats(base)
    _bridge_vocabulary_files(base)


def _bridge_decoding(base: Any) -> None:
    decode, batch_decode = base.decode, base.batch_decode

    def cleaned(tokenizer: Any, text: Any, options: dict[str, Any]) -> Any:
        """Version 5 ignores this option for BPE."""
        is_wanted = options.get("clean_up_tokenization_spaces") and isinstance(text, str)
        return tokenizer.clean_up_tokenization(text) if is_wanted else text

    @functools.wraps(decode)
    def decode_one(tokenizer: Any, *arguments: Any, **options: Any) -> Any:
        text = decode(tokenizer, *arguments, **options)
        return cleaned(tokenizer, text, options) if is_called_by_script() else text

    @functools.wraps(batch_decode)
    def decode_each(tokenizer: Any, sequences: Any, *arguments: Any, **options: Any) -> Any:
        if not is_called_by_script():
            return batch_decode(tokenizer, sequences, *arguments, **options)
        rows = sequences.tolist() if hasattr(sequences, "tolist") else sequences
        # Of a flat list, each id gave a text.
        rows = [row if getattr(row, "ndim", hasattr(row, "__len__")) else [int(row)] for row in rows]
        return [cleaned(tokenizer, text, options) for text in batch_decode(tokenizer, rows, *arguments, **options)]

    base.decode, base.batch_decode = decode_one, decode_each


def _bridge_chats(base: Any) -> None:
    apply = base.apply_chat_template

    @functools.wraps(apply)
    def apply_chat_template(*arguments: Any, **options: Any) -> Any:
        result = apply(*arguments, **options)
        gave_ids = "return_dict" not in options and hasattr(result, "keys") and is_called_by_script()
        return in_both_forms(result["input_ids"], result) if gave_ids else result

    base.apply_chat_template = apply_chat_template


def _bridge_vocabulary_files(base: Any) -> None:
    """`BertTokenizer(vocab_file=...)` now makes a tokenizer that knows no word."""

    def on_subclass(cls: Any, /, **keywords: Any) -> None:
        super(base, cls).__init_subclass__(**keywords)
        _take_files(cls)

    base.__init_subclass__ = classmethod(on_subclass)
    for cls in _subclasses(base):
        _take_files(cls)


def _subclasses(cls: Any) -> set[Any]:
    return {one for child in cls.__subclasses__() for one in (child, *_subclasses(child))}


def _take_files(cls: Any) -> None:
    initialize = vars(cls).get("__init__")
    code = getattr(initialize, "__code__", None)
    takes = code.co_varnames[: code.co_argcount] if code else ()
    if initialize is None or "vocab" not in takes or "vocab_file" in takes:
        return

    @functools.wraps(initialize)
    def with_files(tokenizer: Any, *arguments: Any, **options: Any) -> None:
        if not arguments and options.get("vocab") is None and is_called_by_script():
            for name in [name for name in ("vocab", "merges") if options.get(f"{name}_file")]:
                options[name] = str(options.pop(f"{name}_file"))
        initialize(tokenizer, *arguments, **options)

    cls.__init__ = with_files
