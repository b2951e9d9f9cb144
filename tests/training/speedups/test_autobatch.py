"""Whole runs with `loader.autobatch`. test_joined_calls.py has what a model's code may do."""

import pytest
import torch
from sklearn.metrics import f1_score

import exptrain
from benchmarks import per_sample as benchmarked
from benchmarks import workloads
from exptrain.data.loading.batches import cast
from tests import per_sample, plain
from tests.harness import SHARED, Command, Run, assert_close, killed_and_resumed, refusal, train, under

COMMON = "trainer.precision=fp64", "trainer.shuffle=false", "trainer.epochs=2", "trainer.batch_size=10"
NO_SPLIT = "split.val=0", "split.test=0"
JOINED = "loader.collate=false", "loader.autobatch=true"
POOL = "strategy=pool", "strategy.update=sync"


def trees(model="TreeNet"):
    return [
        *("model=custom", f"model._target_=tests.per_sample.{model}", "task=classification", *COMMON, *JOINED),
        *("data=custom", "data.train._target_=tests.per_sample.Trees", "split.test=0"),
        *("data.val._target_=tests.per_sample.Trees", "data.val.seed=1", "tracking.enabled=false"),
    ]


def plainly(make_model, data):
    model = plain.fresh(make_model)
    return per_sample.fit(model, [cast(data[row], torch.float64) for row in range(len(data))], plain.sgd(model))


needs_probe = pytest.mark.skipif(not (SHARED / "speed").is_dir(), reason="../shared is not there")


@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.thorough), 3])
@pytest.mark.parametrize(
    ("make_model", "make_data", "count"),
    [
        pytest.param(benchmarked.tree_lstm, benchmarked.treebank, 4, marks=needs_probe, id="trees"),
        pytest.param(workloads.Recurrent, workloads.Sequences, 23, id="sequences"),
        pytest.param(benchmarked.MessagePassing, benchmarked.Graphs, 23, id="graphs"),
    ],
)
def test_the_benchmarks_models_train_as_in_their_plain_loops(make_model, make_data, count, workers):
    data = make_data(count)
    words = *COMMON, *NO_SPLIT, *JOINED, *POOL, f"strategy.workers={workers}"
    run = train(*words, model=plain.fresh(make_model), data=data)
    assert_close(run.weights(), plainly(make_model, data))
    assert run.summary["autobatch"]["joined"] > 0.4 * run.summary["autobatch"]["calls"]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_module_with_side_effects_runs_call_by_call_in_the_plain_loops_order(workers):
    run = train(*trees("counting"), *NO_SPLIT, "data.val=null", *POOL, f"strategy.workers={workers}")
    assert_close(run.weights(), plainly(per_sample.counting, per_sample.Trees()))
    assert "the module after_cell runs call by call" in run.summary["autobatch"]["obstacle"]
    assert run.summary["autobatch"]["joined"]


@under(but=["gloo", "loaders"])
def test_each_strategy_gives_what_it_gives_one_sample_at_a_time_with_dropout_too(strategy):
    is_racy = strategy[0] in ("strategy=hogwild", "strategy=pool") and "strategy.update=sync" not in strategy
    words = *trees("dropping"), *strategy, *["strategy.workers=1"] * is_racy
    joined, alone = train(*words), train(*words, "loader.autobatch=false")
    assert_close(joined.weights(), alone.weights())
    assert joined.summary["val"] == pytest.approx(alone.summary["val"], abs=1e-9)
    assert joined.summary["autobatch"]["joined"] > joined.summary["autobatch"]["groups"] > 0


def test_the_asynchronous_pool_takes_each_sample_once():
    run = train(*trees(), "strategy=pool", "strategy.workers=2", "trainer.batch_size=4")
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 2 * 23
    assert run.summary["steps"] == 2 * 6


def test_a_run_with_dropout_resumes_to_the_same_bits():
    words = *trees("dropping"), *POOL, "strategy.workers=2", "trainer.precision=fp32"
    assert_close(killed_and_resumed(*words, at_step=5).weights(), train(*words).weights(), 0)


@pytest.mark.parametrize(("model", "name"), [("KeepsState", "hidden"), ("KeepsStateInCell", "cell.last_tree")])
def test_a_samples_state_on_the_model_is_refused_by_name(model, name):
    assert f"they would share {name}," in refusal(*trees(model))


def test_settings_that_do_not_go_with_it_are_refused():
    assert "Add loader.collate=false" in refusal("loader.autobatch=true")
    assert "trainer.compile" in refusal(*JOINED, "trainer.compile=true")


def test_an_error_names_the_users_line_and_the_sample():
    with pytest.raises(
        exptrain.TrainingError, match=r"IndexError.*row 13 of the train data.*per_sample.py:\d+, in state"
    ):
        train(*trees("Stumbles"), *POOL, "strategy.workers=2")


def test_a_tree_far_deeper_than_pythons_usual_limit_trains():
    run = train(*trees(), "data.train.depth=3000", "trainer.epochs=1", "model.width=4", "strategy.workers=1")
    assert run.summary["autobatch"]["calls"] > 9000
    assert "one at a time" not in str(run.summary["autobatch"]["obstacle"])


def test_the_users_metrics_see_each_sample_once():
    run = train(*trees(), "task.metrics.f1=tests.per_sample.macro_f1", "trainer.best=last", "strategy.workers=2")
    model, data = per_sample.TreeNet().double(), per_sample.Trees(seed=1).samples
    model.load_state_dict(run.weights("best.pt"))
    predicted = [int(model(tree).argmax()) for tree, _ in data]
    assert run.summary["val"]["f1"] == pytest.approx(f1_score([label for _, label in data], predicted, average="macro"))


def test_the_commands_say_what_was_joined_and_predict_each_input(tmp_path):
    words = [*("model=custom", "model._target_=benchmarks.workloads.Recurrent", "strategy=pool", "strategy.workers=1")]
    words += ["data=custom", "data.train._target_=benchmarks.workloads.Sequences", "data.train.samples=20"]
    words += ["trainer.epochs=1", "tracking.enabled=false"]
    without = Command(*words)
    assert without.wait() == 0 and "loader.autobatch=true joins them" in " ".join(without.output.split())
    joined = Command(*words, "loader.autobatch=true", "hydra.run.dir=run")
    assert joined.wait() == 0 and f"{Run('run').summary['autobatch']['joined']:,} of" in joined.output

    torch.save(inputs := [torch.randn(1 + row % 5, 16) for row in range(70)], "inputs.pt")
    assert Command("predict", "run", "inputs.pt", "--output", "out.pt").wait() == 0
    model = exptrain.load("run")
    predicted = torch.load("out.pt", weights_only=True)["prediction"]
    torch.testing.assert_close(torch.as_tensor(predicted), torch.cat([model(one) for one in inputs]))
