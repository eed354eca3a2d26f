"""Trains a run's starts again, one after the other, each in a process with that start's code."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from torchbed.app.overrides import quote
from torchbed.extras.reproduce import code, settings
from torchbed.extras.reproduce.history import Start
from torchbed.utils import signals, sources
from torchbed.utils.errors import Interrupted
from torchbed.utils.files import write_text
from torchbed.utils.nested import Config, lookup
from torchbed.utils.runs import REPRODUCTION, Run

log = logging.getLogger(__name__)

CONTROL_MODULE = "reproduction_control"
STOPPED = 128 + signal.SIGTERM


class Replay:
    def __init__(
        self, run: Run, starts: list[Start], workspace: Path, typed: Sequence[str], is_current: bool
    ) -> None:
        self.run, self.starts, self.workspace = run, starts, workspace.resolve()
        self.typed, self.is_current = settings.parse_overrides(typed, starts), is_current
        self.copies: dict[Path | None, Path] = {}  # of the snapshots

    def train(self, output: Path) -> str | None:
        """Returns why the training failed, if it did."""
        for start in self.starts:  # first, so that a later start lacks nothing
            self._root(start)
            settings.as_primary_config(self._config(start, output), False)
        for number, start in enumerate(self.starts, 1):
            then = f"{start.record['processes']} process(es) of {start.record['threads']} thread(s)"
            span = f"from step {start.begin.step} to {start.end.step if start.end else 'the end'}"
            log.info("Start %d of %d: %s, on %s.", number, len(self.starts), span, then)
            status = self._train(start, output)
            if status == 0:  # if that is too early, the comparison shows it
                return None
            if not (status == STOPPED and start.end):
                error = Run(output, missing_ok=True).result.get("error") or "see its output above"
                return f"The training failed: {str(error).splitlines()[0]}"
        return None

    def _root(self, start: Start) -> Path:
        if self.is_current:
            return code.current_project()
        if start.code not in self.copies:
            self.copies[start.code] = copy = self.workspace / f"code-{len(self.copies)}"
            code.check_out(start, copy)
        return self.copies[start.code]

    def _config(self, start: Start, output: Path) -> Config:
        config = settings.config_for(start, output, self.typed, self.is_current)
        is_timed = config["trainer"].get("max_time") and not start.end
        control = {
            "_target_": f"{CONTROL_MODULE}.Control",
            "stop_at": list(start.end) if start.end else None,
            "out_of_time_at": self.run.result.get("global_step") if is_timed else None,
            "snapshot": None if self.is_current else str(self._root(start)),
        }
        return config | {"callbacks": {**(config.get("callbacks") or {}), REPRODUCTION: control}}

    def _train(self, start: Start, output: Path) -> int:
        config, root, files = self._config(start, output), self._root(start), self.workspace / "own"
        package = str(config["_target_"]).partition(".")[0]
        control = Path(__file__).with_name("control.py").read_text(encoding="utf-8")
        write_text(files / f"{CONTROL_MODULE}.py", control.replace(sources.PACKAGE.name, package))
        chdir = lookup(start.hydra, "job.chdir") is True
        write_text(files / "reproduction.yaml", settings.as_primary_config(config, chdir))
        if (output / "config.yaml").exists():  # or other settings would be another experiment
            write_text(output / "config.yaml", yaml.safe_dump(config))

        script = [str(root / "train.py")]
        if not (root / "train.py").is_file():
            script = ["-c", f"from {package}.app.cli import train; train()"]
        command = [sys.executable, *script, "--config-dir", str(files)]
        command += ["--config-name", "reproduction", f"hydra.run.dir={quote(output)}"]
        return _wait_for(command, self._directory(start), self._variables(start, root, files))

    def _directory(self, start: Start) -> str:
        """Where relative paths led then."""
        then = str(lookup(start.hydra, "runtime.cwd") or start.record.get("directory"))
        is_usable = os.path.isdir(then) and not Path(then).is_relative_to(self.run.folder.resolve())
        return then if is_usable and not self.is_current else os.getcwd()

    def _variables(self, start: Start, root: Path, files: Path) -> dict[str, str]:
        own = [] if self.is_current else code.python_path(start, root)
        path = [*map(str, [files, *own]), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {"PYTHONPATH": os.pathsep.join(path)}
        if not self.is_current:
            variables["PYTHONSAFEPATH"] = "1"  # the working directory has the present code
        threads, then = start.record["threads"], start.record.get("variables", {})
        variables |= {name: str(value) for name, value in then.items() if name not in variables}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        # MKL may take fewer threads, but not after `set_num_threads`, by which ranks share cores.
        were_shared = start.record["processes"] > 1 and "OMP_NUM_THREADS" not in then
        if were_shared or threads > (os.cpu_count() or 1):
            variables["MKL_DYNAMIC"] = "FALSE"
        return {**os.environ, **variables}


def _wait_for(command: list[str], directory: str, variables: dict[str, str]) -> int:
    with subprocess.Popen(command, cwd=directory, env=variables, stdout=subprocess.PIPE) as process:
        printer = threading.Thread(target=_pass_on, args=(process.stdout,), daemon=True)
        printer.start()
        while process.poll() is None and not signals.received:
            time.sleep(0.02)
        if signals.received:
            process.terminate()
        process.wait()
        printer.join(timeout=5)
    if signals.received:
        raise Interrupted(signals.received)
    return process.returncode


def _pass_on(lines: Iterable[bytes]) -> None:
    """Without the commands that a run suggests, whose files are about to be removed."""
    for line in lines:
        if not (line.startswith((b"Evaluate:", b"Interrupted.")) or b" ckpt_path=" in line):
            log.info("%s", line.decode(errors="replace").rstrip())
