"""Hydra's loader, made to parse and merge the same files only once: a sweep composes them again for every run.

Results are kept pickled, since Hydra changes what it is handed, and unpickling is quicker than a deep copy.
"""

import copy
import pickle
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Self, TypeVar

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

T = TypeVar("T")

_MOST_KEPT = 1000
_kept: dict[Hashable, bytes] = {}


class Loader(ConfigLoaderImpl):
    def __init__(self, search_path: ConfigSearchPath) -> None:
        super().__init__(search_path)
        self.repository = _Repository(search_path)

    def _compose_config_from_defaults_list(self, defaults: list[ResultDefault], repo: Any) -> DictConfig:
        merge = super()._compose_config_from_defaults_list
        files = tuple(repo.delegate.identity(default.config_path) for default in defaults)
        places = tuple((default.package, default.primary) for default in defaults)
        merged = _once((files, places) if all(files) else None, lambda: merge(defaults, repo))
        OmegaConf.clear_cache(merged)  # Merging resolves `${now:…}`, and remembers the time.
        return merged


class _Repository(ConfigRepository):
    def identity(self, config_path: str) -> Hashable:
        """Changes when the config does. None where we cannot tell, as for one that a program has registered."""
        source = self._find_object_source(config_path, ObjectType.CONFIG)
        if source and source.scheme() == "file":
            text = Path(source.path, source._normalize_file_name(config_path)).read_bytes()
            return source.provider, source.path, config_path, text
        is_hydras_own = source and (
            source.provider == "hydra" or config_path in ("hydra/config", "hydra/sweeper/basic")
        )
        return config_path if is_hydras_own else None

    def load_config(self, config_path: str) -> ConfigResult | None:
        load = super().load_config
        return _once(self.identity(config_path), lambda: load(config_path))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Hydra copies it only to give it other sources. A deep copy would take in all of its `ConfigStore`."""
        return copy.copy(self)


def _once(key: Hashable, make: Callable[[], T]) -> T:
    if key is None:
        return make()
    if key in _kept:
        return pickle.loads(_kept[key])  # type: ignore[no-any-return]
    if len(_kept) >= _MOST_KEPT:
        _kept.clear()
    made = make()
    _kept[key] = pickle.dumps(made)
    return made
