"""Finds the modules whose calls must stay in order, and refuses a model that keeps a sample's state on itself."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from exptrain.errors import ConfigError
from exptrain.training.speedups.autobatch import intercept
from exptrain.training.state.watch import StateWatch
from exptrain.training.torch_internals import has_module_hooks


@dataclass
class SideEffects:
    modules: dict[str, str] = field(default_factory=dict)
    """By a module's name, the first thing that its calls change."""
    changed: set[str] = field(default_factory=set)
    """All that they change."""


def watch_of(roots: Mapping[str, Any]) -> StateWatch:
    watch = StateWatch(roots, list(roots[""].parameters()), traps=False)
    watch.guesses_scratch = False
    return watch


def find_side_effects(roots: Mapping[str, Any], work: Callable[[Any], Any], samples: Iterable[Any]) -> SideEffects:
    """Takes the samples one at a time, and lays each change at the door of the innermost module that was running."""
    model, found, running = roots[""], SideEffects(), list[nn.Module]()
    names = {module: name for name, module in model.named_modules()}
    hooked = set(filter(has_module_hooks, names))

    def look() -> None:
        if not watch.has_changed():
            return
        module = running[-1] if running else model
        for name, change in watch.changes().items():
            if not (running and module in hooked) and (module is model or change.has_graph):
                raise ConfigError(
                    f"loader.autobatch runs samples side by side, and they would share {name.removesuffix('[…]')}, "
                    "which changes as a sample runs. Keep it in a local variable, or set loader.autobatch=false."
                )
            found.modules.setdefault(names[module], name.removesuffix("[…]"))
            found.changed.add(name)
        watch.accept()
        watch.mark()

    def call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        look()
        running.append(module)
        try:
            output = intercept.plain_call(module)(*args, **kwargs)
            look()
            return output
        finally:
            running.pop()

    first, *others = samples
    work(first)  # It may fill a cache, which is no sample's state.
    with intercept.ModuleCalls(call).handed_over(names):
        watch = watch_of(roots)
        watch.mark()
        for sample in others:
            work(sample)
            look()
    return found
