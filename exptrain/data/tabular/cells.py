"""The rows of all files as one table of text, which knows where each cell came from."""

import functools
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.tabular.files import read_sheet
from exptrain.data.tabular.options import FileOptions, name_key, tidy
from exptrain.data.tabular.sheet import NO_TEXT, Sheet
from exptrain.errors import ConfigError, suggest
from exptrain.system.wording import listed

_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0")
_FULL_STOP = re.compile(r"(?<=[^\W\d]{2})\.$")
_MOST_FILE_NOTES = 8


class Column:
    """Each different spelling is held, and parsed, once: `spellings[codes]` are the cells."""

    def __init__(self, table: "Table", name: str, cells: pa.ChunkedArray) -> None:
        self.table, self.name = table, name
        encoded = cells.combine_chunks().dictionary_encode()
        self.codes: np.ndarray = encoded.indices.to_numpy()
        self.spellings: pa.Array = pc.utf8_trim_whitespace(encoded.dictionary)

    def plain(self) -> pa.Array:
        """The spellings with ordinary digits and spaces."""
        is_ascii = pc.all(pc.string_is_ascii(self.spellings)).as_py()
        return self.spellings if is_ascii else pc.utf8_normalize(self.spellings, "NFKC")

    def spelled_as_missing(self, usual: Sequence[str]) -> np.ndarray:
        words = pa.array([*usual, *(word.strip().lower() for word in self.table.options.missing or [])])
        return flags(pc.is_in(pc.utf8_lower(self.spellings), words.cast(pa.large_string())))

    def refuse(self, is_bad: np.ndarray, problem: str) -> None:
        """Raises for the first row that `is_bad`, if there is one."""
        if is_bad.any():
            raise self.error(int(is_bad.argmax()), problem)

    def error(self, row: int, problem: str) -> ConfigError:
        cell = self.spellings[int(self.codes[row])].as_py()
        shown = repr(cell if len(cell) <= 60 else cell[:60] + "…") if cell else "the empty cell"
        return ConfigError(f"{self.table.place(row)}, column {self.name}: {shown} {problem}")


class Texts:
    """A column as categories: `keys[codes]`, sorted, and -1 where it is missing. `labels` spell the keys."""

    def __init__(self, column: Column, absent: Sequence[str] = NO_TEXT) -> None:
        spellings = column.spellings.to_pylist()
        is_missing = column.spelled_as_missing(absent)
        keys = [None if gone else value_key(text) for text, gone in zip(spellings, is_missing, strict=True)]
        self.keys = sorted({key for key in keys if key is not None})
        places = {key: place for place, key in enumerate(self.keys)}
        self.codes: np.ndarray = np.array([-1 if key is None else places[key] for key in keys])[column.codes]
        commonest_last = np.bincount(column.codes, minlength=len(keys)).argsort(kind="stable")
        labels = {keys[index]: spellings[index] for index in commonest_last.tolist()}
        self.labels = [labels[key] for key in self.keys]
        self.merged = len({text for text, key in zip(spellings, keys, strict=True) if key is not None}) - len(places)
        """How many spellings count as another, from which they differ only in case, spacing or a full stop."""

    def places_in(self, keys: Sequence[str], *, unknown: int, missing: int) -> np.ndarray:
        places = {key: place for place, key in enumerate(keys)}
        return np.array([*(places.get(key, unknown) for key in self.keys), missing])[self.codes]


def value_key(text: str) -> str:
    text = _FULL_STOP.sub("", tidy(text))
    if whole := _WHOLE_WITH_POINT.fullmatch(text):
        return whole[1]
    # In short codes, such as the genotypes Aa and AA, the case is the meaning.
    return text.casefold() if len(text) > 2 or text.lower() in ("no", "ok") else text


def flags(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


class Table:
    def __init__(
        self, paths: Sequence[Path], wanted: Collection[str], options: FileOptions, usual_mark: str | None = None
    ) -> None:
        """`wanted` holds column names, which help to find the header. `usual_mark` is the decimal mark in training."""
        self.paths, self.options, self.usual_mark = paths, options, usual_mark
        self.sheets = [read_sheet(path, wanted, options) for path in paths]
        self._places = [_name_columns(sheet) for sheet in self.sheets]
        self.file_of_row = np.repeat(np.arange(len(paths), dtype=np.int32), [len(s.rows) for s in self.sheets])
        self.row_numbers = np.concatenate([sheet.rows for sheet in self.sheets])
        notes = [note for sheet in self.sheets for note in sheet.notes]
        more = len(notes) - _MOST_FILE_NOTES
        self.notes = notes[:_MOST_FILE_NOTES] + [f"{more:,} more such notes on the files are not shown."] * (more > 0)
        if len(paths) > 1:
            self.notes.append(f"The rows come from {len(paths):,} files: {listed([p.name for p in paths], 20)}.")

    def __len__(self) -> int:
        return len(self.row_numbers)

    @functools.cached_property
    def names(self) -> list[str]:
        """Of all files, as the first that has each spells it."""
        later: dict[str, str] = {}
        for name in (name for sheet in self.sheets[1:] for name in sheet.names):
            later.setdefault(name_key(name), name)
        return self.sheets[0].names + [name for key, name in later.items() if key not in self._places[0]]

    def spelled(self, name: str, key: str) -> str:
        """`name` as the first file spells it."""
        return self.sheets[0].names[self._find(0, name, key)]

    def has(self, name: str) -> bool:
        return all(name_key(name) in places for places in self._places)

    def column(self, name: str, key: str = "data.inputs") -> Column:
        parts = [sheet.columns[self._find(file, name, key)] for file, sheet in enumerate(self.sheets)]
        return Column(self, name, pa.chunked_array([chunk for part in parts for chunk in part.chunks]))

    def place(self, row: int) -> str:
        return f"{self.sheets[self.file_of_row[row]].file}, row {self.row_numbers[row]}"

    def file_names(self) -> list[str]:
        """As short as keeps them apart."""
        stems = [path.stem for path in self.paths]
        if len(set(stems)) == len(stems):
            return stems
        return [os.path.relpath(path, os.path.commonpath(self.paths)) for path in self.paths]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(str(len(self)).encode())
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _find(self, file: int, name: str, key: str) -> int:
        sheet, places = self.sheets[file], self._places[file].get(name_key(name), [])
        if len(places) > 1:
            places = [place for place in places if sheet.names[place] == tidy(name)] or places
        if len(places) > 1:
            numbers = " and ".join(str(place + 1) for place in places)
            raise ConfigError(f"{sheet.file}: the columns {numbers} are both called {name}. Rename one.")
        if not places:
            hints = " ".join([suggest(name, sheet.names), *sheet.notes])
            raise ConfigError(f"{key}: {sheet.file} has no column {name}. {hints}")
        return places[0]


def _name_columns(sheet: Sheet) -> dict[str, list[int]]:
    """Drops the columns that have neither name nor content, and returns the places of each name."""
    kept = [
        (name or f"unnamed {number}", cells)
        for number, (name, cells) in enumerate(zip(sheet.names, sheet.columns, strict=True), 1)
        if name or pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py()
    ]
    sheet.names, sheet.columns = [name for name, _ in kept], [cells for _, cells in kept]
    places: dict[str, list[int]] = {}
    for place, name in enumerate(sheet.names):
        places.setdefault(name_key(name), []).append(place)
    return places
