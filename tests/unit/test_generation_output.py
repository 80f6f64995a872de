"""One way from tokens to text: a whole answer is its stream, joined."""

import itertools

import pytest
import tokenizers
import transformers

from tests.support import models
from tests.support.generation import events_of, joined, typed

pytestmark = pytest.mark.both_transformers

WORDS = ["▁the", "▁tide", "▁turns", "s", "▁", "."]
PIECES = ["<unk>", "<s>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]


@pytest.mark.parametrize(
    ("prompt", "written", "expected"),
    [
        ("the tide", ["▁turns", "s"], " turnss"),
        ("the tide", ["▁", "<0xC3>", "<0xA9>", "."], " é."),
        ("the 潮潮", ["<0xE6>", "<0xB1>", "<0x90>"], "汐"),
    ],
)
def test_a_tokenizer_like_llama_2s_keeps_first_spaces_and_split_characters(load, tmp_path, prompt, written, expected):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(one, -1.0) for one in PIECES], 0, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    models.tiny("LlamaForCausalLM", vocab_size=len(PIECES)).save_pretrained(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.save_pretrained(tmp_path)
    service = load(tmp_path, SAGEMAKER_HF_ENGINE="torch")

    ids = [tokenizer(prompt).input_ids[-1], *map(PIECES.index, written)]
    forced = [[pair, 100.0] for pair in map(list, itertools.pairwise(ids))]
    sampling = {"do_sample": False, "max_new_tokens": len(written), "sequence_bias": forced}
    events = events_of(service.send({"inputs": prompt, "parameters": sampling, "stream": True}).body)
    assert "".join(event["token"]["text"] for event in events) == expected
    assert joined(*service.handle([typed(prompt, sampling)])).text == expected
    assert service.ask(prompt, **sampling) == [{"generated_text": prompt + expected}]
