"""Whatever a script does with autograd, or under one of torch's modes, it gets torch's own numbers."""

import contextlib
import functools
import json

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from sagemaker_hf_inference.engines.checking.samples import Samples, text_rows
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine
from sagemaker_hf_inference.engines.stock import is_stock
from sagemaker_hf_inference.engines.substitutes import take_uses
from sagemaker_hf_inference.patches.engines import generate
from sagemaker_hf_inference.patches.engines.acceleration import install
from sagemaker_hf_inference.patches.engines.generate import install_generators
from tests.support import models
from tests.support.services import close_to, request

pytestmark = pytest.mark.slow

TEXTS = ["A superb evening.", "The lift was broken, and the stairs were filthy from top to bottom."]
SALIENCY = """
import torch, transformers
def load_fn(folder):
    return transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
def predict_fn(data, model):
    outputs = model[0](**model[1](data["inputs"], return_tensors="pt"))
    hidden, score = outputs.last_hidden_state, outputs.pooler_output.sum()
    if data["by"] == "grad":
        return torch.autograd.grad(score, hidden)[0].abs().sum().item()
    hidden.retain_grad()
    (score + 1e-4 * hidden.sum()).backward()
    return hidden.grad.abs().sum().item()
"""


@pytest.fixture(scope="module")
def tokenizer():
    return models.tokenizer()


@pytest.fixture(scope="module")
def pair(tokenizer, tmp_path_factory):
    """Makes a model on an engine, and an untouched twin. Each kind is compiled once."""
    engines = {}

    def make(name="BertModel", precision=None, **config):
        model, twin = models.tiny(name, **config), models.tiny(name, **config)
        choice = Choice("onnx", precision)
        options = EngineOptions(choice, 1, tmp_path_factory.getbasetemp(), 120, from_load_fn=True)
        if (name, precision) in engines:
            install(model, engines[name, precision], options)
        else:
            engines[name, precision] = choose_engine(model, Samples(text_rows(tokenizer, model.config)), options)
            install(model, engines[name, precision], options)
        take_uses()
        return model, twin

    return make


@pytest.fixture
def batch(tokenizer):
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def ran_on():
    return {use.name for use in take_uses()}


@pytest.mark.parametrize("environ", [{}, {"SAGEMAKER_HF_BATCH_HOOKS": "true"}], ids=["alone", "overlapped"])
def test_a_saliency_script_gets_torchs_answer(load, tmp_path, tokenizer, environ):
    model = models.tiny("BertModel", tmp_path)
    exec(SALIENCY, script := {})
    bodies = [{"inputs": text, "by": by} for by in ("grad", "backward") for text in TEXTS]
    service = load(models.with_script(tmp_path, SALIENCY), **environ)
    answers = [json.loads(response.body) for response in service.handle([request(body) for body in bodies])]
    assert answers == close_to([script["predict_fn"](body, (model, tokenizer)) for body in bodies], 0.01)
    assert service.description.facts.engine.name == "onnx"


def words(model):
    return model.get_input_embeddings().weight


def score(model, batch):
    outputs = model(**batch)
    return outputs.pooler_output.square().sum() + outputs.last_hidden_state[:, 1, :3].sum()


def of_every_weight(model, batch):
    score(model, batch).backward()
    return [weight.grad for weight in model.parameters()]


def by_a_hook_on_an_output(model, batch):
    outputs = model(**batch)
    outputs.last_hidden_state.register_hook(lambda gradient: gradient.clamp(min=0))
    return torch.autograd.grad(outputs.pooler_output.sum(), words(model))


def by_a_hook_on_a_weight(model, batch):
    words(model).register_hook(lambda gradient: 3 * gradient)
    return of_every_weight(model, batch)


def second_order(model, batch):
    weight = model.encoder.layer[1].output.dense.weight
    (first,) = torch.autograd.grad(score(model, batch), weight, create_graph=True)
    return torch.autograd.grad(first.square().sum() / 1000, [weight, model.pooler.dense.weight])


def for_each_output(model, batch):
    pooled = model(**batch).pooler_output[0, :3]
    weight = model.encoder.layer[1].output.dense.bias
    return torch.autograd.grad(pooled, weight, torch.eye(3), is_grads_batched=True)


def twice(model, batch):
    total = score(model, batch)
    total.backward(retain_graph=True), total.backward()
    return words(model).grad


def after_train(model, batch):
    total = score(model, batch)
    model.train()
    return torch.autograd.grad(total, words(model))


def with_frozen(part):
    def use(model, batch):
        part(model).requires_grad_(False)
        return [one.requires_grad for one in model(**batch).values()], of_every_weight(model, batch)

    return use


def frozen_after_the_call(model, batch):
    total = score(model, batch)
    model.embeddings.requires_grad_(False)
    total.backward()
    return [weight.grad for weight in model.parameters()]


USES = {
    **{use.__name__: use for use in (of_every_weight, by_a_hook_on_an_output, by_a_hook_on_a_weight, second_order)},
    **{use.__name__: use for use in (for_each_output, twice, after_train, frozen_after_the_call)},
    "frozen embeddings": with_frozen(lambda model: model.embeddings),
    "all but the pooler frozen": with_frozen(lambda model: torch.nn.ModuleList([model.embeddings, model.encoder])),
}


@pytest.mark.parametrize("name", USES)
def test_gradients_through_an_engine_are_torchs(pair, batch, name):
    model, twin = pair()
    assert_close(USES[name](model, batch), USES[name](twin, batch))
    assert "onnx" in ran_on()


def test_a_script_that_never_takes_a_gradient_keeps_its_engine_and_one_that_does_runs_once(pair, batch):
    model, _ = pair()
    totals = [score(model, batch), score(model, batch)]
    assert ran_on() == {"onnx"}
    totals[0].backward()
    score(model, batch)
    assert ran_on() == {"torch"}
    with torch.no_grad():
        score(model, batch)
    assert ran_on() == {"onnx"}


def test_a_backward_pass_on_changed_weights_is_refused_and_works_when_it_is_sent_again(pair, batch):
    def use(model):
        total = score(model, batch)
        words(model).data.neg_()
        try:
            return torch.autograd.grad(total, words(model))
        finally:
            words(model).data.neg_()

    model, twin = pair()
    with pytest.raises(RuntimeError, match="Send the request again"):
        use(model)
    assert_close(use(model), use(twin))


def test_outputs_that_hang_together_in_an_unknown_way_come_from_torch(pair, batch, caplog):
    model, twin = pair("AlbertModel", embedding_size=16)  # whose pooler is not all of the way to pooler_output
    gradients = [torch.autograd.grad((out := one(**batch)).pooler_output.sum(), out[0]) for one in (model, twin)]
    assert_close(*gradients)
    assert (ran_on(), "under torch.no_grad()" in caplog.text) == ({"torch"}, True)


def test_int8_gives_no_gradients_and_runs_under_no_grad_as_the_warning_says(pair, batch, caplog):
    model, twin = pair(precision="int8", initializer_range=0.02)
    torch.testing.assert_close(of_every_weight(model, batch), of_every_weight(twin, batch))
    assert (ran_on(), "under torch.no_grad()" in caplog.text) == ({"torch"}, True)
    with torch.no_grad():
        model(**batch)
    assert [use.precision for use in take_uses()] == ["int8"]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, values: values.clone())
    backward = staticmethod(lambda context, gradient: -gradient)


def test_an_output_whose_padding_was_left_out_can_be_made_a_leaf(pair, tokenizer):
    def use(model):
        with torch.no_grad():
            hidden = model(**tokenizer(TEXTS, padding="max_length", max_length=64, return_tensors="pt"))[0]
        leaf, constant = hidden.detach(), hidden.detach()
        leaf.requires_grad_()
        (Reversed.apply(leaf) * constant).sum().backward()
        return leaf.grad, constant.requires_grad

    assert_close(*map(use, pair()))


class NegatedTanh(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return -result if function in (torch.tanh, torch.nn.functional.silu) else result


class DispatchedNegatedTanh(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        return -result if operator.overloadpacket in (torch.ops.aten.tanh, torch.ops.aten.silu) else result


MODES = [NegatedTanh, DispatchedNegatedTanh, functools.partial(torch.autocast, "cpu")]


@pytest.mark.parametrize("mode", MODES, ids=["function", "dispatch", "autocast"])
def test_a_call_under_a_mode_is_the_originals(pair, batch, mode):
    with torch.no_grad():
        model, twin = pair()
        with mode():
            assert_close(model(**batch).pooler_output, twin(**batch).pooler_output)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")])
def test_the_modes_that_change_no_number_keep_the_engine(pair, batch, mode):
    model, _ = pair()
    with mode():
        model(**batch)
    assert ran_on() == {"onnx"}


def by_torch_func(model, batch):
    return torch.func.grad(lambda scale: score(model, batch) * scale)(torch.tensor(2.0))


def by_checkpoint(model, batch):
    return torch.autograd.grad(checkpoint(score, model, batch, use_reentrant=False), words(model))


@pytest.mark.parametrize("use", [by_torch_func, by_checkpoint])
def test_so_is_one_that_autograd_transforms(pair, batch, use):
    model, twin = pair()
    assert_close(use(model, batch), use(twin, batch))
    assert ran_on() == {"torch"}


def test_a_decoder_gives_its_cache_and_assumes_no_token_types(pair, tokenizer):
    model, twin = pair("GPT2ForSequenceClassification")
    inputs = tokenizer(TEXTS[0], return_tensors="pt")
    with torch.no_grad():
        assert model(**inputs).past_key_values.get_seq_length() == inputs.input_ids.shape[1]
        assert_close(model(inputs.input_ids, use_cache=False).logits, twin(inputs.input_ids).logits)
        assert ran_on() == {"torch"}
        assert_close(model(**inputs, use_cache=False).logits, twin(**inputs).logits)
    assert ran_on() == {"onnx"}


def negated(function):
    return functools.wraps(function)(lambda *arguments, **keywords: -function(*arguments, **keywords))


@pytest.mark.parametrize("name", ["BertLayer.feed_forward_chunk", "BertPooler.forward", "apply_chunking_to_forward"])
def test_library_code_that_a_script_replaces_is_run(pair, batch, monkeypatch, name):
    model, twin = pair()
    assert is_stock(twin)
    *path, name = name.split(".")
    owner = functools.reduce(getattr, path, transformers.models.bert.modeling_bert)
    monkeypatch.setattr(owner, name, negated(getattr(owner, name)))
    assert not is_stock(twin)
    with torch.no_grad():
        assert_close(model(**batch).pooler_output, twin(**batch).pooler_output)


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    """A decoder on its generator, and an untouched twin."""
    folder = models.tiny_writer("LlamaForCausalLM", tmp_path_factory.mktemp("llama"))
    model, twin = (transformers.AutoModelForCausalLM.from_pretrained(folder) for _ in "ab")
    install_generators(model, model, EngineOptions(Choice(), 1, folder.parent, 120, from_load_fn=True))
    return model, twin


def written(model, **options):
    take_uses()
    return model.generate(torch.tensor([[5, 60, 700]]), max_new_tokens=6, **options).tolist()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, *MODES[:2]], ids=["none", "function", "dispatch"])
def test_generate_under_a_mode_is_the_originals(writers, mode):
    model, twin = writers
    with mode():
        assert written(twin) == written(model)
    assert ran_on() == {"openvino" if mode is contextlib.nullcontext else "torch"}


def test_an_option_that_no_plan_accounts_for_leads_to_generate(writers):
    model, twin = writers
    assert written(twin) == written(model, prefill_chunk_size=2)
    assert ran_on() == {"torch"}


def test_any_seed_of_the_scripts_gives_the_text_that_it_always_did(writers, monkeypatch):
    monkeypatch.setattr(generate.generators_of(writers[0]), "seed_at_load", 2**50)
    texts = [torch.manual_seed(2**60 + 1) and written(one, do_sample=True) for one in writers]
    assert texts[0] == texts[1]


def test_a_prompt_that_peft_has_tuned_is_not_left_out(writers):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    tuned, twin = (torch.manual_seed(0) and peft.get_peft_model(one, config) for one in writers)
    inputs = {"input_ids": torch.tensor([[5, 60, 700]]), "attention_mask": torch.ones(1, 3), "max_new_tokens": 6}
    generate.generators_of(writers[0]).watch = None  # as for a default model, which no script can change
    assert tuned.generate(**inputs).tolist() == twin.generate(**inputs).tolist() != written(writers[1])
