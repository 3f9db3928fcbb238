"""An image file's pixels, as a viewer shows them."""

import io
import warnings
from contextlib import suppress

import PIL.Image
from PIL import ImageCms, ImageOps

from etude.errors import EtudeError, brief

# An A4 page at 600 dpi has 35 million pixels, and a phone's photo up to 50 million.
MAX_PIXELS = 80_000_000
# Pillow opens more, but some of the others start a program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")

# Pillow's own limit is above ours, which refuses the image and says why.
warnings.filterwarnings("ignore", category=PIL.Image.DecompressionBombWarning)


def decode(source: bytes | PIL.Image.Image, name: str) -> PIL.Image.Image:
    """The image in RGB, upright and on white. `name` begins any error. Of an animation, the first frame is read."""
    too_large = f"{name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    try:
        opened = PIL.Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        if opened.width * opened.height > MAX_PIXELS:
            raise EtudeError(too_large)
        if not opened.width * opened.height:
            raise EtudeError(f"{name} has no pixels.")
        return _in_rgb(ImageOps.exif_transpose(opened))
    except PIL.Image.DecompressionBombError:
        raise EtudeError(too_large) from None
    except PIL.UnidentifiedImageError:
        raise EtudeError(f"{name} is not an image in a known format: {', '.join(FORMATS)}.") from None
    except (EtudeError, MemoryError):
        raise
    except Exception as error:  # Each format's decoder fails in its own way.
        raise EtudeError(f"{name} is truncated or damaged ({brief(error)}).") from error


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    alpha = (image := image.convert("RGBA")).getchannel("A") if image.has_transparency_data else None
    image = _in_srgb(image, profile) if profile else image
    image = image if image.mode == "RGB" else image.convert("RGB")
    if alpha:
        image = PIL.Image.composite(image, PIL.Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # Or a processor would rotate it again, and a server would be sent where it was taken.
    return image


def _in_eight_bits(image: PIL.Image.Image) -> PIL.Image.Image:
    """Grey of 16 bits, or of floats from 0 to 1. Pillow's `convert` would clip it."""
    import numpy as np  # Here, so that the light commands start without it.

    values = np.asarray(image)
    grey = values.clip(0, 1) * 255 + 0.5 if image.mode == "F" else values.clip(0, 0xFFFF) >> 8
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return PIL.Image.fromarray(grey.astype(np.uint8))


def _in_srgb(image: PIL.Image.Image, profile: bytes) -> PIL.Image.Image:
    """The image under its own colour profile. A viewer ignores a profile that is damaged or does not fit."""
    with suppress(ImageCms.PyCMSError, OSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(own):
            plain = image if image.mode in ("CMYK", "L") else image.convert("RGB")
            return ImageCms.profileToProfile(plain, own, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image
