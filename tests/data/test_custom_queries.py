import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

import exptrain
from exptrain import cli
from tests.harness import own, train

X = torch.randn(150, 2, 3, generator=torch.Generator().manual_seed(0))
Y = torch.where(X[:, 0, 0] > 0, 7, 3)


def predict(run, source, output):
    return cli.main(["predict", str(run.dir), source, "-o", output])


@pytest.mark.parametrize("more", [[], ["strategy=pool", "strategy.workers=1"]])
def test_a_run_with_data_from_python_predicts_from_arrays(more, capsys):
    parts = {"train": TensorDataset(X[:80], Y[:80]), "test": TensorDataset(X[80:], Y[80:])}
    run = train("trainer.epochs=3", *more, data=parts)
    torch.save(list(X[80:]), "list.pt")
    torch.save((X[80:], Y[80:]), "pair.pt")
    np.save("flat.npy", X[80:].flatten(1).double())
    np.savez("named.npz", y=Y[80:], x=X[80:])
    for source in ("list.pt", "pair.pt", "flat.npy", "named.npz"):
        assert predict(run, source, "out.csv") == 0
        table = pd.read_csv("out.csv")
        assert (table["prediction"] == Y[80:].numpy()).mean() == pytest.approx(run.summary["test"]["accuracy"])
        np.testing.assert_allclose(table["p(7)"], exptrain.load(run.dir)(X[80:]).softmax(1)[:, 1].detach(), atol=1e-6)

    broken = X.clone()
    broken[70, 1, 2] = torch.inf
    for inputs, said in ((X.mT, "shape [3, 2]"), (X[0], "shape [3]"), (broken, "inf in row 70 at [1, 2]")):
        np.save("bad.npy", inputs)
        assert predict(run, "bad.npy", "bad.csv") == 2
        assert said in capsys.readouterr().err
    assert predict(run, "flat.npy", "out.txt") == 2


def test_whole_numbers_are_cast_for_a_model_that_trained_on_floats():
    run = train(*own())
    model = exptrain.load(run.dir)
    inputs = torch.arange(3 * next(model.parameters()).shape[1]).view(3, -1)
    torch.save(inputs, "new.pt")
    assert predict(run, "new.pt", "out.pt") == 0
    written = torch.load("out.pt", weights_only=True)
    torch.testing.assert_close(written["probabilities"], model(inputs.double()).softmax(1))
    assert written["prediction"].equal(written["probabilities"].argmax(1))
