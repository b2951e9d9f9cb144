"""Trains one of a sweep's runs, wherever it was launched."""

import contextlib
import dataclasses
from pathlib import Path

from exptrain.config.resolved import Config
from exptrain.run.start import run_in_sweep
from exptrain.storage.folder import RunFolder, SweepFolder


def train_planned(
    path: Path, number: int, config: Config, sibling: RunFolder | None, *, multi_host: bool = False
) -> None:
    folder = SweepFolder(path)
    plan, summary = folder.plan(number), folder.summary()
    membership = {key: summary[key] for key in ("id", "name", "started")}
    membership |= {"run_name": plan["name"], "varied": plan["varied"]}
    origin = {"command": folder.command(), "hydra": plan.get("hydra", {"mode": "MULTIRUN"}), "links": plan.get("links")}
    config = dataclasses.replace(config, origin=origin)
    with contextlib.chdir(folder.home()):
        uri = summary["mlflow"]["tracking_uri"]
        run_in_sweep(config, path / plan["dir"], uri, membership, sibling, multi_host)


def read_by_other_rules(one: RunFolder, other: RunFolder) -> bool:
    """Whether a release that reads files otherwise was installed between the two runs."""
    rules = [((run.preprocessing() or {}).get("data") or {}).get("rules") for run in (one, other)]
    return bool(rules[0] != rules[1])


def has_read_its_data(run: RunFolder) -> bool:
    return (run.path / "preprocessing.json").exists() and (run.path / "fingerprint.json").exists()
