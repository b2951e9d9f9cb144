"""`trainer.eval_samples`: smaller validation and test parts."""

import dataclasses

import torch

from exptrain import seeds
from exptrain.data.base import Data, Part


def with_eval_samples(data: Data, most: int | None) -> Data:
    """`data` with at most so many samples to validate and to test on, and notes that say so."""
    if most is None or max(len(data.val), len(data.test)) <= most:
        return data
    named = (("validation", data.val), ("test", data.test))
    counts = [f"{most:,} of the {len(part):,} {name} samples" for name, part in named if len(part) > most]
    notes, baselines = [f"trainer.eval_samples: the metrics are those of {' and '.join(counts)}."], data.baselines
    if baselines and len(data.test or data.val) > most:
        notes.append(f"No baseline is shown ({', '.join(baselines)}), since it would be that of the whole test part.")
        baselines = {}
    val, test = _thinned(data.val, most), _thinned(data.test, most)
    return dataclasses.replace(data, val=val, test=test, baselines=baselines, notes=[*data.notes, *notes])


def _thinned(part: Part, count: int) -> Part:
    """A row from each of `count` equal stretches. A fixed stride could meet only one class, or one hour of the day."""
    if len(part) <= count:
        return part
    bounds = torch.arange(count + 1) * len(part) // count
    offsets = torch.randint(1 << 62, (count,), generator=seeds.generator("eval_samples")) % bounds.diff()
    return Part(part.dataset, part.rows[bounds[:-1] + offsets])
