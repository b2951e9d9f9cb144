"""The loop that a user would write. It must call nothing of exptrain's step, or it would share its mistakes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from exptrain.check.plain_batches import Batches
from exptrain.check.plain_hooks import Run
from exptrain.check.plain_loss import batch_loss
from exptrain.training.job import Job
from exptrain.training.optim.closures import Closure


class WarmUp:
    """Raises the rates for some steps, and then builds the scheduler."""

    def __init__(self, optimizer: torch.optim.Optimizer, steps: int, build_scheduler: Callable[[], Any]) -> None:
        self._groups = [(group, group["lr"]) for group in optimizer.param_groups] if steps else []
        self.steps, self._build_scheduler = steps, build_scheduler
        self.scheduler: Any = None if steps else build_scheduler()

    def before_step(self, taken: int) -> None:
        if taken < self.steps:
            for group, rate in self._groups:
                group["lr"] = rate * (taken + 1) / self.steps
        elif taken == self.steps > 0:
            self.scheduler = self._build_scheduler()


class Phase:
    """A loss with its optimizer and scheduler. Without `task.phases` there is one, whose name is empty."""

    def __init__(self, job: Job, name: str, steps_per_epoch: int) -> None:
        self.name, self.every = name, job.settings.task.phases[name].every if job.settings.task.phases else 1
        self._job = job = job.of_phase(name)
        self._weights, self._factory = job.trainable() | job.frozen(), job.optimizer_factory()
        self.optimizer = optimizer = self._factory.build(job.trainable())
        schedules = job.schedule_factory(steps_per_epoch)
        self._warmup = WarmUp(optimizer, schedules.warmup_steps, lambda: schedules.build(optimizer))
        self._interval = {"step": 1, "epoch": steps_per_epoch}.get(job.settings.scheduler.interval)

    def set_rates(self, taken: int) -> None:
        self._warmup.before_step(taken)
        if self._warmup.scheduler and self._interval and taken > self._warmup.steps and taken % self._interval == 0:
            self._warmup.scheduler.step()

    def step(self, inputs: Callable[[str], Iterator[Any]], samples: int, position: dict[str, int]) -> dict[str, float]:
        """Returns the means to log."""
        model, clip_norm, logged = self._job.model, self._job.settings.trainer.clip_grad_norm, []

        @torch.enable_grad()
        def closure() -> Tensor:
            model.zero_grad()
            loss, means = batch_loss(self._job, inputs(self.name), samples, position)
            logged.append(means)
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
            for tensor in self._job.others:
                tensor.grad = None
            self._add_unfrozen()
            if clip_norm:
                nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
            return loss.detach()

        needs = self._job.traits.closures.get(self.name)
        if needs is not Closure.CALLED_FIRST:
            closure()
        self.optimizer.step(*([closure] if needs else []))  # type: ignore[arg-type]
        return logged[0] if logged else {}

    def observe(self, validated: float) -> None:
        if (scheduler := self._warmup.scheduler) and not self._interval:
            scheduler.step(*([validated] if isinstance(scheduler, ReduceLROnPlateau) else []))

    def rates(self) -> dict[str, float]:
        """By what follows `lr` in a metric's name."""
        names = ["", *(f"/{name}" for name in self._factory.group_names)]
        return {name: float(group["lr"]) for name, group in zip(names, self.optimizer.param_groups, strict=False)}

    def _add_unfrozen(self) -> None:
        """The optimizer did not get frozen weights at the start, because a hook may add them as a group."""
        held = {tensor for group in self.optimizer.param_groups for tensor in group["params"]}
        if new := {name: t for name, t in self._weights.items() if t.grad is not None and t not in held}:
            other = self._factory.build(new)
            for group, more in zip(self.optimizer.param_groups, other.param_groups, strict=False):
                group["params"] += more["params"]
            self.optimizer.state.update(other.state)


def plain_loop(job: Job, phases: list[Phase], batches: Batches, run: Run) -> dict[str, Tensor]:
    """Returns the weights' average, which is empty without `trainer.ema`."""
    model, trainer, steps_per_epoch = job.model.train(), job.settings.trainer, batches.steps_per_epoch
    steps = trainer.max_steps or trainer.epochs * steps_per_epoch
    weights, decay = dict(model.named_parameters()) if trainer.ema is not None else {}, trainer.ema or 0.0
    average = {name: tensor.detach().clone() for name, tensor in weights.items()}

    while run.step < steps and not run.is_stopped:
        epoch, index = divmod(run.step, steps_per_epoch)
        for phase in phases:
            phase.set_rates(run.step)
        if index == 0:
            run.epoch = epoch + 1
            run.call("before_epoch")
            if run.is_stopped:
                break

        inputs, samples = batches.training(run.step)
        position, means = {"step": run.step, "epoch": run.epoch, "index": index}, {}
        for phase in phases:
            if (run.step + 1) % phase.every == 0:
                means[phase.name] = phase.step(inputs, samples, position)
        run.step += 1
        run.log_training(means)
        run.call("after_step")
        run.log_rates({phase.name: phase.rates() for phase in phases})
        for name in (name for name in average if average[name].is_floating_point() or average[name].is_complex()):
            average[name] = decay * average[name] + (1 - decay) * weights[name].detach()

        if run.step == steps or run.step % (trainer.validate_every_steps or steps_per_epoch) == 0:
            with _holding(weights, average):
                resting = [module for module in model.modules() if not module.training]
                model.eval()
                validated = batches.validate(run.step, run.epoch)
                run.metrics |= {f"val/{name}": value for name, value in validated.items()}
                for phase in phases if validated else ():
                    phase.observe(validated[trainer.monitor.removeprefix("val/")])
                run.call("after_validation")
                model.train()
                for module in resting:
                    module.training = False
    return average


@contextlib.contextmanager
def _holding(weights: dict[str, nn.Parameter], values: dict[str, Tensor]) -> Iterator[None]:
    before = {name: tensor.detach().clone() for name, tensor in weights.items()}
    for name, tensor in weights.items():
        tensor.data.copy_(values[name])
    yield
    for name, tensor in weights.items():
        tensor.data.copy_(before[name])
