"""/embed_sparse and /embed_all, and the same through /invocations, against sentence-transformers."""

import json
import string

import numpy as np
import pytest
import sentence_transformers as library
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sparse_encoder.modules import SpladePooling

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.testing import Client
from tests.support import models, reference
from tests.support.clients import call_as_described
from tests.support.faulty_folders import edit_json
from tests.support.services import close_to

QUERY = "Where, then, is the ladder?"
TEXTS = ["The LADDER, I think, is in the shed.", "", "Rain fell on the valley for most of that week. " * 20]
COMPARISON = {"source_sentence": QUERY, "sentences": TEXTS}
ON_TORCH = {"SAGEMAKER_HF_ENGINE": "torch"}
needs_six = pytest.mark.skipif(library.__version__.startswith("5."), reason="needs sentence-transformers 6")


def refusal(client, path, call, status=400):
    response = client.request("POST", path, call)
    assert response.status_code == status, response
    return response.text


def as_dense(vectors):
    dense = np.zeros((len(vectors), 30522))
    for row, one in zip(dense, vectors, strict=True):
        row[one["indices"]] = one["values"]
    return dense


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """A masked language model whose logits are mostly negative, as SPLADE's are."""
    model = models.tiny("BertForMaskedLM", folder := tmp_path_factory.mktemp("masked"))
    model.cls.predictions.bias.data -= 5
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def splade(masked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("splade")
    library.SparseEncoder(str(masked), prompts={"query": "find: "}).save(str(folder), create_model_card=False)
    with Client(folder) as client:
        yield client, reference.Kept(library.SparseEncoder, str(folder))


@pytest.mark.both_transformers
@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}])
def test_sparse_vectors_on_the_compiled_engine(splade, options):
    client, stock = splade
    answer = call_as_described(client, "/embed_sparse", {"inputs": TEXTS, **options})
    vectors = [{"indices": [one["index"] for one in row], "values": [one["value"] for one in row]} for row in answer]
    assert np.allclose(as_dense(vectors), stock.encode(TEXTS, **options).to_dense(), atol=1e-4)
    assert all(row and min(one["value"] for one in row) > 0 for row in answer)
    assert call_as_described(client, "/invocations", {"inputs": TEXTS, "parameters": options})["embeddings"] == vectors
    assert "onnx" in client.request("GET", "/info").text


def test_sparse_vectors_are_compared_and_never_pass_for_others(splade):
    client, stock = splade
    expected = stock.similarity(stock.encode_query([QUERY]), stock.encode_document(TEXTS))[0]
    assert call_as_described(client, "/similarity", {"inputs": COMPARISON}) == close_to(expected)
    for path, field in [("/embed", "inputs"), ("/embed_all", "inputs"), ("/v1/embeddings", "input")]:
        assert "Use /embed_sparse" in refusal(client, path, {field: "a"}, 400 if field == "input" else 424)
    assert "normalize" in refusal(client, "/invocations", {"inputs": "a", "normalize": True})
    left = {"inputs": QUERY + TEXTS[2], "parameters": {"truncate": True, "truncation_direction": "Left"}}
    assert call_as_described(client, "/embed_sparse", left) == call_as_described(
        client, "/embed_sparse", left | {"inputs": TEXTS[2]}
    )
    assert "reads 130" in refusal(client, "/embed_sparse", {"inputs": TEXTS, "parameters": {"truncate": False}})


def test_splades_other_settings(masked, load, tmp_path):
    parts = [library.SparseEncoder(str(masked))[0], SpladePooling("sum", "log1p_relu")]
    library.SparseEncoder(modules=parts, max_active_dims=9).save(str(tmp_path), create_model_card=False)
    service, expected = load(tmp_path, **ON_TORCH), reference.Kept(library.SparseEncoder, str(tmp_path)).encode(TEXTS)
    assert service.task.batches
    assert np.allclose(as_dense(service.ask(TEXTS)["embeddings"]), expected.to_dense(), atol=1e-4)


def test_a_scripts_prediction_is_given_the_librarys_own_model(masked, load, tmp_path):
    folder = models.with_script(tmp_path, "def predict_fn(data, model): return type(model).__name__", masked)
    assert load(folder, HF_TASK="sparse-embeddings", **ON_TORCH).ask("a") == "SparseEncoder"


def test_a_plain_masked_language_model_is_splade_by_its_task(masked, splade, load, tmp_path):
    with Client(masked, task="sparse-embeddings", engine="torch", env={"MMS_MAX_RESPONSE_SIZE": "100000"}) as client:
        assert np.allclose(
            as_dense(client.invoke([QUERY]).json()["embeddings"]), splade[1].encode([QUERY]).to_dense(), atol=1e-4
        )
        assert "MMS_MAX_RESPONSE_SIZE" in refusal(client, "/embed_sparse", {"inputs": TEXTS * 50}, 413)
    models.tiny("BertModel", tmp_path)
    with pytest.raises(StartupError, match="need a SPLADE model"):
        load(tmp_path, HF_TASK="sparse-embeddings")


@pytest.mark.parametrize("steps", [[modules.Normalize()], [modules.LayerNorm(32)], None], ids=["ours", "its", "plain"])
def test_a_dense_models_tokens(tmp_path, steps):
    models.tiny("BertModel", tmp_path)
    if steps:
        parts = [modules.Transformer(str(tmp_path)), modules.Pooling(32), *steps]
        library.SentenceTransformer(modules=parts).save(str(tmp_path := tmp_path / "saved"), create_model_card=False)
    stock = reference.Kept(library.SentenceTransformer, str(tmp_path))
    expected = close_to(stock.encode(TEXTS, output_value="token_embeddings"), 1e-4)
    with Client(tmp_path, engine="torch", env={"MMS_MAX_RESPONSE_SIZE": "200000"}) as client:
        assert client.request("POST", "/embed_all", {"inputs": TEXTS}).json() == expected
        assert "MMS_MAX_RESPONSE_SIZE" in refusal(client, "/embed_all", {"inputs": TEXTS * 9}, 413)
        if steps:
            call = {"inputs": TEXTS, "output_value": "token_embeddings"}
            assert client.invoke(call).json() == {"embeddings": expected}
            assert "one vector for each text" in refusal(client, "/invocations", call | {"dimensions": 8})
            assert "Use /embed." in refusal(client, "/embed_sparse", {"inputs": "a"}, 424)


def stanford(folder, kind="BertModel", **saved):
    """As the original ColBERT code saves a model: the projection lies beside the encoder's weights."""
    prefix = models.tiny(kind, folder).base_model_prefix
    weights = {f"{prefix}.{name}": one for name, one in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"linear.weight": torch.randn(8, 32)}, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", architectures=["HF_ColBERT"])
    (folder / "artifact.metadata").write_text(json.dumps({"query_maxlen": 16, "doc_maxlen": 40} | saved))
    return folder


def pylate(folder, **saved):
    models.tiny("BertModel", folder / "plain", vocab_size=30524)
    encoder = modules.Transformer(str(folder / "plain"))
    encoder.tokenizer.add_tokens(["[Q] ", "[D] "])
    parts = [encoder, modules.Dense(32, 8, bias=False, activation_function=torch.nn.Identity())]
    library.SentenceTransformer(modules=parts).save(str(folder), create_model_card=False)
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([listed[0], listed[1] | {"type": "pylate.models.Dense.Dense"}]))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 39, "do_lower_case": false}')
    dense = {"in_features": 32, "out_features": 8, "bias": False, "activation_function": "torch.nn.Identity"}
    (folder / "1_Dense/config.json").write_text(json.dumps(dense))
    usual = {"query_prefix": "[Q] ", "document_prefix": "[D] ", "query_length": 16, "document_length": 40}
    usual |= {"attend_to_expansion_tokens": False, "skiplist_words": list(string.punctuation), "model_type": "ColBERT"}
    edit_json(folder / "config_sentence_transformers.json", similarity_fn_name="MaxSim", **usual | saved)
    return folder


def saved_again(folder, **saved):
    library.MultiVectorEncoder(str(stanford(folder / "first"))).save(str(folder), create_model_card=False)
    edit_json(folder / "config_sentence_transformers.json", **saved)
    return folder


LAYOUTS = {
    "Stanford's": stanford,
    "Stanford's, attending": lambda folder: stanford(folder, attend_to_mask_tokens=True, mask_punctuation=False),
    "PyLate's": pylate,
    "PyLate's, unexpanded": lambda folder: pylate(folder, do_query_expansion=False, model_type="SentenceTransformer"),
    "the library's": lambda folder: saved_again(folder, similarity_fn_name="meanmaxsim"),
    "only the library runs it": lambda folder: saved_again(folder, truncate_dim=4),
}


@needs_six
@pytest.mark.parametrize("layout", LAYOUTS)
def test_late_interaction(load, tmp_path, layout):
    service = load(LAYOUTS[layout](tmp_path), **({} if layout == "Stanford's" else ON_TORCH))
    stock = reference.Kept(library.MultiVectorEncoder, str(tmp_path))
    assert service.task.batches == (layout != "only the library runs it")
    assert str(service.description.engine).startswith("onnx") == (layout == "Stanford's")
    queries, documents = stock.encode_query([QUERY, TEXTS[2]]), stock.encode_document(TEXTS)
    assert service.ask([QUERY, TEXTS[2]], prompt_name="query")["embeddings"] == close_to(queries, 1e-4)
    assert service.ask(TEXTS)["embeddings"] == close_to(documents, 1e-4)
    assert service.ask(COMPARISON)["similarities"] == close_to(stock.similarity(queries[:1], documents)[0])


@pytest.mark.both_transformers
def test_late_interaction_has_its_route_and_is_never_pooled(tmp_path):
    with Client(stanford(tmp_path), engine="torch") as client:
        for options, counts in [({}, [11, 3, 37]), ({"prompt_name": "query"}, [16, 16, 16])]:
            answer = call_as_described(client, "/embed_all", {"inputs": TEXTS, **options})
            assert list(map(len, answer)) == counts
            assert np.allclose(np.linalg.norm(np.concatenate(answer), axis=-1), 1)
            assert call_as_described(client, "/invocations", {"inputs": TEXTS, **options}) == {"embeddings": answer}
        for path, field in [("/embed", "inputs"), ("/embed_sparse", "inputs"), ("/v1/embeddings", "input")]:
            assert "Use /embed_all" in refusal(client, path, {field: "a"}, 400 if field == "input" else 424)
        assert "reads 40" in refusal(client, "/embed_all", {"inputs": "a " * 50, "truncate": False})
        assert "long_text" in refusal(client, "/invocations", {"inputs": "a", "long_text": "mean"})
