"""An image with which to try a server."""

import PIL.Image

from etude.images.loading import ImageLoader

# Some processors refuse an image that is smaller than their patches.
SIDE = 64


def blank_text(after: str = "") -> str:
    """A grey image's mark, and then this text."""
    return ImageLoader().text([PIL.Image.new("RGB", (SIDE, SIDE), "gray"), after], "A probe")
