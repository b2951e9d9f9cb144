"""Super-resolution: each image's luma is the target, and a bicubic reduction of it the input."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from PIL import Image
from pydantic import Field
from torch import Tensor
from torch.nn import functional
from torch.utils.data import Dataset

from exptrain.data.base import Batched, Data, Fitted, Part
from exptrain.data.images.files import as_tensor, find_images, is_folder, load, peek
from exptrain.data.images.quality import as_scored, psnr
from exptrain.data.parts import find_parts, require_task
from exptrain.data.paths import existing
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError
from exptrain.system.files import write_atomically

REQUEST_FORMAT = "exptrain.export.formats.ImageToImage"
Length = Annotated[int, Field(ge=1, le=4096)]

# ITU-R BT.601: luma from 16 to 235, for red, green and blue from 0 to 255.
_LUMA = torch.tensor([65.481, 128.553, 24.966], dtype=torch.float64) / 255
_BLACK, _SPAN = 16, 219
_LOSSLESS = {".png": "PNG", ".bmp": "BMP", ".tif": "TIFF", ".tiff": "TIFF"}


class Pair(NamedTuple):
    small: Tensor
    """The input, from 0 to 1."""
    large: Tensor
    """The target, as uint8."""


class WholeImages(Dataset[tuple[Tensor, Tensor]]):
    fingerprinted = ("pairs",)

    def __init__(self, pairs: list[Pair]) -> None:
        self.pairs = pairs

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, row: int) -> tuple[Tensor, Tensor]:
        return self.pairs[row].small.clone(), self.pairs[row].large / 255


class Patches(Batched):
    """Squares on a grid over each image, cut on demand. Each gives `views` samples: its flips and rotations."""

    fingerprinted = ("pairs", "corners")

    def __init__(self, pairs: list[Pair], scale: int, side: int, stride: int, views: int) -> None:
        self.pairs, self.scale, self.side, self.views = pairs, scale, side, views
        grids = [
            torch.cartesian_prod(torch.tensor([index]), *(_starts(n, side, stride) for n in pair.small.shape[1:]))
            for index, pair in enumerate(pairs)
        ]
        self.corners = torch.cat(grids) if grids else torch.empty(0, 3)

    def __len__(self) -> int:
        return len(self.corners) * self.views

    def batch(self, rows: Tensor) -> tuple[Tensor, ...]:
        small, large = [], []
        corners, views = self.corners[rows // self.views].tolist(), (rows % self.views).tolist()
        for (index, top, left), view in zip(corners, views, strict=True):
            pair, scale = self.pairs[index], self.scale
            small.append(_patch(pair.small, top, left, self.side, view))
            large.append(_patch(pair.large, scale * top, scale * left, scale * self.side, view))
        return torch.stack(small), torch.stack(large) / 255


def _starts(length: int, side: int, stride: int) -> Tensor:
    """The last patch ends at the edge, so no margin goes unseen."""
    return torch.tensor([*range(0, length - side, stride), length - side])


def _patch(image: Tensor, top: int, left: int, side: int, view: int) -> Tensor:
    square = image[:, top : top + side, left : left + side]
    return (square.mT if view & 4 else square).flip([axis for axis in (1, 2) if view & axis])


def read(
    split: Splitter,
    path: str,
    val_path: str | None = None,
    test_path: str | None = None,
    scale: Annotated[int, Field(ge=2, le=16)] = 3,
    patch: Length = 24,
    stride: Length | None = None,
    augment: bool = True,
    shave: Annotated[int, Field(ge=0)] | None = None,
    source: str | None = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
) -> Data:
    require_task(task, "restoration", "superres")
    if fitted and scale != fitted.preprocessing["scale"]:
        raise ConfigError(f"data.scale={scale}, but this model was trained for {fitted.preprocessing['scale']}.")
    shave = scale if shave is None else shave
    notes: list[str] = []
    folders = find_parts(path, val_path, test_path, source, is_folder, notes)
    files = {part: find_images(folder, notes) for part, folder in folders.items()}
    # Whole images are split, so no patch of a validation or test image is trained on.
    cut = split.cut(len(files["train"]), own_val="val" in files, own_test="test" in files)
    files |= {
        part: [files["train"][row] for row in rows.tolist()]
        for part, rows in cut._asdict().items()
        if part == "train" or part not in files
    }
    val, test = (WholeImages([_scored(file, scale, shave) for file in files[part]]) for part in ("val", "test"))
    pairs = [] if fitted else _large_enough(files["train"], scale, patch, notes)
    train = Patches(pairs, scale, patch, stride or patch, views=8 if augment else 1)
    notes.append(f"The training samples are patches of {len(pairs):,} images; the others are whole images.")
    return Data(
        Part.whole(train),
        Part.whole(val),
        Part.whole(test),
        task="restoration",
        preprocessing={"scale": scale, "shave": shave},
        baselines={"bicubic": {"psnr": _bicubic_psnr(test, shave)}} if len(test) else {},
        evaluation_batch_size=1,
        notes=notes,
    )


def read_queries(source: str, output: Path, fitted: Fitted, *, collate: bool = True) -> Queries:
    """The model enlarges the luma, and bicubic interpolation the colour."""
    notes: list[str] = []
    root = existing(source, "INPUT")
    files = find_images(root, notes)
    outputs = _output_files(root, files, output)
    channels = [1 if peek(file)[0] else 3 for file in files]

    def inputs() -> Iterator[Tensor]:
        for file in files:
            luma = (_luma(as_tensor(load(file, 3))) / 255).float()
            yield luma[None] if collate else luma

    def write(predicted: Iterable[Tensor]) -> int:
        for file, count, written, prediction in zip(files, channels, outputs, predicted, strict=True):
            colour = _resized(as_tensor(load(file, 3)).float(), *prediction.shape[-2:])
            # Adding the same to red, green and blue changes the luma alone.
            colour += (prediction.reshape(1, *prediction.shape[-2:]) * 255 - _luma(colour)) * (255 / _SPAN)
            image = Image.fromarray(colour.round().clamp(0, 255).byte().permute(1, 2, 0).numpy())
            image.convert("L" if count == 1 else "RGB").save(content := io.BytesIO(), _LOSSLESS[written.suffix.lower()])
            written.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(written, content.getvalue())
        return len(files)

    return Queries(inputs(), write, notes)


def _output_files(root: Path, files: list[Path], output: Path) -> list[Path]:
    if not root.is_dir() and output.suffix.lower() in _LOSSLESS and not output.is_dir():
        return [output]
    if not output.is_dir() and (output.suffix or output.exists()):
        raise ConfigError(f"--output {output} must be a folder, or for one image a {', '.join(_LOSSLESS)} file.")
    base = root if root.is_dir() else root.parent
    outputs = [output / file.relative_to(base).with_suffix(".png") for file in files]
    taken = {file.resolve() for file in files}
    for written in outputs:
        if written.resolve() in taken:
            raise ConfigError(f"--output: {written} would overwrite an input or another result. Rename one of them.")
        taken.add(written.resolve())
    return outputs


def _luma(colour: Tensor) -> Tensor:
    return torch.tensordot(_LUMA, colour.double(), 1)[None] + _BLACK


def _resized(image: Tensor, height: int, width: int) -> Tensor:
    """With `antialias`, torch uses the kernel of MATLAB's imresize, on which published figures rest."""
    return functional.interpolate(image[None], (height, width), mode="bicubic", antialias=True)[0]


def _pair(file: Path, scale: int, least: int) -> Pair | None:
    """None if a side of the reduced image would be below `least`."""
    luma = _luma(as_tensor(load(file, 3))).round()
    height, width = (side // scale for side in luma.shape[1:])
    if min(height, width) < least:
        return None
    large = luma[:, : height * scale, : width * scale].byte()
    return Pair(_resized(large / 255, height, width), large)


def _scored(file: Path, scale: int, shave: int) -> Pair:
    if pair := _pair(file, scale, least=2 * shave // scale + 1):
        return pair
    raise ConfigError(f"{file} is too small to be scored with data.scale={scale} and data.shave={shave}.")


def _large_enough(files: list[Path], scale: int, patch: int, notes: list[str]) -> list[Pair]:
    pairs = {file: _pair(file, scale, least=patch) for file in files}
    small = [file for file, pair in pairs.items() if pair is None]
    needed = f"{patch * scale} pixels a side (data.patch × data.scale)"
    if len(small) == len(files):
        raise ConfigError(f"No training image has {needed}. Lower data.patch.")
    if small:
        notes.append(f"Training images left out for being under {needed}: {len(small):,}, such as {small[0]}.")
    return [pair for pair in pairs.values() if pair]


def _bicubic_psnr(images: WholeImages, shave: int) -> float:
    enlarged = ((_resized(small, *large.shape[1:]), large / 255) for small, large in images.pairs)
    return sum(float(psnr(as_scored(ours, shave), as_scored(truth, shave))) for ours, truth in enlarged) / len(images)
