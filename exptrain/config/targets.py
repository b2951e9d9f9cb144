"""Builds what a `_target_` names, with errors that name the key."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import sys
import traceback
import typing
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from pydantic import ConfigDict, TypeAdapter, ValidationError

from exptrain.config.settings import SPECIAL_KEYS, Settings, Spec, explain_value
from exptrain.config.texts import escaped
from exptrain.errors import ConfigError, ExptrainError, suggest
from exptrain.system.failure import ChildFailed, describe
from exptrain.system.process import trains_in_calling_process

FROM_DATA = "from_data"
FROM_PYTHON = "from_python"
"""Stands in a config for a function that was passed to `exptrain.train`."""

_CONVERSIONS = ("none", "partial", "object", "all")
_passed: dict[str, Any] = {}


def build(spec: Spec, key: str, **offered: Any) -> Any:
    """Calls the target with the spec's arguments, and with those of `offered` that it asks for by name."""
    call = bind(spec, key, **offered)
    if spec.get("_partial_"):
        return call
    for name, parameter in parameters_of(call.func).items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in call.keywords and not call.args:
            raise ConfigError(f"{spec['_target_']} needs {name}. Add {key}.{name}=… to the command.")
    with blamed_on(f"{key} ({spec['_target_']})"):
        return call()


def bind(spec: Spec, key: str, **offered: Any) -> functools.partial[Any]:
    """The target with its arguments checked, and built unless it lists them in `unbuilt_arguments`."""
    if not isinstance(spec.get("_target_"), str):
        raise ConfigError(f"{key}._target_ must name a class or function, such as mine.Net.")
    target = locate(spec["_target_"], f"{key}._target_")
    parameters = parameters_of(target)
    takes_anything = not parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if spec.get("_convert_", "all") not in _CONVERSIONS:
        raise ConfigError(f"{key}._convert_={spec['_convert_']}: should be one of {', '.join(_CONVERSIONS)}.")
    for name in (name for name in ("_partial_", "_recursive_") if not isinstance(spec.get(name, True), bool)):
        raise ConfigError(f"{key}.{name}={spec[name]}: should be true or false.")
    arguments = {name: value for name, value in offered.items() if name in parameters}
    for name, value in spec.items():
        if name in SPECIAL_KEYS:
            continue
        if name not in parameters and not takes_anything:
            hint = suggest(name, parameters.keys() - offered.keys() - {"params", "optimizer"})
            raise ConfigError(f"{key}.{name}: {spec['_target_']} takes no such argument. {hint}")
        is_unbuilt = name in getattr(target, "unbuilt_arguments", ())
        arguments[name] = value if is_unbuilt else _argument(value, f"{key}.{name}", spec)
        if spec["_target_"].startswith("exptrain."):
            arguments[name] = _as_annotated(target, name, arguments[name], f"{key}.{name}")
    if not isinstance(positional := spec.get("_args_", []), list):
        raise ConfigError(f"{key}._args_={positional}: should be a list, such as [{positional}].")
    built = (_argument(value, f"{key}._args_.{index}", spec) for index, value in enumerate(positional))
    return functools.partial(target, *built, **arguments)


def callable_of(value: str | Spec, key: str) -> Callable[..., Any]:
    """For a function, binds the config's arguments to it. For a class, builds an instance with them."""
    if value == FROM_PYTHON:
        return callables_of([value], key)[0]
    if isinstance(value, str) and not inspect.isclass(found := locate(value, key)):
        return found
    spec = {"_target_": value} if isinstance(value, str) else value
    bound = bind(spec, key)
    return build(spec, key) if inspect.isclass(bound.func) else bound  # type: ignore[no-any-return]


def strategy_declares(settings: Settings, name: str, default: bool = False) -> bool:
    """Reads an attribute of the strategy's class, such as `crosses_hosts`. This imports torch."""
    return getattr(bind({"_target_": settings.strategy.spec.get("_target_")}, "strategy").func, name, default)


def callables_of(values: list[str | Spec], key: str) -> list[Callable[..., Any]]:
    found: list[Any]
    if values != [FROM_PYTHON]:
        found = [callable_of(value, key) for value in values]
    elif key in _passed:
        passed: Any = _passed[key] if isinstance(_passed[key], list | tuple) else [_passed[key]]
        found = [one() if inspect.isclass(one) else one for one in passed]
    else:
        raise ConfigError(f"This run got {key} from Python, so no command can call it again.")
    for one in (one for one in found if not callable(one)):
        raise ConfigError(f"{key} needs a function, or a class with __call__, but got a {type(one).__name__}.")
    return found


def functions_in(given: dict[str, Any]) -> dict[str, Any]:
    """Of the objects that were passed to `exptrain.train`, the functions, by the key that each stands for."""
    named = {"task.step": given.get("step"), "loader.collate_fn": given.get("collate_fn")}
    named |= {f"hooks.{key}": hooks for key, hooks in given.get("hooks", {}).items()}
    return {key: function for key, function in named.items() if function is not None}


def take_from_python(given: dict[str, Any]) -> None:
    _passed.clear()
    _passed.update(functions_in(given))


def check(spec: Any, key: str) -> None:
    """Raises what `bind` would, but builds nothing."""
    if isinstance(spec, list):
        for index, item in enumerate(spec):
            check(item, f"{key}.{index}")
    if not isinstance(spec, dict):
        return
    later = [name for name, value in spec.items() if "_target_" in str(value) or value == FROM_DATA]
    for name in later if spec.get("_recursive_", True) else ():
        check(spec[name], f"{key}.{name}")
    if spec.get("_target_") is not None:
        bind({name: value for name, value in spec.items() if name not in later}, key)


def locate(path: str, key: str) -> Callable[..., Any]:
    """The class or function at a dotted path. Modules in the working directory count."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    found: Any = None
    parts = path.split(".")
    if not all(part.isidentifier() for part in parts):
        raise ConfigError(f"{key}={path} is not a dotted name. For the class Net in mine.py, write mine.Net.")
    for depth, part in enumerate(parts):
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        name = ".".join(parts[: depth + 1])
        with blamed_on(f"{key}: importing {name}"):
            try:
                found = importlib.import_module(name)
            except ModuleNotFoundError as error:
                if error.name != name:
                    raise
                raise ConfigError(f"{key}={path}: {_absent(found, part)}") from None
    if not callable(found):
        raise ConfigError(f"{key}={path} is not a class or function.")
    return found  # type: ignore[no-any-return]


@contextlib.contextmanager
def blamed_on(what: str, *, quiet: bool = False) -> Iterator[None]:
    """Turns what the user's code raises before training into a config error about `what`."""
    try:
        yield
    except (ExptrainError, ChildFailed):
        raise
    except Exception as error:
        details = "" if quiet else traceback.format_exc()
        if not trains_in_calling_process():  # There it would go to the user's screen, with no secret hidden.
            print(details, end="", file=sys.stderr)
            details = ""
        raise ConfigError(f"{what} failed with {describe(error)}", details) from error


def _absent(owner: Any, name: str) -> str:
    if owner is None:
        nearby = [module.name for module in pkgutil.iter_modules([str(Path.cwd())])]
        return f"there is no module {name}, installed or in {Path.cwd()}. {suggest(name, nearby)}"
    public = [member for member in dir(owner) if not member.startswith("_")]
    return f"{owner.__name__} has no {name}. {suggest(name, public)}"


def _argument(value: Any, key: str, spec: Spec) -> Any:
    """Dicts and lists are plain, unless the spec asks for Hydra's own, or leaves the building to its target."""
    if not isinstance(value, dict | list):
        return value
    is_recursive = spec.get("_recursive_", True)
    conversion = spec.get("_convert_", None if is_recursive else "none")
    handed_down = {"_convert_": conversion} if conversion else {}
    is_object = is_recursive and isinstance(value, dict) and "_target_" in value
    built = _built(value, key, handed_down) if is_recursive else value
    if conversion != "none" or is_object or spec["_target_"].startswith("exptrain."):
        return built
    return OmegaConf.create(escaped(built), flags={"allow_objects": True})


def _built(value: Any, key: str, handed_down: Spec) -> Any:
    if isinstance(value, dict):
        if "_target_" in value:
            return build(handed_down | value, key)
        return {name: _built(item, f"{key}.{name}", handed_down) for name, item in value.items()}
    if isinstance(value, list):
        return [_built(item, f"{key}.{index}", handed_down) for index, item in enumerate(value)]
    return value


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(target).parameters)
    except ValueError:  # Some functions written in C have no signature.
        return {}


def _as_annotated(target: Callable[..., Any], name: str, value: Any, key: str) -> Any:
    """Our own readers, models and strategies state their ranges in their annotations."""
    function = target.__init__ if inspect.isclass(target) else target
    annotation = typing.get_type_hints(function, include_extras=True).get(name, Any)
    lenient = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        return TypeAdapter(annotation, config=lenient).validate_python(value)
    except ValidationError as error:
        raise ConfigError(explain_value(key, error.errors()[0] | {"input": value})) from None
