"""Lets an option that the command picks win over the values of a recipe, or of an earlier run."""

from collections.abc import Sequence
from typing import Any

from exptrain.config.files import ConfigFiles
from exptrain.config.overrides import Override

BUILT_FROM_TARGET = ("strategy", "data", "model", "optimizer", "scheduler")
_ABSENT = object()


def let_options_win(
    files: ConfigFiles,
    raw: dict[str, Any],
    overrides: Sequence[Override],
    earlier: dict[str, Any],
    *,
    in_other_sections: bool = False,
) -> None:
    """`raw` holds values that were meant for the `earlier` choices.

    Those for another class are dropped. Elsewhere, as in `split`, only the keys that the new option sets are replaced.
    """
    picks = [o for o in overrides if o.picks_option and o.value and o.key != "experiment" and not o.is_hydras]
    if not any(pick.key in earlier for pick in picks):
        return
    chosen = [o for o in overrides if o in picks or o.key == "hydra.searchpath"]
    plain, choices = files.sections(chosen)
    typed = {override.key for override in overrides}
    for pick in sorted((pick for pick in picks if pick.key in earlier), key=lambda pick: pick.key.count("/")):
        package, values = files.values_set_by(pick, chosen)
        keys = [key for key in values if not key.startswith(("hydra.", "search."))]
        keys = [
            key for key in keys if _is_under(key, package) or _at(plain, key) == values[key]
        ]  # Or a later file won.
        kind = f"{package}.{'kind' if pick.key in ('split', 'task') else '_target_'}"
        is_other_class = kind not in typed and _at(plain, kind) not in (_at(raw, kind), "???", _ABSENT)
        if not is_other_class and earlier[pick.key] == choices.get(pick.key):
            continue
        is_whole = pick.key in BUILT_FROM_TARGET or _at(plain, f"{package}._target_") is not _ABSENT
        if is_whole:
            inside = [o for o in overrides if o in chosen or _is_under(o.key, package)]
            put(raw, package, _at(files.sections(inside)[0], package))
        if pick.key in ("split", "task") and not is_other_class and choices[pick.key] == _at(raw, kind):
            keys = []  # The option only names its kind, which the values already have.
        if pick.key == "split" and _at(plain, "split.kind") != "kfold":
            keys = [*keys, "split.folds", "split.fold"]
        settled = (typed - {pick.key for pick in picks}) | ({package} if is_whole else set())
        for key in keys if in_other_sections or not is_whole else ():
            if not any(_is_under(key, one) for one in settled):
                put(raw, key, _at(plain, key))


def recipes_in(overrides: Sequence[Override]) -> list[Override]:
    """The picks whose files may set any section: experiments, and groups of the user's own such as `debug`."""
    return [o for o in overrides if o.picks_option and o.value and (o.key == "experiment" or o.is_own_group)]


def _is_under(key: str, parent: str) -> bool:
    return f"{key}.".startswith(f"{parent}.")


def _at(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config.get(name, _ABSENT) if isinstance(config, dict) else _ABSENT
    return config


def put(config: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(config.get(parent), dict):
            config[parent] = {}
        config = config[parent]
    if value is _ABSENT:
        config.pop(name, None)
    else:
        config[name] = value


def remove(config: dict[str, Any], key: str) -> None:
    put(config, key, _ABSENT)
