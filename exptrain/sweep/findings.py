"""The lines below a comparison's table: what is known of the noise, and how much each key mattered."""

import shlex
from collections.abc import Iterator

from exptrain.run.terminal import short_path
from exptrain.storage.folder import SweepFolder
from exptrain.sweep.comparison import Comparison
from exptrain.sweep.differences import CONFIDENCE
from exptrain.sweep.effects import Effect
from exptrain.system.wording import counted, figure, listed

_SEEDS = "seed=0,1,2"
_REPLACED = ("seed", "hydra.sweep.dir", "hydra.sweep.subdir")
_MOST_KEYS, _MOST_FAILED, _NOTABLE = 12, 5, 0.2


def what_is_known(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each line with its label."""
    if not comparison.differences:
        return
    if lost := comparison.ranks_with_lost_runs():
        yield "note", f"Rows that lost runs to a failure or to NaN, and may look too good: {listed(lost)}."
    for label, lines in (("noise", _noise(comparison, lost)), ("effects", _effects(comparison))):
        yield from (("" if number else label, line) for number, line in enumerate(lines))


def _noise(comparison: Comparison, lost: list[int]) -> Iterator[str]:
    others = comparison.differences[1:]
    marks = [difference.mark for difference in others]
    if others[0].margin is None:
        if lost or any(len(group.repeats(comparison.metric)) > 1 for group in comparison.groups):
            yield "Unknown, since no row has two results that differ."
        else:
            yield f"Unknown, since each row has one seed. {_how_to_add_seeds(comparison)}"
    elif close := [mark for mark in marks if mark in ("tie", "~")]:
        rows = f"{counted(len(close), 'row')} ({listed(sorted(set(close)))})"
        yield f"{rows} cannot be told from the best: the {CONFIDENCE:.0%} interval of the difference includes 0."
    elif 1 in lost:
        yield "The best row lost runs, so it is no sure winner."
    elif "" in marks:
        beaten = "the rows that have no ?" if "?" in marks else "every other"
        yield f"The best row beats {beaten}, with {CONFIDENCE:.0%} confidence."
    ranked = zip(comparison.ranks(), comparison.differences, strict=False)
    if erratic := [rank for rank, difference in ranked if difference.is_erratic]:
        rows = f"row{'s' * (len(erratic) > 1)} {listed(erratic)}"
        hint = " A ? means too few runs to tell." * ("?" in marks)
        yield f"The runs of {rows} differ far more than the others' and are not pooled with them.{hint}"


def _effects(comparison: Comparison) -> Iterator[str]:
    effects = comparison.effects()
    is_noise = all(one.mark in ("tie", "~") and one.margin is not None for one in comparison.differences)
    for key in list(dict.fromkeys([*effects, *comparison.keys]))[:_MOST_KEYS]:
        parts = ["the finished rows show no difference" if key not in effects else _range(effects[key], comparison)]
        if key in effects and len(effects) > 1 and (share := effects[key].share) is not None:
            parts.insert(0, f"{share:.0%} of the variance between rows")
        parts += ["within the noise"] * is_noise
        if failed := comparison.values_that_failed(key):
            parts.append(f"failed at {listed(failed, _MOST_FAILED)}")
        yield f"{key}: {'; '.join(parts)}"
    shares = [effect.share for effect in effects.values()]
    if len(shares) > 1 and None not in shares and (rest := 1 - sum(filter(None, shares))) > _NOTABLE:
        yield f"The other {rest:.0%} comes from how the keys combine, or from noise."


def _range(effect: Effect, comparison: Comparison) -> str:
    (low, lowest), *_, (high, highest) = sorted(effect.means.items(), key=lambda pair: pair[1])
    ends = f"from {figure(lowest, 4)} ({low}) to {figure(highest, 4)} ({high})"
    return (
        f"{'geometric ' * effect.is_geometric}mean {comparison.metric} {ends}" if lowest < highest else "no difference"
    )


def _how_to_add_seeds(comparison: Comparison) -> str:
    """The whole command, if these are the runs of one grid that lie in its folder."""
    sweeps = {entry.summary.get("sweep", {}).get("id") for entry in comparison.entries}
    folders = map(SweepFolder, [] if None in sweeps else comparison.entries[0].folder.path.absolute().parents)
    folder = next((folder for folder in folders if folder.is_ours), None)
    if not folder or sweeps != {folder.summary()["id"]}:
        return f"Train the leading rows again with -m and {_SEEDS}."
    if folder.summary()["search"]:
        rerun = shlex.join(["exptrain", "rerun", short_path(comparison.entries[0].folder.path), "-m", _SEEDS])
        return f"Search again with search.seeds=3, or try a leading row, such as the best: {rerun}"
    words = [word for word in folder.command() if word.lstrip("+").partition("=")[0] not in _REPLACED]
    return f"To measure it: {shlex.join(['exptrain', *words, _SEEDS])}"
