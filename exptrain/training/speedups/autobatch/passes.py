"""The passes of training, evaluation and prediction under `loader.autobatch`."""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from exptrain.tasks.base import Loss, Observer, Tally, Task
from exptrain.training.feed import Batch, Feed
from exptrain.training.speedups.autobatch.batcher import Autobatcher, Sample, allow_deep_samples
from exptrain.training.step import Gradients


def samples_of(batch: Batch, feed: Feed, part: str, seed: int, purpose: str) -> list[Sample]:
    @functools.cache
    def read_again() -> Batch:
        return next(feed.batches(part, batch.epoch, [batch.rows], loaders=False))

    def again(number: int) -> Any:
        return read_again().content[number]

    return [
        Sample(content, own_seed, f"row {row} of the {part} data", functools.partial(again, number))
        for number, (row, content, own_seed) in enumerate(batch.seeded_samples(seed, purpose))
    ]


@dataclass
class AutobatchedGradients(Gradients):
    batcher: Autobatcher = field(kw_only=True)
    feed: Feed = field(kw_only=True)

    def backward(self, batch: Batch, *, whole: int, step: int, stream: int = 0) -> float:
        def work(sample: Any) -> Loss:
            return self.task.loss(self.model, sample, 1)

        self.set_position(batch, step)
        samples, added = samples_of(batch, self.feed, "train", self.seed, self.purpose), 0.0
        for loss in self.batcher.map(work, samples, lambda loss: self.weighted(loss, 1, whole)[0]):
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


def predict(model: nn.Module, work: Callable[[Any], Tensor], inputs: Iterable[Any]) -> Iterator[Tensor]:
    def sample_of(number: int, content: Any) -> Sample:
        with _CopyingOnlyElements():
            spare = copy.deepcopy(content)
        return Sample(content, None, f"input {number}", lambda: spare)

    allow_deep_samples()
    return Autobatcher({"": model}, {}).map(work, (sample_of(*numbered) for numbered in enumerate(inputs)))


class _CopyingOnlyElements(TorchFunctionMode):
    """A deep copy of one row of a tensor would copy all its rows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})
