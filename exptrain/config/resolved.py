"""A resolved config in two forms: the one that runs, and the one that is safe to store."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc
from pydantic import BaseModel

from exptrain.config.limits import CIRCLE, check_composed, few_interpolations
from exptrain.config.secrets import Redactor, may_be_secret, without_login, without_logins
from exptrain.config.settings import Settings, check
from exptrain.errors import ConfigError

# These affect the result and hold no credentials, so their values are stored even if they come from the environment.
_NEVER_SECRET = ("seed", "split.", "trainer.", "loader.", "optimizer.", "scheduler.")


@dataclass(frozen=True)
class Config:
    settings: Settings
    stored: dict[str, Any]
    """Resolved, except that values from the environment stay `${oc.env:…}` and URIs lose their logins."""
    from_environment: dict[str, str]
    """The variables that the config read."""

    def redactor(self, uri: str | None = None) -> Redactor:
        """Hides all of this config's secrets, and those of the store's `uri`."""
        return Redactor(self.from_environment, uri, _texts(self.settings))


def resolve(raw: dict[str, Any]) -> Config:
    check_composed(raw)
    root = OmegaConf.create(raw)
    read: list[tuple[str, str]] = []

    def noting_env(name: str, *default: Any) -> str | None:
        value = oc.env(name, *default)
        if name in os.environ:
            read.append((name, str(value)))
        return value

    def walk(node: Any, written: Any, key: str) -> tuple[Any, Any]:
        if isinstance(written, dict):
            pairs = {name: child(node, name, written[name], f"{key}{name}") for name in written}
            return {n: pair[0] for n, pair in pairs.items()}, {n: pair[1] for n, pair in pairs.items()}
        items = [child(node, index, item, f"{key}{index}") for index, item in enumerate(written)]
        return [item[0] for item in items], [item[1] for item in items]

    def child(parent: Any, name: Any, written: Any, key: str) -> tuple[Any, Any]:
        if written == "???":
            example = "._target_=mine.MyDataset" if key == "data.train" else "=…"
            raise ConfigError(f"{key} has no value. Add {key}{example} to the command.")
        if isinstance(written, dict | list):
            return walk(parent[name], written, f"{key}.")
        reads_before = len(read)
        try:
            value = parent[name]
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            reason = Redactor(dict(read), written)(str(error).splitlines()[0])
            raise ConfigError(
                f"{key}={without_login(written)}: {CIRCLE if 'RecursionError' in reason else reason}"
            ) from None
        if not key.startswith(_NEVER_SECRET) and any(may_be_secret(drawn) for _, drawn in read[reads_before:]):
            return value, without_login(written)
        return value, without_login(value).replace("${", r"\${") if isinstance(value, str) else without_logins(value)

    OmegaConf.register_new_resolver("oc.env", noting_env, replace=True)
    try:
        with few_interpolations():
            values, stored = walk(root, raw, "")
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    try:
        return Config(check(values), stored, dict(read))
    except ConfigError as error:
        raise ConfigError(Redactor(dict(read), texts=_texts(values))(str(error))) from None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple | BaseModel):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
