"""Several optimizers, and optimizers that need a closure, against their plain loops."""

import pytest
import torch
from torch import nn, optim
from torch.nn import functional

from tests import mine, plain
from tests.harness import STRATEGIES, assert_close, killed_and_resumed, own, refusal, train, under

HERE = __name__
on_1_and_3 = under("single", "ddp_cpu")


class Noised(mine.Points):
    """The noise comes with the samples, so that every loop sees the same."""

    def __init__(self, **options):
        super().__init__(**options)
        self.z = torch.randn(len(self.x), 4, generator=torch.Generator().manual_seed(5), dtype=torch.float64)

    def __getitem__(self, row):
        return self.x[row], self.z[row]


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 9, bias=False), nn.BatchNorm1d(9), nn.ReLU(), nn.Linear(9, 6))
        self.critic = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 1))


def critic_loss(model, batch, penalty=0.0):
    real, fake = batch[0].clone().requires_grad_(), model.generator(batch[1]).detach()
    scores = model.critic(real)
    loss = functional.softplus(-scores).mean() + functional.softplus(model.critic(fake)).mean()
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    return {"loss": loss + penalty * slope.square().sum(1).mean(), "score": scores.mean()}


def generator_loss(model, batch):
    return functional.softplus(-model.critic(model.generator(batch[1]))).mean()


def clip(run):
    for weight in run.model.critic.parameters():
        weight.data.clamp_(-0.2, 0.2)


GAN_WORDS = [
    *own(),
    *(f"model._target_={HERE}.GAN", f"data.train._target_={HERE}.Noised", f"data.val._target_={HERE}.Noised"),
    *(f"task.phases.critic.step={{_target_:{HERE}.critic_loss,penalty:0.5}}", "task.phases.critic.params=critic"),
    "task.phases.critic.optimizer={_target_:torch.optim.Adam,lr:0.02,betas:[0.5,0.999]}",
    *(f"task.phases.generator.step={HERE}.generator_loss", "task.phases.generator.params=generator"),
    *("optimizer=adam", "optimizer.lr=0.01", "task.phases.generator.scheduler.interval=step"),
    "task.phases.generator.scheduler._target_=torch.optim.lr_scheduler.CosineAnnealingLR",
]


def plain_gan(every=1, clipped=False):
    model, data, losses = plain.fresh(GAN), Noised(), []
    of_critic = optim.Adam(model.critic.parameters(), 0.02, (0.5, 0.999))
    of_generator = optim.Adam(model.generator.parameters(), 0.01)
    schedule = optim.lr_scheduler.CosineAnnealingLR(of_generator, 14)
    for step, rows in enumerate(plain.in_order(), 1):
        of_critic.zero_grad()
        (loss := critic_loss(model, data[rows], 0.5)["loss"]).backward()
        of_critic.step()
        losses.append(loss.item() * len(rows))
        if step % every == 0:
            of_generator.zero_grad()
            generator_loss(model, data[rows]).backward()
            of_generator.step()
        schedule.step()
        for weight in model.critic.parameters() if clipped else ():
            weight.data.clamp_(-0.2, 0.2)
    return model, losses


@under("prefetch", "single", "ddp_cpu", "gloo", "loaders")
def test_a_gan_with_two_adams_and_a_gradient_penalty(strategy):
    run, (model, losses) = train(*GAN_WORDS, *strategy), plain_gan()
    assert_close(run.weights(), model)
    assert_close(killed_and_resumed(*GAN_WORDS, *strategy).weights(), run.weights(), 0)
    assert_close(run.weights("best.pt"), model)
    assert "alone" not in str(run.summary["notes"])
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 202

    last, val = [row for row in run.rows if "train/loss" in row][-1], Noised(count=23, seed=1)[:]
    assert last["train/critic/loss"] == pytest.approx(sum(losses[7:]) / 101, abs=1e-9)
    assert last["train/loss"] == pytest.approx(last["train/critic/loss"] + last["train/generator/loss"])
    assert (last["lr/critic"], "train/critic/score" in last) == (0.02, True)
    expected = critic_loss(model.eval(), val, 0.5)["loss"] + generator_loss(model, val)
    assert run.series("val/loss")[-1] == pytest.approx(expected.item(), abs=1e-9)


@pytest.mark.filterwarnings("ignore:Detected call of")
@on_1_and_3
def test_a_critic_that_steps_five_times_as_often_and_is_clipped(strategy):
    words = *GAN_WORDS, *strategy, "task.phases.generator.every=5", f"hooks.after_step={HERE}.clip"
    run = train(*words)
    assert_close(run.weights(), plain_gan(every=5, clipped=True)[0])
    assert_close(killed_and_resumed(*words).weights(), run.weights(), 0)


def test_with_fixed_shares_phases_and_hooks_give_the_same_bits_on_any_workers():
    words = *GAN_WORDS, "strategy=ddp_cpu", "strategy.shares=3", f"hooks.after_step={HERE}.clip", "trainer.ema=0.5"
    assert_close(*(train(*words, f"strategy.workers={count}").weights("best.pt") for count in (1, 2)), 0)


def test_a_named_monitor_picks_the_best_model():
    run = train(*GAN_WORDS, "trainer.monitor=val/generator/loss", "trainer.mode=max", "trainer.epochs=4")
    assert run.summary["best"]["value"] == max(run.series("val/generator/loss"))
    assert train(*GAN_WORDS, "trainer.epochs=4").summary["best"]["epoch"] == 4


def with_closure(model, optimizer, gradients_first=False):
    data = mine.Points()
    for rows in plain.in_order():

        def closure(rows=rows):
            optimizer.zero_grad()
            (loss := functional.cross_entropy(model(data.x[rows]), data.y[rows])).backward()
            return loss

        if gradients_first:
            closure()
        optimizer.step(closure)
    return model


@under("single", "ddp_cpu", "gloo")
def test_lbfgs(strategy):
    words = *own(), *strategy, "optimizer._target_=torch.optim.LBFGS", "optimizer.lr=0.5", "optimizer.max_iter=3"
    words += ("optimizer.line_search_fn=strong_wolfe",)
    model, run = plain.fresh(mine.Net), train(*words)
    with_closure(model, optim.LBFGS(model.parameters(), 0.5, 3, line_search_fn="strong_wolfe"))
    assert_close(run.weights(), model, 1e-6)
    assert_close(killed_and_resumed(*words).weights(), run.weights(), 0)
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 202


class SAM(optim.Optimizer):
    """Steps on the gradient at the worst point nearby."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base = optim.SGD(self.param_groups, lr, momentum=0.9)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def step(self, closure=None):
        assert closure, "SAM needs a closure"
        weights = self.param_groups[0]["params"]
        norm = torch.stack([weight.grad.norm() for weight in weights]).norm()
        moves = [0.05 * weight.grad / norm for weight in weights]
        for weight, move in zip(weights, moves, strict=True):
            weight.add_(move)
        with torch.enable_grad():
            closure()
        for weight, move in zip(weights, moves, strict=True):
            weight.sub_(move)
        self.base.step()


@on_1_and_3
def test_sam(strategy):
    words = *own(), *strategy, f"optimizer._target_={HERE}.SAM", "model.norm=true"
    model, run = plain.fresh(mine.Net, norm=True), train(*words)
    assert_close(run.weights(), with_closure(model, SAM(model.parameters(), 0.02), gradients_first=True))
    assert_close(killed_and_resumed(*words).weights(), run.weights(), 0)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([*GAN_WORDS, *STRATEGIES["hogwild"]], "strategy=hogwild cannot train with task.phases"),
        ([*own(), *STRATEGIES["fedavg"], "optimizer._target_=torch.optim.LBFGS"], "needs a closure"),
        ([*GAN_WORDS, "task.phases.critic.params=critik"], "Did you mean critic?"),
        ([*GAN_WORDS, f"task.phases.generator.step={HERE}.generator_los"], "task.phases.generator.step"),
        ([*GAN_WORDS, "trainer.patience=2"], "Set trainer.monitor"),
    ],
)
def test_a_mistake_is_named(words, told):
    assert told in refusal(*words)
