"""For each kind of data, how a request becomes a file for `predict`, and that command's output an answer.

So a served model and `exptrain predict` share all their code, and cannot differ.
"""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from exptrain.data.tabular.options import as_list
from exptrain.errors import ConfigError
from exptrain.inference.saved_run import SavedRun
from exptrain.tracking.models import Array, Column

_EXAMPLE_SIDE = 64


class Form:
    source_name, output_name = "input", "answers.parquet"

    def __init__(self, run: SavedRun) -> None:
        self.saved, self.settings = run.fitted.preprocessing, run.settings

    def reading(self) -> dict[str, Any]:
        """The `data` keys that the file needs."""
        return {}

    def fields(self) -> list[Column] | Array | None:
        raise NotImplementedError

    def example(self) -> Any:
        """Any valid request, or None."""

    def write(self, request: Any, source: Path) -> None:
        raise NotImplementedError

    def read(self, output: Path) -> Any:
        return pd.read_parquet(output).drop(columns=["row", "line", "file"], errors="ignore")


class Rows(Form):
    """Cells may be numbers or text, as in the files: `7.4`, `"7,4"`, `"80%"`, null."""

    source_name = "input.parquet"

    @property
    def _are_series(self) -> bool:
        return ".timeseries." in self.settings.data["_target_"]

    def reading(self) -> dict[str, Any]:
        return {
            "decimal": self.settings.data.get("decimal") or ("comma" if self.saved.get("decimal") == "," else "point")
        }

    def fields(self) -> list[Column]:
        needed = [entry["name"] for entry in self.saved["inputs"]]
        typed = [str(name) for key in ("time", "group") for name in as_list(self.settings.data.get(key))]
        about = self.saved.get("about", typed)  # As the file spells them.
        needed += about * self._are_series
        names = dict.fromkeys([*needed, *about, *self.saved.get("identifiers", [])])
        return [Column(name, "any", required=name in needed) for name in names]

    def example(self) -> Any:
        if self._are_series:
            return None
        return pd.DataFrame([{field.name: "" for field in self.fields() if field.required}])

    def write(self, request: Any, source: Path) -> None:
        mark = "," if self.reading()["decimal"] == "comma" else "."
        cells = {name: [_as_text(cell, mark) for cell in column.array] for name, column in request.items()}
        pd.DataFrame(cells).to_parquet(source)

    def read(self, output: Path) -> Any:
        answers = pd.read_parquet(output)
        # The row's number comes first, and gives way to a target of that name.
        numbering = [name for name in answers.columns[:1] if name.rstrip("_") == "row"]
        labels = dict.fromkeys(answers.select_dtypes("category"), object)
        return answers.drop(columns=numbering).astype(labels)


class Arrays(Form):
    source_name, output_name = "input.npy", "answers.npz"

    def reading(self) -> dict[str, Any]:
        return {"_target_": "exptrain.data.custom.read"}

    def fields(self) -> Array | None:
        fixed, example = self.saved.get("input_shape"), self.saved.get("example_shape")
        if fixed is None and example is None:
            return None
        floats = "float64" if self.settings.trainer.precision == "fp64" else "float32"
        shape = [-1] * len(example or ()) if fixed is None else fixed
        return Array(floats if self.saved["float_inputs"] else "int64", (-1, *shape))

    def example(self) -> Any:
        shape, field = self.saved.get("input_shape") or self.saved.get("example_shape"), self.fields()
        return np.zeros((2, *(shape or ())), field.dtype) if field else None

    def write(self, request: Any, source: Path) -> None:
        np.save(source, np.asarray(request), allow_pickle=False)

    def read(self, output: Path) -> Any:
        with np.load(output) as answers:
            return {name: answers[name] for name in ("prediction", "probabilities") if name in answers}


class Images(Form):
    def fields(self) -> list[Column]:
        return [Column("image", "binary")]

    def example(self) -> Any:
        Image.new("RGB", (_EXAMPLE_SIDE, _EXAMPLE_SIDE)).save(content := io.BytesIO(), "png")
        return pd.DataFrame({"image": [content.getvalue()]})

    def write(self, request: Any, source: Path) -> None:
        source.mkdir()
        for number, content in enumerate(request["image"]):
            (source / f"{number:09}.png").write_bytes(content)  # The content tells the format, not the name.


class Enlargements(Images):
    output_name = "answers"

    def read(self, output: Path) -> Any:
        return pd.DataFrame({"image": [file.read_bytes() for file in sorted(output.iterdir())]})


class Trees(Form):
    def reading(self) -> dict[str, Any]:
        return {"encoding": "utf-8"}

    def fields(self) -> list[Column]:
        return [Column("tree", "string")]

    def example(self) -> Any:
        return pd.DataFrame({"tree": ["(0 (0 a) (0 b))"]})

    def write(self, request: Any, source: Path) -> None:
        if not all(tree.strip() for tree in request["tree"]):
            raise ConfigError("Each row needs one tree, and one is empty.")
        source.write_text("".join(re.sub("[\r\n]", " ", tree) + "\n" for tree in request["tree"]), "utf-8")


_FORMS: dict[str, type[Form]] = {
    **dict.fromkeys(("table", "timeseries"), Rows),
    **dict.fromkeys(("custom", "files", "hdf5"), Arrays),
    **dict.fromkeys(("digits", "mnist", "cifar10", "image_folder"), Images),
    "superres": Enlargements,
    "trees": Trees,
}


def form_for(run: SavedRun) -> Form:
    if not (form := _FORMS.get(run.reader.removeprefix("exptrain.data."))):
        raise ConfigError(f"{run.reader} is a reader of your own, whose input is unknown. Use exptrain.load().")
    return form(run)


def _as_text(cell: Any, mark: str) -> str:
    if cell is None or cell is pd.NaT or cell is pd.NA:
        return ""
    if isinstance(cell, float | np.floating):
        return "" if np.isnan(cell) else str(cell).removesuffix(".0").replace(".", mark)
    return str(cell)
