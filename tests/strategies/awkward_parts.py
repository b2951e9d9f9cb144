"""Layers off the beaten path, in plain PyTorch. Each keeps the width of its input, so they stack in any order."""

import collections
import copy
import types

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

PARTS = {}


class Part(nn.Module):
    depends_on_batch = False
    """Whether what it changes, or what it computes, needs the whole batch in one process."""

    def __init_subclass__(cls):
        PARTS[cls.__name__] = cls

    def __init__(self, width):
        super().__init__()
        self.width, self.layer = width, nn.Linear(width, width)
        self.build()

    def build(self):
        """Adds what the part has beside its layer."""

    def before_training_pass(self, x):
        """Gets the input, detached, with gradients off."""

    def compute(self, x):
        return self.layer(x)

    def forward(self, x):
        if self.training:
            with torch.no_grad():
                self.before_training_pass(x.detach())
        return x + self.compute(x).tanh()


class Tied(Part):
    def build(self):
        self.twin = nn.Linear(self.width, self.width)
        self.twin.weight = self.layer.weight

    def compute(self, x):
        return self.twin(self.layer(x).tanh())


class Frozen(Part):
    def build(self):
        self.layer.requires_grad_(False)


class Unused(Part):
    def build(self):
        self.never = nn.Linear(self.width, 2)


class RarelyUsed(Part):
    def compute(self, x):
        chosen = x[:, :1] > 0.6
        return self.layer(x) * chosen if chosen.any() else torch.zeros_like(x)


class Sparse(Part):
    def build(self):
        self.table = nn.Embedding(self.width, self.width, sparse=True)

    def compute(self, x):
        return self.layer(x) + self.table(x.argmax(1))


class BatchNormalised(Part):
    def build(self):
        self.norm = nn.BatchNorm1d(self.width, eps=0.01)

    def compute(self, x):
        return self.norm(self.layer(x).tanh())


class SpectralNorm(Part):
    def build(self):
        parametrizations.spectral_norm(self.layer)


class SpectralNormByHook(Part):
    def build(self):
        nn.utils.spectral_norm(self.layer)


class WeightNorm(Part):
    def build(self):
        parametrizations.weight_norm(self.layer)


class Pruned(Part):
    def build(self):
        prune.l1_unstructured(self.layer, "weight", 0.3)


class PrunedGradually(Part):
    def build(self):
        self.register_buffer("mask", torch.ones(self.width, self.width))
        self.register_buffer("calls", torch.tensor(0))

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls % 3 == 0:
            self.mask = self.mask * (self.layer.weight.abs() > 0.01 * self.calls)

    def compute(self, x):
        return nn.functional.linear(x, self.layer.weight * self.mask, self.layer.bias)


class UnfrozenLate(Part):
    def build(self):
        self.layer.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))

    def before_training_pass(self, x):
        self.calls += 1
        self.layer.requires_grad_(bool(self.calls > 3))


class FrozenLate(Part):
    def build(self):
        self.calls = 0

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls == 3:
            self.layer.requires_grad_(False)


class Decayed(Part):
    def before_training_pass(self, x):
        self.layer.weight.data.mul_(0.97)


class RenormalisedLate(Part):
    def build(self):
        self.register_buffer("calls", torch.tensor(0))

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls > 4:
            self.layer.weight.data = self.layer.weight.data.renorm(2, 0, 0.3)


class RenormalisedByCounter(Part):
    def build(self):
        self.calls = 0

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls > 4:
            self.layer.weight.renorm_(2, 0, 0.3)


class Annealed(Part):
    """Its temperature lies in an object of its own, and a list keeps the history."""

    def build(self):
        self.schedule, self.history = types.SimpleNamespace(temperature=2.0), []

    def before_training_pass(self, x):
        self.schedule.temperature *= 0.9
        self.history.append(self.schedule.temperature)

    def compute(self, x):
        return self.layer(x) / self.schedule.temperature + 0.01 * len(self.history)


class CountsEveryCall(Part):
    """Those of evaluation too."""

    def build(self):
        self.calls = 0

    def compute(self, x):
        self.calls += 1
        return self.layer(x) * (1 + self.calls / 20)


class MeanTeacher(Part):
    def build(self):
        self.teacher = copy.deepcopy(self.layer).requires_grad_(False)

    def before_training_pass(self, x):
        for mean, weight in zip(self.teacher.parameters(), self.layer.parameters(), strict=True):
            mean.lerp_(weight, 0.2)

    def compute(self, x):
        return self.layer(x) - 0.5 * self.teacher(x)


class KeepsAttention(Part):
    """For plots. It never reads what it kept."""

    def compute(self, x):
        attention = self.layer(x).softmax(1)
        self.last_attention = attention.detach()
        return x * attention


class WritesThenReads(Part):
    def build(self):
        self.gate = None

    def compute(self, x):
        self.gate = self.layer(x).sigmoid()
        return x * self.gate


class CachesLazily(Part):
    def build(self):
        self.waves = None

    def compute(self, x):
        if self.waves is None:
            self.waves = torch.arange(self.width, dtype=x.dtype).sin()
        return self.layer(x + self.waves)


class CachesInDict(Part):
    def build(self):
        self.waves = {}

    def compute(self, x):
        if self.width not in self.waves:
            self.waves[self.width] = torch.arange(self.width, dtype=x.dtype).cos()
        return self.layer(x + self.waves[self.width])


class HookedOutput(Part):
    def build(self):
        self.layer.register_forward_hook(lambda _, __, output: output * 0.5)


class MadeLate(Part):
    def build(self):
        self.calls = 0

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls == 3:
            self.shift = nn.Parameter(torch.full((self.width,), 0.3, dtype=x.dtype))

    def compute(self, x):
        return self.layer(x) + getattr(self, "shift", 0)


class ClampedGradient(Part):
    depends_on_batch = True

    def build(self):
        self.layer.weight.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))


class ClampedLate(Part):
    depends_on_batch = True

    def build(self):
        self.calls = 0

    def before_training_pass(self, x):
        self.calls += 1
        if self.calls == 3:
            self.layer.weight.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))


class Observed(Part):
    depends_on_batch = True

    def build(self):
        self.range = torch.ao.quantization.MinMaxObserver()

    def before_training_pass(self, x):
        self.range(x)


class CountsSamples(Part):
    depends_on_batch = True

    def build(self):
        self.register_buffer("seen", torch.tensor(0))

    def before_training_pass(self, x):
        self.seen += len(x)


class WarmsUpBySamples(Part):
    depends_on_batch = True

    def build(self):
        self.seen = 0

    def before_training_pass(self, x):
        self.seen += len(x)

    def compute(self, x):
        return self.layer(x) * self.seen / (self.seen + 10)


class InitialisedFromData(Part):
    """As ActNorm is."""

    depends_on_batch = True

    def build(self):
        self.register_buffer("is_initialised", torch.tensor(False))

    def before_training_pass(self, x):
        if not self.is_initialised:
            self.layer.bias.copy_(-self.layer(x).mean(0))
            self.is_initialised.fill_(True)


class ScaledFromData(InitialisedFromData):
    """A single sample has no deviation, so it gives NaN."""

    def before_training_pass(self, x):
        if not self.is_initialised:
            self.layer.weight.div_(0.5 + x.std(0))
        super().before_training_pass(x)


class CentredByFirstBatch(Part):
    depends_on_batch = True

    def build(self):
        self.centre = None

    def before_training_pass(self, x):
        if self.centre is None:
            self.centre = x.mean(0)

    def compute(self, x):
        return self.layer(x if self.centre is None else x - self.centre)


class BoundedTable(Part):
    depends_on_batch = True

    def build(self):
        self.table = nn.Embedding(self.width, self.width, max_norm=1)

    def compute(self, x):
        return self.layer(x) + self.table(x.argmax(1))


class MixesSamples(Part):
    depends_on_batch = True

    def compute(self, x):
        return self.layer(x - 0.5 * x.mean(0))


class CarriesInAttribute(Part):
    """Each row goes on from the same row of the batch before, as in truncated backpropagation."""

    depends_on_batch = True

    def build(self):
        self.hidden = None

    def compute(self, x):
        is_continued = self.hidden is not None and len(self.hidden) == len(x)
        hidden = self.layer(x + self.hidden if is_continued else x).tanh()
        self.hidden = hidden.detach()
        return hidden


class CarriesWithGraph(Part):
    """It detaches the state only when it goes on from it."""

    depends_on_batch = True

    def build(self):
        self.hidden = None

    def compute(self, x):
        is_continued = self.hidden is not None and len(self.hidden) == len(x)
        self.hidden = self.layer(x + self.hidden.detach() if is_continued else x).tanh()
        return self.hidden


class TracksInNamespace(Part):
    depends_on_batch = True

    def build(self):
        self.tracked = types.SimpleNamespace(size=1.0)

    def before_training_pass(self, x):
        self.tracked.size = 0.5 * self.tracked.size + 0.5 * x.abs().max().item()

    def compute(self, x):
        return self.layer(x) / self.tracked.size


class CarriesInBuffer(Part):
    depends_on_batch = True

    def build(self):
        self.register_buffer("hidden", torch.zeros(32, self.width), persistent=False)

    def compute(self, x):
        hidden = self.layer(x + self.hidden[: len(x)]).tanh()
        self.hidden[: len(x)] = hidden.detach()
        return hidden


class CarriesPairInTraining(Part):
    depends_on_batch = True

    def build(self):
        self.cell, self.state = nn.LSTMCell(self.width, self.width), None

    def compute(self, x):
        if not self.training:
            return self.cell(x)[0]
        is_continued = self.state is not None and len(self.state[0]) == len(x)
        state = self.cell(x, self.state if is_continued else None)
        self.state = tuple(tensor.detach() for tensor in state)
        return state[0]


class Remembers(Part):
    """A memory bank of the last batches."""

    depends_on_batch = True

    def build(self):
        self.bank = collections.deque(maxlen=2)

    def compute(self, x):
        values = self.layer(x + 0.3 * sum(self.bank))
        if self.training:
            self.bank.append(x.detach().mean(0))
        return values


class TrainsItsOwnProbe(Part):
    """It steps an optimizer of its own, as a discriminator's is."""

    depends_on_batch = True

    def build(self):
        self.probe = nn.Linear(self.width, 1)
        self.optimizer = torch.optim.SGD(self.probe.parameters(), lr=0.05, momentum=0.5)

    def before_training_pass(self, x):
        with torch.enable_grad():
            (self.probe(x) - 1).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def compute(self, x):
        return self.layer(x) + x @ self.probe.weight.detach().T
