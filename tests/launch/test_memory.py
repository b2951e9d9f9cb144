import re

from exptrain.system.memory import cgroup_rooms
from tests.harness import own, refusal, train, under


@under("ddp_cpu", "gloo", "hogwild", "pool", "local_sgd")
def test_a_run_that_cannot_fit_is_refused_with_the_workers_that_would(strategy):
    words = [
        *own(),
        *strategy,
        "model.width=50000",
        "trainer.memory_gb=0.15",
        "trainer.epochs=1",
        "data.train.count=20",
    ]
    fitting = int(re.search(r"strategy.workers=(\d+) would fit", refusal(*words, "strategy.workers=20"))[1])
    assert "would fit" in refusal(*words, f"strategy.workers={fitting + 1}")
    assert train(*words, f"strategy.workers={fitting}").summary["status"] == "finished"


def test_activations_that_no_machine_holds_are_refused():
    words = [*own(), "model.width=1000000", "data.train.count=1000000", "trainer.batch_size=1000000"]
    assert "Lower trainer.batch_size" in refusal(*words)


def test_a_containers_limit_counts_cached_files_as_free(tmp_path):
    files = {
        "memory.max": "1000",
        "memory.current": "700",
        "memory.stat": "anon 200\ninactive_file 400\nactive_file 100",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    assert cgroup_rooms([tmp_path]) == [800]
    (tmp_path / "memory.max").write_text("max\n")
    assert cgroup_rooms([tmp_path]) == []
