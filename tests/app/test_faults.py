"""Real signals, kills and full disks."""

import math
import os
import random
import shlex
import signal
import sys
import time

import psutil
import pytest
import torch
from harness import (
    ROOT,
    Shell,
    assert_same_run,
    checkpoint_of,
    need_namespaces,
    result_of,
    wait_until,
)
from parts import Rows, Toy, points, trainer

from torchbed.callbacks.model_checkpoint import ModelCheckpoint
from torchbed.engine import Callback, Data
from torchbed.utils.errors import Diverged, UsageError

RUN = (
    *("model._target_=parts.Tripwire", "trusted_targets=[torchbed,torch,parts]", "seed=0"),
    *(
        "data=custom",
        "data.train._target_=parts.Noisy",
        "data.train.size=200",
        "data.batch_size=16",
    ),
    *("data.test._target_=parts.Noisy", "data.num_workers=1", "model.net.dropout=0.2"),
    *("model.net.batch_norm=true", "model/scheduler=cosine", "trainer.max_epochs=3"),
    "hydra.run.dir=run",
)
DDP = ("trainer=ddp_sim", "trainer.devices=3")


def unbroken_run(tmp_path_factory, *options):
    with Shell(tmp_path_factory.mktemp("unbroken")) as shell:
        shell.train(*RUN, *options).succeeds()
        return shell.folder / "run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return unbroken_run(tmp_path_factory)


@pytest.fixture(scope="module")
def unbroken_ddp(tmp_path_factory):
    return unbroken_run(tmp_path_factory, *DDP)


def paused(shell, trip, *options):
    command = shell.train(*RUN, *options, TRIP=f"{trip}:wait")
    command.await_file(shell.folder / "tripped")
    return command, int((shell.folder / "tripped").read_text())


def interrupt_and_continue(shell, trip, signum, whom, *options):
    command, rank = paused(shell, trip, *options)
    os.kill({"parent": command.pid, "rank": rank, "group": -command.pid}[whom], signum)
    time.sleep(0.2)
    (shell.folder / "go").touch()
    output = command.exits(128 + signum)
    assert result_of(shell.folder / "run")["status"] == "interrupted" and "Traceback" not in output
    shell.train(*shlex.split(output.splitlines()[-1])[2:]).succeeds()


@pytest.mark.parametrize(
    ("trip", "signum", "whom"),
    [
        ("setup:1:0", signal.SIGTERM, "parent"),
        ("train:17:0", signal.SIGTERM, "group"),
        ("train:12:0", signal.SIGINT, "group"),
        ("val:4:0", signal.SIGUSR1, "group"),
        ("test:2:0", signal.SIGUSR2, "parent"),
    ],
)
def test_a_signal_in_any_stage(shell, unbroken, trip, signum, whom):
    interrupt_and_continue(shell, trip, signum, whom)
    assert_same_run(unbroken, shell.folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trip", "signum", "whom"),
    [
        ("train:17:1", signal.SIGTERM, "parent"),
        ("train:5:2", signal.SIGINT, "group"),
        ("val:4:1", signal.SIGUSR1, "rank"),
        ("test:2:2", signal.SIGUSR2, "group"),
    ],
)
def test_a_signal_under_ddp(shell, unbroken_ddp, trip, signum, whom):
    interrupt_and_continue(shell, trip, signum, whom, *DDP)
    assert_same_run(unbroken_ddp, shell.folder / "run")


@pytest.mark.parametrize("options", [(), pytest.param(DDP, marks=pytest.mark.slow)])
def test_a_second_ctrl_c_quits_at_once(shell, options):
    command, _ = paused(shell, "train:3:0", *options)
    for _ in range(2):
        os.killpg(command.pid, signal.SIGINT)
        time.sleep(0.2)
    command.exits(130)
    wait_until(lambda: not command.processes(), 30)


def test_a_live_run_keeps_its_folder_and_a_dead_one_does_not(shell, unbroken):
    command, _ = paused(shell, "train:30:0")
    shell.train(*RUN).is_refused("in use by a live run")
    os.kill(command.pid, signal.SIGKILL)
    command.wait()
    shell.train(*RUN).succeeds()
    assert_same_run(unbroken, shell.folder / "run")


@pytest.mark.parametrize(
    ("trip", "words"),
    [
        ("train:15:1:raise", "the user's own bug"),
        ("setup:1:2:raise", "the user's own bug"),
        ("val:3:0:raise", "the user's own bug"),
        ("test:1:1:kill", "Rank 1 was killed by SIGKILL"),
        ("train:15:2:kill", "Rank 2 was killed by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_a_failing_rank_ends_the_job(shell, trip, words):
    command = shell.python(ROOT / "train.py", *RUN, *DDP, TRIP=trip)
    command.await_file(shell.folder / "tripped").wait(30)
    assert command.exits(1).count("Traceback") == trip.endswith("raise") and words in command.output
    result = result_of(shell.folder / "run")
    assert result["status"] == "failed" and words in result["error"]
    wait_until(lambda: not command.processes(), 30)


def test_ranks_listen_on_loopback_and_die_with_their_parent(shell):
    command, _ = paused(shell, "train:3:1", *DDP)
    sockets = [each for process in command.processes() for each in process.net_connections("inet")]
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1"}
    os.kill(command.pid, signal.SIGKILL)
    wait_until(lambda: not command.processes(), 30)


@pytest.mark.slow
def test_twenty_kills_in_mid_save(shell):
    options = (
        *("seed=0", "model.net.hidden_sizes=[512,512]", "model.net.dropout=0.1"),
        *("trainer.max_epochs=12", "trainer.limit_train_batches=6", "trainer.log_every_n_steps=1"),
        *("callbacks.model_checkpoint.save_top_k=2", "callbacks.provenance.snapshot=false"),
    )
    shell.train(*options, "hydra.run.dir=unbroken").succeeds()
    often = (*options, "callbacks.model_checkpoint.every_n_steps=1", "hydra.run.dir=run")
    folder, kills, generator = shell.folder / "run/checkpoints", 0, random.Random(0)
    while kills < 20:
        seen, command = set(folder.glob(".last*.partial")), shell.train(*often)
        wanted = len(seen) + generator.randint(1, 3)
        while len(seen) < wanted:
            assert command.poll() is None, command.output
            seen.update(folder.glob(".last*.partial"))
        os.kill(command.pid, signal.SIGKILL)
        command.wait()
        kills += any(folder.glob(".last*.partial"))
        for path in folder.glob("*.ckpt"):
            assert torch.load(path, weights_only=True)["format_version"] == 1
    shell.train(*often).succeeds()
    assert_same_run(shell.folder / "unbroken", shell.folder / "run")
    assert not list((shell.folder / "run").rglob("*.partial"))


def test_one_state_is_written_once(trained):
    names = ("last", "best", "epoch_002-step_000060")
    assert len({(trained / f"checkpoints/{name}.ckpt").stat().st_ino for name in names}) == 1


@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_checkpoints(shell):
    need_namespaces()
    options = "seed=0 trainer.max_epochs=3 callbacks.model_checkpoint.save_top_k=-1"
    options += " callbacks.provenance.snapshot=false"  # whose size grows with the project
    train = f"{sys.executable} {ROOT}/train.py {options} hydra.run.dir=small/run"
    mount = "mkdir small; mount -t tmpfs -o size=1500k tmpfs small"
    script = f"{mount}; {train}; status=$?; cp -r small/run .; exit $status"
    output = shell.start("unshare", "-m", "sh", "-c", script).exits(1)
    assert "Could not write" in output and "checkpoints/last.ckpt: No space left" in output
    assert "Traceback" not in output and result_of(shell.folder / "run")["status"] == "failed"
    assert checkpoint_of(shell.folder / "run")["global_step"] in (20, 40)
    shell.train("ckpt_path=run").succeeds()


class Poison(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, context):
        if context.progress.step == self.step:
            context.task.net[0].weight.data.fill_(math.nan)


@pytest.mark.parametrize(("step", "words"), [(9, "loss is nan at step 10"), (14, "after step 14")])
def test_nan_ends_the_run_and_replaces_no_checkpoint(tmp_path, step, words):
    data, callbacks = Data(points(), points(9, 1), batch_size=8), [ModelCheckpoint(), Poison(step)]
    with pytest.raises(Diverged, match=words):
        trainer().fit(Toy(), data, callbacks=callbacks, folder=tmp_path)
    assert {checkpoint_of(tmp_path, name)["global_step"] for name in ("last", "best")} == {7}


def test_a_diverged_run_is_marked_failed(shell):
    output = shell.train(
        "model/optimizer=sgd", "model.optimizer.lr=1e12", "hydra.run.dir=run"
    ).exits(1)
    result = result_of(shell.folder / "run")
    assert (
        result["status"] == "failed" and "at step" in result["error"] and "Traceback" not in output
    )


def test_a_failing_tracker_is_one_warning(caplog):
    class Offline(Rows):
        def log_scalars(self, scalars, step, epoch):
            raise ConnectionError("gone")

    rows = Rows()
    assert trainer().fit(Toy(), Data(points()), loggers=[Offline(), rows]).global_step == 2
    assert len(rows.rows) == 2 and caplog.text.count("gone") == 1


def test_state_that_would_not_load_is_refused_when_it_is_saved(tmp_path):
    class Odd(Callback):
        def state_dict(self):
            return {"path": tmp_path}

    with pytest.raises(UsageError, match="PosixPath"):
        trainer().fit(Toy(), Data(points()), callbacks=[Odd()], folder=tmp_path)
