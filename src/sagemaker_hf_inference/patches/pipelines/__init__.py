"""Make the installed transformers do what scripts and requests written for the 4 series expect of it."""

from typing import Any

from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.patches.pipelines import lengths, older, sounds, videos, vision, vocabularies, without_torch
from sagemaker_hf_inference.patches.registry import after_import


def _patch_pipelines(pipelines: Any) -> None:
    if is_transformers_before(5):
        without_torch.allow_pipelines(pipelines)
    else:
        from sagemaker_hf_inference.patches.pipelines import dropped, spellings

        dropped.restore(pipelines)
        spellings.restore(pipelines)
        videos.keep_first_frames(pipelines)
    if not is_transformers_before(4, 28):  # which have no such default, and refuse both lengths at once
        lengths.honour_max_length(pipelines)
    sounds.allow_any_rate(pipelines)


def install() -> None:
    after_import("transformers.configuration_utils", older.supply_config)
    after_import("transformers.generation.configuration_utils", older.supply_generation_config)
    after_import("transformers.modeling_utils", older.supply_model)
    after_import("transformers.tokenization_utils_base", older.supply_tokenizer)
    after_import("torchvision.extension", vision.allow_import)
    after_import("torchvision.ops.boxes", vision.supply_nms)
    after_import("transformers.models.auto.image_processing_auto", vision.prefer_pillow)
    after_import("transformers.video_processing_utils", videos.decode_videos_with_av)
    after_import("transformers.tokenization_utils_base", vocabularies.restore)
    after_import("transformers.pipelines", _patch_pipelines)
    after_import("transformers.modeling_tf_pytorch_utils", without_torch.allow_safetensors)
