import json
import os
import pty
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from exptrain.system.cores import granted_cores
from tests import mine, plain
from tests.cluster.in_a_task import WAIT_TIME
from tests.cluster.network import needs_namespaces
from tests.cluster.slurm import needs_slurm, running_slurm
from tests.harness import Run, assert_close, own, train, wait_until
from tests.training.test_mock_gpu import ON_GPU, needs_gpu_mock

pytestmark = [needs_namespaces, needs_slurm]

SUBMIT = ["-m", "hydra/launcher=slurm", "hydra.sweep.dir=sweep"]
IN_A_TASK = [sys.executable, "-m", "tests.cluster.in_a_task"]


@pytest.fixture(scope="module")
def slurm():
    with running_slurm() as slurm:
        yield slurm


def job_of(number):
    return json.loads(Path("sweep/jobs/submitted.json").read_text())["runs"][str(number)]["job"]


def test_a_sweep_of_four_in_which_one_is_requeued_ends_with_the_unbroken_weights(slurm):
    common = [*own(), "model.dropout=0.2", "trainer.shuffle=true", "trainer.epochs=6", "strategy=ddp_cpu"]
    slowly = ["model.pause=0.2", "model.journal='seen${seed}'"]
    command = slurm.exptrain(*SUBMIT, *common, *slowly, "seed=0,1,2,3", "tracking.enabled=true")
    wait_until(lambda: Run("sweep/0").summary["steps"], 120)
    slurm.run("scontrol", "requeue", job_of(0))
    wait_until(lambda: Run("sweep/0").summary["status"] == "interrupted")
    assert 0 < Run("sweep/0").summary["steps"] < 42
    assert command.wait(200) == 0, command.output

    assert len({job_of(number).partition("_")[0] for number in range(4)}) == 1
    assert "Restarts=1" in slurm.run("scontrol", "show", "job", job_of(0))
    for seed in range(4):
        run = Run(f"sweep/{seed}")
        assert run.summary["workers"] == 1
        assert_close(run.weights(), train(*common, f"seed={seed}", "strategy.workers=1").weights(), 0)
        # No step was trained twice, so the checkpoint was taken at the signal.
        assert sum(len(note["rows"]) for note in mine.notes(f"seen{seed}") if note["stage"] == "train") == 6 * 101
    client = MlflowClient(Run("sweep/0").summary["mlflow"]["tracking_uri"])
    tracked = client.search_runs([client.get_experiment_by_name("exptrain").experiment_id])
    assert [run.info.status for run in tracked] == ["FINISHED"] * 5


@pytest.mark.parametrize("how", ["srun", "submitit"])
def test_a_run_on_two_nodes_equals_one_process(slurm, how):
    words = [*own(), "trainer.shuffle=true", "+strategy=ddp_cpu"]
    if how == "srun":
        slurm.run("srun", "-N2", "-c2", sys.executable, "-m", "exptrain", *words, "hydra.run.dir=sweep/0")
    else:
        slurm.output(0, *SUBMIT, *words, "hydra.launcher.nodes=2", "hydra.launcher.cpus_per_task=2")
    run = Run("sweep/0")
    assert run.summary["workers"] == 2 * min(granted_cores(), 2)
    assert_close(run.weights(), train(*words, "strategy=single", "strategy.workers=1").weights())


def test_a_command_at_an_interactive_prompt_trains_alone_and_a_step_from_there_is_joined(slurm):
    command = shlex.join([sys.executable, "-m", "exptrain", *own(), "+strategy=ddp_cpu", "hydra.run.dir=run"])
    size = "from exptrain.cluster.launcher_environment import LauncherEnvironment as L; print(L.read().size)"
    step = shlex.join(["srun", "--overlap", "--input=none", "--output=size%t", sys.executable, "-c", size])
    Path("typed").write_text(f"{command} > log 2>&1\n{step}\n")
    keyboard, terminal = pty.openpty()
    shell = slurm.start("srun", "-N1", "-n2", "--pty", "bash", "--norc", stdin=terminal, stdout=terminal)
    os.write(keyboard, b". typed; exit\n")
    assert shell.wait(120) == 0
    os.close(keyboard)
    os.close(terminal)
    assert Run("run").summary["status"] == "finished", Path("log").read_text()
    assert [Path(f"size{task}").read_text() for task in range(2)] == ["2\n"] * 2


@pytest.mark.thorough
def test_no_task_ends_so_early_that_slurm_kills_the_leader(slurm):
    """Of the three tasks one has nothing to do, and one is done with the last step."""
    words = [*own(), "+strategy=ddp_cpu", "hydra.run.dir=run"]
    slurm.run("srun", "-N2", "-n3", f"--wait={WAIT_TIME}", *IN_A_TASK, "slow_ending", *words)
    assert (Run("run").summary["status"], Run("run").summary["hosts"]) == ("finished", 2)


@needs_gpu_mock
@pytest.mark.parametrize(
    ("gpus", "strategy", "runs"),
    [("--gpus-per-task=1", "ddp_gpu", 1), pytest.param("--gpus=2", "single", 2, marks=pytest.mark.thorough)],
)
def test_the_tasks_of_a_node_use_all_its_gpus(slurm, gpus, strategy, runs):
    words = [*own(), f"+strategy={strategy}", "trainer.device=cuda"]
    slurm.run(ON_GPU, "srun", "-N1", "-n2", gpus, *IN_A_TASK, "gpus_that_do_not_compute", *words)
    assert sorted(note["gpu"] for note in mine.notes("gpus")) == ["0", "1"]
    summaries = list(Path("outputs").rglob("summary.json"))
    assert len(summaries) == runs
    for summary in summaries:
        assert_close(Run(summary.parent).weights(), plain.fit(plain.fresh(mine.Net), mine.Points()))


def test_a_strategy_for_one_host_is_not_submitted_to_two(slurm):
    assert "strategy=single cannot span hydra.launcher.nodes=2" in slurm.output(2, *SUBMIT, "hydra.launcher.nodes=2")
    assert not Path("sweep").exists()


def test_jobs_outlive_a_lost_terminal_are_followed_again_and_end_at_ctrl_c(slurm):
    command = slurm.exptrain(*SUBMIT, *own(), "seed=0,1", "hydra.launcher.additional_parameters.hold=true")
    wait_until(lambda: "runs in Slurm job" in command.output)
    queued = {job_of(0): "PENDING", job_of(1): "PENDING"}
    os.kill(command.pid, signal.SIGHUP)
    assert command.wait() == 129
    assert "goes on. Follow it again with: exptrain resume sweep" in command.output
    for override in ("trainer.epochs=3", "hydra/launcher=cores"):
        assert "still in Slurm's queue" in slurm.output(2, "resume", "sweep", override)

    command = slurm.exptrain("resume", "sweep")
    wait_until(lambda: "2 runs are still in the queue" in command.output)
    assert slurm.queue() == queued
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait() == 130
    assert not slurm.queue()
    slurm.output(0, "resume", "sweep", "hydra/launcher=cores")


def test_a_job_that_is_refused_or_dies_is_reported_and_a_recipes_launcher_is_kept(slurm):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/away.yaml").write_text(
        "# @package _global_\ndefaults: [{override /hydra/launcher: submitit_slurm}]\n"
        "hydra: {launcher: {partition: nowhere, setup: [exit 3]}}\n"
    )
    output = slurm.output(2, "-m", "--config-dir", "conf", "experiment=away", "hydra.sweep.dir=sweep", *own())
    assert "invalid partition specified: nowhere" in output
    output = slurm.output(1, "resume", "sweep", "hydra.launcher.partition=main")
    assert f"Slurm job {job_of(0)} ended as FAILED. See sweep/.submitit/" in output


def test_a_run_whose_lock_cannot_be_seen_from_here_lives_as_long_as_its_job(slurm):
    folder = train(*own(), "hydra.run.dir=run").dir
    owner = "with RunFolder('run').locked(): print(flush=True); time.sleep(100)"
    script = f"import time; from exptrain.storage.folder import RunFolder\n{owner}"
    job = slurm.start("srun", "--unbuffered", sys.executable, "-c", script, stdout=subprocess.PIPE)
    job.stdout.readline()
    (folder / "summary.json").write_text(json.dumps(Run(folder).summary | {"status": "running"}))
    # A copy is not locked, just as the file is not where each host keeps its locks to itself.
    Path(shutil.copy(folder / ".lock", "copy")).replace(folder / ".lock")
    output = slurm.output(2, "resume", "run")
    (name,) = slurm.queue()
    assert f"still alive, in Slurm job {name} on node" in output
    assert Run(folder).summary["status"] == "running"
    slurm.run("scancel", "--signal=KILL", name)
    job.communicate()
    wait_until(lambda: not slurm.queue())
    assert slurm.exptrain("compare", "run", "--json").wait() == 0
    assert Run(folder).summary["status"] == "interrupted"


def test_a_finished_sweep_whose_further_epochs_die_is_not_called_finished(slurm):
    assert slurm.exptrain("-m", *own(), "hydra.sweep.dir=sweep").wait() == 0
    output = slurm.output(1, "resume", "sweep", "trainer.epochs=5", SUBMIT[1], "hydra.launcher.setup=[exit 3]")
    assert f"Slurm job {job_of(0)} ended as FAILED" in output


def test_a_preempted_run_requeues_itself_and_ends_with_the_unbroken_weights(slurm):
    words = [*own(), "trainer.epochs=4", "strategy.workers=1"]
    command = slurm.exptrain(*SUBMIT, *words, "model.pause=0.2", "hydra.launcher.partition=gentle")
    wait_until(lambda: Run("sweep/0").summary["steps"], 120)
    slurm.run("srun", "--partition=urgent", "--nodes=2", "--exclusive", "true")
    assert command.wait(200) == 0, command.output
    assert any("Requeueing job" in log.read_text() for log in Path("sweep/slurm").rglob("*log*"))
    assert_close(Run("sweep/0").weights(), train(*words).weights(), 0)


def test_hydras_job_keys_apply_in_a_job(slurm):
    notes = Path("probe.jsonl").absolute()
    model = ["model=custom", "model._target_=tests.config.probes.Net", "model.look_at=surroundings"]
    job = ["hydra.job.chdir=true", "hydra.job.env_set.SEEN_A=a", f"hydra.job.env_set.PROBE_FILE='{notes}'"]
    job += ["hydra.callbacks.mine={_target_:tests.config.probes.Listener,name:mine}"]
    command = slurm.exptrain(*SUBMIT, *model, *job, "trainer.epochs=1", "tracking.enabled=false")
    assert command.wait(120) == 0, command.output
    first, started, seen, ended, last = map(json.loads, notes.read_text().splitlines())
    events = [event[1] for event in (first, started, ended, last)]
    assert events == ["multirun starts", "job starts", "job ends", "multirun ends"]
    assert (seen["environment"], seen["cwd"]) == ({"SEEN_A": "a"}, str(Path("sweep/0").absolute()))
