import signal
import time

import pytest

from exptrain.cluster.launcher_environment import LauncherEnvironment
from exptrain.cluster.rendezvous import ProcessInfo, apart_by_gpus
from exptrain.system.slurm import first_node
from tests import mine, plain
from tests.cluster.jobs import home, outputs, runs_of, statuses, tasks
from tests.cluster.network import needs_namespaces, network
from tests.harness import assert_close, own, train, wait_until

DDP = "strategy=ddp_cpu", "strategy.workers=2"


@pytest.fixture
def hosts():
    with network(2) as both:
        yield both


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("n[03-07,9],b", "n03"), ("r[1-2]n[4,6]", "r1n4"), ("gpu-1,n[1-2]", "gpu-1")]
)
def test_the_first_node_of_a_list(nodes, first):
    assert first_node(nodes) == first


def test_a_batch_script_with_several_tasks_is_one_process(monkeypatch):
    monkeypatch.setattr("os.environ", {"SLURM_JOB_ID": "3", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    assert LauncherEnvironment.read().size == 1


@pytest.mark.parametrize(
    ("seen", "on_node", "uses_gpus", "expected"),
    [
        (["0", "0"], 2, True, [0, 1]),  # Control groups number each task's GPUs from 0.
        (["01", "23"], 4, True, [0, 1]),
        (["01", "01"], 2, True, [0, 0]),
        (["0", "0", "1", "1"], 2, True, [0, 0, 1, 1]),
        (["", ""], 2, True, [0, 0]),
        (["0", "1"], 2, False, [0, 0]),
    ],
)
def test_tasks_with_gpus_of_their_own_are_hosts_of_their_own(seen, on_node, uses_gpus, expected):
    infos = [ProcessInfo(0, "n", "", [], False, False, None, [], "", 0, list(one), on_node, uses_gpus) for one in seen]
    assert [info.host for info in apart_by_gpus(infos)] == expected


@needs_namespaces
class TestHosts:
    @pytest.mark.parametrize(
        "strategy",
        [
            ["strategy=fedavg", "strategy.clients=5", "strategy.keep_clients=true"],
            ["strategy=local_sgd", "strategy.learners=3", "strategy.local_steps=2", "strategy.transport=gloo"],
            ["strategy=diloco", "strategy.learners=3", "strategy.local_steps=2"],
        ],
        ids=lambda words: words[0],
    )
    def test_averaging_gives_what_one_host_gives(self, hosts, strategy):
        words = *own(), *strategy, "trainer.shuffle=true", "model.norm=true"
        job = tasks(hosts, *words, "strategy.workers=2", of_last=["strategy.workers=1"])
        assert statuses(job) == [0, 0], outputs(job)
        (run,), alone = runs_of(hosts[0]), train(*words, "strategy.workers=1")
        assert run.summary["workers"] == 3
        assert_close(run.weights(), alone.weights())
        assert {path.name for path in run.dir.glob("clients/*")} == {path.name for path in alone.dir.glob("clients/*")}

    def test_with_a_strategy_of_one_process_each_task_trains_its_own_run(self, hosts):
        job = tasks(hosts, *own(), "strategy=single")
        assert statuses(job) == [0, 0], outputs(job)
        assert [len(runs_of(host)) for host in hosts] == [1, 1]

    def test_the_network_carries_one_gradient_for_each_host(self, hosts):
        job = tasks(hosts, *own(), *DDP, "model.width=20000", "trainer.epochs=4", each=2)
        assert statuses(job) == [0] * 4, outputs(job)
        (run,) = runs_of(hosts[0])
        gradients = hosts[1].bytes_sent() / (8 * run.summary["parameters"] * run.summary["steps"])
        assert 1 < gradients < 1.2  # Four ranks on the network would send 1.5.

    def test_one_folder_and_one_mlflow_run_have_what_every_rank_logged(self, hosts):
        from mlflow import MlflowClient

        job = tasks(hosts, *own(), "model._target_=tests.cluster.talkative.Talkative", *DDP, "tracking.enabled=true")
        assert statuses(job) == [0, 0], outputs(job)
        (run,) = runs_of(hosts[0])
        client = MlflowClient(run.summary["mlflow"]["tracking_uri"])
        (tracked,) = client.search_runs([client.get_experiment_by_name("exptrain").experiment_id])
        assert {f"rank_loss/{rank}" for rank in range(4)} <= tracked.data.metrics.keys()
        assert (run.dir / "logs/rank3.log").read_text().count("training on") == 14
        assert not list(home(hosts[1]).iterdir())

    @pytest.mark.parametrize(
        ("everywhere", "on_the_last", "complaint"),
        [
            ([], ["optimizer.lr=0.5"], "optimizer.lr is 0.02 on host"),
            ([], ["trainer.epoch=3"], "Did you mean trainer.epochs"),
            (["strategy=hogwild"], [], "Use strategy=local_sgd"),
            (["strategy=pool"], [], "Use strategy=ddp_cpu loader.collate=false"),
        ],
    )
    def test_a_mistake_on_any_host_stops_all_at_the_start(self, hosts, everywhere, on_the_last, complaint):
        job = tasks(hosts, *own(), *DDP, *everywhere, of_last=on_the_last)
        assert statuses(job, 30) == [2, 2]
        assert all(complaint in command.output for command in job), outputs(job)
        assert not runs_of(hosts[0])

    def test_paths_may_differ_but_not_the_data(self, hosts, tmp_path):
        rows = [f"{number % 7},{number % 5},{number}" for number in range(60)]
        for name, lines in {"a": rows, "b": rows, "c": [*rows[:-1], "1,1,1"]}.items():
            (tmp_path / f"{name}.csv").write_text("\n".join(["x,z,y", *lines]))
        words = *DDP, "data=table", f"data.path={tmp_path}/a.csv", "data.targets=y", "tracking.enabled=false"
        job = tasks(hosts, *words, of_last=[f"data.path={tmp_path}/c.csv"])
        assert statuses(job) == [2, 2]
        assert "The data differs" in job[0].output
        job = tasks(hosts, *words, "trainer.epochs=1", of_last=[f"data.path={tmp_path}/b.csv"])
        assert statuses(job) == [0, 0], outputs(job)

    def test_the_folder_names_a_rank_that_failed_elsewhere(self, hosts):
        job = tasks(hosts, *own("TroubledNet"), *DDP, "model.how=raise", "model.row=62")
        assert statuses(job) == [1, 1]
        assert time.time() - float((home(hosts[1]) / "trouble.at").read_text()) < 5
        error = runs_of(hosts[0])[0].summary["error"]
        assert all(piece in error for piece in (hosts[1].address, "rank 3", "my own mistake", "mine.py"))

    def test_a_host_that_falls_silent_is_named(self, hosts):
        job = tasks(hosts, *own(), *DDP, "trainer.epochs=100000", "trainer.timeout=5")
        wait_until(lambda: runs_of(hosts[0]) and runs_of(hosts[0])[0].summary["steps"])
        hosts[1].unplug()
        assert statuses(job, 30) == [1, 1]
        assert f"({hosts[1].address}): it does not answer" in runs_of(hosts[0])[0].summary["error"]
        assert not job[0].living() + job[1].living()

    def test_a_signal_to_any_host_stops_at_a_checkpoint_that_resumes_without_shared_files(self, hosts):
        words = *own("TroubledNet"), *DDP, "model.how=stop", "model.row=62", "hydra.run.dir=run"
        assert statuses(tasks(hosts, *words)) == [128 + signal.SIGTERM] * 2
        (run,) = runs_of(hosts[0])
        assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 4)
        for _ in ("resumes", "finds it finished"):
            job = tasks(hosts[::-1], "resume", "run")
            assert statuses(job) == [0, 0], outputs(job)
        assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))
