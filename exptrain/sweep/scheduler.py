"""Takes a sweep's runs from queued to ended."""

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
from exptrain.run.terminal import short_path
from exptrain.storage.folder import RunFolder, SweepFolder
from exptrain.sweep.comparison import Comparison
from exptrain.sweep.launcher import CoreLauncher, cores_wanted
from exptrain.sweep.member import has_read_its_data, train_planned
from exptrain.sweep.plans import Plan
from exptrain.sweep.report import report
from exptrain.sweep.search import Study
from exptrain.sweep.slurm import SlurmJobs
from exptrain.sweep.status_table import Board, Line
from exptrain.system.failure import Failure
from exptrain.system.flags import STOP_SIGNALS
from exptrain.system.slurm import SlurmError
from exptrain.tracking.tracker import Tracker

_LOOK_SECONDS = 0.05
_SHARED_LOOK_SECONDS = 0.5
_MOST_SIBLINGS = 8


class _Delegated:
    """The runs as another launcher calls them, perhaps one after the other in this very process."""

    def __init__(self, works: dict[int, Callable[[], None]]) -> None:
        self._works, self._is_stopped = works, False

    def __call__(self, number: int) -> None:
        try:
            if not self._is_stopped:
                self._works[number]()
        except Interrupted as error:  # The run took a signal that was meant for the whole sweep.
            self._is_stopped = True
            signal.raise_signal(error.exit_status - 128)
        except ExptrainError as error:
            print(f"run {number}: {error}", file=sys.stderr)


class Conductor:
    """The caller holds the folder's lock."""

    def __init__(self, folder: SweepFolder, total: int, signals: Signals, tracker: Tracker) -> None:
        self._folder, self._total, self._signals, self._tracker = folder, total, signals, tracker
        self._board = Board(total)
        self._runs: dict[int, RunFolder] = {}
        self._queued: dict[int, Config] = {}
        self._planned: dict[int, Config] = {}
        self._first_on_data: dict[str, RunFolder] = {}
        self._data_of: dict[int, str] = {}
        self._pruning: set[int] = set()
        self._study: Study | None = None
        self._refusal: str | None = None
        self._left_behind: list[str] = []
        self._began = time.monotonic() - folder.summary()["seconds"]
        self._update(status="running")
        tracker.watch(folder)

    def search_with(self, study: Study, propose: Callable[[int], tuple[Plan, Config]]) -> None:
        self._study, self._propose = study, propose

    def add(self, plan: Plan, config: Config) -> None:
        """Queues a run, unless it has come to its end before."""
        number = plan["number"]
        run = self._runs[number] = RunFolder(self._folder.path / plan["dir"])
        self._board.lines[number], self._data_of[number] = Line(plan["name"]), str(config.stored["data"])
        self._planned[number] = config
        self._note_data(number)
        status = RunFolder.open(run.path).summary()["status"] if run.is_taken else None
        is_over = (status == "finished" and not self._was_extended(number)) or (status and run.summary().get("pruned"))
        if is_over or (self._study and not self._study.is_open(number)):
            self._note_end(number, None)
        else:
            self._queued[number] = config

    def pack(self, launcher: CoreLauncher) -> None:
        self._board.screen.row(
            "sweep", f"{self._total} runs on {launcher.cores} cores, in {short_path(self._folder.path)}"
        )
        try:
            while self._fill(launcher) and not self._signals.insisted:
                for number, failure in launcher.ended(_LOOK_SECONDS).items():
                    self._note_end(number, failure)
                    self._board.announce(number)
                self._look_at_running(launcher)
        finally:
            cut_short = launcher.running
            launcher.kill_all()
            for number in cut_short:
                self._note_end(number, None)
            self._board.close()

    def delegate(self, launch: Callable[[list[int], Callable[[int], None]], None]) -> None:
        """Hands the queue to a launcher that is not ours."""
        for number in self._queued:
            self._tracker.watch(self._runs[number])
        try:
            launch(list(self._queued), _Delegated({number: self._work_for(number) for number in self._queued}))
        finally:
            for number in self._queued:
                self._note_end(number, None)

    def submit(self, jobs: SlurmJobs, launcher: dict[str, Any]) -> None:
        """Submits the queued runs that have no job yet, and follows all jobs. A lost terminal leaves them running."""
        screen, stop = self._board.screen, self._signals.stop
        if jobs.living:
            screen.row("slurm", f"{len(jobs.living)} runs are still in the queue, in job {', '.join(jobs.names())}")
        if (fresh := [number for number in self._queued if number not in jobs.living]) and not stop.signal:
            wanted = max(cores_wanted(self._queued[number].settings) or 0 for number in fresh)
            cores = launcher["cpus_per_task"] or -(-wanted // launcher["tasks_per_node"]) or None
            try:
                jobs.submit(launcher | {"cpus_per_task": cores}, self._siblings(fresh))
            except SlurmError as error:
                self._refusal, self._left_behind = str(error), jobs.names()
                return
            where = short_path(self._folder.path)
            runs = f"{len(jobs.living)} run{'s' * (len(jobs.living) != 1)}"
            screen.row("sweep", f"{runs} in Slurm job {', '.join(jobs.names())}, in {where}")
        is_cancelled, complaint = False, None
        try:
            while jobs.living and not self._signals.insisted and stop.signal != signal.SIGHUP:
                try:
                    if stop.signal in STOP_SIGNALS and not is_cancelled:
                        jobs.cancel()
                        is_cancelled = True
                        screen.row("slurm", "Cancelled. The runs stop at a checkpoint; another Ctrl-C does not wait.")
                    for number, failure in jobs.ended().items():
                        self._note_end(number, failure)
                        self._board.announce(number)
                except SlurmError as error:
                    if complaint != (complaint := str(error)):
                        screen.row("slurm", f"{complaint}. Trying again.")
                self._look_at_jobs(jobs)
                time.sleep(_SHARED_LOOK_SECONDS)
        finally:
            self._left_behind = [] if is_cancelled else jobs.names()
            self._board.close()

    def conclude(self, wait: float) -> None:
        """Reports, and raises unless every run is finished or pruned."""
        board, screen = self._board, self._board.screen
        failed = {number: line for number, line in board.lines.items() if line.state == "failed"}
        is_complete = board.count("finished") + board.count("pruned") + len(failed) == self._total
        comparison = Comparison(self._folder.runs())
        if is_complete and board.count("finished"):
            report(comparison, self._folder.path, screen)
        best = comparison.best and {
            "name": comparison.best.name,
            "dir": str(comparison.best.folder.path.relative_to(self._folder.path)),
        }
        self._update(status="interrupted" if not is_complete else "failed" if failed else "finished", best=best)
        self._tracker.watch(self._folder, is_over=True)
        stop = self._signals.stop
        told = self._tracker.finish(wait, hurry=bool(stop.signal), give_up=lambda: self._signals.insisted)
        if run_id := self._tracker.run_id():
            self._update(mlflow=self._folder.summary()["mlflow"] | {"run_id": run_id})
        if told:
            screen.row("mlflow", told)
        causes = "".join(
            f"\n  {line.name} ({short_path(self._runs[n].path)}): {line.error}" for n, line in failed.items()
        )
        if not is_complete:
            resume = shlex.join(["exptrain", "resume", short_path(self._folder.path)])
            if self._refusal:
                others = f"\nSlurm job {', '.join(self._left_behind)} goes on." if self._left_behind else ""
                raise ConfigError(f"{self._refusal}{others}\nMend it with: {resume} hydra.launcher.KEY=VALUE")
            so_far = f"Failed so far:{causes}\n" if failed else ""
            if self._left_behind:
                told = f"Slurm job {', '.join(self._left_behind)} goes on. Follow it again with: {resume}"
                raise Interrupted(so_far + told, stop.signal)
            raise Interrupted(f"{so_far}The sweep was stopped. Go on with: {resume}", stop.signal or signal.SIGTERM)
        if failed:
            raise TrainingError(f"{len(failed)} of {self._total} runs failed:{causes}")

    def _fill(self, launcher: CoreLauncher) -> bool:
        """Starts what fits, first come first. Returns whether anything is running."""
        while launcher.free and not self._signals.stop.signal:
            if not self._queued and self._study and len(self._runs) < self._total:
                self._add_trial(len(self._runs))
                continue
            needs = ((number, launcher.cores_for(config.settings)) for number, config in self._queued.items())
            if (fitting := next((pair for pair in needs if pair[1] <= launcher.free), None)) is None:
                break
            number, cores = fitting
            launcher.launch(number, cores, self._work_for(number))
            del self._queued[number]
            self._tracker.watch(self._runs[number])
            self._board.lines[number].state = "running"
            self._board.announce(number)
        return bool(launcher.running)

    def _work_for(self, number: int) -> Callable[[], None]:
        sibling = self._first_on_data.get(self._data_of[number])
        return functools.partial(train_planned, self._folder.path, number, self._queued[number], sibling)

    def _siblings(self, numbers: list[int]) -> dict[int, list[str]]:
        """For each run a few on the same data, of which one may have read it by the time that its job starts."""
        on_data = {data: [run] for data, run in self._first_on_data.items()}
        for number in numbers:
            if len(runs := on_data.setdefault(self._data_of[number], [])) < _MOST_SIBLINGS:
                runs.append(self._runs[number])
        return {n: [str(run.path.relative_to(self._folder.path)) for run in on_data[self._data_of[n]]] for n in numbers}

    def _note_data(self, number: int) -> None:
        """Runs with the same `data` settings must find the same files, or their comparison would mean nothing."""
        run = self._runs[number]
        if has_read_its_data(run):
            self._first_on_data.setdefault(self._data_of[number], run)

    def _add_trial(self, number: int) -> None:
        plan, config = self._propose(number)
        self._folder.write_plan(plan)
        self.add(plan, config)

    def _look_at_running(self, launcher: CoreLauncher) -> None:
        is_due = self._board.is_due()
        for number in launcher.running:
            run = self._runs[number]
            if self._study and self._study.should_prune(number, run):
                self._pruning.add(number)
            # Again and again, because a run that has only just started does not listen yet.
            if self._signals.stop.signal or number in self._pruning:
                launcher.ask_to_stop(number)
            if is_due and run.is_taken:
                self._board.lines[number].update(run.summary())
        self._tracker.run_id()
        if is_due:
            self._board.draw()

    def _look_at_jobs(self, jobs: SlurmJobs) -> None:
        for number, job in jobs.living.items():
            run, line = self._runs[number], self._board.lines[number]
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
                self._board.announce(number)
        self._tracker.run_id()
        self._board.draw()

    def _note_end(self, number: int, failure: Failure | None) -> None:
        run, line = self._runs[number], self._board.lines[number]
        summary = RunFolder.open(run.path).summary() if run.is_taken else None
        if summary is None:
            line.state, line.error = ("failed", failure.cause) if failure else ("interrupted", None)
            return
        self._note_data(number)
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
            line.state, line.error = "failed", failure.cause  # Perhaps a refusal, which leaves the folder as it was.
        if self._study and line.state != "interrupted" and self._study.is_open(number):
            self._study.should_prune(number, run)  # Its last validations, which later trials are measured against.
            self._study.tell(number, summary)
        self._tracker.watch(run, is_over=True)

    def _was_extended(self, number: int) -> bool:
        """Until such a run starts again, its folder says that it is finished."""
        return has_more_to_do(self._runs[number].config(), self._planned[number].stored)

    def _update(self, **values: object) -> None:
        seconds = round(time.monotonic() - self._began, 3)
        self._folder.write("sweep.json", self._folder.summary() | values | {"seconds": seconds})
