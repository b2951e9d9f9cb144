"""Which settings may change when a run resumes."""

import glob
from pathlib import Path
from typing import Any

from exptrain.config.packaged import with_later_keys
from exptrain.config.resolved import flatten
from exptrain.config.secrets import HIDDEN
from exptrain.config.settings import Settings
from exptrain.errors import ConfigError

_FREE = (
    *("strategy.workers", "strategy.threads", "strategy.transport", "strategy.keep_clients"),
    *(
        "loader.workers",
        "loader.depth",
        "trainer.device",
        "tracking.uri",
        "tracking.enabled",
        "tracking.wait",
        "trainer.checkpoint_every_",
        "trainer.log_every_steps",
    ),
    *("trainer.patience", "trainer.timeout", "trainer.max_restarts", "trainer.memory_gb", "trainer.check_data"),
)


def refuse_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Both are configs as they are stored."""
    old, new = dict(flatten(with_later_keys(before))), dict(flatten(with_later_keys(after)))
    for key in old.keys() | new.keys():
        was, now = old.get(key), new.get(key)
        if was == now or key.startswith(_FREE) or _was_withheld(was) or _is_moved_data(key, was, now):
            continue
        if key != "trainer.epochs":
            raise ConfigError(
                f"{key} cannot change from {was} to {now} when resuming: the result would be that of neither. "
                "Start a new run instead."
            )
        if int(now) < int(was):  # type: ignore[arg-type]
            raise ConfigError(f"trainer.epochs can only grow when resuming, and this run has {was}.")


def refuse_missing_logins(settings: Settings) -> None:
    for key, value in flatten(settings.model_dump(exclude={"tracking"})):
        if f"://{HIDDEN}@" in str(value) or f"={HIDDEN}" in str(value):
            raise ConfigError(f"The login in {key} was not stored. Add {key}=… to the command again.")


def has_more_to_do(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Whether a run that had finished could now go further."""
    return any(before["trainer"][key] != after["trainer"][key] for key in ("epochs", "patience"))


def _was_withheld(value: Any) -> bool:
    return HIDDEN in str(value) or "${oc.env:" in str(value)


def _is_moved_data(key: str, was: Any, now: Any) -> bool:
    """The data's fingerprint then decides whether it is the same data."""
    if not key.startswith("data.") or not isinstance(now, str) or not isinstance(was, str | None):
        return False
    is_there = Path(now).expanduser().exists() or any(glob.iglob(now))  # noqa: PTH207
    return key == "data.path" or (was is not None and is_there)
