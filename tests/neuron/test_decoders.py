"""Generation through the real optimum-neuron. The chip draws the tokens, or for some shapes of Qwen the host does."""

import json
import sys

import pytest

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.messages import Streamed
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models
from tests.support.generation import events_of
from tests.support.servers import Server
from tests.support.services import request

SHAPE = {"HF_OPTIMUM_SEQUENCE_LENGTH": "48"}
GREEDY = {"do_sample": False, "max_new_tokens": 6, "return_full_text": False}
CHAT = [{"role": "user", "content": "Hello"}]
WITH_CORES = """
from sagemaker_hf_inference.core import hardware
from sagemaker_hf_inference.cli.main import main
hardware.neuron_core_count = lambda: 4
main()
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return models.tiny_writer("Qwen2ForCausalLM", tmp_path_factory.mktemp("qwen"))


def streams(service, *prompts, **parameters):
    """The events for each of several prompts that are sent at once."""
    scheduler, tokens = Scheduler(service), [[] for _ in prompts]
    for number, prompt in enumerate(prompts):
        body = {"inputs": prompt, "parameters": GREEDY | parameters, "stream": True}
        scheduler.submit({number: request(body)})
    while len(scheduler):
        for event in scheduler.step():
            if isinstance(event, Streamed):
                tokens[event.number] += events_of(event.piece)
    return tokens


def test_texts_and_streams_are_the_cpus(load, on_cpu, llama):
    service, prompts = load(llama, **SHAPE), ["Once upon a time", "In the end"]
    expected = on_cpu(llama).ask(prompts, **GREEDY)
    assert service.ask(prompts, **GREEDY) == expected
    tokens = streams(service, *prompts)
    assert ["".join(event["token"]["text"] for event in own) for own in tokens] == [
        one[0]["generated_text"] for one in expected
    ]
    assert (tokens[0][-1]["details"]["finish_reason"], tokens[0][-1]["token"]["logprob"]) == ("length", None)
    stop = tokens[0][2]["token"]["text"]
    assert [event["token"]["text"] for event in streams(service, prompts[0], stop=[stop])[0]][2:] == [stop]


def test_an_exported_decoder_is_not_compiled_again(load, on_cpu, llama, tmp_path, compiled):
    from optimum.neuron import NeuronModelForCausalLM as Decoder

    config = Decoder.get_neuron_config(str(llama), batch_size=2, sequence_length=32, tensor_parallel_size=2)
    Decoder.export(str(llama), config).save_pretrained(str(tmp_path))
    (original := on_cpu(llama)).pipeline.tokenizer.save_pretrained(tmp_path)
    assert load(tmp_path).ask(["Once", "In the end"], **GREEDY) == original.ask(["Once", "In the end"], **GREEDY)
    assert len(compiled) == 1

    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0.2}')
    with pytest.raises(StartupError, match="cannot follow its default repetition_penalty") as refusal:
        load(tmp_path)
    advised = str(refusal.value).split("'")[-2]
    assert load(tmp_path, SAGEMAKER_HF_PARAMETERS=advised).ask("Once", **GREEDY) == original.ask("Once", **GREEDY)


def test_what_the_chip_would_ignore_is_refused(load, llama):
    service = load(llama, **SHAPE)
    for parameters, words in [
        ({"repetition_penalty": 1.3}, "RepetitionPenalty"),
        ({"grammar": {"type": "regex", "value": "a+"}}, "The chip draws"),
        ({"do_sample": True, "seed": 1}, '"seed"'),
        ({"top_n_tokens": 2}, '"top_n_tokens"'),
        ({"do_sample": True, "top_k": 300}, "at most 256"),
        ({"num_beams": 2}, "no beam search"),
        ({"do_sample": True, "num_return_sequences": 2}, "compiled for 1 sequences"),
        ({"max_new_tokens": 100}, "48"),
    ]:
        assert words in service.refusal("Once", **GREEDY | parameters)
    assert "48" in service.refusal([{"role": "user", "content": "word " * 60}], **GREEDY)
    assert service.ask("Once", **GREEDY | {"do_sample": True, "top_k": 0, "temperature": 0.5})[0]["generated_text"]


def test_a_scripts_own_option_that_the_chip_would_ignore_is_refused_too(load, llama, tmp_path):
    script = """
        def predict_fn(data, pipe):
            ids = pipe.tokenizer(data["inputs"], return_tensors="pt")
            return pipe.model.generate(**ids, max_new_tokens=6, do_sample=False, repetition_penalty=1.3).tolist()
    """
    assert "RepetitionPenalty" in load(models.with_script(tmp_path, script, llama), **SHAPE).refusal("Once")


def test_where_the_host_draws_every_option_holds(load, on_cpu, qwen, monkeypatch):
    monkeypatch.setenv("NEURON_RT_NUM_CORES", "2")
    service, original = load(qwen, HF_OPTIMUM_BATCH_SIZE="2", **SHAPE), on_cpu(qwen)
    for parameters in ({"repetition_penalty": 5.0, "top_k": 0}, {"grammar": {"type": "regex", "value": "[a-c]{3}"}}):
        assert service.ask("Once", **GREEDY | parameters) == original.ask("Once", **GREEDY | parameters)
    ours, theirs = (streams(one, "Once", top_n_tokens=2)[0] for one in (service, original))
    assert [event["token"]["logprob"] for event in ours] == pytest.approx(
        [event["token"]["logprob"] for event in theirs], abs=1e-3
    )
    seeded = GREEDY | {"do_sample": True, "seed": 3, "top_k": 0}
    assert service.ask("Once", **seeded) == service.ask("Once", **seeded) != service.ask("Once", **seeded | {"seed": 4})


def test_the_models_own_end_token_is_followed(load, tmp_path):
    models.tiny_writer("LlamaForCausalLM", tmp_path)
    third = streams(load(tmp_path, **SHAPE), "Once upon a time")[0][2]["token"]["id"]
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [third], "repetition_penalty": 1.0}))
    (tokens,) = streams(load(tmp_path, **SHAPE), "Once upon a time")
    assert (len(tokens), tokens[-1]["details"]["finish_reason"]) == (3, "eos_token")
    assert tokens[-1]["token"]["logprob"] is None  # a neutral penalty leaves the drawing to the chip


def test_the_models_own_penalty_is_followed(load, on_cpu, tmp_path):
    models.tiny_writer("LlamaForCausalLM", tmp_path)
    longer = GREEDY | {"max_new_tokens": 20}
    plain = on_cpu(tmp_path).ask("Once", **longer)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0.2}')
    assert load(tmp_path, **SHAPE).ask("Once", **longer) == on_cpu(tmp_path).ask("Once", **longer) != plain


def test_a_scripts_streamer_gets_the_tokens(load, on_cpu, llama, tmp_path):
    script = """
        from transformers import TextIteratorStreamer
        def predict_fn(data, pipe):
            streamer = TextIteratorStreamer(pipe.tokenizer, skip_prompt=True, timeout=5)
            ids = pipe.tokenizer(data["inputs"], return_tensors="pt")
            pipe.model.generate(**ids, max_new_tokens=6, do_sample=False, streamer=streamer)
            return ["".join(streamer)]
    """
    folder = models.with_script(tmp_path, script, llama)
    assert load(folder, **SHAPE).ask("Once upon") == on_cpu(folder).ask("Once upon") != [""]


def test_a_server_compiles_once_for_its_workers_and_chats(on_cpu, llama, tmp_path):
    expected = on_cpu(llama).ask(CHAT, **GREEDY)[0]["generated_text"]
    folder = models.with_script(tmp_path, "from tests.support import fake_neuron_sdk\nfake_neuron_sdk.install()", llama)
    command = [sys.executable, "-c", WITH_CORES, "serve", folder, "--workers", "2", "--engine", "neuron"]
    with Server(None, command=command, PYTHONPATH=models.EXAMPLES.parent, **SHAPE) as server:
        body = {"messages": CHAT, "temperature": 0, "max_tokens": 6}
        answer, stream, refusal = (
            server.client.post("/v1/chat/completions", json=body | more)
            for more in ({}, {"stream": True}, {"logprobs": True})
        )
        assert server.log.count("for Neuron, which can take many minutes\n") == 1
        assert '"tp_degree": 2' in next(server.temp.rglob("neuron_config.json")).read_text()
    assert answer.json()["choices"][0]["message"]["content"].strip() == expected.strip()
    assert stream.text.count("data: ") > 6
    assert (refusal.status_code, "gives no scores" in refusal.text) == (400, True)
