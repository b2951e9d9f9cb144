"""Starts a run in a new folder, or resumes the one in an existing folder."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exptrain.cluster.hosts import Hosts
from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.cluster.restarts import Bookmark
from exptrain.config import changes
from exptrain.config.amend import amend
from exptrain.config.resolved import Config, flatten
from exptrain.config.targets import FROM_PYTHON, functions_in
from exptrain.errors import ConfigError, TrainingError
from exptrain.run.multi_host import config_errors_shared, launcher_environment_for, run_on_hosts
from exptrain.run.record import write_first_files
from exptrain.run.runner import Runner
from exptrain.run.signals import Signals
from exptrain.storage.folder import FORMAT, RunFolder, Summary, is_file_checksum
from exptrain.tracking.address import tracking_uri, uri_on_return

_OF_READING = ("preprocessing.json", "fingerprint.json")


def start_run(config: Config, path: Path, *, renumber: bool, given: dict[str, Any], quiet: bool) -> Summary:
    """Trains into a new folder. A job that was restarted or requeued resumes the folder that it made before."""
    env = launcher_environment_for(config)
    bookmark = Bookmark(env, config.stored, None if renumber else path)
    earlier = bookmark.folder()

    def lead(hosts: Hosts) -> Summary:
        if earlier:
            bookmark.keep(earlier)
            folder = RunFolder.open(earlier)
            return _resume(folder, config, tracking_uri(config, folder), given, quiet, hosts)
        folder = RunFolder.create(path, renumber=renumber)
        folder.refuse_if_used()
        with Signals() as signals, folder.locked():
            folder.refuse_if_used()
            try:
                uri = tracking_uri(config, folder)
                write_first_files(folder, config, uri)
                if config.origin.get("repeats"):
                    _take_over_reading(RunFolder(config.origin["rerun_of"]), folder)
                bookmark.keep(folder.path)
                return Runner(config, folder, uri, given, signals, quiet=quiet, hosts=hosts).run()
            except ConfigError:
                bookmark.discard()
                folder.discard("summary.json", "config.yaml", "logs/setup.log", *_OF_READING)
                raise

    return run_on_hosts(env, config, lead, has_folder=bool(earlier), given=given)


def _take_over_reading(original: RunFolder, folder: RunFolder) -> None:
    """As on resuming, the data must be the same, and is read by the rules that the original began with."""
    for name in _OF_READING:
        if (original.path / name).exists():
            folder.write(name, original.read(name))


def run_in_sweep(
    config: Config, path: Path, uri: str | None, membership: dict[str, Any], sibling: RunFolder | None, multi_host: bool
) -> None:
    """Starts or resumes one of a sweep's runs, whose data files must be those of `sibling`. The sweep feeds MLflow.

    With `multi_host`, the run is a Slurm job of its own, and every task of that job makes this call.
    """

    def lead(hosts: Hosts) -> Summary:
        folder = RunFolder.create(path, renumber=False)
        with Signals() as signals, folder.locked():
            if not folder.is_taken:
                write_first_files(folder, config, uri, sweep=membership)
            is_new = not folder.summary()["workers"]
            if is_new and sibling:
                marks = sibling.read("fingerprint.json")["marks"]
                of_files = {key: mark for key, mark in marks.items() if is_file_checksum(key)}
                folder.write("fingerprint.json", {"format": FORMAT, "marks": of_files})
            try:
                return Runner(config, folder, None, {}, signals, quiet=True, hosts=hosts).run()
            except (ConfigError, TrainingError) as error:
                (folder.logs / "failure.log").write_text(f"{error.details}{error}\n")
                if is_new:
                    folder.write("summary.json", folder.summary() | {"status": "failed", "error": str(error)})
                raise

    env = LauncherEnvironment.read() if multi_host else LauncherEnvironment()
    run_on_hosts(env, config, lead, has_folder=False, given={})


def resume_run(path: str | Path, overrides: Sequence[str], *, given: dict[str, Any], quiet: bool) -> Summary:
    if (env := LauncherEnvironment.read()).size > 1 and not RunFolder(path).is_taken:
        leaders = functools.partial(_leaders_config, path, overrides)
        return run_on_hosts(env, leaders, lambda _: RunFolder.open(path).summary(), has_folder=False, given=given)
    with config_errors_shared():
        folder = RunFolder.open(path)
        config = amend(folder.config(), overrides)
        _refuse_other_objects(config, given)
        changes.refuse_missing_logins(config.settings)
        uri = uri_on_return(config, folder, overrides)
    lead = functools.partial(_resume, folder, config, uri, given, quiet)
    return run_on_hosts(launcher_environment_for(config), config, lead, has_folder=True, given=given)


def _leaders_config(path: str | Path, overrides: Sequence[str], stored: dict[str, Any] | None) -> Config:
    if stored is None:
        raise ConfigError(f"No host has a run's folder at {path}.")
    config = amend(stored, overrides)
    if found := changes.difference_between_hosts(stored, config.stored, changes.paths_in(config.stored)):
        raise ConfigError("{} is {} on the host with the folder, but {} here. Use the same overrides.".format(*found))
    return config


def _refuse_other_objects(config: Config, given: dict[str, Any]) -> None:
    for group in ("model", "data"):
        if config.settings.choices[group] == "python" and group not in given:
            raise ConfigError(f"This run got its {group} from Python. Pass it again: exptrain.resume(DIR, {group}=…).")
        if config.settings.choices[group] != "python" and group in given:
            raise ConfigError(f"This run builds its {group} from its config, so resume takes no {group}=.")
    wanted, passed = {key for key, value in flatten(config.stored) if value == FROM_PYTHON}, functions_in(given).keys()
    for key in sorted(wanted - passed):
        argument = "hooks" if key.startswith("hooks.") else key.rpartition(".")[2]
        raise ConfigError(f"This run got {key} from Python. Pass it again: exptrain.resume(DIR, {argument}=…).")
    for key in sorted(passed - wanted):
        raise ConfigError(f"This run did not get {key} from Python, so resume does not take it.")


def _resume(
    folder: RunFolder, config: Config, uri: str | None, given: dict[str, Any], quiet: bool, hosts: Hosts
) -> Summary:
    with Signals() as signals, folder.locked():
        before = folder.config()
        changes.refuse_changes(before, config.stored)
        runner = Runner(config, folder, uri, given, signals, quiet=quiet, hosts=hosts)
        has_more_to_do = folder.summary().get("stopped_by") == "max_time" or changes.has_more_to_do(
            before, config.stored
        )
        if folder.summary()["status"] == "finished" and not has_more_to_do:
            return runner.report_finished()
        return runner.run()
