"""Read and write pictures."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sagemaker_hf_inference.errors import InferenceError

WRITABLE = tuple(f"image/{name}" for name in ("png", "jpeg", "webp", "tiff", "bmp", "gif"))

# Pillow knows more, but hands some of them, such as EPS, to other programs.
_READABLE = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "ICO")


def read_image(data: bytes, max_pixels: int) -> Image.Image:
    """The picture upright and in RGB, whatever its bytes are: the type that a client names is often wrong."""
    Image.init()
    too_large = InferenceError(
        f"The image has more than {max_pixels} pixels. Scale it down, or raise SAGEMAKER_HF_MAX_IMAGE_PIXELS.", 413
    )
    Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, max_pixels)
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _READABLE if name in Image.OPEN])
        if image.width * image.height > max_pixels:
            raise too_large
        return _in_rgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InferenceError(f"The image cannot be read: {reason}. Send a whole JPEG, PNG or WebP file.") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip all but the darkest greys to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return image.convert("RGB")


def as_image(value: Any) -> Image.Image | None:
    """The picture that a prediction is, or holds as its only one."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        images = [part for part in parts if isinstance(part, Image.Image)]
        return images[0] if len(images) == 1 else None
    return value if isinstance(value, Image.Image) else None


def write_image(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    needs_rgb = kind == "image/jpeg" and image.mode not in ("RGB", "L")
    (image.convert("RGB") if needs_rgb else image).save(buffer, kind.removeprefix("image/"))
    return buffer.getvalue()
