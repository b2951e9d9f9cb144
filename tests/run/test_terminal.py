import os
import pty
from unittest import mock

import torch
from matplotlib.figure import Figure

from exptrain.config.amend import amend
from exptrain.run.curves import draw_curves
from exptrain.storage.folder import RunFolder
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


def test_a_run_counted_in_steps_is_shown_in_steps():
    lines = lines_of(*own(), "trainer.max_steps=10", "trainer.validate_every_steps=3", "hydra.run.dir=run")
    assert any(line.startswith("training 10 steps (epochs: 1.43) in batches of 16") for line in lines)
    shown = [line.split()[:4] for line in lines if line.startswith(("step", "epoch"))]
    losses = zip((3, 6, 9, 10), Run("run").series("val/loss"), strict=True)
    assert shown == [["step", str(step), "val/loss", f"{loss:.4g}"] for step, loss in losses]
    assert any(line.startswith(f"best step {Run('run').summary['best']['step']}: val/loss") for line in lines)


def test_after_max_time_the_command_that_goes_on_is_shown():
    lines = lines_of(*own(), "trainer.max_time=0.001s", "hydra.run.dir=run")
    assert any(line.startswith("best step 1:") and line.endswith("by trainer.max_time after step 1") for line in lines)
    assert "note The time is up. Go on with: exptrain resume run" in lines


def loss_of_phase(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def test_each_phase_is_shown_with_its_optimizer_and_its_curve():
    step = "step:tests.run.test_terminal.loss_of_phase"
    body = f"{{{step},params:first,optimizer:{{_target_:torch.optim.Adam,lr:0.003}}}}"
    phases = f"+task.phases={{body:{body},head:{{{step},params:last,every:2}}}}"
    lines = lines_of(*own(), phases, "trainer.max_steps=10", "trainer.validate_every_steps=4", "hydra.run.dir=run")
    assert "phase body: Adam at lr 0.003, no scheduler" in lines
    assert "phase head: SGD at lr 0.02, no scheduler, every 2 steps" in lines
    assert any(line.startswith("step 4") and "train/head/loss" in line and "val/body/loss" in line for line in lines)

    folder = RunFolder.open("run")
    with mock.patch.object(Figure, "savefig", autospec=True) as savefig:
        draw_curves(folder, folder.summary(), amend(folder.config(), []).settings)
    training, validation = savefig.call_args.args[0].axes
    assert [line.get_label() for line in training.lines] == ["body", "head"]
    assert list(validation.lines[0].get_xdata()) == [4, 8, 10]
    assert list(validation.lines[-1].get_xdata()) == [10]
    assert validation.lines[-1].get_label().endswith("step 10")
