"""`exptrain check` with phases, closures, hooks, the weight average, runs in steps, dicts and graphs."""

import tempfile
from pathlib import Path

import pytest

from exptrain.training.weight_average import WeightAverage
from tests.check.words import TWO_WORKERS, own, thorough

HERE = "tests.check.recipes"
ONE_WORKER = ("strategy=single",)


def recipe(model, data=None):
    return [*own("Net"), f"model._target_={HERE}.{model}", *([f"data.train._target_={HERE}.{data}"] if data else [])]


def language_model(kind):
    return [
        *(*recipe("language_model", "sentences"), f"model.kind={kind}", "optimizer=sgd"),
        "loader.collate_fn._target_=transformers.DataCollatorForLanguageModeling",
        "loader.collate_fn.tokenizer._target_=tests.tasks.test_hugging_face.tokenizer",
        f"loader.collate_fn.mlm={kind == 'masked'}",
    ]


HOOKS = [
    *(*recipe("Thawing"), f"hooks.before_epoch=[{HERE}.thaw,{HERE}.shake]", f"hooks.after_validation={HERE}.report"),
    *(f"hooks.after_step=[{HERE}.shake,{HERE}.Remembering]", "trainer.ema=0.5", "scheduler=cosine"),
]
RECIPES = {
    "phases": [
        *(*recipe("GAN"), f"task.phases.critic.step={HERE}.critic_loss", "task.phases.critic.params=critic"),
        "task.phases.critic.optimizer={_target_:torch.optim.SGD,lr:0.2,momentum:0.5}",
        *(f"task.phases.generator.step={HERE}.generator_loss", "task.phases.generator.params=generator"),
        "task.phases.generator.scheduler={_target_:torch.optim.lr_scheduler.CosineAnnealingLR,interval:step,warmup:2}",
        *("task.phases.generator.every=50", "trainer.clip_grad_norm=0.5"),
    ],
    "lbfgs": [*recipe("Dropping"), "optimizer._target_=torch.optim.LBFGS", "optimizer.max_iter=3"],
    "steps": [
        *(*recipe("Dropping"), f"task.step={HERE}.positioned", f"hooks.after_step={HERE}.shake", "trainer.keep=2"),
        *("trainer.max_steps=5", "trainer.max_time=0.001s", "trainer.validate_every_steps=100"),
        *("trainer.eval_samples=9", "scheduler=step", "scheduler.step_size=1", "scheduler.interval=validation"),
    ],
    "own loss": recipe("WithOwnLoss", "dicts"),
    "graphs": [*recipe("OnNodes", "graphs"), "loader.collate_fn=torch_geometric.data.Batch.from_data_list"],
    "sam": [*recipe("Dropping"), "optimizer._target_=tests.training.test_phases.SAM"],
    "new group": [*recipe("Thawing"), f"hooks.before_epoch={HERE}.thaw_into_a_group"],
    "prediction key": [*recipe("Keyworded", "dicts"), "task.prediction_key=scores"],
    "one by one": [
        *(*recipe("Dropping"), "loader.collate=false", f"hooks.after_step={HERE}.shake", "scheduler=plateau"),
        *("scheduler.patience=0", "trainer.validate_every_steps=1", "trainer.monitor=val/accuracy"),
    ],
    "causal": language_model("causal"),
    "masked": language_model("masked"),
}
QUICK = {("phases", 2), ("lbfgs", 1), ("steps", 1), ("own loss", 1)}
CASES = [(name, workers) for name in RECIPES for workers in (1, 2)]


@pytest.mark.parametrize(("name", "workers"), [case if case in QUICK else thorough(*case) for case in CASES])
def test_it_agrees_with_random_layers(check, name, workers):
    output = check(0, *RECIPES[name], *(ONE_WORKER if workers == 1 else TWO_WORKERS))
    is_held = workers == 1 or name == "one by one"
    assert ("held equal in both loops" if is_held else "Random layers are turned off") in output
    assert f"over {5 if name == 'steps' else 6} steps in fp64" in output


@pytest.mark.parametrize("strategy", [thorough(ONE_WORKER), TWO_WORKERS])
def test_hooks_and_the_average_agree_and_leave_no_file(check, strategy, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path_factory.mktemp("scratch")))
    assert "their averages and buffers are within 1e-09" in check(0, *HOOKS, *strategy)
    assert [path for folder in (Path(), scratch) for path in folder.iterdir() if path.suffix != ".lock"] == []


@pytest.mark.thorough
def test_a_hook_may_stop_the_run(check):
    assert "over 2 steps" in check(0, *own("Net"), f"hooks.after_step={HERE}.stop")


def test_a_hook_whose_state_is_not_checkpointed_is_caught(check):
    output = check(1, *own("Net"), f"hooks.after_step={HERE}.Forgetful")
    assert "A hook that remembers something needs state_dict()" in output


def test_an_average_that_is_lost_on_resuming_is_caught(check, monkeypatch):
    monkeypatch.setattr(WeightAverage, "load_state_dict", lambda self, state: None)
    assert "The average of first.weight differs" in check(1, *own("Net"), "trainer.ema=0.5")


def test_a_breakpoint_is_refused(check, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    assert "cannot give a prompt under exptrain check" in check(1, *own("Net"), f"hooks.after_step={HERE}.pause")
