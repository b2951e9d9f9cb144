"""The only module that uses Hydra's private names. Each is looked up when it is used."""

import argparse
import contextlib
import copy
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Self

from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.hydra_config import HydraConfig
from hydra.core.object_type import ObjectType
from omegaconf import DictConfig, OmegaConf

from exptrain.config.limits import DEEPEST, budget, check_yaml

_MOST_CACHED = 1000
_VALUES_PER_LOAD = 2  # It takes as long as building this many.
_cache: dict[Hashable, bytes] = {}


def config_loader(packaged: Path, users_folders: Sequence[Path]) -> ConfigLoader:
    """Hydra's public `initialize` will not do: it sets global state, and puts our files before the user's."""
    search_path = _private("utils:create_config_search_path")(f"file://{packaged}")
    for folder in users_folders:
        search_path.prepend("user", f"file://{folder}", SearchPathQuery("main"))
    plain = _private("config_loader_impl:ConfigLoaderImpl")
    try:
        return _caching_loader(plain, search_path)
    except (ImportError, AttributeError):  # Without the cache, a sweep only takes longer to plan.
        return plain(search_path)


def application(loader: ConfigLoader) -> Any:
    """The object behind Hydra's flags, such as `--info`. Its launchers need it too."""
    return _private("hydra:Hydra")("exptrain", loader)


@contextlib.contextmanager
def config_restored() -> Iterator[HydraConfig]:
    """Hydra keeps one config for the process, which may be that of a Hydra application that called us."""
    holder = HydraConfig.instance()
    callers = holder.cfg
    try:
        yield holder
    finally:
        holder.cfg = callers


def argument_parser() -> argparse.ArgumentParser:
    return _private("utils:get_args_parser")()


def callbacks(config: DictConfig | None) -> Any:
    return _private("callbacks:Callbacks")(config)


def content_of(loader: Any, config_path: str) -> Any:
    """The values that one file sets, or None for a file that lies on `hydra.searchpath`."""
    found = loader.repository.load_config(config_path)
    return found and OmegaConf.to_container(found.config)


def defaults_loop(error: BaseException) -> list[str]:
    """The configs that include each other, if that is how Hydra ran out of stack. The first is also the last."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    paths = [frame.f_locals.get("path") for frame in frames if frame.f_code.co_name == "_create_defaults_tree_impl"]
    for start, path in enumerate(paths if len(paths) > DEEPEST else ()):
        if path in paths[start + 1 :]:
            return [str(each) for each in paths[start : paths.index(path, start + 1) + 1]]
    return []


def few_loads() -> contextlib.AbstractContextManager[None]:
    """Refuses defaults lists that multiply, as when each file includes the next one twice."""
    try:
        files = _private("config_repository:CachingConfigRepository")
    except (ImportError, AttributeError):
        return contextlib.nullcontext()
    return budget(files, "load_config", lambda *_, **__: _VALUES_PER_LOAD, "the defaults lists include too many files")


def _private(name: str) -> Any:
    return resolve_name(f"hydra._internal.{name}")


def _caching_loader(plain: Any, search_path: Any) -> ConfigLoader:
    """Parses and merges the same files only once, since a sweep composes them again for every run."""
    find_source = _private("config_repository:ConfigRepository._find_object_source")
    file_name = resolve_name("hydra.plugins.config_source:ConfigSource._normalize_file_name")
    merge = plain._compose_config_from_defaults_list

    class Repository(_private("config_repository:ConfigRepository")):  # type: ignore[misc]
        def cache_key(self, path: str) -> Hashable:
            """Changes when the config does. None where we cannot tell, as for one that a program has registered."""
            source = find_source(self, path, ObjectType.CONFIG)
            if source and source.scheme() == "file":
                return source.provider, source.path, path, Path(source.path, file_name(path)).read_bytes()
            is_hydras_own = source and (source.provider == "hydra" or path in ("hydra/config", "hydra/sweeper/basic"))
            return path if is_hydras_own else None

        def load_config(self, config_path: str) -> Any:
            return _cached(self.cache_key(config_path), lambda: self.load_checked(config_path))

        def load_checked(self, path: str) -> Any:
            source = find_source(self, path, ObjectType.CONFIG)
            if source and source.scheme() == "file" and source.provider != "main":  # Ours need no check.
                check_yaml(Path(source.path, file_name(path)))
            return super().load_config(path)

        def __deepcopy__(self, memo: dict[int, Any]) -> Self:
            """Hydra copies it only to give it other sources. A deep copy would take in all of its `ConfigStore`."""
            return copy.copy(self)

    class CachingLoader(plain):
        def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
            cache_key = getattr(getattr(repo, "delegate", None), "cache_key", lambda _: None)
            files = tuple(cache_key(default.config_path) for default in defaults)
            places = tuple((default.package, default.primary) for default in defaults)
            merged = _cached((files, places) if all(files) else None, lambda: merge(self, defaults, repo))
            OmegaConf.clear_cache(merged)  # Merging resolves `${now:…}`, and remembers the time.
            return merged

    loader = CachingLoader(search_path)
    loader.repository = Repository(search_path)
    return loader


def _cached(key: Hashable, make: Callable[[], Any]) -> Any:
    """Keeps a pickle, since Hydra changes what it is handed, and unpickling is quicker than a deep copy."""
    if key is None:
        return make()
    if key not in _cache:
        if len(_cache) >= _MOST_CACHED:
            _cache.clear()
        _cache[key] = pickle.dumps(make())
    return pickle.loads(_cache[key])
