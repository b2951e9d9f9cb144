import os
import pty

from tests.harness import Command, Run, own


def test_a_terminal_gets_a_live_bar():
    screen, terminal = pty.openpty()

    def on_a_terminal():
        os.dup2(terminal, 1)
        os.environ["TERM"] = "xterm"

    assert Command(*own(), before=on_a_terminal).wait() == 0
    assert "epoch 1/2" in os.read(screen, 65536).decode(errors="replace")


def test_a_closed_pipe_does_not_end_the_run():
    def into_a_closed_pipe():
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)

    Command(*own(), "hydra.run.dir=run", before=into_a_closed_pipe).wait()
    assert Run("run").summary["status"] == "finished"
