"""Starts a sweep in a new folder, or resumes one from its folder."""

import contextlib
import dataclasses
import functools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.cluster.restarts import Bookmark
from exptrain.config import hydra_keys
from exptrain.config.amend import amend
from exptrain.config.changes import has_more_to_do, refuse_changes, refuse_missing_logins
from exptrain.config.compose import Composer
from exptrain.config.hydra_job import HydraJob, environment_of
from exptrain.config.overrides import Override
from exptrain.config.packaged import overrides_as_before
from exptrain.config.resolved import Config, flatten, with_places
from exptrain.config.secrets import HIDDEN, without_login
from exptrain.config.slurm import SLURM_LAUNCHER, check_slurm, resolved_launcher
from exptrain.config.stored import StoredComposer
from exptrain.config.sweeps import OUR_LAUNCHER, Sweep, launch_with_hydra, read_sweep
from exptrain.config.targets import strategy_declares
from exptrain.errors import ConfigError
from exptrain.run.record import new_summary
from exptrain.run.rerun import origin_of, refuse_what_was_not_stored
from exptrain.run.signals import Signals
from exptrain.run.terminal import Terminal
from exptrain.storage.folder import Folder, RunFolder, Summary, SweepFolder
from exptrain.sweep import plans
from exptrain.sweep.launcher import CoreLauncher
from exptrain.sweep.plans import Plan
from exptrain.sweep.slurm import SlurmJobs
from exptrain.tracking.address import tracking_uri, uri_on_return
from exptrain.tracking.tracker import Tracker

_MOST_CHECKED = 20


def start_sweep(composer: Composer, words: Sequence[str]) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE") != "1":
        raise ConfigError("torchrun starts the processes of one run, not a sweep. Drop -m, or drop torchrun.")
    sweep = read_sweep(composer, words)
    points = _extremes(sweep) if sweep.search.trials else sweep.grid()
    planned = [plans.plan_run(composer, sweep.fixed, values, number) for number, values in enumerate(points)]
    plans.refuse_shared_folders(plan for plan, _ in planned)
    example, origin = planned[0][1], origin_of(composer)
    for _, config in planned if origin else ():
        refuse_what_was_not_stored(config)
    for note in dict.fromkeys(note for plan, _ in planned for note in plan["notes"]):
        Terminal(example.settings).note(note)
    fixed_path = None if sweep.path_is_default else sweep.path
    bookmark = Bookmark(LauncherEnvironment.read(), example.stored | {"sweep": list(words)}, fixed_path)
    if earlier := bookmark.folder(SweepFolder):  # The job that this command is in was requeued.
        resume_sweep(str(earlier), [])
        return
    _check_for_slurm(sweep, sweep.path, planned)
    folder = SweepFolder.create(sweep.path, renumber=sweep.path_is_default)
    with Signals() as signals, folder.locked(), contextlib.ExitStack() as closing:
        _refuse_if_used(folder, [plan for plan, _ in planned])
        try:
            uri = tracking_uri(example, folder)
            tracker = closing.enter_context(contextlib.closing(_tracker(folder, uri, example, signals)))
            with contextlib.chdir(origin.get("directory", ".")):
                _import_and_check(planned, sweep, folder)
        except ConfigError:
            closing.close()
            folder.discard()
            raise
        for stale in folder.path.glob("plans/[0-9]*.json"):  # An earlier release wrote them before sweep.json.
            stale.unlink()
        space = _space(composer, sweep) if sweep.search.trials else None
        planned = [] if space else planned
        summary = new_summary(uri) | _description(sweep, words, composer, example, folder) | origin
        bookmark.keep(folder.path)
        folder.write_summary_and_plans(summary | {"search": space}, [plan for plan, _ in planned])
        _schedule(folder, sweep, composer, planned, example, tracker, signals, SlurmJobs(folder))


def resume_sweep(path: str, overrides: Sequence[str]) -> None:
    """The runs keep the configs that they were planned with, whatever has happened to the YAML files since."""
    folder = SweepFolder.open(path)
    run_overrides = [word for word in overrides if not _is_sweep_key(word)]
    with Signals() as signals, folder.locked():
        summary = folder.summary()
        planned = [_amended(folder, plan, run_overrides) for plan in folder.plans()]
        space = summary["search"]
        as_before = overrides_as_before(space["config"], summary["command"] + space["axes"]) if space else []
        command = _command(summary, [*as_before, *overrides])
        with contextlib.chdir(folder.home()):
            composer = _composer_again(summary)
            if summary.get("slurm") and not _picks_launcher(overrides):
                sweep = _with_saved_launcher(summary["slurm"], overrides)
            else:
                sweep = read_sweep(composer, [word for word in command if space or _is_sweep_key(word)])
            if space:
                _refuse_other_search(space, _space(composer, sweep))
            example = planned[0][1] if planned else plans.plan_run(composer, sweep.fixed, _extremes(sweep)[0], 0)[1]
        _check_for_slurm(sweep, folder.path, planned)
        jobs = SlurmJobs(folder)
        if jobs.living and (run_overrides or not _slurm_of(sweep)):
            raise ConfigError(
                f"{len(jobs.living)} of this sweep's runs are still in Slurm's queue. Resume without overrides to "
                f"follow them, or first stop them with: scancel {' '.join(jobs.names())}"
            )
        uri = uri_on_return(example, folder, run_overrides)
        with contextlib.closing(_tracker(folder, uri, example, signals)) as tracker:
            with contextlib.chdir(folder.home()):
                _import_and_check(planned, sweep, folder)
            summary |= {"command": [without_login(word) for word in command], "slurm": _slurm_of(sweep)}
            folder.write_summary_and_plans(summary, [plan for plan, _ in planned] if run_overrides else [])
            _schedule(folder, sweep, composer, planned, example, tracker, signals, jobs)


def _composer_again(summary: Summary) -> Composer:
    """A grid's configs are all in its plans, so only its launcher is composed again."""
    config_dir, space = summary["config_dir"], summary["search"]
    if not space:
        return Composer(config_dir if Path(config_dir or ".").is_dir() else None, as_before=True)
    if space.get("original"):
        return StoredComposer(space["original"], config_dir)
    return Composer(config_dir, as_before="seeds" not in space)


def _picks_launcher(words: Sequence[str]) -> str | None:
    return {override.key: override.value for override in map(Override.parse, words)}.get("hydra/launcher")


def _command(summary: Summary, overrides: Sequence[str]) -> list[str]:
    """The stored command with the new overrides. If they pick another launcher, the old one's keys are dropped."""
    before, now = (_picks_launcher(words) for words in (summary["command"], overrides))
    is_other = now and now != (before or "cores")
    kept = (w for w in summary["command"] if not (is_other and Override.parse(w).key.startswith("hydra.launcher.")))
    return [*kept, *overrides]


def _slurm_of(sweep: Sweep) -> dict[str, Any] | None:
    return sweep.launcher if sweep.launcher["_target_"] == SLURM_LAUNCHER else None


def _with_saved_launcher(before: dict[str, Any], overrides: Sequence[str]) -> Sweep:
    """The launcher is kept in the folder, since it may have come from a recipe, which is not read again."""
    sweep = read_sweep(Composer(), ["hydra/launcher=submitit_slurm", *filter(_is_sweep_key, overrides)])
    keys = (Override.parse(word).key for word in overrides)
    typed = {key.split(".")[2] for key in keys if key.startswith("hydra.launcher.")}
    launcher = before | {name: value for name, value in sweep.launcher.items() if name in typed}
    launcher["additional_parameters"] = before["additional_parameters"] | sweep.launcher["additional_parameters"]
    return dataclasses.replace(sweep, launcher=sweep.launcher | launcher)


def _check_for_slurm(sweep: Sweep, path: Path, planned: list[tuple[Plan, Config]]) -> None:
    if not _slurm_of(sweep):
        return
    if "%" in str(path.absolute()):
        raise ConfigError(f"Slurm would read the % in {path.absolute()} as a pattern. Choose another hydra.sweep.dir.")
    check_slurm(resolved_launcher(sweep.launcher, path, planned[0][1].stored))
    for _, config in planned:
        for key, value in flatten({name: part for name, part in config.stored.items() if name != "tracking"}):
            if HIDDEN in str(value):
                raise ConfigError(f"The login in {key} is not stored, so no job would get it. Use ${{oc.env:NAME}}.")


def _refuse_if_used(folder: SweepFolder, planned: list[Plan]) -> None:
    if folder.is_taken or (folder.path / "summary.json").exists():
        resume = shlex.join(["exptrain", "resume", str(folder.path)])
        raise ConfigError(f"{folder.path} is in use. Choose another hydra.sweep.dir, or go on with: {resume}")
    for run in {path.parent for name in ("summary.json", "*.pt") for path in folder.path.glob(f"*/{name}")}:
        raise ConfigError(f"{run} holds a run or a model already. Choose another hydra.sweep.dir.")
    for plan in planned:
        RunFolder(folder.path / plan["dir"]).refuse_if_used()


def _tracker(folder: SweepFolder, uri: str | None, example: Config, signals: Signals) -> Tracker:
    """Started before our own imports, so that its start-up does not take a core from the first run."""
    with environment_of(example.settings):
        return Tracker(folder, uri, signals.stop, example.redactor(uri))


def _import_and_check(planned: list[tuple[Plan, Config]], sweep: Sweep, folder: SweepFolder) -> None:
    plans.import_once()
    from exptrain.training.device import gpus_hidden

    # The runs inherit the user's modules, which may choose a device as they are imported.
    is_on_cpu = all(config.settings.trainer.device == "cpu" for _, config in planned)
    with gpus_hidden() if is_on_cpu else contextlib.nullcontext():
        plans.check_targets(planned, folder.places())
    nodes = resolved_launcher(sweep.launcher, folder.path, planned[0][1].stored)["nodes"] if _slurm_of(sweep) else 1
    for _, config in planned if nodes > 1 else ():
        # The job would refuse it too, but only after its wait in the queue.
        if not strategy_declares(config.settings, "crosses_hosts", default=True):
            raise ConfigError(
                f"strategy={config.settings.choices['strategy']} cannot span hydra.launcher.nodes={nodes}. "
                "Use strategy=ddp_cpu or strategy=local_sgd."
            )
    if sweep.search.trials and planned:
        from exptrain.sweep.search import direction_of

        direction_of(planned[0][1].settings)


def _is_sweep_key(word: str) -> bool:
    key = Override.parse(word).key
    return key.startswith(("search.", "hydra.", "hydra/")) and not key.startswith(hydra_keys.STORED)


def _amended(folder: SweepFolder, plan: Plan, words: list[str]) -> tuple[Plan, Config]:
    for key in {Override.parse(word).key for word in words} & plan["varied"].keys():
        raise ConfigError(f"{key} is what this sweep varies, so it cannot be set for all its runs.")
    config, run = amend(plan["config"], words), RunFolder(folder.path / plan["dir"])
    refuse_changes(run.config() if run.is_taken else plan["config"], config.stored)
    refuse_missing_logins(config.settings)
    return plan | {"config": config.stored}, config


def _space(composer: Composer, sweep: Sweep) -> dict[str, Any]:
    """What a search's trials are drawn from: its axes, and the config around them."""
    if not sweep.search.trials:
        raise ConfigError("This sweep is a search, so search.trials needs a number.")
    config = plans.plan_run(composer, sweep.fixed, _extremes(sweep)[0], 0)[1]
    axes = [without_login(str(dataclasses.astuple(axis))) for axis in sweep.axes]
    original = composer.original if isinstance(composer, StoredComposer) else None
    return {"axes": axes, "config": config.stored, "seeds": sweep.search.seeds, "original": original}


def _refuse_other_search(before: dict[str, Any], now: dict[str, Any]) -> None:
    if before["axes"] != now["axes"]:
        raise ConfigError("search.space cannot change when resuming. Put it back, or start a new search.")
    if before.get("seeds", 1) != now["seeds"]:
        raise ConfigError(f"search.seeds cannot change when resuming, and this search has {before.get('seeds', 1)}.")
    refuse_changes(before["config"], now["config"])
    if has_more_to_do(before["config"], now["config"]):
        raise ConfigError(
            "trainer.epochs, trainer.max_steps and trainer.patience cannot change in a search, whose trials compete."
        )


def _schedule(
    folder: SweepFolder,
    sweep: Sweep,
    composer: Composer,
    planned: list[tuple[Plan, Config]],
    example: Config,
    tracker: Tracker,
    signals: Signals,
    jobs: SlurmJobs,
) -> None:
    from exptrain.sweep.scheduler import SweepScheduler
    from exptrain.sweep.search import Study

    study = Study(folder, sweep, composer, example.settings) if sweep.search.trials else None
    scheduler = SweepScheduler(folder, study, signals, tracker)
    for plan, config in planned:
        scheduler.add(plan, config)
    places = folder.places()
    facts = {"mode": "MULTIRUN", "overrides": hydra_keys.by_kind(folder.summary()["command"])}
    with HydraJob(example.placed(places), places, facts, example.origin.get("links")).multirun():
        if sweep.launcher["_target_"] == OUR_LAUNCHER:
            scheduler.run_here(CoreLauncher(sweep.launcher["cores"]))
        elif _slurm_of(sweep):
            scheduler.submit(jobs, resolved_launcher(sweep.launcher, folder.path, example.stored))
        else:
            scheduler.delegate(functools.partial(launch_with_hydra, composer, sweep, folder.path))
        scheduler.finish(example.settings.tracking.wait)


def _extremes(sweep: Sweep) -> list[dict[str, str]]:
    """Points that try each choice and each end of a range once, to check a search before it starts."""
    first = {axis.key: axis.extremes()[0] for axis in sweep.axes}
    others = ({axis.key: value} for axis in sweep.axes for value in axis.extremes()[1:][-_MOST_CHECKED:])
    return [first, *(first | other for other in others)]


def _description(sweep: Sweep, words: Sequence[str], composer: Composer, example: Config, folder: Folder) -> Summary:
    tracking = with_places(example.stored["tracking"], folder.places())
    kind = "search" if sweep.search.trials else "sweep"
    varied = ", ".join(plans.short_keys([axis.key for axis in sweep.axes]).values())
    return {
        "name": str(tracking["run_name"] or (f"{kind} over {varied}" if varied else kind)),
        "command": [without_login(word) for word in words],
        "config_dir": composer.config_dir and str(Path(composer.config_dir).absolute()),
        "slurm": _slurm_of(sweep),
        "experiment": str(tracking["experiment"]),
    }
