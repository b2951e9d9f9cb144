"""Phases, hooks, steps and samples of the kinds that go beyond `loss(model(input), target)`."""

import torch
from torch import nn
from torch.nn import functional

from tests.check.awkward import Net, rows


class Dropping(Net):
    def between(self, hidden):
        return functional.dropout(hidden, 0.3, self.training)


class GAN(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 1))


def critic_loss(model, batch):
    real, fake = batch[0].clone().requires_grad_(), model.generator(torch.randn_like(batch[0]))
    (slope,) = torch.autograd.grad((scores := model.critic(real)).sum(), real, create_graph=True)
    return (functional.softplus(-scores) + functional.softplus(model.critic(fake))).mean() + slope.square().mean()


def generator_loss(model, batch, step):
    return functional.softplus(-model.critic(model.generator(torch.randn_like(batch[0])))).mean() * (1 + step)


def positioned(model, batch, step, epoch, index=None):
    loss = functional.cross_entropy(model(batch[0]) / (1 + step / 3 + epoch / 5 + index / 7), batch[1])
    return {"loss": loss, "doubled": 2 * loss}


class Thawing(Dropping):
    def __init__(self):
        super().__init__()
        self.first.requires_grad_(False)


def thaw(run):
    run.model.first.requires_grad_(run.epoch > 1)


def thaw_into_a_group(run):
    thaw(run)
    if run.epoch == 2:
        run.optimizer.add_param_group({"params": list(run.model.first.parameters()), "lr": 0.005})


def shake(run):
    """The weights depend on all that the hook is given."""
    size = sum(value for name, value in run.metrics.items() if name.startswith(("train/", "val/", "lr", "seen")))
    run.model.last.bias.data += torch.randn_like(run.model.last.bias) * (size + run.step + run.epoch) / 100


def report(run):
    run.log("seen", run.model.last.weight.sum() + run.metrics["val/accuracy"] + run.model.training)
    run.save("picture", torch.rand(3, 4, 4))
    (run.dir / "speed.txt").write_text(str(run.metrics["perf/samples_per_s"]))


def stop(run):
    if run.step == 2:
        run.stop()


class Forgetful:
    calls = 0

    def __call__(self, run):
        self.calls += 1
        run.model.last.bias.data[0] += self.calls / 100


class Remembering(Forgetful):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def pause(run):
    breakpoint()


def dicts():
    return [{"inputs": inputs.tolist(), "label": int(label), "name": "a row"} for inputs, label in rows()]


class Keyworded(Dropping):
    def forward(self, inputs):
        return {"hidden": self.first(inputs), "scores": super().forward(inputs)}


class WithOwnLoss(Dropping):
    def forward(self, inputs, labels):
        scores = super().forward(inputs)
        return {"loss": functional.cross_entropy(scores, labels, label_smoothing=0.2), "logits": scores}


def sentences():
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(2, 12, (3 + row % 5,), generator=generator).tolist()} for row in range(45)]


def language_model(kind):
    import transformers

    sizes = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "causal":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, intermediate_size=8))


def graphs():
    from torch_geometric.data import Data

    sizes = [3 + row % 5 for row in range(45)]
    return [Data(torch.randn(n, 4), torch.randint(n, (2, 2 * n)), y=torch.randint(3, (n,))) for n in sizes]


class OnNodes(Dropping):
    def forward(self, graph):
        return super().forward(graph.x.index_add(0, graph.edge_index[1], graph.x[graph.edge_index[0]]))
