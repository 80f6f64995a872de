"""ONNX Runtime, on a CPU."""

from collections.abc import Sequence
from pathlib import Path

from sagemaker_hf_inference.engines.backends.sessions import Session
from sagemaker_hf_inference.engines.base import Arrays


class OnnxRuntimeSession(Session):
    name, distribution = "onnx", "onnxruntime"

    def __init__(self, graph: Path, precision: str, threads: int) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # its errors reach us as exceptions
        # Each batch has another shape, so remembered allocation plans would only pile up.
        options.enable_mem_pattern = False
        # Between batches the front and the tokenizer need the cores that idle threads would spin on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self.precision = precision
        types = {value.name: value.type.removeprefix("tensor(")[:-1] for value in self._session.get_inputs()}
        self.inputs = {name: "float32" if kind == "float" else kind for name, kind in types.items()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))
