"""Engines that were made elsewhere and are served as they are, with no original to check them against."""

from pathlib import Path
from typing import Any

from msgspec.structs import replace

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.engines.backends.onnx import PaddedEngine, Session
from sagemaker_hf_inference.engines.base import TOKENS, Arrays, Engine, signature_for
from sagemaker_hf_inference.engines.checking.probing import probe

KNOWN_INPUTS = {TOKENS, "attention_mask", "token_type_ids", "pixel_values"}


def onnx_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))


def find_onnx(folder: Path) -> Path:
    """The graph to serve, of a folder that has at least one."""
    graphs = onnx_files(folder)
    usual = [graph for graph in graphs if graph.name == "model.onnx"]
    if len(graphs) > 1 and not usual:
        names = ", ".join(graph.name for graph in graphs)
        raise StartupError(f"{folder} has several ONNX models ({names}). Name the one to serve model.onnx.")
    return (usual or graphs)[0]


def open_onnx(runtime: type[Session], graph: Path, config: Any, samples: list[Arrays], threads: int) -> Engine:
    session = runtime(graph, "fp32", threads)
    if unknown := session.inputs.keys() - KNOWN_INPUTS:
        raise StartupError(
            f"{graph} takes {', '.join(sorted(unknown))}, which no tokenizer gives. Export it with the usual "
            f"inputs ({', '.join(sorted(KNOWN_INPUTS))}), or run it in your own load_fn and predict_fn."
        )
    return probed(PaddedEngine(session, signature_for(list(session.inputs), session.outputs, config)), config, samples)


def probed(engine: Engine, config: Any, samples: list[Arrays]) -> Engine:
    """The engine with its signature filled in. Outputs that lack the usual names get them by position."""
    probe(engine, samples)
    head = (config.architectures or [""])[0].partition("For")[2]
    usual = {"": ["last_hidden_state"], "QuestionAnswering": ["start_logits", "end_logits"]}.get(head, ["logits"])
    is_named = set(usual) <= set(engine.signature.outputs) or "last_hidden_state" in engine.signature.outputs
    return engine if is_named else _Renamed(engine, usual)


class _Renamed(Engine):
    """An engine whose first outputs go by other names."""

    def __init__(self, engine: Engine, names: list[str]) -> None:
        self._engine = engine
        self._old_names = dict(zip(names, engine.signature.outputs, strict=False))
        self.name, self.precision = engine.name, engine.precision
        self.max_rows, self.max_tokens = engine.max_rows, engine.max_tokens
        per_token = [name for name, old in self._old_names.items() if old in engine.signature.per_token]
        self.signature = replace(engine.signature, outputs=list(self._old_names), per_token=per_token)

    def run(self, batch: Arrays) -> Arrays:
        outputs = self._engine.run(batch)
        return {name: outputs[old] for name, old in self._old_names.items()}
