"""What tests of generation share."""

import contextlib
import json

from sagemaker_hf_inference.core.generation import Delta, GenerationRequest, SamplingParams, pack, read_deltas
from sagemaker_hf_inference.core.messages import Answered, Request, Streamed
from sagemaker_hf_inference.generation.generate import generators_of
from tests.support import reference

GREEDY = {"do_sample": False, "max_new_tokens": 8}
PROMPTS = ["The harbour", "Once upon a time, in a town by the sea,", "1, 2, 3,", "A " * 40, "Why?"]


def events_of(body):
    return [json.loads(frame.removeprefix(b"data:")) for frame in body.split(b"\n\n") if frame]


def typed(prompt, sampling=GREEDY, **fields):
    """A request as OpenAI's routes send it."""
    fields = {"stream": True, "wants_deltas": True, "include_stop": False} | fields
    asked = GenerationRequest(prompt=prompt, sampling=SamplingParams(**sampling), **fields)
    return Request("id", pack(asked), {"content-type": "application/json"}, is_generation=True)


def joined(response):
    assert response.status == 200, response.body
    return Delta.joined(read_deltas(response.body))


def stock_seq2seq(folder):
    """transformers' own model and tokenizer, called as text2text-generation calls them."""

    def make():
        import transformers

        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

        def answer(text, **options):
            ids = model.generate(**tokenizer(text, return_tensors="pt", return_token_type_ids=False), **options)[0]
            text = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return [{"generated_text": text}]

        answer.generate = model.generate
        return answer

    return reference.Kept(make)


def bodies(responses):
    assert [response.status for response in responses] == [200] * len(responses), responses
    return [json.loads(response.body) for response in responses]


def run_until(scheduler, condition, events=None):
    events = [] if events is None else events
    for _ in range(5000):
        if condition(events):
            return events
        events += scheduler.step()
    raise AssertionError("it never happened")


def tokens_in(events, number):
    """The JSON in each piece of a stream: an event, or a delta."""
    pieces = [event.piece for event in events if isinstance(event, Streamed) and event.number == number]
    return [json.loads(piece.removeprefix(b"data:")) for piece in pieces]


def answered(events):
    return [event.number for event in events if isinstance(event, Answered)]


@contextlib.contextmanager
def counting_passes(model):
    """The number of rows in each of torch's own passes, without a hook, which would count as a change of the model."""
    import torch

    head, rows = model.get_output_embeddings(), []
    linear = torch.nn.functional.linear

    def counted(values, weight, bias=None):
        if weight is head.weight:
            rows.append(values.shape[0] * values.shape[1])
        return linear(values, weight, bias)

    torch.nn.functional.linear = counted
    try:
        yield rows
    finally:
        torch.nn.functional.linear = linear


def held_sequences(model):
    generators = generators_of(model)
    return sum(len(one._seqs) for one in [*generators.ready, generators.stepwise])
