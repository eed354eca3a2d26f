"""Closed pipes and terminals, hung ranks, and folders that vanish or can't be written."""

import os
import pty
import re
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from harness import ROOT, Command, assert_same_run, logs_in, need_namespaces, result_of, wait_until
from hydra.experimental.callback import Callback as HydraCallback
from parts import Toy, points, trainer

from torchbed.app.launch.deadline import StopDeadline
from torchbed.data.digits import Digits
from torchbed.engine import Callback, Data
from torchbed.loggers.csv import CSVLogger
from torchbed.utils.errors import FolderGone

TRIPPED = ("model._target_=parts.Tripwire", "seed=0", "trainer.max_epochs=2")
RUN = (*TRIPPED, "hydra.run.dir=run")
SWEEP = ("-m", *TRIPPED, "hydra.sweep.dir=sweep")
DDP = ("trainer=ddp_sim", "trainer.devices=3")
CHATTY = "callbacks.chatty._target_=test_surroundings.Chatty"


def statuses(shell):
    return [result_of(path.parent)["status"] for path in shell.folder.rglob("result.json")]


class Chatty(Callback):
    def on_step_end(self, context):
        print("step" * 200)
        print("step", file=sys.stderr)


def buffered(shell, **env):
    return {k: x for k, x in shell.environment(env).items() if k != "PYTHONUNBUFFERED"}


def start(shell, *command, stream, **env):
    """With all three standard streams on `stream`."""
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), stream)
    options = {"cwd": shell.folder, "env": buffered(shell, **env), "start_new_session": True}
    process = subprocess.Popen(list(map(str, command)), **streams, **options)
    os.close(stream)
    shell.commands.append(Command(process.pid, process.poll, Path(os.devnull)))
    return shell.commands[-1]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(*RUN, CHATTY), (*SWEEP, CHATTY, "seed=0,1,2")])
def test_a_closed_pipe_harms_no_run(shell, options):
    reader, writer = os.pipe()
    command = start(shell, sys.executable, ROOT / "train.py", *options, stream=writer)
    os.read(reader, 1)
    os.close(reader)
    command.succeeds()
    assert statuses(shell) == ["finished"] * (3 if "-m" in options else 1)


class Terminal:
    def __init__(self, shell, options, prefix=(), **env):
        self.end, theirs = pty.openpty()
        self.text = ""
        program = (*prefix, sys.executable, ROOT / "train.py", *options)
        self.command = start(shell, *program, stream=theirs, **env)

    def read_until(self, condition):
        def has_come():
            with suppress(OSError):
                while select.select([self.end], [], [], 0)[0]:
                    self.text += os.read(self.end, 65536).decode(errors="replace")
            return condition()

        wait_until(has_come)


@contextmanager
def on_terminal(*arguments, **options):
    terminal = Terminal(*arguments, **options)
    try:
        yield terminal
    finally:
        os.close(terminal.end)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), DDP])
def test_a_disowned_run_outlives_its_terminal(shell, options):
    bar = "callbacks.progress_bar.refresh_seconds=0"
    with on_terminal(shell, (*RUN, *options, CHATTY, bar), TRIP="train:3:0:wait") as terminal:
        terminal.read_until((shell.folder / "tripped").exists)
    (shell.folder / "go").touch()
    terminal.command.succeeds()
    assert "epoch 1/2" in terminal.text and statuses(shell) == ["finished"]


@pytest.mark.parametrize(("prefix", "status"), [((), "interrupted"), (("nohup",), "finished")])
@pytest.mark.slow
def test_a_hang_up_saves_unless_it_is_ignored(shell, prefix, status):
    # A suite under nohup would pass its ignored signal on. A handler isn't inherited.
    own = signal.signal(signal.SIGHUP, lambda *_: None)
    command = shell.start(*prefix, sys.executable, ROOT / "train.py", *RUN, TRIP="train:3:0:wait")
    signal.signal(signal.SIGHUP, own)
    os.killpg(command.await_file(shell.folder / "tripped").pid, signal.SIGHUP)
    (shell.folder / "go").touch()
    command.exits(0 if prefix else 128 + signal.SIGHUP)
    assert statuses(shell) == [status]
    assert result_of(shell.folder / "run")["global_step"] == (40 if prefix else 3)


class Debugged(Callback):
    def on_fit_start(self, context):
        breakpoint()


DEBUGGED = "callbacks.debugged._target_=test_surroundings.Debugged"


@pytest.mark.slow
@pytest.mark.parametrize("options", [SWEEP, (*RUN, *DDP)])
def test_the_debugger_gets_the_terminal(shell, options):
    with on_terminal(shell, (*options, DEBUGGED)) as terminal:
        terminal.read_until(lambda: "(Pdb)" in terminal.text)
        os.write(terminal.end, b"p context.max_epochs * 1234\ncontinue\n")
        terminal.read_until(lambda: terminal.command.poll() is not None)
    terminal.command.succeeds()
    assert terminal.text.count("2468") == 1
    assert ("Rank 2 skips breakpoint()" in terminal.text) == (options != SWEEP)


def test_a_debugger_without_a_terminal_says_how_to_get_one(shell):
    output = shell.train(*RUN, DEBUGGED).exits(1)
    assert "works on a terminal" in output and "Traceback" not in output


@pytest.mark.slow
@pytest.mark.parametrize("trip", ["train:5:1", "train:5:0", "val:3:2", "setup:1:1", "test:1:2"])
def test_a_hung_rank_ends_the_job_and_is_named(shell, trip):
    command = shell.train(*RUN, *DDP, "trainer.timeout=4", TRIP=f"{trip}:wait")
    output, result = command.exits(1), result_of(shell.folder / "run")
    assert f"Rank {trip[-1]} hangs" in output and "Traceback" not in output
    assert "trainer.timeout" in result["error"] and result["is_system_fault"]
    wait_until(lambda: not command.processes(), 30)


class SlowDownload(Digits):
    def prepare(self):
        time.sleep(9)


@pytest.mark.slow
def test_a_long_prepare_is_no_hang(shell):
    slow = "data._target_=test_surroundings.SlowDownload"
    shell.train(*RUN, slow, "trainer=ddp_sim", "trainer.timeout=4").succeeds()


@pytest.mark.parametrize(
    ("options", "trip"),
    [
        (RUN, "train:25:0:block"),
        pytest.param((*RUN, *DDP), "train:25:1:block", marks=pytest.mark.slow),
        pytest.param(SWEEP, "train:25:0:block", marks=pytest.mark.slow),
    ],
)
def test_a_stop_signal_ends_a_hung_job(shell, options, trip):
    command = shell.train(*options, "trainer.stop_timeout=1", TRIP=trip)
    command.await_file(shell.folder / "tripped")
    time.sleep(0.2)
    os.kill(command.pid, signal.SIGTERM)
    assert "trainer.stop_timeout (1 s)" in command.exits(143)
    assert statuses(shell) == ["interrupted"]
    wait_until(lambda: not command.processes(), 30)
    shell.train(*options, "trainer.stop_timeout=1").succeeds()
    assert "Continuing at step 20" in logs_in(shell.folder)


def test_a_save_gets_more_time(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/.last.ckpt.0.partial").touch()
    saving, idle = StopDeadline(0.01, tmp_path), StopDeadline(0.01, tmp_path / "other")
    started = time.monotonic()
    wait_until(lambda: saving.has_passed() & idle.has_passed())
    assert time.monotonic() - started > 0.1


class Delete(Callback):
    def __init__(self, step, inner="."):
        self.step, self.inner = step, inner

    def on_step_end(self, context):
        if context.progress.step == self.step and context.is_main:
            shutil.rmtree(context.folder / self.inner)


@pytest.mark.parametrize(("step", "inner"), [(1, "."), (8, "."), (14, "."), (8, "checkpoints")])
def test_a_fit_whose_folder_vanishes_fails(tmp_path, step, inner):
    options = {"callbacks": [Delete(step, inner)], "loggers": [CSVLogger()]}
    with pytest.raises(FolderGone, match=re.escape(f"{tmp_path / 'run' / inner} was deleted")):
        trainer().fit(Toy(), Data(points(), batch_size=8), folder=tmp_path / "run", **options)
    assert not (tmp_path / "run" / inner).exists()


@pytest.mark.parametrize("options", [(), pytest.param(DDP, marks=pytest.mark.slow)])
def test_a_run_whose_folder_vanishes_says_so(shell, options):
    deleting = ("callbacks.delete._target_=test_surroundings.Delete", "callbacks.delete.step=25")
    output = shell.train(*RUN, *deleting, *options).exits(1)
    assert "run was deleted or moved" in output and "Traceback" not in output
    assert not (shell.folder / "run").exists()


@pytest.mark.slow
def test_a_read_only_folder_gets_a_short_error(shell, trained):
    need_namespaces()
    shutil.copytree(trained, shell.folder / "locked/run")

    def train(*options):
        script = 'mount --bind -o ro locked locked && exec "$@"'
        return shell.start(
            "unshare", "-m", "sh", "-c", script, "sh", sys.executable, ROOT / "train.py", *options
        )

    more = ("ckpt_path=locked/run", "trainer.max_epochs=4")
    train(*more).is_refused("locked/run: Read-only", "hydra.run.dir")
    train("hydra.run.dir=locked/new").is_refused("locked/new: Read-only")
    train("-m", "hydra.sweep.dir=locked/new").is_refused("locked/new", "Read-only")
    assert "Continuing at step 60" in train(*more, "hydra.run.dir=elsewhere").succeeds()


class Tell(HydraCallback):
    def on_job_end(self, config, job_return, **others):
        print(f"Status: {job_return.status.name}")


TELL = ("+hydra.callbacks.tell._target_=test_surroundings.Tell", "model/optimizer=sgd")


def test_hydras_callbacks_see_a_failed_run(shell):
    output = shell.train(*RUN, *TELL, "model.optimizer.lr=1e20").exits(1)
    assert "Status: FAILED" in output and "Error executing job" not in output


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["basic", "parallel"])
def test_hydras_callbacks_see_a_sweeps_failed_job(shell, launcher):
    options = (*SWEEP, *TELL, "model.optimizer.lr=1e20,0.1", f"hydra/launcher={launcher}")
    output = shell.python(ROOT / "train.py", *options, PYTHONUNBUFFERED="1").exits(1)
    assert sorted(re.findall(r"Status: (\w+)", output)) == ["COMPLETED", "FAILED"]
    assert "Error executing job" not in output and "Traceback" not in output


class Note(Callback):
    def on_fit_end(self, context):
        Path(f"step-{context.progress.step}").touch()


@pytest.mark.parametrize("options", [(), pytest.param(DDP, marks=pytest.mark.slow)])
def test_a_run_continues_with_chdir(shell, options):
    noting = ("hydra.job.chdir=true", "trusted_targets=[torchbed,torch,parts,test_surroundings]")
    first = (*TRIPPED, *options, *noting, "callbacks.note._target_=test_surroundings.Note")
    shell.train(*first, "hydra.run.dir=unbroken").succeeds()
    shell.train(*first, "trainer.max_epochs=1", "hydra.run.dir=run").succeeds()
    output = shell.train("ckpt_path=run", "trainer.max_epochs=2", *noting).succeeds()
    assert_same_run(shell.folder / "unbroken", shell.folder / "run")
    assert (shell.folder / "run/step-40").exists() and " ckpt_path=run " in output
    assert not list(shell.folder.glob("logs/*/*"))
