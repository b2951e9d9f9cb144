"""Predicting from arrays: what the model is called with, and its predictions as a table or as arrays."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from exptrain.data import prediction_table
from exptrain.data.arrays.pixels import scaled
from exptrain.data.base import Fitted
from exptrain.data.queries import Queries
from exptrain.errors import ConfigError
from exptrain.system.files import replacing, write_atomically

BATCH_SIZE = 64
_HDF5 = (".h5", ".hdf5")
OUTPUT_SUFFIXES = (*prediction_table.SUFFIXES, ".npy", ".npz", ".pt", *_HDF5)
_MOST_COLUMNS = 16_000


def input_record(shape: Sequence[int] | None, is_float: bool, *, is_fixed: bool = True) -> dict[str, Any]:
    """What a run saves of its inputs. `input_shape` is None where the model may take others than the example's."""
    example = None if shape is None else list(shape)
    return {"input_shape": example if is_fixed else None, "example_shape": example, "float_inputs": is_float}


def queries(
    batches: Iterable[np.ndarray],
    output: Path,
    fitted: Fitted,
    *,
    collate: bool,
    names: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> Queries:
    """`names` tell the samples apart; without them, their row numbers do."""
    prediction_table.check_output(output, OUTPUT_SUFFIXES)
    shape = fitted.preprocessing.get("input_shape")

    def inputs() -> Iterator[tuple[Tensor, int | None]]:
        for batch in batches:
            tensor = torch.from_numpy(np.array(batch if shape is None else batch.reshape(len(batch), *shape)))
            if scaling := fitted.preprocessing.get("pixels"):
                tensor = scaled(tensor, scaling, torch.float64)
            if fitted.preprocessing.get("float_inputs") and not tensor.is_floating_point():
                tensor = tensor.double()
            yield from [(tensor, len(tensor))] if collate else ((sample, None) for sample in tensor)

    return counted_queries(inputs(), output, fitted, names, notes)


def counted_queries(
    counted: Iterable[tuple[Any, int | None]],
    output: Path,
    fitted: Fitted,
    names: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> Queries:
    """`counted` holds each batch with its number of samples, or each single sample with None."""
    counts = []

    def inputs() -> Iterator[Any]:
        for batch, count in counted:
            counts.append(count)
            yield batch

    def write(predicted: Iterable[Tensor]) -> int:
        pieces = (_by_sample(prediction.numpy(), counts.pop(0)) for prediction in predicted)
        writer = _write_hdf5 if output.suffix.lower() in _HDF5 else _write_at_once
        return writer(pieces, output, fitted, names)

    return Queries(inputs(), write, list(notes))


def _by_sample(prediction: np.ndarray, count: int | None) -> np.ndarray:
    if count in (None, 1):  # A model may or may not give a lone sample a batch dimension.
        return prediction if prediction.shape[:1] == (1,) else prediction[None]
    if prediction.shape[:1] != (count,):
        raise ConfigError(
            f"The model's output for {count} inputs has the shape {list(prediction.shape)}, not a row each."
        )
    return prediction


def _result_arrays(predicted: np.ndarray, fitted: Fitted) -> dict[str, np.ndarray]:
    if fitted.task == "classification":
        classes, chosen = fitted.classes or range(predicted.shape[1]), predicted.argmax(1)
    elif fitted.task == "binary":
        classes, chosen = fitted.classes or [0, 1], (predicted > 0.5).astype(np.int64)
    else:
        return {"prediction": predicted}
    return {"prediction": np.array(classes)[chosen], "probabilities": predicted}


def _write_at_once(given: Iterable[np.ndarray], output: Path, fitted: Fitted, names: Sequence[str] | None) -> int:
    pieces, suffix, content = list(given), output.suffix.lower(), io.BytesIO()
    count, about = sum(map(len, pieces)), _names_and_classes(fitted, names)
    is_ragged = len({piece.shape[1:] for piece in pieces}) > 1
    if is_ragged and suffix != ".pt":
        raise _ragged(output)
    if is_ragged:
        each = [_result_arrays(piece, fitted) for piece in pieces]
        torch.save({key: [row for one in each for row in _for_torch(one[key])] for key in each[0]} | about, content)
    elif suffix in prediction_table.SUFFIXES:
        return _write_table(np.concatenate(pieces), output, fitted, names)
    else:
        arrays = _result_arrays(np.concatenate(pieces), fitted)
        if suffix == ".pt":
            torch.save({key: _for_torch(array) for key, array in arrays.items()} | about, content)
        elif suffix == ".npz":
            np.savez(content, **(arrays | about))  # type: ignore[arg-type]
        else:
            np.save(content, arrays["prediction"])
    write_atomically(output, content.getvalue())
    return count


def _write_table(predicted: np.ndarray, output: Path, fitted: Fitted, names: Sequence[str] | None) -> int:
    if predicted[0].size * (2 if fitted.task == "binary" else 1) > _MOST_COLUMNS:
        raise ConfigError(f"--output {output}: that would be over {_MOST_COLUMNS:,} columns. Write .npz, .pt or .h5.")
    first = {"row": range(len(predicted))} if names is None else {"name": names}
    columns = prediction_table.prediction_columns(predicted, fitted.task, fitted.classes, "prediction")
    return prediction_table.write_table(first | columns, output)


def _write_hdf5(pieces: Iterable[np.ndarray], output: Path, fitted: Fitted, names: Sequence[str] | None) -> int:
    """A batch at a time, so the predictions may be larger than memory."""
    import h5py

    def storable(array: np.ndarray) -> np.ndarray:
        return array.astype(h5py.string_dtype()) if array.dtype.kind == "U" else array

    count = 0
    with replacing(output) as temporary, h5py.File(temporary, "w") as file:
        for key, values in _names_and_classes(fitted, names).items():
            file[key] = storable(np.array(values))
        for piece in pieces:
            for key, array in _result_arrays(piece, fitted).items():
                row = array.shape[1:]
                if key not in file:
                    chunks = (max((1 << 16) // array[:1].nbytes, 1), *row)
                    file.create_dataset(key, (0, *row), storable(array).dtype, maxshape=(None, *row), chunks=chunks)
                if file[key].shape[1:] != row:
                    raise _ragged(output)
                file[key].resize(count + len(piece), axis=0)
                file[key][count:] = storable(array)
            count += len(piece)
    return count


def _names_and_classes(fitted: Fitted, names: Sequence[str] | None) -> dict[str, Any]:
    return {key: list(values) for key, values in (("names", names), ("classes", fitted.classes)) if values}


def _for_torch(array: np.ndarray) -> Any:
    return array.tolist() if array.dtype.kind == "U" else torch.from_numpy(array)


def _ragged(output: Path) -> ConfigError:
    return ConfigError(f"--output {output}: the model's predictions differ in shape. Write .pt, which holds a list.")
