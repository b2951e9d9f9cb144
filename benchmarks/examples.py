"""The result of an example's finished run, beside that of a plain PyTorch loop with the same settings and length.

python -m benchmarks.examples dcgan|char_gpt|encoder RUN

The loops draw their own first weights, batches and noise, so the results differ as those of two seeds do.
"""

import gzip
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn, optim
from torch.nn import functional
from torch.utils.data import DataLoader

from exptrain.data.mnist import DEBIAN_FASHION_MNIST

EXAMPLES = Path(__file__).parents[1] / "examples"


def dcgan(config: DictConfig, steps: int, trained: dict[str, Tensor]) -> None:
    from dcgan import discriminator_loss, generator_loss

    model, images = instantiate(config.model), garments("train")
    losses = {model.discriminator: discriminator_loss, model.generator: generator_loss}
    adams = {part: optim.Adam(part.parameters(), config.optimizer.lr, tuple(config.optimizer.betas)) for part in losses}
    untrained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for batch in batches(images, config, steps):
        for part, loss in losses.items():
            model.zero_grad()
            loss(model, (batch, None)).backward()
            adams[part].step()

    real = garments("t10k")
    report("Fréchet distance", model, trained, lambda: frechet_distance(model.fakes_like(real), real))
    model.load_state_dict(untrained)
    with torch.no_grad():
        print(f"untrained: {frechet_distance(model.fakes_like(real), real):.3f}")


def char_gpt(config: DictConfig, steps: int, trained: dict[str, Tensor]) -> None:
    from gpt import step

    model, test = instantiate(config.model), instantiate(config.data.test)
    data = batches(instantiate(config.data.train), config, steps)
    fit(model, step, data, config, steps, config.scheduler.warmup, lambda done: (1 + math.cos(math.pi * done)) / 2)

    def test_loss() -> float:
        return sum(step(model, batch).item() * len(batch[0]) for batch in DataLoader(test, 64)) / len(test)

    report("nats a character", model, trained, test_loss)


def encoder(config: DictConfig, steps: int, trained: dict[str, Tensor]) -> None:
    model, collate = instantiate(config.model), instantiate(config.loader.collate_fn)
    train, test = (
        [sample | {"labels": config.data.classes.index(sample["labels"])} for sample in instantiate(part).samples]
        for part in (config.data.train, config.data.test)
    )
    model.base_model.embeddings.requires_grad_(False)
    data, warmup = batches(train, config, steps, collate), round(config.scheduler.warmup * steps)
    fit(model, lambda model, batch: model(**batch).loss, data, config, steps, warmup, lambda done: 1 - done)

    def accuracy() -> float:
        loader = DataLoader(test, 16, collate_fn=collate)
        return sum((model(**batch).logits.argmax(1) == batch["labels"]).sum().item() for batch in loader) / len(test)

    report("accuracy", model, trained, accuracy)


def garments(part: str) -> Tensor:
    with gzip.open(DEBIAN_FASHION_MNIST / f"{part}-images-idx3-ubyte.gz") as stream:
        return torch.frombuffer(bytearray(stream.read()), dtype=torch.uint8, offset=16).view(-1, 1, 28, 28) / 127.5 - 1


def frechet_distance(*image_sets: Tensor) -> float:
    """Squared, as FID is, between normal distributions fitted to the images shrunk to 7 × 7 pixels."""
    ours, theirs = (functional.avg_pool2d(images, 4).flatten(1).double().T for images in image_sets)
    shared = torch.linalg.eigvals(ours.cov() @ theirs.cov()).sqrt().real.sum()
    return float((ours.mean(1) - theirs.mean(1)).square().sum() + (ours.cov() + theirs.cov()).trace() - 2 * shared)


def batches(dataset: Any, config: DictConfig, steps: int, collate: Callable[..., Any] | None = None) -> Iterator[Any]:
    loader = DataLoader(dataset, config.trainer.batch_size, shuffle=True, collate_fn=collate)
    return itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps)


def fit(
    model: nn.Module,
    loss: Callable[[Any, Any], Tensor],
    data: Iterator[Any],
    config: DictConfig,
    steps: int,
    warmup: int,
    decay: Callable[[float], float],
) -> None:
    optimizer = optim.AdamW(model.train().parameters(), config.optimizer.lr)
    schedule = optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (step + 1) / warmup if step < warmup else decay((step - warmup) / (steps - warmup))
    )
    for batch in data:
        optimizer.zero_grad()
        loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), config.trainer.clip_grad_norm)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def report(name: str, model: nn.Module, trained: dict[str, Tensor], measure: Callable[[], float]) -> None:
    model.eval()
    print(f"{name}\nplain loop: {measure():.3f}")
    model.load_state_dict(trained)
    print(f"exptrain: {measure():.3f}")


if __name__ == "__main__":
    example, run = sys.argv[1], Path(sys.argv[2]).absolute()
    config, summary = OmegaConf.load(run / "config.yaml"), json.loads((run / "summary.json").read_text())
    sys.path.insert(0, str(EXAMPLES / example))
    os.chdir(summary["directory"])
    torch.manual_seed(config.seed)
    loop = {"dcgan": dcgan, "char_gpt": char_gpt, "encoder": encoder}[example]
    loop(config, summary["steps"], torch.load(run / "last.pt", weights_only=True))
