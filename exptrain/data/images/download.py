"""Fetching one of torchvision's data sets."""

import socket
from pathlib import Path

from filelock import FileLock

from exptrain.data.paths import download_folder
from exptrain.errors import ConfigError

_SILENCE_SECONDS = 30


def download(name: str) -> Path:
    """The folder that holds it. Runs that start together download it once."""
    import torchvision

    folder = download_folder()
    folder.mkdir(parents=True, exist_ok=True)
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SILENCE_SECONDS)
    try:
        with FileLock(folder / f"{name}.lock"):
            getattr(torchvision.datasets, name)(str(folder), download=True)
    except (OSError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ConfigError(f"Could not download {name} ({reason}). Set data.path to a copy of it.") from None
    finally:
        socket.setdefaulttimeout(usual_timeout)
    return folder
