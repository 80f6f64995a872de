"""Read and write pictures."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Limit
from sagemaker_hf_inference.core.settings import Settings

WRITABLE = tuple(f"image/{name}" for name in ("png", "jpeg", "webp", "tiff", "bmp", "gif"))

# Pillow knows more, but hands some of them, such as EPS, to other programs.
_READABLE = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "ICO")


def read_image(data: bytes, settings: Settings) -> Image.Image:
    """The picture upright and in RGB, whatever its bytes are: the type that a client names is often wrong."""
    with _opened(data, settings) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return in_rgb(image)


def size_of(data: bytes, settings: Settings) -> tuple[int, int]:
    """A picture's width and height, from its header alone."""
    with _opened(data, settings) as image:
        return image.size


@contextmanager
def _opened(data: bytes, settings: Settings) -> Iterator[Image.Image]:
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _READABLE if name in Image.OPEN])
        Limit.PIXELS.check(image.width * image.height, settings)
        yield image
    except Image.DecompressionBombError:
        raise Limit.PIXELS.refusal(settings) from None
    except (InferenceError, MemoryError):
        raise
    except Exception as error:  # on a damaged file, Pillow's decoders raise nearly every kind there is
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InferenceError(f"The image cannot be read: {reason}. Send a whole JPEG, PNG or WebP file.") from None


def in_rgb(image: Image.Image) -> Image.Image:
    """The picture as a page shows it. Under clear pixels most files hold black, which would hide a black drawing."""
    if image.mode.startswith("I;16"):  # convert() would clip all but the darkest greys to white
        greys = np.asarray(image)
        image = Image.fromarray(np.where(greys == image.info.get("transparency"), 255, greys >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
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
    (in_rgb(image) if needs_rgb else image).save(buffer, kind.removeprefix("image/"))
    return buffer.getvalue()
