"""Whatever sentence-transformers saves is served with that library's numbers, by our own code or through it."""

import numpy as np
import pytest
import sentence_transformers as library
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder import modules as sparse

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.tasks.text import sentence_library
from tests.support import models, reference
from tests.support.every_task import CASES
from tests.support.faulty_folders import edit_json
from tests.support.media import in_base64, picture
from tests.support.services import close_to

pytestmark = [pytest.mark.slow, pytest.mark.both_transformers]

QUERY = "Where is the ladder?"
TEXTS = ["The LADDER is in the shed.", "No.", "Rain fell on the valley for most of that week. " * 20]
WORDS = ["the", "ladder", "is", "in", "shed", "no", "rain", "fell"]
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
needs_six = pytest.mark.skipif(library.__version__.startswith("5."), reason="needs sentence-transformers 6")


@pytest.fixture
def encoder(tmp_path):
    def make(class_name="BertModel", **options):
        models.tiny(class_name, tmp_path / class_name)
        return modules.Transformer(str(tmp_path / class_name), **options)

    return make


@pytest.fixture
def served(load, tmp_path):
    """Saves a model, and gives its service and what the library makes of the same folder."""

    def start(model, **environ):
        model.save(str(tmp_path / "saved"), create_model_card=False)
        return load(tmp_path / "saved", **environ), reference.Kept(type(model), str(tmp_path / "saved"))

    return start


def is_ours(service):
    return not type(service.task.model).__module__.startswith("sentence_transformers")


def word_vectors():
    words = modules.tokenizer.WhitespaceTokenizer(WORDS, stop_words=[], do_lower_case=True)
    return modules.WordEmbeddings(words, torch.randn(len(WORDS), 8))


def pooled(encoder, *steps, **options):
    return [encoder(**options), modules.Pooling(32), *steps]


# By name: the modules, and whether our own code computes them.
EMBEDDERS = {
    "two poolings": (lambda e: [e(), modules.Pooling(32, ("cls", "max")), modules.Normalize()], True),
    "dropout": (lambda e: pooled(e, modules.Dropout(0.5), modules.Dense(32, 8, False, torch.nn.ReLU())), True),
    "a short limit": (lambda e: pooled(e, max_seq_length=9, do_lower_case=True), True),
    "another activation": (lambda e: pooled(e, modules.Dense(32, 8, activation_function=torch.nn.GELU())), False),
    "layer norm": (lambda e: pooled(e, modules.LayerNorm(32)), False),
    "weighted layers": (
        lambda e: [
            e(config_kwargs={"output_hidden_states": True}),
            modules.WeightedLayerPooling(32, 2, 1),
            modules.Pooling(32),
        ],
        False,
    ),
    "static": (lambda e: [modules.StaticEmbedding(models.tokenizer(), embedding_dim=8)], False),
    "bag of words": (lambda e: [modules.BoW(WORDS)], False),
    "convolution": (lambda e: [e(), modules.CNN(32, 4, [1]), modules.Pooling(4)], False),
    "word vectors": (lambda e: [word_vectors(), modules.WordWeights(WORDS, {"the": 0.1}), modules.Pooling(8)], False),
    "LSTM": (lambda e: [word_vectors(), modules.LSTM(8, 4), modules.Pooling(8)], False),
}
OF_SIX = {
    "a residual": (lambda e: pooled(e, modules.Dense(32, 32, use_residual=True)), False),
    "options of the tokenizer": (lambda e: pooled(e, processing_kwargs={"text": {"add_special_tokens": False}}), False),
}


@pytest.mark.parametrize("layout", [*EMBEDDERS, *(pytest.param(name, marks=needs_six) for name in OF_SIX)])
def test_embeddings(served, encoder, layout):
    build, has_fast_path = (EMBEDDERS | OF_SIX)[layout]
    service, stock = served(SentenceTransformer(modules=build(encoder)), **ON_TORCH)
    assert (service.description.task, is_ours(service)) == ("sentence-embeddings", has_fast_path)
    assert service.ask(TEXTS) == close_to({"embeddings": stock.encode(TEXTS)}, 1e-4)


@pytest.mark.parametrize("measure", ["dot", "euclidean", "manhattan"])
@pytest.mark.parametrize("steps", [[], [modules.LayerNorm(32)]], ids=["ours", "the library's"])
def test_the_saved_measure_width_and_prompts(served, encoder, measure, steps):
    saved = {"similarity_fn_name": measure, "truncate_dim": 12, "prompts": {"query": "find: ", "topic": "about: "}}
    service, stock = served(SentenceTransformer(modules=pooled(encoder, *steps), **saved))
    assert service.description.engine.startswith("onnx")
    expected = stock.similarity(stock.encode([QUERY]), stock.encode(TEXTS))[0]
    assert service.ask({"source_sentence": QUERY, "sentences": TEXTS}) == close_to({"similarities": expected})
    for name in saved["prompts"]:
        assert service.ask(QUERY, prompt_name=name)["embeddings"] == close_to(stock.encode(QUERY, prompt_name=name))
    assert service.send({"inputs": TEXTS}).usage.truncated == 1


def test_a_router_reads_queries_and_documents_apart(served, encoder):
    quick = [modules.StaticEmbedding(models.tokenizer(), embedding_dim=32)]
    service, stock = served(SentenceTransformer(modules=[modules.Router.for_query_document(quick, pooled(encoder))]))
    query, documents = stock.encode_query([QUERY]), stock.encode_document(TEXTS)
    assert service.ask([QUERY], prompt_name="query")["embeddings"] == close_to(query)
    assert service.ask(TEXTS)["embeddings"] == close_to(documents)
    answer = service.ask({"source_sentence": QUERY, "sentences": TEXTS})
    assert answer["similarities"] == close_to(stock.similarity(query, documents)[0])


@pytest.mark.parametrize("kind", ["SPLADE", "autoencoder"])
def test_a_sparse_encoder_gives_indices_and_values(served, encoder, tmp_path, kind):
    models.tiny("BertForMaskedLM", tmp_path / "masked")
    if kind == "SPLADE":
        model = SparseEncoder(str(tmp_path / "masked"))
    else:
        model = SparseEncoder(modules=pooled(encoder, sparse.SparseAutoEncoder(32, 64, k=4, k_aux=4)))
    service, stock = served(model, **ON_TORCH)
    expected = stock.encode([QUERY]).to_dense()[0]
    answer, dense = service.ask(QUERY)["embeddings"], np.zeros(len(expected))
    dense[answer["indices"]] = answer["values"]
    assert np.allclose(dense, expected, atol=1e-4)


@needs_six
def test_a_multi_vector_encoder_gives_a_vector_for_each_token(served, tmp_path):
    models.tiny("BertModel", tmp_path / "encoder")
    service, stock = served(library.MultiVectorEncoder(str(tmp_path / "encoder")), **ON_TORCH)
    query, documents = stock.encode_query([QUERY]), stock.encode_document(TEXTS)
    assert service.ask(TEXTS, prompt_name="document")["embeddings"] == close_to(list(documents))
    answer = service.ask({"source_sentence": QUERY, "sentences": TEXTS})
    assert answer["similarities"] == close_to(stock.similarity(query, documents)[0])


def test_pictures_are_embedded_and_a_text_is_never_opened(served, tmp_path):
    CASES["zero-shot-image-classification"].save(tmp_path / "clip")
    models.save_image_processor(tmp_path / "clip", "CLIPImageProcessor", crop_size=32)
    service, stock = served(SentenceTransformer(modules=[modules.CLIPModel(str(tmp_path / "clip"))]), **ON_TORCH)
    assert service.ask({"image": in_base64(picture())})["embeddings"] == close_to(stock.encode(picture()))
    as_text = service.ask(path := str(tmp_path / "a.png"))
    picture().save(path)
    assert service.ask(path) == as_text


def ranking(stock):
    scores = stock.predict([(QUERY, text) for text in TEXTS])
    return close_to([{"index": int(index), "score": float(scores[index])} for index in np.argsort(-scores)])


def test_a_real_cross_encoder_saved_again_keeps_its_raw_scores(served):
    service, stock = served(CrossEncoder(str(models.from_hub(models.RANKING))))
    assert (service.description.task, service.description.engine) == ("text-ranking", "onnx, fp32, without padding")
    assert service.ask({"query": QUERY, "texts": TEXTS}) == ranking(stock)
    score = service.ask({"text": QUERY, "text_pair": TEXTS[0]})["score"]
    assert score == pytest.approx(stock.predict([(QUERY, TEXTS[0])])[0], abs=1e-3) and score > 1


@pytest.mark.parametrize(
    ("options", "has_fast_path"),
    [
        ({}, True),
        ({"activation_fn": torch.nn.Identity(), "max_length": 12}, True),
        ({"prompts": {"ask": "is this it? "}, "default_prompt_name": "ask"}, True),
        ({"activation_fn": torch.nn.Tanh()}, False),
    ],
)
def test_cross_encoders(served, tmp_path, options, has_fast_path):
    models.tiny("BertForSequenceClassification", tmp_path / "scorer", num_labels=1)
    service, stock = served(CrossEncoder(str(tmp_path / "scorer"), **options), **ON_TORCH)
    assert (service.ask({"query": QUERY, "texts": TEXTS}), is_ours(service)) == (ranking(stock), has_fast_path)


def test_a_cross_encoder_with_labels(served, tmp_path):
    models.tiny("BertForSequenceClassification", tmp_path / "scorer", num_labels=3)
    service, stock = served(CrossEncoder(str(tmp_path / "scorer")), **ON_TORCH)
    answer = service.ask({"text": QUERY, "text_pair": TEXTS[0]}, top_k=None)
    expected = stock.predict([(QUERY, TEXTS[0])])[0]
    assert {one["label"]: one["score"] for one in answer} == close_to(
        {f"LABEL_{n}": expected[n].item() for n in range(3)}
    )
    assert "cannot rank" in service.refusal({"query": QUERY, "texts": TEXTS})


@pytest.mark.parametrize(("activation", "has_fast_path"), [(torch.nn.Identity(), True), (torch.nn.Tanh(), False)])
@pytest.mark.parametrize(
    ("problem_type", "function"), [("multi_label_classification", torch.nn.Sigmoid()), (None, torch.nn.Softmax(dim=-1))]
)
def test_scores_that_are_not_raw_follow_the_kind_of_labels(
    served, tmp_path, activation, has_fast_path, problem_type, function
):
    models.tiny("BertForSequenceClassification", tmp_path / "scorer", num_labels=3, problem_type=problem_type)
    service, stock = served(CrossEncoder(str(tmp_path / "scorer"), activation_fn=activation), **ON_TORCH)
    answer = service.ask({"text": QUERY, "text_pair": TEXTS[0]}, top_k=None, raw_scores=False)
    logits = stock.predict([(QUERY, TEXTS[0])], activation_fn=torch.nn.Identity())[0]
    expected = {f"LABEL_{n}": score for n, score in enumerate(function(torch.tensor(logits)).tolist())}
    assert ({one["label"]: one["score"] for one in answer}, is_ours(service)) == (close_to(expected), has_fast_path)


@pytest.mark.parametrize("kind", ["pooled", "language model"])
def test_cross_encoders_with_other_heads(served, encoder, tmp_path, kind):
    if kind == "pooled":
        model = CrossEncoder(modules=pooled(encoder, modules.Dense(32, 1, module_output_name="scores")))
    else:
        folder = models.tiny_writer("LlamaForCausalLM", tmp_path / "writer")
        edit_json(folder / "tokenizer_config.json", pad_token="<|endoftext|>")
        (folder / "chat_template.jinja").unlink()
        model = CrossEncoder(str(folder))
    service, stock = served(model, **ON_TORCH)
    assert service.ask({"query": QUERY, "texts": TEXTS}) == ranking(stock)


def test_a_setting_that_we_do_not_know_goes_to_the_library_or_stops(served, load, encoder, tmp_path, monkeypatch):
    served(SentenceTransformer(modules=pooled(encoder)), **ON_TORCH)
    edit_json(
        tmp_path / "saved/config_sentence_transformers.json", whiten=True, __version__={"sentence_transformers": "99.0"}
    )
    with pytest.raises(StartupError, match=r"Put sentence-transformers>=99\.0 in code/requirements\.txt"):
        load(tmp_path / "saved")
    monkeypatch.setattr(sentence_library, "find_spec", lambda name: None)
    with pytest.raises(
        StartupError, match=r"Only sentence-transformers runs this model, as it sets whiten.*\[common\]"
    ):
        load(tmp_path / "saved")
