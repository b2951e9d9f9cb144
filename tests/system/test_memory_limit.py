from pathlib import Path

from exptrain.system import memory


def test_the_memory_limit_of_an_outer_control_group_counts(monkeypatch):
    Path("job/step").mkdir(parents=True)
    Path("job/step/memory.max").write_text("max\n")
    Path("job/memory.max").write_text("12345\n")
    monkeypatch.setattr(memory, "cgroup_folders", lambda _: [Path("job/step"), Path("job")])
    assert memory.memory_limit.__wrapped__() == 12345
