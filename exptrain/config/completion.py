"""Tab completion. Hydra's shell scripts call this in place of Hydra's own, which does not know our commands."""

import contextlib
import itertools
from collections.abc import Collection

from omegaconf import OmegaConf

from exptrain.config.compose import Composer
from exptrain.config.explanations import explained
from exptrain.config.groups import GROUPS, all_options
from exptrain.config.overrides import Override
from exptrain.config.resolved import flatten
from exptrain.errors import ConfigError

_FLAGS = ("--help", "--multirun", "--cfg", "--config-dir", "--version")


def completions(line: str, commands: Collection[str]) -> list[str]:
    """Empty where a path follows, which the shell completes itself."""
    *before, word = [*line.split(), *[""] * line.endswith(" ")][1:] or [""]
    if before and (before[0] in {*commands} - {"check"} or before[-1] in ("--config-dir", "-cd")):
        return []
    config_dir = next((value for flag, value in itertools.pairwise(before) if flag in ("--config-dir", "-cd")), None)
    plus, (key, equals, value) = "+" * word.startswith("+"), word.lstrip("+").partition("=")
    if word.startswith("-"):
        found = list(_FLAGS)
    elif equals:
        earlier = value[: value.rfind(",") + 1]
        found = [f"{plus}{key}={earlier}{option}" for option in all_options(key, config_dir) if key in GROUPS]
    else:
        depth = key.count(".") + 1
        parts = (name.split(".") for name in _keys(before, config_dir))
        keys = [".".join(names[:depth]) + ("." if len(names) > depth else "=") for names in parts]
        found = [plus + name for name in (*(f"{group}=" for group in GROUPS), *keys)] + [*commands] * (not before)
    return sorted({candidate for candidate in found if candidate.startswith(word)})


def _keys(words: list[str], config_dir: str | None) -> list[str]:
    """The config's keys under the options typed so far. Of a list of options, the first counts."""
    with contextlib.suppress(ConfigError), explained():
        picked = [
            Override.parse(word.partition(",")[0]) for word in words if word.lstrip("+").partition("=")[0] in GROUPS
        ]
        config = OmegaConf.to_container(Composer(config_dir).load(picked))
        names = (name for name, _ in flatten(config))  # type: ignore[arg-type]
        return [name for name in names if not name.startswith("hydra.")] + ["hydra.run.dir", "hydra.sweep.dir"]
    return []
