"""A look at some samples of each part, to check the parts and to fit the scaling of pixels."""

import dataclasses
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from exptrain.data import checks
from exptrain.data.arrays.pixels import Scaled, Scaling, fit_scaling
from exptrain.data.base import RULES, Data, Fitted, Part
from exptrain.system.process import isolated
from exptrain.system.wording import listed

Glimpse = tuple[np.ndarray, np.ndarray]
"""Some inputs, and their targets."""

_MOST_VALUES, _MOST_ROWS, _STRETCHES = 1 << 22, 4096, 16
_MOST_FEATURES = 256
_FEWEST_ROWS, _OTHER_SCALE, _LARGE = 8, 5, 30


def inspected(
    data: Data, fitted: Fitted | None, dtype: torch.dtype, *, built_in_model: bool, same_shape: bool = True
) -> Data:
    """`data` with notes on what is amiss, and with its pixels scaled if a built-in model trains on them."""
    if fitted:
        scaling, notes = fitted.preprocessing.get("pixels"), list[str]()
    elif not same_shape:
        scaling, notes = None, list(_unseen_classes(data))
    else:  # In a process of its own, so that no file stays open and no buffer full.
        scaling, notes = isolated(lambda: _inspect(data, built_in_model), may_take_long=True)
    saved = fitted.preprocessing if fitted else RULES | data.preprocessing | ({"pixels": scaling} if scaling else {})
    data = dataclasses.replace(data, preprocessing=saved, notes=data.notes + notes)
    if not scaling:
        return data
    datasets = {id(part.dataset): Scaled(part.dataset, scaling, dtype) for _, part in data.parts()}
    train, val, test = (Part(datasets[id(part.dataset)], part.rows) for _, part in data.parts())
    return dataclasses.replace(data, train=train, val=val, test=test)


def _inspect(data: Data, built_in_model: bool) -> tuple[Scaling | None, list[str]]:
    notes, scaling = list(_unseen_classes(data)), None
    seen = {name: glimpse(part) for name, part in data.parts() if len(part)}
    inputs, targets = seen["train"]
    # From an image to an image, a model may add its input to its output, so both must keep their scale.
    is_image_to_image = data.task in ("regression", "restoration") and targets.size >= inputs.size > len(inputs)
    is_large = _magnitude(inputs) > _LARGE
    are_counts = inputs.dtype.kind in "iu" or (is_large and not (inputs % 1).any())
    if built_in_model and not is_image_to_image and are_counts:
        scaling = fit_scaling(inputs)
        notes.append(
            f"The inputs are whole numbers from {inputs.min():.0f} to {inputs.max():.0f}. The built-in model gets them "
            f"standardised{', with the channels first' * scaling['channels_last']}."
        )
    elif built_in_model and is_large:
        notes.append(
            f"The inputs reach {np.abs(inputs).max():.4g} and are not scaled. Models learn best from values near 1."
        )
    return scaling, [*notes, *findings(seen)]


def glimpse(part: Part) -> Glimpse:
    """Stretches of neighbouring rows, which are quick to read from disk."""
    values = sum(tensor.numel() for tensor in part.dataset[int(part.rows[0])])
    length = max(min(_MOST_VALUES // values, _MOST_ROWS) // _STRETCHES, 1)
    rows = torch.cat([stretch[:length] for stretch in part.rows.tensor_split(_STRETCHES)])
    inputs, targets = part.dataset.batch(rows)
    return inputs.numpy(), targets.numpy()


def _unseen_classes(data: Data) -> Iterator[str]:
    if data.classes:
        codes = {name: np.asarray(part.held_targets()) for name, part in data.parts()}
        yield from checks.unseen_classes(codes, data.classes)


def findings(seen: dict[str, Glimpse]) -> Iterator[str]:
    inputs, targets = seen["train"]
    if len(inputs) > 1 and (inputs == inputs[0]).all():
        yield "The training samples all have the same input, so a model can learn nothing from it."
    if inputs.ndim == 2 and inputs.shape[1] <= _MOST_FEATURES and targets[0].size == 1:
        copies = [place for place, column in enumerate(inputs.T) if checks.is_copy(column, targets.ravel())]
        if copies:
            yield (
                "These places of an input, from 0, are copies of the target, so the metrics will be too good: "
                f"{listed(copies)}."
            )
    for part, name in checks.HELD_OUT.items():
        for role, ours, theirs in zip(("inputs", "targets"), seen.get(part, ()), seen["train"], strict=False):
            if min(len(ours), len(theirs)) >= _FEWEST_ROWS and (role == "inputs" or ours.dtype.kind == "f"):
                small, large = sorted(sizes := [_magnitude(ours), _magnitude(theirs)])
                if large > _OTHER_SCALE * small > 0:
                    yield (
                        f"In the {name} part, the {role} lie on another scale: they are about {sizes[0]:.3g} in size, "
                        f"against {sizes[1]:.3g} in training. Check the units."
                    )
    yield from checks.repeated_rows(
        {part: _hashes(*seen[part]) if part in seen else np.empty(0) for part in ("train", "val", "test")}
    )


def _magnitude(values: np.ndarray) -> float:
    """The typical size, which neither a heavy tail nor a black background moves."""
    return float(np.median(np.abs(values[values != 0].astype(np.float64)))) if values.any() else 0.0


def _hashes(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.array([zlib.crc32(x.tobytes() + y.tobytes()) for x, y in zip(inputs, targets, strict=True)])
