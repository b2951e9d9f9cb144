"""Reads from a command's overrides which keys a sweep varies, and how its runs are launched."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import Field, ValidationError

from exptrain.config import hydra_internals
from exptrain.config.compose import Composer
from exptrain.config.explanations import explained
from exptrain.config.overrides import Override
from exptrain.config.resolved import flatten
from exptrain.config.settings import Count, Section, Seed, explain_value
from exptrain.errors import ConfigError, suggest

MOST_RUNS = 10_000
OUR_LAUNCHER = "exptrain.sweep.launcher.CoreLauncher"
_DECIDE_THE_MODE = ("hydra.mode", "hydra.searchpath")
_QUOTED_OR_ESCAPED = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")|\\([: \t])""")


class Search(Section):
    trials: Annotated[Count, Field(le=MOST_RUNS)] | None
    seed: Seed
    seeds: Count = 1
    prune: bool
    startup_trials: Annotated[int, Field(ge=0)]
    warmup_epochs: Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Axis:
    """A key that varies: over `values`, as they would be typed, or else from `low` to `high`."""

    key: str
    values: tuple[str, ...] = ()
    low: float = 0
    high: float = 0
    log: bool = False

    def extremes(self) -> tuple[str, ...]:
        return self.values or (str(self.low), str(self.high))


@dataclass(frozen=True)
class Sweep:
    fixed: list[str]
    axes: list[Axis]
    search: Search
    launcher: dict[str, Any]
    path: Path
    path_is_default: bool

    def grid(self) -> Iterator[dict[str, str]]:
        for values in itertools.product(*(axis.values for axis in self.axes)):
            yield dict(zip((axis.key for axis in self.axes), values, strict=True))


def is_multirun(composer: Composer, words: Sequence[str]) -> bool:
    """Whether `hydra.mode` asks for a sweep."""
    with explained(words):
        fixed = _fixed(composer, [o for o in composer.parse(words) if o.picks_option or o.key in _DECIDE_THE_MODE])
        return bool(composer.load(fixed, RunMode.MULTIRUN).hydra.mode == RunMode.MULTIRUN)


def read_sweep(composer: Composer, words: Sequence[str]) -> Sweep:
    with explained(words):
        typed = {override.key: override for override in composer.parse(words)}
        fixed = _fixed(composer, list(typed.values()))
        whole = composer.load(fixed, RunMode.MULTIRUN)
        search = _plain(whole.search)
        in_files = dict(flatten(search.pop("space") or {})) | _plain(whole.hydra.sweeper.get("params") or {})
        listed = composer.parse([f"{key}={_as_typed(value)}" for key, value in in_files.items()])
        varied = [o for o in listed if o.key not in typed] + [o for o in typed.values() if o not in fixed]
        axes = [axis for override in varied if (axis := _axis(composer, override))]
        fixed += [override for override in varied if not _axis(composer, override)]
        raw_path = _plain(whole.hydra.sweep, resolve=False)["dir"]
        with composer.resolvers(whole):
            launcher, path = _plain(whole.hydra.launcher, resolve=False), Path(str(whole.hydra.sweep.dir)).expanduser()
    sweep = Sweep([str(o) for o in fixed], axes, checked_search(search), launcher, path, "${now:" in str(raw_path))
    _check(sweep)
    return sweep


def _fixed(composer: Composer, overrides: list[Override]) -> list[Override]:
    return [o for o in overrides if o.key.startswith(("hydra.", "search.")) or not _axis(composer, o)]


def checked_search(values: dict[str, Any]) -> Search:
    for name in values.keys() - Search.model_fields.keys():
        raise ConfigError(f"There is no key search.{name}. {suggest(name, [*Search.model_fields, 'space'])}")
    try:
        return Search.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ConfigError(explain_value(f"search.{problem['loc'][0]}", problem)) from None


def launch_with_hydra(
    composer: Composer, sweep: Sweep, folder: Path, numbers: list[int], work: Callable[[int], None]
) -> None:
    """Runs `work` for each run's number under a launcher that is not ours, such as Hydra's `basic`."""
    with explained():
        # Each run applies the stored keys itself, so the launcher's own jobs must not.
        overrides = [
            Override.parse(word) for word in sweep.fixed if word.startswith(("hydra/launcher", "hydra.launcher"))
        ]
        whole = composer.load(overrides, RunMode.MULTIRUN)
    with open_dict(whole):
        if whole.hydra.launcher._target_ != sweep.launcher["_target_"]:  # A recipe chose it.
            whole.hydra.launcher = sweep.launcher
        whole.hydra.sweep.dir = str(folder / "launcher")
    GlobalHydra.instance().initialize(hydra_internals.application(composer.loader))
    try:
        context = HydraContext(composer.loader, hydra_internals.callbacks(None))
        launcher = Plugins.instance().instantiate_launcher(context, functools.partial(_run_numbered, work), whole)
        own = [f"hydra.sweep.dir='{folder / 'launcher'}'", "hydra.sweep.subdir=${number}", "hydra.job.chdir=false"]
        for result in launcher.launch([[*own, f"+number={number}"] for number in numbers], 0):
            _ = result.return_value  # Raises what the job raised.
    finally:
        GlobalHydra.instance().clear()


def _run_numbered(work: Callable[[int], None], config: DictConfig) -> None:
    work(config.number)


def _axis(composer: Composer, override: Override) -> Axis | None:
    # `parse_override` would not hand on the loader, which `glob` needs.
    [parsed] = OverridesParser.create(composer.loader).parse_overrides([override.for_hydra()])
    if not parsed.is_sweep_override():
        return None
    sweep: Any = parsed.value()
    if parsed.is_interval_sweep():
        log = "log" in sweep.tags
        if not sweep.start < sweep.end or (log and sweep.start <= 0):
            raise ConfigError(f"{override}: the range must rise{', from above 0' * log}.")
        return Axis(override.key, low=sweep.start, high=sweep.end, log=log)
    if parsed.is_range_sweep() and (not sweep.step or abs((sweep.stop - sweep.start) / sweep.step) > MOST_RUNS):
        raise ConfigError(f"{override} has over {MOST_RUNS:,} values. To search it, write int(interval(LOW,HIGH)).")
    # Hydra escapes colons and spaces, as in an address, and `Override` would take the backslash for the user's.
    values = tuple(_QUOTED_OR_ESCAPED.sub(r"\1\2", value) for value in parsed.sweep_string_iterator())
    if not values:
        raise ConfigError(f"{override} has no values.")
    return Axis(override.key, values)


def _check(sweep: Sweep) -> None:
    for axis in sweep.axes:
        if axis.key.startswith(("tracking.", "hydra/")):
            raise ConfigError(f"{axis.key} cannot vary in a sweep, whose runs are tracked and launched together.")
        if not axis.values and not sweep.search.trials:
            raise ConfigError(f"{axis.key} is a range to search in. Say how many runs to try, with search.trials=N.")
    if sweep.search.seeds > 1 and not sweep.search.trials:
        raise ConfigError("search.seeds applies to a search, with search.trials. In a grid, write seed=0,1,2.")
    if sweep.search.seeds > 1 and any(axis.key == "seed" for axis in sweep.axes):
        raise ConfigError("search.seeds gives each trial its seeds, so seed cannot be searched too.")
    if (runs := (sweep.search.trials or 0) * sweep.search.seeds) > MOST_RUNS:
        raise ConfigError(f"search.trials and search.seeds make {runs:,} runs, and the limit is {MOST_RUNS:,}.")
    if sweep.search.trials and not sweep.axes:
        raise ConfigError("search.trials needs something to search, such as 'optimizer.lr=log(1e-4,1e-1)'.")
    if sweep.search.trials and sweep.launcher["_target_"] != OUR_LAUNCHER:
        raise ConfigError("search.trials needs hydra/launcher=cores, which can prune runs.")
    if not sweep.search.trials and (runs := math.prod(len(axis.values) for axis in sweep.axes)) > MOST_RUNS:
        raise ConfigError(f"This sweep has {runs:,} runs, and the limit is {MOST_RUNS:,}. Try search.trials=N.")
    if sweep.launcher["_target_"] == OUR_LAUNCHER:
        for name in sweep.launcher.keys() - {"_target_", "cores"}:
            raise ConfigError(f"There is no key hydra.launcher.{name}. Did you mean hydra.launcher.cores?")
        if (cores := sweep.launcher["cores"]) is not None and (type(cores) is not int or cores < 1):
            raise ConfigError(f"hydra.launcher.cores={cores}: should be a whole number of 1 or more.")


def _plain(node: Any, *, resolve: bool = True) -> dict[str, Any]:
    return dict(OmegaConf.to_container(node, resolve=resolve)) if OmegaConf.is_config(node) else node  # type: ignore[arg-type]


def _as_typed(value: Any) -> str:
    """In a YAML file a list holds the choices."""
    if not isinstance(value, list):
        return str(value)
    return ",".join(
        "null" if item is None else str(item).replace(" ", "") if isinstance(item, list) else str(item)
        for item in value
    )
