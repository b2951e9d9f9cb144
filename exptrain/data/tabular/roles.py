"""Which columns are inputs, targets, times and groups."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from exptrain.data.tabular.cells import Table, Texts
from exptrain.data.tabular.kinds import Parsed, parse
from exptrain.data.tabular.options import name_key
from exptrain.errors import ConfigError
from exptrain.system.wording import counted


@dataclass(frozen=True)
class Roles:
    inputs: list[str]
    targets: list[str]
    time: list[str]
    group: list[str]
    categorical: list[str]
    numeric: list[str]

    @classmethod
    def of(cls, *names: list[str] | None) -> "Roles":
        return cls(*(some or [] for some in names))

    def named(self) -> list[str]:
        return [name for names in vars(self).values() for name in names]

    def as_spelled_in(self, table: Table) -> "Roles":
        spelled = {key: [table.spelled(name, f"data.{key}") for name in names] for key, names in vars(self).items()}
        for key, names in spelled.items():
            if len(set(names)) < len(names):
                raise ConfigError(f"data.{key} names {max(names, key=names.count)} twice.")
        for name in set(spelled["categorical"]) & set(spelled["numeric"]):
            raise ConfigError(f"{name} is in both data.categorical and data.numeric. Remove it from one.")
        return Roles(**spelled)

    def others(self, table: Table) -> list[str]:
        """The columns without a role, sorted so that their order in a file does not change the result."""
        taken = {*self.targets, *self.time, *self.group}
        return sorted((name for name in table.names if name not in taken), key=name_key)

    def parse_inputs(self, table: Table) -> Iterator[Parsed]:
        declared = {name for sheet in table.sheets for name in sheet.categorical}
        for name in self.inputs or self.others(table):
            yield parse(table.column(name, "data.inputs"), self._kind(name, "category" if name in declared else None))

    def parse_targets(self, table: Table, task: str) -> list[Parsed]:
        usual = "amount" if task == "regression" else None
        return [parse(table.column(name, "data.targets"), self._kind(name, usual)) for name in self.targets]

    def _kind(self, name: str, usual: str | None) -> str | None:
        return "category" if name in self.categorical else "number" if name in self.numeric else usual


def read_groups(table: Table, columns: list[str]) -> tuple[list[str], np.ndarray]:
    """The groups' names, and each row's group or -1. Without columns, each file is a group."""
    if not columns:
        return table.file_names(), table.file_of_row.astype(np.int64)
    # Only an empty cell is missing here: NA may be Namibia.
    texts = [Texts(table.column(name, "data.group"), absent=("",)) for name in columns]
    if len(texts) == 1:
        return texts[0].labels, texts[0].codes
    codes = np.stack([text.codes for text in texts], 1)
    known, of_row = (codes >= 0).all(1), np.full(len(table), -1)
    combinations, places = np.unique(codes[known], axis=0, return_inverse=True)
    of_row[known] = places.reshape(-1)
    return ["/".join(t.labels[code] for t, code in zip(texts, row, strict=True)) for row in combinations], of_row


def rows_with(table: Table, needs: dict[str, np.ndarray]) -> tuple[np.ndarray, list[str]]:
    """The rows that have all of `needs`, and a note on the others."""
    kept, notes = np.ones(len(table), bool), []
    for what, has in needs.items():
        if (lost := kept & ~has).any():
            first = table.place(int(lost.argmax()))
            notes.append(f"Left out {counted(int(lost.sum()), 'row')} with no {what}; the first is {first}.")
        kept &= has
    if not kept.any():
        raise ConfigError(" ".join(["No row is left.", *notes]))
    return np.flatnonzero(kept), notes
