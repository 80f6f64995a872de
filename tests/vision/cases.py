"""A tiny model with random weights for each task on pictures that needs more than torch, and a request for it."""

import inspect
import io

import av
import torch
import transformers

from tests.support import models
from tests.support.every_task import IMAGE, SEEING, SHORT, SMALL, Case, made
from tests.support.media import in_base64, picture

SIZE = {"size": {"height": 32, "width": 32}}
TEMPLATE = (
    "{% for one in messages %}{% for part in one.content %}"
    "{{ part.text if part.type == 'text' else '[MASK]' }} {% endfor %}{% endfor %}"
)
CHAT = [{"role": "user", "content": [{"type": "image", "image": IMAGE}, {"type": "text", "text": "What is it?"}]}]


def saving(make, processor=None, **options):
    def save(folder):
        torch.manual_seed(0)
        (model := make()).save_pretrained(folder)
        if "input_ids" in inspect.signature(model.forward).parameters:
            models.tokenizer().save_pretrained(folder)
        if processor:
            getattr(transformers, processor)(**options).save_pretrained(folder)

    return save


def detr(head):
    sizes = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
    backbone = transformers.TimmBackboneConfig(backbone="resnet10t", out_indices=[1, 2, 3, 4])
    return saving(
        lambda: made(head, backbone_config=backbone, d_model=128, num_queries=4, init_std=0.3, **sizes),
        "DetrImageProcessor",
        size={"shortest_edge": 64, "longest_edge": 96},
    )


def sam():
    seeing = SMALL | {"image_size": 64, "output_channels": 16, "num_pos_feats": 8, "global_attn_indexes": [0]}
    prompts = {"hidden_size": 16, "image_size": 64}
    masks = {"hidden_size": 16, "num_attention_heads": 2, "mlp_dim": 16, "iou_head_hidden_dim": 8}
    return made("SamModel", vision_config=seeing, prompt_encoder_config=prompts, mask_decoder_config=masks)


def superglue():
    points = {"model_type": "superpoint", "encoder_hidden_sizes": [8] * 4, "descriptor_decoder_dim": 32}
    points |= {"decoder_hidden_size": 8, "max_keypoints": 8, "initializer_range": 0.3}
    layers = {"keypoint_encoder_sizes": [8, 32], "gnn_layers_types": ["self", "cross"]}
    return made("SuperGlueForKeypointMatching", keypoint_detector_config=points, hidden_size=32, **layers)


def llava(folder):
    torch.manual_seed(0)
    text = SMALL | {"model_type": "llama", "vocab_size": 30522, "initializer_range": 0.3}
    seeing = SEEING | {"model_type": "clip_vision_model"}
    made(
        "LlavaForConditionalGeneration", text_config=text, vision_config=seeing, image_token_index=103
    ).save_pretrained(folder)
    images, words = transformers.CLIPImageProcessor(size=32, crop_size=32), models.tokenizer()
    words.model_input_names = words.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    options = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1, "image_token": "[MASK]"}
    transformers.LlavaProcessor(images, words, 16, chat_template=TEMPLATE, **options).save_pretrained(folder)


def film(container="mp4", codec="mpeg4"):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        stream = output.add_stream(codec, rate=8, width=48, height=32)
        for frame in [*(av.VideoFrame.from_image(picture(seed)) for seed in range(8)), None]:
            output.mux(stream.encode(frame))
    return buffer.getvalue()


WORDS = [["Total", [10, 10, 90, 30]], ["12", [100, 10, 130, 30]], ["due", [10, 40, 60, 60]]]
ALL_MASKS = {"points_per_crop": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0}
CASES = {
    "object-detection": Case(detr("DetrForObjectDetection"), IMAGE, {"threshold": 0}),
    "zero-shot-object-detection": Case(
        saving(
            lambda: made("OwlViTForObjectDetection", text_config=SMALL, vision_config=SEEING, projection_dim=32),
            "OwlViTImageProcessor",
            **SIZE,
        ),
        IMAGE,
        {"candidate_labels": ["tea", "rain"], "threshold": 0},
    ),
    "image-segmentation": Case(
        saving(
            lambda: made("SegformerForSemanticSegmentation", hidden_sizes=[8] * 4, num_attention_heads=[1] * 4),
            "SegformerImageProcessor",
            **SIZE,
        ),
        IMAGE,
    ),
    "mask-generation": Case(
        saving(sam, "SamImageProcessor", size={"longest_edge": 64}, pad_size={"height": 64, "width": 64}),
        IMAGE,
        ALL_MASKS,
    ),
    "depth-estimation": Case(
        saving(
            lambda: made(
                "GLPNForDepthEstimation",
                hidden_sizes=[8, 16, 32, 64],
                num_attention_heads=[1] * 4,
                initializer_range=0.1,
            ),
            "GLPNImageProcessor",
        ),
        IMAGE,
    ),
    "keypoint-matching": Case(saving(superglue, "SuperGlueImageProcessor", **SIZE), [IMAGE, IMAGE], {"threshold": 0}),
    "image-text-to-text": Case(llava, CHAT, SHORT),
    "any-to-any": Case(llava, CHAT, SHORT),
    "document-question-answering": Case(
        saving(lambda: made("LayoutLMForQuestionAnswering", **SMALL)),
        {"image": IMAGE, "question": "Total?", "word_boxes": WORDS},
    ),
    "video-classification": Case(
        saving(
            lambda: made("VideoMAEForVideoClassification", **SEEING, num_frames=4),
            "VideoMAEImageProcessor",
            size=32,
            crop_size=32,
        ),
        in_base64(film()),
    ),
    "image-classification, timm": Case(
        lambda folder: transformers.pipeline("image-classification", "timm/resnet18.a1_in1k").save_pretrained(folder),
        IMAGE,
    ),
}
