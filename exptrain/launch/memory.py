"""Refuses a run that cannot fit in the memory that is granted, before it has started a worker."""

from exptrain.errors import ConfigError
from exptrain.strategies.base import Strategy
from exptrain.system.memory import free_memory, held_memory

_GB = 1 << 30
# What a forked process soon has for itself. Like the rest it errs low: a run that could fit is not refused.
_PROCESS_BYTES = 20 << 20


def refuse_if_too_large(strategy: Strategy, ranks: int) -> None:
    """Shared memory counts like any other, since /dev/shm does not limit ours."""
    settings, traits = strategy.job.settings, strategy.job.traits

    def needed(count: int) -> int:
        processes = count * (1 + settings.loader.workers) * _PROCESS_BYTES
        best_weights = traits.model_bytes  # Checkpoints are written from the tensors where they lie.
        return strategy.memory(count) + best_weights + processes

    room = settings.trainer.memory_gb * _GB if settings.trainer.memory_gb else free_memory()
    if needed(ranks) <= room:
        return
    fitting = next((count for count in range(ranks - 1, 0, -1) if needed(count) <= room), 0)
    advice = f"strategy.workers={fitting} would fit." if fitting else "Lower trainer.batch_size, or the model's size."
    raise ConfigError(
        f"With {ranks} worker{'s' * (ranks > 1)} this run needs about {(held_memory() + needed(ranks)) / _GB:.2f} GB "
        f"in all. That is {needed(ranks) / _GB:.2f} GB more than torch, the model and the data have taken, and "
        f"{room / _GB:.2f} GB are free. {advice} If there is more, say so with trainer.memory_gb."
    )
