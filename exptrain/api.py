"""The Python interface. Each function imports what it needs, which keeps `--help` quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def train(
    *overrides: str,
    model: "nn.Module | None" = None,
    data: Any = None,
    config_dir: str | Path | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Trains one run, as the command line would, and returns its summary with its folder as `dir`.

    `model` is left as it was. `data` is a Dataset, or a dict of `train`, `val` and `test`.
    Raises `ConfigError` before training, and `TrainingError` or `Interrupted` during it.
    """
    from exptrain.config.compose import Composer
    from exptrain.config.groups import shadowing
    from exptrain.run.multi_host import config_errors_shared
    from exptrain.run.start import start_run
    from exptrain.run.terminal import Terminal

    with config_errors_shared():
        given = _given(model, data)
        composed = Composer(config_dir).compose(overrides, given=list(given))
    for file in shadowing(composed.config.settings.choices):
        Terminal(composed.config.settings, quiet=quiet).note(f"{file} takes the place of exptrain's own file.")
    return start_run(composed.config, composed.run_dir, renumber=composed.run_dir_is_default, given=given, quiet=quiet)


def resume(
    folder: str | Path, *overrides: str, model: "nn.Module | None" = None, data: Any = None, quiet: bool = False
) -> dict[str, Any]:
    """Continues a run in its own folder, as `train` would have. Pass `model` and `data` again if the run got them."""
    from exptrain.run.start import resume_run

    return resume_run(folder, overrides, given=_given(model, data), quiet=quiet)


def load(folder: str | Path, *, model: "nn.Module | None" = None) -> "nn.Module":
    """A run's best model, in evaluation mode. If the run got its model from Python, pass one again: it is copied."""
    from exptrain.inference.saved_run import SavedRun

    return SavedRun(folder).best_model(model)


def _given(model: Any, data: Any) -> dict[str, Any]:
    from exptrain.errors import ConfigError

    parts = data if isinstance(data, dict) else {"train": data}
    if "train" not in parts or parts.keys() - {"train", "val", "test", "classes"}:
        raise ConfigError(f"data has the keys {list(parts)}; it needs train, and may have val, test and classes.")
    return ({} if model is None else {"model": model}) | ({} if data is None else {"data": parts})
