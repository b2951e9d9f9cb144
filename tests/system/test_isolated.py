import os
import signal
from pathlib import Path

import pytest

from exptrain.system.failure import ChildFailed
from exptrain.system.process import isolated


def killed(times):
    if (count := len(list(Path().iterdir()))) < times:
        Path(str(count)).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "its result"


def test_a_trial_that_is_killed_is_repeated_once():
    assert isolated(lambda: killed(1)) == "its result"
    with pytest.raises(ChildFailed, match="SIGKILL"):
        isolated(lambda: killed(3))
