"""A resolved config in two forms: the one that runs, and the one that is safe to store."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from exptrain.config import conversion
from exptrain.config.limits import CIRCLE, check_composed, few_interpolations
from exptrain.config.secrets import Redactor, may_be_secret, without_login, without_logins
from exptrain.config.settings import Settings, check
from exptrain.config.texts import escaped, map_texts, texts_in
from exptrain.config.variables import used_parts, variables_of, without
from exptrain.errors import ConfigError

# These affect the result and hold no credentials, so their values are stored even if they come from the environment.
_NEVER_SECRET = ("seed", "split.", "trainer.", "loader.", "optimizer.", "scheduler.")
_FOLDERS = ("runtime.output_dir", "run.dir", "sweep.dir")
"""Hydra's values that are known only once the folder is made. They stay interpolations, also in the stored config."""
_FOLDER = re.compile(rf"\$\{{hydra:({'|'.join(_FOLDERS)})\}}")


@dataclass(frozen=True)
class Config:
    settings: Settings
    stored: dict[str, Any]
    """Resolved, except that values from the environment stay `${oc.env:…}` and URIs lose their logins."""
    from_environment: dict[str, str]
    """The variables that the config read."""
    origin: dict[str, Any] = field(default_factory=dict)
    """How a new run was asked for, which goes into its summary."""

    def placed(self, places: dict[str, str]) -> "Config":
        """For a run with these folders."""
        settings = with_places(self.settings, places)
        if settings.hydra.job.chdir:  # exptrain's own paths stay relative to where the command was typed.
            home = Path(places["runtime.cwd"])
            paths = {
                name: map_texts(value, lambda path: str(home / Path(path).expanduser()))
                for name, value in settings.data.items()
                if is_path(f"data.{name}")
            }
            weights = settings.trainer.weights and str(home / Path(settings.trainer.weights).expanduser())
            settings = settings.changed("trainer", weights=weights).model_copy(update={"data": settings.data | paths})
        return dataclasses.replace(self, settings=settings)

    def redactor(self, uri: str | None = None) -> Redactor:
        """Hides all of this config's secrets, and those of the store's `uri`."""
        return Redactor(self.from_environment, uri, texts_in(self.settings))


def with_places(value: Any, places: dict[str, str]) -> Any:
    return map_texts(value, lambda text: _FOLDER.sub(lambda found: places[found[1]], text))


def is_path(key: str) -> bool:
    """Whether it is one of exptrain's own keys that name a file or folder."""
    return key == "trainer.weights" or (key.startswith("data.") and key.endswith(("path", ".list")))


def resolve(raw: dict[str, Any], *, defers_folders: bool = True) -> Config:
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
        return value, map_texts(without_logins(value), _literal)

    of_hydra = _folder_or_hydras if defers_folders else _hydras
    with resolver("oc.env", noting_env, oc.env), resolver("hydra", of_hydra, _hydras), few_interpolations():
        to_set = raw.get("hydra", {}).get("job", {}).get("env_set")
        environment = child(root.hydra.job, "env_set", to_set, "hydra.job.env_set")[0] if to_set else {}
        with env_override({str(name): str(value) for name, value in environment.items()}):
            values, stored = walk(root, without(raw, variables_of(raw)), "")
    # A value from the environment is stored as it was written, with the variables that lead to it.
    stored |= without_logins(used_parts(raw, variables_of(raw | stored)))
    try:
        return Config(check(conversion.as_it_applies(values)), stored, dict(read))
    except ConfigError as error:
        raise ConfigError(Redactor(dict(read), texts=texts_in(values))(str(error))) from None


@contextlib.contextmanager
def resolver(name: str, ours: Callable[..., Any], usual: Callable[..., Any]) -> Iterator[None]:
    OmegaConf.register_new_resolver(name, ours, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver(name, usual, replace=True)


def _hydras(key: str) -> Any:
    node: Any = HydraConfig.get()
    return OmegaConf.select(node, key)


def _folder_or_hydras(key: str) -> Any:
    return f"${{hydra:{key}}}" if key in _FOLDERS else _hydras(key)


def _literal(text: str) -> str:
    return re.sub(rf"\\({_FOLDER.pattern})", r"\1", escaped(text))


def flatten(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, dict) and value:
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
