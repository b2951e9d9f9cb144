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
