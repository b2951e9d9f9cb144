"""The passes of training and of evaluation under `loader.autobatch`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from exptrain.tasks.base import Loss, Observer, Tally, Task
from exptrain.training.feed import Batch
from exptrain.training.speedups.autobatch.batcher import Autobatcher, Sample
from exptrain.training.step import Gradients


def samples_of(batch: Batch, seed: int, purpose: str, part: str) -> list[Sample]:
    samples = batch.seeded_samples(seed, purpose)
    return [Sample(content, own_seed, f"row {row} of the {part} data") for row, content, own_seed in samples]


@dataclass
class AutobatchedGradients(Gradients):
    batcher: Autobatcher = field(kw_only=True)

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        def backward(losses: list[Loss]) -> None:
            terms = (self.weighted(loss, 1, whole)[0] for loss in losses)
            if roots := [term for term in terms if term is not None]:
                torch.autograd.backward(roots)

        self.set_position(batch, step)
        samples, added = samples_of(batch, self.seed, self.purpose, "train"), 0.0
        for loss in self.batcher.map(lambda sample: self.task.loss(self.model, sample, 1), samples, backward):
            self.record(loss, 1, step, is_share=whole > 1)
            added += self.weighted(loss, 1, whole)[1]
        return added


def measure(
    batcher: Autobatcher, task: Task, model: nn.Module, samples: list[Sample], observer: Observer | None
) -> Iterator[Tally]:
    """The observer is called afterwards, so that it sees each sample once, in order, and real tensors."""

    def work(sample: object) -> tuple[Tally, list[tuple[Tensor, ...]]]:
        seen: list[tuple[Tensor, ...]] = []
        return task.measure(model, sample, 1, (lambda *pair: seen.append(pair)) if observer else None), seen

    for tally, seen in batcher.map(work, samples):
        for pair in seen:
            observer(*pair)  # type: ignore[misc]
        yield tally
