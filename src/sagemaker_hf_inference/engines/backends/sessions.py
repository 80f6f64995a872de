"""What a library that runs ONNX graphs provides, and the engine on such a graph."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.engines.base import Arrays, Engine, Signature


class Session(ABC):
    name: ClassVar[str]  # the engine's
    distribution: str
    precision: str
    inputs: dict[str, str]  # each one's NumPy type
    outputs: list[str]

    @abstractmethod
    def __init__(self, graph: Path, precision: str, threads: int) -> None: ...

    @abstractmethod
    def run(self, inputs: Arrays, outputs: Sequence[str]) -> Arrays: ...

    @classmethod
    def version(cls) -> str:
        try:
            return metadata.version(cls.distribution)
        except metadata.PackageNotFoundError:
            raise MissingExtraError(f"The {cls.name} engine", "torch") from None


class PaddedEngine(Engine):
    """A graph that takes the model's own inputs."""

    def __init__(self, session: Session, signature: Signature) -> None:
        self.name, self.precision, self.signature = session.name, session.precision, signature
        self._session = session

    def run(self, batch: Arrays) -> Arrays:
        inputs = {name: batch[name].astype(kind, copy=False) for name, kind in self._session.inputs.items()}
        return self._session.run(inputs, self.signature.outputs)
