"""Which of our tasks serves a pipeline."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.libraries import is_transformers_before
from sagemaker_hf_inference.core.messages import Sharing
from sagemaker_hf_inference.core.settings import Settings
from sagemaker_hf_inference.engines import select
from sagemaker_hf_inference.engines.options import EngineOptions
from sagemaker_hf_inference.models.adapter import Adapter
from sagemaker_hf_inference.models.files import newest_saved_model
from sagemaker_hf_inference.models.sentence_layout import Layout
from sagemaker_hf_inference.models.task_inference import canonical, infer_task
from sagemaker_hf_inference.patches.engines.discovery import models_within
from sagemaker_hf_inference.tasks import on_neuron, spreading
from sagemaker_hf_inference.tasks.base import Task, holds_foreign_model
from sagemaker_hf_inference.tasks.exported import exported_pipeline, open_saved_model, runs_on_neuron
from sagemaker_hf_inference.tasks.generation.base import Generation
from sagemaker_hf_inference.tasks.media import base as media
from sagemaker_hf_inference.tasks.media import batched as batched_media
from sagemaker_hf_inference.tasks.media import diffusion, sound, text_to_audio, video, vision
from sagemaker_hf_inference.tasks.merging import open_adapter
from sagemaker_hf_inference.tasks.parameters.lookup import kinds_of
from sagemaker_hf_inference.tasks.pipelines import load_pipeline, preprocessors_for, require_own_code
from sagemaker_hf_inference.tasks.text import classification, tables, tokens
from sagemaker_hf_inference.tasks.text.sentence_library import load_in_library
from sagemaker_hf_inference.tasks.text.sentence_models import PIPELINES, sentence_task
from sagemaker_hf_inference.tasks.text.token_ids import TokenIds

# By the name of a pipeline's class, less "Pipeline". These take over the forward pass of a stock pipeline.
_BATCHED: dict[str, type[Task]] = {
    "TextClassification": classification.TextClassification,
    "ZeroShotClassification": classification.ZeroShotClassification,
    "TokenClassification": tokens.TokenClassification,
    "QuestionAnswering": tokens.QuestionAnswering,
    "FillMask": tokens.FillMask,
    "FeatureExtraction": tokens.FeatureExtraction,
    "ImageClassification": vision.ImageEncoder,
    "ImageFeatureExtraction": vision.ImageEncoder,
    "ZeroShotImageClassification": batched_media.ZeroShotImages,
    "ZeroShotAudioClassification": batched_media.ZeroShotSounds,
    "AudioClassification": batched_media.AudioClassification,
}
# The others call parts of their pipeline that were different in the first releases of transformers 4.
_ON_ANY_RELEASE = ("TextClassification", "ZeroShotClassification", "FillMask", "FeatureExtraction")
_ON_IMAGES = (
    "ImageClassification ImageFeatureExtraction ZeroShotImageClassification ObjectDetection ZeroShotObjectDetection "
    "ImageSegmentation MaskGeneration DepthEstimation KeypointMatching ImageToImage ImageToText ImageTextToText "
    "VisualQuestionAnswering DocumentQuestionAnswering"
)
# These only call the pipeline, so they also serve a user's subclass, which may compute anything.
_CALLED: dict[str, type[Task]] = {
    **dict.fromkeys(["TextGeneration", "Text2TextGeneration"], Generation),
    **dict.fromkeys(_ON_IMAGES.split(), media.ImageTask),
    **dict.fromkeys(["AudioClassification", "ZeroShotAudioClassification"], sound.AudioTask),
    **dict.fromkeys(["AnyToAny", "Decision"], media.MediaTask),
    "AutomaticSpeechRecognition": sound.SpeechRecognition,
    "VideoClassification": video.VideoTask,
    "TextToAudio": text_to_audio.TextToAudio,
    "TableQuestionAnswering": tables.TableQuestions,
}


def load_default(folder: Path, settings: Settings, options: EngineOptions, *, is_from_hub: bool) -> Task:
    unmerged = None
    if adapter := Adapter.of(folder):
        folder, unmerged = open_adapter(adapter, settings, options)
        options = replace(options, folder=folder)
        if unmerged is not None:
            options = _for_unmerged(unmerged, folder, options)
    is_on_neuron = runs_on_neuron(folder, options)
    if (saved := newest_saved_model(folder)) and not any(folder.glob("tokenizer*.json")) and not is_on_neuron:
        ids_only = TokenIds("token-ids", open_saved_model(saved, None, options), settings)
        ids_only.prepare(options)
        return ids_only
    name = canonical(settings.task) if settings.task else infer_task(folder)
    if is_on_neuron:
        on_neuron.require_support(name, Layout(folder).encoder_folder)
    if name == "text-to-image":
        return diffusion.TextToImage(name, diffusion.DiffusionModel(folder, options), settings)
    may_unpickle = settings.trust_remote_code or not is_from_hub
    task_class, layout = sentence_task(name, folder, may_unpickle=may_unpickle) or (None, None)
    if task_class and layout and (obstacle := layout.obstacle()):
        if is_on_neuron:
            raise on_neuron.refusal(f"This sentence-transformers model, as {obstacle},")
        # The library puts an adapter on its base by itself.
        model = load_in_library(Layout(adapter.folder) if adapter and unmerged else layout, settings, options)
        for encoder in models_within(model):
            require_own_code(encoder, layout.encoder_folder, settings)
    else:
        kind = PIPELINES[layout.kind] if layout else name
        model = _pipeline(kind, Layout(folder).encoder_folder, settings, options, unmerged)
        task_class = task_class or _task_class(model)
    task = task_class(name, model, settings)
    task.prepare(options)
    return task


def _for_unmerged(model: Any, folder: Path, options: EngineOptions) -> EngineOptions:
    """Keep generation on torch, and its calls apart, as peft changes the model during each. An encoder is traced."""
    if runs_on_neuron(folder, options):
        raise on_neuron.refusal("An adapter that cannot be merged")
    if not model.can_generate():
        return options
    if not select.allows(options.choice, "torch") or options.choice.precision == "int8":
        raise StartupError("This adapter cannot be merged, so it needs torch. Leave out --engine and --precision.")
    return replace(options, choice=replace(options.choice, engine="torch"), sharing=Sharing.ALONE)


def _pipeline(task: str, folder: Path, settings: Settings, options: EngineOptions, loaded: Any) -> Any:
    device = 0 if spreading.uses_gpu(options) else -1
    if loaded is not None:
        is_placed = getattr(loaded, "hf_device_map", None) or getattr(loaded, "is_quantized", False)
        parts = preprocessors_for(task, folder, settings)
        return load_pipeline(task, folder, settings, model=loaded, device=None if is_placed else device, **parts)
    if exported := exported_pipeline(task, folder, settings, options):
        return exported
    if spreading.must_spread(folder, options):
        pipeline = load_pipeline(task, folder, settings, device_map="auto")
        spreading.require_all_on_gpus(pipeline.model)
        return pipeline
    return load_pipeline(task, folder, settings, on_tensorflow=select.wants_tensorflow(options.choice), device=device)


def for_own_model(model: Any, settings: Settings, options: EngineOptions, *, predicts: bool) -> Task:
    """The task for what a load_fn returned; without `predicts` it only holds the model for the user's hook."""
    task_class = _task_class(model, may_batch=predicts)
    name = canonical(model.task) if task_class is not Task else None
    task = task_class(name, model, settings, is_ours=False)
    task.prepare(replace(options, from_load_fn=True))
    return task


def _task_class(pipeline: Any, *, may_batch: bool = True) -> type[Task]:
    names = kinds_of(pipeline)
    may_batch = may_batch and not holds_foreign_model(pipeline)
    if names[0] and names[0] not in _ON_ANY_RELEASE and is_transformers_before(4, 28):
        may_batch = False
    if may_batch and names[0] in _BATCHED:
        return _BATCHED[names[0]]
    if may_batch and names[0] == "AutomaticSpeechRecognition" and pipeline.type.startswith("ctc"):
        return batched_media.CtcRecognition
    return next((_CALLED[name] for name in names if name in _CALLED), Task)
