"""Starts a sweep's runs as cores come free, or hands them to another launcher, and records how each ends."""

import contextlib
import functools
import shlex
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from exptrain.config.changes import has_more_to_do
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError, ExptrainError, Interrupted, TrainingError
from exptrain.run.signals import Signals
from exptrain.run.terminal import counts_steps, short_path
from exptrain.storage.folder import RunFolder, SweepFolder
from exptrain.sweep.comparison import Comparison
from exptrain.sweep.launcher import CoreLauncher, cores_wanted
from exptrain.sweep.member import has_read_its_data, read_by_other_rules, train_planned
from exptrain.sweep.plans import Plan
from exptrain.sweep.report import report
from exptrain.sweep.search import Study
from exptrain.sweep.slurm import SlurmJobs
from exptrain.sweep.status_table import RunStatus, StatusTable
from exptrain.system.failure import Failure
from exptrain.system.flags import STOP_SIGNALS
from exptrain.system.slurm import SlurmError
from exptrain.system.wording import counted
from exptrain.tracking.tracker import Tracker

_POLL_SECONDS = 0.05
_SLURM_POLL_SECONDS = 0.5
_MOST_SIBLINGS = 8


def _run_delegated(works: dict[int, Callable[[], None]], number: int) -> None:
    """What another launcher calls for each run. Hydra's `basic` does so in this process, one run after the other."""
    try:
        if number in works:
            works[number]()
    except Interrupted as error:  # The run took a signal that was meant for the whole sweep.
        works.clear()
        signal.raise_signal(error.exit_status - 128)
    except ExptrainError as error:
        print(f"run {number}: {error}", file=sys.stderr)


class SweepScheduler:
    """The caller holds the folder's lock."""

    def __init__(self, folder: SweepFolder, study: Study | None, signals: Signals, tracker: Tracker) -> None:
        self._folder, self._signals, self._tracker = folder, signals, tracker
        self._study, self._table, self._where = study, StatusTable(self._count_runs), short_path(folder.path)
        self._runs: dict[int, RunFolder] = {}
        self._planned: dict[int, Config] = {}
        self._queued: dict[int, int | None] = {}  # With the cores that each run asks for.
        self._first_on_data: dict[str, RunFolder] = {}
        self._mixes_readings = False
        self._pruning: set[int] = set()
        self._slurm_error: str | None = None
        self._jobs_left: list[str] = []
        self._began = time.monotonic() - folder.summary()["seconds"]
        self._update(status="running")
        tracker.watch(folder)

    def add(self, plan: Plan, config: Config) -> None:
        """Queues a run, unless it is already finished or pruned."""
        number = plan["number"]
        run = self._runs[number] = RunFolder(self._folder.path / plan["dir"])
        self._table.lines[number] = RunStatus(plan["name"], counts_steps(config.settings.trainer))
        self._planned[number] = config
        self._record_data(number)
        status = RunFolder.open(run.path).summary()["status"] if run.is_taken else None
        is_over = (status == "finished" and not self._was_extended(number)) or (status and run.summary().get("pruned"))
        if is_over or (self._study and not self._study.is_open(number)):
            self._record_end(number, None)
        else:
            with contextlib.chdir(self._folder.home()):  # Where a user's own strategy is imported from.
                self._queued[number] = cores_wanted(config.settings)

    def run_here(self, launcher: CoreLauncher) -> None:
        self._table.screen.row("sweep", f"{self._count_runs()} runs on {launcher.cores} cores, in {self._where}")
        try:
            while self._start_what_fits(launcher) and not self._signals.insisted:
                for number, failure in launcher.ended(_POLL_SECONDS).items():
                    self._record_end(number, failure)
                    self._table.announce(number)
                self._poll_runs(launcher)
        finally:
            cut_short = list(launcher.running)
            launcher.kill_all()
            for number in cut_short:
                self._record_end(number, None)
            self._table.close()

    def delegate(self, launch: Callable[[list[int], Callable[[int], None]], None]) -> None:
        """Hands the queue to a launcher that is not ours."""
        for number in self._queued:
            self._tracker.watch(self._runs[number])
        try:
            launch(list(self._queued), functools.partial(_run_delegated, {n: self._work_for(n) for n in self._queued}))
        finally:
            for number in self._queued:
                self._record_end(number, None)

    def submit(self, jobs: SlurmJobs, launcher: dict[str, Any]) -> None:
        """Submits the queued runs that have no job yet, and follows all jobs. A lost terminal leaves them running."""
        screen, stop = self._table.screen, self._signals.stop
        if jobs.living:
            screen.row("slurm", f"{len(jobs.living)} runs are still in the queue, in job {', '.join(jobs.names())}")
        if (fresh := [number for number in self._queued if number not in jobs.living]) and not stop.signal:
            wanted = max(self._queued[number] or 0 for number in fresh)
            cores = launcher["cpus_per_task"] or -(-wanted // launcher["tasks_per_node"]) or None
            try:
                jobs.submit(launcher | {"cpus_per_task": cores}, self._siblings(fresh))
            except SlurmError as error:
                self._slurm_error, self._jobs_left = str(error), jobs.names()
                return
            runs = counted(len(jobs.living), "run")
            screen.row("sweep", f"{runs} in Slurm job {', '.join(jobs.names())}, in {self._where}")
        is_cancelled, last_error = False, None
        try:
            while jobs.living and not self._signals.insisted and stop.signal != signal.SIGHUP:
                try:
                    if stop.signal in STOP_SIGNALS and not is_cancelled:
                        jobs.cancel()
                        is_cancelled = True
                        screen.row("slurm", "Cancelled. The runs stop at a checkpoint; another Ctrl-C does not wait.")
                    for number, failure in jobs.ended().items():
                        self._record_end(number, failure)
                        self._table.announce(number)
                except SlurmError as error:
                    if last_error != (last_error := str(error)):
                        screen.row("slurm", f"{last_error}. Trying again.")
                self._poll_jobs(jobs)
                time.sleep(_SLURM_POLL_SECONDS)
        finally:
            self._jobs_left = [] if is_cancelled else jobs.names()
            self._table.close()

    def finish(self, wait: float) -> None:
        """Reports, and raises unless every run is finished or pruned."""
        screen, counts = self._table.screen, self._table.counts()
        failed = {number: line for number, line in self._table.lines.items() if line.state == "failed"}
        is_complete = counts["finished"] + counts["pruned"] + counts["failed"] == self._count_runs()
        comparison = Comparison(self._folder.runs())
        if is_complete and counts["finished"]:
            report(comparison, self._folder.path, screen)
        if self._mixes_readings:
            screen.row(
                "note",
                "Some runs began under an earlier release, which may have read the files otherwise. If the runs' "
                "samples or notes in summary.json differ, start the sweep anew.",
                "bold yellow",
            )
        best = comparison.best and {
            "name": comparison.best.name,
            "dir": str(comparison.best.folder.path.relative_to(self._folder.path)),
        }
        self._update(status="interrupted" if not is_complete else "failed" if failed else "finished", best=best)
        self._tracker.watch(self._folder, is_over=True)
        stop = self._signals.stop
        message = self._tracker.finish(wait, hurry=bool(stop.signal), give_up=lambda: self._signals.insisted)
        if run_id := self._tracker.run_id():
            self._update(mlflow=self._folder.summary()["mlflow"] | {"run_id": run_id})
        if message:
            screen.row("mlflow", message)
        causes = "".join(f"\n  {run.name} ({short_path(self._runs[n].path)}): {run.error}" for n, run in failed.items())
        if not is_complete:
            resume = shlex.join(["exptrain", "resume", self._where])
            if self._slurm_error:
                others = f"\nSlurm job {', '.join(self._jobs_left)} goes on." if self._jobs_left else ""
                raise ConfigError(f"{self._slurm_error}{others}\nFix it with: {resume} hydra.launcher.KEY=VALUE")
            so_far = f"Failed so far:{causes}\n" if failed else ""
            if self._jobs_left:
                message = f"Slurm job {', '.join(self._jobs_left)} goes on. Follow it again with: {resume}"
                raise Interrupted(so_far + message, stop.signal)
            raise Interrupted(f"{so_far}The sweep was stopped. Go on with: {resume}", stop.signal or signal.SIGTERM)
        if failed:
            raise TrainingError(f"{len(failed)} of {self._count_runs()} runs failed:{causes}")

    def _states(self) -> dict[int, str]:
        return {number: line.state for number, line in self._table.lines.items()}

    def _count_runs(self) -> int:
        """In a search with seeds, it falls as trials are pruned."""
        return len(self._runs) + (len(list(self._study.runs_to_come(self._states()))) if self._study else 0)

    def _start_what_fits(self, launcher: CoreLauncher) -> bool:
        """Starts, in order, the queued runs that fit the free cores. Returns whether anything is running."""
        while launcher.free and not self._signals.stop.signal:
            if not self._queued and self._study and (drawn := self._study.next_run(self._states())) is not None:
                plan, config = self._study.plan(drawn)
                self._folder.write_plan(plan)
                self.add(plan, config)
                continue
            # A run that names no number of workers takes all the cores, as it would alone.
            needs = ((n, min(wanted or launcher.cores, launcher.cores)) for n, wanted in self._queued.items())
            if (fitting := next((pair for pair in needs if pair[1] <= launcher.free), None)) is None:
                break
            number, cores = fitting
            launcher.launch(number, cores, self._work_for(number))
            del self._queued[number]
            self._tracker.watch(self._runs[number])
            self._table.lines[number].state = "running"
            self._table.announce(number)
        return bool(launcher.running)

    def _work_for(self, number: int) -> Callable[[], None]:
        sibling = self._first_on_data.get(self._data_of(number))
        return functools.partial(train_planned, self._folder.path, number, self._planned[number], sibling)

    def _siblings(self, numbers: list[int]) -> dict[int, list[str]]:
        """For each run, a few others with the same `data` settings. Its job checks its files against one of theirs."""
        on_data = {data: [run] for data, run in self._first_on_data.items()}
        for number in numbers:
            if len(runs := on_data.setdefault(self._data_of(number), [])) < _MOST_SIBLINGS:
                runs.append(self._runs[number])
        return {n: [str(run.path.relative_to(self._folder.path)) for run in on_data[self._data_of(n)]] for n in numbers}

    def _data_of(self, number: int) -> str:
        return str(self._planned[number].stored["data"])

    def _record_data(self, number: int) -> None:
        """Runs with the same `data` settings must find the same files, or their comparison would mean nothing."""
        run = self._runs[number]
        if has_read_its_data(run):
            first = self._first_on_data.setdefault(self._data_of(number), run)
            self._mixes_readings |= read_by_other_rules(first, run)

    def _poll_runs(self, launcher: CoreLauncher) -> None:
        is_due = self._table.is_due()
        for number in launcher.running:
            run = self._runs[number]
            if self._study and self._study.should_prune(number, run):
                self._pruning.add(number)
            # Repeated at each poll, because a run that has only just started does not handle the signal yet.
            if self._signals.stop.signal or number in self._pruning:
                launcher.ask_to_stop(number)
            if is_due and run.is_taken:
                self._table.lines[number].update(run.summary())
        self._tracker.run_id()
        if is_due:
            self._table.draw()

    def _poll_jobs(self, jobs: SlurmJobs) -> None:
        for number, job in jobs.living.items():
            run, line = self._runs[number], self._table.lines[number]
            if not job or job.state == "COMPLETING":
                continue
            state, before = "running" if job.state == "RUNNING" else "queued", line.state
            if state == "running" and run.is_taken:
                with contextlib.suppress(ConfigError):  # On NFS, a file that another host replaces may go stale.
                    line.update(summary := run.summary())
                    if summary["status"] != "running":
                        jobs.expect_news()
            elif state == "queued":
                line.progress = f"job {jobs.name(number)}: {job.reason}"
            line.state, line.error = state, None
            if state != before:
                self._tracker.watch(run)
                self._table.announce(number)
        self._tracker.run_id()
        self._table.draw()

    def _record_end(self, number: int, failure: Failure | None) -> None:
        run, line = self._runs[number], self._table.lines[number]
        if not run.is_taken:
            line.state, line.error = ("failed", failure.cause) if failure else ("interrupted", None)
            return
        summary = RunFolder.open(run.path).summary()
        self._record_data(number)
        if failure and failure.death and summary["status"] != "finished":
            summary |= {"status": "failed", "error": failure.cause}
            run.write("summary.json", summary)
        elif number in self._pruning and summary["status"] == "interrupted":
            summary |= {"pruned": True}
            run.write("summary.json", summary)
        line.update(summary)
        line.state = "pruned" if summary.get("pruned") else summary["status"]
        if line.state == "finished" and self._was_extended(number):
            line.state, line.error = ("failed", failure.cause) if failure else ("interrupted", None)
        if failure and not failure.death:
            line.state, line.error = "failed", failure.cause  # A config error leaves the folder as it was.
        if self._study and line.state != "interrupted" and self._study.is_open(number):
            self._study.should_prune(number, run)  # Its last validations, which later trials are measured against.
            self._study.tell(number, summary)
        self._tracker.watch(run, is_over=True)

    def _was_extended(self, number: int) -> bool:
        """Whether a finished run was given more epochs or patience. Its folder says `finished` until it restarts."""
        return has_more_to_do(self._runs[number].config(), self._planned[number].stored)

    def _update(self, **values: object) -> None:
        seconds = round(time.monotonic() - self._began, 3)
        self._folder.write("sweep.json", self._folder.summary() | values | {"seconds": seconds})
