"""Remembers a config's interpolations, which storing resolves, so that a rerun's changes reach what depends on them."""

import contextlib
import copy
from collections.abc import Collection
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from exptrain.config.options import put
from exptrain.config.packaged import implied_by
from exptrain.config.resolved import flatten
from exptrain.config.secrets import without_logins
from exptrain.config.texts import escaped, map_texts
from exptrain.config.variables import dependents, own_keys, used_parts, variables_of, without

Links = dict[str, Any]
"""Interpolations by dotted key, and the variables that they use."""


def links_of(raw: dict[str, Any], stored: dict[str, Any]) -> Links:
    variables, resolved = variables_of(raw), dict(flatten(stored))
    written = flatten(without(raw, variables))
    links = {key: value for key, value in written if "${" in str(value) and resolved.get(key) != value}
    return without_logins(links | used_parts(raw, variables))  # type: ignore[no-any-return]


def variables_in(links: Links) -> dict[str, Any]:
    return {name: value for name, value in links.items() if name in own_keys(links) and "." not in name}


def with_links(stored: dict[str, Any], links: Links | None, home: str) -> tuple[dict[str, Any], Links]:
    """Puts back those that still give the stored value, and returns the others beside the config.

    Of a run that recorded none, the packaged ones are known. `home` is the directory that the run was started in.
    """
    is_guess = links is None
    if links is None:
        links = {key: value for key, value in implied_by(stored["choices"]).items() if "${" in str(value)}
    links = map_texts(links, lambda text: text.replace("${hydra:runtime.cwd}", escaped(home)))
    variables = variables_in(links)
    linked, stale = copy.deepcopy(stored) | variables, without(links, variables)
    before = OmegaConf.create(linked)
    for key, link in list(stale.items()):
        with contextlib.suppress(OmegaConfBaseException):
            OmegaConf.update(after := copy.deepcopy(before), key, link, merge=False)
            if OmegaConf.select(after, key) == OmegaConf.select(before, key):
                put(linked, key, stale.pop(key))
    return linked, {} if is_guess else stale


def revive(raw: dict[str, Any], stale: Links, changed: Collection[str]) -> None:
    """Puts back the `stale` interpolations that a change reaches, such as `${name}-${now:%H}` for a new `name`."""
    for key in dependents(dict(flatten(raw)) | stale, changed) & stale.keys():
        put(raw, key, stale[key])
