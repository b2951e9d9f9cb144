"""`fedavg`, `local_sgd` and `diloco` against references in plain PyTorch."""

import copy
from collections import Counter

import pytest
import torch
from torch import optim

from tests import mine, plain
from tests.harness import assert_close, own, train, under


def average(models, sizes):
    states = [model.state_dict() for model in models]
    return {
        name: sum(state[name] * size for state, size in zip(states, sizes, strict=True)) / sum(sizes)
        if first.is_floating_point()
        else first
        for name, first in states[0].items()
    }


def three_data_sets(sizes):
    members = (f"{{_target_:tests.mine.Points,count:{size},seed:{size}}}" for size in sizes)
    return [word for word in own() if "data.train" not in word] + [f"data.train=[{','.join(members)}]"]


@pytest.mark.parametrize(("workers", "transport"), [(1, "auto"), (2, "shm"), (3, "shm"), (2, "gloo")])
@pytest.mark.parametrize("local_epochs", [1, 2, 3])
def test_fedavg_with_unequal_clients(workers, transport, local_epochs):
    sizes = (70, 9, 22)
    words = [f"strategy.workers={workers}", f"strategy.local_epochs={local_epochs}", f"strategy.transport={transport}"]
    words += ["trainer.epochs=3", "model.norm=true", "scheduler=step", "scheduler.step_size=1", "scheduler.gamma=0.5"]
    run = train(*three_data_sets(sizes), "strategy=fedavg", *words, "strategy.keep_clients=true")

    model = plain.fresh(mine.Net, norm=True)
    for first in range(0, 3, local_epochs):
        clients = [copy.deepcopy(model) for _ in sizes]
        for client, size in zip(clients, sizes, strict=True):
            optimizer = plain.sgd(client)
            for epoch in range(first, min(first + local_epochs, 3)):
                optimizer.param_groups[0]["lr"] = 0.02 * 0.5**epoch
                plain.fit(client, mine.Points(size, size), optimizer, plain.in_order(size, epochs=1))
        model.load_state_dict(average(clients, sizes))
    assert_close(run.weights(), model)
    assert_close(run.weights("clients/1.pt"), clients[1])
    for name in ("client_loss/2", "client_val_loss/2", "val/loss"):
        assert len(run.series(name)) == -(-3 // local_epochs)


def test_fedavg_with_random_layers_and_drawn_clients_does_not_depend_on_the_workers():
    words = [*own(), "strategy=fedavg", "strategy.clients=10", "strategy.fraction=0.5", "strategy.partition=dirichlet"]
    words += [
        "trainer.shuffle=true",
        "model.dropout=0.3",
        "data.train.noise=0.1",
        "scheduler=cosine",
        "optimizer=adagrad",
    ]
    alone = train(*words, "strategy.workers=1").weights()
    assert_close(train(*words, "strategy.workers=3", "loader.workers=1").weights(), alone)


def test_contiguous_clients_and_each_sample_of_the_drawn_ones_once():
    words = ["strategy.clients=10", "strategy.fraction=0.3", "strategy.partition=contiguous", "strategy.workers=2"]
    run = train(*own(), "strategy=fedavg", *words, "model.journal=seen", "trainer.epochs=4")
    drawn = [[int(name[12:]) for name in row if name.startswith("client_loss/")] for row in run.rows if "lr" in row]
    assert [len(clients) for clients in drawn] == [3] * 4
    assert len(set(map(tuple, drawn))) > 1
    rows_of = [list(range(11))] + [list(range(start, start + 10)) for start in range(11, 101, 10)]
    trained = Counter(row for note in mine.notes("seen") if note["stage"] == "train" for row in note["rows"])
    assert trained == Counter(row for clients in drawn for client in clients for row in rows_of[client])


@pytest.mark.parametrize(("alpha", "lowest", "highest"), [(0.02, 0.85, 1), (1000, 0.3, 0.5)])
def test_dirichlet_skews_the_clients_classes(alpha, lowest, highest):
    words = ["strategy=fedavg", "strategy.clients=10", "strategy.partition=dirichlet", f"strategy.alpha={alpha}"]
    train(*own(), *words, "data.train.count=900", "trainer.batch_size=900", "trainer.epochs=1", "model.journal=seen")
    clients = [mine.Points(900).y[note["rows"]] for note in mine.notes("seen") if note["stage"] == "train"]
    assert lowest <= sum(labels.bincount().max() for labels in clients) / 900 <= highest


@pytest.mark.parametrize("workers", [2, 3])
def test_local_sgd_with_one_local_step_is_ddp_on_a_larger_batch(workers):
    words = [*own(), f"strategy.workers={workers}", "optimizer.momentum=0", "trainer.shuffle=true", "scheduler=cosine"]
    local = train(*words, "strategy=local_sgd", "strategy.local_steps=1")
    assert_close(local.weights(), train(*words, "strategy=ddp_cpu", f"trainer.batch_size={16 * workers}").weights())


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("name", ["local_sgd", "diloco"])
def test_learners_keep_their_optimizers_between_averages(name, workers):
    words = [f"strategy={name}", f"strategy.workers={workers}", "strategy.learners=2", "strategy.local_steps=3"]
    run = train(*own(), *words, "optimizer=adamw")

    model = plain.fresh(mine.Net)
    outer = optim.SGD(model.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    learners = [copy.deepcopy(model) for _ in range(2)]
    optimizers = [optim.AdamW(learner.parameters()) for learner in learners]
    batches = plain.in_order(epochs=1)
    for turn in [batches[:6], batches[6:]] * 2:
        for number, (learner, optimizer) in enumerate(zip(learners, optimizers, strict=True)):
            learner.load_state_dict(model.state_dict())
            plain.fit(learner, mine.Points(), optimizer, turn[number::2])
        mean = average(learners, [sum(map(len, turn[number::2])) for number in range(2)])
        if name == "diloco":
            for key, weight in model.named_parameters():
                weight.grad = weight.detach() - mean[key]
            outer.step()
        else:
            model.load_state_dict(mean)
    assert_close(run.weights(), model)


@under("hogwild", "local_sgd", "diloco", "fedavg")
def test_batchnorm_statistics_are_the_mean_over_all_learners(strategy):
    words = ["optimizer.lr=0", "trainer.epochs=1", "trainer.batch_size=8", "data.train.count=96", "strategy.workers=2"]
    words += {"strategy=hogwild": [], "strategy=fedavg": ["strategy.clients=2"]}.get(
        strategy[0], ["strategy.local_steps=6"]
    )
    run = train(*own(), *strategy, *words, "model.norm=true", "model.journal=seen")
    notes = [note for note in mine.notes("seen") if note["stage"] == "train"]
    copies = []
    for pid in {note["pid"] for note in notes}:
        copies.append(plain.fresh(mine.Net, norm=True))
        for note in notes:
            if note["pid"] == pid:
                copies[-1](torch.tensor(note["x"], dtype=torch.float64))
    assert len(copies) == 2
    assert_close(run.weights(), average(copies, [1, 1]))
