"""Text to image, through diffusers."""

import inspect
import re
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from sagemaker_hf_inference.core.errors import MissingExtraError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.schemas import TEXTS, TaskSchema, one_or_many
from sagemaker_hf_inference.engines import devices, select
from sagemaker_hf_inference.engines.backends.eager import gpu_has_bf16
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.tasks import caller
from sagemaker_hf_inference.tasks.base import Call, Prediction, Task, each_input
from sagemaker_hf_inference.tasks.kinds import SEED, for_callers, list_of, number, pair, text, where, whole
from sagemaker_hf_inference.tasks.parameters import Fields, check_parameters, each, fields_of, struct
from sagemaker_hf_inference.tasks.spec import Source, TaskSpec
from sagemaker_hf_inference.tasks.text.long_texts import exceeds

_DEFAULT_SIDE = 512  # of an image whose size is left to the model
_SIDES = pair(whole(0, 2**14), whole(0, 2**14))
_PARAMETERS = struct(
    **each("width height num_images_per_prompt", whole()),
    **each("num_inference_steps max_sequence_length", whole(1, 1000)),
    **each("prompt_2 prompt_3", text()),
    **each("negative_prompt negative_prompt_2 negative_prompt_3", text() | list_of(text(), 1)),
    **each("original_size target_size crops_coords_top_left", _SIDES),
    **each("negative_original_size negative_target_size negative_crops_coords_top_left", _SIDES),
    **each("cross_attention_kwargs joint_attention_kwargs", struct(scale=number(-100, 100))),
    timesteps=list_of(whole(0, 999), 1000, 1),
    sigmas=list_of(number(), 1000, 1),
    clip_skip=whole(0, 10),
    output_type=for_callers(Literal["pil"]),
    return_dict=for_callers(where(bool, bool, "true")),
)


class DiffusionModel:
    """The `model` that hooks get. As in AWS's toolkit, a call gives an image, and `.pipeline` is diffusers' own."""

    def __init__(self, folder: Path, options: EngineOptions) -> None:
        on_cpu = not options.has_gpu
        select.entry_for(select.Kind.DIFFUSION, options.choice, on_cpu=on_cpu)
        if not find_spec("diffusers"):
            raise MissingExtraError("text-to-image", "diffusers")
        import diffusers
        import torch

        asked = options.choice.precision or ("fp32" if on_cpu else "half")
        is_half = select.usable_precision(asked, on_cpu=on_cpu) == "half"
        dtype = torch.float32 if not is_half else torch.bfloat16 if on_cpu or gpu_has_bf16() else torch.float16
        load = partial(diffusers.DiffusionPipeline.from_pretrained, folder, torch_dtype=dtype)
        if devices.needs_device_map(folder, options):
            self.pipeline = load(device_map="balanced")
            devices.require_all_on_gpus(self.pipeline)
        else:
            self.pipeline = load().to("cpu" if on_cpu else "cuda:0")
        self.pipeline.set_progress_bar_config(disable=True)

    @cached_property
    def known_parameters(self) -> Fields:
        """The parameters that this pipeline has. Its own switches and scales may take any small number."""
        named = inspect.signature(self.pipeline.__call__).parameters
        scalars = [name for name, one in named.items() if re.search(r"\b(bool|int|float)\b", str(one.annotation))]
        own = {name: bool | number(-1000, 1000) for name in scalars if "Callable" not in str(named[name].annotation)}
        usual = {name: one.kind for name, one in fields_of(_PARAMETERS).items() if name in named}
        return fields_of(struct(**own | usual | {"seed": SEED}))

    def __call__(self, prompt: Any, seed: int | None = None, **parameters: Any) -> Any:
        import torch

        if current := caller.current:  # a predict_fn may have handed on a request's parameters
            check_parameters({"seed": seed, **parameters}, self.known_parameters, current.names, all_values=False)
            _spend_pictures(len(prompt) if isinstance(prompt, list) else 1, parameters, current.budget)
        if seed is not None:
            parameters["generator"] = torch.Generator().manual_seed(seed)
        images = self.pipeline(prompt, **parameters).images
        return images[0] if len(images) == 1 else images


class TextToImage(Task):
    csv_fields = ()

    def prepare(self, options: EngineOptions) -> None:
        """The whole pipeline was loaded at the chosen precision, so its text encoder gets no engine."""

    def estimate(self, call: Call, budget: Budget) -> None:
        prompts = each_input(call.inputs)
        _spend_pictures(len(prompts), call.parameters, budget)
        for prompt in prompts:
            Limit.TEXT_LENGTH.check(len(self.text(prompt)), self.settings)

    def answer(self, call: Call) -> Prediction:
        parameters = {name: value for name, value in call.parameters.items() if value is not None}
        prompts = each_input(call.inputs)
        images = [self.call_model(prompt, parameters) for prompt in prompts]
        truncated = [place for place, prompt in enumerate(prompts) if self._is_long(prompt, parameters)]
        return Prediction(images if isinstance(call.inputs, list) else images[0], truncated)

    def _is_long(self, prompt: str, parameters: dict[str, Any]) -> bool:
        """Whether diffusers truncates a prompt. A pipeline with several text encoders names the longest's limit."""
        pipeline = self.model.pipeline
        if (tokenizer := getattr(pipeline, "tokenizer", None)) is None:
            return False
        named = inspect.signature(pipeline.__call__).parameters.get("max_sequence_length")
        limit = parameters.get("max_sequence_length") or (named and named.default) or tokenizer.model_max_length
        return exceeds(prompt, limit, tokenizer, self.settings)


def _spend_pictures(prompts: int, parameters: dict[str, Any], budget: Budget) -> None:
    each = parameters.get("num_images_per_prompt") or 1
    pixels = (parameters.get("width") or _DEFAULT_SIDE) * (parameters.get("height") or _DEFAULT_SIDE)
    Limit.BEAMS.check(each, budget.settings)
    Limit.PIXELS.check(pixels if {"width", "height"} & parameters.keys() else 0, budget.settings)
    budget.spend(Limit.SEQUENCES, prompts * each)
    budget.spend(Limit.GENERATED_PIXELS, prompts * each * pixels)


def _load(source: Source) -> Task:
    model = DiffusionModel(source.folder, source.options)
    return TextToImage(source.task, model, source.settings, model.known_parameters)


TEXT_TO_IMAGE = TaskSpec(
    "text-to-image",
    TaskSchema(TEXTS, one_or_many(bytes, 2), "A red kite over a harbour", file_type="image/png"),
    parameters=_PARAMETERS,
    load=_load,
)
