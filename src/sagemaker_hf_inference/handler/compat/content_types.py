"""The incumbent's `content_types`: the names and values that its scripts compare with."""

from sagemaker_inference.content_types import ANY, CSV, JSON, NPY, OCTET_STREAM, UTF8_TYPES  # noqa: F401

JPEG, PNG, TIFF, BMP, GIF, WEBP, X_IMAGE = VISION_TYPES = [
    f"image/{name}" for name in ("jpeg", "png", "tiff", "bmp", "gif", "webp", "x-image")
]
FLAC, MP3, WAV, OGG, X_AUDIO = AUDIO_TYPES = [f"audio/{name}" for name in ("x-flac", "mpeg", "wave", "ogg", "x-audio")]
