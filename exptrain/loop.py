"""The training loop. Every rank of every strategy runs it."""

import contextlib
import itertools
import time
from pathlib import Path

from exptrain.strategies.base import Strategy
from exptrain.tasks.base import Position
from exptrain.training.checkpoint import Checkpointer, Saved, Stateful
from exptrain.training.details import Details
from exptrain.training.hooks import Hooks
from exptrain.training.metrics_log import MetricsLog
from exptrain.training.progress import Progress
from exptrain.training.state.attributes import ModelAttributes
from exptrain.training.weight_average import WeightAverage
from exptrain.training.worker import Worker
from exptrain.world.nested import broadcast_nested

_STOP, _SAVE, _OUT_OF_TIME = 1, 2, 4


class Loop:
    def __init__(self, worker: Worker, strategy: Strategy, folder: Path, constants: Saved, saved: Saved | None) -> None:
        """Goes on from the checkpoint `saved`, if any. `constants`, such as the config, go into each new one."""
        job, trainer, optimizations = worker.job, worker.job.settings.trainer, strategy.optimizations()
        self.worker, self.strategy = worker, strategy
        self.progress = progress = Progress(trainer, job.traits.mode, strategy.steps_per_epoch)
        self.schedules = [optimization.schedule for optimization in optimizations.values()]
        if saved:
            progress.load(saved)
            for schedule in self.schedules:
                schedule.replay(progress.step, progress.monitored)
        self.log = MetricsLog(worker, progress, lambda: strategy.rates() | strategy.metrics())
        optimizers = {name: optimization.optimizer for name, optimization in optimizations.items()}
        self.hooks = Hooks(worker, progress, optimizers, strategy.on_rank_0, folder, self.log.latest)
        self.average = None if trainer.ema is None else WeightAverage(job.model, trainer.ema)
        self.details = Details(worker, progress)

        job.model.train()
        is_merged = strategy.equals_one_process or worker.world.size == 1
        attributes = ModelAttributes(job.code_roots(), worker.note, is_merged=is_merged)
        parts: dict[str, Stateful] = {"attributes": attributes, "strategy": strategy, "meters": self.log}
        parts |= {"hooks": self.hooks, "details": self.details}
        parts |= {"ema": self.average} if self.average else {}
        self.checkpoints = Checkpointer(worker, progress, folder, parts, constants)
        if saved:
            self.checkpoints.restore(saved)
            saved.clear()  # It is as large as the model and the optimizer together.
        strategy.before_training()

    def train(self, deadline: float) -> bool:
        """Trains, validates, and tests the best model. Returns False if a signal stopped it first."""
        worker, progress, log, hooks, checkpoints = self.worker, self.progress, self.log, self.hooks, self.checkpoints

        # The first pass trains nothing: a run that was stopped during a validation still owes it.
        for step in itertools.chain([progress.step], log.timed(self.strategy.rounds(progress.step))):
            has_trained, progress.step = step > progress.step, step
            if has_trained and hooks.has("after_step"):
                hooks.call("after_step", log.losses_of_last_step())
            if has_trained and self.average:
                self.average.update()
            log.losses_if_due()
            validated = progress.validation_is_due and self.validate()

            # Signals and clocks reach the ranks at different moments, so the ranks vote.
            votes = _STOP * bool(worker.stop.signal) | _SAVE * checkpoints.is_due(validated=validated)
            votes = worker.world.any(votes | _OUT_OF_TIME * (has_trained and time.monotonic() > deadline))
            if votes & _OUT_OF_TIME and not progress.is_over and not votes & _STOP:
                progress.stopped_by = "max_time"
            if votes or progress.is_over:
                checkpoints.save()
            if votes or progress.is_over or validated:
                log.summary()
            if votes & _STOP:
                return False
            if progress.ends_epoch and not progress.is_over and hooks.has("before_epoch"):
                self.begin_epoch()
            if progress.is_over:
                break

        # This validation comes after the last checkpoint, so a run that resumes knows nothing of it.
        if progress.needs_extra_validation:
            log.losses_if_due(now=True)
            if not self.validate():
                return False
        log.summary()
        return self.test()

    def begin_epoch(self) -> None:
        for schedule in self.schedules:  # As in a plain loop, the hook finds the new epoch's learning rate.
            schedule.advance_to(self.progress.step)
        self.hooks.call("before_epoch")
        if self.average:
            self.average.follow_model()
        if self.progress.stopped_by:
            self.checkpoints.save()

    def validate(self) -> bool:
        """Returns False if a signal cut it short."""
        progress, strategy = self.progress, self.strategy
        strategy.settle()
        with self.average.in_place_of_weights(strategy.changing_weights) if self.average else contextlib.nullcontext():
            if (metrics := self._evaluate("val")) is None:
                return False
            progress.add_validation(metrics)
            self.log.metrics(metrics, "val/")
            self.details.after_validation()
            for schedule in self.schedules if metrics else ():
                schedule.observe(progress.monitored_in(metrics))
            self.checkpoints.keep_validated_weights()
            self.hooks.call("after_validation")
        return True

    def test(self) -> bool:
        self.strategy.load_weights(broadcast_nested(self.worker.world, self.checkpoints.best))
        self.worker.world.barrier()
        if (metrics := self._evaluate("test")) is not None:
            self.log.result(metrics)
            self.details.after_test()
        return metrics is not None

    def _evaluate(self, part: str) -> dict[str, float] | None:
        self.worker.job.task.position = Position(self.progress.step, max(self.progress.epoch, 1))
        return self.strategy.run_evaluation(part)
