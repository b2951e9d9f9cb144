"""A folder of images for each class."""

import unicodedata
from pathlib import Path
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from exptrain.data.arrays.inspection import findings, glimpse
from exptrain.data.base import Batched, Data, Fitted, Part
from exptrain.data.images.files import BRIGHTEST, find_images, is_folder, is_visible, load, peek
from exptrain.data.images.fitting import check_transforms, fitted_moments, fitted_white
from exptrain.data.images.pixels import saved_moments
from exptrain.data.images.predictions import image_queries
from exptrain.data.images.store import ImageStore
from exptrain.data.images.transformed import Transformed
from exptrain.data.images.transforms import Pipelines, Steps, built, transformed
from exptrain.data.parts import PARTS, find_parts
from exptrain.data.queries import Queries
from exptrain.data.split import Splitter
from exptrain.errors import ConfigError, suggest
from exptrain.system.memory import memory_limit
from exptrain.system.wording import listed

REQUEST_FORMAT = "exptrain.export.formats.Images"
RESUMES_AS_FITTED = True
GUESSES_TASK = True  # A run with its own step may ignore the labels.
Side = Annotated[int, Field(ge=1, le=8192)]
Size = Annotated[tuple[Side, Side], BeforeValidator(lambda value: (value, value) if isinstance(value, int) else value)]
Color = Literal["auto", "gray", "rgb"]

_LARGEST_KEPT, _USUAL_SIZE = 256, (64, 64)


def read(
    split: Splitter,
    path: str,
    val_path: str | None = None,
    test_path: str | None = None,
    size: Size | None = None,
    color: Color = "auto",
    augment: Steps = None,
    transforms: Steps = None,
    cache_mb: Annotated[float, Field(ge=0, le=1e9)] | None = None,
    source: str | None = None,
    train_transforms: Steps = None,
    *,
    task: str = "auto",
    fitted: Fitted | None = None,
) -> Data:
    pipelines = Pipelines.of(augment, transforms, train_transforms)
    steps = pipelines.evaluation
    notes: list[str] = []
    folders = find_parts(path, val_path, test_path, source, is_folder, notes)
    found = {part: _list_classes(folder, notes) for part, folder in folders.items()}
    classes = list(fitted.classes or []) if fitted else list(found["train"])
    task = _checked_task(task, classes, path)
    notes.append(f"The classes are the folders {listed(classes, 20)}.")
    labels = {part: _labels(by_class, classes, folders[part]) for part, by_class in found.items()}
    files = {part: [file for some in by_class.values() for file in some] for part, by_class in found.items()}
    cut = split.cut_by_class(len(files["train"]), labels["train"], own=files)
    if fitted:
        channels, size, white = _saved_format(fitted, color, size)
    else:
        training = [files["train"][row] for row in cut.train.tolist()]
        channels, size = _format(training, color, size, bool(steps), notes)
        is_plain = channels == 1 and not steps and pipelines.training is None
        white = fitted_white(training, can_keep_counts=is_plain, notes=notes)

    sets, room = {}, memory_limit() // 4 if cache_mb is None else int(cache_mb * 2**20)
    for part in files:
        sets[part] = Transformed(store := ImageStore(files[part], channels, size, room, white), labels[part], steps)
        room -= store.held_bytes
    if on_demand := sum(images.store.on_demand for images in sets.values()):
        notes.append(f"{on_demand:,} images do not fit data.cache_mb, and are decoded each time they are needed.")
    check_transforms(list(sets.values()), pipelines)
    moments = saved_moments(fitted) if fitted else fitted_moments(sets["train"], cut.train, notes)

    plain = {part: images.finished(moments, steps) for part, images in sets.items()}
    _, val, test = parts = cut.of(plain["train"], val=plain.get("val"), test=plain.get("test"))
    trained = plain["train"] if pipelines.training is None else sets["train"].finished(moments, pipelines.training)
    fit = {"channels": channels, "size": size, "mean": moments[0].tolist(), "deviation": moments[1].tolist()}
    fit |= {} if white == BRIGHTEST else {"white": white}
    if not fitted and all(isinstance(part.dataset, Batched) for part in parts):
        notes += findings({name: glimpse(part) for name, part in zip(PARTS, parts, strict=True) if len(part)})
    return Data(Part(trained, cut.train), val, test, task, classes, preprocessing=fit, notes=notes)


def read_queries(
    source: str,
    output: Path,
    fitted: Fitted,
    size: Size | None = None,
    color: Color = "auto",
    transforms: Steps = None,
    *,
    collate: bool = True,
) -> Queries:
    steps, saved = built(transforms, "data.transforms"), _saved_format(fitted, color, size)
    return image_queries(source, output, fitted, lambda file: transformed(load(file, *saved), steps, file), collate)


def _list_classes(root: Path, notes: list[str]) -> dict[str, list[Path]]:
    by_class: dict[str, list[Path]] = {}
    images = find_images(root, notes)
    loose = [file for file in images if root in (file, file.parent)]
    for file in images:
        if root not in (file, file.parent):
            # macOS spells accents apart from their letters.
            by_class.setdefault(unicodedata.normalize("NFC", file.parts[len(root.parts)]), []).append(file)
    if not by_class:
        raise ConfigError(f"{root} needs a folder of images for each class, such as {Path(root.name, 'cat', '1.jpg')}.")
    if loose:
        notes.append(f"Images left out for lying in no class's folder: {len(loose):,}, such as {loose[0]}.")
    folders = {unicodedata.normalize("NFC", entry.name) for entry in root.iterdir() if entry.is_dir()}
    if empty := sorted(filter(is_visible, folders - by_class.keys())):
        notes.append(f"Folders left out for holding no images: {len(empty):,}, such as {root / empty[0]}.")
    return dict(sorted(by_class.items()))


def _checked_task(task: str, classes: list[str], path: str) -> str:
    if len(classes) < 2:
        raise ConfigError(f"data.path={path} has only the class {classes[0]}. Name the folder that holds the classes.")
    if task not in ("auto", "classification") and (task, len(classes)) != ("binary", 2):
        raise ConfigError(f"task={task} does not fit {len(classes)} folders of images. Use task=classification.")
    return "classification" if task == "auto" else task


def _labels(by_class: dict[str, list[Path]], classes: list[str], root: Path) -> Tensor:
    places = {name: place for place, name in enumerate(classes)}
    for name in sorted(by_class.keys() - places.keys()):
        raise ConfigError(f"{root / name}: the training images have no such class. {suggest(name, classes)}")
    return torch.tensor([places[name] for name, files in by_class.items() for _ in files])


def _format(
    files: list[Path], color: str, size: tuple[int, int] | None, has_transforms: bool, notes: list[str]
) -> tuple[int, tuple[int, int] | None]:
    """The channels, and the size. Without a size, the transforms get each image as it is."""
    needs_size = size is None and not has_transforms
    found = {peek(file) for file in files} if color == "auto" or needs_size else set()
    is_gray = all(gray for gray, _ in found) if color == "auto" else color == "gray"
    if needs_size:
        size, *others = {own for _, own in found}
        size = _USUAL_SIZE if others or max(size) > _LARGEST_KEPT else size
        notes.append(f"Images are read at a height of {size[0]} and a width of {size[1]}; data.size changes that.")
    return 1 if is_gray else 3, size


def _saved_format(
    fitted: Fitted, color: str, size: tuple[int, int] | None
) -> tuple[int, tuple[int, int] | None, int | None]:
    channels, saved = fitted.preprocessing["channels"], fitted.preprocessing["size"]
    if color not in ("auto", "gray" if channels == 1 else "rgb") or (size and list(size) != saved):
        raise ConfigError("data.size and data.color are saved with the model, and cannot change after training.")
    return channels, (saved[0], saved[1]) if saved else None, fitted.preprocessing.get("white", BRIGHTEST)
