"""OpenVINO GenAI by itself, on the graph that the server writes: no HTTP, no tokenizing, and none of our scheduling."""

import time
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core import hardware, libraries  # noqa: F401 (which switches telemetry off)


class BareEngine:
    name = "OpenVINO GenAI without a server"

    def __init__(self, model: Path, scratch: Path) -> None:
        import openvino_genai
        import transformers

        from sagemaker_hf_inference.generation.generators.openvino_graph import write_decoder

        (folder := scratch / "bare").mkdir()
        write_decoder(transformers.AutoModelForCausalLM.from_pretrained(model), folder, "fp32")
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.num_kv_blocks = 256
        in_fp32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
        properties = in_fp32 | {"INFERENCE_NUM_THREADS": hardware.cpu_count()}
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(str(folder), scheduler, "CPU", properties)
        self._tokenizer, self._numbers = transformers.AutoTokenizer.from_pretrained(model), count()

    def answer(self, requests: Sequence[Any], clients: int) -> tuple[float, list[str]]:
        """Requests a second, with `clients` of them under way at any time, and their texts."""
        import openvino
        import openvino_genai

        tokenizer, end = self._tokenizer, self._tokenizer.eos_token_id
        prompts = [openvino.Tensor(tokenizer(one["inputs"], return_tensors="np").input_ids) for one in requests]
        lengths = {name: requests[0]["parameters"][name] for name in ("min_new_tokens", "max_new_tokens")}
        config = openvino_genai.GenerationConfig(**lengths, eos_token_id=end, stop_token_ids={end})
        handles: list[Any] = []
        started = time.perf_counter()
        while len(handles) < len(prompts) or self._pipeline.has_non_finished_requests():
            running = sum(handle.get_status() == openvino_genai.GenerationStatus.RUNNING for handle in handles)
            for prompt in prompts[len(handles) : len(handles) + clients - running]:
                handles.append(self._pipeline.add_request(next(self._numbers), prompt, config))
            self._pipeline.step()
        rate = len(requests) / (time.perf_counter() - started)
        answers = [handle.read_all()[0].generated_ids for handle in handles]
        return rate, tokenizer.batch_decode(answers, skip_special_tokens=True)
