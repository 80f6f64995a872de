"""ONNX graphs on a CPU, run by ONNX Runtime or OpenVINO."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from sagemaker_hf_inference.core.errors import InputError, MissingExtraError
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, Signature, default_input

MASKED = np.float32(-1e9)  # added to the attention score of a position that must not be seen
_FULLY_MASKED = np.float32(-1e30)  # so large that adding any score to it changes nothing


class Session(ABC):
    """One graph, opened by one runtime."""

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


class Packing(msgspec.Struct):
    """What is needed to make a packed graph's inputs. It is stored with the graph."""

    heads: int
    first_position: int = 0
    unnumbered_id: int | None = None  # a token that takes no position, as padding does in RoBERTa
    picked_id: int | None = None  # a classifier reads the last such token; without one, the first token
    decoder_start_id: int | None = None
    computes_padding: bool = True  # as far as the graph's writer knows


class PackedEngine(Engine):
    """A graph that takes the texts of a batch end to end, and indices that tell attention where each one lies."""

    skips_padding = True

    def __init__(self, session: Session, signature: Signature, packing: Packing) -> None:
        self.name, self.precision, self.signature = session.name, session.precision, signature
        self._session, self._packing = session, packing

    def run(self, batch: Arrays) -> Arrays:
        texts, longest = batch[TOKENS].shape
        outputs = self._run({name: values.reshape(-1) for name, values in batch.items()}, np.full(texts, longest))
        return {
            name: values.reshape(texts, longest, *values.shape[1:]) if name in self.signature.per_token else values
            for name, values in outputs.items()
        }

    def run_rows(self, rows: Sequence[Arrays]) -> list[Arrays]:
        lengths = np.array([len(row[TOKENS]) for row in rows])
        tokens = {
            name: np.concatenate([row[name] if name in row else default_input(name, row[TOKENS]) for row in rows])
            for name in self.signature.inputs
        }
        outputs = self._run(tokens, lengths)
        ends = np.cumsum(lengths).tolist()
        return [
            {
                name: values[start:end] if name in self.signature.per_token else values[index]
                for name, values in outputs.items()
            }
            for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
        ]

    def _run(self, tokens: Arrays, lengths: NDArray[Any]) -> Arrays:
        feed = _feed(tokens, lengths, self._packing, self._session.inputs)
        return self._session.run({name: feed[name] for name in self._session.inputs}, self.signature.outputs)


def _feed(tokens: Arrays, lengths: NDArray[Any], packing: Packing, wanted: Container[str]) -> Arrays:
    """The inputs that a packed graph may take. `PackedGraph` says what the indices and masks are."""
    ids = tokens[TOKENS]
    longest = int(lengths.max())
    starts = np.cumsum(lengths) - lengths
    columns = np.arange(longest)
    is_real = columns < lengths[:, None]
    text, place = np.nonzero(is_real)
    spread = np.where(is_real, starts[:, None] + columns, starts[:, None])
    is_seen = is_real & (tokens["attention_mask"][spread] != 0) if "attention_mask" in tokens else is_real
    feed = {
        "token_type_ids": np.zeros_like(ids),
        **tokens,
        "position_ids": place + packing.first_position,
        "spread": spread[:, None, :],
        "collect": (text[:, None] * packing.heads + np.arange(packing.heads)) * longest + place[:, None],
        "mask": _bias(is_seen)[:, None, None, :],
        "picked": starts,
        "columns": columns,
    }
    if "pair_mask" in wanted:
        # DeBERTa also hides a padded query from its keys, which makes it the mean of its whole row, padding included.
        is_pair = is_seen[:, :, None] & is_seen[:, None, :]
        masked = np.where(is_real, _FULLY_MASKED, _FULLY_MASKED + _FULLY_MASKED)
        feed["pair_mask"] = np.where(is_pair, np.float32(0), masked[:, None, :])[:, None]
        feed["kept"], feed["places"] = is_seen[text, place, None].astype(np.float32), text * longest + place
    if packing.unnumbered_id is not None:
        is_numbered = ids != packing.unnumbered_id
        counts = np.cumsum(is_numbered[spread], axis=1)[text, place]
        feed["position_ids"] = counts * is_numbered + packing.unnumbered_id
    if packing.picked_id is not None:
        last = np.where(is_real & (ids[spread] == packing.picked_id), columns, -1).max(axis=1)
        if last.min() < 0:
            raise InputError("Each text must end in the end-of-sequence token. Leave add_special_tokens on.")
        feed["picked"], feed["picked_mask"] = starts + last, _bias(columns <= last[:, None])[:, None, None, :]
    if packing.decoder_start_id is not None:
        feed["decoder_input_ids"] = np.where(place == 0, packing.decoder_start_id, np.roll(ids, 1))
        feed["causal_mask"] = _bias(columns <= columns[:, None])
    return feed


def _bias(is_seen: NDArray[Any]) -> NDArray[Any]:
    return np.where(is_seen, np.float32(0), MASKED)
