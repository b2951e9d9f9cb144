"""Uploads what hooks saved under `artifacts/`: images by step, and the other files as they are."""

import functools
import re
from pathlib import Path

from mlflow import MlflowClient
from mlflow.utils.mlflow_tags import MLFLOW_LOGGED_IMAGES
from PIL import Image

from exptrain.tracking.artifacts import Artifacts

_FOLDER = "artifacts"
_SAVED = re.compile(r"(?P<name>.+)-(?P<step>\d{9})\.(png|txt|json)")
# The second of the two files that `log_image` writes.
_LOGGED_IMAGE = re.compile(r"images/(?P<key>.+)\+step\+(?P<step>\d+)\+timestamp\+.*\+compressed\.webp")


class HookFiles:
    def __init__(self, run_folder: Path, client: MlflowClient, run_id: str, artifacts: Artifacts) -> None:
        self._folder, self._client, self._run_id, self._artifacts = run_folder / _FOLDER, client, run_id, artifacts
        self._sent: set[str] = set()

    def upload(self) -> None:
        """Asks the store what it has, since `log_image` would add an image again whose answer was lost."""
        new = sorted(path for path in self._folder.glob("*") if path.name not in self._sent)
        saved = [(path, match) for path in new if (match := _SAVED.fullmatch(path.name))]
        if saved:  # The store may refuse even to list its files.
            self._artifacts.send(
                f"{_FOLDER}/", functools.partial(self._upload, saved), version=len(saved) + len(self._sent)
            )

    def _upload(self, saved: list[tuple[Path, re.Match[str]]]) -> None:
        files, images = self._listed(_FOLDER), self._logged_images()
        for path, match in saved:
            key, step = _image_key(match["name"]), int(match["step"])
            name = f"{_FOLDER}/{path.name}"
            if path.suffix == ".png":
                log = functools.partial(self._log_image, path, key, step)
                is_answered = (key, step) in images or self._artifacts.send(name, log)
            else:
                is_answered = name in files or self._artifacts.send_file(path, _FOLDER)
            if is_answered:
                self._sent.add(path.name)

    def _log_image(self, path: Path, key: str, step: int) -> None:
        with Image.open(path) as image:
            self._client.log_image(self._run_id, image, key=key, step=step, synchronous=True)

    def _listed(self, folder: str) -> set[str]:
        return {file.path for file in self._client.list_artifacts(self._run_id, folder)}

    def _logged_images(self) -> set[tuple[str, int]]:
        matches = filter(None, map(_LOGGED_IMAGE.fullmatch, self._listed("images")))
        images = {(match["key"], int(match["step"])) for match in matches}
        if images:  # The UI looks for images only under this tag, which an outage may have cut off.
            self._client.set_tag(self._run_id, MLFLOW_LOGGED_IMAGES, True, synchronous=True)
        return images


def _image_key(name: str) -> str:
    """MLflow takes only these characters. Others become their codes, so that two names stay two."""
    return re.sub(r"[^a-zA-Z0-9_. -]", lambda other: f"_{ord(other[0]):x}", name)
