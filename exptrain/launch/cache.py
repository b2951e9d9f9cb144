"""When a run keeps its samples in memory, and when it is told that it could."""

from exptrain.data.base import Batched
from exptrain.data.loading.cache import fill_cache
from exptrain.training.job import Job
from exptrain.world.memory import shared_zeros


def would_help(job: Job) -> bool:
    reader, is_off = job.readers["train"], job.data.can_cache and not job.settings.data.get("cache")
    return is_off and not isinstance(reader.dataset, Batched) and not reader.drawn_from


def fill_caches(job: Job) -> None:
    for name, part in job.data.parts():
        if len(part) and not isinstance(part.dataset, Batched):
            fill_cache(job.readers[name], part.rows, shared_zeros)
