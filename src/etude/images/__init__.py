"""Images, and how they travel: as a mark in a message's text, and as tokens that are keyed by their content."""

from etude.images.image import Image
from etude.images.loading import ImageLoader
from etude.images.text import images_in, readable, with_parts

__all__ = ["Image", "ImageLoader", "images_in", "readable", "with_parts"]
