"""On a GPU, check what a kernel would assert. A failed assertion breaks the process for every request in it.

These stand at torch's own functions, so that they also cover a script's calls, models and tables of any kind.
"""

import functools
from collections.abc import Callable
from typing import Any

from sagemaker_hf_inference.engines.base import TOKENS
from sagemaker_hf_inference.engines.lookups import LookupRefusedError, PositionTable, position_table
from sagemaker_hf_inference.patches.model_calls import wrap_model_calls


def guard_torch(torch: Any) -> None:
    def check_lookup(weight: Any, indices: Any, *_: Any, **__: Any) -> None:
        if _can_read(torch, indices):
            _check_rows(torch, indices, range(len(weight)))

    def check_draw(input: Any, *_: Any, **__: Any) -> None:
        if _can_read(torch, input) and not _can_be_sampled(input):
            raise LookupRefusedError(
                "No token is left to draw: its scores are all ruled out, or have overflowed. "
                "Loosen the parameters that ban or favour tokens."
            )

    _check_before(torch, "embedding", check_lookup)
    _check_before(torch, "multinomial", check_draw)


def guard_models(module: Any) -> None:
    """Check positions when a model is called, as some gather from their table of positions, or index it."""
    import torch

    def checked_call(model: Any, run: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        if not (torch.compiler.is_compiling() or model.config.sub_configs) and (table := position_table(model)):
            ids: Any = keywords.get(TOKENS, arguments[0] if arguments and model.main_input_name == TOKENS else None)
            if (positions := keywords.get("position_ids")) is not None:
                if _can_read(torch, positions):
                    _check_rows(torch, positions, table.ids)
            elif _can_read(torch, ids) and ids.ndim == 2 and not ids.is_floating_point():
                _check_length(ids, table)
        return run(*arguments, **keywords)

    wrap_model_calls(module, checked_call)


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


def _check_before(torch: Any, name: str, check: Callable[..., None]) -> None:
    original = getattr(torch, name)

    @functools.wraps(original, assigned=("__name__", "__doc__"))
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            check(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(torch, name, checked)
    torch.jit._builtins._register_builtin(checked, f"aten::{name}")  # TorchScript knows its operators by identity


def _can_read(torch: Any, tensor: Any) -> bool:
    """Whether a tensor has values now, and reading them would not end up in a trace or break a capture."""
    is_real = torch.is_tensor(tensor) and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if not is_real or tensor.is_meta or torch.jit.is_tracing() or not tensor.numel():
        return False
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return not (is_captured or torch._C._functorch.is_functorch_wrapped_tensor(tensor))
