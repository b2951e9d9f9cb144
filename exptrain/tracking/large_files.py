"""Hands files to MLflow, without a second copy of the weights where its artifacts lie on the same disk."""

from pathlib import Path
from urllib.parse import urlparse

from mlflow import MlflowClient
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from exptrain.system.files import link_or_copy


def log_or_link(client: MlflowClient, run_id: str, path: Path, folder: str | None = None) -> None:
    """As `log_artifact`. A hard link is safe, since a run replaces its weights and never writes into their files."""
    if path.suffix == ".pt" and _is_local(root := client.get_run(run_id).info.artifact_uri):
        target = Path(LocalArtifactRepository(root).artifact_dir, folder or "", path.name)
        target.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(path.resolve(), target)
    else:
        client.log_artifact(run_id, str(path), folder)


def _is_local(uri: str) -> bool:
    return (address := urlparse(uri)).scheme in ("", "file") and not address.netloc
