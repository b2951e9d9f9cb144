"""Fashion-MNIST as Lightning's tutorials would train it, doing what an exptrain run does. Leaves `accuracy`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split

from benchmarks import workloads
from benchmarks.peers import ON_LOOPBACK, WORKERS


class Classifier(pl.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.model, self.lr = workloads.mlp(), lr

    def training_step(self, batch: Any) -> Tensor:
        self.log("train/loss", loss := nn.functional.cross_entropy(self.model(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch: Any) -> None:
        self.log("val/loss", nn.functional.cross_entropy(self.model(batch[0]), batch[1]), sync_dist=True)

    def test_step(self, batch: Any) -> None:
        self.log("test/accuracy", self.model(batch[0]).argmax(1).eq(batch[1]).float().mean(), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]


def main(epochs: int, lr: float, batch_size: int) -> None:
    pl.seed_everything(0)
    train, val = random_split(workloads.Stock(60_000), [54_000, 6_000])
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=WORKERS,
        strategy="ddp",
        max_epochs=epochs,
        logger=pl.loggers.MLFlowLogger(tracking_uri="sqlite:///mlflow.db"),
        callbacks=[pl.callbacks.ModelCheckpoint("checkpoints", monitor="val/loss")],
        enable_progress_bar=False,
    )
    share = batch_size // WORKERS
    trainer.fit(Classifier(lr), DataLoader(train, share, shuffle=True), DataLoader(val, share))
    (result,) = trainer.test(dataloaders=DataLoader(workloads.Stock(10_000, "t10k"), share), ckpt_path="best")
    if trainer.is_global_zero:
        Path("accuracy").write_text(str(result["test/accuracy"]))


if __name__ == "__main__":
    os.environ.update(ON_LOOPBACK)
    main(**json.loads(sys.argv[1]))
