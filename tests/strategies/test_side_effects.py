"""Models that change themselves as they run, and optimizers with odd state, give the numbers of a plain loop."""

import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.nn import functional

import exptrain
from exptrain import cli
from tests import mine, plain
from tests.harness import assert_close, own, refusal, train, under
from tests.strategies.awkward_parts import PARTS
from tests.strategies.random_models import Case

TWO_WORKERS = "strategy=ddp_cpu", "strategy.workers=2"


def each(names, quick):
    return [pytest.param(name, marks=() if name in quick.split() else pytest.mark.thorough) for name in names]


def here(model, *more):
    return *own(), f"model._target_={__name__}.{model}", *more


def said(run):
    return "\n".join(run.summary["notes"])


def assert_all_workers_trained(run):
    samples = [rank["samples"] for rank in run.summary["ranks"]]
    assert "alone" not in said(run)
    assert min(samples) > sum(samples) / len(samples) / 2


@pytest.mark.parametrize(
    "part",
    each(
        [name for name, part in PARTS.items() if not part.depends_on_batch],
        "UnfrozenLate Decayed RenormalisedLate RenormalisedByCounter MeanTeacher SpectralNorm WeightNorm Pruned "
        "KeepsAttention CachesLazily CountsEveryCall",
    ),
)
def test_workers_keep_sharing_where_the_change_does_not_depend_on_the_batch(part):
    case = Case((part,), optimizer="sgd" if part == "Sparse" else "momentum")
    case.assert_equals_plain(run := case.run())
    assert_all_workers_trained(run)


@pytest.mark.parametrize("part", ["InitialisedFromData", "ScaledFromData", "CentredByFirstBatch"])
def test_workers_share_again_after_initialisation_from_the_first_batch(part):
    case = Case((part,), samples=24, batch_size=3, workers=3)
    case.assert_equals_plain(run := case.run())
    assert_all_workers_trained(run)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("ClampedGradient", "2.layer.weight"),
        ("CountsSamples", "2.seen"),
        ("CarriesInAttribute", "2.hidden"),
        ("CarriesWithGraph", "2.hidden"),
        ("CarriesInBuffer", "2.hidden"),
        ("TracksInNamespace", "2.tracked.size"),
        pytest.param("ClampedLate", "2.layer.weight", marks=pytest.mark.thorough),
        pytest.param("CarriesPairInTraining", "2.state", marks=pytest.mark.thorough),
        pytest.param("WarmsUpBySamples", "2.seen", marks=pytest.mark.thorough),
        pytest.param("Remembers", "2.bank", marks=pytest.mark.thorough),
        pytest.param("MixesSamples", "the halves of a batch", marks=pytest.mark.thorough),
    ],
)
def test_a_model_that_needs_whole_batches_gets_them_and_the_note_names_why(part, cause):
    case = Case((part,))
    case.assert_equals_plain(run := case.run())
    (note,) = (note for note in run.summary["notes"] if "rank 0 trains alone" in note)
    assert cause in note


def test_a_batch_of_one_sample_does_not_prove_a_change_harmless():
    case = Case(("CountsSamples",), samples=5, batch_size=4, epochs=3)
    case.assert_equals_plain(case.run())


@pytest.mark.parametrize(
    "part",
    each(
        [name for name in PARTS if name not in ("MadeLate", "ClampedLate", "Sparse")],
        "UnfrozenLate RenormalisedByCounter CarriesInAttribute CarriesInBuffer TrainsItsOwnProbe",
    ),
)
def test_a_resume_in_the_middle_of_an_epoch_on_other_workers(part):
    case = Case((part,), stop_at=5, workers_after=3)
    case.assert_equals_plain(case.run())


@pytest.mark.parametrize("optimizer", ["adaptive", "dual averaging", "recent"])
def test_an_optimizer_with_state_across_all_parameters_also_through_a_resume(optimizer):
    case = Case(optimizer=optimizer, stop_at=4)
    case.assert_equals_plain(run := case.run())
    assert_all_workers_trained(run)


def test_an_optimizer_with_a_state_dict_of_its_own_resumes_to_the_same_bits():
    words = *Case(optimizer="recent", workers=1).words(), "trainer.precision=fp32"
    run = train(*words, "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    assert_close(run.weights(), train(*words).weights(), 0)


@pytest.mark.parametrize("stop_at", [-1, pytest.param(4, marks=pytest.mark.thorough)])
def test_a_hook_that_the_scheduler_gives_the_optimizer_late(stop_at):
    case = Case(hook_at=3, stop_at=stop_at)
    case.assert_equals_plain(run := case.run())
    assert_all_workers_trained(run)


@pytest.mark.parametrize("part", ["MadeLate", "ClampedLate"])
def test_what_the_model_adds_late_and_a_resume_would_lose_is_named(part):
    case = Case((part,), workers=1)
    case.assert_equals_plain(run := case.run())
    (excuse,) = dataclasses.replace(case, stop_at=1).excuses()
    assert re.search(excuse, said(run))


def probing_step(model, batch):
    """Trains a probe on the features with an optimizer of its own, and the rest against that probe."""
    features, part = model[1](model[0](batch[0])), model[2]
    if model.training:
        part.before_training_pass(features.detach())
    return functional.cross_entropy(model[3](part.compute(features)), batch[1])


def test_an_optimizer_that_is_stepped_inside_the_users_step():
    case = Case(("TrainsItsOwnProbe",))
    case.assert_equals_plain(case.run(f"task.step={__name__}.probing_step"), loss=probing_step)


def test_a_hook_sees_the_true_gradient_of_a_weighted_loss():
    case, weights = Case(("ClampedGradient",), workers=1, validates=False), torch.tensor([0.25, 1, 3]).double()
    run = case.run("task.loss.weight=[0.25,1,3]")
    case.assert_equals_plain(
        run, loss=lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1], weights)
    )


def test_without_exactness_all_workers_train_and_the_notes_say_what_is_merged():
    run = Case(("Observed", "CountsSamples", "ClampedGradient", "Pruned")).run("strategy.exact=false")
    assert_all_workers_trained(run)
    assert "2.range.max_val" in said(run)
    assert "3.seen takes the value that rank 0 gives it" in said(run)
    assert "each rank calls hooks on its own share" in said(run)
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_without_exactness_a_change_that_all_workers_make_alike_is_made_once():
    case = Case(("Decayed", "MeanTeacher"))
    case.assert_equals_plain(case.run("strategy.exact=false"))


class EvaluatesByLastBatch(mine.Net):
    def forward(self, x):
        if self.training:
            self.last_mean = x.mean(0)
            return super().forward(x)
        return super().forward(x - getattr(self, "last_mean", 0))


def test_an_attribute_that_only_evaluation_reads_is_named():
    assert "has read last_mean as one worker's share" in said(train(*here("EvaluatesByLastBatch", *TWO_WORKERS)))


class Observing(mine.Net):
    def __init__(self):
        super().__init__()
        self.observer = quantization.MinMaxObserver()
        self.register_buffer("seen", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.observer(x)
            self.seen += len(x)
        return super().forward(x)


def test_an_observer_has_the_range_of_the_whole_data_and_a_counter_all_samples():
    weights, x = train(*here("Observing", *TWO_WORKERS)).weights(), mine.Points().x
    assert (weights["observer.min_val"], weights["observer.max_val"]) == (x.min(), x.max())
    assert weights["seen"] == 2 * len(x)


@under("fedavg", "hogwild")
def test_strategies_that_average_buffers_say_so_and_leave_no_nan(strategy):
    run = train(*here("Observing", *strategy))
    assert all(tensor.isfinite().all() for tensor in run.weights().values())
    assert "buffer seen" in said(run)


def quantisation_aware():
    layers = nn.Linear(mine.FEATURES, 12), nn.ReLU(), nn.Linear(12, mine.CLASSES)
    model = quantization.QuantWrapper(nn.Sequential(*layers))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@under("ddp_cpu", "fedavg", "hogwild")
def test_a_model_that_resizes_its_buffers_trains(strategy):
    run = train(*here("quantisation_aware", *strategy), "trainer.precision=fp32", "trainer.epochs=4")
    assert run.weights()["module.0.weight_fake_quant.scale"].shape == (12,)
    assert run.series("val/loss")[-1] < run.series("val/loss")[0]


class Tempered(mine.Net):
    def __init__(self, kind="numpy"):
        super().__init__()
        self.temperature, self.kind = np.float64(2), kind

    def get_extra_state(self):
        return {"temperature": self.temperature if self.kind == "numpy" else Path("temperature")}

    def set_extra_state(self, state):
        self.temperature = np.float64(state["temperature"])

    def forward(self, x):
        if self.training:
            self.temperature = self.temperature * 0.95
        return super().forward(x) / self.temperature


def test_extra_state_resumes():
    run = train(*here("Tempered", *TWO_WORKERS), "trainer.epochs=1")
    exptrain.resume(run.dir, "trainer.epochs=2", quiet=True)
    ours, theirs = run.weights(), plain.fit(plain.fresh(Tempered), mine.Points()).state_dict()
    assert ours.pop("_extra_state") == theirs.pop("_extra_state")
    assert_close(ours, theirs)


class KeepsAFunction(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"decay": lambda step: 1 / step}


def test_state_that_a_checkpoint_cannot_hold_is_refused_before_training():
    assert "model.state_dict()['_extra_state']['temperature']" in refusal(*here("Tempered"), "model.kind=path")
    assert "optimizer.state_dict()['decay']" in refusal(*own(), f"optimizer._target_={__name__}.KeepsAFunction")
    assert not list(Path().rglob("*.pt"))


def test_evaluate_and_predict_say_when_the_source_has_changed(capsys, monkeypatch):
    source = Path("edited.py")
    source.write_text("from tests import mine\n\nclass Net(mine.Net):\n    scale = 1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    np.save("new.npy", mine.Points(4).x.numpy())
    run = train(*own(), "model._target_=edited.Net", "split.test=0.2", "trainer.epochs=1")

    def says_so(*words):
        assert cli.main([words[0], str(run.dir), *words[1:]]) == 0
        return "edited.py has changed since training" in "".join(capsys.readouterr())

    source.write_text(source.read_text() + "# A comment changes nothing.\n")
    assert not says_so("evaluate")
    source.write_text(source.read_text().replace("scale = 1", "scale = 2"))
    assert says_so("evaluate")
    assert says_so("predict", "new.npy", "--output", "predictions.npy")
    sys.modules.pop("edited", None)
