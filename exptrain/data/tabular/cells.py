"""The rows of all files as one table of text, which knows where each cell came from."""

import functools
import hashlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from exptrain.data.base import is_legacy
from exptrain.data.tabular.files import read_sheet
from exptrain.data.tabular.options import NO_NUMBER, NO_TEXT, FileOptions, name_key, tidy
from exptrain.data.tabular.parquet import partition_values
from exptrain.data.tabular.sheet import NoRows, Sheet
from exptrain.errors import ConfigError, suggest
from exptrain.system.wording import listed

_WHOLE_WITH_POINT = re.compile(r"(-?\d+)\.0")
_FULL_STOP = re.compile(r"(?<=[^.])\.$")
_LEGACY_FULL_STOP = re.compile(r"(?<=[^\W\d]{2})\.$")
_MOST_FILE_NOTES = 8


class Column:
    """Each different spelling is held, and parsed, once: `spellings[codes]` are the cells."""

    def __init__(self, table: "Table", name: str, cells: pa.ChunkedArray, is_stored: np.ndarray) -> None:
        """`is_stored` marks the cells that the file stores as numbers."""
        self.table, self.name = table, name
        encoded = cells.combine_chunks().dictionary_encode()
        self.codes: np.ndarray = encoded.indices.to_numpy()
        self.spellings: pa.Array = pc.utf8_trim_whitespace(encoded.dictionary)
        self.is_stored = np.full(len(self.spellings), is_stored.any())
        """For each spelling. The number 1.234 and the text 1.234 are two."""
        if is_stored.any() and not is_stored.all():
            both, self.codes = np.unique(2 * self.codes.astype(np.int64) + is_stored, return_inverse=True)
            self.spellings, self.is_stored = self.spellings.take(both // 2), both % 2 == 1

    def cell(self, row: int) -> str:
        return self.spellings[int(self.codes[row])].as_py()  # type: ignore[no-any-return]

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
        cell = self.cell(row)
        shown = repr(cell if len(cell) <= 60 else cell[:60] + "…") if cell else "the empty cell"
        return ConfigError(f"{self.table.place(row)}, column {self.name}: {shown} {problem}")


class Texts:
    """A column as categories: `keys[codes]`, sorted, and -1 where it is missing. `labels` spell the keys."""

    def __init__(self, column: Column, absent: Sequence[str] = NO_TEXT) -> None:
        spellings = column.spellings.to_pylist()
        is_missing = column.spelled_as_missing(absent)
        self.key_of = functools.partial(_value_key, _LEGACY_FULL_STOP if column.table.legacy else _FULL_STOP)
        keys = [None if gone else self.key_of(text) for text, gone in zip(spellings, is_missing, strict=True)]
        self.keys = sorted({key for key in keys if key is not None})
        places = {key: place for place, key in enumerate(self.keys)}
        self.codes: np.ndarray = np.array([-1 if key is None else places[key] for key in keys])[column.codes]
        commonest_first = (-np.bincount(column.codes, minlength=len(keys))).argsort(kind="stable")
        labels = {keys[index]: spellings[index] for index in reversed(commonest_first.tolist())}
        self.labels = [labels[key] for key in self.keys]
        self.merged = len({text for text, key in zip(spellings, keys, strict=True) if key is not None}) - len(places)
        """How many spellings count as another, from which they differ only in case, spacing or a full stop."""

    def places_in(self, keys: Sequence[str], *, unknown: int, missing: int) -> np.ndarray:
        places = {key: place for place, key in enumerate(keys)}
        return np.array([*(places.get(key, unknown) for key in self.keys), missing])[self.codes]


def _value_key(full_stop: re.Pattern[str], text: str) -> str:
    text = full_stop.sub("", tidy(text))
    if whole := _WHOLE_WITH_POINT.fullmatch(text):
        return whole[1]
    # In short codes, such as the genotypes Aa and AA, the case is the meaning.
    return text.casefold() if len(text) > 2 or text.lower() in ("no", "ok") else text


def flags(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


class Table:
    def __init__(
        self, paths: Sequence[Path], wanted: Collection[str], options: FileOptions, saved: dict[str, Any] | None = None
    ) -> None:
        """`wanted` holds column names, which help to find the header. `saved` is a trained run's preprocessing."""
        saved = saved or {}
        self.options, self.usual_mark, self.legacy = options, saved.get("decimal"), is_legacy(saved)
        self._sheets: dict[Path, Sheet] = {}
        self._left_out: list[str] = []
        for path in paths:
            try:
                self._sheets[path] = read_sheet(path, wanted, options, legacy=self.legacy)
            except NoRows:
                if path == paths[-1] and not self._sheets:
                    raise
                self._left_out.append(f"Left out {path}, which has no rows.")
        for path, sheet in self._sheets.items() if not self.legacy else ():
            _add_partition(sheet, partition_values(path), wanted if len(paths) == 1 else None)
        self._join()
        if self.legacy and any(s.stored for s in self.sheets) and self.fingerprint() == saved["parts"]["files"]:
            for sheet in self.sheets:  # The run was trained on these numbers as text. New files are read as they are.
                sheet.stored = {}

    def leave_out(self, path: Path, note: str) -> None:
        del self._sheets[path]
        self._left_out.append(note)
        self._join()

    def _join(self) -> None:
        self.paths, self.sheets = list(self._sheets), list(self._sheets.values())
        self._places = [_name_columns(sheet) for sheet in self.sheets]
        self.file_of_row = np.repeat(np.arange(len(self.paths), dtype=np.int32), [len(s.rows) for s in self.sheets])
        self.row_numbers = np.concatenate([sheet.rows for sheet in self.sheets])
        notes = [*self._left_out, *(note for sheet in self.sheets for note in sheet.notes)]
        more = len(notes) - _MOST_FILE_NOTES
        self.notes = notes[:_MOST_FILE_NOTES] + [f"{more:,} more such notes on the files are not shown."] * (more > 0)
        if len(self.paths) > 1:
            names = [path.name for path in self.paths]
            names = names if len(set(names)) == len(names) else self.file_names()
            self.notes.append(f"The rows come from {len(names):,} files: {listed(names, 20)}.")

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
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

    def has_values(self, path: Path, name: str) -> bool:
        """Whether that file has the column, with a value in it."""
        file, absent = self.paths.index(path), pa.array(NO_NUMBER, pa.large_string())
        columns = (self.sheets[file].columns[place] for place in self._places[file].get(name_key(name), []))
        return any(not pc.all(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(c)), absent)).as_py() for c in columns)

    def column(self, name: str, key: str = "data.inputs") -> Column:
        found = [(sheet, self._find(file, name, key)) for file, sheet in enumerate(self.sheets)]
        cells = pa.chunked_array([chunk for sheet, place in found for chunk in sheet.columns[place].chunks])
        return Column(self, name, cells, np.concatenate([sheet.is_stored(place) for sheet, place in found]))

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
            raise ConfigError(
                f"{sheet.file}: the columns {numbers} are {'both' if len(places) == 2 else 'all'} called {name}. "
                "Rename them, or name the others in data.inputs."
            )
        if not places:
            hints = " ".join([suggest(name, sheet.names), *sheet.notes])
            if name.isdecimal() and self.options.header is None and sheet.separator:
                hints += " If the file has no header, set data.header=0, and its columns are called 1, 2, 3…."
            raise ConfigError(f"{key}: {sheet.file} has no column {name}. {hints}")
        return places[0]


def _add_partition(sheet: Sheet, values: dict[str, str], wanted: Collection[str] | None) -> None:
    """With `wanted`, only the columns that it names: a lone file may lie in such a folder by chance."""
    for name, value in values.items():
        is_wanted = wanted is None or name_key(name) in map(name_key, wanted)
        if is_wanted and name_key(name) not in map(name_key, sheet.names):
            sheet.names.append(name)
            sheet.columns.append(pa.chunked_array([pa.repeat(pa.scalar(value, pa.large_string()), len(sheet.rows))]))


def _name_columns(sheet: Sheet) -> dict[str, list[int]]:
    """Drops the columns that have neither name nor content, and returns the places of each name."""
    kept = [
        place
        for place, (name, cells) in enumerate(zip(sheet.names, sheet.columns, strict=True))
        if name or pc.any(pc.not_equal(pc.utf8_trim_whitespace(cells), "")).as_py()
    ]
    sheet.names = [sheet.names[place] or f"unnamed {place + 1}" for place in kept]
    sheet.columns = [sheet.columns[place] for place in kept]
    sheet.stored = {new: sheet.stored[old] for new, old in enumerate(kept) if old in sheet.stored}
    places: dict[str, list[int]] = {}
    for place, name in enumerate(sheet.names):
        places.setdefault(name_key(name), []).append(place)
    return places
