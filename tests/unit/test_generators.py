"""Each generator keeps `generate`'s answers, whatever shares its batch."""

import gc
import inspect
import io
import json
import random
import threading
import wave
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.generation.checking import run_all
from sagemaker_hf_inference.generation.generate import generators_of
from sagemaker_hf_inference.generation.generators.base import ResolvedParams, Resources, Sequence
from sagemaker_hf_inference.generation.generators.ctranslate import TextGenerator
from sagemaker_hf_inference.generation.generators.openvino import OpenVinoGenerator
from sagemaker_hf_inference.handler.scheduler import Scheduler
from tests.support import models, reference
from tests.support.generation import (
    GREEDY,
    PROMPTS,
    answered,
    bodies,
    counting_passes,
    events_of,
    held_sequences,
    run_until,
    stock_seq2seq,
    tokens_in,
)
from tests.support.media import in_base64, tone
from tests.support.servers import eventually
from tests.support.services import close_to, load_service, request

pytestmark = pytest.mark.slow

HAS_CONTINUOUS_BATCHING = not is_transformers_before(5, 16)
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def original(llama):
    return reference.pipeline("text-generation", llama)


@pytest.fixture(scope="module", params=["auto", "torch"])
def writer(request, llama):
    return load_service(llama, SAGEMAKER_HF_ENGINE=request.param)


def logits_of(original, ids):
    return original.apply(lambda pipeline: pipeline.model(torch.tensor([ids])).logits[0].detach())


def asking(prompt, stream=False, **parameters):
    return request({"inputs": prompt, "parameters": GREEDY | parameters, "stream": stream})


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("LlamaForCausalLM", {"rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 32}, "mlp_bias": True}),
        ("Qwen2ForCausalLM", {"tie_word_embeddings": True}),
        ("Qwen3ForCausalLM", {"head_dim": 32}),
        ("MistralForCausalLM", {"sliding_window": 128, "num_key_value_heads": 4}),
    ],
)
@pytest.mark.both_transformers
def test_the_llama_family_runs_on_openvino(load, tmp_path, class_name, config):
    service = load(models.tiny_writer(class_name, tmp_path, **config))
    expected = reference.pipeline("text-generation", tmp_path)([*PROMPTS, "B " * 150], **GREEDY)
    with counting_passes(service.pipeline.model) as passes:
        assert bodies(service.handle([asking(prompt) for prompt in PROMPTS])) == expected[:-1]
    assert (service.description.engine, passes) == ("openvino, fp32", [])
    assert service.ask("B " * 150, **GREEDY) == expected[-1]  # longer than Mistral's window


def test_half_weights_are_computed_in_fp32(load, llama, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(llama).bfloat16().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path)
    widened = reference.pipeline("text-generation", tmp_path, dtype=torch.float32)
    assert load(tmp_path).ask(PROMPTS, **GREEDY) == widened(PROMPTS, **GREEDY)
    script = "import transformers\ndef load_fn(d): return transformers.pipeline('text-generation', d, dtype='bfloat16')"
    service = load(models.with_script(tmp_path, script))
    assert (service.pipeline.model.dtype, service.ask(PROMPTS, **GREEDY)) == (
        torch.bfloat16,
        widened(PROMPTS, **GREEDY),
    )


@pytest.mark.both_transformers
def test_no_option_is_dropped_and_none_reaches_a_neighbour(writer, original):
    plain = original(PROMPTS[1], **GREEDY, return_tensors=True)[0]["generated_token_ids"][-8:]
    options = [
        {},
        {"max_new_tokens": 3},
        {"max_new_tokens": 200, "min_new_tokens": 150, "repetition_penalty": 1.1},
        {"max_new_tokens": 40, "repetition_penalty": 0.3},
        {"eos_token_id": plain[2]},
        {"eos_token_id": [plain[2], 60_000]},
        {"eos_token_id": plain[2], "min_new_tokens": 5},
        {"suppress_tokens": plain[:1]},
        {"begin_suppress_tokens": plain[:1]},
        {"bad_words_ids": [plain[1:3]]},
        {"sequence_bias": [[[5], 100.0]]},
        {"sequence_bias": [[[5], 100.0]], "no_repeat_ngram_size": 2},
        {"forced_eos_token_id": 7},
        {"guidance_scale": 3.0},
        {"num_beams": 3, "num_return_sequences": 2},
    ]
    expected = [original(PROMPTS[1], **GREEDY | one) for one in options]
    assert expected.count(expected[0]) == 1
    assert bodies(writer.handle([asking(PROMPTS[1], **one) for one in options])) == expected


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 2), (-0.5, 0.5)])
@pytest.mark.both_transformers
def test_penalties_count_only_the_answer(writer, original, presence, frequency):
    options = GREEDY | {"sequence_bias": [[[5], 100.0], [[6], 99.0]], "max_new_tokens": 30}

    def as_openai_defines_them(pipeline):
        start = len(pipeline.tokenizer("&&&&").input_ids)

        def penalize(ids, scores):
            for token, count in Counter(ids[0, start:].tolist()).items():
                scores[0, token] -= presence + frequency * count
            return scores

        return pipeline("&&&&", **options, logits_processor=transformers.LogitsProcessorList([penalize]))

    answer = writer.ask("&&&&", **options, presence_penalty=presence, frequency_penalty=frequency)
    assert answer == original.apply(as_openai_defines_them) != original("&&&&", **options)


@pytest.mark.both_transformers
def test_our_tasks_reach_the_generator_without_any_patch(load, llama, original, monkeypatch):
    service, options = load(llama), GREEDY | {"repetition_penalty": 0.5}
    mixin = transformers.GenerationMixin
    monkeypatch.setattr(mixin, "generate", torch.no_grad()(inspect.unwrap(mixin.generate)))
    with counting_passes(service.pipeline.model) as passes:
        assert (service.ask(PROMPTS, **options), passes) == (original(PROMPTS, **options), [])
    assert "must be a token id" in service.refusal("One", forced_eos_token_id=10**6)


def test_each_request_has_its_own_seed(writer):
    sampled = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 12}
    variants = [{"seed": 1}, {"seed": 2}, {"seed": 3, "guidance_scale": 2.0}, {"seed": 4, "typical_p": 0.1}]
    alone = [writer.ask("Once", **sampled | one) for one in variants]
    together = bodies(writer.handle([asking("Once", **sampled | one) for one in [{}, {}, *variants, *variants]]))
    assert together[2:] == alone * 2
    assert len({json.dumps(one) for one in together}) == 6


def test_sampling_has_the_distribution_of_generate(llama, original):
    generator = generators_of(load_service(llama).pipeline.model).ready[0]
    rules, prompt = {"temperature": 1.5, "top_k": 8, "top_p": 0.6}, [464, 25451]
    scores = logits_of(original, prompt)[-1:] / 1.5
    expected = transformers.TopPLogitsWarper(0.6)(None, transformers.TopKLogitsWarper(8)(None, scores)).softmax(-1)[0]
    seqs = [
        Sequence(ResolvedParams(max_new_tokens=1, do_sample=True, seed=seed, **rules), prompt) for seed in range(1000)
    ]
    for seq in seqs:
        generator.add(seq)
    while not all(seq.is_done for seq in seqs):
        generator.step()
    shares = {token: count / len(seqs) for token, count in Counter(seq.token_ids[0] for seq in seqs).items()}
    assert shares == close_to({token: float(expected[token]) for token in expected.nonzero().flatten().tolist()}, 0.05)


@pytest.mark.both_transformers
def test_log_probabilities_are_the_models_own(writer, original):
    for extra in ({}, {"top_n_tokens": 3}, {"guidance_scale": 1.0, "do_sample": True, "temperature": 0.5, "seed": 4}):
        details = writer.ask("The harbour", **GREEDY | extra, details=True)[0]["details"]
        ids = [token["id"] for token in details["tokens"]]
        scores = logits_of(original, [464, 39720, *ids])[1:-1].log_softmax(-1)
        assert writer.pipeline.tokenizer("The harbour")["input_ids"] == [464, 39720]
        assert [token["logprob"] for token in details["tokens"]] == close_to(scores[range(8), ids])
        if "top_n_tokens" in extra:
            assert [[one["id"] for one in top] for top in details["top_tokens"]] == scores.topk(3).indices.tolist()


def test_requests_join_and_leave_between_steps(writer, original):
    scheduler, threads = Scheduler(writer), threading.active_count()
    scheduler.submit({0: asking("One", stream=True, max_new_tokens=200), 1: asking("Two", max_new_tokens=200)})
    events = run_until(scheduler, lambda events: len(tokens_in(events, 0)) >= 3)
    scheduler.submit({2: asking("Three")})
    run_until(scheduler, answered, events)
    assert (answered(events), held_sequences(writer.pipeline.model)) == ([2], 2)
    assert len(tokens_in(events, 0)) in range(10, 30)
    assert json.loads(next(one for one in events if one.number == 2).response.body) == original("Three", **GREEDY)

    scheduler.cancel(0)
    assert held_sequences(writer.pipeline.model) == 1
    scheduler.cancel(1)
    assert (held_sequences(writer.pipeline.model), len(scheduler)) == (0, 0)
    eventually(lambda: threading.active_count() <= threads)  # they have only just been told to end


@pytest.mark.skipif(not HAS_CONTINUOUS_BATCHING, reason="needs a later transformers")
def test_another_architecture_shares_steps_on_torch(load):
    service, prefix = load(models.from_hub(models.GENERATION)), "You are a patient guide to the harbour. " * 12
    prompts = [prefix + prompt for prompt in PROMPTS]
    expected = reference.pipeline("text-generation", models.GENERATION)(prompts, **GREEDY)
    with counting_passes(service.pipeline.model) as passes:
        assert service.ask(prompts, **GREEDY) == expected
    assert len(passes) < 20


@pytest.mark.parametrize("prefix_cache", ["", "true"])
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_another_callers_prompt_saves_work_only_if_the_operator_allows_it(load, tmp_path, engine, prefix_cache):
    if engine == "torch" and not HAS_CONTINUOUS_BATCHING:
        pytest.skip("needs a later transformers")
    models.tiny("LlamaForCausalLM", tmp_path, hidden_size=64, num_hidden_layers=1, max_position_embeddings=4096)
    service = load(tmp_path, SAGEMAKER_HF_ENGINE=engine, SAGEMAKER_HF_PREFIX_CACHE=prefix_cache)
    generator = generators_of(service.pipeline.model).ready[0]
    assert generator.name == {"auto": "openvino"}.get(engine, engine)

    def steps_to_answer(*prompts):
        """A step reads up to 256 tokens."""
        steps, seqs = 0, [Sequence(ResolvedParams(max_new_tokens=1), prompt) for prompt in prompts]
        for seq in seqs:
            generator.add(seq)
        while not all(seq.is_done for seq in seqs):
            generator.step()
            steps += 1
        assert all(seq.token_ids for seq in seqs)
        return steps

    assert steps_to_answer([5] * 700 + [1]) == 3
    assert steps_to_answer([5] * 700 + [2]) == (1 if prefix_cache else 3)
    assert steps_to_answer([6] * 700 + [1], [6] * 700 + [2]) == (4 if prefix_cache else 6)
    assert steps_to_answer([7] * 100 + [1], [7] * 100 + [2]) == (2 if prefix_cache else 1)  # waiting would tell too


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_a_full_cache_makes_requests_wait(load, llama, original, engine):
    service = load(llama, SAGEMAKER_HF_KV_CACHE_TOKENS="128", SAGEMAKER_HF_ENGINE=engine)
    prompts, long = [*PROMPTS, *(f"{one} and" for one in PROMPTS), "C " * 100], GREEDY | {"max_new_tokens": 50}
    assert bodies(service.handle([asking(prompt, **long) for prompt in prompts])) == original(prompts, **long)


@pytest.mark.parametrize(
    ("cache", "longest", "new_tokens", "prefix_cache"),
    [(256, 70, 30, "on"), (1500, 700, 8, "on"), (3000, 2200, 140, "on"), (400, 70, 60, "")],
)
def test_sequences_that_come_and_go_in_a_small_cache_keep_their_texts(
    load, tmp_path, cache, longest, new_tokens, prefix_cache
):
    models.tiny("LlamaForCausalLM", tmp_path, hidden_size=64, num_hidden_layers=1, max_position_embeddings=4096)
    service = load(tmp_path, SAGEMAKER_HF_KV_CACHE_TOKENS=str(cache), SAGEMAKER_HF_PREFIX_CACHE=prefix_cache)
    generator = generators_of(service.pipeline.model).ready[0]
    chance = random.Random(0)
    shared = [[chance.randrange(9) for _ in range(longest)] for _ in range(3)]
    prompts = [[*chance.choice(shared)[: chance.randrange(1, longest)], chance.randrange(9)] for _ in range(12)]

    def seq_for(prompt):
        generator.add(seq := Sequence(ResolvedParams(max_new_tokens=new_tokens), prompt))
        return seq

    expected = []
    for seq in map(seq_for, prompts):
        while not seq.is_done:
            generator.step()
        expected.append(seq.token_ids)
    seqs = []
    for _ in range(1500):
        live = [seq for seq in seqs if not seq.is_done]
        if len(live) < 10 and chance.random() < 0.5:
            seqs.append(seq_for(chance.choice(prompts)))
        if live and chance.random() < 2 / new_tokens:
            generator.cancel(chance.choice(live))
        generator.step()
    assert sum(len(seq.tokens) == new_tokens for seq in seqs) > 3
    assert all(seq.token_ids == expected[prompts.index(seq.prompt)][: len(seq.token_ids)] for seq in seqs)


def test_sequences_that_outgrow_the_cache_are_paused_by_us_and_keep_their_texts(tmp_path):
    model = models.tiny("LlamaForCausalLM", vocab_size=300, hidden_size=64, max_position_embeddings=1024)
    OpenVinoGenerator.convert(model, None, "fp32", tmp_path)
    generator = OpenVinoGenerator(tmp_path, model, "fp32", Resources(1, 1024, 8))

    def texts(*numbers):
        sampled = {1: {"do_sample": True, "seed": 7}}
        seqs = [Sequence(ResolvedParams(max_new_tokens=540, **sampled.get(n, {})), [n + 5] * 9) for n in numbers]
        for seq in seqs:
            generator.add(seq)
        while not all(seq.is_done for seq in seqs):
            before = {seq: (segment, segment.new_so_far) for seq, segment in generator._segments.items()}
            generator.step()
            # One that gets no token has lost blocks to OpenVINO GenAI, which then writes wrong tokens now and then.
            kept = [(one, count) for seq, (one, count) in before.items() if generator._segments.get(seq) is one]
            assert all(one.new_so_far > count for one, count in kept if count)
        return [seq.token_ids for seq in seqs]

    together = texts(0, 1, 2)
    assert [len(text) for text in together] == [540] * 3
    assert together == texts(0) + texts(1) + texts(2)


def test_a_failed_step_costs_no_answer(load, llama, original, monkeypatch):
    service = load(llama)
    with monkeypatch.context() as patch:
        patch.setattr(OpenVinoGenerator, "_step", lambda self: 1 / 0)
        assert service.ask(PROMPTS, **GREEDY) == original(PROMPTS, **GREEDY)
    with counting_passes(service.pipeline.model) as passes:
        assert (service.ask(PROMPTS, **GREEDY), passes) == (original(PROMPTS, **GREEDY), [])


def test_a_wrong_conversion_never_serves(load, tmp_path, monkeypatch, caplog):
    folder, convert = models.tiny_writer("LlamaForCausalLM", tmp_path, rms_norm_eps=1e-4), OpenVinoGenerator.convert

    def wrongly(model, *arguments):
        model.model.rotary_emb.inv_freq *= 2
        convert(model, *arguments)

    monkeypatch.setattr(OpenVinoGenerator, "convert", staticmethod(wrongly))
    assert load(folder).description.engine == "torch, fp32"
    assert "differ from the original" in caplog.text
    with pytest.raises(StartupError, match="cannot run on openvino"):
        load(folder, SAGEMAKER_HF_ENGINE="openvino")
    monkeypatch.setattr(OpenVinoGenerator, "convert", staticmethod(convert))
    assert load(folder).description.engine == "openvino, fp32"


def test_int8(load, tmp_path):
    service = load(
        models.tiny_writer("LlamaForCausalLM", tmp_path, initializer_range=0.1), SAGEMAKER_HF_PRECISION="int8"
    )
    assert service.description.engine == "openvino, int8"
    assert service.ask(PROMPTS, **GREEDY) == [service.ask(prompt, **GREEDY) for prompt in PROMPTS]
    translator = load(models.from_hub(models.SEQ2SEQ), SAGEMAKER_HF_PRECISION="int8")
    with counting_passes(translator.pipeline.model) as passes:
        assert translator.ask("What colour is the sky?") == [{"generated_text": "blue"}]
    assert (translator.description.engine, passes) == ("ctranslate2, int8", [])
    with pytest.raises(StartupError, match="choose from: torch at fp32"):
        load(models.from_hub(models.GENERATION), SAGEMAKER_HF_PRECISION="int8")


QUESTIONS = ["Translate to German: The house is small.", "What colour is the sky?", "Summarize: " + "It rained. " * 9]


@pytest.fixture(scope="module")
def translator():
    return load_service(models.from_hub(models.SEQ2SEQ))


@pytest.mark.parametrize(
    ("options", "is_on_torch"),
    [
        ({"num_beams": 1}, False),
        ({"num_beams": 1, "min_new_tokens": 9, "no_repeat_ngram_size": 2, "bad_words_ids": [[1692]]}, False),
        ({"num_beams": 1, "forced_bos_token_id": 37, "forced_eos_token_id": 1, "max_new_tokens": 5}, False),
        ({"num_beams": 3, "early_stopping": True, "length_penalty": 2.0}, False),
        ({"num_beams": 3}, True),
        ({"num_beams": 3, "early_stopping": True, "min_new_tokens": 9}, True),
        ({"num_beams": 1, "repetition_penalty": 1.5}, True),
    ],
)
@pytest.mark.both_transformers
def test_encoder_decoders_batch_on_ctranslate2_or_padded(translator, options, is_on_torch):
    options = {"max_new_tokens": 12} | options
    original = stock_seq2seq(models.SEQ2SEQ)
    expected = [original(text, **options) for text in QUESTIONS]
    with counting_passes(translator.pipeline.model) as passes:
        assert (
            bodies(translator.handle([request({"inputs": one, "parameters": options}) for one in QUESTIONS]))
            == expected
        )
    assert max(passes, default=0) == is_on_torch * len(QUESTIONS) * options["num_beams"]


@pytest.mark.both_transformers
def test_encoder_decoders_stream_side_by_side(translator):
    asked = [{}, {}, {"repetition_penalty": 1.5}, {"repetition_penalty": 1.5, "stop": ["ist"]}, {"stop": ["ist"]}]
    responses = translator.handle([asking(QUESTIONS[0], stream=True, **one) for one in asked])
    texts = [events_of(response.body)[-1]["generated_text"] for response in responses]
    assert texts == ["Das Haus ist kleine."] * 3 + ["Das Haus ist"] * 2


BART = {"decoder_layers": 2, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
BART |= {"init_std": 0.3, "decoder_start_token_id": 2, "forced_eos_token_id": None}


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        *((f"{name}ForConditionalGeneration", BART) for name in ("Bart", "MBart", "Pegasus")),
        ("MarianMTModel", BART),
        ("MT5ForConditionalGeneration", {"d_kv": 8, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0}),
    ],
)
@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.both_transformers
def test_each_family_on_ctranslate2_with_any_options(load, tmp_path, class_name, config):
    models.tiny(class_name, tmp_path, **config)
    service = load(tmp_path, HF_TASK="text2text-generation")
    original = stock_seq2seq(str(tmp_path))
    assert service.description.engine == "ctranslate2, fp32"
    for options in ({"num_beams": 1}, {"num_beams": 2, "early_stopping": True}, {"num_beams": 2}):
        assert service.ask(QUESTIONS, **GREEDY | options) == [original(one, **GREEDY | options)[0] for one in QUESTIONS]

    model, chance = service.pipeline.model, random.Random(0)
    inputs = {"input_ids": service.pipeline.tokenizer(QUESTIONS[0], return_tensors="pt").input_ids}
    plain = original.generate(**inputs, **GREEDY)[0, 1:].tolist()
    choices = {
        "max_new_tokens": [1, 2, 3, 9],
        "min_new_tokens": [2, 6],
        "no_repeat_ngram_size": [1, 2],
        "eos_token_id": plain,
        "bad_words_ids": [[plain[:1]], [plain[:2]]],
        "suppress_tokens": [plain[-1:]],
        "forced_bos_token_id": [7],
        "forced_eos_token_id": [model.config.eos_token_id],
        "num_beams": [2, 3],
        "early_stopping": [True],
    }
    for _ in range(25):
        options = GREEDY | {name: chance.choice(some) for name, some in choices.items() if chance.random() < 0.3}
        written, expected = (one.generate(**inputs, **options).tolist() for one in (model, original))
        assert written == expected, options


def test_a_decoder_taken_from_an_encoder_decoder_is_not_batched_like_one(load, tmp_path, caplog):
    service = load(models.tiny_writer("BartForCausalLM", tmp_path, **BART))
    options = GREEDY | {"num_beams": 2}
    original = reference.pipeline("text-generation", tmp_path)
    assert service.ask(PROMPTS[0], **options) == original(PROMPTS[0], **options)
    assert "A call is repeated" not in caplog.text


def test_ctranslate2s_own_thread_never_holds_the_last_reference_to_it(tmp_path):
    """It would abort the process by freeing itself. That thread lets go of the callback after the batch has ended."""
    model, callbacks = models.tiny("T5ForConditionalGeneration", decoder_start_token_id=0, eos_token_id=1), []
    TextGenerator.convert(model, None, "fp32", tmp_path)
    generator = TextGenerator(tmp_path, model, "fp32", Resources(1, 4096, 8))
    translate, left = generator._translator.translate_batch, weakref.ref(generator)
    generator._translator = SimpleNamespace(
        translate_batch=lambda *texts, **options: callbacks.append(options["callback"]) or translate(*texts, **options)
    )
    # A sequence's `generate` leads to its model, and so to the generator.
    run_all(
        generator,
        [
            Sequence(
                ResolvedParams(max_new_tokens=3, eos_token_id=[1]), [0], np.array([5, 6, 7]), generate=generator.step
            )
        ],
    )
    del generator
    eventually(lambda: gc.collect() is not None and left() is None, 10)
    assert callable(callbacks[0])


@pytest.mark.parametrize("engine", ["ctranslate2", "torch"])
@pytest.mark.both_transformers
def test_whisper_batches(load, engine):
    service = load(models.from_hub(models.SPEECH), SAGEMAKER_HF_ENGINE=engine)
    original = reference.pipeline("automatic-speech-recognition", models.from_hub(models.SPEECH))

    def transcribe(pipeline, sound, prompt=None, **options):
        with wave.open(io.BytesIO(sound)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15
        primed = {"prompt_ids": pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")} if prompt else {}
        answer = pipeline(samples, **options, generate_kwargs={"num_beams": 1, "max_new_tokens": 6} | primed)
        return json.loads(json.dumps(answer))

    sounds = [tone(seconds) for seconds in (1, 3)]
    for options in ({}, {"return_timestamps": True, "prompt": "Bells."}):
        parameters = options | {"num_beams": 1, "max_new_tokens": 6}
        asked = [request({"inputs": in_base64(one), "parameters": parameters}) for one in sounds]
        with counting_passes(service.pipeline.model) as passes:
            assert bodies(service.handle(asked)) == [original.apply(transcribe, one, **options) for one in sounds]
        assert (2 in passes) if engine == "torch" else not passes
