"""Finding the training, validation and test parts of data that comes cut into files or folders."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from exptrain.data.paths import existing
from exptrain.errors import ConfigError

PARTS = ("train", "val", "test")
PART_OF_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def parts_by_name(present: Iterable[str]) -> dict[str, str]:
    """`PART_OF_NAME` with `eval`, which means validation, or test if another of the `present` names does."""
    has_val = any(PART_OF_NAME.get(name) == "val" for name in present)
    return PART_OF_NAME | dict.fromkeys(("eval", "evaluation"), "test" if has_val else "val")


def parts_in_names(names: Iterable[str]) -> list[str | None]:
    """The one part, if any, that a word in each name stands for, as in `test.h5` or `ply_train0.h5`."""
    words = [re.findall(r"[^\W\d_]+", name.lower()) for name in names]
    part_of = parts_by_name(word for some in words for word in some)
    found = [{part_of[word] for word in some if word in part_of} for some in words]
    return [parts.pop() if len(parts) == 1 else None for parts in found]


def find_parts(
    path: str,
    val_path: str | None,
    test_path: str | None,
    source: str | None,
    is_part: Callable[[Path], bool],
    notes: list[str],
) -> dict[str, Path]:
    """Each part's file or folder: from `val_path` and `test_path`, or else from the names inside `path`."""
    root = existing(path, "data.path", source)
    entries = sorted(filter(is_part, root.iterdir())) if root.is_dir() else []
    names = [(entry.name if entry.is_dir() else entry.stem).lower() for entry in entries]
    found, part_of = {}, parts_by_name(names)
    for part in PARTS:
        named = [entry for entry, name in zip(entries, names, strict=True) if part_of.get(name) == part]
        if len(named) > 1:
            raise ConfigError(f"data.path={path} holds both {named[0].name} and {named[1].name}. Move one away.")
        if named:
            found[part] = named[0]
    # A lone folder called `train` may be a class, beside `bus` and `car`.
    is_cut = "train" in found and (len(found) > 1 or len(entries) == 1 or found["train"].is_file())
    parts = found if is_cut else {"train": root}
    for part, given in (("val", val_path), ("test", test_path)):
        if given is not None:
            parts[part] = existing(given, f"data.{part}_path", source)
    if len(parts) > 1 or is_cut:
        notes.append(f"Parts: {'; '.join(f'{part} from {place}' for part, place in parts.items())}.")
    return parts


def require_task(task: str, wanted: str, reader: str) -> None:
    if task not in ("auto", wanted):
        raise ConfigError(f"data={reader} works only with task={wanted}, not task={task}.")
