"""Plain PyTorch, which the tests take as the truth."""

import torch
from torch import nn


def fresh(model_class, **options):
    torch.manual_seed(0)
    return model_class(**options).double()


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.02, "momentum": 0.9} | options)


def in_order(count=101, size=16, epochs=2):
    return list(torch.arange(count).split(size)) * epochs


def fit(model, data, optimizer=None, batches=None, loss=None, clip=None, after_step=lambda step: None):
    optimizer, loss = optimizer or sgd(model), loss or nn.CrossEntropyLoss()
    for step, rows in enumerate(in_order(len(data)) if batches is None else batches, 1):
        optimizer.zero_grad()
        output = model(data.x[rows])
        loss(output[0] if isinstance(output, tuple) else output, data.y[rows]).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        after_step(step)
    return model
