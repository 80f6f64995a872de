"""One way from tokens to text: a whole answer is its stream, joined."""

import itertools
import random

import pytest
import tokenizers
import transformers

from sagemaker_hf_inference.core.generation import GenerationRequest
from sagemaker_hf_inference.generation.chat_format import ChatFormat
from sagemaker_hf_inference.generation.detokenizer import Detokenizer, StopCriterion
from tests.support import models, vocabularies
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
        ("the 潮", ["<0xE6>", "<0xB1>", "<0x90>", "<0xF0>"], "汐\ufffd"),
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
    assert service.ask(prompt, **sampling, clean_up_tokenization_spaces=False) == [
        {"generated_text": prompt + expected}
    ]


@pytest.mark.parametrize("make", vocabularies.KINDS)
@pytest.mark.filterwarnings("ignore:Recommended. pip install")
def test_a_long_text_is_the_same_token_by_token_and_ends_at_its_stop_text(tmp_path, make):
    tokenizer, chance = make(tmp_path), random.Random(0)
    chat, prompt = ChatFormat(tokenizer), tokenizer.encode("the tide", add_special_tokens=False)
    phrases = [tokenizer.encode(word, add_special_tokens=False) for word in vocabularies.WORDS]
    phrases += [tokenizer.all_special_ids[:1] * 20]
    for _ in range(12):
        some = chance.choices([*phrases, *([chance.randrange(len(tokenizer))] for _ in range(9))], k=30)
        ids, request = [one for phrase in some for one in phrase], GenerationRequest()
        detokenizer = Detokenizer(request, chat, prompt)
        texts = list(itertools.accumulate(detokenizer.add([one]) for one in ids))
        whole = Detokenizer(request, chat, prompt).add(ids, is_last=True)
        assert texts[-1] + detokenizer.add([], is_last=True) == whole
        decoded = tokenizer.decode(prompt + ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert decoded == f"the tide{whole}" or (make is vocabularies.byte_fallback and "\ufffd" in decoded)

        stop = texts[-1][-6:]
        criterion = StopCriterion(GenerationRequest(stop=[stop]), chat, prompt)
        first = next(count for count in range(1, len(ids) + 1) if criterion.is_met(ids[:count]))
        assert [stop in text for text in texts].index(True) + 1 == first


@pytest.mark.parametrize("make", [vocabularies.byte_fallback, vocabularies.byt5])
def test_tokens_that_make_no_character_do_not_pile_up(tmp_path, monkeypatch, make):
    tokenizer, lengths = make(tmp_path), []
    detokenizer, decode = Detokenizer(GenerationRequest(), ChatFormat(tokenizer), []), tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: lengths.append(len(ids)) or decode(ids, **options))
    for token in (tokenizer.eos_token_id, tokenizer.encode("潮", add_special_tokens=False)[-1]):
        for _ in range(200):
            detokenizer.add([token])
    assert max(lengths) < 100


def test_a_word_that_a_script_pads_with_is_still_written(tmp_path):
    tokenizer = vocabularies.byte_level(tmp_path)
    tokenizer.pad_token = "."
    ids = tokenizer.encode("to.")
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    assert Detokenizer(GenerationRequest(), ChatFormat(tokenizer), []).add(ids, is_last=True) == expected
