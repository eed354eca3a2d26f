"""torchrun on two nodes and a real Slurm, each inside network namespaces of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from harness import (
    ROOT,
    Shell,
    assert_same_run,
    checkpoint_of,
    copy_project,
    need,
    need_namespaces,
    result_of,
    wait_until,
)

pytestmark = pytest.mark.slow

RUN = (
    *("model._target_=parts.Tripwire", "model.net.dropout=0.2", "model.net.batch_norm=true"),
    *("trainer.max_epochs=3", "data.crop_padding=1"),
)
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")


def namespace(shell):
    """The id of a process in a new namespace, and the prefix that runs a command there."""
    need_namespaces()
    # Without a second address on the loopback device, names don't resolve.
    script = "ip link set lo up; ip addr add 127.0.0.2/8 dev lo; echo ready; exec sleep 3600"
    holder = shell.start("unshare", "-n", "sh", "-c", script)
    wait_until(lambda: "ready" in holder.output)
    return holder.pid, ("nsenter", "-t", str(holder.pid), "-n")


def assert_like_unbroken(shell, run, ranks, trainer="ddp_sim"):
    options = (f"trainer={trainer}", f"trainer.devices={ranks}", f"seed={result_of(run)['seed']}")
    shell.train(*RUN, *options, "hydra.run.dir=unbroken").succeeds()
    assert_same_run(shell.folder / "unbroken", run)


def two_nodes(shell):
    """Each node's prefix. They are 10.9.0.1 and 10.9.0.2 on the interface `wire`."""
    (_, first), (pid, second) = namespace(shell), namespace(shell)
    wire = f"ip link add wire type veth peer name wire netns {pid}"
    shell.start(*first, *wire.split()).succeeds()
    for node, inside in enumerate([first, second]):
        script = f"ip addr add 10.9.0.{node + 1}/24 dev wire; ip link set wire up"
        shell.start(*inside, "sh", "-c", script).succeeds()
    return first, second


def test_two_nodes_agree_on_one_config_seed_and_folder(shell):
    commands = []
    for node, inside in enumerate(two_nodes(shell)):
        where = f"--nnodes 2 --node-rank {node} --nproc-per-node {node + 1} --master-addr 10.9.0.1"
        # As if only one of the nodes had counted a restart.
        program = ("--no-python", "env", f"TORCHELASTIC_RESTART_COUNT={node}", sys.executable)
        script = (*TORCHRUN, *where.split(), *program, ROOT / "train.py", *RUN)
        commands.append(shell.start(*inside, *script, GLOO_SOCKET_IFNAME="wire"))
    assert [command.succeeds().count("epoch 1/3") for command in commands] == [1, 0]
    (run,) = shell.folder.glob("logs/train/*")
    assert_like_unbroken(shell, run, 3)


def test_two_nodes_shard_a_copy_each_and_give_the_weights_of_one_process(shell):
    run = ("seed=0", "trainer.max_epochs=1", "model/optimizer=sgd")
    sharded = ("trainer=fsdp_sim", "trainer.shard_within_node=true", "hydra.run.dir=sharded")
    commands = []
    for node, inside in enumerate(two_nodes(shell)):
        where = f"--nnodes 2 --node-rank {node} --nproc-per-node 2 --master-addr 10.9.0.1"
        script = (*TORCHRUN, *where.split(), ROOT / "train.py", *run, *sharded)
        commands.append(shell.start(*inside, *script, GLOO_SOCKET_IFNAME="wire"))
    assert "2 ranks on each of 2 nodes" in "".join(command.succeeds() for command in commands)
    shell.train(*run, "hydra.run.dir=alone").succeeds()
    weights = [checkpoint_of(shell.folder / name)["state_dict"] for name in ("alone", "sharded")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_a_failure_to_connect_names_the_interface(shell):
    commands = []
    for node, inside in enumerate(two_nodes(shell)):
        env = {"RANK": str(node), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500"}
        commands.append(shell.start(*inside, sys.executable, ROOT / "train.py", *RUN, **env))
    # The rank that listens goes on waiting for two minutes.
    first = wait_until(lambda: [command for command in commands if command.poll() is not None])[0]
    first.is_refused("used the interface lo. Set GLOO_SOCKET_IFNAME", "lo, wire")


def test_a_stop_signal_ends_a_rank_that_waits_for_the_others_to_start(shell):
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    _, inside = namespace(shell)
    command = shell.start(
        *inside, sys.executable, ROOT / "train.py", "trainer.stop_timeout=1", **env
    )
    wait_until(lambda: ":29500" in shell.start(*inside, "ss", "-ltn").succeeds())
    os.kill(command.pid, signal.SIGTERM)
    assert "trainer.stop_timeout" in command.exits(143)


def test_torchrun_restarts_a_killed_worker(shell):
    options = ("--master-addr", "127.0.0.1", "--nproc-per-node", "3", "--max-restarts", "1")
    command = (*namespace(shell)[1], *TORCHRUN, *options, ROOT / "train.py", *RUN)
    assert "Continuing at step 20" in shell.start(*command, TRIP="train:30:1:kill").succeeds()
    (run,) = shell.folder.glob("logs/train/*")
    assert_like_unbroken(shell, run, 3)


def test_a_rank_that_raises_under_torchrun_is_shown_once(shell):
    options = ("--master-addr", "127.0.0.1", "--nproc-per-node", "2")
    command = (
        *namespace(shell)[1],
        *TORCHRUN,
        *options,
        ROOT / "train.py",
        *RUN,
        "hydra.run.dir=run",
    )
    output = shell.start(*command, TRIP="train:30:1:raise").exits(1)
    assert output.count("The run failed") == 1 and "the user's own bug" in output
    assert "own bug" in result_of(shell.folder / "run")["error"]


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    def __init__(self, inside, conf):
        self.prefix = (*inside, "env", f"SLURM_CONF={conf}")

    def ask(self, *command):
        return subprocess.run(
            [*self.prefix, *command], capture_output=True, text=True
        ).stdout.strip()

    def jobs(self, state="all"):
        return self.ask(
            "squeue", "-h", "-o", "%i", *(["-t", state] if state != "all" else [])
        ).split()

    def hurry(self):
        """A requeued job would wait for two minutes."""
        (job,) = wait_until(lambda: self.jobs("pending"))
        time.sleep(4)  # slurmd refuses a start in the second in which it revoked the last
        self.ask("scontrol", "update", f"jobid={job}", "StartTime=now", "TimeLimit=60")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    need(shutil.which("slurmctld") and shutil.which("munged"), "needs slurm-wlm and munge")
    need(os.getuid() == 0, "needs root to start Slurm")
    folder = tmp_path_factory.mktemp("slurm")
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder))
    # Slurm hands out any device files as GPUs. torch finds none, so the jobs run on the CPU.
    (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
    (folder / "key").write_bytes(os.urandom(128))
    for name in ("state", "spool"):
        (folder / name).mkdir()
    with Shell(folder) as shell:
        cluster = Slurm(namespace(shell)[1], folder / "slurm.conf")
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "log", "seed")]
        shell.start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        for daemon in ("slurmctld", "slurmd"):
            shell.start(*cluster.prefix, daemon, "-D")
        wait_until(lambda: cluster.ask("sinfo", "-h", "-o", "%t") == "idle")
        yield cluster
        cluster.ask("scancel", "--signal=KILL", "--full", "--user=root")


def interrupt(shell, slurm, event):
    wait_until((shell.folder / "tripped").exists)
    (job,) = slurm.jobs("running")
    if event == "time limit":  # within two minutes of it, Slurm's next round sends the warning
        slurm.ask("scontrol", "update", f"jobid={job}", "TimeLimit=2")
    else:
        slurm.ask("scontrol", "requeue", job)  # what preemption does
    slurm.hurry()


@pytest.mark.parametrize(
    ("tasks", "options", "event"),
    [
        (2, (), "time limit"),
        (2, (), "preemption"),
        (1, ("trainer=ddp_sim",), "time limit"),
        (2, ("trainer=fsdp_sim",), "preemption"),
    ],
)
def test_an_sbatch_job_is_requeued_and_ends_the_same(shell, slurm, tasks, options, event):
    shutil.copy(ROOT / "train.py", shell.folder)
    submit = ("sbatch", f"--ntasks-per-node={tasks}", ROOT / "scripts/train.sbatch", *RUN, *options)
    shell.start(*slurm.prefix, *submit, PYTHON=sys.executable, TRIP="train:30:1:listen").succeeds()
    interrupt(shell, slurm, event)
    wait_until(lambda: not slurm.jobs())
    output = next(shell.folder.glob("slurm-*.out")).read_text()
    assert "Continuing at step 30" in output and "asked for no GPU" not in output
    (run,) = shell.folder.glob("logs/slurm/[!.]*")
    assert_like_unbroken(
        shell, run, 2, options[0].removeprefix("trainer=") if options else "ddp_sim"
    )


@pytest.mark.parametrize("event", ["time limit", "preemption"])
def test_a_submitit_job_is_requeued_and_ends_the_same(shell, slurm, event):
    pytest.importorskip("submitit")
    options = ("-m", "hydra/launcher=slurm", "trainer=ddp_sim", "seed=5", "hydra.sweep.dir=sweep")
    script = (sys.executable, ROOT / "train.py", *options, *RUN)
    command = shell.start(*slurm.prefix, *script, TRIP="train:30:1:listen")
    interrupt(shell, slurm, event)
    assert "val/acc" in command.succeeds()
    (run,) = shell.folder.glob("sweep/seed-5*")
    assert "Continuing at step 30" in (run / "train.log").read_text()
    assert_like_unbroken(shell, run, 2)


def test_editing_is_safe_while_a_sweep_waits_in_the_queue(shell, slurm):
    pytest.importorskip("submitit")
    copy_project(shell.folder)
    (shell.folder / "mine.py").write_text(mine := "from torchbed.nets.mlp import MLP as Net")
    held = ("hydra/launcher=slurm", "+hydra.launcher.additional_parameters.hold=true")
    options = ("model.net._target_=mine.Net", "trainer.max_epochs=1", "hydra.sweep.dir=sweep")
    command = shell.start(
        *slurm.prefix, sys.executable, "train.py", "-m", *held, *options, "seed=3"
    )
    (job,) = wait_until(lambda: slurm.jobs("pending"))
    for name in ("mine.py", "src/torchbed/engine/update.py", "conf/model/mlp.yaml"):
        (shell.folder / name).write_text("raise SystemExit")
    slurm.ask("scontrol", "release", job)
    assert "finished  val/acc" in command.succeeds()
    (run,) = shell.folder.glob("sweep/seed-3*")
    assert (run / "code/mine.py").read_text() == mine


NO_LOCKS = """
#include <errno.h>
extern "C" int flock(int, int) { errno = ENOSYS; return -1; }
"""


def test_srun_needs_no_flock_and_says_that_it_has_no_gpu(shell, slurm):
    need(shutil.which("g++"), "needs g++")
    (shell.folder / "no_locks.cc").write_text(NO_LOCKS)
    shell.start("g++", "-shared", "-fPIC", "-o", "no_locks.so", "no_locks.cc").succeeds()
    program = ("env", f"LD_PRELOAD={shell.folder}/no_locks.so", sys.executable, ROOT / "train.py")
    output = shell.start(*slurm.prefix, "srun", "-n2", *program, *RUN).succeeds()
    assert output.count("asked for no GPU, and runs on the CPU") == 1
    (run,) = shell.folder.glob("logs/train/*")
    assert_like_unbroken(shell, run, 2)
