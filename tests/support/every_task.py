"""A tiny model with random weights for each kind of task, and a request that it answers."""

import json
from dataclasses import dataclass, field

import torch
import transformers

from tests.support import models
from tests.support.media import in_base64, picture, tone

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
SEEING = SMALL | {"image_size": 32, "patch_size": 16}
HEARING = SMALL | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
TEMPLATE = "{% for one in messages %}{{ one.role + ': ' + one.content }} {% endfor %}{{ 'loud ' if shout }}"
SHORT = {"max_new_tokens": 3}
IMAGE, SOUND = in_base64(picture()), in_base64(tone())


@dataclass
class Case:
    save: object
    inputs: object
    parameters: dict = field(default_factory=dict)


def with_text(make, processor=None):
    def save(folder):
        torch.manual_seed(0)
        (model := make()).save_pretrained(folder)
        tokenizer = models.tokenizer()
        tokenizer.chat_template = TEMPLATE
        if not hasattr(model.config, "type_vocab_size"):
            tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
        tokenizer.save_pretrained(folder)
        if processor:
            models.save_image_processor(folder, processor)

    return save


def bert(head, **config):
    return with_text(lambda: models.tiny("Bert" + head, **config))


def made(class_name, **config):
    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def seeing(class_name, processor="ViTImageProcessor", **config):
    return with_text(lambda: made(class_name, **config), processor)


def writer(class_name="GPT2LMHeadModel", **config):
    ids = {"vocab_size": 30522, "bos_token_id": 101, "eos_token_id": 102, "pad_token_id": 0}
    return with_text(lambda: made(class_name, **ids | config))


def hearing(class_name, **config):
    def save(folder):
        torch.manual_seed(0)
        made(class_name, **HEARING, vocab_size=5, **config).save_pretrained(folder)
        (folder / "vocab.json").write_text(json.dumps({"<pad>": 0, "<unk>": 1, "|": 2, "A": 3, "B": 4}))
        transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)

    return save


def clap(folder):
    hearing = {"spec_size": 256, "num_mel_bins": 64, "patch_embeds_hidden_size": 4, "hidden_size": 32}
    hearing |= {"depths": [1] * 4, "num_attention_heads": [1] * 4}
    with_text(lambda: made("ClapModel", text_config=SMALL, audio_config=hearing, projection_dim=16))(folder)
    transformers.ClapFeatureExtractor(truncation="rand_trunc").save_pretrained(folder)


def whisper(folder):
    real = models.from_hub(models.SPEECH)
    sizes = {
        f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig.from_pretrained(real, d_model=8, **sizes)
    )
    model.generation_config = transformers.GenerationConfig.from_pretrained(real, alignment_heads=[[1, 0]])
    model.save_pretrained(folder)
    transformers.WhisperProcessor.from_pretrained(real).save_pretrained(folder)


def tapas(folder):
    torch.manual_seed(0)
    made("TapasForQuestionAnswering", **SMALL).save_pretrained(folder)
    transformers.TapasTokenizer(str(models.from_hub(models.EMBEDDINGS) / "vocab.txt")).save_pretrained(folder)


def diffusion(folder):
    import diffusers

    blocks = {"block_out_channels": [8], "norm_num_groups": 4}
    unet = diffusers.UNet2DConditionModel(
        8, down_block_types=["CrossAttnDownBlock2D"], up_block_types=["CrossAttnUpBlock2D"], cross_attention_dim=32,
        attention_head_dim=2, **blocks,
    )  # fmt: skip
    text_encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**SMALL, max_position_embeddings=512))
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = diffusers.AutoencoderKL(**blocks), text_encoder, models.tokenizer(), unet, scheduler, None, None
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(folder)


def upscaler(folder):
    made("Swin2SRForImageSuperResolution", image_size=32, embed_dim=8, depths=[1], num_heads=[2]).save_pretrained(
        folder
    )
    models.save_image_processor(folder)


ENTAILMENT = {"label2id": {"contradiction": 0, "entailment": 1}, "id2label": {0: "contradiction", 1: "entailment"}}
CASES = {
    "text-classification": Case(bert("ForSequenceClassification"), "A fine day."),
    "zero-shot-classification": Case(
        bert("ForSequenceClassification", **ENTAILMENT), "A fine day.", {"candidate_labels": ["tea", "rain"]}
    ),
    "token-classification": Case(bert("ForTokenClassification"), "Ada lives in Oslo."),
    "question-answering": Case(bert("ForQuestionAnswering"), {"question": "Who?", "context": "Ada did it."}),
    "fill-mask": Case(bert("ForMaskedLM"), "A [MASK] day."),
    "feature-extraction": Case(bert("Model"), "A fine day."),
    "sentence-embeddings": Case(bert("Model"), "A fine day."),
    "text-ranking": Case(bert("ForSequenceClassification", num_labels=1), {"query": "Who?", "texts": ["Ada.", "No."]}),
    "text-generation": Case(writer(n_embd=8, n_layer=1, n_head=2, n_positions=300), "Once upon", SHORT),
    "summarization": Case(
        writer("T5ForConditionalGeneration", d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0),
        "Once upon",
        SHORT,
    ),
    "table-question-answering": Case(tapas, {"query": "Who?", "table": {"name": ["Ada", "Bo"]}}),
    "text-to-audio": Case(
        writer("VitsModel", **SMALL, flow_size=8, upsample_initial_channel=16, prior_encoder_num_flows=1), "Hello"
    ),
    "image-classification": Case(seeing("ViTForImageClassification", **SEEING), IMAGE),
    "image-feature-extraction": Case(seeing("ViTModel", **SEEING), IMAGE),
    "zero-shot-image-classification": Case(
        seeing("CLIPModel", text_config=SMALL, vision_config=SEEING), IMAGE, {"candidate_labels": ["tea", "rain"]}
    ),
    "image-to-text": Case(
        seeing(
            "BlipForConditionalGeneration",
            "BlipImageProcessor",
            text_config=SMALL | {"encoder_hidden_size": 32},
            vision_config=SEEING,
        ),
        IMAGE,
        SHORT,
    ),
    "visual-question-answering": Case(
        seeing("ViltForQuestionAnswering", **SEEING), {"image": IMAGE, "question": "What?"}
    ),
    "zero-shot-audio-classification": Case(clap, SOUND, {"candidate_labels": ["tea", "rain"]}),
    "audio-classification": Case(hearing("Wav2Vec2ForSequenceClassification"), SOUND),
    "automatic-speech-recognition": Case(hearing("Wav2Vec2ForCTC"), SOUND),
    "automatic-speech-recognition, Whisper": Case(whisper, SOUND, {"generate_kwargs": SHORT | {"num_beams": 1}}),
}


def load_case(load, name, folder, **environ):
    """The case's service. Encoders are left on torch, as compiling would only take time here."""
    folder.mkdir(exist_ok=True)
    CASES[name].save(folder)
    return load(folder, HF_TASK=name.partition(",")[0], SAGEMAKER_HF_ENGINE="torch", **environ)
