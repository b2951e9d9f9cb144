"""`exptrain init`: a small project that trains as it is."""

import shutil
from pathlib import Path

from exptrain.errors import ConfigError

_STARTER = Path(__file__).parent / "template"


def write_project(folder: Path) -> list[Path]:
    """The folder may hold other files, but none is overwritten."""
    sources = [path for path in sorted(_STARTER.rglob("*")) if path.is_file() and path.suffix != ".pyc"]
    written = [folder / source.relative_to(_STARTER) for source in sources]
    for taken in (path for path in written if path.exists() or path.is_symlink()):
        raise ConfigError(f"{taken} exists already. Choose another folder.")
    try:
        for source, path in zip(sources, written, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, path)
        if not (ignored := folder / ".gitignore").exists():
            ignored.write_text("outputs/\n__pycache__/\n")
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename}: {error.strerror}. Choose another folder.") from None
    return written
