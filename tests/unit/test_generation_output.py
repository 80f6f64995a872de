"""One way from tokens to text: a whole answer is its stream, joined."""

import itertools
import random

import pytest
import tokenizers
import transformers

from sagemaker_hf_inference.core.generation import Delta, Finish, GenerationRequest, ToolCall, ToolChoice
from sagemaker_hf_inference.generation.output import TextParser
from tests.support import models
from tests.support.generation import events_of, joined, typed

pytestmark = pytest.mark.both_transformers

WORDS = ["▁the", "▁tide", "▁turns", "s", "▁", "."]
PIECES = ["<unk>", "<s>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]


def parsed(pieces, **fields):
    parser = TextParser(GenerationRequest(include_stop=False, **fields))
    deltas = [*map(Delta, pieces), Delta(finish=Finish("length", 1, 1))]
    return Delta.joined(map(parser.parse, deltas))


def test_an_answer_ends_before_its_first_stop_text_however_it_arrives():
    chance = random.Random(0)
    for _ in range(500):
        text, stop = ("".join(chance.choices("ab", k=size)) for size in (12, chance.randint(1, 5)))
        cuts = [0, *sorted(chance.sample(range(12), 4)), 12]
        answer = parsed([text[start:end] for start, end in itertools.pairwise(cuts)], stop=[stop])
        assert (answer.text, answer.finish.reason == "length") == (text.partition(stop)[0], stop not in text)


@pytest.mark.parametrize(
    ("written", "text", "names"),
    [
        ('Wait. <tool_call>\n{"name": "log", "arguments": {}}\n</tool_call>', "Wait. ", ["log"]),
        ('<tool_call>{"name": "log", "arguments": {}}; {"name": "warn", "arguments": {}}', "", ["log", "warn"]),
        (' {"name": "warn", "parameters": {}}', "", ["warn"]),
        ('[{"name": "log", "arguments": {}}]', "", ["log"]),
        ('{"name": "other", "arguments": {}}', None, []),
        ('<tool_call>{"name": "log", "argu', None, []),
        ("1 < 2, and <tool is a word <", None, []),
        ("[" * 5000, None, []),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_calls_are_found_however_the_text_arrives(written, text, names, size):
    pieces = [written[at : at + size] for at in range(0, len(written), size)]
    answer = parsed(pieces, tool_choice=ToolChoice(["log", "warn"]))
    assert answer.text == (written if text is None else text)
    assert answer.tool_calls == [ToolCall(name, "{}") for name in names]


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
