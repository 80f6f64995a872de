"""Random requests get the answers of transformers' `generate`, on every generator and with every kind of tokenizer.

To search further: DIFFERENTIAL_CASES=500 DIFFERENTIAL_SEED=1 scripts/test -m slow tests/unit/test_differential.py
"""

import itertools
import json
import os
import random
import re
from collections import Counter

import pytest
import torch
import transformers

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.core.validation import convert
from sagemaker_hf_inference.generation.generators.base import Generator
from sagemaker_hf_inference.generation.generators.stepwise import WholeCall
from sagemaker_hf_inference.server.protocols import openai_requests
from tests.support import models, reference, vocabularies
from tests.support.generation import events_of, joined
from tests.support.services import request
from tests.support.vocabularies import END_OF_TURN, TURN

pytestmark = pytest.mark.slow

CASES, SEED = int(os.environ.get("DIFFERENTIAL_CASES", 16)), int(os.environ.get("DIFFERENTIAL_SEED", 0))  # per model
CROWD = 12
NEAR_TIE = 1e-3  # between two scores, which another generator may put in the other order
TEMPLATE = "{% for one in messages %}" + TURN + "{{ one.content }}" + END_OF_TURN + "{% endfor %}" + TURN + "to:"

CONTINUOUS = "WholeCall" if is_transformers_before(5, 16) else "ContinuousGenerator"
ON_TORCH, ON_OPENVINO = {CONTINUOUS, "WholeCall"}, {"OpenVinoGenerator", CONTINUOUS}
ON_CTRANSLATE2 = {"TextGenerator", "StepwiseGenerator"}
DECODER = {"hidden_size": 64, "num_key_value_heads": 2}
T5 = {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0, "initializer_factor": 2.0}
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
BART |= {"init_std": 0.4, "decoder_start_token_id": 1, "forced_eos_token_id": None, "tie_word_embeddings": True}
ON_GENERATE = {"generate", "WholeCall"}  # as a script's own model is on torch. The second is for streams
OWN_MODEL = "import transformers\ndef load_fn(folder): return transformers.pipeline('text-generation', folder)"
# The class, its configuration, its tokenizer, and the generators that must have answered.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, vocabularies.byte_fallback, ON_OPENVINO),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 16}, vocabularies.byte_level, ON_OPENVINO),
    "mistral": ("MistralForCausalLM", DECODER, vocabularies.unigram, ON_OPENVINO),
    "gpt2": ("GPT2LMHeadModel", {}, vocabularies.wordpiece, ON_TORCH),
    "gemma": ("GemmaForCausalLM", DECODER | {"head_dim": 16}, vocabularies.byte_fallback, ON_GENERATE),
    "t5": ("T5ForConditionalGeneration", T5, vocabularies.unigram, ON_CTRANSLATE2),
    "bart": ("BartForConditionalGeneration", BART, vocabularies.byt5, ON_CTRANSLATE2),
    "marian": ("MarianMTModel", BART | {"decoder_start_token_id": 0}, vocabularies.marian, ON_CTRANSLATE2),
}
OWN_DEFAULTS = {"bart": {"forced_eos_token_id": 1}, "marian": {"no_repeat_ngram_size": 2}}


class Original:
    """Makes up cases, and answers them with `generate` and whole decodes. It lives in the reference's process."""

    def __init__(self, class_name, folder):
        self.model = getattr(transformers, class_name).from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.continues = not self.model.config.is_encoder_decoder
        added, named = self.tokenizer.added_tokens_decoder, self.tokenizer.all_special_ids
        self.special = {number: one.content for number, one in added.items() if one.special or number in named}

    def cases(self, seed, count):
        chance = random.Random(seed)
        made = (self.case(chance) for _ in itertools.count())
        return list(itertools.islice(((case, answer) for case in made if (answer := self.answer(case))), count))

    def case(self, chance):
        """Its rules are about what the model would write without them, so that they bite."""
        words = chance.choices([*vocabularies.WORDS, *vocabularies.LETTERS], k=chance.randint(0, 6))
        prompt = "the" + "".join(words) + chance.choice(["", "", " ", "\n", " ti", "潮", "</s>" * 5])
        case = {"prompt": prompt, "is_openai": chance.random() < 0.5, "max_new_tokens": chance.choice([1, 3, 9, 14])}
        case |= {"continues": self.continues, "is_chat": self.continues and chance.random() < 0.3}
        ids = self.generated(case)[0]
        around = prompt[-2:] + (text := self.text(case, ids))
        cuts = [chance.choice([0, 1, 2, chance.randrange(len(around))]) for _ in range(chance.randint(1, 3))]
        stops = [around[at : at + chance.randint(1, 4)] for at in cuts]
        stops += chance.choices([f" {text[:1]}", "\n\n", "</s>", f"{text[-1:]}<pad>"], k=chance.randint(0, 1))
        known = [word for word in re.findall("[thideso]{1,3}", text) if word] or ["the"]
        options = {
            "stop": (0.6, [stop for stop in stops if stop and "\ufffd" not in stop]),
            "min_new_tokens": (0.25, chance.randint(1, case["max_new_tokens"])),
            "ignore_eos": (0.25, True),
            "stop_token_ids": (0.2, chance.choices(ids, k=2)),
            "bad_words": (0.12, [chance.choice(known)]),
            "logit_bias": (0.12, {one: chance.uniform(-4, 4) for one in [*ids[:1], *self.special, 5, 6]}),
            "repetition_penalty": (0.2, chance.choice([0.8, 1.6])),
            "presence_penalty": (0.08, chance.uniform(-1, 2)),
            "frequency_penalty": (0.08, chance.uniform(-1, 2)),
            "include_stop_str_in_output": (0.3 * case["is_openai"], True),
            "no_repeat_ngram_size": (0.1 * (not case["is_openai"]), 2),
            "num_beams": (0.25 * (not case["is_openai"]), chance.randint(2, 3)),
        }
        case |= {name: value for name, (share, value) in options.items() if chance.random() < share}
        if "num_beams" in case:
            return case | {"early_stopping": chance.random() < 0.6, "length_penalty": chance.choice([0.5, 1.0, 2.0])}
        if chance.random() < 0.25:
            rule = chance.choice([{"top_k": 1}, {"top_k": 5}, {"top_p": 0.8}, {"min_p": 0.1}])
            return case | rule | {"temperature": chance.choice([0.7, 1.5]), "seed": chance.randrange(2**32)}
        return case

    def answer(self, case):
        """The text, the finish reason and the token counts. Nothing if the case hangs on a near tie."""
        ids, margin = self.generated(case)
        if margin < NEAR_TIE:
            return None
        keeps_stop = not case["is_openai"] or case.get("include_stop_str_in_output")
        is_end = ids[-1] in self.end_ids(case)
        text = self.text(case, ids[:-1] if is_end and not (case["is_openai"] and keeps_stop) else ids)
        if case["is_openai"]:
            start, stops = self.start_of_stops(case, ids), case.get("stop", ())
            ends = [end for end in range(start, len(text) + 1) if text[start:end].endswith(tuple(stops))]
            text = text[: ends[0]] if ends else text
            if ends and not keeps_stop:
                text = text[:start] + min(map(text[start:].removesuffix, stops), key=len)
        reason = "eos_token" if is_end else "stop_sequence" if self.has_stop(case, ids) else "length"
        return text, reason, len(self.prompt_ids(case)), len(ids)

    def generated(self, case):
        """The new tokens, and the least by which one of them won."""
        prompt = torch.tensor([self.prompt_ids(case)])
        start = prompt.shape[1] if self.continues else 1

        def penalize(rows, scores):
            scores = scores.clone()
            for row, ids in enumerate(rows[:, start:].tolist()):
                for token, count in Counter(ids).items():
                    scores[row, token] -= case.get("presence_penalty", 0) + count * case.get("frequency_penalty", 0)
            return scores

        def stops(rows, scores, **_):
            return torch.tensor([self.has_stop(case, ids) for ids in rows[:, start:].tolist()])

        same = ("max_new_tokens", "min_new_tokens", "repetition_penalty", "no_repeat_ngram_size")
        same += ("num_beams", "early_stopping", "length_penalty")
        spellings = [spelling for word in case.get("bad_words", ()) for spelling in (word, f" {word}")]
        output = self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            **{name: case[name] for name in same if name in case},
            eos_token_id=self.end_ids(case) or None,
            bad_words_ids=[self.tokenizer.encode(one, add_special_tokens=False) for one in spellings] or None,
            sequence_bias={(token,): bias for token, bias in case.get("logit_bias", {}).items()} or None,
            logits_processor=transformers.LogitsProcessorList([penalize]),
            stopping_criteria=transformers.StoppingCriteriaList([stops]),
            return_dict_in_generate=True,
            output_scores=True,
        )
        best = torch.cat(output.scores).topk(2).values
        return output.sequences[0, start:].tolist(), float((best[:, 0] - best[:, 1]).nan_to_num(1).min())

    def prompt_ids(self, case):
        if not case["is_chat"]:
            return self.tokenizer.encode(case["prompt"])
        return self.tokenizer.encode(self.tokenizer.apply_chat_template(prompt_of(case), tokenize=False))

    def end_ids(self, case):
        turn = [self.tokenizer.convert_tokens_to_ids(END_OF_TURN)] if case["is_chat"] else []
        own = [] if case.get("ignore_eos") else [self.tokenizer.eos_token_id, *turn]
        return list(dict.fromkeys(own + case.get("stop_token_ids", [])))

    def has_stop(self, case, ids):
        """A special token is no part of the text, but a stop text may name it."""
        text = self.text(case, ids)[self.start_of_stops(case, ids) :] + self.special.get(ids[-1], "")
        is_early = case["is_openai"] and len(ids) <= case.get("min_new_tokens", 0)
        return not is_early and any(stop in text for stop in case.get("stop", ()))

    def start_of_stops(self, case, ids):
        count = case.get("min_new_tokens", 0) if case["is_openai"] else 0
        return len(self.text(case, ids[:count]).rstrip("\ufffd"))

    def text(self, case, ids):
        is_own_text = not self.continues or (case["is_chat"] and case["is_openai"])
        prompt = [] if is_own_text else self.prompt_ids(case)
        before = self.decoded(prompt)
        text = self.decoded(prompt + ids).removeprefix(before)
        has_lost_space = prompt and not case["is_chat"] and case["prompt"][-1].isspace() and not before[-1].isspace()
        return text.removeprefix(" ") if has_lost_space else text

    def decoded(self, ids):
        """As `decode` has it, but for this: a broken byte does not take the whole characters beside it along."""
        pieces = self.tokenizer.convert_ids_to_tokens([one for one in ids if one not in self.special])
        if not any(piece.startswith("<0x") for piece in pieces):
            return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        data = b"".join(bytes.fromhex(one[3:5]) if one.startswith("<0x") else one.encode() for one in pieces)
        text = re.sub("[\udc80-\udcff]", "\ufffd", data.decode(errors="surrogateescape"))
        return self.tokenizer.convert_tokens_to_string([text])


def prompt_of(case):
    return [{"role": "user", "content": case["prompt"]}] if case["is_chat"] else case["prompt"]


def options_of(case):
    return {name: value for name, value in case.items() if name not in ("prompt", "continues", "is_chat", "is_openai")}


def on_openais_route(case, settings):
    fields = {"temperature": 0, "messages" if case["is_chat"] else "prompt": prompt_of(case)} | options_of(case)
    fields["min_tokens"] = fields.pop("min_new_tokens", 0)
    kind, read = openai_requests.CompletionBody, openai_requests.read_completion
    if case["is_chat"]:
        kind, read = openai_requests.ChatBody, openai_requests.read_chat
    asked = read(convert(json.loads(json.dumps(fields)), kind), settings)
    return Request("id", asked.packed(0, None), {"content-type": "application/json"}, is_generation=True)


def on_invocations(case, *, stream):
    parameters = {"do_sample": "seed" in case, "num_beams": 1} | options_of(case)
    parameters |= {"return_full_text": False} if case["continues"] else {}
    parameters["sequence_bias"] = [[[one], bias] for one, bias in parameters.pop("logit_bias", {}).items()] or None
    parameters["clean_up_tokenization_spaces"] = False  # which the pipeline of transformers 4 does unasked
    return request({"inputs": prompt_of(case), "parameters": parameters, "stream": stream})


def forms_of(case, settings):
    """The requests for a case. OpenAI's routes send the same one for a stream and a whole answer."""
    if case["is_openai"]:
        return [on_openais_route(case, settings)]
    return [on_invocations(case, stream=stream) for stream in ([False] if "num_beams" in case else [False, True])]


def read(case, response):
    """The text, the finish reason and the token counts, as far as the answer has them."""
    if response.status != 200:
        return response.status, response.body
    if case["is_openai"]:
        answer = joined(response)
        return answer.text, answer.finish.reason, answer.finish.prompt_tokens, answer.finish.new_tokens
    if not response.body.startswith(b"data:"):
        return (json.loads(response.body)[0]["generated_text"],)
    events = events_of(response.body)
    text, details = "".join(event["token"]["text"] for event in events), events[-1]["details"]
    assert (text, len(events)) == (events[-1]["generated_text"], details["generated_tokens"])
    return text, details["finish_reason"], details["input_length"], len(events)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:Unfeasible length", "ignore:Recommended. pip install", "ignore:This sequence")
def test_answers_are_those_of_generate(load, tmp_path, monkeypatch, name):
    class_name, config, make_tokenizer, generators = MODELS[name]
    tokenizer = make_tokenizer(tmp_path)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 1, "bos_token_id": None, "tie_word_embeddings": False}
    model = models.tiny(class_name, **tokens | config)
    model.generation_config.update(**OWN_DEFAULTS.get(name, {}))
    model.save_pretrained(tmp_path)
    cases = reference.Kept(Original, class_name, tmp_path).cases(f"{name} {SEED}", CASES)
    if generators is ON_GENERATE:
        service = load(models.with_script(tmp_path, OWN_MODEL), SAGEMAKER_HF_ENGINE="torch")
    else:
        service = load(tmp_path)

    added, add = [], Generator.add

    def noted(generator, seq):
        added.append(type(seq if isinstance(seq, WholeCall) else generator).__name__)
        add(generator, seq)

    monkeypatch.setattr(Generator, "add", noted)
    sent, used, answers = [], set(), []
    for case, expected in cases:
        forms = forms_of(case, service.settings)
        added.clear()
        alone = read(case, *service.handle(forms[:1]))
        if "seed" in case and case.get("top_k") != 1:  # a sample has only itself to agree with
            expected = alone if isinstance(alone[0], str) else expected
        else:
            used |= set(added or ["generate"])
        answers.append((case, "alone", alone, expected))
        sent += [(case, form, expected) for form in forms]
    random.Random(SEED).shuffle(sent)
    for crowd in (sent[at : at + CROWD] for at in range(0, len(sent), CROWD)):
        for (case, _, expected), response in zip(crowd, service.handle([one[1] for one in crowd]), strict=True):
            answers.append((case, "in a crowd", read(case, response), expected))
    wrong = [one for one in answers if any(got != due for got, due in zip(*one[2:], strict=False))]
    assert not wrong, "\n".join(map(repr, wrong))
    assert used >= generators
