"""How a served model turns a request into a file for `predict`, and the file that `predict` writes into a response.

Serving thus runs the code of `exptrain predict`. A reader names its class here in `REQUEST_FORMAT`.
"""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image

from exptrain.config import targets
from exptrain.data.tabular.options import as_list
from exptrain.errors import ConfigError
from exptrain.inference.saved_run import SavedRun
from exptrain.tracking.models import Fields, RequestArray, RequestColumn

_EXAMPLE_SIDE = 64


class RequestFormat:
    source_name, output_name = "input", "predictions.parquet"

    def __init__(self, run: SavedRun) -> None:
        self.saved, self.settings = run.fitted.preprocessing, run.settings

    def data_overrides(self) -> dict[str, Any]:
        """The `data.*` values with which to read the file that `write` makes."""
        return {}

    def fields(self) -> Fields | None:
        raise NotImplementedError

    def example(self) -> Any:
        """Any valid request, or None."""

    def request_of(self, sample: Any) -> Any:
        """The request for a sample of the run's data, or None if a request holds something rawer."""

    def write(self, request: Any, source: Path) -> None:
        raise NotImplementedError

    def read(self, output: Path) -> Any:
        return pd.read_parquet(output).drop(columns=["row", "line", "file"], errors="ignore")


class Table(RequestFormat):
    """Cells may be numbers or text, as in the files: `7.4`, `"7,4"`, `"80%"`, null."""

    source_name, needs_time_and_group = "input.parquet", False

    def data_overrides(self) -> dict[str, Any]:
        fitted = "comma" if self.saved.get("decimal") == "," else "point"
        return {"decimal": self.settings.data.get("decimal") or fitted}

    def fields(self) -> list[RequestColumn]:
        required = [entry["name"] for entry in self.saved["inputs"]]
        typed = [str(name) for key in ("time", "group") for name in as_list(self.settings.data.get(key))]
        time_and_group = self.saved.get("about", typed)  # As the file spells them.
        required += time_and_group * self.needs_time_and_group
        names = dict.fromkeys([*required, *time_and_group, *self.saved.get("identifiers", [])])
        return [RequestColumn(name, "any", required=name in required) for name in names]

    def example(self) -> Any:
        return pd.DataFrame([{field.name: "" for field in self.fields() if field.required}])

    def write(self, request: Any, source: Path) -> None:
        mark = "," if self.data_overrides()["decimal"] == "comma" else "."
        cells = {name: [_as_text(cell, mark) for cell in column.array] for name, column in request.items()}
        pd.DataFrame(cells).to_parquet(source)

    def read(self, output: Path) -> Any:
        predictions = pd.read_parquet(output)
        # The first column numbers the rows. It is named `row_` if a target is named `row`.
        numbering = [name for name in predictions.columns[:1] if name.rstrip("_") == "row"]
        labels = dict.fromkeys(predictions.select_dtypes("category"), object)
        return predictions.drop(columns=numbering).astype(labels)


class TimeSeries(Table):
    needs_time_and_group = True

    def example(self) -> Any:
        """None, since a valid request needs a whole window of history."""


class Arrays(RequestFormat):
    source_name, output_name = "input.npy", "predictions.npz"

    def fields(self) -> RequestArray | None:
        fixed, example = self.saved.get("input_shape"), self.saved.get("example_shape")
        if fixed is None and example is None:
            return None
        floats = "float64" if self.settings.trainer.precision == "fp64" else "float32"
        shape = [-1] * len(example or ()) if fixed is None else fixed
        return RequestArray(floats if self.saved["float_inputs"] else "int64", (-1, *shape))

    def example(self) -> Any:
        shape, field = self.saved.get("input_shape") or self.saved.get("example_shape"), self.fields()
        return np.zeros((2, *(shape or ())), field.dtype) if field else None

    def request_of(self, sample: Any) -> Any:
        value = sample[0] if isinstance(sample, tuple | list) else sample
        is_raw = isinstance(value, torch.Tensor | np.ndarray) and "pixels" not in self.saved
        return np.asarray(value)[None] if is_raw else None

    def write(self, request: Any, source: Path) -> None:
        np.save(source, np.asarray(request), allow_pickle=False)

    def read(self, output: Path) -> Any:
        with np.load(output) as predictions:
            return {name: predictions[name] for name in ("prediction", "probabilities") if name in predictions}


class ArraysInPlaceOfFiles(Arrays):
    """For a reader of files that hands their arrays to the model unchanged. `data=custom` reads the request."""

    def data_overrides(self) -> dict[str, Any]:
        return {"_target_": "exptrain.data.custom.read"}


class JsonLines(RequestFormat):
    """For inputs that are not one array. Their predictions may differ in shape, which only a `.pt` file holds."""

    source_name, output_name = "input.jsonl", "predictions.pt"

    def data_overrides(self) -> dict[str, Any]:
        return {"encoding": "utf-8"}

    def inputs_of(self, request: Any) -> Any:
        raise NotImplementedError

    def write(self, request: Any, source: Path) -> None:
        source.write_text("".join(json.dumps(one, default=_as_list) + "\n" for one in self.inputs_of(request)))

    def read(self, output: Path) -> Any:
        written = torch.load(output, weights_only=True)
        return {name: _as_arrays(written[name]) for name in ("prediction", "probabilities") if name in written}


class RawInputs(JsonLines):
    """What `data.prepare` takes."""

    def fields(self) -> list[RequestColumn]:
        return [RequestColumn("input", "any")]

    def inputs_of(self, request: Any) -> Any:
        return request["input"]


class DictSamples(JsonLines):
    """Rows with the entries of the data set's samples, or a dict of columns."""

    def fields(self) -> None:
        """None, since which entries the model needs is known only to its `forward`."""

    def request_of(self, sample: Any) -> Any:
        return [dict(sample)]

    def inputs_of(self, request: Any) -> Any:
        if isinstance(request, pd.DataFrame):
            return request.to_dict("records")
        if not isinstance(request, Mapping):
            return request
        if len({len(column) if hasattr(column, "__len__") else None for column in request.values()} - {None}) != 1:
            raise ConfigError("Each entry of the request needs one value for each input.")
        return [dict(zip(request, row, strict=True)) for row in zip(*request.values(), strict=True)]


class Images(RequestFormat):
    def fields(self) -> list[RequestColumn]:
        return [RequestColumn("image", "binary")]

    def example(self) -> Any:
        Image.new("RGB", (_EXAMPLE_SIDE, _EXAMPLE_SIDE)).save(content := io.BytesIO(), "png")
        return pd.DataFrame({"image": [content.getvalue()]})

    def write(self, request: Any, source: Path) -> None:
        source.mkdir()
        for number, content in enumerate(request["image"]):
            (source / f"{number:09}.png").write_bytes(content)  # The content tells the format, not the name.


class ImageToImage(Images):
    output_name = "predictions"

    def read(self, output: Path) -> Any:
        return pd.DataFrame({"image": [file.read_bytes() for file in sorted(output.iterdir())]})


class Trees(RequestFormat):
    def data_overrides(self) -> dict[str, Any]:
        return {"encoding": "utf-8"}

    def fields(self) -> list[RequestColumn]:
        return [RequestColumn("tree", "string")]

    def example(self) -> Any:
        return pd.DataFrame({"tree": ["(0 (0 a) (0 b))"]})

    def write(self, request: Any, source: Path) -> None:
        if not all(tree.strip() for tree in request["tree"]):
            raise ConfigError("Each row needs one tree, and one is empty.")
        source.write_text("".join(re.sub("[\r\n]", " ", tree) + "\n" for tree in request["tree"]), "utf-8")


def request_format(run: SavedRun) -> RequestFormat:
    if run.prepare or run.has_dict_samples:
        return RawInputs(run) if run.prepare else DictSamples(run)
    if not (name := run.reader_attribute("REQUEST_FORMAT")):
        raise ConfigError(
            f"{run.reader} sets no REQUEST_FORMAT, so it cannot be served. Set it, or use exptrain.load()."
        )
    with run.users_modules():
        return targets.locate(name, f"{run.reader}.REQUEST_FORMAT")(run)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ConfigError(f"A request cannot hold a {type(value).__name__}. Send text or numbers for data.prepare.")
    return value.tolist()


def _as_arrays(values: Any) -> Any:
    """One array, or a list with one for each input if their shapes differ."""
    is_ragged = len({np.shape(value) for value in values}) > 1
    return [np.asarray(value) for value in values] if is_ragged else np.asarray(values)


def _as_text(cell: Any, mark: str) -> str:
    if cell is None or cell is pd.NaT or cell is pd.NA:
        return ""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0").replace(".", mark)
    return str(cell)
