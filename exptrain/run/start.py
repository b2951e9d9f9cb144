"""The two ways into a run: a new folder, or one that holds it already."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exptrain.config.amend import amend
from exptrain.config.changes import has_more_to_do, refuse_changes, refuse_missing_logins
from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError, TrainingError
from exptrain.folder import FORMAT, RunFolder, Summary
from exptrain.run.record import first_summary
from exptrain.run.runner import Runner
from exptrain.run.signals import Signals
from exptrain.tracking.address import tracking_uri, uri_on_return

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def start_run(config: Config, path: Path, *, renumber: bool, given: dict[str, Any], quiet: bool) -> Summary:
    """Trains into a new folder. A run that is refused leaves nothing behind."""
    uri = tracking_uri(config.settings.tracking)
    folder = RunFolder.create(path, renumber=renumber)
    if folder.is_taken and any(os.environ.get(name, "0") not in ("", "0") for name in _RESTART_COUNTS):
        return _resume(RunFolder.open(path), config, uri, given, quiet)
    folder.refuse_if_used()
    with Signals() as signals, folder.locked():
        folder.refuse_if_used()
        folder.write_config(config.stored)
        folder.write("summary.json", first_summary(config, uri and without_login(uri)))
        try:
            return Runner(config, folder, uri, given, signals, quiet=quiet).run()
        except ConfigError:
            folder.discard("summary.json", "config.yaml", "logs/setup.log")
            raise


def run_in_sweep(
    config: Config, path: Path, uri: str | None, membership: dict[str, Any], sibling: RunFolder | None
) -> None:
    """Starts or continues one of a sweep's runs, on the same files as `sibling`. The sweep does the tracking."""
    folder = RunFolder.create(path, renumber=False)
    with Signals() as signals, folder.locked():
        if not folder.is_taken:
            folder.write_config(config.stored)
            folder.write("summary.json", first_summary(config, uri) | {"sweep": membership})
        is_new = not folder.summary()["workers"]
        if is_new and sibling:
            marks = sibling.read("fingerprint.json")["marks"]
            of_files = {what: mark for what, mark in marks.items() if " in data." in what}
            folder.write("fingerprint.json", {"format": FORMAT, "marks": of_files})
        try:
            Runner(config, folder, None, {}, signals, quiet=True).run()
        except (ConfigError, TrainingError) as error:
            (folder.logs / "failure.log").write_text(f"{error.details}{error}\n")
            if is_new:
                folder.write("summary.json", folder.summary() | {"status": "failed", "error": str(error)})
            raise


def resume_run(path: str | Path, overrides: Sequence[str], *, given: dict[str, Any], quiet: bool) -> Summary:
    folder = RunFolder.open(path)
    config = amend(folder.config(), overrides)
    for group in ("model", "data"):
        if config.settings.choices[group] == "python" and group not in given:
            raise ConfigError(f"This run got its {group} from Python. Pass it again: exptrain.resume(DIR, {group}=…).")
        if config.settings.choices[group] != "python" and group in given:
            raise ConfigError(f"This run builds its {group} from its config, so resume takes no {group}=.")
    refuse_missing_logins(config.settings)
    uri = uri_on_return(config, folder.summary()["mlflow"]["tracking_uri"], overrides)
    return _resume(folder, config, uri, given, quiet)


def _resume(folder: RunFolder, config: Config, uri: str | None, given: dict[str, Any], quiet: bool) -> Summary:
    with Signals() as signals, folder.locked():
        before = folder.config()
        refuse_changes(before, config.stored)
        runner = Runner(config, folder, uri, given, signals, quiet=quiet)
        if folder.summary()["status"] == "finished" and not has_more_to_do(before, config.stored):
            return runner.recall()
        return runner.run()
