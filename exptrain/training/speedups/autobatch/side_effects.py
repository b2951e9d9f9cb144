"""Finds the modules whose calls must stay in order, and refuses a model that keeps a sample's state on itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from torch import nn

from exptrain.data.loading.generators import generators_of
from exptrain.errors import ConfigError
from exptrain.training.speedups.autobatch import intercept
from exptrain.training.state.watch import StateWatch
from exptrain.training.torch_internals import has_module_hooks

_KEPT_FOR_EACH_SAMPLE = ("torch", "numpy", "random")


@dataclass
class SideEffects:
    modules: dict[str, str] = field(default_factory=dict)
    """By a module's name, the first thing that its calls change."""
    changed: set[str] = field(default_factory=set)
    """All that they change."""
    obstacle: str | None = None
    """Why keeping those modules' calls in order is not enough."""


def watch_of(roots: Mapping[str, Any]) -> StateWatch:
    watch = StateWatch(roots, list(roots[""].parameters()), traps=False)
    watch.guesses_scratch = False
    return watch


def find_side_effects(
    roots: Mapping[str, Any], work: Callable[[Any], Any], samples: Callable[[], list[Any]]
) -> SideEffects:
    """Takes the samples one at a time. It changes the model, so it belongs in a throwaway process."""
    first, *others = samples()
    work(first)  # It may fill a cache, which is no sample's state.
    survey = _Survey(roots)
    survey.find_changes(work, others)
    if survey.found.changed and not survey.found.obstacle:
        survey.find_readers(work, samples())
    return survey.found


class _Survey:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.found, self._roots, self._model = SideEffects(), roots, roots[""]
        self._names = {module: name for name, module in self._model.named_modules()}
        self._in_order = set(filter(has_module_hooks, self._names))
        self._running: list[nn.Module] = []

    def find_changes(self, work: Callable[[Any], Any], samples: list[Any]) -> None:
        """A change counts as that of the innermost module that was running."""
        generators = [one for name, one in generators_of(self._model).items() if name not in _KEPT_FOR_EACH_SAMPLE]
        states, flags = [generator.state() for generator in generators], self._flags()

        def look() -> None:
            if self._flags() != flags:
                self.found.obstacle = "the model freezes a weight, or changes a module's mode, as it runs"
            elif watch.has_changed():
                for name, change in watch.changes().items():
                    self._note(name, is_of_sample=change.has_graph)
                watch.accept()
                watch.mark()

        with self._following_calls(look):
            watch = watch_of(self._roots)
            watch.mark()
            for sample in samples:
                work(sample)
                look()
        if states != [generator.state() for generator in generators]:
            self.found.obstacle = "the model draws from a random generator of its own"

    def find_readers(self, work: Callable[[Any], Any], samples: list[Any]) -> None:
        """Code outside those modules would read their state before the earlier samples have changed it."""
        modules, places = dict(self._model.named_modules()), dict[tuple[int, str], str]()
        in_order = self._in_order | {modules[name] for name in self.found.modules}
        for name in sorted(self.found.changed):
            steps = name.partition("[")[0].split(".")
            depth = max(depth for depth in range(len(steps)) if ".".join(steps[:depth]) in modules)
            owner = modules[".".join(steps[:depth])]
            places[id(owner), steps[depth]] = ".".join(steps[: depth + 1])
            if not any(owner in module.modules() for module in in_order):
                self.found.obstacle = f"a module changes {name.removesuffix('[…]')}, which is not its own"
                return

        def get(module: nn.Module, key: str) -> Any:
            if (shown := places.get((id(module), key))) and in_order.isdisjoint(self._running):
                self.found.obstacle = f"{shown} is read outside the module that changes it"
            return object.__getattribute__(module, key)

        with self._following_calls(lambda: None), mock.patch.object(nn.Module, "__getattribute__", get):
            for sample in samples:
                work(sample)

    def _note(self, name: str, *, is_of_sample: bool) -> None:
        module, shown = self._running[-1] if self._running else self._model, name.removesuffix("[…]")
        if not (self._running and module in self._in_order) and (module is self._model or is_of_sample):
            raise ConfigError(
                f"loader.autobatch runs samples side by side, and they would share {shown}, which changes as a "
                "sample runs. Keep it in a local variable, or set loader.autobatch=false."
            )
        self.found.modules.setdefault(self._names[module], shown)
        self.found.changed.add(name)

    def _flags(self) -> list[bool]:
        return [*(one.requires_grad for one in self._model.parameters()), *(one.training for one in self._names)]

    def _following_calls(self, look: Callable[[], None]) -> Any:
        def call(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            look()
            self._running.append(module)
            try:
                output = intercept.plain_call(module)(*args, **kwargs)
                look()
                return output
            finally:
                self._running.pop()

        return intercept.ModuleCalls(call).handed_over(self._names)
