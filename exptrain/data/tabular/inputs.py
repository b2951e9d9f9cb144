"""From columns to a model's inputs. What is fitted is saved as JSON: one `Entry` for each column."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from exptrain.data.tabular.cells import Texts
from exptrain.data.tabular.kinds import Entry, Parsed, is_identifier
from exptrain.data.tabular.report import ColumnReport, described
from exptrain.errors import ConfigError
from exptrain.system.wording import counted, listed

_CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


def moments(parsed: Parsed, rows: np.ndarray) -> dict[str, float]:
    values = parsed.values[rows]
    values = values[~np.isnan(values)]
    if not len(values):
        raise ConfigError(f"The column {parsed.column.name} has no value in the training part.")
    with np.errstate(over="ignore", invalid="ignore"):
        mean, deviation = float(values.mean()), float(values.std())
    if not np.isfinite(deviation):
        row = int(np.nanargmax(np.abs(parsed.values)))
        raise parsed.column.error(row, "is too large to compute with. Correct it, or add it to data.missing.")
    return {"mean": mean, "deviation": deviation if values.min() < values.max() else 1.0}


class InputFitter:
    """Fits each input on the `training` rows, and says what it did."""

    def __init__(self, training: np.ndarray, most_categories: int, filling: str) -> None:
        self.training, self.most_categories, self.filling = training, most_categories, filling
        self.entries: list[Entry] = []
        self.parsed: list[Parsed] = []
        self.identifiers: list[str] = []
        self.report: list[ColumnReport] = []
        self._done: dict[str, list[str]] = {}

    def offer(self, parsed: Parsed) -> None:
        """Adds a column that the user did not name, if a model can learn from it."""
        values = parsed.values[self.training]
        if not parsed.is_present[self.training].any():
            self.leave_out(parsed, "empty in the training part")
        elif is_identifier(parsed):
            self.identifiers.append(parsed.column.name)
            self.leave_out(parsed, "names or ids (data.inputs overrules this)")
        elif (values == values[0]).all():
            self.leave_out(parsed, "constant in the training part")
        else:
            self.add(parsed)

    def add(self, parsed: Parsed) -> None:
        entry = self._category(parsed, parsed.texts) if parsed.texts else self._number(parsed)
        self.entries.append({"name": parsed.column.name, "kind": parsed.kind} | entry)
        self.parsed.append(parsed)
        self.report.append(described(parsed, "input"))

    def leave_out(self, parsed: Parsed, why: str) -> None:
        self.tell(f"Left out, as {why}", parsed.column.name)
        self.report.append(described(parsed, "left out"))

    def tell(self, what: str, column: str) -> None:
        self._done.setdefault(what, []).append(column)

    def notes(self) -> list[str]:
        notes = [f"{what}: {listed(columns)}." for what, columns in self._done.items()]
        if not self.entries:
            raise ConfigError(" ".join(["No column is left as an input.", *notes, "Set data.inputs."]))
        return notes

    def _number(self, parsed: Parsed) -> Entry:
        name, values = parsed.column.name, parsed.values[self.training]
        entry: Entry = moments(parsed, self.training) | {"flagged": bool(np.isnan(values).any())}
        if parsed.kind == "date":
            days = values[~np.isnan(values)]
            cycles = [cycle for cycle, length in _CYCLES.items() if np.ptp(days % length) > 0.8 * length]
            entry |= {"cycles": cycles, **(parsed.date_style or {})}
            self.tell("Times, as the time passed and the place in the year, week and day", name)
        else:
            entry |= {"unit": parsed.unit} if parsed.unit else {}
            self.tell("Numbers, standardised", f"{name} (in {parsed.unit})" if parsed.unit else name)
        if missing := int(np.isnan(parsed.values).sum()):
            self.tell(f"Missing values, filled with {self.filling}", f"{name} ({missing:,})")
        return entry

    def _category(self, parsed: Parsed, texts: Texts) -> Entry:
        name, codes = parsed.column.name, parsed.values[self.training]
        counts = np.bincount(codes[codes >= 0], minlength=len(texts.keys))
        seen = np.count_nonzero(counts)
        if not seen:
            raise ConfigError(f"The column {name} has no value in the training part.")
        kept = np.sort((-counts).argsort(kind="stable")[: min(seen, self.most_categories)])
        size = f"{seen:,}" if len(kept) == seen else f"the commonest {len(kept):,} of {seen:,}; see data.max_categories"
        self.tell("Categories, one input for each", f"{name} ({size})")
        if texts.merged:
            self.tell("Spellings that differ in case, spacing or a full stop, merged", f"{name} ({texts.merged:,})")
        if missing := int((parsed.values < 0).sum()):
            self.tell("Missing texts, as a category of their own", f"{name} ({missing:,})")
        return {"categories": [texts.keys[code] for code in kept], "flagged": bool((codes < 0).any())}


class Inputs:
    """Standardised numbers, then one-hot inputs. The latter are held as indices, and expanded for each batch."""

    fingerprinted = ("numbers", "places")

    def __init__(
        self,
        entries: Sequence[Entry],
        columns: Sequence[Parsed],
        rows: np.ndarray,
        dtype: torch.dtype,
        run_starts: np.ndarray | None = None,
    ) -> None:
        """Given `run_starts` (see `Series`), a missing number repeats the last known one."""
        pairs = list(zip(entries, columns, strict=True))
        numeric = [(entry, parsed) for entry, parsed in pairs if not parsed.texts]
        self.place_of = {entry["name"]: place for place, (entry, _) in enumerate(numeric)}
        self.notes: list[str] = []
        cycles = sum(2 * len(entry.get("cycles", [])) for entry in entries)
        self.numbers = torch.empty(len(rows), len(numeric) + cycles, dtype=dtype)
        flagging = [(entry, parsed) for entry, parsed in pairs if parsed.texts or entry["flagged"]]
        self.flags = sum(len(entry.get("categories", [])) + entry["flagged"] for entry, _ in flagging)
        self.places = torch.empty(len(rows), len(flagging), dtype=torch.int32)
        self.width = self.numbers.shape[1] + self.flags
        self._fill_numbers(numeric, rows, run_starts)
        self._fill_places(flagging, rows)

    def take(self, rows: Tensor) -> Tensor:
        """Of shape (*rows.shape, width)."""
        flat = rows.reshape(-1)
        values = self.numbers.index_select(0, flat)
        if self.flags:
            ones = values.new_zeros(len(flat), self.flags + 1).scatter_(1, self.places.index_select(0, flat).long(), 1)
            values = torch.cat([values, ones[:, :-1]], 1)
        return values.view(*rows.shape, self.width)

    def _fill_numbers(self, numeric: list[tuple[Entry, Parsed]], rows: np.ndarray, starts: np.ndarray | None) -> None:
        numbers, spare = self.numbers.numpy(), len(numeric)
        for place, (entry, parsed) in enumerate(numeric):
            values = parsed.values[rows] if starts is None else carried_forward(parsed.values[rows], starts)
            numbers[:, place] = np.nan_to_num((values - entry["mean"]) / entry["deviation"])
            for cycle in entry.get("cycles", []):
                angles = values % _CYCLES[cycle] * (2 * np.pi / _CYCLES[cycle])
                numbers[:, spare], numbers[:, spare + 1] = np.nan_to_num([np.sin(angles), np.cos(angles)])
                spare += 2

    def _fill_places(self, flagging: list[tuple[Entry, Parsed]], rows: np.ndarray) -> None:
        first, nowhere, others = 0, self.flags, []
        for index, (entry, parsed) in enumerate(flagging):
            count = len(entry.get("categories", []))
            if parsed.texts:
                missing = count if entry["flagged"] else -1
                places = parsed.texts.places_in(entry["categories"], unknown=-1, missing=missing)[rows]
                if unknown := int((places < 0).sum()):
                    others.append(f"{entry['name']} ({counted(unknown, 'row')})")
            else:
                places = np.where(np.isnan(parsed.values[rows]), 0, -1)
            self.places.numpy()[:, index] = np.where(places < 0, nowhere, first + places)
            first += count + entry["flagged"]
        if others:
            self.notes.append(f"Categories that the model has no input for, read as none: {listed(others)}.")


def carried_forward(values: np.ndarray, run_starts: np.ndarray) -> np.ndarray:
    """Each NaN replaced by the last value before it in its stretch of time. Never by a later one."""
    if not (is_missing := np.isnan(values)).any():
        return values
    last = np.maximum.accumulate(np.where(is_missing, -1, np.arange(len(values))))
    return np.where(last >= run_starts, values[last], np.nan)
