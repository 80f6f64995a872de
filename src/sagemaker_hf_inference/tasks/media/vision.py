"""Tasks that take pictures or video, and no text but labels."""

import math
from typing import Any, Literal

from PIL import Image

from sagemaker_hf_inference.codecs import audio
from sagemaker_hf_inference.codecs.audio import count_frames
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.core.schemas import (
    FILES,
    LABELLED,
    LABELS,
    NUMBERS,
    RANKED_LABELS,
    TaskSchema,
    array,
    either,
    kind_of_rows,
    one_or_many,
    record,
)
from sagemaker_hf_inference.engines.base import Arrays
from sagemaker_hf_inference.engines.checking.samples import image_rows
from sagemaker_hf_inference.tasks import weights
from sagemaker_hf_inference.tasks.base import Call, each_input
from sagemaker_hf_inference.tasks.batched import BatchedTask, Item, Items
from sagemaker_hf_inference.tasks.kinds import FRACTION, SCORING, TOKENIZE, list_of, number, text, where, whole
from sagemaker_hf_inference.tasks.media.attachments import attachments_in
from sagemaker_hf_inference.tasks.media.base import MEDIA_LABELS, ImageTask, MediaTask, is_file
from sagemaker_hf_inference.tasks.media.batched import CANDIDATES, ZERO_SHOT, ZeroShotMedia
from sagemaker_hf_inference.tasks.parameters import accepts, each, struct
from sagemaker_hf_inference.tasks.spec import TaskSpec


class ImageEncoder(ImageTask, BatchedTask):
    """Its forward passes are compiled and batched."""

    def built_in_samples(self) -> list[Arrays]:
        return image_rows(self.model.image_processor)

    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        if call.parameters.get("pool") and weights.has_untrained_pooler(self.model.model):
            raise InferenceError('The model was saved without a pooler, so "pool" would give noise. Leave it out.')
        if self.batches and self.kind == "ImageFeatureExtraction" and not call.parameters.get("pool"):
            numbers = self.count_outputs(self.engine.signature.outputs[0], 1)
            budget.spend_answer(numbers=len(each_input(call.inputs)) * numbers)

    def items_of(self, call: Call) -> Items:
        call = self.decoded(call)
        before, after = self.split_parameters(call.parameters)

        resizes = bool(call.parameters.get("image_processor_kwargs")) and not self.engine.takes_any_shape

        def finish(outputs: list[Arrays]) -> Any:
            from transformers.utils import ModelOutput  # it can be indexed by position too

            return self.model.postprocess(ModelOutput(self.as_tensors(outputs[0])), **after)

        def item_for(image: Any) -> Item:
            if not isinstance(image, Image.Image):
                raise self.wrong_input(image)
            row = self.row_of(self.model.preprocess(image, **before))
            if any(row[name].shape != shape for name, shape in self.engine.signature.shapes.items()) and resizes:
                raise InferenceError('The model takes images of one size. Leave out "image_processor_kwargs".')
            return Item([row], finish)

        return Items.of(call.inputs, item_for)


class ZeroShotImages(ImageTask, ZeroShotMedia):
    output = "logits_per_image"


class FullSizeTask(ImageTask):
    can_stack = False


class DepthEstimation(FullSizeTask):
    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        sizes = (one.size(budget) for one in attachments_in(call.inputs) if one.kind != "audio")
        budget.spend_answer(numbers=sum(map(math.prod, sizes)))


class KeypointMatching(FullSizeTask):
    def is_input(self, value: Any) -> bool:
        return is_file(value) or (isinstance(value, list) and len(value) == 2 and all(map(is_file, value)))


class ZeroShotDetection(FullSizeTask):
    input_fields, stand_ins = ("image", "candidate_labels"), ("candidate_labels", "text_queries")

    def is_input(self, value: Any) -> bool:
        has_image = isinstance(value, dict) and is_file(value.get("image"))
        return has_image and accepts(MEDIA_LABELS | str, value.get("candidate_labels"))


class VideoTask(MediaTask):
    medium = "video"
    example = '"the video file in base64"'

    def estimate(self, call: Call, budget: Budget) -> None:
        super().estimate(call, budget)
        config = self.model.model.config
        step = call.parameters.get("frame_sampling_rate", 1)
        if self.known_parameters is None or not (trained := getattr(config, "num_frames", None)):
            return
        if step > 1 and getattr(self.model, "video_processor", None) is not None:
            raise InferenceError('The model takes frames from all through a video. Leave out "frame_sampling_rate".')
        # TimeSformer alone fits its positions to any number.
        if (wanted := call.parameters.get("num_frames", trained)) != trained and config.model_type != "timesformer":
            raise InferenceError(f'The model reads {trained} frames. Leave out "num_frames".')
        for attachment in attachments_in(call.inputs):
            if isinstance(attachment.content, bytes) and not _has_frames(attachment.content, wanted * step):
                advice = 'Send a longer one, or leave out "frame_sampling_rate".' if step > 1 else "Send a longer one."
                raise InferenceError(f"The video has fewer than the {wanted * step} frames that are read. {advice}")


def _has_frames(data: bytes, count: int) -> bool:
    with audio.opened(data, "video") as container:
        return count_frames(container, count) == count


def _floats(lowest: float) -> Any:
    """One number or one for each channel. Image processors fail on a whole number."""
    words = f"a number with a decimal point from {lowest} to 1000, or a list of up to 4"
    kind = number(lowest, 1000) | list_of(number(lowest, 1000), 4, 1)
    return where(kind, lambda value: all(type(one) is float for one in each_input(value)), words)


PROCESS_IMAGES = struct(
    **each("do_resize do_rescale do_normalize do_center_crop do_convert_rgb do_pad", bool),
    **each("size crop_size", struct(**each("height width shortest_edge longest_edge", whole(1, 4096)))),
    image_mean=_floats(0),
    image_std=_floats(1e-3),
    rescale_factor=where(
        number(1e-3, 1e3), lambda value: type(value) is float, "a number with a decimal point, from 0.001 to 1000"
    ),
    resample=whole(0, 5),
)
_QUERIES = where(
    text(1000) | list_of(text(1000) | whole(-(2**31)) | MEDIA_LABELS, 4096),
    lambda value: len({isinstance(one, list) for one in value}) < 2,
    "a text, a list of up to 4096 labels, or such a list for each image",
)
_BOXES = one_or_many(
    record(label=str, score=float, box=record(**dict.fromkeys(["xmin", "ymin", "xmax", "ymax"], float))), 2
)

_FOUND = kind_of_rows([LABELLED | {"box": dict.fromkeys(["xmin", "ymin", "xmax", "ymax"], float)}])
CLASSIFICATION = TaskSpec(
    "image-classification",
    TaskSchema(FILES, LABELS),
    ImageTask,
    ImageEncoder,
    parameters=SCORING,
    architectures="ForImageClassification(WithTeacher)?",
    on_neuron=True,
    rows=RANKED_LABELS,
)
FEATURE_EXTRACTION = TaskSpec(
    "image-feature-extraction",
    TaskSchema(FILES, one_or_many(NUMBERS)),
    ImageTask,
    ImageEncoder,
    parameters=struct(pool=bool, return_tensors=bool, image_processor_kwargs=PROCESS_IMAGES),
)
ZERO_SHOT_CLASSIFICATION = TaskSpec(
    "zero-shot-image-classification",
    TaskSchema(FILES, LABELS, parameters=CANDIDATES),
    ImageTask,
    ZeroShotImages,
    parameters=struct(ZERO_SHOT, tokenizer_kwargs=TOKENIZE),
    architectures="(CLIP|Siglip2?)Model",
    rows=RANKED_LABELS,
)
DETECTION = TaskSpec(
    "object-detection",
    TaskSchema(FILES, _BOXES),
    FullSizeTask,
    parameters=struct(threshold=FRACTION),
    architectures="ForObjectDetection",
    rows=_FOUND,
)
ZERO_SHOT_DETECTION = TaskSpec(
    "zero-shot-object-detection",
    TaskSchema(one_or_many(either(bytes, record(image=bytes))), _BOXES, parameters=CANDIDATES),
    ZeroShotDetection,
    parameters=struct(candidate_labels=_QUERIES, text_queries=_QUERIES, threshold=FRACTION, top_k=whole()),
    architectures="(OwlViT|Owlv2|GroundingDino)ForObjectDetection",
    rows=_FOUND,
)
SEGMENTATION = TaskSpec(
    "image-segmentation",
    TaskSchema(FILES, one_or_many(record(label=str, mask=bytes), 2)),
    FullSizeTask,
    parameters=struct(
        subtask=Literal["semantic", "instance", "panoptic"],
        **each("threshold mask_threshold overlap_mask_area_threshold", FRACTION),
    ),
    architectures="For(Semantic|Instance|Universal)?Segmentation",
    on_neuron=True,
)
MASK_GENERATION = TaskSpec(
    "mask-generation",
    TaskSchema(FILES, one_or_many(record(masks=list, scores=list[float]))),
    FullSizeTask,
    parameters=struct(
        points_per_batch=whole(1, 1024),
        **each("points_per_crop crop_n_points_downscale_factor", whole(1, 128)),
        **each("crop_overlap_ratio pred_iou_thresh stability_score_thresh crops_nms_thresh", FRACTION),
        **each("stability_score_offset mask_threshold max_hole_area max_sprinkle_area", number(-1e6)),
        **each("output_rle_mask output_bboxes_mask", bool),
        crops_n_layers=whole(0, 3),
    ),
    architectures="Sam(2|HQ)?Model",
)
DEPTH_ESTIMATION = TaskSpec(
    "depth-estimation",
    TaskSchema(FILES, one_or_many(record(predicted_depth=NUMBERS, depth=bytes))),
    DepthEstimation,
    architectures="ForDepthEstimation",
)
KEYPOINT_MATCHING = TaskSpec(
    "keypoint-matching",
    TaskSchema(one_or_many(array(bytes)), one_or_many(record(score=float), 2)),
    KeypointMatching,
    parameters=struct(threshold=FRACTION),
    architectures="ForKeypointMatching",
)
IMAGE_TO_IMAGE = TaskSpec(
    "image-to-image",
    TaskSchema(FILES, FILES, file_type="image/png"),
    FullSizeTask,
    architectures="ForImageSuperResolution",
)
VIDEO_CLASSIFICATION = TaskSpec(
    "video-classification",
    TaskSchema(FILES, LABELS),
    VideoTask,
    parameters=struct(SCORING, num_frames=whole(1, 1024), frame_sampling_rate=whole(1, 1000)),
    architectures="ForVideoClassification",
    rows=RANKED_LABELS,
)
