"""Remembers a config's interpolations, which storing resolves, so that a rerun's changes reach what depends on them."""

import contextlib
import copy
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from exptrain.config.options import put
from exptrain.config.packaged import implied_by
from exptrain.config.resolved import flatten
from exptrain.config.secrets import without_logins
from exptrain.config.variables import own_keys, variables_of, without


def links_of(raw: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """By dotted key, with the variables that they use."""
    variables, resolved = variables_of(raw), dict(flatten(stored))
    written = flatten(without(raw, variables))
    links = {key: value for key, value in written if "${" in str(value) and resolved.get(key) != value}
    return without_logins(links | {name: raw[name] for name in sorted(variables)})  # type: ignore[no-any-return]


def variables_in(links: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in links.items() if name in own_keys(links) and "." not in name}


def with_links(stored: dict[str, Any], links: dict[str, Any] | None) -> dict[str, Any]:
    """Puts back those that still give the stored value. Of a run that recorded none, the packaged ones are known."""
    if links is None:
        links = {key: value for key, value in implied_by(stored["choices"]).items() if "${" in str(value)}
    variables = variables_in(links)
    linked = copy.deepcopy(stored) | variables
    before = OmegaConf.create(linked)
    for key, link in without(links, variables).items():
        with contextlib.suppress(OmegaConfBaseException):
            OmegaConf.update(after := copy.deepcopy(before), key, link, merge=False)
            if OmegaConf.select(after, key) == OmegaConf.select(before, key):
                put(linked, key, link)
    return linked
