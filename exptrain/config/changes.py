"""Which settings may change when a run resumes, and which may differ between its hosts."""

import glob
import json
import os
import re
from collections.abc import Collection
from typing import Any

from exptrain.config.packaged import with_later_keys
from exptrain.config.resolved import flatten
from exptrain.config.secrets import HIDDEN, without_logins
from exptrain.config.settings import Settings
from exptrain.errors import ConfigError

_MAY_DIFFER_BETWEEN_HOSTS = (
    *("strategy.workers", "strategy.threads", "loader.workers", "loader.depth", "data.cache"),
    *("trainer.memory_gb", "trainer.weights", "tracking."),
)
_MAY_CHANGE_ON_RESUME = (
    *("strategy.workers", "strategy.threads", "strategy.transport", "strategy.keep_clients"),
    *("loader.workers", "loader.depth", "data.cache", "tracking.uri", "tracking.enabled", "tracking.wait"),
    *("trainer.compile", "trainer.device", "trainer.accumulate", "trainer.checkpoint_every_", "trainer.log_every_"),
    *("trainer.speedups", "loader.autobatch", "trainer.max_time", "data.prepare"),
    *("trainer.patience", "trainer.timeout", "trainer.max_restarts", "trainer.memory_gb", "trainer.check_data"),
)


def refuse_changes(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Raises if a run with the stored config `before` may not resume with `after`."""
    old, new = dict(flatten(with_later_keys(before))), dict(flatten(with_later_keys(after)))
    for key in old.keys() | new.keys():
        was, now = old.get(key), new.get(key)
        if now in (was, without_logins(was)):  # An older release may have stored what is now hidden.
            continue
        if key.startswith(_MAY_CHANGE_ON_RESUME) or _was_not_stored(was) or _is_moved_data(key, was, now):
            continue
        if key != _length_key(old) or now is None:
            raise ConfigError(
                f"{key} cannot change from {was} to {now} when resuming: the result would match neither setting. "
                "Start a new run instead."
            )
        if int(now) < int(was):  # type: ignore[arg-type]
            raise ConfigError(f"{key} can only grow when resuming, and this run has {was}.")


def common_to_hosts(config: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, the settings that the hosts of one run must agree on."""
    values = flatten(with_later_keys(config))
    return {key: value for key, value in values if not key.startswith(_MAY_DIFFER_BETWEEN_HOSTS)}


def paths_in(config: dict[str, Any]) -> list[str]:
    """The keys whose values name files on this host."""
    texts = ((key, value) for key, value in flatten(config) if isinstance(value, str) and value)
    return [key for key, value in texts if key.startswith(("data.", "model.")) and _exists(value)]


def difference_between_hosts(
    first: dict[str, Any], second: dict[str, Any], paths: Collection[str]
) -> tuple[str, Any, Any] | None:
    """The first key that differs, with both values. Paths may differ, since the data itself is compared."""
    ours, theirs = common_to_hosts(first), common_to_hosts(second)
    for key in ours | theirs:
        is_path = key in paths or key == "data.path"
        if json.dumps(ours.get(key)) != json.dumps(theirs.get(key)) and not is_path:
            return key, ours.get(key), theirs.get(key)
    return None


def refuse_missing_logins(settings: Settings) -> None:
    for key, value in flatten(settings.model_dump(exclude={"tracking"})):
        if re.search(rf"(://|= ?){re.escape(HIDDEN)}", str(value)):
            raise ConfigError(f"The login in {key} was not stored. Add {key}=… to the command again.")


def has_more_to_do(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Whether the new config lets a finished run train on."""
    return any(before["trainer"].get(key) != after["trainer"].get(key) for key in ("epochs", "max_steps", "patience"))


def _length_key(values: dict[str, Any]) -> str:
    return "trainer.max_steps" if values["trainer.max_steps"] else "trainer.epochs"


def _was_not_stored(value: Any) -> bool:
    return HIDDEN in str(value) or "${oc.env:" in str(value)


def _is_moved_data(key: str, was: Any, now: Any) -> bool:
    """A data path may change, because the fingerprint checks that it leads to the same data."""
    if not key.startswith("data.") or not isinstance(now, str) or not isinstance(was, str | None):
        return False
    return key == "data.path" or (was is not None and _exists(now))


def _exists(path: str) -> bool:
    return os.path.exists(os.path.expanduser(path)) or any(glob.iglob(path))  # noqa: PTH110, PTH111, PTH207
