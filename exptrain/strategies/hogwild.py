"""`hogwild`: of each epoch's batches, every rank takes its own shard and steps the shared weights."""

from torch import Tensor

from exptrain.strategies.lock_free import LockFree


class Hogwild(LockFree):
    compiles_step = True

    across_hosts = "local_sgd"

    def begin_epoch(self, order: Tensor, epoch: int, done: int) -> None:
        world = self.worker.world
        self._next = done + world.rank
        shard = range(self._next, self.steps_per_epoch, world.size)
        self._batches = self.worker.training_batches(epoch, (self.job.batch_rows(order, index) for index in shard))

    def turn(self, epoch: int, done: int) -> int:
        reached = done
        while self._next < self.steps_per_epoch:
            reached = self._train(epoch)
            if self.wants_to_sync(reached - done):
                break
        # Slower ranks catch up, so that what is done is the start of the epoch and one number says where we are.
        reached = max(self.worker.world.all_gather(reached))
        while self._next < reached:
            self._train(epoch)
        return reached

    def _train(self, epoch: int) -> int:
        batch, index, gradients = next(self._batches), self._next, self.worker.gradients
        step, count, applied = epoch * self.steps_per_epoch + index, batch.rows.numel(), self.steps_applied()
        weight = gradients.backward(batch, whole=count, step=step)
        self.apply_step(step, gradients.correction(weight, count), applied)
        self._next += self.worker.world.size
        return index + 1
