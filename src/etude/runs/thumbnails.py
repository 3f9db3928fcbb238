"""Small copies of the images that a run's examples show, so that its report needs none of the data."""

import base64
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from etude.errors import EtudeError
from etude.images import Image
from etude.images.text import MARK
from etude.types import Row
from etude.utils.files import replacing

LONGEST_SIDE = 256
IMAGES_OF_A_ROW = 8
# A folder that holds the first number is pruned to at most the second.
MAX_KEPT, KEPT_AFTER_PRUNING = 2000, 1500


def digests_in(rows: Iterable[Row]) -> list[str]:
    """The digests of each row's first few images, wherever in it they are marked."""
    return [digest for row in rows for digest in islice(dict.fromkeys(MARK.findall(repr(row))), IMAGES_OF_A_ROW)]


class Thumbnails:
    def __init__(self, folder: Path, shown: Callable[[], Iterable[Row]]) -> None:
        """`shown` gives the rows that a report may show, the most important first. Their thumbnails outlast others."""
        self.folder, self._shown = folder, shown
        self._count: int | None = None

    def keep(self, rows: Sequence[Row]) -> None:
        """Write the thumbnails that these rows lack. The rows must have been stored, so that `shown` gives them."""
        for digest in list(dict.fromkeys(digests_in(rows)))[:KEPT_AFTER_PRUNING]:
            if not self._file(digest).exists() and (image := Image.find(digest)):
                self._make_room()
                # An image whose file has changed stops the run when the model reads it, and not for a thumbnail.
                with suppress(EtudeError), replacing(self._file(digest)) as partial:
                    partial.write_bytes(base64.b64decode(image.data_url(LONGEST_SIDE).partition(",")[2]))

    def data_url(self, digest: str) -> str | None:
        try:
            return f"data:image/jpeg;base64,{base64.b64encode(self._file(digest).read_bytes()).decode()}"
        except FileNotFoundError:
            return None

    def _file(self, digest: str) -> Path:
        return self.folder / f"{digest}.jpg"

    def _stored(self) -> set[str]:
        return {file.stem for file in self.folder.glob("[0-9a-f]" * 16 + ".jpg")}

    def _make_room(self) -> None:
        if self._count is None:
            self.folder.mkdir(exist_ok=True)
            self._count = len(self._stored())
        if self._count >= MAX_KEPT:
            stored = self._stored()
            kept = [digest for digest in dict.fromkeys(digests_in(self._shown())) if digest in stored]
            for digest in stored.difference(kept := kept[:KEPT_AFTER_PRUNING]):
                self._file(digest).unlink(missing_ok=True)
            self._count = len(kept)
        self._count += 1
