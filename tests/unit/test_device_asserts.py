"""What would fail an assertion on a GPU is refused before a kernel sees it, and costs no other request its answer."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import models
from tests.support.services import request

pytestmark = pytest.mark.both_transformers

SCRIPT = """
    import torch
    from transformers import AutoModel
    def load_fn(model_dir): return AutoModel.from_pretrained(model_dir)
    def predict_fn(data, model):
        if "scores" in data["inputs"]:
            return torch.multinomial(torch.tensor(data["inputs"]["scores"]), 1)
        return model(**{name: torch.tensor([ids]) for name, ids in data["inputs"].items()})[0].shape
"""


class Kernels(TorchDispatchMode):
    """Notes each operator that fails, as on a GPU that would have ended the process."""

    def __init__(self):
        super().__init__()
        self.failed = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        try:
            return operator(*args, **kwargs or {})
        except Exception:
            if operator is not torch.ops.aten._lazy_clone.default:  # which launches no kernel
                self.failed.append(operator)
            raise


def replies(service, *bodies):
    with Kernels() as kernels:
        responses = service.handle([request(body) for body in bodies])
    assert not kernels.failed
    return [one.status if one.status != 400 else json.loads(one.body)["message"] for one in responses]


@pytest.mark.parametrize("engine", ["cuda-graphs", "torch"])
def test_a_default_task_checks_tokens_and_their_types(load, gpu, tmp_path, engine):
    models.tiny("BertForSequenceClassification", tmp_path, type_vocab_size=1)
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(["<added>"])
    tokenizer.save_pretrained(tmp_path)
    gpu.launch_bound_tokens = 64
    service = load(tmp_path, has_gpu=True, SAGEMAKER_HF_ENGINE=engine)
    inputs = ["An <added> word.", {"text": "One.", "text_pair": "Two."}, "Fine.", "word " * 400]
    added, pair, *rest = replies(service, *({"inputs": one, "truncation": True} for one in inputs))
    assert ("input_ids has 30522" in added, "token_type_ids has 1" in pair, rest) == (True, True, [200, 200])


@pytest.mark.parametrize(("model", "positions"), [("BertModel", 130), ("RobertaModel", 129), ("GPT2Model", 130)])
def test_a_scripts_own_calls_are_checked(load, gpu, tmp_path, model, positions):
    models.tiny(model, tmp_path)
    gpu.launch_bound_tokens = 32
    service = load(models.with_script(tmp_path, SCRIPT), has_gpu=True)
    wrong = [
        ({"input_ids": [5, 30522]}, "30522"),
        ({"input_ids": [5, -1]}, "-1"),
        ({"input_ids": [5, 6], "token_type_ids": [0, 40000]}, "40000"),
        ({"input_ids": [5, 6], "position_ids": [0, 130]}, "130"),
        ({"input_ids": [5] * (positions + 1)}, f"the model reads {positions}"),
        ({"scores": [0.0, 0.0]}, "No token is left"),
    ]
    *messages, fine = replies(service, *({"inputs": one} for one, _ in [*wrong, ({"input_ids": [5] * positions}, "")]))
    assert [words in str(message) for (_, words), message in zip(wrong, messages, strict=True)] == [True] * 6
    assert fine == 200


def test_no_setting_lets_a_generator_past_its_table_of_positions(load, gpu, tmp_path):
    models.tiny_writer("GPT2LMHeadModel", tmp_path, max_position_embeddings=32)
    service = load(tmp_path, has_gpu=True, SAGEMAKER_HF_ENGINE="torch", SAGEMAKER_HF_MAX_SEQUENCE_LENGTH="500")
    long, longer, fine = replies(
        service,
        {"inputs": "word " * 40},
        {"inputs": "word", "parameters": {"min_new_tokens": 60, "max_new_tokens": 60}},
        {"inputs": "word", "parameters": {"max_new_tokens": 2}},
    )
    assert ("32" in long, "32" in longer, fine) == (True, True, 200)


def test_torchs_own_tools_work_through_the_checks(load, gpu, tmp_path):
    load(models.with_script(tmp_path, "def load_fn(folder): pass\ndef predict_fn(data, model): pass"), has_gpu=True)
    table, ids = torch.nn.Embedding(4, 2), torch.tensor([[0, 3]])
    with pytest.raises(IndexError, match="a table of 4 rows"):
        table(ids + 1)
    for made in (torch.jit.script(table), torch.jit.trace(table, ids), torch.vmap(table)):
        assert torch.equal(made(ids), table(ids))
