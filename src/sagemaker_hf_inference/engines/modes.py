"""Whether torch, in this thread, computes plainly. An engine runs outside torch, so no mode would reach it."""

import functools
from concurrent.futures import ThreadPoolExecutor

import torch

REASON = "the call is under autocast, tracing or another mode of torch's"


def is_plain() -> bool:
    """Whether no mode is on, other than `no_grad`, `inference_mode` and a default device.

    Autocast, tracing, `torch.func` and dispatch modes all work by changing the thread's dispatch keys. So those are
    compared with a new thread's, and a mode of a later release is seen too.
    """
    try:
        function_modes = torch.overrides._get_current_function_mode_stack()
        return (
            _dispatch_keys() in _plain_dispatch_keys()
            and all(type(mode).__module__ == "torch.utils._device" for mode in function_modes)
            and torch.autograd.forward_ad._current_level < 0
            and not (torch.is_grad_enabled() and _has_saved_tensor_hooks())
        )
    except AttributeError:  # in a release that keeps these elsewhere
        return False


def _dispatch_keys() -> tuple[int, int]:
    return torch._C._dispatch_tls_local_include_set().raw_repr(), torch._C._dispatch_tls_local_exclude_set().raw_repr()


@functools.cache
def _plain_dispatch_keys() -> list[tuple[int, int]]:
    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(read).result() for read in (_dispatch_keys, torch.inference_mode()(_dispatch_keys))]


def _has_saved_tensor_hooks() -> bool:
    """As under gradient checkpointing. torch tells it only by refusing to disable them."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True
