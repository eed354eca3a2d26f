"""`hydra.launcher.wait=false`: submits what a grid lacks, and says how its jobs stand."""

import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from omegaconf import OmegaConf

from torchbed import extras
from torchbed.app.commands import short_path
from torchbed.app.logs import CONTROL
from torchbed.app.outcome import Outcome
from torchbed.app.sweep import Job, Sweep
from torchbed.extras.slurm.queue import Queue
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import lookup
from torchbed.utils.text import list_some

log = logging.getLogger(__name__)

STATES = ("queued", "running", "failed", "finished")


def run(sweep: Sweep, jobs: Mapping[str, Job]) -> Outcome | None:
    if sweep.waits:
        (queue := Queue(sweep.folder)).forget_ended()
        if queue.states:
            raise UsageError(
                f"Slurm still has {len(queue.states)} job(s) of {short_path(sweep.folder)}. To "
                "see how they stand, add hydra/launcher=slurm hydra.launcher.wait=false."
            )
        return None
    _check_command(sweep)
    with sweep.locked():
        # Slurm is asked first, so that a job which ends meanwhile is found to have its result.
        (queue := Queue(sweep.folder)).forget_ended()
        if not queue.states:
            shutil.rmtree(sweep.folder / CONTROL, ignore_errors=True)
        if changed := [short_path(Path(path)) for path in queue.changed_yaml()]:
            log.warning(
                "%s changed since the first submission. The jobs that were submitted before keep "
                "their settings. To repeat them, choose another folder.",
                list_some(changed),
            )
        ended = ("finished",) if sweep.retries_failed else ("finished", "failed")
        results = {name: sweep.run_in(name).result for name in jobs}
        missing = {
            name: job
            for name, job in jobs.items()
            if name not in queue.states and results[name].get("status") not in ended
        }
        notes = {
            name: _why_submitted(sweep, queue.ids.get(name), results[name]) for name in missing
        }
        if missing:
            with sweep.copying_code(keep=True) as code:
                queue.add(_submit(sweep, missing), code)
        states = {name: queue.states.get(name) or results[name]["status"] for name in jobs}
        for name, job in jobs.items():
            note = notes.get(name) or _ending(results[name], states[name])
            log.info("%s", f"{sweep.label(job)}  {states[name]}  {note}".rstrip())
        return _conclude(sweep, states, submitted=len(missing))


def _check_command(sweep: Sweep) -> None:
    if not sweep.config.hydra.launcher._target_.endswith(".SlurmLauncher"):
        raise UsageError("hydra.launcher.wait=false goes with hydra/launcher=slurm.")
    if "${now:" in str(lookup(OmegaConf.to_container(sweep.config.hydra), "sweep.dir")):
        raise UsageError(
            "With hydra.launcher.wait=false, a later command has to find the sweep's folder. "
            "Name it: hydra.sweep.dir=logs/NAME"
        )
    if not shutil.which("sbatch"):
        raise UsageError("hydra/launcher=slurm needs Slurm, and this machine has no sbatch.")


def _submit(sweep: Sweep, jobs: Mapping[str, Job]) -> dict[str, str]:
    """Returns the jobs' ids. It makes the calls of Hydra's launcher, which would go on to wait."""
    import submitit
    from hydra_plugins.hydra_submitit_launcher.config import BaseQueueConf

    launcher = sweep.make_launcher()
    general = BaseQueueConf.__dataclass_fields__
    options = {key if key in general else f"slurm_{key}": x for key, x in launcher.params.items()}
    folder, requeues = options.pop("submitit_folder"), options.pop("slurm_max_num_timeout")
    executor = submitit.AutoExecutor(folder, "slurm", slurm_max_num_timeout=requeues)
    executor.update_parameters(**options)
    calls = [
        (sweep.placed(job, name), "hydra.sweep.dir", number, name, Singleton.get_state())
        for number, (name, job) in enumerate(jobs.items())
    ]
    try:
        submitted = executor.map_array(launcher, *zip(*calls, strict=True))
    except submitit.core.utils.FailedJobError as error:
        reason = str(error).strip().rpartition("\n")[2]
        raise UsageError(f"Slurm refused the jobs: {reason}") from None
    return {name: job.job_id for name, job in zip(jobs, submitted, strict=True)}


def _why_submitted(sweep: Sweep, earlier_id: str | None, result: dict[str, Any]) -> str:
    if result.get("status") == "failed":
        return "again, after it failed"
    if earlier_id is None:
        return "just submitted"
    logs = Path(str(sweep.config.hydra.launcher.submitit_folder).replace("%j", str(earlier_id)))
    return f"again, since it ended without a result: see {short_path(logs.absolute())}"


def _ending(result: dict[str, Any], state: str) -> str:
    metric = result.get("optimized_metric")
    if state == "finished" and (score := result.get("metrics", {}).get(metric)) is not None:
        return f"{metric} {score:.4f}"
    return str(result.get("error")).partition("\n")[0] if state == "failed" else ""


def _conclude(sweep: Sweep, states: dict[str, str], submitted: int) -> Outcome:
    counts = Counter(states.values())
    total = ", ".join(f"{counts[state]} {state}" for state in STATES)
    log.info("\n%s. Submitted %d job(s) now.", total, submitted)
    if counts["failed"]:
        log.info("To submit the failed jobs again, add hydra.launcher.retry_failed=true once.")
    if not (waiting := counts["queued"] + counts["running"]):
        return sweep.conclude(list(map(sweep.run_in, states)))
    if counts["finished"]:
        log.info("")
        extras.after_sweep(sweep.folder)
    log.info("%d job(s) have no score yet. Repeat this command to see how they stand.", waiting)
    return Outcome("failed" if counts["failed"] else "finished")
