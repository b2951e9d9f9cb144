"""The config groups, and where their packaged options lie."""

from pathlib import Path

GROUPS = ("strategy", "data", "split", "model", "task", "optimizer", "scheduler", "experiment")

PRIMARY = "exptrain"
"""Not `config`, so that a config.yaml of the user's own project does not replace it."""

_PACKAGE = Path(__file__).resolve().parents[1]
# In a checkout conf/ lies beside the package; in a wheel, inside it.
PACKAGED = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def packaged_options(group: str) -> list[str]:
    return sorted(path.stem for path in (PACKAGED / group).glob("*.yaml"))


def users_folders(config_dir: str | Path | None = None) -> list[Path]:
    """The user's config folders, highest priority first."""
    found = (Path(folder).resolve() for folder in (config_dir, "conf") if folder is not None)
    return [folder for folder in dict.fromkeys(found) if folder.is_dir() and folder != PACKAGED]


def all_options(group: str, config_dir: str | Path | None = None) -> list[str]:
    """The user's own options come first."""
    own = sorted(path.stem for folder in users_folders(config_dir) for path in (folder / group).glob("*.yaml"))
    return list(dict.fromkeys([*own, *packaged_options(group)]))


def shadowing(choices: dict[str, str]) -> list[Path]:
    """The files in ./conf that took the place of packaged ones. They may belong to another program."""
    names = [f"{PRIMARY}.yaml", *(f"{group}/{option}.yaml" for group, option in choices.items())]
    files = (Path("conf", name) for name in names if users_folders() and (PACKAGED / name).is_file())
    return [file for file in files if file.is_file()]
