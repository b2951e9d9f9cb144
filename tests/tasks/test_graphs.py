import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GCNConv, global_mean_pool

from tests import plain
from tests.harness import assert_close, refusal, train

RUN = ["trainer.precision=fp64", "trainer.shuffle=false", "trainer.epochs=2", "trainer.batch_size=8"]
COLLATE = "loader.collate_fn=torch_geometric.data.Batch.from_data_list"
WORKERS = {1: ["strategy=single"], 3: ["strategy=ddp_cpu", "strategy.workers=3"]}


class Net(nn.Module):
    def __init__(self, pools):
        super().__init__()
        self.convolution, self.head, self.pools = GCNConv(4, 6), nn.Linear(6, 3), pools

    def forward(self, graph):
        nodes = self.convolution(graph.x, graph.edge_index).tanh()
        return self.head(global_mean_pool(nodes, graph.batch) if self.pools else nodes)


def graph(nodes, y, **more):
    return Data(torch.randn(nodes, 4), torch.randint(nodes, (2, 2 * nodes)), y=y, **more)


def masked_graph():
    part = torch.arange(30) % 3
    return graph(30, torch.randint(3, (30,)), train_mask=part == 0, val_mask=part == 1, test_mask=part == 2)


def masked_step(model, graph):
    scores, labels = model(graph)[graph.part_mask], graph.y[graph.part_mask]
    return {"loss": functional.cross_entropy(scores, labels), "prediction": scores, "target": labels}


def fit(model, batches, loss):
    model = copy.deepcopy(model).double()
    optimizer = plain.sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        loss(model(batch), batch).backward()
        optimizer.step()
    return model


def doubled(graphs):
    return Batch.from_data_list(graphs).apply(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor)


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("targets", ["a class a graph", "numbers for each node"])
def test_graphs_are_samples(targets, workers):
    pools, sizes = targets == "a class a graph", [3 + row * 5 % 7 for row in range(21)]
    graphs = [graph(nodes, torch.randint(3, (1,)) if pools else torch.randn(nodes, 3)) for nodes in sizes]
    model, loss = Net(pools), functional.cross_entropy if pools else functional.mse_loss
    run = train(*RUN, *WORKERS[workers], COLLATE, "split.test=0", model=model, data={"train": graphs, "val": graphs})
    batches = [doubled([graphs[row] for row in rows]) for rows in plain.in_order(21, 8)]
    expected = fit(model, batches, lambda output, batch: loss(output, batch.y))
    assert_close(run.weights(), expected)
    whole = doubled(graphs)
    assert run.series("val/loss")[-1] == pytest.approx(loss(expected(whole), whole.y).item())
    assert "alone" not in " ".join(run.summary["notes"])


@pytest.mark.parametrize(("workers", "loader"), [(1, "loader.collate=false"), (3, COLLATE)])
def test_one_graph_is_cut_by_its_masks(workers, loader):
    one, model = masked_graph(), Net(pools=False)
    run = train(*RUN, *WORKERS[workers], loader, f"task.step={__name__}.masked_step", model=model, data=[one])
    whole, mask = doubled([one]), one.train_mask
    expected = fit(model, [whole] * 2, lambda scores, _: functional.cross_entropy(scores[mask], one.y[mask]))
    assert_close(run.weights(), expected)
    expected.load_state_dict(run.weights("best.pt"))
    for part in ("val", "test"):
        scores, labels = expected(whole)[one[f"{part}_mask"]], one.y[one[f"{part}_mask"]]
        assert run.summary[part]["loss"] == pytest.approx(functional.cross_entropy(scores, labels).item())
        assert run.summary[part]["accuracy"] == pytest.approx((scores.argmax(1) == labels).double().mean().item())


def test_what_graphs_lack_is_named():
    assert "Batch.from_data_list" in refusal(model=Net(pools=False), data=masked_graph())
    assert "task.step" in refusal(COLLATE, model=Net(pools=False), data=masked_graph())
