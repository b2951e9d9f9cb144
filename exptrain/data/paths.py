"""Finding what `data.path` names."""

import os
from pathlib import Path

from exptrain.errors import ConfigError, suggest


def existing(path: str, key: str = "data.path", source: str | None = None) -> Path:
    """`source` says where the data is published, for when it is absent."""
    found = Path(path).expanduser()
    if found.exists():
        return found
    missing = next(step for step in (found, *found.parents) if step.parent.exists())
    neighbours = [entry.name for entry in missing.parent.iterdir()] if missing.parent.is_dir() else []
    hint = suggest(missing.name, neighbours)
    advice = " ".join(filter(None, [hint if hint.endswith("?") else None, source]))
    raise ConfigError(f"{key}={path}: there is no {missing.absolute()}. {advice}".strip())


def download_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "exptrain"
