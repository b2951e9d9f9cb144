"""The two ways into a run: a new folder, or one that holds it already."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exptrain.cluster.hosts import Hosts
from exptrain.cluster.launcher_environment import Seat
from exptrain.cluster.restarts import Bookmark
from exptrain.config.amend import amend
from exptrain.config.changes import (
    difference_between_hosts,
    has_more_to_do,
    paths_in,
    refuse_changes,
    refuse_missing_logins,
)
from exptrain.config.resolved import Config
from exptrain.config.secrets import without_login
from exptrain.errors import ConfigError, TrainingError
from exptrain.run.multi_host import mistakes_shared, run_together, seat_for
from exptrain.run.record import first_summary
from exptrain.run.runner import Runner
from exptrain.run.signals import Signals
from exptrain.storage.folder import FORMAT, RunFolder, Summary
from exptrain.tracking.address import tracking_uri, uri_on_return


def start_run(config: Config, path: Path, *, renumber: bool, given: dict[str, Any], quiet: bool) -> Summary:
    """Trains into a new folder, or into the one that this job made before it was started again."""
    seat = seat_for(config)
    bookmark = Bookmark(seat, config.stored, None if renumber else path)
    earlier = bookmark.folder()

    def lead(hosts: Hosts) -> Summary:
        uri = tracking_uri(config.settings.tracking)
        if earlier:
            bookmark.keep(earlier)
            return _resume(RunFolder.open(earlier), config, uri, given, quiet, hosts)
        folder = RunFolder.create(path, renumber=renumber)
        folder.refuse_if_used()
        with Signals() as signals, folder.locked():
            folder.refuse_if_used()
            folder.write_config(config.stored)
            folder.write("summary.json", first_summary(config, uri and without_login(uri)))
            bookmark.keep(folder.path)
            try:
                return Runner(config, folder, uri, given, signals, quiet=quiet, hosts=hosts).run()
            except ConfigError:
                bookmark.discard()
                folder.discard("summary.json", "config.yaml", "logs/setup.log")
                raise

    return run_together(seat, config, lead, has_folder=bool(earlier), given=given)


def run_in_sweep(
    config: Config,
    path: Path,
    uri: str | None,
    membership: dict[str, Any],
    sibling: RunFolder | None,
    *,
    together: bool = False,
) -> None:
    """Starts or continues one of a sweep's runs, on the same files as `sibling`. The sweep does the tracking.

    With `together`, the run is a job of its own, and all that job's tasks make this call.
    """
    lead = functools.partial(_lead_in_sweep, config, path, uri, membership, sibling)
    run_together(Seat.from_environment() if together else Seat(), config, lead, has_folder=False, given={})


def _lead_in_sweep(
    config: Config, path: Path, uri: str | None, membership: dict[str, Any], sibling: RunFolder | None, hosts: Hosts
) -> Summary:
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
            return Runner(config, folder, None, {}, signals, quiet=True, hosts=hosts).run()
        except (ConfigError, TrainingError) as error:
            (folder.logs / "failure.log").write_text(f"{error.details}{error}\n")
            if is_new:
                folder.write("summary.json", folder.summary() | {"status": "failed", "error": str(error)})
            raise


def resume_run(path: str | Path, overrides: Sequence[str], *, given: dict[str, Any], quiet: bool) -> Summary:
    if (seat := Seat.from_environment()).size > 1 and not RunFolder(path).is_taken:
        leaders = functools.partial(_leaders_config, path, overrides)
        return run_together(seat, leaders, lambda _: RunFolder.open(path).summary(), has_folder=False, given=given)
    with mistakes_shared():
        folder = RunFolder.open(path)
        config = amend(folder.config(), overrides)
        _refuse_other_objects(config, given)
        refuse_missing_logins(config.settings)
        uri = uri_on_return(config, folder.summary()["mlflow"]["tracking_uri"], overrides)
    lead = functools.partial(_resume, folder, config, uri, given, quiet)
    return run_together(seat_for(config), config, lead, has_folder=True, given=given)


def _leaders_config(path: str | Path, overrides: Sequence[str], stored: dict[str, Any] | None) -> Config:
    if stored is None:
        raise ConfigError(f"No host has a run's folder at {path}.")
    config = amend(stored, overrides)
    if found := difference_between_hosts(stored, config.stored, paths_in(config.stored)):
        raise ConfigError("{} is {} on the host with the folder, but {} here. Give all the same.".format(*found))
    return config


def _refuse_other_objects(config: Config, given: dict[str, Any]) -> None:
    for group in ("model", "data"):
        if config.settings.choices[group] == "python" and group not in given:
            raise ConfigError(f"This run got its {group} from Python. Pass it again: exptrain.resume(DIR, {group}=…).")
        if config.settings.choices[group] != "python" and group in given:
            raise ConfigError(f"This run builds its {group} from its config, so resume takes no {group}=.")


def _resume(
    folder: RunFolder, config: Config, uri: str | None, given: dict[str, Any], quiet: bool, hosts: Hosts
) -> Summary:
    with Signals() as signals, folder.locked():
        before = folder.config()
        refuse_changes(before, config.stored)
        runner = Runner(config, folder, uri, given, signals, quiet=quiet, hosts=hosts)
        if folder.summary()["status"] == "finished" and not has_more_to_do(before, config.stored):
            return runner.recall()
        return runner.run()
