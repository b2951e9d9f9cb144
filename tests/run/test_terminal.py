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


def lines_of(*words):
    command = Command(*words)
    assert command.wait() == 0, command.output
    return [" ".join(line.split()) for line in command.output.splitlines()]


def test_without_a_validation_part_a_pipe_gets_the_training_loss():
    words = [word for word in own() if not word.startswith("data.val")]
    lines = lines_of(*words, "split.val=0", "trainer.log_every_steps=2", "hydra.run.dir=run")
    losses = {row["epoch"]: row["train/loss"] for row in Run("run").rows if "train/loss" in row}
    shown = [line.split()[:4] for line in lines if line.startswith("epoch")]
    assert shown == [["epoch", str(epoch), "train/loss", f"{losses[epoch]:.4g}"] for epoch in (1, 2)]
    assert "best epoch 2: the last model" in lines
