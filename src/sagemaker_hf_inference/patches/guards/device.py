"""On a GPU, check what a kernel would assert. A failed assertion breaks the process for every request in it.

These stand at torch's own functions, so that they also cover a script's calls, models and tables of any kind.
"""

import sys
from typing import Any

from sagemaker_hf_inference.engines.base import TOKENS
from sagemaker_hf_inference.engines.lookups import LookupRefusedError, PositionTable, position_table
from sagemaker_hf_inference.patches.registry import Scope, edits, wrap, wraps


@edits("torch", guard=True, scope=Scope.GPU)
def guard_kernels(torch: Any) -> None:
    """Refuses an index past an embedding table, or scores that cannot be sampled, before a GPU kernel asserts."""

    def embedding(original: Any, weight: Any, indices: Any, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and _can_read(torch, indices):
            _check_rows(torch, indices, range(len(weight)))
        return original(weight, indices, *arguments, **keywords)

    def multinomial(original: Any, input: Any, *arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling() and _can_read(torch, input) and not _can_be_sampled(input):
            raise LookupRefusedError(
                "No token is left to draw: its scores are all ruled out, or have overflowed. "
                "Loosen the parameters that ban or favour tokens."
            )
        return original(input, *arguments, **keywords)

    wrap(torch, "embedding", embedding)
    wrap(torch, "multinomial", multinomial)
    for name in ("embedding", "multinomial"):
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")  # TorchScript goes by identity


@wraps("transformers.modeling_utils:PreTrainedModel.__call__", guard=True, scope=Scope.GPU)
def check_positions(call: Any, model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Refuses positions past a model's table of them, which some models index without `torch.embedding`."""
    torch = sys.modules["torch"]
    if not (torch.compiler.is_compiling() or model.config.sub_configs) and (table := position_table(model)):
        ids: Any = keywords.get(TOKENS, arguments[0] if arguments and model.main_input_name == TOKENS else None)
        if (positions := keywords.get("position_ids")) is not None:
            if _can_read(torch, positions):
                _check_rows(torch, positions, table.ids)
        elif _can_read(torch, ids) and ids.ndim == 2 and not ids.is_floating_point():
            _check_length(ids, table)
    return call(model, *arguments, **keywords)


def _can_be_sampled(scores: Any) -> bool:
    """Whether each row is finite, never negative, and not all zeros, as `torch.multinomial` asserts."""
    return bool(((scores.amin(-1) >= 0) & (scores.amax(-1) > 0) & scores.isfinite().all(-1)).all())


def _check_rows(torch: Any, indices: Any, rows: range) -> None:
    for index in torch.stack(indices.aminmax()).tolist():
        if index not in rows:
            raise LookupRefusedError(
                f"index out of range: the model has a table of {len(rows)} rows, and the input asks for row {index}. "
                "Shorten the input, or check its ids against the model's."
            )


def _check_length(ids: Any, table: PositionTable) -> None:
    if ids.shape[-1] <= table.positions:
        return
    length = ids.shape[-1] if table.pad_id is None else int((ids != table.pad_id).sum(-1).max())
    if length > table.positions:
        raise LookupRefusedError(
            f"The text has {length} tokens, and the model reads {table.positions}. "
            "Shorten it, or tokenize with truncation=True."
        )


def _can_read(torch: Any, tensor: Any) -> bool:
    """Whether a tensor has values now, and reading them would not end up in a trace or break a capture."""
    is_real = torch.is_tensor(tensor) and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_real or tensor.is_meta or torch.jit.is_tracing() or not tensor.numel():
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
