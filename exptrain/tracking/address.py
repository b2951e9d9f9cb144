"""Which MLflow store a run goes to, known without importing MLflow."""

import os
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import quote, unquote

from exptrain.config.resolved import Config
from exptrain.config.secrets import HIDDEN, usable_without_login, without_login
from exptrain.config.settings import Tracking
from exptrain.errors import ConfigError

DEFAULT_STORE = Path("outputs/mlflow.db")
_SQLITE = "sqlite:///"


def tracking_uri(settings: Tracking) -> str | None:
    return resolve_uri(settings.uri) if settings.enabled else None


def uri_on_return(config: Config, recorded: str | None, overrides: Sequence[str]) -> str | None:
    """The store of a resumed run. `tracking.uri` counts only if it is an override or comes from the environment."""
    tracking = config.settings.tracking
    is_typed = any(word.lstrip("+").startswith("tracking.uri=") for word in overrides)
    is_current = is_typed or "${" in str(config.stored["tracking"]["uri"])
    return returning_uri(recorded, tracking.uri if is_current else None) if tracking.enabled else None


def returning_uri(recorded: str | None, given: str | None) -> str:
    """The `given` store, or else the one that the run `recorded`, or the default if that one is gone."""
    if given and HIDDEN not in given:
        return resolve_uri(given)
    is_gone = not recorded or ((path := sqlite_path(recorded)) and not path.exists() and not promise_of(path).exists())
    bare, in_environment = usable_without_login(recorded or ""), os.environ.get("MLFLOW_TRACKING_URI", "")
    return resolve_uri(None) if is_gone or usable_without_login(without_login(in_environment)) == bare else bare


def promise_of(store: Path) -> Path:
    """A marker file which says that the store is yet to be created, so that it is not taken for deleted."""
    return store.with_name(f".{store.name}.awaited")


def resolve_uri(given: str | None) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return sqlite_uri(DEFAULT_STORE)
    if path := sqlite_path(uri) or (Path(uri) if uri.endswith(".db") and "://" not in uri else None):
        if path.is_dir():
            raise ConfigError(f"tracking.uri: {path} is a folder. Name a file in it, such as mlflow.db.")
        return sqlite_uri(path)
    plugins = metadata.entry_points(group="mlflow.tracking_store").names
    if re.split(r"[:+]", uri)[0] not in ("http", "https", "postgresql", "mysql", "mssql", "databricks", *plugins):
        source = "tracking.uri" if given else "MLFLOW_TRACKING_URI"
        raise ConfigError(
            f"{source}={without_login(uri)} is neither a database nor a server. "
            "Write sqlite:///path/to/mlflow.db or http://host:5000."
        )
    return uri


def sqlite_uri(path: Path) -> str:
    return _SQLITE + re.sub(r"[%?#]", lambda found: quote(found[0]), str(path.expanduser().absolute()))


def sqlite_path(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])) if uri.startswith(_SQLITE) else None
