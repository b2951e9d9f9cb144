import contextlib
import os
import pdb
import pty
import select
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.harness import Command, Run, assert_close, own, train, wait_until
from tests.mine import Net, Points

HERE = "tests.run.test_debugging"


class Stops(Net):
    """At its first pass in each process."""

    def __init__(self, how="breakpoint", then_fails=False, at_once=False):
        super().__init__()
        self.how, self.then_fails = how, then_fails
        if at_once:
            breakpoint()

    def forward(self, x):
        if os.environ.get("STOPPED_IN") != str(os.getpid()):
            os.environ["STOPPED_IN"] = str(os.getpid())
            {"breakpoint": breakpoint, "pdb": pdb.set_trace, "nothing": int}[self.how]()
        assert not self.then_fails, "the shapes differ"
        return super().forward(x)


class StopsAtRow50(Points):
    def __getitem__(self, row):
        if row == 50:
            breakpoint()
        return super().__getitem__(row)


class Prints(Net):
    def __init__(self, word="hello", times=1):
        super().__init__()
        self.word, self.times = word, times

    def forward(self, x):
        print(f"{'training' if self.training else 'evaluating'}\t[b]{self.word}\n" * self.times, end="")
        if self.training:
            os.write(1, f"from C {self.word}\n".encode())
        return super().forward(x)


def config(model="Stops", *more):
    return [*own(), f"model._target_={HERE}.{model}", "strategy.workers=1", "hydra.run.dir=run", *more]


def piped(commands, *words):
    def from_a_pipe():
        reader, writer = os.pipe()
        os.write(writer, commands.encode())
        os.close(writer)
        sys.stdin = os.fdopen(reader)

    command = Command(*words, before=from_a_pipe)
    return command.wait(60), command.output


class OnTerminal(Command):
    def __init__(self, *words):
        self.screen, self.terminal = pty.openpty()
        self.unread = ""
        super().__init__(*words, before=self._attach)

    def _attach(self):
        for descriptor in (0, 1, 2):
            os.dup2(self.terminal, descriptor)
        sys.stdin = os.fdopen(0)
        os.environ["TERM"] = "xterm"

    def read_until(self, text):
        def has_come():
            while select.select([self.screen], [], [], 0)[0]:
                self.unread += os.read(self.screen, 65536).decode(errors="replace")
            return text in self.unread

        wait_until(has_come)
        before, _, self.unread = self.unread.partition(text)
        return before

    def type(self, line):
        os.write(self.screen, f"{line}\n".encode())


@contextlib.contextmanager
def at_a_prompt(*words):
    command = OnTerminal(*words)
    try:
        assert "forward()" in command.read_until("(Pdb) ")
        yield command
    finally:
        command.process.kill()


def test_a_prompt_on_a_terminal_outlasts_the_timeout_and_ctrl_c():
    with at_a_prompt(*config("Stops", "trainer.timeout=2")) as command:
        time.sleep(3)
        os.killpg(command.pid, signal.SIGINT)
        assert "%" not in command.read_until("(Pdb) ")  # No progress bar.
        command.type("p tuple(x.shape)")
        command.read_until("(16, 6)")
        command.read_until("(Pdb) ")
        command.type("continue")
        assert "(Pdb)" not in command.read_until("best")
        assert command.wait() == 0
    assert Run("run").summary["restarts"] == 0
    assert_close(Run("run").weights(), train(*config("Stops", "model.how=nothing", "hydra.run.dir=plain")).weights(), 0)


def test_sigterm_at_the_prompt_stops_at_a_checkpoint():
    with at_a_prompt(*config()) as command:
        os.kill(command.pid, signal.SIGTERM)
        assert command.wait(30) == 128 + signal.SIGTERM
    assert Run("run").summary["steps"] == 1


@pytest.mark.parametrize("more", [["model.how=pdb"], ["strategy=auto"], ["strategy=prefetch"]])
def test_piped_commands_reach_the_worker_and_no_trial(more):
    status, output = piped("print('rows', len(x))\nnext\nc\n", *config("Stops", *more))
    assert status == 0, output
    assert "rows 16" in output
    assert output.count("(Pdb)") == 3


def test_a_compiled_model_stops_in_its_own_code_or_says_what_to_set():
    _, output = piped("q\n", *config("Stops", "trainer.compile=eager"))
    assert "set trainer.compile=false" in output or "forward()" in output


def stops_after_step_3(run):
    if run.step == 3:
        breakpoint()


def test_a_breakpoint_in_a_hook():
    status, output = piped("p run.step\nc\n", *config("Net", f"hooks.after_step={HERE}.stops_after_step_3"))
    assert status == 0, output
    assert "(Pdb) 3\n" in output


def test_a_breakpoint_in_the_data_set():
    status, output = piped("p row\nc\nc\n", *config("Net", f"data.train._target_={HERE}.StopsAtRow50"))
    assert status == 0, output
    assert "(Pdb) 50\n" in output


def test_a_breakpoint_in_the_constructor_prompts_for_any_number_of_workers():
    more = "model.at_once=true", "model.how=nothing", "strategy=ddp_cpu", "strategy.workers=2"
    status, output = piped("p how\nc\n", *config("Stops", *more))
    assert status == 0, output
    assert "(Pdb) 'nothing'" in output


def test_a_trial_that_fails_after_the_breakpoint_stops_there():
    status, output = piped("p 'rows', len(x)\nc\n", *config("Stops", "model.then_fails=true"))
    assert status == 2
    assert output.index("('rows', 3)") < output.rindex("the shapes differ")


def test_quitting_ends_the_run():
    status, output = piped("q\n", *config())
    assert (status, Run("run").summary["status"]) == (130, "interrupted")
    assert "Stopped in the debugger" in output
    assert "Traceback" not in output


def test_without_input_a_breakpoint_is_an_error_unless_they_are_turned_off(monkeypatch):
    status, output = piped("", *config())
    assert status == 1
    assert "PYTHONBREAKPOINT=0" in output
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert piped("", "resume", "run")[0] == 0


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (config("Stops", "strategy=ddp_cpu", "strategy.workers=2"), "several workers. Set strategy.workers=1"),
        (config("Net", f"data.train._target_={HERE}.StopsAtRow50", "loader.workers=1"), "loader.workers=0"),
        (config("Net", f"data.train._target_={HERE}.StopsAtRow50", "data.cache=true"), "data.cache=false"),
        (["-m", *config("Stops", "seed=1,2")], "without -m"),
    ],
)
def test_where_no_prompt_is_possible_the_error_says_what_to_set(words, advice):
    status, output = piped("c\n" * 9, *words)
    assert status in (1, 2)
    assert advice in " ".join(output.split())
    assert "test_debugging.py:" in output
    assert "(Pdb)" not in output


def test_the_first_workers_prints_are_shown_in_order_without_secrets(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2hunter2")
    words = config("Prints", "model.word=${oc.env:TOKEN}", "strategy=ddp_cpu", "strategy.workers=2")
    status, output = piped("", *words)
    assert status == 0, output
    assert "hunter2" not in output
    line = "training\t[b]$TOKEN\n"
    assert output.count(line) == output.count("from C $TOKEN") == Path("run/logs/rank0.log").read_text().count(line)
    assert output.partition("\nepoch 1 ")[0].count(line) == 7


def test_a_flood_of_prints_is_cut_short_on_the_terminal_only():
    status, output = piped("", *config("Prints", "model.times=100000"))
    assert status == 0
    assert "too fast to show" in output
    assert len(output) < Path("run/logs/rank0.log").stat().st_size / 4
    assert Path("run/logs/rank0.log").read_text().count("training") == 14 * 100000


def test_prints_stay_in_the_log_when_quiet_or_in_a_sweep(capfd):
    train(*config("Prints"))
    assert "hello" not in capfd.readouterr().out
    assert "hello" in Path("run/logs/rank0.log").read_text()
    status, output = piped("", "-m", *config("Prints", "seed=1,2"))
    assert status == 0
    assert "[b]hello" not in output
