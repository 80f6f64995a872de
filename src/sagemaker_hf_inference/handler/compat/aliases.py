"""Make the modules that scripts for other servers import, without shipping packages of those names."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_INCUMBENT = "sagemaker_huggingface_inference_toolkit"
_WHERE_NOT_INSTALLED = {
    "mms": {"service": ".mms_service"},
    "ts": {"torch_handler.base_handler": ".ts_base_handler", "context": "..context", "utils.util": ".mms_service"},
}


def install() -> None:
    for name in ("content_types", "decoder_encoder", "transformers_utils"):
        _register(f"{_INCUMBENT}.{name}", importlib.import_module(f".{name}", __package__))
    for package, modules in _WHERE_NOT_INSTALLED.items():
        if package not in sys.modules and importlib.util.find_spec(package) is None:
            for name, ours in modules.items():
                _register(f"{package}.{name}", importlib.import_module(ours, __package__))


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            _register(parent, importlib.util.module_from_spec(ModuleSpec(parent, None, is_package=True)))
        setattr(sys.modules[parent], child, module)
