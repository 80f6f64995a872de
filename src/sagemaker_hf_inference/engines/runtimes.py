"""The libraries that run an ONNX graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature
from sagemaker_hf_inference.errors import MissingExtraError


class Session(ABC):
    runtime: str
    distribution: str
    extra: str
    precision: str
    inputs: list[str]

    @abstractmethod
    def __init__(self, graph: Path, precision: str, threads: int) -> None: ...

    @abstractmethod
    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays: ...

    @classmethod
    def version(cls) -> str:
        try:
            return metadata.version(cls.distribution)
        except metadata.PackageNotFoundError:
            raise MissingExtraError(f"The {cls.runtime} engine", cls.extra) from None


class OnnxRuntimeSession(Session):
    runtime, distribution, extra = "onnx", "onnxruntime", "torch"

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
        self.inputs = [value.name for value in self._session.get_inputs()]

    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays:
        return dict(zip(outputs, self._session.run(outputs, inputs), strict=True))


RUNTIMES: dict[str, type[Session]] = {"onnx": OnnxRuntimeSession}


class PaddedEngine(Engine):
    """A graph that takes the model's own inputs."""

    def __init__(self, session: Session, signature: Signature) -> None:
        self.name, self.precision, self.signature = session.runtime, session.precision, signature
        self._session = session

    def run(self, batch: Arrays) -> Arrays:
        return self._session.run({name: batch[name] for name in self._session.inputs}, self.signature.outputs)
