"""The recorded calls, and the order in which they are made."""

import heapq
import itertools
from collections.abc import Hashable, Iterator

from exptrain.training.speedups.autobatch.pending import Value
from exptrain.training.speedups.autobatch.plans import Plan


class Call:
    __slots__ = ("consumers", "height", "inputs", "missing", "module", "plan", "results")

    def __init__(self, plan: Plan, inputs: list[Value], module: str | None) -> None:
        self.plan, self.inputs = plan, inputs
        self.module = module
        """The name of the module that is called, or in which the operation stands."""
        self.results: list[Value] = []
        for kind in plan.results:
            self.results.append(Value(kind, self))
        self.consumers: list[Call] = []
        self.missing = 0
        self.height = 0
        """The longest chain of calls that waits for this one."""


def in_groups(calls: list[Call]) -> Iterator[list[Call]]:
    """Groups of like calls whose inputs are there, if each is made before the next is asked for.

    The call with the longest chain behind it goes first, and takes all like ones along. So the last calls of a short
    sample, such as its classifier, wait for those of the long ones.
    """
    for call in reversed(calls):
        for value in call.inputs:
            if (source := value.call) is not None:
                call.missing += 1
                source.consumers.append(call)
                if source.height <= call.height:
                    source.height = call.height + 1
    ready: dict[Hashable, list[Call]] = {}
    heights: dict[Hashable, int] = {}
    queue: list[tuple[int, int, Hashable, list[Call]]] = []
    numbers = itertools.count()

    def add(call: Call) -> None:
        key = call.plan.group
        if (group := ready.get(key)) is None:
            group = ready[key] = []
        if not group or call.height > heights[key]:
            heights[key] = call.height
            heapq.heappush(queue, (-call.height, next(numbers), key, group))
        group.append(call)

    for call in calls:
        if not call.missing:
            add(call)
    calls.clear()  # Without gradients, a result is then freed once it has been used.
    while queue:
        *_, key, group = heapq.heappop(queue)
        if ready.get(key) is not group:
            continue
        del ready[key]
        yield group
        for call in group:
            for value in call.results:
                value.call = None
            for consumer in reversed(call.consumers):
                consumer.missing -= 1
                if not consumer.missing:
                    add(consumer)
            call.results, call.consumers = [], []  # They point back here, and a circle would keep the tensors alive.
        group.clear()
