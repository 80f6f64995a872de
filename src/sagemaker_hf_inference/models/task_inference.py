"""Tell a model's task from the files in its folder."""

import re
from pathlib import Path

from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.models.files import read_settings
from sagemaker_hf_inference.models.sentence_layout import CROSS_ENCODER, Layout, has_pooling_in_graph

TASKS_BEYOND_TRANSFORMERS = ("sentence-embeddings", "sentence-similarity", "text-ranking", "text-to-image")
# Those whose requests share compiled forward passes. The front sizes a pool by this, before any worker can say.
COMPILED_TASKS = (
    *("text-classification", "zero-shot-classification", "token-classification", "question-answering", "fill-mask"),
    *("feature-extraction", "sentence-embeddings", "sentence-similarity", "text-ranking"),
    *("image-classification", "image-feature-extraction"),
)

SETFIT_HEAD, SETFIT_CONFIG = "model_head.pkl", "config_setfit.json"

_ALIASES = {
    "sentiment-analysis": "text-classification",
    "ner": "token-classification",
    "vqa": "visual-question-answering",
    "text-to-speech": "text-to-audio",
    "sentence-ranking": "text-ranking",
}

# The end of an architecture's name, and its task. The first match counts.
_ARCHITECTURES = (
    (r"TapasForQuestionAnswering", "table-question-answering"),
    (r"(Vilt|Blip)ForQuestionAnswering", "visual-question-answering"),
    (r"ForQuestionAnswering(Simple)?", "question-answering"),
    (r"ForTokenClassification", "token-classification"),
    (r"(Wav2Vec2\w*|Hubert|WavLM|Data2VecAudio|SEWD?|UniSpeech\w*)ForSequenceClassification", "audio-classification"),
    (r"ForSequenceClassification", "text-classification"),
    (r"ForMaskedLM", "fill-mask"),
    (r"ForCausalLM|LMHeadModel(?<!T5WithLMHeadModel)", "text-generation"),
    (r"(Whisper|Speech2Text|Moonshine)ForConditionalGeneration", "automatic-speech-recognition"),
    (r"ForCTC|ForSpeechToText|SpeechEncoderDecoderModel", "automatic-speech-recognition"),
    (r"VisionEncoderDecoderModel|(Blip2?|Pix2Struct)ForConditionalGeneration", "image-to-text"),
    (r"Musicgen\w*ForConditionalGeneration|VitsModel|BarkModel|ForTextToSpeech", "text-to-audio"),
    (r"ForConditionalGeneration|MTModel|EncoderDecoderModel|T5WithLMHeadModel", "text2text-generation"),
    (r"ForImageClassification(WithTeacher)?", "image-classification"),
    (r"(OwlViT|Owlv2|GroundingDino)ForObjectDetection", "zero-shot-object-detection"),
    (r"ForObjectDetection", "object-detection"),
    (r"For(Semantic|Instance|Universal)?Segmentation", "image-segmentation"),
    (r"ForDepthEstimation", "depth-estimation"),
    (r"ForAudioClassification", "audio-classification"),
    (r"ForVideoClassification", "video-classification"),
    (r"ForImageSuperResolution", "image-to-image"),
    (r"ForKeypointMatching", "keypoint-matching"),
    (r"(CLIP|Siglip2?)Model", "zero-shot-image-classification"),
    (r"ClapModel", "zero-shot-audio-classification"),
    (r"Sam(2|HQ)?Model", "mask-generation"),
)


def canonical(task: str) -> str:
    return _ALIASES.get(task, task)


def infer_task(folder: Path, *, by_architecture_alone: bool = False, architecture_index: int = 0) -> str:
    if (folder / "model_index.json").is_file():
        return "text-to-image"
    _require_model(folder)
    config = read_settings(folder / "config.json")
    architecture = (config.get("architectures") or [""])[architecture_index]
    if is_setfit(folder) and not by_architecture_alone:
        return "text-classification"
    if Layout(folder).kind == CROSS_ENCODER and not by_architecture_alone:
        has_labels = architecture.endswith("ForSequenceClassification") and len(config.get("id2label", [0, 1])) > 1
        return "text-classification" if has_labels else "text-ranking"
    task = next((task for ending, task in _ARCHITECTURES if re.search(f"({ending})$", architecture)), None)
    has_pooling = (folder / "modules.json").is_file() or has_pooling_in_graph(folder)
    if task != "text-classification" and has_pooling and not by_architecture_alone:
        return "sentence-embeddings"
    if task == "text2text-generation" and "vision_config" in config:
        return "image-text-to-text"
    if task := task or _model_card_task(folder) or next(iter(config.get("custom_pipelines", ())), None):
        return canonical(task)
    if architecture.endswith("Model"):
        return "image-feature-extraction" if "num_channels" in config else "feature-extraction"
    raise StartupError(
        f"The task cannot be told from the architecture in {folder / 'config.json'} ({architecture or 'none given'}). "
        "Name it with --task or HF_TASK, for example text-classification."
    )


def is_setfit(folder: Path) -> bool:
    return (folder / SETFIT_HEAD).exists() or (folder / SETFIT_CONFIG).exists()


def _require_model(folder: Path) -> None:
    if (folder / "config.json").is_file() or (folder / "modules.json").is_file():
        return
    found = ", ".join(sorted(entry.name for entry in folder.iterdir())[:10]) or "nothing"
    configs = [*folder.glob("*/config.json"), *folder.glob("*/adapter_config.json")]
    if configs:
        advice = f"Serve one of the models below it, such as {max(file.parent.name for file in configs)}"
    else:
        advice = "Save the model there with save_pretrained"
    raise StartupError(
        f"{folder} has no config.json (it has {found}). {advice}, "
        "or load it yourself with a load_fn in code/inference.py."
    )


def _model_card_task(folder: Path) -> str | None:
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.is_file() else ""
    front_matter = re.match(r"---\n(.*?)\n---", text, re.DOTALL)
    tag = front_matter and re.search(r"^pipeline_tag:\s*[\"']?([\w-]+)", front_matter[1], re.MULTILINE)
    return tag[1] if tag else None
