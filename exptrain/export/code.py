"""The code that an exported model carries along, and the packages that it needs."""

import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from exptrain.config.groups import PACKAGED
from exptrain.system.failure import is_users_file

_NOT_COPIED = shutil.ignore_patterns("__pycache__", ".*", "starter")
_NOT_THE_USERS = ("__", "exptrain.", "_remote_module_")  # torch 2.9 writes the last into a temporary folder.
_IMPORT = re.compile(r"^\s*(?:import|from)\s+(\w+)", re.MULTILINE)


def users_modules() -> dict[str, Path]:
    """The modules that this process has imported and no package manager installed."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    return {
        name: path
        for name, file in files.items()
        if isinstance(file, str) and is_users_file(file) and not name.startswith(_NOT_THE_USERS)
        if (path := Path(file)).is_absolute() and path.is_file()
        if not {"site-packages", "dist-packages"} & set(path.parts) and name not in ("sitecustomize", "usercustomize")
    }


def copy_code(modules: dict[str, Path], target: Path) -> None:
    """Copies exptrain too: it is on no package index, where its name might be someone else's."""
    shutil.copytree(Path(__file__).parents[1], target / "exptrain", ignore=_NOT_COPIED)
    shutil.copytree(PACKAGED, target / "exptrain/conf", ignore=_NOT_COPIED, dirs_exist_ok=True)
    for name, file in modules.items():
        place = target.joinpath(*name.split(".")[: None if file.stem == "__init__" else -1])
        place.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, place / file.name)


def requirements(modules: dict[str, Path]) -> list[str]:
    """The packages that exptrain and the user's modules need, pinned to the installed versions."""
    ours = [re.split(r"[^\w.-]", line)[0] for line in metadata.requires("exptrain") or [] if "extra ==" not in line]
    imported = {name for file in modules.values() for name in _IMPORT.findall(file.read_text(errors="replace"))}
    owners = metadata.packages_distributions()
    theirs = [owner for name in imported - {"exptrain", *modules} for owner in owners.get(name, [])]
    names = sorted({name.lower().replace("_", "-") for name in (*ours, *theirs)})
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
