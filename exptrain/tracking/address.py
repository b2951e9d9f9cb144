"""Which MLflow store a run goes to, known without importing MLflow."""

import os
import re
import shlex
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from urllib.parse import quote, unquote, unquote_to_bytes

from exptrain.config.hydra_job import environment_of
from exptrain.config.resolved import Config
from exptrain.config.secrets import HIDDEN, split_login, usable_without_login, without_login
from exptrain.errors import ConfigError
from exptrain.storage.folder import Folder, SweepFolder

DEFAULT_STORE = Path("outputs/mlflow.db")
_SQLITE = "sqlite:///"
_SERVERS = ("http", "https", "postgresql", "mysql", "mssql")


def tracking_uri(config: Config, folder: Folder) -> str | None:
    """The store of a new run or sweep. The config of a rerun has lost the login."""
    tracking = config.placed(folder.places()).settings.tracking
    if not tracking.enabled:
        return None
    with environment_of(config.settings):
        return returning_uri(tracking.uri, None) if HIDDEN in str(tracking.uri) else resolve_uri(tracking.uri)


def uri_on_return(config: Config, folder: Folder, overrides: Sequence[str]) -> str | None:
    """The store of a resumed run. `tracking.uri` counts only if it is an override or comes from the environment."""
    tracking, recorded = config.placed(folder.places()).settings.tracking, folder.summary()["mlflow"]["tracking_uri"]
    is_typed = any(word.lstrip("+").startswith("tracking.uri=") for word in overrides)
    is_current = is_typed or "${" in str(config.stored["tracking"]["uri"])
    with environment_of(config.settings):
        return returning_uri(recorded, tracking.uri if is_current else None) if tracking.enabled else None


def returning_uri(recorded: str | None, given: str | None) -> str:
    """The `given` store, or else the one that the run `recorded`, or the default if that one is gone."""
    if given and HIDDEN not in given:
        return resolve_uri(given)
    is_gone = not recorded or ((path := sqlite_path(recorded)) and not path.exists() and not promise_of(path).exists())
    usable = usable_without_login(recorded or "")
    if re.match(r"https?://[^/?#@]*:\d+[/?#]", usable):  # That was its host, so no later `@` may end a login.
        usable = usable.replace("@", "%40")
    known, in_environment = (
        usable_without_login(without_login(_escaped(uri))) for uri in (usable, os.getenv("MLFLOW_TRACKING_URI", ""))
    )
    return resolve_uri(None) if is_gone or in_environment == known else usable


def how_to_look(uri: str, folder: Folder, page: str) -> str:
    """The link to a server's `page`, or else the command that shows the folder."""
    if uri.startswith("http"):
        return f"at {link_to(uri, page)}"
    words, usual = ["exptrain", "ui"], os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(DEFAULT_STORE)
    if isinstance(folder, SweepFolder):
        words.append(os.path.relpath(folder.path) if folder.path.is_relative_to(Path.cwd()) else str(folder.path))
    return f"with: {shlex.join(words if uri == usual else [*words, '--uri', without_login(uri)])}"


def link_to(server: str, page: str) -> str:
    return usable_without_login(without_login(server)).rstrip("/") + page


def promise_of(store: Path) -> Path:
    """A marker file which says that the store is yet to be created, so that it is not taken for deleted."""
    return store.with_name(f".{store.name}.awaited")


def resolve_uri(given: str | None) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        return sqlite_uri(DEFAULT_STORE)
    plugins = metadata.entry_points(group="mlflow.tracking_store").names
    return _checked(uri, "tracking.uri" if given else "MLFLOW_TRACKING_URI", ("databricks", *plugins))


def registry_uri(tracking: str) -> str:
    """Where models are registered: with the runs, unless `MLFLOW_REGISTRY_URI` names another place."""
    if not (uri := os.environ.get("MLFLOW_REGISTRY_URI")):
        return tracking
    plugins = metadata.entry_points(group="mlflow.model_registry_store").names
    return _checked(uri, "MLFLOW_REGISTRY_URI", ("databricks", "databricks-uc", "uc", *plugins))


def _checked(uri: str, source: str, other_schemes: Sequence[str]) -> str:
    if path := sqlite_path(uri) or (Path(uri) if uri.endswith(".db") and "://" not in uri else None):
        if path.is_dir():
            raise ConfigError(f"{source}: {path} is a folder. Name a file in it, such as mlflow.db.")
        return sqlite_uri(path)
    if (kind := re.split(r"[:+]", uri)[0]) in other_schemes:
        return uri
    if kind not in _SERVERS or not re.match(r"[\w+]+://", uri):
        shown = without_login(uri) if re.match(r"[\w+-]+://", uri) else re.sub(r".*@|\?.*", HIDDEN, uri)
        raise ConfigError(
            f"{source}={shown} is neither a database nor a server. "
            "Write sqlite:///path/to/mlflow.db or http://host:5000."
        )
    _, login, rest = split_login(uri)
    # Under the wrong reading a piece of the password is looked up as a host, or the password goes to a stranger.
    if re.search(r":.*@.*[/?]|\?[\w-]+=", login) or (kind.startswith("http") and re.match(r"[^:]*:\d+[/?#]", login)):
        raise ConfigError(
            f"{source} has an @ that may or may not end a password. Keep only the @ before the host, and write any "
            "other as %40. In a password, also write / as %2F, ? as %3F and # as %23."
        )
    if re.match(r"[^/?:\[]*:\d*[^\d/?]", rest):
        raise ConfigError(f"{source} has a port that is no number. If that is a password, add @ and the host after it.")
    return _escaped(uri)


def _escaped(uri: str) -> str:
    """With the login percent-encoded, every library finds the same host in it."""
    scheme, login, rest = split_login(uri)
    if scheme.partition("+")[0] not in _SERVERS:
        return uri
    login = ":".join(quote(unquote_to_bytes(part), safe="") for part in login.split(":", 1))
    place = re.split(r"[/?]", rest)[0]
    path, mark, query = rest.removeprefix(place).partition("?")
    if ":" in place and not scheme.startswith("http"):  # SQLAlchemy would take all from the port on for a password.
        path = path.replace("@", "%40")
    return f"{scheme}://{login}{'@' * bool(login)}{place}{path}{mark}{query.replace('@', '%40')}"


def sqlite_uri(path: Path) -> str:
    return _SQLITE + re.sub(r"[%?#]", lambda found: quote(found[0]), str(path.expanduser().absolute()))


def sqlite_path(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])) if uri.startswith(_SQLITE) else None
