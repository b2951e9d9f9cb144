import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional

import exptrain
from exptrain.data.base import Data
from exptrain.tasks.base import add_tallies
from exptrain.tasks.step import UserStep
from tests import mine, plain
from tests.harness import STRATEGIES, assert_close, own, refusal, train


class Named(mine.Net):
    def __init__(self, names=("logits", "aux")):
        super().__init__()
        self.names = list(names)

    def forward(self, x):
        scores = super().forward(x["x"] if isinstance(x, dict) else x)
        return dict.fromkeys(self.names[1:], -scores) | {self.names[0]: scores}


class Lit(mine.Net):
    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def smoothed(scores, labels):
    return functional.cross_entropy(scores, labels, label_smoothing=0.3)


def step(model, batch, **own):
    scores = model(batch[0])
    return {"loss": functional.cross_entropy(scores, batch[1]), "prediction": scores, "target": batch[1], **own}


def with_model(name):
    return [*own(), f"model._target_={__name__}.{name}"]


@pytest.mark.parametrize(("names", "key"), [("[out,aux]", "null"), ("[scores]", "null"), ("[main,logits]", "main")])
def test_the_prediction_is_picked_from_a_dict(names, key):
    run = train(*with_model("Named"), f"model.names={names}", f"task.prediction_key={key}")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


def test_an_output_without_a_usual_name_needs_the_key():
    assert "task.prediction_key" in refusal(*with_model("Named"), "model.names=[a,b]")


@pytest.mark.parametrize("sample", [lambda x, y: ({"x": x}, y), lambda x, y: {"x": x, "label": y, "id": "p"}])
def test_a_dict_goes_in_whole_from_a_pair_and_else_as_keywords(sample):
    points = mine.Points()
    data = [sample(x, y) for x, y in zip(points.x, points.y, strict=True)]
    overrides = [word for word in own() if word.startswith(("trainer", "split"))]
    run = train(*overrides, "split.val=0", *STRATEGIES["ddp_cpu"], model=plain.fresh(Named), data=data)
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), points))


def test_a_loss_is_named_as_a_step_is():
    run = train(*own(), f"task.loss={__name__}.smoothed")
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points(), loss=smoothed))


def test_a_step_gets_the_usual_metrics_unless_it_names_them():
    run = train(*own(), *STRATEGIES["ddp_cpu"], f"task.step={__name__}.step")
    data = mine.Points(count=23, seed=1)
    said = exptrain.load(run.dir)(data.x).argmax(1)
    assert run.summary["val"]["accuracy"] == pytest.approx(metrics.accuracy_score(data.y, said))
    run = train(*own(), f"task.step._target_={__name__}.step", "task.step.accuracy=7")
    assert run.summary["val"]["accuracy"] == pytest.approx(7)


def metrics_of(kind, *pairs):
    def given(_, pair):
        return {"loss": torch.zeros(()), "prediction": pair[0], "target": pair[1]}

    task, tally = UserStep(Data(None, None, None, kind), given, probabilities=False, batched=True), {}
    for pair in pairs:
        tally = add_tallies(tally, task.measure(None, pair, len(pair[0])))
    return {name: value for name, value in task.metrics(tally).items() if name != "loss"}


def test_a_step_gets_only_metrics_that_fit_every_batch():
    scores, labels = torch.randn(6, 5, 4), torch.randint(4, (6, 5))
    accuracy = {"accuracy": pytest.approx(metrics.accuracy_score(labels.flatten(), scores.argmax(2).flatten()))}
    assert metrics_of("regression", (scores, labels)) == accuracy
    assert metrics_of("classification", (scores.movedim(2, 1), labels)) == accuracy
    assert metrics_of("classification", (scores.argmax(2), labels)) == accuracy
    assert metrics_of("classification", (scores, labels), (scores, labels - 9)) == {}
    assert metrics_of("classification", (scores, scores)) == {}

    pairs = [(torch.randn(3, length), torch.randn(3, length)) for length in (4, 6)]
    said, true = (torch.cat([one.flatten() for one in side]) for side in zip(*pairs, strict=True))
    assert metrics_of("regression", *pairs)["mse"] == pytest.approx(metrics.mean_squared_error(true, said))
    for outputs in (said, said.sigmoid()):
        assert metrics_of("binary", (outputs, true > 0))["f1"] == pytest.approx(metrics.f1_score(true > 0, said > 0))


def test_lightnings_methods_are_not_ignored_in_silence():
    notes = " ".join(train(*with_model("Lit")).summary["notes"])
    assert "training_step" in notes and "task.step" in notes and "configure_optimizers" in notes

    class OnlyStep(nn.Module):
        training_step = Lit.training_step

    (model := OnlyStep()).layer = nn.Linear(2, 2)
    assert "model.training_step(batch, index)" in refusal(model=model, data=mine.Points())


def test_a_test_part_that_is_cut_beside_data_val_gets_a_note():
    notes = train(*[word for word in own() if word != "split.test=0"]).summary["notes"]
    assert any("10 samples of data.train" in note and "split.test=0" in note for note in notes)
