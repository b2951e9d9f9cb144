from pathlib import Path

from exptrain.run.signals import Signals
from exptrain.sweep.launcher import CoreLauncher
from tests.harness import wait_until


def test_asking_a_run_to_stop_before_or_after_it_trains_leaves_the_sweep_running():
    launcher = CoreLauncher(1)
    with Signals() as sweep:
        launcher.launch(0, 1, lambda: wait_until(Path("asked").exists))
        launcher.ask_to_stop(0)
        Path("asked").touch()
        assert launcher.ended(60) == {0: None}
    assert not sweep.stop.signal
