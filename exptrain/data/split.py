"""Cuts rows into training, validation and test parts."""

import heapq
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from exptrain import seeds
from exptrain.config.settings import Split
from exptrain.data.base import Groups, Part
from exptrain.errors import ConfigError

Labels = Tensor | np.ndarray | None


class Cut(NamedTuple):
    """The row numbers of each part."""

    train: Tensor
    val: Tensor
    test: Tensor

    def of(self, dataset: Any, *, val: Any = None, test: Any = None) -> tuple[Part, Part, Part]:
        """The three parts of `dataset`; `val` and `test` are data sets that came as parts of their own."""
        return (
            Part(dataset, self.train),
            Part(dataset, self.val) if val is None else Part.whole(val),
            Part(dataset, self.test) if test is None else Part.whole(test),
        )


class Splitter:
    """Readers call this before they fit anything, so that they can fit on the training part alone."""

    def __init__(self, settings: Split, *, needs_training_part: bool = True) -> None:
        self.settings, self._least_train = settings, int(needs_training_part)
        self.needs_training_part = needs_training_part
        self.kind: str = settings.kind
        """The kind that was used, once `auto` is settled."""
        self.notes: list[str] = []

    def cut(
        self,
        count: int,
        *,
        suggested: str = "random",
        labels: Callable[[], Tensor] | None = None,
        groups: Groups | None = None,
        own_val: bool = False,
        own_test: bool = False,
        held_out: float = 0.1,
    ) -> Cut:
        """`labels` gives each row's class, and is called only if needed. `held_out` is the default fraction."""
        self.kind = suggested if self.settings.kind == "auto" else self.settings.kind
        is_kfold = self.kind == "kfold"
        if is_kfold and own_val:
            raise ConfigError("split=kfold makes the validation part itself, but this data brings its own.")
        test = self._size("test", count, own_test, 0 if is_kfold else held_out)
        val = self._size("val", count, own_val, 0 if is_kfold else held_out)
        if not self._least_train and test == count:
            return Cut(*torch.arange(count).split([0, 0, count]))
        if self.kind == "chronological":
            train = self._train_size(count, val, test)
            return Cut(*torch.arange(train + val + test).split([train, val, test]))

        generator = seeds.generator("split", self.settings.seed)
        order = torch.randperm(count, generator=generator)
        if self.kind == "stratified" or (is_kfold and suggested == "stratified"):
            if labels is None:
                raise ConfigError("split=stratified needs one class for each sample. Use split=random.")
            order = _evenly_by_class(order, labels())
        classes = labels if suggested == "stratified" else None
        if is_kfold and groups and self._can_fold_groups(groups, order, test, classes):
            folds = self.settings.folds or 1
            by_group, test, _ = _by_whole_groups(order, groups, generator, test, 0, kept=folds)
            rest = order[torch.isin(order, by_group[test:])]
            is_ours = _fold_of_rows(groups.of_row[rest], folds, generator) == (self.settings.fold or 0)
            order, val = torch.cat([by_group[:test], rest[is_ours], rest[~is_ours]]), int(is_ours.sum())
        elif is_kfold:
            order, val = self._fold_first(order, test)
        elif self.kind == "group":
            order, test, val = _by_whole_groups(order, groups, generator, test, val)
        # The test part comes first, so that it stays the same when the other two change size.
        train = self._train_size(count, val, test)
        parts = order[: test + val + train].split([test, val, train])
        if groups and self.kind in ("random", "stratified"):
            members = [groups.of_row[rows].unique() for rows in parts]
            if len(torch.cat(members).unique()) < sum(map(len, members)):
                self._note(f"With split={self.kind}, groups span the parts; split=group keeps them apart.")
        return Cut(*(rows.sort().values for rows in reversed(parts)))

    def cut_sites(self, sizes: dict[str, int], *, own_val: bool, own_test: bool) -> Cut:
        """Cuts each of several data sets by itself. `sizes` is by config key, and rows count through all in turn."""
        cuts, first = [], 0
        for key, size in sizes.items():
            try:
                cuts.append([rows + first for rows in self.cut(size, own_val=own_val, own_test=own_test)])
            except ConfigError as error:
                raise ConfigError(f"{key} is split by itself. {error}") from None
            first += size
        return Cut(*map(torch.cat, zip(*cuts, strict=True)))

    def cut_by_class(
        self, count: int, labels: Labels, own: Container[str], groups: Groups | None = None, *, timed: bool = False
    ) -> Cut:
        """By default in order if `timed`, or else stratified by any `labels`. `own` names the data's own parts."""
        suggested = "chronological" if timed else "random" if labels is None else "stratified"
        lazy = None if labels is None else lambda: torch.as_tensor(labels)
        has_val, has_test = "val" in own, "test" in own
        return self.cut(count, suggested=suggested, labels=lazy, groups=groups, own_val=has_val, own_test=has_test)

    def cut_missing_parts(self, own: Cut, labels: Labels, groups: Groups | None, *, timed: bool = False) -> Cut:
        """For one data set whose rows are already assigned to parts. An empty part is cut from the training rows."""
        rows, filled = own.train, [name for name, part in own._asdict().items() if len(part)]
        labels = None if labels is None else torch.as_tensor(labels)[rows]
        groups = groups and Groups(groups.names, groups.of_row[rows])
        cut = self.cut_by_class(len(rows), labels, filled, groups, timed=timed)
        return Cut(rows[cut.train], torch.cat([rows[cut.val], own.val]), torch.cat([rows[cut.test], own.test]))

    def _can_fold_groups(self, groups: Groups, order: Tensor, test: int, labels: Callable[[], Tensor] | None) -> bool:
        of_row = groups.of_row[order]
        present, needed = len(of_row.unique()), (self.settings.folds or 1) + bool(test)
        if present < needed:
            reason = f"whole groups would take {needed}, and the data has {present}"
        elif labels and _are_classes(of_row, labels()[order]):
            reason = "each group is one class, which its fold would never train on"
        else:
            self._note(f"split=kfold folds by whole groups: none of the {present:,} lies in two parts.")
            return True
        self._note(f"split=kfold folds by rows, so groups span the parts: {reason}.")
        return False

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _fold_first(self, order: Tensor, test: int) -> tuple[Tensor, int]:
        """`order` with the validation fold right after the test part, and the fold's size."""
        if (self.settings.folds or 0) > len(order) - test:
            raise ConfigError(f"split.folds={self.settings.folds} is more than the {len(order) - test:,} rows.")
        folds = list(order[test:].tensor_split(self.settings.folds or 1))
        fold = folds.pop(self.settings.fold or 0)
        return torch.cat([order[:test], fold, *folds]), len(fold)

    def _size(self, name: str, count: int, is_own: bool, default: float) -> int:
        asked = getattr(self.settings, name)
        if not is_own:
            return _rows(default if asked is None else asked, count)
        if asked is not None:
            self._note(f"The data brings its own {name} part, which is kept as it is; split.{name} does not apply.")
        return 0

    def _train_size(self, count: int, val: int, test: int) -> int:
        asked, rest = self.settings.train, count - val - test
        train = rest if asked is None else _rows(asked, count)
        if isinstance(asked, float) and 0 < train - rest <= 1:  # Three fractions may all round up.
            train = rest
        if not self._least_train <= train <= rest:
            raise ConfigError(
                f"The data has {count:,} rows, which cannot be cut into {max(train, 0):,} for training, "
                f"{val:,} for validation and {test:,} for testing. Change split.train, split.val or split.test."
            )
        return train


def _rows(size: float, count: int) -> int:
    if isinstance(size, int):
        return size
    return max(round(size * count), 1) if size else 0


def _by_whole_groups(
    order: Tensor, groups: Groups | None, generator: torch.Generator, test: int, val: int, kept: int = 1
) -> tuple[Tensor, int, int]:
    """`order` sorted by group, the groups in random order, and the nearest sizes that cut no group in two.

    At least `kept` groups remain after the test and validation parts.
    """
    if groups is None:
        raise ConfigError("split=group needs data with groups. Set data.group, or give several files or data sets.")
    places = torch.randperm(len(groups.names), generator=generator)[groups.of_row[order]]
    ends = torch.cat([places.new_zeros(1), places.unique(return_counts=True)[1].cumsum(0)])
    present, needed = len(ends) - 1, kept + bool(val) + bool(test)
    if present < needed and test < len(order):
        raise ConfigError(f"split=group needs {needed} groups, but the data has {present}. Set split.test=0.")

    def nearest(first: int, rows: int, spare: int) -> int:
        last = int((ends - ends[first] - rows).abs().argmin())
        return min(max(last, first + 1), present - spare) if rows else first

    after_test = nearest(0, test, spare=(kept + bool(val)) * (test < len(order)))
    after_val = nearest(after_test, val, spare=kept)
    return order[places.argsort(stable=True)], int(ends[after_test]), int(ends[after_val] - ends[after_test])


def _are_classes(of_row: Tensor, labels: Tensor) -> bool:
    groups, classes = (values.unique(return_inverse=True)[1] for values in (of_row, labels))
    count = int(groups.max()) + 1
    return int(classes.max()) + 1 == count == len((classes * count + groups).unique())


def _fold_of_rows(of_row: Tensor, folds: int, generator: torch.Generator) -> Tensor:
    """Each group in turn joins the smallest fold. The large ones go first, so that the folds end up alike in size."""
    _, group, sizes = of_row.unique(return_inverse=True, return_counts=True)
    ranking = torch.randperm(len(sizes), generator=generator)
    ranking = ranking[sizes[ranking].argsort(descending=True, stable=True)]
    filled, fold_of_group = [(0, fold) for fold in range(folds)], [0] * len(sizes)
    for member, size in zip(ranking.tolist(), sizes[ranking].tolist(), strict=True):
        rows, fold_of_group[member] = filled[0]
        heapq.heapreplace(filled, (rows + size, fold_of_group[member]))
    return torch.tensor(fold_of_group)[group]


def _evenly_by_class(order: Tensor, labels: Tensor) -> Tensor:
    """`order` rearranged so that any stretch of it holds the classes in their overall proportions."""
    by_class = order[labels[order].argsort(stable=True)]
    counts = labels[by_class].unique_consecutive(return_counts=True)[1]
    starts = (counts.cumsum(0) - counts).repeat_interleave(counts)
    place = (torch.arange(len(order), dtype=torch.float64) - starts + 0.5) / counts.repeat_interleave(counts)
    return by_class[place.argsort(stable=True)]
