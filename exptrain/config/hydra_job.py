"""What Hydra does around a job: it sets the environment, `HydraConfig` and logging, and calls the callbacks."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.core.utils import JobReturn, JobStatus, configure_log, env_override, setup_globals
from omegaconf import DictConfig, OmegaConf

from exptrain.config import hydra_internals, targets
from exptrain.config.groups import PRIMARY
from exptrain.config.links import Links, variables_in
from exptrain.config.resolved import Config, with_places
from exptrain.config.settings import Settings
from exptrain.config.texts import escaped
from exptrain.config.variables import without
from exptrain.errors import ConfigError

_TO_STDOUT = {
    "version": 1,
    "handlers": {"console": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}},
    "root": {"level": "INFO", "handlers": ["console"]},
    "disable_existing_loggers": False,
}
_sweeps_callbacks: ContextVar[tuple[Any, Any]] = ContextVar("callbacks", default=(None, None))
"""With their config. A sweep's runs call the objects that were told of its start."""


class HydraJob:
    """`places` are the folders' paths, and `facts` the `launch_facts` that were stored.

    The callbacks get the variables of the `links` with the config.
    """

    def __init__(
        self, config: Config, places: dict[str, str], facts: dict[str, Any], links: Links | None = None
    ) -> None:
        self._config, self._places, self._facts, self._links = config, places, facts, links or {}
        self._section = config.settings.hydra

    @functools.cached_property
    def hydra(self) -> DictConfig:
        """`HydraConfig.get()` reads this. It is built on demand, since that takes longer than a small epoch."""
        section = escaped(self._section.model_dump(exclude_none=True))
        places = OmegaConf.create()
        for key, path in self._places.items():
            OmegaConf.update(places, key, escaped(path))
        node: Any = OmegaConf.merge(HydraConf(output_subdir=None), escaped(self._facts), section, places)
        OmegaConf.set_readonly(node, True)
        return node  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def surroundings(self) -> Iterator[None]:
        """A Hydra application that calls us keeps its own `HydraConfig`."""
        with hydra_internals.config_restored() as holder, environment_of(self._config.settings):
            if holder.cfg is None or self._facts.get("mode") == "MULTIRUN":
                holder.cfg = self  # type: ignore[assignment]
            yield

    def run(self, train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        for name in (name for name in self._section.job.env_copy if name not in os.environ):
            raise ConfigError(f"hydra.job.env_copy names {name}, which is not set. Export it.")
        with self.surroundings():
            set_up_logging(self._config.settings)
            if self._section.output_subdir:
                self._save(Path(self._places["runtime.output_dir"], self._section.output_subdir))
            return self._with_callbacks(train) if self._section.callbacks else train()

    @contextlib.contextmanager
    def multirun(self) -> Iterator[None]:
        """Around all the runs of a sweep."""
        if not self._section.callbacks:
            yield
            return
        with self.surroundings():
            set_up_logging(self._config.settings)
            callbacks, config = self._callbacks(), self._whole()
            callbacks.on_multirun_start(config=config, config_name=PRIMARY)
        before = _sweeps_callbacks.set((self._section.callbacks, callbacks))
        try:
            yield
        finally:
            _sweeps_callbacks.reset(before)
            with self.surroundings():
                callbacks.on_multirun_end(config=config, config_name=PRIMARY)

    def _with_callbacks(self, train: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        callbacks, config, is_alone = self._callbacks(), self._whole(), self._facts.get("mode") != "MULTIRUN"
        directory = self._places["runtime.output_dir" if self._section.job.chdir else "runtime.cwd"]
        ended = JobReturn(
            overrides=self._facts.get("overrides", {}).get("task", []),
            cfg=self._job_config(),
            hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
            working_dir=directory,
            task_name=self._facts.get("job", {}).get("name"),
        )
        if is_alone:
            callbacks.on_run_start(config=config, config_name=PRIMARY)
        with contextlib.chdir(directory):
            callbacks.on_job_start(config=config, task_function=train)
        try:
            summary = train()
            ended.return_value, ended.status = summary, JobStatus.COMPLETED
            return summary
        except BaseException as error:
            ended.return_value, ended.status = error, JobStatus.FAILED
            raise
        finally:
            with contextlib.chdir(directory):
                callbacks.on_job_end(config=config, job_return=ended)
            if is_alone:
                callbacks.on_run_end(config=config, config_name=PRIMARY, job_return=ended)

    def _callbacks(self) -> Any:
        specs, callbacks = _sweeps_callbacks.get()
        if specs == self._section.callbacks:
            return callbacks
        sys.path.append(self._places["runtime.cwd"])
        callbacks = hydra_internals.callbacks(None)
        callbacks.callbacks = [
            targets.build(spec, f"hydra.callbacks.{name}") for name, spec in self._section.callbacks.items() if spec
        ]
        return callbacks

    def _job_config(self) -> DictConfig:
        setup_globals()
        values = variables_in(self._links) | without(self._config.stored, ["hydra"])
        return OmegaConf.create(with_places(values, escaped(self._places)))  # type: ignore[no-any-return]

    def _whole(self) -> DictConfig:
        whole = self._job_config()
        whole.hydra = self.hydra
        return whole

    def _save(self, folder: Path) -> None:
        if folder.resolve() == Path(self._places["runtime.output_dir"]).resolve():
            raise ConfigError(
                "hydra.output_subdir would overwrite the run's config.yaml. Name a folder, such as .hydra."
            )
        stored_node = OmegaConf.merge(self.hydra, self._config.stored["hydra"])  # Without the environment's values.
        files = {"config": self._job_config(), "hydra": {"hydra": stored_node}, "overrides": self.hydra.overrides.task}
        with targets.blamed_on(f"Writing to hydra.output_subdir={self._section.output_subdir}", quiet=True):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (folder / f"{name}.yaml").write_text(OmegaConf.to_yaml(content))


def environment_of(settings: Settings) -> contextlib.AbstractContextManager[None]:
    return env_override(settings.hydra.job.env_set)  # type: ignore[no-any-return]


def set_up_logging(settings: Settings) -> None:
    """Call it again where the output was redirected. Python's logging is left alone unless the config speaks of it."""
    section = settings.hydra
    if (layout := section.job_logging or section.hydra_logging) or section.verbose:
        with targets.blamed_on("Setting up hydra.job_logging", quiet=True):
            arguments: Any = OmegaConf.create(escaped({"layout": layout or _TO_STDOUT, "verbose": section.verbose}))
            configure_log(arguments.layout, arguments.verbose)


def enter_working_directory(settings: Settings, places: dict[str, str]) -> None:
    """Where the user's code runs. Its modules are found where the run was started, and else here."""
    sys.path.append(str(Path.cwd()))
    os.chdir(places["runtime.cwd"])
    if settings.hydra.job.chdir:
        sys.path.insert(0, str(Path.cwd()))
        os.chdir(places["runtime.output_dir"])
