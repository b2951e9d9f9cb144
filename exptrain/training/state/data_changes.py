"""What a hook changes in the user's data sets, as a curriculum does. Each rank has its own copy of them."""

from typing import Any

from exptrain.data.loading.generators import attributes
from exptrain.errors import TrainingError
from exptrain.training import storable
from exptrain.training.state.objects import Address, ObjectWatch
from exptrain.training.worker import Worker


class DataChanges:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._new = worker, dict[Address, Any]()
        self.so_far: dict[Address, Any] = {}
        """For the checkpoint."""
        parts = worker.job.data.parts() if any(worker.job.hooks.values()) else ()
        held = ((name, value) for name, part in parts for value in attributes(part.dataset))
        data_sets = [(name, value) for name, value in held if hasattr(value, "__dict__") and hasattr(value, "__len__")]
        self._roots = {f"data.{name}[{number}]": value for number, (name, value) in enumerate(data_sets)}

    def watch(self) -> ObjectWatch:
        return ObjectWatch(self._roots)

    def note_changes(self, watch: ObjectWatch) -> None:
        """On rank 0, with the `watch` from before the hook."""
        settings = self._worker.job.settings
        for name in watch.changed():
            value = watch.places[name].get()
            if settings.loader.workers or settings.data.get("cache"):
                raise TrainingError(
                    f"a hook changed {name}, which loader processes and data.cache would not see. "
                    "Set loader.workers=0 and leave out data.cache"
                )
            if storable.is_data(value):
                self._new[watch.address_of(name)] = value
            elif self._worker.world.size > 1:
                raise TrainingError(
                    f"a hook changed {name} to a {type(value).__name__}, which cannot be copied to the other workers. "
                    "Have it set a number that the data set reads, or use strategy=single"
                )
            else:
                self._worker.note(f"A hook changes {name}, which a checkpoint cannot hold.")

    def share(self) -> None:
        """All ranks call it together."""
        new, self._new, world = self._new, {}, self._worker.world
        if world.any(bool(new)):
            self.apply(storable.from_bytes(world.broadcast(storable.to_bytes(new))))

    def apply(self, changes: dict[Address, Any]) -> None:
        watch = self.watch()
        for address, value in changes.items():
            if place := watch.place_at(address):
                place.set(value)
        self.so_far |= changes
