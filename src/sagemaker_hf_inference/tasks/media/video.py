"""Video classification."""

from sagemaker_hf_inference.codecs import audio
from sagemaker_hf_inference.codecs.audio import count_frames
from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget
from sagemaker_hf_inference.tasks.base import Call
from sagemaker_hf_inference.tasks.media.attachments import attachments_in
from sagemaker_hf_inference.tasks.media.base import MediaTask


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
