"""The Python interface. Each function imports what it needs, which keeps `--help` quick."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def train(
    *overrides: str,
    model: "nn.Module | None" = None,
    data: Any = None,
    step: Callable[..., Any] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    hooks: Mapping[str, Any] | None = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains one run, as the command line would, and returns its summary with its folder as `dir`.

    `model` is left as it was. `data` is a Dataset, or a dict of `train`, `val` and `test`.
    `step` and `collate_fn` stand for `task.step` and `loader.collate_fn`, and `hooks` has the keys of `hooks`.
    Raises `ConfigError` before training, and `TrainingError` or `Interrupted` during it.
    """
    from exptrain.config.compose import Composer
    from exptrain.config.targets import FROM_PYTHON, functions_in
    from exptrain.run.multi_host import config_errors_shared
    from exptrain.run.start import start_run
    from exptrain.run.terminal import Terminal

    with config_errors_shared():
        given = _given(model, data, step, collate_fn, hooks)
        functions = [f"{key}={FROM_PYTHON}" for key in functions_in(given)]
        groups = [group for group in ("model", "data") if group in given]
        composed = Composer(config_dir).compose([*overrides, *functions], given=groups)
    for note in composed.notes:
        Terminal(composed.config.settings, quiet=quiet).note(note)
    return start_run(composed.config, composed.run_dir, renumber=composed.run_dir_is_default, given=given, quiet=quiet)


def resume(
    folder: str | Path,
    *overrides: str,
    model: "nn.Module | None" = None,
    data: Any = None,
    step: Callable[..., Any] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    hooks: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Continues a run in its own folder, as `train` would have. Pass again the objects that `train` was passed."""
    from exptrain.run.start import resume_run

    return resume_run(folder, overrides, given=_given(model, data, step, collate_fn, hooks), quiet=quiet)


def load(folder: str | Path, *, model: "nn.Module | None" = None) -> "nn.Module":
    """A run's best model, in evaluation mode. If the run got its model from Python, pass one again: it is copied."""
    from exptrain.inference.saved_run import SavedRun

    return SavedRun(folder).best_model(model)


def _given(model: Any, data: Any, step: Any, collate_fn: Any, hooks: Any) -> dict[str, Any]:
    from exptrain.errors import ConfigError

    parts = data if isinstance(data, dict) else {"train": data}
    if "train" not in parts or parts.keys() - {"train", "val", "test", "classes"}:
        raise ConfigError(f"data has the keys {list(parts)}; it needs train, and may have val, test and classes.")
    if hooks is not None and not isinstance(hooks, Mapping):
        raise ConfigError("hooks takes a dict, such as hooks={'after_step': clip}.")
    given = {
        "model": model,
        "data": None if data is None else parts,
        "step": step,
        "collate_fn": collate_fn,
        "hooks": hooks,
    }
    return {name: value for name, value in given.items() if value is not None}
