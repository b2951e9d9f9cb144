"""A mistake exits 2 before any worker starts, names itself and the nearest match, and leaves nothing."""

from pathlib import Path

import pytest

from exptrain import cli

MINE = "model=custom model._target_=tests.mine.Net"


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("trainer.epoch=3", "Did you mean trainer.epochs?"),
        ("epochs=3", "Did you mean trainer.epochs?"),
        ("+trianer.epochs=3", "Did you mean trainer.epochs?"),
        ("+strategy=ddp_cup", "Did you mean ddp_cpu?"),
        ("+experiment=fashon_mlp", "Did you mean fashion_mlp?"),
        ("strategy.worker=2", "Did you mean workers?"),
        ("strategy.transport=gloo", "It belongs to strategy=ddp_cpu"),
        ("strategy=ddp_cpu strategy.transport=glo", "Did you mean gloo?"),
        ("strategy=hogwild strategy.transport=gloo", "strategy=hogwild has no key strategy.transport"),
        ("strategy=ddp_cpu strategy.local_steps=3", "It belongs to strategy=diloco or local_sgd"),
        ("strategy=pool loader.collate=true", "loader.collate=true does not apply"),
        ("strategy=pool strategy.update=snyc", "Did you mean sync?"),
        ("strategy=prefetch loader.workers=0", "strategy=single"),
        ("loader.depth=8", "loader.depth needs loader.workers"),
        ("strategy=fedavg strategy.partition=group", "needs data with groups"),
        ("strategy=fedavg strategy.alpha=0.1", "only to strategy.partition=dirichlet"),
        ("strategy=fedavg strategy.clients=5000", "more than the 1437 training samples"),
        ("strategy=fedavg strategy.fraction=0", "greater than 0"),
        ("strategy=diloco strategy.local_steps=0", "strategy.local_steps=0"),
        ("trainer.monitor=val/accuracy split.val=0", "needs a validation part"),
        ("strategy.workers=0", "strategy.workers=0: should be greater than or equal to 1"),
        ("trainer.epochs=many", "trainer.epochs=many"),
        ("trainer.epochs=true", "should be a number"),
        ("trainer.precision=fp46", "trainer.precision=fp46"),
        ("trainer.monitor=val/acuracy", "Did you mean val/accuracy?"),
        ("trainer.monitor=test/accuracy", "not one of this task's validation metrics"),
        ("trainer.patience=2 split.val=0", "needs a validation part"),
        ("split.val=1.5", "a fraction between 0 and 1"),
        ("split.val=0.6 split.test=0.6", "cannot be cut"),
        ("optimizer.lr=-1", "Invalid learning rate"),
        ("optimizer.lr=fast", "lr=fast"),
        ("optimizer.momentun=0.5", "Did you mean momentum?"),
        ("optimizer=adam optimizer.momentum=0.5", "takes no such argument"),
        ("optimizer._target_=torch.optim.LBFGS strategy=hogwild", "closure"),
        ("scheduler.gamma=0.5", "It belongs to scheduler=step"),
        ("scheduler=step scheduler.step_size=0", "at least 1"),
        ("scheduler=plateau scheduler.interval=step", "scheduler.interval=validation"),
        ("model.hiden=[3]", "Did you mean hidden?"),
        ("model.dropout=2", "model.dropout=2: should be less than 1"),
        ("model=custom", "model._target_ has no value"),
        ("model=custom model._target_=tests.mine.Nett", "Did you mean Net?"),
        ("model=custom model._target_=nowhere.Net", "there is no module nowhere"),
        ("model=custom model._target_=mine.py:Net", "not a dotted name"),
        ("model=custom model._target_=tests.mine.Convolutional", "Add model.view="),
        (f"{MINE} model.widht=3", "Did you mean width?"),
        (MINE, "mine.py"),
        ("data=custom", "data.train._target_"),
        ("data=custom data.train._target_=tests.mine.Points data.train.count=0", "has no samples"),
        ("data=mnist data.path=absent", "there is no"),
        ("data=mnist data.path=.", "train-images-idx3-ubyte"),
        ("data=cifar10 data.path=.", "cifar-10-batches-py"),
        ("task=regression", "shape"),
        ("tracking.uri=./mlruns", "neither a database nor a server"),
        ("seed=${nothing}", "seed=${nothing}"),
        ("--confg-dir x", "Did you mean --config-dir?"),
        ("--config-dir absent", "no folder absent"),
        ("iu", "neither a command nor KEY=VALUE"),
        ("trainer.epochs", "not an override"),
    ],
)
def test_mistake(words, expected, capsys):
    quiet = [] if "tracking." in words or words == "iu" else ["tracking.enabled=false"]
    assert cli.main([*words.split(), *quiet]) == 2
    assert expected in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_mistyped_path_suggests_its_neighbour(capsys):
    Path("images").mkdir()
    assert cli.main(["data=mnist", "data.path=imgaes/raw", "tracking.enabled=false"]) == 2
    assert "Did you mean images?" in capsys.readouterr().err
