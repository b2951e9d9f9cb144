"""The command line. Each command imports what it needs, so that help and mistakes are answered at once."""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from exptrain import api
from exptrain.config.secrets import Redactor
from exptrain.errors import ConfigError, ExptrainError, Interrupted, suggest
from exptrain.system.failure import ChildFailed
from exptrain.system.wording import counted

HELP = """\
exptrain trains PyTorch models on all your CPU cores.
  exptrain [-m] [KEY=VALUE ...]         train one run, or with -m a sweep
  exptrain init DIR | check [...]       write a small project | try a config
  exptrain rerun DIR [-m] [...]         train a run again, with changes
  exptrain resume | evaluate DIR        continue a run or sweep | test its model
  exptrain predict DIR INPUT -o FILE    apply the best model to new data
  exptrain export | compare DIR         make an MLflow model of it | rank runs
  exptrain ui [DIR] | sync DIR          open MLflow | upload a run to it

Examples
  exptrain +strategy=ddp_cpu data=fashion_mnist model=cnn trainer.epochs=3
  exptrain +strategy=auto data=table data.path=wine.csv data.targets=quality
  exptrain -m +strategy=single,ddp_cpu optimizer.lr=0.01,0.05 seed=0,1,2

Groups
{groups}

--cfg job prints every key. YAML files in ./conf or --config-dir DIR are added.
For completion: eval "$(exptrain -sc install=bash)". See also --hydra-help.
"""

_REFUSED_FLAGS = {
    ("--config-name", "-cn"): "Its primary config is fixed. Save yours as conf/experiment/NAME.yaml, with the first "
    "line `# @package _global_`, and add +experiment=NAME.",
    ("--config-path", "-cp"): "Use --config-dir, whose files take precedence over exptrain's own.",
    ("--experimental-rerun",): "Use: exptrain rerun DIR",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flags = [flag for action in self._actions for flag in action.option_strings]
        hint = suggest(message.split(": ")[-1].split()[0], flags) if message.startswith("unrecognized") else ""
        raise ConfigError(f"{message}. {hint or f'See {self.prog} --help.'}")


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    redact = Redactor({}, texts=words)
    try:
        if words and words[0] in COMMANDS:
            COMMANDS[words[0]](Parser(f"exptrain {words[0]}"), words[1:])
        elif words and words[0].isalpha():
            raise ConfigError(f"{words[0]} is neither a command nor KEY=VALUE. {suggest(words[0], COMMANDS)}")
        else:
            train(Parser("exptrain", add_help=False), words)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except ExptrainError as error:
        if error.details:
            print(redact(error.details.rstrip()), file=sys.stderr)
        print(error if isinstance(error, Interrupted) else f"error: {redact(str(error).strip())}", file=sys.stderr)
        return error.exit_status
    except ChildFailed as error:
        print(f"error: {redact(str(error))}", file=sys.stderr)
        return ConfigError.exit_status
    return 0


def train(parser: Parser, words: list[str]) -> None:
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--hydra-help", action="store_true")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    for flags, instead in _REFUSED_FLAGS.items():
        for word in (word for word in words if word.partition("=")[0] in flags):
            raise ConfigError(f"exptrain does not take Hydra's {word.partition('=')[0]}. {instead}")
    options = parser.parse_intermixed_args(words)
    if options.help:
        print(_help(options.config_dir), end="")
    elif options.version:
        from importlib.metadata import version

        print(f"exptrain {version('exptrain')}")
    elif options.shell_completion and any(word.startswith("query=") for word in options.overrides):
        from exptrain.config.completion import completions

        line = os.environ.get("COMP_LINE", "")
        print(*completions(line[: int(os.environ.get("COMP_POINT") or len(line))], COMMANDS), sep="\n")
    elif options.cfg or options.info or options.hydra_help or options.shell_completion:
        from exptrain.config.show import show

        show(options)
    elif options.multirun or _is_multirun(options):
        from exptrain.config.compose import Composer
        from exptrain.sweep.start import start_sweep

        start_sweep(Composer(options.config_dir), options.overrides)
    else:
        api.train(*options.overrides, config_dir=options.config_dir)


def _is_multirun(options: argparse.Namespace) -> bool:
    from exptrain.config.compose import Composer
    from exptrain.config.sweeps import is_multirun

    with contextlib.suppress(ConfigError):  # Training reports it, to all hosts.
        return is_multirun(Composer(options.config_dir), options.overrides)
    return False


def rerun(parser: Parser, words: list[str]) -> None:
    parser.description = (
        "Starts a new run, or with -m a sweep, from a run's config. With no change, it repeats the run."
    )
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="such as optimizer.lr=0.1 or model=cnn")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over the values, such as seed=0,1,2")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="where your own options are")
    options = parser.parse_intermixed_args(words)
    from exptrain.config.sweeps import is_multirun
    from exptrain.run.rerun import composer_for, rerun

    composer = composer_for(options.folder, options.config_dir)
    if options.multirun or is_multirun(composer, options.overrides):
        from exptrain.sweep.start import start_sweep

        start_sweep(composer, options.overrides)
    else:
        rerun(composer, options.overrides)


def init(parser: Parser, words: list[str]) -> None:
    parser.description = "Writes a small project that trains as it is: a model, a data set and an experiment."
    parser.add_argument("folder", metavar="DIR", type=Path)
    folder = parser.parse_args(words).folder.expanduser()
    from exptrain.starter import write_project

    print(*write_project(folder), sep="\n")
    print(f"\nTrain it with: {shlex.join(['cd', str(folder)])} && exptrain +experiment=demo")


def check(parser: Parser, words: list[str]) -> None:
    parser.description = "Tries a config for a few steps, and compares its weights with a plain PyTorch loop's."
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for training")
    parser.add_argument("--config-dir", "-cd", metavar="DIR")
    options = parser.parse_intermixed_args(words)
    from exptrain.check.start import start_check

    start_check(options.overrides, options.config_dir)


def resume(parser: Parser, words: list[str]) -> None:
    parser.description = "Continues a run or a sweep, in its own folder and its own MLflow run."
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="such as strategy.workers=8")
    options = parser.parse_args(words)
    from exptrain.storage.folder import SweepFolder

    if SweepFolder(options.folder).is_taken:
        from exptrain.sweep.start import resume_sweep

        resume_sweep(options.folder, options.overrides)
    else:
        api.resume(options.folder, *options.overrides)


def sync(parser: Parser, words: list[str]) -> None:
    parser.description = "Uploads whatever MLflow has not yet received of these runs."
    parser.add_argument("folders", metavar="DIR", nargs="+")
    parser.add_argument("--uri", help="the store; default: the run's own")
    options = parser.parse_args(words)
    from exptrain.tracking.sync import sync

    for path in options.folders:
        print(f"{path}: {sync(path, options.uri)}")


def compare(parser: Parser, words: list[str]) -> None:
    parser.description = "Ranks runs by their monitored validation metric."
    parser.add_argument("folders", metavar="DIR", nargs="+", help="runs, sweeps, or folders that hold runs")
    parser.add_argument("--json", action="store_true", help="print each run's dir and summary, best first")
    parser.add_argument("--output", "-o", metavar="DIR", type=Path, help="where comparison.csv and .png go")
    options = parser.parse_intermixed_args(words)
    from exptrain.sweep.report import compare_folders

    compare_folders(options.folders, as_list=options.json, output=options.output)


def evaluate(parser: Parser, words: list[str]) -> None:
    parser.description = "Prints the best model's test metrics as one JSON object."
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="such as data.path=new.csv")
    options = parser.parse_args(words)
    from exptrain.inference.evaluate import evaluate_run
    from exptrain.inference.saved_run import SavedRun
    from exptrain.system.files import as_json

    with contextlib.redirect_stdout(sys.stderr):  # So that stdout holds only the JSON, whatever the user's code prints.
        metrics, notes = evaluate_run(SavedRun(options.folder, options.overrides))
        print(*notes, sep="\n")
    print(as_json(metrics))


def predict(parser: Parser, words: list[str]) -> None:
    parser.description = "Applies the best model, with its saved preprocessing, to new data."
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("source", metavar="INPUT", help="data of the kind that the run trained on")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="how to read INPUT, if it differs")
    parser.add_argument("--output", "-o", metavar="FILE", type=Path, required=True)
    options = parser.parse_intermixed_args(words)
    from exptrain.inference.predict import predict
    from exptrain.inference.saved_run import SavedRun

    count, notes = predict(SavedRun(options.folder, options.overrides), options.source, options.output)
    print(*notes, f"Wrote {counted(count, 'prediction')} to {options.output}", sep="\n")


def export(parser: Parser, words: list[str]) -> None:
    parser.description = "Makes an MLflow model of the best model, with its preprocessing and your code."
    parser.add_argument("folder", metavar="DIR")
    parser.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help="as for predict")
    parser.add_argument("--output", "-o", type=Path, help="the model's folder; default: DIR/model")
    parser.add_argument("--register", metavar="NAME", help="also add it to MLflow's registry, as a new version")
    parser.add_argument("--example", metavar="INPUT", type=Path, help="try it on this; default: the run's data")
    parser.add_argument("--code", metavar="PATH", type=Path, action="append", default=[], help="include this too")
    parser.add_argument("--uri", help="the store; default: the run's own")
    options = parser.parse_intermixed_args(words)
    from exptrain.export.writing import export
    from exptrain.storage.folder import RunFolder
    from exptrain.tracking.models import publish

    model, notes = export(options.folder, options.overrides, options.output, options.code, options.example)
    print(f"Wrote {model}", *notes, sep="\n")
    folder = RunFolder.open(options.folder)
    if options.register or options.uri or folder.summary()["mlflow"]["tracking_uri"]:
        print("In MLflow it is", " and ".join(publish(folder, model, options.register, options.uri)))
    print("Serve it with:", shlex.join(["mlflow", "models", "serve", "-m", str(model), "--env-manager", "local"]))


def ui(parser: Parser, words: list[str]) -> None:
    parser.description = "Starts the MLflow UI, and prints a link to the runs, best first."
    parser.add_argument("folder", metavar="DIR", nargs="?", help="a run or a sweep; default: the latest")
    parser.add_argument("--port", type=int, help="default: the first free one from 5000")
    parser.add_argument("--uri", help="the store; default: DIR's own, MLFLOW_TRACKING_URI or outputs/mlflow.db")
    options = parser.parse_args(words)
    from exptrain.tracking.ui import show_ui

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # So that the server is ended too.
    show_ui(options.uri, options.port, options.folder)


COMMANDS = {
    command.__name__: command for command in (init, check, rerun, resume, sync, compare, evaluate, predict, export, ui)
}


def _help(config_dir: str | None) -> str:
    from exptrain.config.groups import GROUPS, all_options

    lines = (f"  {group:<11}{' '.join(all_options(group, config_dir))}" for group in GROUPS)
    return HELP.format(groups="\n".join(textwrap.fill(line, 80, subsequent_indent=" " * 13) for line in lines))
