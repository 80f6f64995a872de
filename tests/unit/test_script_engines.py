"""A script's own models get an engine unasked, and the script can never tell."""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch

from sagemaker_hf_inference.engines.checking.samples import Samples, text_rows
from sagemaker_hf_inference.engines.options import Choice, EngineOptions
from sagemaker_hf_inference.engines.select import choose_engine
from sagemaker_hf_inference.engines.substitutes import engine_of, engines_within
from sagemaker_hf_inference.engines.watch import Fingerprint
from sagemaker_hf_inference.patches.engines.acceleration import install
from tests.support import models
from tests.support.services import close_to

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

TEXTS = ["A superb evening.", "The lift was broken, and the stairs were filthy from top to bottom."]
COMPILED = "onnx, fp32, without padding"
HEAD = """
import functools, torch, transformers
from transformers import AutoModel, AutoTokenizer
def embed(network, tokenizer, texts):
    return network(**tokenizer(texts, padding=True, return_tensors="pt"))[0][:, 0]
def parts(folder):
    return AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
"""
PAIR = "load_fn = parts\ndef predict_fn(data, model): return embed(*model, data['inputs'])\n"
OWN_CLASS = """
SCALE = {}
class Own(transformers.BertPreTrainedModel):
    def __init__(self, inner):
        super().__init__(inner.config)
        self.bert = inner
    def forward(self, **inputs):
        tokens, _ = self.bert(**inputs, return_dict=False)
        return [tokens * SCALE["by"]]
def load_fn(folder):
    SCALE["by"] = 1
    return Own(parts(folder)[0]), parts(folder)[1]
def predict_fn(data, model):
    SCALE["by"] = len(data["inputs"])
    return embed(*model, data["inputs"])
"""
SCRIPTS = {
    "tuple": PAIR,
    "closure": """
def load_fn(folder):
    network, tokenizer = parts(folder)
    return lambda texts: embed(network, tokenizer, texts)
""",
    "partial": "def load_fn(folder): return functools.partial(embed, *parts(folder))",
    "pipeline": "def load_fn(folder): return transformers.pipeline('feature-extraction', folder)",
    "own class": OWN_CLASS,
    "inference mode": PAIR + "load_fn, embed = map(torch.inference_mode(), [parts, embed])",
    "eval only later": """
def load_fn(folder): return parts(folder)[0].train(), parts(folder)[1]
def predict_fn(data, model): return embed(model[0].eval(), model[1], data["inputs"])
""",
}


@pytest.fixture(scope="module")
def tokenizer():
    return models.tokenizer()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    models.tiny("BertModel", folder := tmp_path_factory.mktemp("bert"))
    return folder


def count_tokens(engine, monkeypatch):
    """A list that gets the number of tokens in each pass of a compiled engine."""
    counts, run = [], engine.inner._run
    monkeypatch.setattr(
        engine.inner, "_run", lambda tokens, lengths: counts.append(sum(lengths)) or run(tokens, lengths)
    )
    return counts


@pytest.fixture
def pair(saved, tokenizer, tmp_path_factory, monkeypatch):
    """Makes a model on its engine, an untouched twin, and the count of tokens. `prepare` acts on both first."""

    def make(name=None, prepare=lambda model: None):
        import transformers

        model, twin = (models.tiny(name) if name else transformers.AutoModel.from_pretrained(saved) for _ in "ab")
        prepare(model), prepare(twin)
        options = EngineOptions(Choice(), 1, tmp_path_factory.getbasetemp(), 120, from_load_fn=True)
        engine = install(model, choose_engine(model, Samples(text_rows(tokenizer, model.config)), options), options)
        return model, twin, count_tokens(engine, monkeypatch)

    return make


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_encoder_that_load_fn_returns_is_compiled(load, saved, tmp_path, monkeypatch, name):
    folder = models.with_script(tmp_path, HEAD + SCRIPTS[name], saved)
    plain, compiled = load(folder, SAGEMAKER_HF_ENGINE="torch"), load(folder)
    assert (engines_within(plain.pipeline), compiled.description.engine) == ([], COMPILED)
    counts = count_tokens(engines_within(compiled.pipeline)[0], monkeypatch)
    assert compiled.ask(TEXTS) == close_to(plain.ask(TEXTS))
    assert counts


def test_a_model_without_its_tokenizer_is_checked_on_random_tokens(load, tmp_path):
    script = """
import torch, transformers
def load_fn(folder):
    torch.manual_seed(0)
    return transformers.BertModel(transformers.BertConfig(vocab_size=100, hidden_size=48, num_hidden_layers=1)).eval()
def predict_fn(data, model): return model(torch.tensor(data["inputs"]))[0]
"""
    plain, compiled = load(models.with_script(tmp_path, script), SAGEMAKER_HF_ENGINE="torch"), load(tmp_path)
    assert (compiled.description.engine, compiled.ask([[5, 6, 7]])) == (COMPILED, close_to(plain.ask([[5, 6, 7]])))


@pytest.mark.parametrize(
    "change",
    [
        "network.encoder.layer[0].output.forward = lambda hidden, given: given",
        "network.encoder.layer[0].register_forward_hook(lambda *_: None)",
        "network.config.output_hidden_states = True",
        "network = torch.ao.quantization.quantize_dynamic(network, {torch.nn.Linear})",
        "network = network.to(torch.float64)",
    ],
)
def test_a_model_that_no_engine_suits_is_left_alone(load, saved, tmp_path, change):
    script = (
        f"def load_fn(folder):\n    network, tokenizer = parts(folder)\n    {change}\n    return network, tokenizer"
    )
    service = load(models.with_script(tmp_path, HEAD + PAIR + script, saved))
    assert (service.description.engine, len(service.ask(TEXTS))) == (None, 2)


class LowRank(torch.nn.Module):
    """An adapter as peft makes them: it wraps a layer, and keeps in a list which of its parts is active."""

    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(1)
        self.layer, self.active = layer, ["a"]
        self.parts = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in "ab"})
        self.eval()

    def forward(self, hidden):
        return self.layer(hidden) + self.parts[self.active[0]](hidden)


def dense(model):
    return model.encoder.layer[0].attention.output.dense


def add_adapter(model):
    model.encoder.layer[0].attention.output.dense = LowRank(dense(model))


def doubled(model):
    return {name: 2 * value for name, value in model.state_dict().items()}


CHANGES = {
    "in place through data": lambda m: dense(m).weight.data.mul_(3),
    "one row through data": lambda m: m.embeddings.word_embeddings.weight.data.__setitem__(1037, torch.arange(32.0)),
    "data assigned": lambda m: setattr(dense(m).weight, "data", dense(m).weight.data * 3),
    "another weight's data": lambda m: setattr(dense(m).weight, "data", m.pooler.dense.weight.data),
    "data transposed": lambda m: setattr(dense(m).weight, "data", dense(m).weight.data.t()),
    "through numpy": lambda m: np.negative(values := dense(m).weight.detach().numpy(), out=values),
    "through state_dict": lambda m: m.state_dict()["embeddings.LayerNorm.bias"].data.add_(1),
    "load_state_dict": lambda m: m.load_state_dict(doubled(m)),
    "load_state_dict, assigning": lambda m: m.load_state_dict(doubled(m), assign=True),
    "new parameter": lambda m: setattr(dense(m), "weight", torch.nn.Parameter(torch.eye(32))),
    "buffer": lambda m: m.embeddings.position_ids.data.zero_(),
    "layer replaced": lambda m: setattr(m.encoder.layer[0].intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    "layer dropped": lambda m: m.encoder.layer.pop(1),
    "forward replaced": lambda m: setattr(dense(m), "forward", lambda hidden: hidden),
    "option": lambda m: setattr(m.embeddings.LayerNorm, "eps", 1.0),
    "dropout switched on": lambda m: m.embeddings.dropout.train(),
    "adapter added": add_adapter,
    "hook": lambda m: dense(m).register_forward_hook(lambda module, inputs, output: -output),
}


def outputs_of(model, tokenizer):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(**tokenizer(TEXTS[0], return_tensors="pt"))[0]


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_is_never_answered_from_its_old_weights(pair, tokenizer, name):
    model, twin, counts = pair()
    before = outputs_of(model, tokenizer)
    assert counts
    CHANGES[name](model), CHANGES[name](twin)
    assert not torch.allclose(outputs_of(twin, tokenizer), before, atol=0.01)
    assert_close(outputs_of(model, tokenizer), outputs_of(twin, tokenizer))


def keep_numpy_source(model):
    dense(model).weight.data = torch.from_numpy(values := dense(model).weight.detach().numpy().copy())
    return values


@pytest.mark.parametrize(
    "keep", [lambda m: dense(m).weight.data, lambda m: dense(m).weight.detach().numpy(), keep_numpy_source]
)
def test_nor_if_it_is_changed_through_an_alias_from_before_the_compile(pair, tokenizer, keep):
    aliases = []
    model, twin, counts = pair(prepare=lambda model: aliases.append(keep(model)))
    before = outputs_of(model, tokenizer)
    assert counts
    for alias in aliases:
        alias *= 3
    assert not torch.allclose(outputs_of(twin, tokenizer), before, atol=0.01)
    assert_close(outputs_of(model, tokenizer), outputs_of(twin, tokenizer))


def test_nor_on_a_torch_that_cannot_mark_memory(pair, tokenizer, monkeypatch):
    monkeypatch.delattr(torch, "_lazy_clone")
    model, twin, _ = pair()
    dense(model).weight.data.mul_(3), dense(twin).weight.data.mul_(3)
    assert_close(outputs_of(model, tokenizer), outputs_of(twin, tokenizer))


def test_a_switched_adapter_is_seen_by_an_engine_that_was_asked_for_and_by_its_cache(tokenizer, tmp_path):
    def on_engine(active):
        model, twin = models.tiny("BertModel"), models.tiny("BertModel")
        for one in (model, twin):
            add_adapter(one)
            dense(one).active[0] = active
        options = EngineOptions(Choice("onnx"), 1, tmp_path, 120)
        install(model, choose_engine(model, Samples(text_rows(tokenizer, model.config)), options), options)
        return model, twin

    (first, _), (second, twin) = on_engine("a"), on_engine("b")
    dense(first).active = ["a"]
    assert engine_of(first)
    dense(first).active[0] = "b"
    assert engine_of(second)
    for model in (first, second):
        assert_close(outputs_of(model, tokenizer), outputs_of(twin, tokenizer))


def test_what_changes_nothing_keeps_the_engine_and_reads_no_weights(pair, tokenizer, monkeypatch):
    model, _, counts = pair()
    model.to("cpu").eval().float().state_dict()
    model(**tokenizer(TEXTS[0], return_tensors="pt"), output_hidden_states=True)
    dense(model).weight.data.neg_()
    outputs_of(model, tokenizer)
    dense(model).weight.data.neg_()
    assert not counts
    outputs_of(model, tokenizer)
    monkeypatch.setattr(Fingerprint, "refresh", lambda *_: pytest.fail("it read a weight"))
    outputs_of(model, tokenizer)
    assert len(counts) == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(pair, tokenizer, duplicate):
    model, twin, _ = pair()
    other = duplicate(model)
    dense(other).weight.data.mul_(3), dense(twin).weight.data.mul_(3)
    assert_close(outputs_of(other, tokenizer), outputs_of(twin, tokenizer))


def test_a_default_prediction_also_follows_a_change(load, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path)
    script = "import transformers\ndef load_fn(folder): return transformers.pipeline('text-classification', folder)"
    service = load(models.with_script(tmp_path, script))
    assert service.description.engine == COMPILED
    service.pipeline.model.classifier.bias.data[1] += 100
    assert service.ask(TEXTS[0]) == close_to([{"label": "LABEL_1", "score": 1.0}])


def test_gradients_are_the_originals(pair, tokenizer):
    model, twin, counts = pair("BertForSequenceClassification")
    for one in (model, twin):
        one(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits[:, 1].square().sum().backward()
    assert counts
    assert_close(*(one.bert.embeddings.word_embeddings.weight.grad for one in (model, twin)))


@pytest.mark.parametrize(
    "inputs",
    [
        {"input_ids": [[101.0, 102.0]]},
        {"input_ids": [[101, 40000]]},
        {"input_ids": [[101, 102]], "token_type_ids": [[0, -1]]},
        {"input_ids": [[101] * 131]},
    ],
)
def test_a_bad_call_raises_what_the_original_does(pair, inputs):
    model, twin, _ = pair()
    tensors = {name: torch.tensor(values) for name, values in inputs.items()}
    with pytest.raises((RuntimeError, IndexError)) as expected:
        twin(**tensors)
    with pytest.raises(expected.type):
        model(**tensors)


def test_a_scripts_own_threads_may_call_it_at_once(pair, tokenizer):
    model, twin, _ = pair()
    inputs, results = [tokenizer("word " * count, return_tensors="pt") for count in range(8)], {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: model(**inputs[n])[0]})) for n in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert_close([results[n] for n in range(8)], [twin(**one)[0] for one in inputs])


def padded_results(pair, tokenizer, use, name=None, mode=torch.no_grad):
    model, twin, counts = pair(name)
    batch = tokenizer(TEXTS, padding="max_length", max_length=128, return_tensors="pt")
    with mode():
        assert_close(*(use(one(**batch), batch["attention_mask"]) for one in (model, twin)))
    return sum(counts), int(batch["attention_mask"].sum())


def test_a_classifier_never_computes_padding(pair, tokenizer):
    computed, real = padded_results(pair, tokenizer, lambda out, mask: out.logits, "BertForSequenceClassification")
    assert computed == real


@pytest.mark.parametrize(
    "use",
    [
        lambda out, mask: out.pooler_output,
        lambda out, mask: out[0][:, 0],
        lambda out, mask: out[0].detach().to("cpu")[mask.bool()],
        lambda out, mask: (out[0] * mask.unsqueeze(-1).expand(out[0].size()).float()).sum(1),
        lambda out, mask: (mask[..., None].expand_as(out[0]) * out.last_hidden_state).sum(1),
        lambda out, mask: out[0].masked_fill(~mask[..., None].bool(), -1e9).max(1).values,
        lambda out, mask: torch.gather(out[0], 1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, out[0].shape[-1])),
    ],
)
def test_padding_that_the_script_hides_is_not_computed(pair, tokenizer, use):
    computed, real = padded_results(pair, tokenizer, use)
    assert computed == real


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def after_writing_to_a_view(out, mask):
    out[0][:, 0].zero_()
    return out[0] + 0


@pytest.mark.parametrize(
    "use",
    [
        lambda out, mask: out[0].mean(1),
        lambda out, mask: out[0][:, -1],
        lambda out, mask: out[0][0],
        lambda out, mask: out[0] * mask[1][:, None],
        lambda out, mask: out[0] * out[0],
        lambda out, mask: out[0].masked_fill(mask[..., None].bool(), 0),
        lambda out, mask: out[0].tolist(),
        lambda out, mask: np.asarray(out[0].detach()),
        lambda out, mask: out[0].to(torch.float64),
        lambda out, mask: out[0].data,
        lambda out, mask: torch.cat([out[0], out[0]]),
        lambda out, mask: torch.nn.functional.normalize(input=out[0]),
        lambda out, mask: torch.tensor(out[0]),
        lambda out, mask: copy.deepcopy(out[0]),
        lambda out, mask: saved_and_loaded(out[0]),
        after_writing_to_a_view,
    ],
)
def test_padding_that_the_script_reads_is_the_originals(pair, tokenizer, use):
    padded_results(pair, tokenizer, use)


def test_so_it_is_in_inference_mode_and_after_it(pair, tokenizer):
    def use(out, mask):
        first = out[0].detach()
        with torch.inference_mode(False):
            return first.mean(1), out[0].sum(1), first.tolist()

    padded_results(pair, tokenizer, use, mode=torch.inference_mode)
