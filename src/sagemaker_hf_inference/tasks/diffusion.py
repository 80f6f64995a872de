"""Text to image, through diffusers."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.codecs.csv_reader import Fields
from sagemaker_hf_inference.engines.choice import usable_precision
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.errors import InferenceError, MissingExtraError, StartupError
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, check_count


class Painter:
    """The `model` that hooks get. As in AWS's toolkit, a call gives an image, and `.pipeline` is diffusers' own."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        gpu = options.gpu
        if options.engine not in (None, "auto", "torch") or options.precision == "int8":
            raise StartupError("text-to-image runs on torch, at fp32 or half. Leave out --engine and --precision.")
        if not find_spec("diffusers"):
            raise MissingExtraError("text-to-image", "diffusers")
        import diffusers
        import torch

        dtype = torch.float32
        if usable_precision(options.precision or ("fp32" if gpu is None else "half"), on_cpu=gpu is None) == "half":
            has_bf16 = gpu is None or torch.cuda.is_bf16_supported(including_emulation=False)
            dtype = torch.bfloat16 if has_bf16 else torch.float16
        self.pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype)
        self.pipeline.to("cpu" if gpu is None else f"cuda:{gpu}").set_progress_bar_config(disable=True)

    def __call__(self, prompt: Any, seed: int | None = None, **parameters: Any) -> Any:
        import torch

        if seed is not None:
            parameters["generator"] = torch.Generator().manual_seed(seed)
        images = self.pipeline(prompt, **parameters).images
        return images[0] if len(images) == 1 else images


class TextToImage(Task):
    csv_fields: Sequence[Fields] = ()

    def answer(self, call: Call) -> Prediction:
        parameters = call.parameters
        for name in ("width", "height", "num_inference_steps", "num_images_per_prompt"):
            check_count(parameters, name)
        check_count(parameters, "seed", lowest=0, highest=2**64 - 1)
        if (parameters.get("width") or 1) * (parameters.get("height") or 1) > self.settings.max_image_pixels:
            raise InferenceError("The image would have more pixels than SAGEMAKER_HF_MAX_IMAGE_PIXELS allows.", 413)
        if isinstance(call.inputs, list):
            return Prediction([self.model(self.text(prompt), **parameters) for prompt in call.inputs])
        return Prediction(self.model(self.text(call.inputs), **parameters))
