"""Hydra's flags that print something instead of training."""

import argparse
import contextlib
import io
from collections.abc import Iterator

import yaml
from omegaconf import OmegaConf

from exptrain.config import hydra_internals
from exptrain.config.compose import Composer
from exptrain.config.explanations import explained
from exptrain.config.groups import PRIMARY
from exptrain.config.secrets import Redactor, without_login, without_logins
from exptrain.errors import ConfigError, suggest


@hydra_internals.config_restored()
def show(options: argparse.Namespace) -> None:
    composer = Composer(options.config_dir)
    hydra = hydra_internals.application(composer.loader)
    if options.shell_completion:
        hydra.shell_completion(PRIMARY, options.overrides)
        return
    with explained(options.overrides), _yaml_without_logins(), contextlib.redirect_stdout(io.StringIO()) as shown:
        words = composer.files.words_for_hydra(composer.parse(options.overrides))
        if options.hydra_help:
            hydra.hydra_help(PRIMARY, hydra_internals.argument_parser(), options)
        elif options.info:
            hydra.show_info(options.info, PRIMARY, words)
        elif options.cfg != "job":
            hydra.show_cfg(PRIMARY, words, options.cfg, options.package, options.resolve)
        else:
            _show_job(composer.compose(options.overrides, number=0).config.stored, options.package)
    lines = map(Redactor({}, texts=options.overrides), shown.getvalue().splitlines())
    print(*map(without_login, lines), sep="\n")


@contextlib.contextmanager
def _yaml_without_logins() -> Iterator[None]:
    """Hides them before Hydra prints a config, since YAML folds a long value across lines, even inside a password."""
    plain = yaml.dump
    yaml.dump = lambda data, **options: plain(without_logins(data), **options)  # type: ignore[assignment,misc]
    try:
        yield
    finally:
        yaml.dump = plain


def _show_job(config: dict[str, object], package: str | None) -> None:
    """Prints the config as the run would store it, which differs a little from Hydra's own."""
    shown = OmegaConf.select(OmegaConf.create(config), package or "", default=ConfigError)
    if shown is ConfigError:
        raise ConfigError(f"--package {package}: there is no such key. {suggest(package or '', config)}")
    print(OmegaConf.to_yaml(shown).rstrip() if OmegaConf.is_config(shown) else shown)
