"""What runs, params and metrics are called in MLflow."""

import re
from typing import Any

from exptrain.storage.folder import RunFolder, Summary, SweepFolder

_LONGEST_KEY = 250


def mlflow_key(name: str) -> str:
    return re.sub(r"[^\w./: -]|(?<![^/])\.+(?![^/])|^/|/$|/(?=/)", "_", name)[:_LONGEST_KEY]


def id_filter(folder_id: str) -> str:
    """Finds the MLflow run of a run or a sweep."""
    return f"tags.`exptrain.id` = '{int(folder_id, 16):032x}'"


def run_name(folder: RunFolder, config: dict[str, Any], summary: Summary) -> str:
    """The UI cuts names short, so they begin with the folder's number or time, or else with some of the run's id."""
    sweep, choices = summary.get("sweep"), config["choices"]
    if not sweep and config["tracking"]["run_name"]:
        return str(config["tracking"]["run_name"])
    is_nested = sweep and not SweepFolder(folder.path.parent).is_taken  # Then other folders may have its number.
    lead = folder.path.name if re.fullmatch(r"[\d-]+", folder.path.name) and not is_nested else summary["id"][:4]
    rest = sweep["run_name"] if sweep else f"{choices['strategy']} {choices['model']} {choices['data']}"
    return f"{lead} {rest}"
