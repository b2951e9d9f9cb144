"""A user's code that writes down what it finds, under exptrain and under a plain Hydra application alike."""

import functools
import json
import logging
import os
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf
from torch import nn


def note(what):
    with Path(os.environ["PROBE_FILE"]).open("a") as file:
        print(json.dumps(what), file=file)


def described(value):
    """With the type of each part, since that is what `_convert_` decides."""
    if isinstance(value, functools.partial):
        return ["partial", value.func.__name__, described(list(value.args)), described(value.keywords)]
    if isinstance(value, Part):
        return ["Part", described(list(value.positional)), described(value.named)]
    if isinstance(value, dict) or OmegaConf.is_dict(value):
        return [type(value).__name__, {name: described(item) for name, item in value.items()}]
    if isinstance(value, list) or OmegaConf.is_list(value):
        return [type(value).__name__, [described(item) for item in value]]
    return value.__name__ if callable(value) else value


class Part:
    def __init__(self, *positional, **named):
        self.positional, self.named = positional, named


class Net(nn.Linear):
    def __init__(self, *positional, look_at=None, **named):
        super().__init__(64, 10)
        seen = {"arguments": [described(one) for one in positional]} | {n: described(v) for n, v in named.items()}
        if look_at == "surroundings":
            environment = {name: value for name, value in os.environ.items() if name.startswith("SEEN_")}
            seen |= {"environment": environment, "cwd": str(Path.cwd()), "file": hydra.utils.to_absolute_path("a.csv")}
        if look_at == "HydraConfig":
            node = HydraConfig.get()
            seen |= {"name": node.job.name, "num": node.job.get("num"), "mode": node.mode.name}
            seen |= {"output_dir": node.runtime.output_dir, "cwd": hydra.utils.get_original_cwd()}
            seen |= {"overrides": sorted(node.overrides.task), "model": node.runtime.choices.model}
        if look_at == "logging":
            logging.getLogger(__name__).info("said aloud")
            logging.getLogger(__name__).debug("whispered")
        note(seen)

    def forward(self, images):
        return super().forward(images.flatten(1))


class Listener(Callback):
    def __init__(self, name, folder=None):
        self.name, self.folder, self.is_in_sweep = name, folder, False

    def on_run_start(self, config, **_):
        note([self.name, "run starts", config.seed])

    def on_run_end(self, config, job_return, **_):
        note([self.name, "run ends", job_return.status.name])

    def on_multirun_start(self, config, **_):
        self.is_in_sweep = True
        note([self.name, "multirun starts", config.hydra.sweep.dir])

    def on_multirun_end(self, config, **_):
        note([self.name, "multirun ends"])

    def on_job_start(self, config, **_):
        note([self.name, "job starts", config.seed, config.hydra.runtime.output_dir, self.folder, self.is_in_sweep])

    def on_job_end(self, config, job_return, **_):
        note([self.name, "job ends", job_return.status.name, job_return.cfg.seed, job_return.task_name])
