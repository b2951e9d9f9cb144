"""The training loop. Every rank of every strategy runs it."""

import itertools

from exptrain.strategies.base import Strategy
from exptrain.training.checkpoint import Checkpointer, Saved, Stateful
from exptrain.training.metrics_log import MetricsLog
from exptrain.training.progress import Progress
from exptrain.training.state.attributes import ModelAttributes
from exptrain.training.worker import Worker

_STOP, _SAVE = 1, 2


def train(worker: Worker, strategy: Strategy, constants: Saved, saved: Saved | None) -> bool:
    """Trains, from the checkpoint `saved` if there is one, and tests the best model. False if a signal stopped it.

    `constants`, such as the config, go into each checkpoint as they are.
    """
    model, world, schedule = worker.job.model, worker.world, strategy.optimization.schedule
    progress = Progress(worker.job.settings.trainer, worker.job.traits.mode, strategy.steps_per_epoch)
    if saved:
        progress.step, progress.validations = saved["step"], list(saved["validations"])
        schedule.replay(progress.step, progress.monitored)
    log = MetricsLog(worker, progress, lambda: schedule.rates() | strategy.metrics())
    parts: dict[str, Stateful] = {
        "attributes": ModelAttributes(model.train(), worker.note),
        "strategy": strategy,
        "meters": log,
    }
    checkpoints = Checkpointer(worker, progress, parts, constants)
    if saved:
        checkpoints.restore(saved)
    strategy.before_training()

    # The first pass trains nothing: a run that was stopped during a validation still owes it.
    rounds = itertools.chain([progress.step], log.timed(strategy.rounds(progress.step)))
    for step in rounds:
        progress.step = step
        log.losses_if_due()

        validated = False
        if progress.validation_is_due:
            strategy.settle()
            if (metrics := strategy.run_evaluation("val")) is not None:
                validated = True
                progress.add_validation(metrics)
                log.metrics(metrics, "val/")
                if metrics:
                    schedule.observe(progress.monitored[-1])
                if progress.since_best == 0:
                    checkpoints.keep_as_best()

        # Signals and clocks reach the ranks at different moments, so the ranks vote.
        votes = world.any(_STOP * bool(worker.stop.signal) | _SAVE * checkpoints.is_due(validated=validated))
        if votes or progress.is_over:
            checkpoints.save()
        if votes or progress.is_over or validated:
            log.summary()
        if votes & _STOP:
            return False
        if progress.is_over:
            break

    strategy.load_weights(world.broadcast(checkpoints.best))
    world.barrier()
    if (test := strategy.run_evaluation("test")) is not None:
        log.result(test)
    return test is not None
