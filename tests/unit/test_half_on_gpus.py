"""Which half precision a model gets on a GPU, with and without bf16."""

import pytest
import torch
import transformers

from sagemaker_hf_inference.engines import half
from sagemaker_hf_inference.handler import acceleration
from tests.support import models, reference
from tests.support.generation import GREEDY


@pytest.fixture
def t4(gpu):
    gpu.has_bf16 = False
    return gpu


def saved(folder, dtype, scale=1):
    """A decoder whose first layer adds numbers of about `scale` to its hidden state."""
    models.tiny_writer("LlamaForCausalLM", folder)
    model = models.tiny("LlamaForCausalLM", vocab_size=50257, num_key_value_heads=2, max_position_embeddings=256)
    model.model.layers[0].mlp.down_proj.weight.data *= scale**0.5
    model.model.layers[0].mlp.up_proj.weight.data *= scale**0.5
    model.to(dtype).save_pretrained(folder)
    return folder


def test_a_gpu_with_bf16_keeps_it(gpu, load, tmp_path, caplog):
    assert load(saved(tmp_path, torch.bfloat16), SAGEMAKER_HF_ENGINE="torch").pipeline.model.dtype == torch.bfloat16
    assert "emulates" not in caplog.text


@pytest.mark.parametrize(("scale", "dtype"), [(1, torch.float16), (10**5, torch.float32)])
def test_one_without_takes_fp16_unless_the_model_would_overflow(t4, load, tmp_path, caplog, scale, dtype):
    service = load(saved(tmp_path, torch.bfloat16, scale), SAGEMAKER_HF_ENGINE="torch")
    assert (service.pipeline.model.dtype, "slowly" in caplog.text) == (dtype, False)
    first = GREEDY | {"max_new_tokens": 1}
    assert service.ask("Once", **first) == reference.pipeline("text-generation", tmp_path, dtype="float32")(
        "Once", **first
    )


def test_a_model_that_fits_neither_stays_and_the_log_says_so(t4, load, tmp_path, caplog):
    t4.memory = 2**20
    service = load(saved(tmp_path, torch.bfloat16, 10**5), SAGEMAKER_HF_ENGINE="torch")
    assert (service.pipeline.model.dtype, "only emulates, slowly" in caplog.text) == (torch.bfloat16, True)


def test_a_scripts_own_choice_of_bf16_stays_and_the_log_says_so(t4, load, tmp_path, caplog):
    script = "import transformers\ndef load_fn(d): return transformers.pipeline('text-generation', d, dtype='bfloat16')"
    service = load(models.with_script(saved(tmp_path, torch.bfloat16), script), SAGEMAKER_HF_ENGINE="torch")
    assert (service.pipeline.model.dtype, "only emulates, slowly" in caplog.text) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    ("has_bf16", "scale", "dtype"),
    [(True, 1, torch.bfloat16), (False, 1, torch.float16), (False, 10**5, torch.bfloat16)],
)
def test_half_never_overflows_and_leaves_rotary_frequencies_exact(gpu, tmp_path, has_bf16, scale, dtype):
    gpu.has_bf16 = has_bf16
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(tmp_path, torch.float32, scale))
    half.halve(model, model, acceleration.options())
    assert (model.dtype, model.model.rotary_emb.inv_freq.dtype) == (dtype, torch.float32)


def test_a_worker_with_a_gpu_leaves_out_cudnn_attention(gpu, load, tmp_path):
    script = "import torch\ndef load_fn(d): return lambda inputs: [torch.backends.cuda.cudnn_sdp_enabled()]"
    assert load(models.with_script(tmp_path, script), has_gpu=True).ask("") == [False]
