"""Seeded random models and runs, and how each compares with a plain loop.

`python -m tests.strategies.random_models FIRST COUNT [OVERRIDE ...]` runs COUNT seeds from FIRST on, and counts the
outcomes.
"""

import collections
import contextlib
import dataclasses
import gc
import importlib
import os
import random
import re
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn, optim

import exptrain
from tests import head_start, mine
from tests.harness import Run, assert_close, own, train
from tests.strategies.awkward_parts import PARTS

HERE = "tests.strategies.random_models"
_VALIDATION_SAMPLES = 11


class Stack(nn.Sequential):
    def __init__(self, parts, width):
        layers = [PARTS[name](width) for name in parts]
        super().__init__(nn.Linear(mine.FEATURES, width), nn.Tanh(), *layers, nn.Linear(width, mine.CLASSES))


class Adaptive(optim.Optimizer):
    """One step size for all parameters, from all their gradients so far. Like D-Adaptation, it keeps it in a group."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "squares": 1.0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        used = [weight for weight in group["params"] if weight.grad is not None]
        group["squares"] += sum(weight.grad.square().sum().item() for weight in used)
        for weight in used:
            weight.sub_(weight.grad, alpha=group["lr"] / group["squares"] ** 0.5)


class DualAveraging(optim.Optimizer):
    """Like MADGRAD, it counts its steps in `state`, under a key that is no parameter."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", torch.tensor([0])) + 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                total = self.state[weight].setdefault("total", torch.zeros_like(weight)).add_(weight.grad)
                weight.sub_(total, alpha=group["lr"] / self.state["steps"].item())


class Recent(optim.Optimizer):
    """It has deques in its state, and a count that only its own `state_dict` knows of."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    def state_dict(self):
        return {"steps": self.steps, **super().state_dict()}

    def load_state_dict(self, state):
        self.steps = state["steps"]
        super().load_state_dict(state)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                earlier = list(self.state[weight].get("gradients", ()))
                self.state[weight]["gradients"] = collections.deque([*earlier, weight.grad.clone()], 2)
                weight.sub_(sum(self.state[weight]["gradients"]), alpha=group["lr"] / (1 + 0.1 * self.steps))


OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.05}),
    "adagrad": (optim.Adagrad, {"lr": 0.02, "eps": 1e-4}),
    "momentum": (optim.SGD, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.01}),
    "adamw": (optim.AdamW, {"lr": 0.01, "eps": 1e-4}),
    "rmsprop": (optim.RMSprop, {"lr": 0.002, "eps": 1e-4}),
    "adaptive": (Adaptive, {"lr": 0.1}),
    "dual averaging": (DualAveraging, {"lr": 0.05}),
    "recent": (Recent, {"lr": 0.03}),
}
_FOR_SPARSE_GRADIENTS = ("sgd", "adagrad")


class Eventful(optim.lr_scheduler.ExponentialLR):
    """At step `hook_at` it gives the optimizer a hook. At `stop_at` it stops the run, if there is a file `stop`."""

    def __init__(self, optimizer, hook_at, stop_at):
        self.hook_at, self.stop_at = hook_at, stop_at
        super().__init__(optimizer, gamma=0.95)

    def step(self):
        super().step()
        if self.last_epoch == self.hook_at:
            self.optimizer.register_step_post_hook(_shrink_rows)
        if self.last_epoch == self.stop_at and Path("stop").exists():
            os.kill(os.getpid(), signal.SIGTERM)


def _shrink_rows(optimizer, *_):
    for weight in optimizer.param_groups[0]["params"]:
        if weight.ndim == 2 and weight.grad is not None:
            weight.data.renorm_(2, 0, 0.6)


@dataclasses.dataclass(frozen=True)
class Case:
    parts: tuple = ()
    width: int = 8
    optimizer: str = "momentum"
    samples: int = 23
    batch_size: int = 6
    epochs: int = 2
    workers: int = 2
    transport: str = "shm"
    validates: bool = True
    hook_at: int = -1
    stop_at: int = -1
    """The run is stopped after the step that follows so many, and resumed."""
    workers_after: int = 2

    @classmethod
    def of(cls, seed):
        draw = random.Random(seed)
        parts = tuple(draw.choices(sorted(PARTS), _chances(), k=draw.randint(1, 4)))
        needs_two = {"BatchNormalised", "ScaledFromData"} & set(parts)
        batch_size = draw.choice([2, 3, 4, 6, 8] if needs_two else [1, 2, 3, 4, 6, 8])
        rests = [rest for rest in range(batch_size) if rest != 1 or not needs_two]
        samples = max(batch_size * draw.randint(1, 3) + draw.choice(rests), 4)
        samples += bool(needs_two) and samples % batch_size == 1
        epochs = draw.randint(2, 3)
        steps = epochs * -(-samples // batch_size)
        return cls(
            parts,
            width=draw.choice([5, 8, 40]),
            optimizer=draw.choice(_FOR_SPARSE_GRADIENTS if "Sparse" in parts else sorted(OPTIMIZERS)),
            samples=samples,
            batch_size=batch_size,
            epochs=epochs,
            workers=draw.choice([1, 2, 2, 2, 3, 3, 4]),
            transport=draw.choice(["shm", "shm", "shm", "gloo"]),
            validates=draw.random() < 0.6,
            hook_at=draw.randrange(1, steps) if draw.random() < 0.15 else -1,
            stop_at=draw.randrange(1, steps - 1) if steps > 2 and draw.random() < 0.25 else -1,
            workers_after=draw.randint(1, 3),
        )

    @property
    def is_scheduled(self):
        return max(self.hook_at, self.stop_at) >= 0

    def words(self):
        kind, options = OPTIMIZERS[self.optimizer]
        target = f"torch.optim.{kind.__name__}" if hasattr(optim, kind.__name__) else f"{HERE}.{kind.__name__}"
        validation = [f"data.val.count={_VALIDATION_SAMPLES}"] if self.validates else ["split.val=0"]
        schedule = [f"scheduler._target_={HERE}.Eventful", "scheduler.interval=step"]
        schedule += [f"scheduler.hook_at={self.hook_at}", f"scheduler.stop_at={self.stop_at}"]
        return [
            *(word for word in own() if self.validates or not word.startswith("data.val")),
            *(f"model._target_={HERE}.Stack", f"model.parts=[{','.join(self.parts)}]", f"model.width={self.width}"),
            *(f"optimizer._target_={target}", "optimizer.momentum=null"),
            *(f"optimizer.{name}={value}" for name, value in options.items()),
            *(f"data.train.count={self.samples}", *validation, *schedule * self.is_scheduled),
            *(f"trainer.batch_size={self.batch_size}", f"trainer.epochs={self.epochs}"),
            *("strategy=ddp_cpu", f"strategy.workers={self.workers}", f"strategy.transport={self.transport}"),
        ]

    def run(self, *more):
        """In the working directory's folder `run`."""
        words = *self.words(), *more, "hydra.run.dir=run"
        if self.stop_at < 0:
            return train(*words)
        Path("stop").touch()
        try:
            train(*words)
        except exptrain.Interrupted:
            Path("stop").unlink()
            with without_curves():
                return Run(exptrain.resume("run", f"strategy.workers={self.workers_after}", quiet=True)["dir"])
        raise AssertionError("The run did not stop.")

    def plain(self, loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])):
        """The model that a plain loop ends with, and its validation losses."""
        torch.manual_seed(0)
        model, losses = Stack(self.parts, self.width).double(), []
        kind, options = OPTIMIZERS[self.optimizer]
        optimizer = kind(model.parameters(), **options)
        scheduler = Eventful(optimizer, self.hook_at, -1) if self.is_scheduled else None
        for _ in range(self.epochs):
            model.train()
            for batch in self._batches(mine.Points(self.samples)):
                optimizer.zero_grad()
                loss(model, batch).backward()
                optimizer.step()
                if scheduler:
                    scheduler.step()
            if self.validates:
                model.eval()
                with torch.no_grad():
                    batches = self._batches(mine.Points(_VALIDATION_SAMPLES, seed=1))
                    losses.append(sum(loss(model, b).item() * len(b[0]) for b in batches) / _VALIDATION_SAMPLES)
        return model, losses

    def assert_equals_plain(self, run, **options):
        model, losses = self.plain(**options)
        assert_close(run.weights(), model)
        torch.testing.assert_close(run.series("val/loss"), losses, rtol=0, atol=1e-9)

    def excuses(self):
        """What must be said where no number of workers can give the plain loop's result."""
        causes = {
            "MadeLate": r"makes \d\.shift only as it runs.*resume and predict will fail",
            "ClampedLate": r"gives \d\.layer\.weight a hook as it runs.*After resume it is gone",
        }
        return [cause for part, cause in causes.items() if part in self.parts and self.stop_at >= 0]

    def _batches(self, data):
        return zip(data.x.split(self.batch_size), data.y.split(self.batch_size), strict=True)


def without_curves():
    return mock.patch.multiple("exptrain.run.runner", draw_curves=mock.DEFAULT, draw_predictions=mock.DEFAULT)


def _chances():
    """Most parts that depend on the batch leave rank 0 alone, which would hide the faults of the others."""
    return [1 if PARTS[name].depends_on_batch else 3 for name in sorted(PARTS)]


def outcome(case, *overrides):
    """One of equal, told, silent and crashed, and what went wrong."""
    try:
        run = case.run(*overrides)
    except (exptrain.ConfigError, exptrain.TrainingError) as error:
        failure, detail = "crashed", str(error)
    else:
        try:
            case.assert_equals_plain(run)
        except AssertionError as error:
            failure, detail = "silent", str(error)
        else:
            return "equal", ""
    notes = Run("run").summary.get("notes", []) if Path("run/summary.json").exists() else []
    is_told = any(re.search(cause, note) for cause in case.excuses() for note in notes)
    return "told" if is_told else failure, f"{detail} {notes}"


def main(first, count, *overrides):
    torch.set_num_threads(1)
    for name in ("launch.supervisor", "strategies.synchronous", "data.custom"):  # Else each run would import them.
        importlib.import_module(f"exptrain.{name}")
    counts = collections.Counter(equal=0, told=0, silent=0, crashed=0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        outcome(Case())
    gc.freeze()
    head_start.use_huge_pages()
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            result, detail = outcome(case := Case.of(seed), *overrides)
            if overrides and (summary := Run("run").summary):
                print(
                    seed,
                    case.parts,
                    summary.get("compiled"),
                    [n for n in summary["notes"] if "compiled" in n],
                    flush=True,
                )
        counts[result] += 1
        if result != "equal":
            print(seed, result, case, " ".join(detail.split()), flush=True)
        if counts.total() % 50 == 0:
            print(dict(counts), flush=True)
    print(dict(counts))
    return bool(counts["silent"] or counts["crashed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
