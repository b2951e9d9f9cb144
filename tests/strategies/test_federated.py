"""FedProx, the server's optimizer and the clients' test metrics, against plain PyTorch."""

import copy
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from sklearn.metrics import accuracy_score
from torch import nn, optim
from torch.nn import functional

import exptrain
from exptrain.models.lenet import LeNet
from exptrain.strategies.server_optimizer import ServerOptimizer
from exptrain.strategies.weighted_average import WeightedAverage
from exptrain.training.speedups.compiled.steady import SteadySteps
from tests import mine, plain
from tests.harness import Command, Run, assert_close, killed_and_resumed, own, refusal, train, without_pictures
from tests.strategies.test_averaging import average, three_data_sets
from tests.training.speedups import test_compiled

SIZES, ROUNDS = (70, 9, 22), 4
SITES = [*three_data_sets(SIZES), "strategy=fedavg", f"trainer.epochs={ROUNDS}"]
METHODS = {
    "FedProx": {"mu": 0.7},
    "FedAvgM": {"server": ("SGD", {"lr": 1.0, "momentum": 0.9})},
    "FedAdam": {"server": ("Adam", {"lr": 0.01, "betas": [0.9, 0.99], "eps": 0.001})},
    "both": {"mu": 0.1, "server": ("Adam", {"lr": 0.01, "eps": 0.001})},
}


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def words_of(mu=None, server=None):
    name, options = server or (None, {})
    spec = {"_target_": f"torch.optim.{name}"} | options if name else {}
    words = [f"strategy.server_optimizer.{key}={value}" for key, value in spec.items()]
    return words + [f"strategy.proximal={mu}"] * bool(mu)


def federate(model, sites, mu=0, server=None, local_epochs=1, clip=None, **of_clients):
    outer = server and getattr(optim, server[0])(model.parameters(), **server[1])
    for _ in range(ROUNDS // local_epochs):
        clients = [copy.deepcopy(model) for _ in sites]
        for client, site in zip(clients, sites, strict=True):
            pairs = list(zip(client.parameters(), model.parameters(), strict=True))

            def loss(output, target, pairs=pairs):
                distance = sum((weight - start.detach()).square().sum() for weight, start in pairs)
                return functional.cross_entropy(output, target) + mu / 2 * distance

            batches = plain.in_order(len(site), epochs=local_epochs)
            plain.fit(client, site, plain.sgd(client, **of_clients), batches, loss, clip)
        mean = average(clients, [len(site) for site in sites])
        if outer:
            for name, weight in model.named_parameters():
                weight.grad = weight.detach() - mean.pop(name)
            outer.step()
            outer.zero_grad()
        model.load_state_dict(mean, strict=not outer)
    return model


def sites(**options):
    return [mine.Points(size, size, **options) for size in SIZES]


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("method", ["FedProx", "FedAdam", thorough("FedAvgM")])
def test_a_method_equals_plain_pytorch_on_any_number_of_workers(method, workers):
    words = f"strategy.workers={workers}", "strategy.local_epochs=2", "model.norm=true"
    run = train(*SITES, *words, *words_of(**METHODS[method]))
    assert_close(run.weights(), federate(plain.fresh(mine.Net, norm=True), sites(), local_epochs=2, **METHODS[method]))


@pytest.mark.parametrize(
    ("method", "before", "after"), [("FedProx", 3, 2), ("FedAdam", 2, 3), ("FedAvgM", 3, 1), thorough("both", 1, 2)]
)
def test_a_method_resumes_on_other_workers(method, before, after):
    run = train(*SITES, *words_of(**METHODS[method]), f"strategy.workers={before}", "trainer.epochs=2")
    with without_pictures():
        exptrain.resume(run.dir, f"trainer.epochs={ROUNDS}", f"strategy.workers={after}", quiet=True)
    assert_close(run.weights(), federate(plain.fresh(mine.Net), sites(), **METHODS[method]))


def test_a_killed_run_resumes_to_the_bit():
    """Each round has one step here, so that the run can be killed a step after a checkpoint."""
    words = *own(), "strategy=fedavg", "strategy.workers=1", "trainer.batch_size=101", "trainer.precision=fp32"
    words += *words_of(**METHODS["both"]), "trainer.epochs=5", "trainer.validate_every_epochs=5"
    assert_close(killed_and_resumed(*words, at_step=3).weights(), train(*words).weights(), 0)


@pytest.mark.parametrize("name", ["SGD", "Adam", "NAdam"])
def test_a_loaded_server_optimizer_goes_on_to_the_bit(name):
    def after_rounds(count, weights, state=None):
        average = WeightedAverage([weights])
        average.change[0].fill_(0.3)
        server = ServerOptimizer({"_target_": f"torch.optim.{name}", "lr": 0.1}, average)
        if state:
            server.load(state)
        for _ in range(count):
            server.step()
        return average.anchor[0], server.state()

    start = torch.ones(3, dtype=torch.float64)
    assert torch.equal(after_rounds(3, *after_rounds(2, start))[0], after_rounds(5, start)[0])


def test_the_proximal_term_with_clipping_ignored_labels_and_frozen_tied_or_unused_weights():
    members = ",".join(f"{{_target_:tests.mine.Points,count:{size},seed:{size},kind:ignored}}" for size in SIZES)
    words = f"data.train=[{members}]", "trainer.clip_grad_norm=0.3", "optimizer.weight_decay=0.1"
    run = train(*SITES, *words, f"model._target_={__name__}.Unmasked", "strategy.proximal=2", "strategy.workers=2")
    model = federate(plain.fresh(Unmasked), sites(kind="ignored"), mu=2, clip=0.3, weight_decay=0.1)
    assert_close(run.weights(), model)


class Unmasked(mine.Awkward):
    def __init__(self):
        super().__init__()
        del self.mask


class Dense(mine.Sparse):
    def __init__(self):
        super().__init__()
        self.table.sparse = False


def test_the_proximal_term_pulls_the_rows_that_a_sparse_gradient_leaves_out():
    run = train(*SITES, "model._target_=tests.mine.Sparse", "strategy.proximal=2", "strategy.workers=1")
    assert_close(run.weights(), federate(plain.fresh(Dense), sites(), mu=2))


class Table(nn.Embedding):
    def __init__(self):
        super().__init__(200, mine.CLASSES, sparse=True)

    def forward(self, x):
        return super().forward((x[..., 0] * 1000).round().long())


def test_sparse_adam_cannot_take_the_proximal_term():
    words = f"model._target_={__name__}.Table", "optimizer._target_=torch.optim.SparseAdam", "strategy.proximal=1"
    assert "makes every gradient dense" in refusal(*SITES, *words)


@pytest.mark.thorough
@pytest.mark.timeout(600)
@test_compiled.pytestmark
def test_clients_that_take_several_compiled_steps_to_a_call(monkeypatch):
    def noted(*arguments, take=SteadySteps.take_alone):
        mine.note("taken", steps=(steps := take(*arguments)))
        return steps

    monkeypatch.setattr(SteadySteps, "take_alone", noted)
    words = "strategy=fedavg", "strategy.clients=2", "strategy.partition=contiguous", "data.train.count=104"
    run = train(*test_compiled.words(), *words, f"trainer.epochs={ROUNDS}", *words_of(**METHODS["both"]))
    assert sum(note["steps"] for note in mine.notes("taken")) == ROUNDS * 2 * (52 // 16)
    halves = [mine.Points(104) for _ in range(2)]
    for number, half in enumerate(halves):
        half.x, half.y = half.x.chunk(2)[number], half.y.chunk(2)[number]
    assert_close(run.weights(), federate(plain.fresh(mine.Net), halves, **METHODS["both"]))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("strategy.proximal=-1", "strategy.proximal=-1: should be greater than or equal to 0"),
        ("strategy.proximal=nan", "strategy.proximal=nan"),
        ("strategy.proximal=true", "strategy.proximal"),
        ("strategy.server_optimizer=adam", "such as strategy.server_optimizer._target_=torch.optim.Adam"),
        ("strategy.server_optimizer.lr=0.1", "such as strategy.server_optimizer._target_=torch.optim.Adam"),
        ("strategy.server_optimizer._target_=torch.optim.Adan", "Did you mean Adam"),
        ("strategy.server_optimizer._target_=torch.nn.Linear", "must name an optimizer"),
        ("strategy.server_optimizer._target_=torch.optim.LBFGS", "no closure"),
        ("strategy.server_optimizer={_target_:torch.optim.Adam,momentum:0.9}", "server_optimizer.momentum"),
        ("strategy.server_optimizer={_target_:torch.optim.Adam,lr:-1}", "Invalid learning rate"),
        ("strategy.classes_per_client=2", "applies only to strategy.partition=classes"),
        ("strategy.partition=classes strategy.classes_per_client=0", "strategy.classes_per_client=0"),
        ("strategy.partition=classes strategy.classes_per_client=4", "it must be from 1 to 3"),
        ("strategy.partition=classes strategy.classes_per_client=1 strategy.clients=2", "it must be from 2 to 3"),
        ("strategy.partition=dirichlet_capped strategy.clients=20", "Lower strategy.clients"),
    ],
)
def test_mistakes(words, expected):
    assert expected in refusal(*own(), "strategy=fedavg", "strategy.clients=3", *words.split())


def scores(weights, data, rows=slice(None)):
    model = plain.fresh(mine.Net)
    model.load_state_dict(weights)
    outputs, labels = model(data.x[rows]), data.y[rows]
    accuracy = accuracy_score(labels, outputs.argmax(1))
    return {"loss": functional.cross_entropy(outputs, labels).item(), "accuracy": accuracy}


def test_each_site_is_tested_on_its_own_end_and_the_worst_is_named():
    words = [word for word in SITES if "data.val" not in word and "split.test" not in word]
    words += ["split=chronological", "split.val=2", "split.test=0.3", "strategy.workers=2"]
    command = Command(*words, "tracking.enabled=true", "hydra.run.dir=run")
    assert command.wait() == 0, command.output
    run, tested = Run("run"), (21, 3, 7)
    weights, summary = run.weights("best.pt"), run.summary
    expected = {str(n): scores(weights, site, slice(-tested[n], None)) for n, site in enumerate(sites())}
    worst = max(expected, key=lambda name: expected[name]["loss"])

    logged = MlflowClient(summary["mlflow"]["tracking_uri"]).get_run(summary["mlflow"]["run_id"]).data.metrics
    for (name, metrics), size, count in zip(expected.items(), SIZES, tested, strict=True):
        assert summary["clients"][name]["samples"] == {"train": size - count - 2, "val": 2, "test": count}
        assert len(run.series(f"client_val_loss/{name}")) == ROUNDS
        for metric, value in metrics.items():
            found = summary["clients"][name]["test"][metric], logged[f"client_test_{metric}/{name}"]
            assert found == pytest.approx((value, value), abs=1e-9)
    assert summary["worst_client"] == worst
    assert logged["worst_client/test_loss"] == pytest.approx(expected[worst]["loss"], abs=1e-9)
    assert f"3 tested, and the worst is {worst}: test/loss {expected[worst]['loss']:.4g}" in command.output


def needs_ten_samples(predictions, targets):
    if len(targets) < 10:
        raise ValueError("too few samples")
    return len(targets)


def test_the_worst_client_is_by_the_monitored_metric_and_a_metric_may_fail_on_a_client():
    counts = 12, 5, 30
    members = ",".join(f"{{_target_:tests.mine.Points,count:{count},seed:{count}}}" for count in counts)
    words = f"data.test=[{members}]", "trainer.monitor=val/accuracy", "strategy.workers=3"
    run = train(*SITES, *words, f"task.metrics.size={__name__}.needs_ten_samples", "data.val.count=16")
    accuracies = [scores(run.weights("best.pt"), mine.Points(count, count))["accuracy"] for count in counts]
    tested = [client["test"] for client in run.summary["clients"].values()]
    assert [metrics["accuracy"] for metrics in tested] == pytest.approx(accuracies)
    assert [metrics.get("size") for metrics in tested] == [12, None, 30]
    assert run.summary["worst_client"] == str(accuracies.index(min(accuracies)))


def test_one_test_set_for_all_sites_belongs_to_none_of_them():
    summary = train(*SITES, "data.test._target_=tests.mine.Points", "strategy.workers=1").summary
    assert summary["test"] and "worst_client" not in summary


def test_a_tables_test_file_is_not_the_worst_client():
    Path("sites").mkdir()
    for name in ("north", "south", "test"):
        Path("sites", f"{name}.csv").write_text("x,y\n" + "".join(f"{n},{n / 7}\n" for n in range(20)))
    words = "data=table", "data.path=sites", "data.targets=y", "trainer.epochs=1"
    summary = train(*words, "strategy=fedavg", "strategy.workers=1").summary
    assert summary["test"] and "worst_client" not in summary


@pytest.mark.parametrize("kind", ["ignored", "numbers"])
def test_clients_with_one_test_sample_or_none(kind):
    words = [f"data.train.kind={kind}", f"data.val.kind={kind}", "split.test=8", "strategy.clients=10"]
    words += ["model.outputs=1"] * (kind == "numbers")
    summary = train(*own(), "strategy=fedavg", "strategy.workers=2", *words).summary
    assert [bool(client["test"]) for client in summary["clients"].values()] == [True] * 8 + [False] * 2
    losses = [client["test"].get("loss") or 0 for client in summary["clients"].values()]
    assert losses[int(summary["worst_client"])] == max(losses) > 0


def test_lenet_is_the_network_of_niid_bench():
    ours = plain.fresh(LeNet, input_shape=[1, 28, 28], output_shape=[10], channels=[6, 16], hidden=[120, 84])
    torch.manual_seed(0)
    theirs = nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    ).double()
    images = torch.rand(3, 1, 28, 28, dtype=torch.float64)
    assert torch.equal(ours(images), theirs(images))
