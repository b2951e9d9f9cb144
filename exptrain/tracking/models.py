"""MLflow's model format, and its registry."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from exptrain.config.secrets import without_login
from exptrain.errors import ExptrainError
from exptrain.storage.folder import RunFolder
from exptrain.tracking.address import registry_uri, returning_uri
from exptrain.tracking.store import import_mlflow, open_store
from exptrain.tracking.sync import PATIENCE_SECONDS, reason_of, upload_all


class RequestColumn(NamedTuple):
    name: str
    kind: str
    """One of MLflow's types, or `any`."""
    required: bool = True


class RequestArray(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


Fields = list[RequestColumn] | RequestArray


def save(
    path: Path, loader: str, data: Path, code: list[Path], requirements: list[str], inputs: Fields | None, output: Any
) -> None:
    """`output` is an example of a prediction, or None."""
    import_mlflow()
    import mlflow.pyfunc

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example was not provided")  # We have tried one ourselves.
        mlflow.pyfunc.save_model(
            str(path),
            loader_module=loader,
            data_path=str(data),
            code_paths=[str(entry) for entry in code],
            signature=_signature(inputs, output) if inputs else None,
            pip_requirements=requirements,
        )


def publish(folder: RunFolder, model: Path, name: str | None, given_uri: str | None) -> list[str]:
    """Adds the model to the folder's MLflow run, and with a `name` to the registry. Returns the URIs that load it."""
    uri = returning_uri(folder.summary()["mlflow"]["tracking_uri"], given_uri)
    registry = registry_uri(uri) if name else uri
    run_id = upload_all(folder, uri).run_ids[folder.path]
    from mlflow.exceptions import MlflowException
    from mlflow.models import Model

    # A registered version must not change when the run trains on and is exported again.
    place = f"models/{Model.load(str(model)).model_uuid}" if name else "model"
    with _offering(model, uri):
        open_store(uri).log_artifacts(run_id, str(model), place)
    if not name:
        return [f"runs:/{run_id}/{place}"]
    with _offering(model, registry):
        client = open_store(uri, registry)
        try:
            client.create_registered_model(name)
        except MlflowException as refusal:
            try:
                client.get_registered_model(name)  # Others may add versions to a model that they may not create.
            except MlflowException:
                raise refusal from None
        version = client.create_model_version(name, f"{client.get_run(run_id).info.artifact_uri}/{place}", run_id)
    return [f"runs:/{run_id}/{place}", f"models:/{name}/{version.version}"]


@contextlib.contextmanager
def _offering(model: Path, uri: str) -> Iterator[None]:
    from exptrain.tracking.patience import patient_requests

    try:
        with patient_requests(PATIENCE_SECONDS):
            yield
    except Exception as error:  # Each database and each artifact store has errors of its own.
        reason = reason_of(error, uri)
        raise ExptrainError(f"The model is in {model}, but {without_login(uri)} did not take it: {reason}") from None


def bad_request(message: str) -> Exception:
    """MLflow's server shows the message of no other exception."""
    from mlflow.exceptions import MlflowException

    return MlflowException.invalid_parameter_value(message)  # type: ignore[no-any-return]


def _signature(inputs: Fields, prediction: Any) -> Any:
    from mlflow.models import ModelSignature, infer_signature
    from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

    if not isinstance(inputs, RequestArray):
        columns = [ColSpec(AnyType() if kind == "any" else kind, name, required) for name, kind, required in inputs]
        outputs = None if prediction is None else infer_signature(None, prediction).outputs
        return ModelSignature(Schema([*columns]), outputs)
    is_fixed, arrays = -1 not in inputs.shape[1:], prediction or {}
    shapes = {name: (-1, *(n if is_fixed else -1 for n in array.shape[1:])) for name, array in arrays.items()}
    specs = [TensorSpec(np.dtype(arrays[name].dtype.type), shape, name) for name, shape in shapes.items()]
    request = Schema([TensorSpec(np.dtype(inputs.dtype), inputs.shape)])
    return ModelSignature(request, Schema([*specs]) if specs else None)
