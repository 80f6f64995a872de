"""`ts.torch_handler.base_handler`, where TorchServe is not installed."""

import importlib
import json
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError


class BaseHandler:
    model: Any = None
    mapping: Any = None
    device: Any = None
    context: Any = None
    manifest: Any = None
    initialized = explain = False

    def initialize(self, context: Any) -> None:
        """Loads the archive's serialized file: TorchScript, or the weights for the class in its model file."""
        import torch

        self.manifest, self.model_yaml_config = context.manifest, context.model_yaml_config
        folder = Path(context.system_properties["model_dir"])
        gpu = context.system_properties["gpu_id"]
        self.map_location = "cuda" if gpu is not None and torch.cuda.is_available() else "cpu"
        self.device = torch.device(f"cuda:{gpu}" if self.map_location == "cuda" else "cpu")
        about = self.manifest["model"]
        if not about.get("serializedFile"):
            raise StartupError(
                "The archive names no weights for BaseHandler to load. Make it again with --serialized-file, "
                "or load the model in your handler's own initialize."
            )
        self.model_pt_path = str(folder / about["serializedFile"])
        if source := about.get("modelFile"):
            self.model = _model_class(source)().to(self.device)
            self.model.load_state_dict(torch.load(self.model_pt_path, self.device, weights_only=True))
        else:
            self.model = torch.jit.load(self.model_pt_path, self.device)
        self.model.eval()
        if (names := folder / "index_to_name.json").exists():
            self.mapping = json.loads(names.read_text())
        self.initialized = True

    def preprocess(self, data: Any) -> Any:
        import torch

        return torch.as_tensor([item.get("data") or item.get("body") for item in data], device=self.device)

    def inference(self, data: Any, *arguments: Any, **keywords: Any) -> Any:
        import torch

        with torch.no_grad():
            return self.model(data.to(self.device), *arguments, **keywords)

    def postprocess(self, data: Any) -> Any:
        return data.tolist()

    def handle(self, data: Any, context: Any) -> Any:
        self.context = context
        return self.postprocess(self.inference(self.preprocess(data)))


def _model_class(model_file: str) -> Any:
    module = importlib.import_module(Path(model_file).stem)
    classes = [one for one in vars(module).values() if isinstance(one, type) and one.__module__ == module.__name__]
    if len(classes) != 1:
        names = ", ".join(one.__name__ for one in classes) or "none"
        raise StartupError(
            f"{model_file} must define exactly one class, the model's, and has {names}. "
            "Import any others from a file that is given with --extra-files."
        )
    return classes[0]
