"""Model folders with random weights and a made-up vocabulary, so that nothing is downloaded."""

import functools
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

HAS_GPU = torch.cuda.is_available()  # without one, the models are tiny
_SPECIAL = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_WORDS = 1000  # that texts are made of; a model may write any of its own
_SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
_LLAMA_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32, "intermediate_size": 8192}


def texts(lengths: list[int]) -> list[str]:
    """One of so many words for each length. A word is a token."""
    draw = random.Random(len(lengths))
    return [" ".join(f"w{draw.randrange(len(_SPECIAL), _WORDS)}" for _ in range(length)) for length in lengths]


def _once(save: Callable[..., Path]) -> Callable[..., Path]:
    """Save a model in a folder of its own below the one that is given, for all the parts that use it."""
    return functools.cache(lambda scratch, **options: save(Path(tempfile.mkdtemp(dir=scratch)), **options))


@_once
def bert(folder: Path) -> Path:
    """BERT-base. Its labels are many, so that their scores tell one text's answer from another's."""
    config = transformers.BertConfig(num_labels=32, **{} if HAS_GPU else _SMALL | {"initializer_range": 0.1})
    _tokenizer(config.vocab_size, "[CLS] $A [SEP]").save_pretrained(folder)
    return _save(transformers.BertForSequenceClassification, config, folder)


@_once
def vit(folder: Path) -> Path:
    """ViT-base."""
    config = transformers.ViTConfig(num_labels=32, **{} if HAS_GPU else _SMALL | {"image_size": 32})
    transformers.ViTImageProcessor(size=dict.fromkeys(["height", "width"], config.image_size)).save_pretrained(folder)
    return _save(transformers.ViTForImageClassification, config, folder)


@_once
def llama(folder: Path, *, is_large: bool) -> Path:
    """If large, as Llama 3.2 1B is published. It has no end token, and writes all that it is asked for."""
    sizes = _LLAMA_1B | {"vocab_size": 128256} if is_large else _SMALL | {"vocab_size": _WORDS}
    config = transformers.LlamaConfig(
        **sizes,
        num_key_value_heads=sizes["num_attention_heads"] // 4,
        tie_word_embeddings=is_large,
        bos_token_id=None,
        eos_token_id=None,
        pad_token_id=0,
    )
    _tokenizer(config.vocab_size, "$A").save_pretrained(folder)
    return _save(transformers.LlamaForCausalLM, config, folder, torch.bfloat16 if is_large else torch.float32)


@_once
def bart(folder: Path) -> Path:
    """BART-base. With random weights it repeats one token, but they are large enough for the text to decide which."""
    width, layers, heads, vocabulary = (768, 6, 12, 50265) if HAS_GPU else (64, 1, 4, _WORDS)
    sizes = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    config = transformers.BartConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        d_model=width,
        vocab_size=vocabulary,
        init_std=2 * width**-0.5,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=3,
        decoder_start_token_id=2,
        forced_eos_token_id=None,
    )
    _tokenizer(config.vocab_size, "[CLS] $A [SEP]").save_pretrained(folder)
    return _save(transformers.BartForConditionalGeneration, config, folder)


def loras(base: Path, auto_class: Any, task_type: str) -> dict[str, Path]:
    """Adapters for a model, by name, which change its answers plainly."""
    saved = {f"adapter-{rank}": base.with_name(f"{base.name}-{rank}") for rank in (4, 8, 12, 16)}
    for rank, folder in zip((4, 8, 12, 16), saved.values(), strict=True):
        torch.manual_seed(rank)
        model = peft.get_peft_model(auto_class.from_pretrained(base), peft.LoraConfig(r=rank, task_type=task_type))
        for weight in [one for one in model.parameters() if one.requires_grad]:
            weight.data += 0.05 * torch.randn_like(weight)
        model.save_pretrained(folder)
    return saved


def _save(model_class: Any, config: Any, folder: Path, dtype: torch.dtype = torch.float32) -> Path:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes long over a billion numbers
        model_class(config).to(dtype).save_pretrained(folder)
    return folder


def _tokenizer(size: int, template: str) -> Any:
    special = list(_SPECIAL.values())
    vocabulary = {word: id for id, word in enumerate([*special, *(f"w{id}" for id in range(len(special), size))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[(word, vocabulary[word]) for word in special]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_max_length=512, model_input_names=["input_ids", "attention_mask"], **_SPECIAL
    )
