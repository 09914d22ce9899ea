"""Where each picture's file is, and its pixels.

A picture's id is a hash of its file, and every token of the picture has that id. So whatever compares tokens (the
tree, the sampler's cache, the held-out split, a resume) tells two pictures apart, and shares one.
"""

import hashlib
import io
import warnings
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onepan.errors import UserError, first_line, require
from onepan.tree.example import FIRST_PICTURE

File = str | bytes  # a picture's path, or the content of its file
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # some of Pillow's others start a program


def content_of(file: File) -> bytes:
    if isinstance(file, bytes):
        return file
    try:
        require(Path(file).is_file(), "no such file")
        return Path(file).read_bytes()
    except OSError as error:
        raise UserError(error.strerror) from None


def id_of(content: bytes) -> int:
    return FIRST_PICTURE + int.from_bytes(hashlib.sha256(content).digest()) % FIRST_PICTURE


def decoded(content: bytes) -> Image.Image:
    """Decode a picture as a viewer shows it: upright, in 8-bit RGB, and white where it is transparent."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(content), formats=FORMATS))
    except UnidentifiedImageError:
        raise UserError(f"it is in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # the decoders' errors share no base class
        raise UserError(first_line(error)) from None
    require(image.mode not in ("I", "F"), "its 32-bit pixels have no agreed range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # which `convert` would clip, not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class Album:
    """The files of a run's pictures, by id. It keeps no pixels."""

    def __init__(self) -> None:
        self._loose: dict[int, File] = {}
        self._tables: list[tuple[np.ndarray, np.ndarray, Callable[[int], File]]] = []  # ids, their order, their files
        self.size = lru_cache(2**12)(lambda picture: decoded(self._content(picture)).size)

    def add_table(self, ids: np.ndarray, file_at: Callable[[int], File]) -> None:
        """Add a whole source's pictures. The nth has the id `ids[n]` and the file `file_at(n)`."""
        self._tables.append((ids, np.argsort(ids), file_at))

    def add(self, file: File) -> int:
        """Add a picture unless it is known, and return its id."""
        picture = id_of(content_of(file))
        if self._file(picture) is None:
            self._loose[picture] = file
        return picture

    def _file(self, picture: int) -> File | None:
        for ids, order, file_at in self._tables:
            place = np.searchsorted(ids, picture, sorter=order)
            if place < len(ids) and ids[order[place]] == picture:
                return file_at(int(order[place]))
        return self._loose.get(picture)

    def _content(self, picture: int) -> bytes:
        file = self._file(picture)
        if file is None:
            raise UserError(f"token {picture} stands for no picture of this run's data")
        content = content_of(file) if isinstance(file, bytes) or Path(file).is_file() else b""
        require(id_of(content) == picture, f"the picture {file!s:.200} has changed or gone since the run started")
        return content

    def image(self, picture: int) -> Image.Image:
        return decoded(self._content(picture))
