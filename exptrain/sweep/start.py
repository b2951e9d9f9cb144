"""The two ways into a sweep: a new folder, or one that holds it already."""

import contextlib
import functools
import shlex
import time
import uuid
from collections.abc import Sequence
from pathlib import Path

from exptrain.config.amend import amend
from exptrain.config.changes import refuse_changes
from exptrain.config.compose import Composer
from exptrain.config.overrides import Override
from exptrain.config.resolved import Config
from exptrain.config.secrets import Redactor, without_login
from exptrain.config.sweeps import OUR_LAUNCHER, Sweep, launch_with_hydra, read_sweep
from exptrain.errors import ConfigError
from exptrain.folder import FORMAT, Summary, SweepFolder
from exptrain.run.signals import Signals
from exptrain.sweep import plans
from exptrain.sweep.launcher import CoreLauncher
from exptrain.sweep.plans import Plan
from exptrain.tracking.address import tracking_uri, uri_on_return
from exptrain.tracking.tracker import Tracker

_MOST_CHECKED = 20


def start_sweep(words: Sequence[str], config_dir: str | None) -> None:
    composer = Composer(config_dir)
    sweep = read_sweep(composer, words)
    points = _extremes(sweep) if sweep.search.trials else sweep.grid()
    planned = [plans.plan_run(composer, sweep.fixed, values, number) for number, values in enumerate(points)]
    plans.refuse_shared_folders(plan for plan, _ in planned)
    example = planned[0][1]
    uri = tracking_uri(example.settings.tracking)
    plans.import_once()
    plans.check_targets((plan["name"], config) for plan, config in planned)
    if sweep.search.trials:
        from exptrain.sweep.search import direction_of

        direction_of(example.settings)
        planned = []

    folder = SweepFolder.create(sweep.path, renumber=sweep.path_is_default)
    with Signals() as signals, folder.locked():
        if folder.is_taken or (folder.path / "summary.json").exists():
            resume = shlex.join(["exptrain", "resume", str(folder.path)])
            raise ConfigError(f"{folder.path} is in use. Choose another hydra.sweep.dir, or go on with: {resume}")
        for stale in folder.path.glob("plans/[0-9]*.json"):  # From a start that was killed.
            stale.unlink()
        for plan, _ in planned:
            if (folder.path / plan["dir"] / "summary.json").exists():
                raise ConfigError(f"{folder.path / plan['dir']} already holds a run. Choose another hydra.sweep.dir.")
            folder.write_plan(plan)
        folder.write("sweep.json", _first_summary(sweep, words, config_dir, example, uri))
        _conduct(folder, sweep, composer, planned, example, uri, signals)


def resume_sweep(path: str, overrides: Sequence[str]) -> None:
    """The runs keep the configs that they were planned with, whatever has happened to the YAML files since."""
    folder = SweepFolder.open(path)
    of_runs = [word for word in overrides if not Override.parse(word).key.startswith(("search.", "hydra.", "hydra/"))]
    with Signals() as signals, folder.locked():
        summary, planned = folder.summary(), []
        for plan in folder.plans():
            config = amend(plan["config"], of_runs)
            refuse_changes(plan["config"], config.stored)
            planned.append((plan | {"config": config.stored}, config))
        config_dir, command = summary["config_dir"], [*summary["command"], *overrides]
        with contextlib.chdir(folder.home()):
            composer = Composer(config_dir if summary["search"] or Path(config_dir or ".").is_dir() else None)
            # A grid is all in the plans, so only the launcher is read again.
            sweep = read_sweep(
                composer, [w for w in command if summary["search"] or w.lstrip("+").startswith(("hydra", "search."))]
            )
            example = planned[0][1] if planned else plans.plan_run(composer, sweep.fixed, _extremes(sweep)[0], 0)[1]
            if bool(sweep.search.trials) != summary["search"]:
                raise ConfigError("search.trials cannot turn a grid into a search, or a search into a grid.")
            plans.import_once()
            plans.check_targets((plan["name"], config) for plan, config in planned)
        uri = uri_on_return(example, summary["mlflow"]["tracking_uri"], of_runs)
        for plan, _ in planned if of_runs else ():
            folder.write_plan(plan)
        folder.write("sweep.json", summary | {"command": [without_login(word) for word in command]})
        _conduct(folder, sweep, composer, planned, example, uri, signals)


def _conduct(
    folder: SweepFolder,
    sweep: Sweep,
    composer: Composer,
    planned: list[tuple[Plan, Config]],
    example: Config,
    uri: str | None,
    signals: Signals,
) -> None:
    from exptrain.sweep.conductor import Conductor
    from exptrain.sweep.search import Study

    folder.logs.mkdir(exist_ok=True)
    with Tracker(folder, uri, signals.stop, Redactor(example.from_environment, uri)) as tracker:
        conductor = Conductor(folder, max(sweep.search.trials or 0, len(planned)), signals, tracker)
        if sweep.search.trials:
            study = Study(folder, sweep.axes, sweep.search, example.settings)
            conductor.search_with(study, lambda n: plans.plan_run(composer, sweep.fixed, study.values(n), n))
        for plan, config in planned:
            conductor.add(plan, config)
        if sweep.launcher["_target_"] == OUR_LAUNCHER:
            conductor.pack(CoreLauncher(sweep.launcher["cores"]))
        else:
            conductor.delegate(functools.partial(launch_with_hydra, composer, sweep, folder.path))
        conductor.conclude(example.settings.tracking.wait)


def _extremes(sweep: Sweep) -> list[dict[str, str]]:
    """Points that try each choice and each end of a range once, to check a search before it starts."""
    first = {axis.key: axis.extremes()[0] for axis in sweep.axes}
    return [first] + [
        first | {axis.key: value} for axis in sweep.axes for value in axis.extremes()[1:][-_MOST_CHECKED:]
    ]


def _first_summary(
    sweep: Sweep, words: Sequence[str], config_dir: str | None, example: Config, uri: str | None
) -> Summary:
    tracking, kind = example.stored["tracking"], "search" if sweep.search.trials else "sweep"
    varied = ", ".join(plans.short_keys([axis.key for axis in sweep.axes]).values())
    return {
        "format": FORMAT,
        "id": uuid.uuid4().hex,
        "name": str(tracking["run_name"] or (f"{kind} over {varied}" if varied else kind)),
        "status": "running",
        "started": round(time.time(), 3),
        "seconds": 0.0,
        "directory": str(Path.cwd()),
        "command": [without_login(word) for word in words],
        "config_dir": config_dir and str(Path(config_dir).absolute()),
        "search": bool(sweep.search.trials),
        "best": None,
        "experiment": str(tracking["experiment"]),
        "mlflow": {"tracking_uri": uri and without_login(uri), "run_id": None},
    }
