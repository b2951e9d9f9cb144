"""Opens an MLflow store, and creates it if need be. Several runs may do so at the same time."""

import itertools
import os
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from exptrain.errors import ExptrainError
from exptrain.system.files import write_atomically
from exptrain.tracking.address import promise_of, sqlite_path, sqlite_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Experiment

QUIET_ENVIRONMENT = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# MLflow's own retries block one call for four minutes. We retry from the folder instead.
_TIMEOUTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30", "PGCONNECT_TIMEOUT": "20"}
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


def import_mlflow() -> None:
    os.environ.update(_TIMEOUTS | dict(os.environ) | QUIET_ENVIRONMENT)
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401


def open_store(uri: str, registry_uri: str | None = None) -> "MlflowClient":
    import_mlflow()
    from mlflow import MlflowClient

    for each in dict.fromkeys([uri, registry_uri or uri]):
        _prepare(each)
    return MlflowClient(uri, registry_uri=registry_uri or uri)


def open_experiment(client: "MlflowClient", uri: str, name: str) -> "Experiment":
    """A deleted experiment still holds its name, and restoring it would bring back its runs. `NAME (2)` follows it."""
    names = itertools.chain([name], (f"{name} ({number})" for number in itertools.count(2)))
    found = (client.get_experiment_by_name(each) or _new_experiment(client, uri, each) for each in names)
    return next(experiment for experiment in found if experiment.lifecycle_stage != "deleted")


def _new_experiment(client: "MlflowClient", uri: str, name: str) -> "Experiment":
    from mlflow.exceptions import MlflowException

    # For a database the default would be `mlruns`, wherever the reader happens to be.
    beside = path.parent if (path := sqlite_path(uri)) else Path("outputs").absolute()
    location = (beside / "mlartifacts").as_uri() if uri.startswith(_DATABASES) else None
    try:
        made = client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"})
    except MlflowException as error:
        if experiment := client.get_experiment_by_name(name):  # Another run made it just now.
            return experiment
        raise ExptrainError(f"The experiment {name!r} could not be created: {error}") from error
    return client.get_experiment(made)


def _prepare(uri: str) -> None:
    import sqlalchemy

    if (path := sqlite_path(uri)) and not _exists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not _exists(path):
                _make_sqlite(path)
                promise_of(path).unlink(missing_ok=True)
    elif uri.startswith(_DATABASES) and not path:
        # MLflow would try a database that is down, or a wrong password, for two minutes.
        sqlalchemy.create_engine(uri, poolclass=sqlalchemy.NullPool).connect().close()


def _exists(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _make_sqlite(path: Path) -> None:
    """Builds it under another name first, since a store whose creation was cut short cannot be opened."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    with tempfile.TemporaryDirectory(prefix="exptrain-") as scratch:
        draft = Path(scratch) / "mlflow.db"
        SqlAlchemyStore(sqlite_uri(draft), (path.parent / "mlartifacts").as_uri()).engine.dispose()
        write_atomically(path, draft.read_bytes())
