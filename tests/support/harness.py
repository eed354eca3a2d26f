"""Real processes for tests. Most are forked from a server that has imported torch already."""

import csv
import json
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import zipfile
from contextlib import suppress
from importlib import import_module
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

from torchbed import extras

ROOT = Path(__file__).resolve().parents[2]
TESTS = ROOT / "tests"
FASHION = Path("/usr/share/datasets/fashion-mnist")

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "harness",
        "hypothesis",
        "sklearn.metrics",
        "torchdata.stateful_dataloader",
        "torchmetrics",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torchbed.app.cli",
        "torchbed.app.recorder",
        "torchbed.callbacks.model_summary",
        "torchbed.callbacks.progress_bar",
        "torchbed.callbacks.provenance",
        "torchbed.data.custom",
        "torchbed.data.digits",
        "torchbed.extras.fsdp.strategy",  # One that is missing is passed over.
        "torchbed.loggers.tensorboard",
        "torchbed.nets.mlp",
        "torchbed.tasks.classifier",
        "torchvision",
        "torchbed.app.launch.warm_up",
        "torchbed.app.launch.preload",  # It freezes the heap, which makes forks cheaper.
    ]
)


def need(condition, reason):
    """Skips on a machine that lacks something, except in CI, which has installed it."""
    if not condition:
        (pytest.fail if os.environ.get("TORCHBED_SKIP_NOTHING") else pytest.skip)(reason)


def need_extra(*names):
    """Skips in a fork that has deleted one of them."""
    if deleted := set(names) - set(extras.present()):
        pytest.skip(f"needs extras/{min(deleted)}")


def need_namespaces():
    works = shutil.which("ip") and not subprocess.run(["unshare", "-nm", "true"]).returncode
    need(works, "needs iproute2 and the right to make namespaces")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Command:
    """A process in a session of its own, with its output in a file."""

    def __init__(self, pid, poll, log):
        self.pid, self.poll, self.log = pid, poll, log

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, seconds=600):
        try:
            wait_until(lambda: self.poll() is not None, seconds)
        except AssertionError:
            pytest.fail(f"still running:\n{self.output}")
        need_extra(*re.findall(r"extras/(\w+), which has been deleted", self.output))
        return self.poll()

    def exits(self, code):
        assert self.wait() == code, self.output
        return self.output

    def succeeds(self):
        return self.exits(0)

    def is_refused(self, *words, code=1):
        """A short error that holds all the words."""
        output = self.exits(code)
        assert len(output.splitlines()) <= 10 and "Traceback" not in output, output
        assert all(word in output for word in words), output

    def await_file(self, path):
        wait_until(lambda: path.exists() or self.poll() is not None)
        assert path.exists(), self.output
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


class Shell:
    """Runs commands in one folder, and ends those that are left."""

    def __init__(self, folder):
        self.folder, self.commands = folder, []
        self.logs = Path(tempfile.mkdtemp())
        self.numbers = count()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for command in self.commands:
            for process in command.processes() if command.poll() is None else ():
                with suppress(psutil.Error):
                    process.kill()
        shutil.rmtree(self.logs)

    def train(self, *arguments, **env):
        return self._fork("train", arguments, env)

    def eval(self, *arguments, **env):
        return self._fork("eval", arguments, env)

    def check(self, *arguments, **env):
        need_extra("check")
        return self._fork("check", arguments, env)

    def reproduce(self, *arguments, **env):
        need_extra("reproduce")
        return self._fork("reproduce", arguments, env)

    def report(self, *arguments, **env):
        need_extra("report")
        return self._fork("report", arguments, env)

    def python(self, *arguments, **env):
        return self.start(sys.executable, *arguments, **env)

    def start(self, *arguments, **env):
        log = self._new_log()
        with log.open("ab") as file:
            process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=self.folder,
                env=self.environment(env),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.commands.append(Command(process.pid, process.poll, log))
        return self.commands[-1]

    def environment(self, extra):
        path = os.pathsep.join(filter(None, [extra.get("PYTHONPATH"), os.environ["PYTHONPATH"]]))
        return {**os.environ, "CUDA_VISIBLE_DEVICES": "", **extra, "PYTHONPATH": path}

    def _fork(self, program, arguments, env):
        log = self._new_log()
        options = (program, list(map(str, arguments)), self.folder, self.environment(env), log)
        process = FORKS.Process(target=_run_program, args=options)
        process.start()
        self.commands.append(Command(process.pid, lambda: process.exitcode, log))
        return self.commands[-1]

    def _new_log(self):
        log = self.logs / str(next(self.numbers))
        log.touch()
        return log


def _run_program(program, arguments, folder, env, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = [str(ROOT / f"{program}.py"), *arguments]
    from torchbed.app import cli

    programs = {"train": cli.train, "eval": cli.evaluate}
    (programs.get(program) or import_module(f"torchbed.extras.{program}.cli").main)()


def on_ranks(size, function, *arguments):
    """Every rank's return value. One rank runs in this process."""
    if size == 1:
        return [function(*arguments)]
    with tempfile.TemporaryDirectory() as folder:
        options = [(rank, size, Path(folder), function, arguments) for rank in range(size)]
        processes = [FORKS.Process(target=_run_rank, args=each) for each in options]
        for process in processes:
            process.start()
        try:
            codes = lambda: [process.exitcode for process in processes]  # noqa: E731
            wait_until(lambda: None not in codes() or any(codes()), 120)
        finally:
            for process in processes:
                process.kill()
        errors = [path.read_text() for path in Path(folder).glob("*.error")]
        assert not errors, "\n".join(errors)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]


def _run_rank(rank, size, folder, function, arguments):
    from torchbed.engine.rendezvous import join_ranks, leave_ranks

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    multiprocessing.set_start_method(None, force=True)
    try:
        join_ranks(f"file://{folder}/store")
        (folder / str(rank)).write_bytes(pickle.dumps(function(*arguments)))
        leave_ranks()
    except BaseException:
        (folder / f"{rank}.error").write_text(traceback.format_exc())
        os.kill(os.getpid(), signal.SIGKILL)


def logs_in(folder):
    """What the jobs of a sweep have logged."""
    return "".join(path.read_text() for path in sorted(folder.rglob("train.log")))


def result_of(run):
    return json.loads((run / "result.json").read_text())


def checkpoint_of(run, name="last"):
    path = run / "checkpoints" / f"{name}.ckpt"
    if zipfile.is_zipfile(path):
        return torch.load(path, weights_only=True)
    from torchbed.engine.checkpoints import read

    return read(path)


def shards_named_in(run):
    indexes = [path for path in run.glob("checkpoints/*.ckpt") if not zipfile.is_zipfile(path)]
    return {json.loads(path.read_text())["shards"] for path in indexes}


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def summary_of(sweep):
    """The rows of the report with which a sweep ends."""
    need_extra("report")
    return rows_of(sweep / "summary.csv")


def report_rows(*folders):
    """The rows into which a report pools the runs in these folders."""
    need_extra("report")
    from torchbed.extras.report.finding import find_runs
    from torchbed.extras.report.table import Table

    return Table(find_runs(folders)).rows


def column_of(run, name):
    rows = rows_of(run / "metrics.csv")
    return [(int(row["step"]), float(row[name])) for row in rows if row.get(name)]


def curves_of(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    return {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def _without_timings(values):
    return {name: x for name, x in values.items() if not name.startswith(("speed/", "memory/"))}


def assert_same_run(first, second):
    """Weights, optimizer state, kept files and logs, bit for bit."""
    names = sorted(path.stem for path in first.glob("checkpoints/*.ckpt"))
    assert "last" in names
    assert names == sorted(x.stem for x in second.glob("checkpoints/*") if x.name != "shards")
    assert len(list(first.glob("checkpoints/shards/*"))) == len(shards_named_in(second))
    assert {path.name for path in second.glob("checkpoints/shards/*")} == shards_named_in(second)
    for name in names:
        one, other = checkpoint_of(first, name), checkpoint_of(second, name)
        assert (one["epoch"], one["global_step"]) == (other["epoch"], other["global_step"])
        assert_identical(one["state_dict"], other["state_dict"])
        assert_identical(one["state"]["task"]["weights"], other["state"]["task"]["weights"])
        for key in [key for key in one["state"] if key.startswith("optimizer/")]:
            states = [each["state"][key]["optimizer"]["state"] for each in (one, other)]
            assert_identical(*states)
    rows = [list(map(_without_timings, rows_of(run / "metrics.csv"))) for run in (first, second)]
    assert rows[0] == rows[1]
    if (first / "tensorboard").exists():
        assert _without_timings(curves_of(first)) == _without_timings(curves_of(second))
    if (first / "result.json").exists():
        assert result_of(first)["metrics"] == result_of(second)["metrics"]
        assert result_of(second)["status"] == "finished"


def put_fashion_mnist(data_dir):
    need(FASHION.exists(), "needs Debian's dataset-fashion-mnist")
    shutil.copytree(FASHION, data_dir / "FashionMNIST/raw")


def copy_project(folder):
    ignored = shutil.ignore_patterns("*-pytest-*.pyc", "local")  # Other bytecode saves time.
    for name in ("src", "conf", "tests", "scripts", "docs", "benchmarks"):
        if (ROOT / name).exists():
            shutil.copytree(ROOT / name, folder / name, ignore=ignored)
    for path in filter(os.path.isfile, [*ROOT.glob("[!.]*"), ROOT / ".gitignore"]):
        shutil.copy(path, folder)
