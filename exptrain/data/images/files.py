"""Finding image files, and decoding them as a viewer shows them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from exptrain.data.paths import find_files
from exptrain.errors import ConfigError

SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_GRAY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
BRIGHTEST = 65535


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def is_folder(entry: Path) -> bool:
    return entry.is_dir() and is_visible(entry.name)


def find_images(root: Path, notes: list[str]) -> list[Path]:
    """`root` if it is a file, or else all the images below it, in the order of their names."""
    if not root.is_dir():
        return [root]

    names = [name.split("/") for name in find_files(str(root), loops=False).names]
    visible = sorted((parts[:-1], parts[-1]) for parts in names if all(map(is_visible, parts)))
    files = [root.joinpath(*folders, name) for folders, name in visible]
    images = [file for file in files if file.name.lower().endswith(SUFFIXES)]
    if not images:
        raise ConfigError(f"{root} holds no images. Their names must end in one of {', '.join(SUFFIXES)}.")
    if others := [file for file in files if not file.name.lower().endswith(SUFFIXES)]:
        notes.append(f"Files left out as not being images: {len(others):,}, such as {others[0]}.")
    return images


def peek(file: Path) -> tuple[bool, tuple[int, int]]:
    """Whether an image is gray, and its height and width, from its header."""
    with _opened(file) as image:
        # PNG would decode the pixels to look for a late EXIF block.
        is_turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        is_turned = is_turned and image.format != "TIFF"  # Pillow gives a TIFF's size upright.
        return image.mode in _GRAY_MODES, image.size if is_turned else (image.height, image.width)


def has_16_bits(file: Path) -> bool:
    with _opened(file) as image:
        return image.mode.startswith("I")


def load(file: Path, channels: int, size: tuple[int, int] | None = None, white: int | None = BRIGHTEST) -> Image.Image:
    """Upright, on white where it is transparent, and scaled and cropped to fill `size`.

    A channel has 8 bits, and `white` is the 16-bit count that becomes 255. With None, a gray image keeps its counts.
    """
    with _opened(file) as opened:
        if size:
            # JPEG decodes much faster at a fraction of its size.
            opened.draft(None, (2 * max(size), 2 * max(size)))
        image = ImageOps.exif_transpose(opened)
        counts = _counts(image) if image.mode.startswith(("I", "F")) else None
        if counts is not None and white:  # Pillow's own conversion would clip them.
            image = Image.fromarray((counts / (white / 255)).round().clip(max=255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if not white:
            image = Image.fromarray(np.asarray(image, np.int32) * (BRIGHTEST // 255) if counts is None else counts)
    return image if not size or size == image.size[::-1] else ImageOps.fit(image, size[::-1])


def as_tensor(image: Image.Image) -> Tensor:
    """Of shape (channels, height, width)."""
    return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(np.array(image)).transpose(2, 0, 1)))


def _counts(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > BRIGHTEST:
        raise ValueError("its values are not whole numbers of 8 or 16 bits")
    return values.astype(np.int32)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        # Given a name, Pillow maps the file into memory, which garbles a TIFF that lies on its side.
        with file.open("rb") as stream, Image.open(stream, formats=_FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise ConfigError(f"{file} is damaged, or is not one of {', '.join(_FORMATS)}. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ConfigError(f"Cannot read the image {file} ({error}). Replace or remove it.") from None
