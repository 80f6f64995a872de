"""Lets scripts that were written for other servers run unchanged."""

import importlib
import importlib.util
import sys

from sagemaker_hf_inference.patches.worker import provide_module

_TOOLKIT = "sagemaker_huggingface_inference_toolkit"
# The modules that scripts import, and ours that stand for them. We ship no packages of those names.
_WHERE_NOT_INSTALLED = {
    "mms": {"service": ".torchserve"},
    "ts": {"torch_handler.base_handler": ".torchserve", "context": "..context", "utils.util": ".torchserve"},
}


def provide_modules() -> None:
    for name in ("content_types", "decoder_encoder", "transformers_utils"):
        provide_module(f"{_TOOLKIT}.{name}", importlib.import_module(".toolkit", __name__))
    for package, modules in _WHERE_NOT_INSTALLED.items():
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            for name, ours in modules.items():
                provide_module(f"{package}.{name}", importlib.import_module(ours, __name__))
