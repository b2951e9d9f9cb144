"""Starts a new run from an earlier run's config. With no change, it repeats that run."""

import contextvars
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exptrain.config.changes import refuse_missing_logins
from exptrain.config.compose import Composer
from exptrain.config.explanations import explained
from exptrain.config.links import with_links
from exptrain.config.overrides import Override
from exptrain.config.resolved import Config, flatten
from exptrain.config.stored import StoredComposer
from exptrain.config.targets import FROM_PYTHON
from exptrain.config.variables import without
from exptrain.errors import ConfigError
from exptrain.run.start import start_run
from exptrain.run.terminal import Terminal, short_path
from exptrain.storage.folder import RunFolder, Summary, SweepFolder
from exptrain.system.cores import granted_cores, limit_cores
from exptrain.system.wording import counted, listed

_WITHOUT_EFFECT_ON_RESULT = ("tracking.", "hydra.run.", "hydra.job.name", "hydra.callbacks", "hydra.verbose")


def composer_for(path: str | Path, config_dir: str | Path | None) -> StoredComposer:
    if (sweep := SweepFolder(path)).is_taken:
        best = sweep.summary().get("best")
        example = f", such as its best, {short_path(sweep.path / best['dir'])}" if best else ""
        raise ConfigError(f"{path} is a sweep. Name one of its runs{example}.")
    folder = RunFolder.open(path)
    home = folder.home()
    if config_dir is None and home != Path.cwd() and (home / "conf").is_dir():
        config_dir = home / "conf"
    with explained():
        config, stale = with_links(folder.config(), folder.summary().get("links"), str(home))
    places = {"dir": str(folder.path), "home": str(home), "typed_in": str(Path.cwd())}
    return StoredComposer(places | {"config": config, "stale_links": stale}, config_dir)


def refuse_what_was_not_stored(config: Config) -> None:
    refuse_missing_logins(config.settings)
    given = [group for group, option in config.settings.choices.items() if option == "python"]
    for key in (*given, *(key for key, value in flatten(config.stored) if value == FROM_PYTHON)):
        raise ConfigError(f"That run got its {key} from Python. Call exptrain.train again, or add {key}=… here.")


def origin_of(composer: Composer) -> dict[str, Any]:
    """Modules and relative paths are looked for where the original's were."""
    if not isinstance(composer, StoredComposer):
        return {}
    return {"directory": composer.original["home"], "rerun_of": composer.original["dir"]}


def rerun(composer: StoredComposer, words: Sequence[str], *, quiet: bool = False) -> Summary:
    composed, original = composer.compose(words), RunFolder(composer.original["dir"])
    refuse_what_was_not_stored(composed.config)
    repeats = all(Override.parse(word).key.startswith(_WITHOUT_EFFECT_ON_RESULT) for word in words)
    origin = composed.config.origin | origin_of(composer) | {"repeats": repeats}
    config = dataclasses.replace(composed.config, origin=origin)
    terminal = Terminal(config.settings, quiet=quiet)
    terminal.screen.row("rerun", f"of {short_path(original.path)}")
    for note in composed.notes:
        terminal.note(note)
    if keys := [key for key, value in flatten(without(config.stored, ["tracking"])) if "${oc.env:" in str(value)]:
        terminal.note(f"The environment gives {listed(keys)}. What it gave that run was not stored, and may differ.")

    def start() -> Summary:
        if repeats and (note := _take_as_many_cores(original)):
            terminal.note(note)
        return start_run(config, composed.run_dir, renumber=composed.run_dir_is_default, given={}, quiet=quiet)

    return contextvars.copy_context().run(start)


def _take_as_many_cores(original: RunFolder) -> str | None:
    """The numbers of workers and threads follow from the cores, and decide the order of sums."""
    if not (original.path / "environment.json").exists():
        return None
    had, has = int(original.read("environment.json")["hardware.cores"]), granted_cores()
    if had < has:
        limit_cores(had)
        return f"It takes {counted(had, 'core')}, as that run did. With strategy.workers={has} it would take all."
    if had > has:
        return f"That run had {had} cores, and this one has {has}. With other threads or workers, rounding differs."
    return None
