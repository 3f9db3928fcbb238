"""The images in requests to a chat server."""

import xxhash

from etude.images import Image, ImageLoader


class RequestImages:
    """Loads the images of a client's requests, and holds them. It reads no file, and fetches a URL only if it may.

    A client sends a conversation's images again in every turn, so each is decoded only the first time.
    """

    def __init__(self, fetches: bool) -> None:
        self._loader = ImageLoader(folder=None, fetches=fetches)
        self._known: dict[int, Image] = {}

    def mark(self, url: str, place: str) -> str:
        """The mark that stands for the image in a message's text."""
        if (key := xxhash.xxh3_128_intdigest(url.encode(errors="replace"))) not in self._known:
            self._known[key] = self._loader.load(url, place)
        return repr(self._known[key])
