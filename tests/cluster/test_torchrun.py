from exptrain.training.speedups.compiled.choice import HAS_RECENT_TORCH
from tests import mine, plain
from tests.cluster.jobs import home, outputs, runs_of, statuses, torchrun
from tests.cluster.network import needs_namespaces, network
from tests.harness import assert_close, own, wait_until
from tests.training.test_phases import GAN_WORDS, plain_gan

pytestmark = needs_namespaces


def test_two_hosts_of_two_ranks_give_the_weights_of_one_process():
    with network(2) as hosts:
        flags = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"
        words = *own(), "+strategy=ddp_cpu"
        job = [torchrun(host, [*flags, f"--node-rank={rank}"], *words) for rank, host in enumerate(hosts)]
        assert statuses(job) == [0, 0], outputs(job)
    (run,) = runs_of(hosts[0])
    assert not list(home(hosts[1]).iterdir())
    assert {"hosts": 2, "workers": 4, "transport": "shm+gloo"}.items() <= run.summary.items()
    assert sum(rank["samples"] for rank in run.summary["ranks"]) == 202
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


def test_phases_a_hook_and_batch_norm_across_two_hosts():
    with network(2) as hosts:
        flags = "--nnodes=2", "--nproc-per-node=2", f"--master-addr={hosts[0].address}"
        words = *GAN_WORDS, "+strategy=ddp_cpu", "hooks.after_step=tests.training.test_phases.clip", "trainer.ema=0.5"
        job = [torchrun(host, [*flags, f"--node-rank={rank}"], *words) for rank, host in enumerate(hosts)]
        assert statuses(job) == [0, 0], outputs(job)
    (run,) = runs_of(hosts[0])
    assert_close(run.weights(), plain_gan(clipped=True)[0])
    assert all(rank["samples"] for rank in run.summary["ranks"])


def test_the_host_with_the_rendezvous_goes_on_when_the_other_is_killed_within_an_epoch(monkeypatch):
    if not HAS_RECENT_TORCH:  # An older torchrun fails by itself when another host becomes rank 0.
        monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    with network(2) as (doomed, keeper):  # torchrun gives rank 0 to the lower address.
        # With less patience, on a busy machine each host may give up on the other and train alone.
        patience = "--rdzv-conf=last_call_timeout=15,keep_alive_interval=1,keep_alive_max_attempt=12,is_host="
        flags = "--nnodes=1:2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint={keeper.address}"
        # Row 62 is in the second rank's share of the second epoch's fourth batch, where that rank waits to be killed.
        words = *own("TroubledNet"), "model.how=hang", "model.row=62", "model.visit=2"
        words += "+strategy=ddp_cpu", "trainer.checkpoint_every_steps=2"
        first, _ = (torchrun(host, [*flags, f"{patience}{host is keeper}"], *words) for host in (keeper, doomed))
        wait_until((home(doomed) / "trouble.at").exists, 120)
        doomed.kill()
        assert first.wait() == 0, first.output
    (run,) = runs_of(keeper)
    assert f"({doomed.address}): it does not answer" in first.output or f"lost {doomed.address}" in first.output
    assert "at step 10 of 14" in first.output
    assert (run.summary["status"], run.summary["hosts"]) == ("finished", 1)
    assert_close(run.weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))
