"""`strategy.shares` and `task.whole_batch`."""

import pytest
from torch.nn import functional

import exptrain
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train

RANDOM = *own(), "model.dropout=0.3", "model.norm=true", "data.train.noise=0.1", "trainer.shuffle=true"
SHARES = "strategy=ddp_cpu", "strategy.shares=4", "trainer.precision=fp32", "optimizer=adamw"


def test_shares_give_the_same_bits_on_any_number_of_workers_and_across_a_resume():
    words = *RANDOM, *SHARES, "trainer.clip_grad_norm=0.5", "task.loss.weight=[1,2,3]"
    first = train(*words, "strategy.workers=1")
    for more in ("strategy.workers=2", "strategy.workers=3 strategy.transport=gloo", "strategy.workers=4"):
        run = train(*words, *more.split())
        assert_close(run.weights(), first.weights(), 0)
        assert run.series("val/loss") == first.series("val/loss")
    run = train(*words, "strategy.workers=3", "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", "strategy.workers=2", quiet=True)
    assert_close(run.weights(), first.weights(), 0)
    assert first.summary["threads"] == 1


def test_shares_give_a_plain_loops_weights_where_nothing_depends_on_the_cut():
    run = train(*own("Awkward"), "strategy=ddp_cpu", "strategy.shares=7", "strategy.workers=2")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Awkward), mine.Points()))


class Counting(mine.Net):
    def __init__(self, start=0):
        super().__init__()
        self.calls, self.start = 0, start

    def forward(self, x):
        if x[:, 0].max() * 1000 >= self.start:
            self.calls += 1
        return super().forward(x)


def test_shares_refuse_a_model_that_counts_its_calls():
    words = *own(), *SHARES, f"model._target_={__name__}.Counting", "strategy.workers=2"
    assert "changes calls" in refusal(*words)
    with pytest.raises(exptrain.TrainingError, match=r"at step 4, the model changes calls"):
        train(*words, "model.start=50")
    assert "one thread" in refusal(*own(), *SHARES, "strategy.threads=2")


def dice(scores, labels):
    said, true = scores.softmax(1), functional.one_hot(labels, mine.CLASSES)
    return 1 - ((2 * (said * true).sum(0) + 1) / ((said + true).sum(0) + 1)).mean()


def info_nce(scores, labels):
    """Samples of one class are each other's positives."""
    vectors = functional.normalize(scores, dim=1)
    return -((vectors @ vectors.T / 0.5).log_softmax(1) * (labels == labels[:, None])).mean()


def contrasting(model, batch):
    return info_nce(model(batch[0]), batch[1])


@pytest.mark.parametrize(
    ("loss", "more"),
    [
        (dice, "strategy=ddp_cpu strategy.workers=3 model.norm=true"),
        (info_nce, "strategy=ddp_cpu strategy.workers=3 strategy.transport=gloo"),
        (info_nce, "strategy=ddp_cpu strategy.workers=6 trainer.accumulate=2"),
        (dice, "trainer.accumulate=3"),
        (dice, "strategy=ddp_gpu trainer.device=cpu strategy.workers=2"),
    ],
)
def test_a_loss_that_couples_samples_gets_the_whole_batch(loss, more):
    run = train(*own(), *more.split(), f"task.loss._target_={__name__}.{loss.__name__}", "task.whole_batch=true")
    model, losses = plain.fresh(mine.Net, norm="norm" in more), []

    def noted(scores, labels):
        losses.append((value := loss(scores, labels)).item() * len(labels))
        return value

    assert_close(run.weights(), plain.fit(model, mine.Points(), loss=noted))
    assert run.series("train/loss")[-1] == pytest.approx(sum(losses[7:]) / 101, abs=1e-9)
    assert "alone" not in str(run.summary["notes"])


def ramping(model, batch, epoch):
    return functional.cross_entropy(model(batch[0]), batch[1]) + (epoch - 1) * contrasting(model, batch)


def test_a_coupled_term_that_starts_later_is_told_of():
    run = train(*own(), "strategy=ddp_cpu", "strategy.workers=2", f"task.step={__name__}.ramping")
    assert "set task.whole_batch=true" in str(run.summary["notes"])


def test_a_step_that_couples_samples_gets_the_whole_batch_or_is_told_of_it():
    words = *own(), "strategy=ddp_cpu", "strategy.workers=3", f"task.step={__name__}.contrasting"
    expected = plain.fit(plain.fresh(mine.Net), mine.Points(), loss=info_nce)
    assert_close(train(*words, "task.whole_batch=true").weights(), expected)
    assert "set task.whole_batch=true" in str(train(*words).summary["notes"])


@pytest.mark.parametrize("precision", ["fp32", "fp64"])
@pytest.mark.parametrize(("loss", "couples"), [(f"{__name__}.dice", True), ("torch.nn.MultiMarginLoss", False)])
def test_a_trial_tells_whether_a_loss_couples_samples(loss, couples, precision):
    words = "strategy=ddp_cpu", "strategy.workers=2", f"trainer.precision={precision}", "model.norm=true"
    run = train(*own(), *words, f"task.loss._target_={loss}", "trainer.epochs=1")
    assert ("task.whole_batch" in str(run.summary["notes"])) == couples
