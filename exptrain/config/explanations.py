"""Turns the errors of Hydra, OmegaConf and YAML into sentences that say what to do."""

import contextlib
import re
from collections.abc import Iterator, Sequence

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import GrammarParseError, OmegaConfBaseException
from yaml import YAMLError

from exptrain.config.hydra_internals import defaults_loop, few_loads
from exptrain.config.hydra_keys import OTHER_SWEEPER
from exptrain.config.limits import CIRCLE, few_interpolations
from exptrain.config.secrets import Redactor
from exptrain.config.slurm import MISSING_EXTRA
from exptrain.errors import ConfigError, suggest


@contextlib.contextmanager
def explained(words: Sequence[str] = ()) -> Iterator[None]:
    """Turns Hydra's errors into a `ConfigError` that says what to do, and quotes no password of the `words`."""
    try:
        with few_loads(), few_interpolations():
            yield
    except (HydraException, OmegaConfBaseException, YAMLError, RecursionError) as error:
        raise ConfigError(Redactor({}, texts=words)(_explanation(error))) from None


def _explanation(error: Exception) -> str:
    if loop := defaults_loop(error):
        return f"The defaults lists form a loop: {' includes '.join(loop)}. Remove one of these entries."
    if isinstance(error, RecursionError) or "maximum recursion depth" in str(error):
        return CIRCLE
    if isinstance(error, MissingConfigException):
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if option in ("submitit_slurm", "submitit_local"):
            return MISSING_EXTRA
        if group == "hydra/sweeper":
            return OTHER_SWEEPER
        if not error.options:
            return str(error).splitlines()[0]
        return f"There is no option {group}={option}. {suggest(option, error.options)}"
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override.lstrip('+')}. Put the value in quotes."
    if isinstance(error, GrammarParseError):  # Its message quotes the value, which may be a password.
        return f"{error.full_key or 'A value'} has a ${{ that starts no interpolation. Close it, or write it as \\${{."
    text = str(error).replace("++", "")
    if swept := re.match(r"Ambiguous value for argument '(.*)'", text):
        return f"{swept[1]} has several values. Add -m for a sweep, or write a list as [a,b]."
    if swept := re.match(r"Sweep parameters '(.*)' requires", text):
        return f"{swept[1]} describes a sweep. Add -m to the command."
    cause = f": {error.__cause__}" if error.__cause__ else ""
    return " ".join(f"{text}{cause}".split("full_key")[0].split())
