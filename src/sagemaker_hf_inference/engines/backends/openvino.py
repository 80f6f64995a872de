"""OpenVINO, on a CPU."""

from collections.abc import Sequence
from pathlib import Path

from sagemaker_hf_inference.engines.backends.sessions import Session
from sagemaker_hf_inference.engines.base import Arrays


class OpenVinoSession(Session):
    name, distribution = "openvino", "openvino"

    def __init__(self, graph: Path, precision: str, threads: int) -> None:
        import openvino

        options = {
            # Left to itself it would pick bf16 wherever the processor has that.
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "half" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # an instance's vCPUs are hyper-threads
            "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
        }
        compiled = openvino.Core().compile_model(graph, "CPU", options)
        self._request = compiled.create_infer_request()
        self.precision = precision
        self.inputs = {value.any_name: value.element_type.to_dtype().name for value in compiled.inputs}
        self.outputs = [value.any_name for value in compiled.outputs]

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        results = self._request.infer(inputs)
        return {name: results[name] for name in outputs}
