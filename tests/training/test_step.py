"""The step goes through torch's public calls, so what users attach to an optimizer works."""

import collections

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, train, under


def shrink(optimizer, *_):
    for group in optimizer.param_groups:
        for weight in group["params"]:
            weight.data.div_(weight.data.norm().clamp(min=1))


def hooked(params, lr, journal=None):
    optimizer = optim.SGD(params, lr=lr, momentum=0.9)
    optimizer.register_step_post_hook(shrink)
    if journal:
        optimizer.register_step_pre_hook(lambda *_: mine.note(journal, hook="pre"))
        optimizer.register_step_post_hook(lambda *_: mine.note(journal, hook="post"))
    return optimizer


def with_hooks():
    model = plain.fresh(mine.Net)
    return plain.fit(model, mine.Points(), hooked(model.parameters(), 0.02))


def test_step_hooks_fire_once_a_step():
    train(*own(), f"optimizer._target_={__name__}.hooked", "optimizer.journal=calls")
    by_process = collections.defaultdict(list)
    for note in mine.notes("calls"):
        by_process[note["pid"]].append(note["hook"])
    assert list(by_process.values())[-1] == ["pre", "post"] * 14


@under("single", "ddp_cpu", "gloo")
def test_a_hook_that_changes_the_weights_gives_those_of_one_process(strategy):
    assert_close(train(*own(), *strategy, f"optimizer._target_={__name__}.hooked").weights(), with_hooks())


@under("single", "ddp_cpu")
@pytest.mark.parametrize("how", ["global hook", "patched class"])
def test_torchs_own_optimizer_may_be_hooked_or_patched(strategy, how, monkeypatch, request):
    expected, step = with_hooks(), optim.SGD.step

    def patched(optimizer):
        step(optimizer)
        shrink(optimizer)

    if how == "global hook":
        request.addfinalizer(register_optimizer_step_post_hook(shrink).remove)
    else:
        monkeypatch.setattr(optim.SGD, "step", patched)
    assert_close(train(*own(), *strategy).weights(), expected)


class Decaying(optim.SGD):
    """Only its own `state_dict` knows of the count."""

    count = 0

    def state_dict(self):
        return {"inner": super().state_dict(), "count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]
        super().load_state_dict(state["inner"])

    def step(self):
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            weight.grad /= self.count
        super().step()


@under("single", "ddp_cpu", "local_sgd")
@pytest.mark.parametrize("target", [f"{__name__}.Decaying", "torch.optim.NAdam", "torch.optim.ASGD"])
def test_an_optimizers_own_state_dict_is_what_resumes(strategy, target):
    words = *own(), *strategy, f"optimizer._target_={target}"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)


def test_a_schedule_follows_a_longer_run_whatever_form_the_state_dict_has():
    runs = []
    for target in (f"{__name__}.Nested", "torch.optim.RMSprop"):
        runs.append(train(*own(), f"optimizer._target_={target}", "optimizer.lr=1e-3", "scheduler=cosine"))
        exptrain.resume(runs[-1].dir, "trainer.epochs=3", quiet=True)
    assert_close(*(run.weights() for run in runs))


class Nested(optim.RMSprop):
    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


def noisy(params, lr):
    def add_noise(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.add_(0.01 * torch.randn_like(weight))

    optimizer = optim.SGD(params, lr=lr)
    optimizer.register_step_post_hook(add_noise)
    return optimizer


def test_a_hook_that_draws_does_the_same_on_every_rank():
    words = *own(), f"optimizer._target_={__name__}.noisy"
    assert_close(train(*words, "strategy=ddp_cpu", "strategy.workers=3").weights(), train(*words).weights())


def test_dampening_with_a_fused_kernel_that_the_user_asked_for():
    model = plain.fresh(mine.Net)
    plain.fit(model, mine.Points(), plain.sgd(model, dampening=0.5))
    assert_close(train(*own(), "optimizer.fused=true", "optimizer.dampening=0.5").weights(), model)


@under("single", "ddp_cpu")
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_the_speedups_give_the_eager_steps_weights_and_share_its_checkpoints(strategy, optimizer):
    words = *own("Awkward"), *strategy, f"optimizer={optimizer}", "trainer.clip_grad_norm=0.5", "trainer.epochs=3"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", "trainer.speedups=false", quiet=True)
    exptrain.resume(run.dir, "trainer.epochs=3", "trainer.speedups=true", quiet=True)
    assert_close(run.weights(), train(*words, "trainer.speedups=false").weights())


def test_with_no_speedup_the_bits_are_those_of_a_plain_loop():
    model = plain.fresh(mine.Net)
    plain.fit(model, mine.Points(), torch.optim.AdamW(model.parameters()))
    run = train(*own(), "optimizer=adamw", "trainer.speedups=false", "strategy.workers=1")
    assert_close(run.weights(), model, 0)
