"""A tokenizer of each kind, with so few tokens that a random model writes stop texts, end tokens and broken bytes."""

import io
import json

import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers

WORDS = [" the", " tide", " to", "the", "id", "es", "\n\n", ".\n", " é", "é潮"]
LETTERS = "thideso.: \n"
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
TURN, END_OF_TURN = "<|turn|>", "<|end|>"


def byte_level(folder):
    """As GPT-2 and Llama 3 have. A token may end one character and begin the next."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [split.pre_tokenize_str(word)[0][0] for word in (*LETTERS, *WORDS)]
    return _fast(_bpe(pieces), decoders.ByteLevel(), pre_tokenizer=split)


def byte_fallback(folder):
    """As Llama 2 has, where a line break is a byte too."""
    pieces = [word.replace(" ", "▁") for word in (*LETTERS, *WORDS) if word.isascii() and "\n" not in word]
    model = _bpe(pieces, [f"<0x{byte:02X}>" for byte in "\né潮\ufffd".encode()], byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return _fast(model, decoders.Sequence(steps), normalizer=spaces)


def unigram(folder):
    """As T5 has, which reads no line break, nor a space at the end."""
    pieces = [*SPECIAL.values(), *(word.replace(" ", "▁") for word in (*LETTERS, *WORDS, "潮") if "\n" not in word)]
    split = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    model = tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2)
    return _fast(model, decoders.Metaspace(), pre_tokenizer=split)


def wordpiece(folder):
    words = dict.fromkeys(word.strip() for word in (*LETTERS, *WORDS, "潮") if word.strip())
    pieces = [*SPECIAL.values(), *words, *(f"##{word}" for word in words if word.isalpha())]
    model = tokenizers.models.WordPiece(_numbered(pieces), unk_token="<unk>")
    return _fast(model, decoders.WordPiece(), pre_tokenizer=pre_tokenizers.BertPreTokenizer())


def marian(folder):
    """Written in Python, on SentencePiece's own library. It strips what it decodes."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([LETTERS, *WORDS]), model_writer=model, model_type="bpe", vocab_size=24, minloglevel=2
    )
    (folder / "source.spm").write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece(list(range(3, 24)))
    (folder / "vocab.json").write_text(json.dumps(_numbered(["<pad>", "</s>", "<unk>", *pieces])))
    return transformers.MarianTokenizer(*(str(folder / name) for name in ("source.spm", "source.spm", "vocab.json")))


def byt5(folder):
    """Written in Python. It leaves broken bytes out."""
    return transformers.ByT5Tokenizer(extra_ids=0)


def ctrl(folder):
    """Written in Python. Each part of a word but the last ends in "@@"."""
    letters = [one for letter in LETTERS.strip() + "é潮" if letter != " " for one in (letter, f"{letter}@@")]
    (folder / "vocab.json").write_text(json.dumps(_numbered(["<unk>", *letters])))
    (folder / "merges.txt").write_text("")
    return transformers.CTRLTokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))


KINDS = (byte_level, byte_fallback, unigram, wordpiece, marian, byt5, ctrl)


def _numbered(pieces):
    return {piece: number for number, piece in enumerate(dict.fromkeys(pieces))}


def _bpe(pieces, others=(), **options):
    merges = list(dict.fromkeys((piece[:end], piece[end]) for piece in pieces for end in range(1, len(piece))))
    vocabulary = _numbered([*SPECIAL.values(), *others, *"".join(pieces), *map("".join, merges)])
    return tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", **options)


def _fast(model, decoder, **steps):
    backend = tokenizers.Tokenizer(model)
    for name, step in (steps | {"decoder": decoder}).items():
        setattr(backend, name, step)
    backend.add_special_tokens([TURN, END_OF_TURN])
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **SPECIAL)
