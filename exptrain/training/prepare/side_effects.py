"""A trial for `loader.autobatch`: what do the model's calls change, in training and in evaluation?"""

import functools
import itertools
from typing import Any

from exptrain.config.targets import blamed_on
from exptrain.errors import ConfigError
from exptrain.system.process import isolated
from exptrain.training.job import Job, Traits
from exptrain.training.speedups.autobatch.side_effects import SideEffects, find_side_effects

_SAMPLES = 4


def side_effects_of(job: Job, traits: Traits) -> dict[bool, SideEffects]:
    def samples() -> list[Any]:
        rows = itertools.islice(itertools.cycle(job.data.train.rows[:_SAMPLES].split(1)), _SAMPLES)
        return [job.readers["train"].read(row, epoch=-1)[0] for row in rows]

    def trial(training: bool) -> SideEffects:
        work = functools.partial(job.task.loss, job.model.train(training), count=1)
        with blamed_on("A trial of the model on the first samples"), job.autocast():
            return find_side_effects(job.code_roots(), work, samples)

    if traits.changes_own_weights:
        raise ConfigError(
            "loader.autobatch runs samples side by side, and this model changes its weights in forward(), as an "
            "Embedding with max_norm does. Set loader.autobatch=false."
        )
    return {training: isolated(functools.partial(trial, training)) for training in (True, False)}
