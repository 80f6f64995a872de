"""Make the modules that scripts for AWS's toolkit import, without shipping a package of that name."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_INCUMBENT = "sagemaker_huggingface_inference_toolkit"


def install() -> None:
    for name in ("content_types", "decoder_encoder", "transformers_utils"):
        _alias(_INCUMBENT, name, name)
    if "mms" not in sys.modules and importlib.util.find_spec("mms") is None:
        _alias("mms", "service", "mms_service")


def _alias(package_name: str, name: str, ours: str) -> None:
    if package_name not in sys.modules:
        sys.modules[package_name] = importlib.util.module_from_spec(ModuleSpec(package_name, None, is_package=True))
    module: ModuleType = importlib.import_module(f"{__name__}.{ours}")
    sys.modules[f"{package_name}.{name}"] = module
    setattr(sys.modules[package_name], name, module)
