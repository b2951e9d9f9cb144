"""The lines below a comparison's table: what is known of the noise, and how much each key mattered."""

import shlex
from collections.abc import Iterator

from exptrain.storage.folder import SweepFolder
from exptrain.sweep.comparison import Comparison
from exptrain.sweep.differences import CONFIDENCE
from exptrain.system.wording import counted, listed

_SEEDS = "seed=0,1,2"
_REPLACED = ("seed", "hydra.sweep.dir", "hydra.sweep.subdir")
_MOST_KEYS, _NOTABLE = 12, 0.2


def what_is_known(comparison: Comparison) -> Iterator[tuple[str, str]]:
    """Each line with its label."""
    if not comparison.differences:
        return
    others, lost = comparison.differences[1:], comparison.ranks_with_lost_runs()
    if lost:
        yield "note", f"Rows that lost runs to a failure or to NaN, and may look too good: {listed(lost)}."
    if others[0].margin is None:
        if lost or any(len(group.repeats(comparison.metric)) > 1 for group in comparison.groups):
            yield "noise", "Unknown, since no row has two results that differ."
        else:
            yield "noise", f"Unknown, since each row has one seed. {_how_to_add_seeds(comparison)}"
    elif close := sum(difference.may_be_noise for difference in others):
        yield (
            "noise",
            f"{counted(close, 'row')} (~, tie) cannot be told from the best, with {CONFIDENCE:.0%} confidence.",
        )
    elif 1 not in lost:
        yield "noise", f"The best row beats every other, with {CONFIDENCE:.0%} confidence."
    effects = comparison.effects()
    for number, (key, effect) in enumerate(list(effects.items())[:_MOST_KEYS]):
        (low, lowest), *_, (high, highest) = sorted(effect.means.items(), key=lambda pair: pair[1])
        share = f"{effect.share:.0%} of the variance between rows; " * (len(effects) > 1)
        means = f"mean {comparison.metric} from {lowest:#.4g} ({low}) to {highest:#.4g} ({high})"
        yield "" if number else "effects", f"{key}: {share}{means if lowest < highest else 'no difference'}"
    if len(effects) > 1 and (rest := 1 - sum(effect.share for effect in effects.values())) > _NOTABLE:
        yield "", f"The other {rest:.0%} comes from how the keys combine, or from noise."


def _how_to_add_seeds(comparison: Comparison) -> str:
    """The whole command, if these are the runs of one grid that lie in its folder."""
    sweeps = {entry.summary.get("sweep", {}).get("id") for entry in comparison.entries}
    folders = map(SweepFolder, [] if None in sweeps else comparison.entries[0].folder.path.absolute().parents)
    folder = next((folder for folder in folders if folder.is_ours), None)
    if not folder or sweeps != {folder.summary()["id"]}:
        return f"Train the leading rows again with -m and {_SEEDS}."
    if folder.summary()["search"]:
        return f"Search again with search.seeds=3, or try a leading row with: exptrain rerun DIR -m {_SEEDS}"
    words = [word for word in folder.command() if word.lstrip("+").partition("=")[0] not in _REPLACED]
    return f"To measure it: {shlex.join(['exptrain', *words, _SEEDS])}"
