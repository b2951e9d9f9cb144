"""The dotted paths that stored configs, exported models, queued jobs and users' code hold. The list only grows."""

import hashlib
import pkgutil
import shutil

import pytest

from tests.harness import Run
from tests.released.frozen import HERE, finish

PATHS = """
    exptrain.train
    exptrain.resume
    exptrain.load
    exptrain.ConfigError
    exptrain.ExptrainError
    exptrain.Interrupted
    exptrain.TrainingError
    exptrain.cli.main

    exptrain.data.cifar10.read
    exptrain.data.cifar10.read_queries
    exptrain.data.custom.read
    exptrain.data.custom.read_queries
    exptrain.data.digits.read
    exptrain.data.digits.read_queries
    exptrain.data.files.read
    exptrain.data.files.read_queries
    exptrain.data.hdf5.read
    exptrain.data.hdf5.read_queries
    exptrain.data.image_folder.read
    exptrain.data.image_folder.read_queries
    exptrain.data.mnist.read
    exptrain.data.mnist.read_queries
    exptrain.data.superres.read
    exptrain.data.superres.read_queries
    exptrain.data.table.read
    exptrain.data.table.read_queries
    exptrain.data.timeseries.read
    exptrain.data.timeseries.read_queries
    exptrain.data.trees.read
    exptrain.data.trees.read_queries
    exptrain.data.base.Data
    exptrain.data.base.Fitted
    exptrain.data.queries.Queries
    exptrain.data.split.Splitter

    exptrain.models.cnn.CNN
    exptrain.models.conv1d.Conv1d
    exptrain.models.dlinear.DLinear
    exptrain.models.espcn.ESPCN
    exptrain.models.mlp.MLP
    exptrain.models.rnn.RNN
    exptrain.models.torchvision.classifier
    exptrain.models.tree_lstm.TreeLSTM
    exptrain.tasks.trees.step

    exptrain.strategies.data_parallel.DataParallel
    exptrain.strategies.fedavg.FedAvg
    exptrain.strategies.hogwild.Hogwild
    exptrain.strategies.local_sgd.DiLoCo
    exptrain.strategies.local_sgd.LocalSGD
    exptrain.strategies.pool.pool
    exptrain.strategies.synchronous.OnOneHost
    exptrain.strategies.synchronous.Single
    exptrain.strategies.synchronous.Synchronous

    exptrain.seeds.generator
    exptrain.strategies.base.Strategy
    exptrain.training.job.Job
    exptrain.world.base.World
    exptrain.world.memory.shared_zeros

    exptrain.export.served._load_pyfunc
    exptrain.sweep.launcher.CoreLauncher
    exptrain.sweep.slurm_job.SlurmJob
"""
GOSSIP = {
    "gossip.py": "43a6a7aea4b108cd1a5cfbca68c6fc8a5b8329efed08d2641863ef4042b76c4c",
    "conf/strategy/gossip.yaml": "f7e8b641fdabcbd302fa7fb3fa1adf0994a5f8b4ce1f0005338e9d2bf0fbe805",
}


@pytest.mark.parametrize("path", PATHS.split())
def test_a_released_path_imports(path):
    module, _, name = path.rpartition(".")
    assert callable(pkgutil.resolve_name(f"{module}:{name}"))


def test_the_released_gossip_strategy_trains_unedited():
    for name, checksum in GOSSIP.items():
        assert hashlib.sha256((HERE / "gossip" / name).read_bytes()).hexdigest() == checksum, f"{name} was edited"
    shutil.copytree(HERE / "gossip", ".", dirs_exist_ok=True)
    words = "model.hidden=32", "trainer.epochs=5", "trainer.batch_size=16", "tracking.enabled=false"
    finish("+strategy=gossip", "strategy.workers=3", *words, "hydra.run.dir=run")
    summary = Run("run").summary
    assert (summary["strategy"], summary["workers"]) == ("gossip", 3)
    assert summary["test"]["accuracy"] > 0.85
