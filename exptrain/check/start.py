"""Runs the check in a process and a folder that are thrown away, and prints what it reports."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from exptrain.config.compose import Composer
from exptrain.config.hydra_job import HydraJob, enter_working_directory
from exptrain.config.resolved import Config
from exptrain.errors import ConfigError, ExptrainError, Interrupted
from exptrain.run.signals import Signals
from exptrain.run.terminal import Screen
from exptrain.storage.folder import RunFolder
from exptrain.system import debugger
from exptrain.system.failure import Failure
from exptrain.system.process import Channel, Child, Done, redirect_output

_POLL_SECONDS = 0.1
_WHERE_NO_PROMPT = "under exptrain check. Train with strategy.workers=1, or set PYTHONBREAKPOINT=0"


def start_check(overrides: Sequence[str], config_dir: str | None) -> None:
    """Returns if the weights agree with the plain loop's, and raises otherwise."""
    composed = Composer(config_dir).compose([*overrides, "hydra.mode=RUN"], given=[])
    config = composed.config
    redact, screen = config.redactor(), Screen()
    for note in composed.notes:
        screen.row("note", note, "bold yellow")
    with Signals() as signals, tempfile.TemporaryDirectory(prefix="exptrain-") as scratch:
        child = Child("the check", lambda channel: _check(config, Path(scratch), channel), sign_errors=False)
        try:
            while not signals.stop.signal:
                if not child.channel.connection.poll(_POLL_SECONDS):
                    continue
                match message := child.receive():
                    case (label, text):
                        screen.row(label, redact(text), "bold yellow" if label == "note" else "bold")
                    case ExptrainError():
                        raise type(message)(redact(str(message)), redact(message.details))
                    case Failure():
                        kind = ExptrainError if message.death else ConfigError
                        raise kind(redact(message.cause), redact(message.details))
                    case Done():
                        return
            raise Interrupted("The check was stopped.", signals.stop.signal)
        finally:
            child.kill()


def _check(config: Config, scratch: Path, channel: Channel) -> None:
    redirect_output(scratch / "setup.log")
    debugger.install(channel.connection, _WHERE_NO_PROMPT)
    config = config.placed(places := RunFolder(scratch).places())
    enter_working_directory(config.settings, places)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # As in a run: each worker sets its own.
    from exptrain.check.procedure import check

    try:
        with HydraJob(config, places, config.origin["hydra"]).surroundings():
            check(config, scratch, lambda label, text: channel.send((label, text)))
    except ExptrainError as error:
        channel.send(error)
