"""ONNX graphs on a CPU, run by ONNX Runtime or OpenVINO."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature


class Session(ABC):
    """One graph, opened by one runtime."""

    name: ClassVar[str]  # the engine's
    distribution: str
    precision: str
    inputs: dict[str, str]  # each one's NumPy type
    outputs: list[str]

    @abstractmethod
    def __init__(self, graph: Path, precision: str, threads: int, *, is_packed: bool = False) -> None: ...

    @abstractmethod
    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays: ...

    @classmethod
    def version(cls) -> str:
        try:
            return metadata.version(cls.distribution)
        except metadata.PackageNotFoundError:
            raise MissingExtraError(f"The {cls.name} engine", "torch") from None


class OnnxRuntimeSession(Session):
    name, distribution = "onnx", "onnxruntime"

    def __init__(self, graph: Path, precision: str, threads: int, *, is_packed: bool = False) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # its errors reach us as exceptions
        # Each batch has another shape, so remembered allocation plans would only pile up.
        options.enable_mem_pattern = False
        # Between batches the front and the tokenizer need the cores that idle threads would spin on.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if is_packed:
            # A short text waits for the weights, which arrive sooner if a convolution takes fewer channels at a time.
            # A worker with one thread is usually a script's, whose calls are single texts.
            channels = "32" if threads == 1 else "64"
            options.add_session_config_entry("mlas.nchwc_pointwise_conv_max_input_channel_batch", channels)
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        with suppress(AttributeError):  # glibc would keep the memory in which convolutions' weights were reordered
            ctypes.CDLL(None).malloc_trim(0)
        self.precision = precision
        types = {value.name: value.type.removeprefix("tensor(")[:-1] for value in self._session.get_inputs()}
        self.inputs = {name: "float32" if kind == "float" else kind for name, kind in types.items()}
        self.outputs = [value.name for value in self._session.get_outputs()]

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))


class OpenVinoSession(Session):
    name, distribution = "openvino", "openvino"

    def __init__(self, graph: Path, precision: str, threads: int, *, is_packed: bool = False) -> None:
        import openvino

        options = {
            # Left to itself it would pick bf16 wherever the processor has that.
            "INFERENCE_PRECISION_HINT": "bf16" if precision == "half" else "f32",
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # an instance's vCPUs are hyper-threads
            "ENABLE_CPU_PINNING": False,  # every worker would pin itself to the same cores
        }
        core = openvino.Core()
        # The CPU plugin replaces the signal stack of the thread that loads it. Two plugins that end in the order in
        # which they began leave that thread one that has been freed, and Ctrl-C would then crash the process.
        with ThreadPoolExecutor(1) as loader:
            loader.submit(core.get_versions, "CPU").result()
        compiled = core.compile_model(graph, "CPU", options)
        self._request = compiled.create_infer_request()
        self.precision = precision
        self.inputs = {value.any_name: value.element_type.to_dtype().name for value in compiled.inputs}
        self.outputs = [value.any_name for value in compiled.outputs]

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        results = self._request.infer(inputs)
        return {name: results[name] for name in outputs}


RUNTIMES: dict[str, type[Session]] = {one.name: one for one in (OnnxRuntimeSession, OpenVinoSession)}


class PaddedEngine(Engine):
    """A graph that takes the model's own inputs."""

    def __init__(self, session: Session, signature: Signature) -> None:
        self.name, self.precision, self.signature = session.name, session.precision, signature
        self._session = session

    def run(self, batch: Arrays) -> Arrays:
        inputs = {name: batch[name].astype(kind, copy=False) for name, kind in self._session.inputs.items()}
        return self._session.run(inputs, self.signature.outputs)
