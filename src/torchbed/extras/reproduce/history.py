"""A run as a list of starts, each with its code, its settings and the point at which it stopped."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torchbed.app.stored import check_form
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config
from torchbed.utils.runs import Run, run_folder_of

EVENTS = ("update", "validation", "epoch")  # in the order in which they end at one step
MOST_BRANCHINGS = 50


class Point(NamedTuple):
    """A moment in the training: after this step's update, validation or epoch."""

    step: int
    event: int  # an index into EVENTS


@dataclass
class Start:
    run: Run  # for the first starts of a branch, its source
    record: dict[str, Any]  # its entry in provenance.json
    config: Config
    begin: Point
    end: Point | None = None  # None where it trains to the run's end

    @property
    def hydra(self) -> Config:
        """Hydra's settings at the run's first start."""
        return self.run.read(".hydra/hydra.yaml").get("hydra") or {}

    @property
    def code(self) -> Path | None:
        name = self.record.get("source")
        return self.run.folder / Path(name).name if name else None


def read_history(run: Run, stop: Point | None) -> list[Start]:
    """The starts whose work is in the run's weights, up to `stop`."""
    if run.config.get("mode"):
        raise _cannot(run, "it is an evaluation. Give the run that it scored")
    if not run.config:
        raise _cannot(run, "a script made it, and it has no config.yaml. Run that script again")
    starts = _starts_of(run, MOST_BRANCHINGS)
    if starts[-1].config != run.read("config.yaml"):
        raise _cannot(
            run,
            "config.yaml is not what its last recorded start had. It was edited, or the run was "
            "continued without callbacks.provenance",
        )
    lasting: list[Start] = []
    for start in starts:  # what came after the checkpoint that a start continued was lost
        lasting = [*(each for each in lasting if each.begin < start.begin), start]
    lasting = [each for each in lasting if stop is None or each.begin < stop]
    for start, end in zip(lasting, [*(each.begin for each in lasting[1:]), stop], strict=True):
        start.end = end
    return lasting


def last_point_at(step: int, rows: list[dict[str, float]]) -> Point:
    """As far as the logged rows tell. Only an epoch's end has training means."""
    names = [name for row in rows if row.get("step") == step for name in row]
    if any(name.startswith("train/") and not name.endswith("_step") for name in names):
        return Point(step, EVENTS.index("epoch"))
    was_validated = any(name.startswith("val/") for name in names)
    return Point(step, EVENTS.index("validation" if was_validated else "update"))


def _starts_of(run: Run, branchings: int) -> list[Start]:
    if not (records := run.starts):
        raise _cannot(run, "it has no provenance.json, since it ran without callbacks.provenance")
    starts = [_read_start(run, record) for record in records]
    if any(start.begin.step == 0 for start in starts):
        return starts
    # A branch has its source's history up to the checkpoint that it began from.
    parent = Path(str(records[0].get("parent_checkpoint")))
    folder = run_folder_of(parent)
    source = Run(folder, missing_ok=True) if folder else run
    if not (branchings and source.starts) or source.folder.resolve() == run.folder.resolve():
        raise _cannot(
            run,
            f"its record begins at step {starts[0].begin.step}, from {parent}, and the record of "
            "the steps before is not there. If that run has moved, link its old place to it",
        )
    began = str(records[0].get("started"))
    earlier = _starts_of(source, branchings - 1)
    return [*(each for each in earlier if str(each.record.get("started")) <= began), *starts]


def _read_start(run: Run, record: dict[str, Any]) -> Start:
    step = record.get("first_step")
    counts = (step, record.get("processes"), record.get("threads"))
    kinds = {"hardware": dict, "packages": dict, "data": dict, "left_out": dict, "source": str}
    kinds |= {"python_path": list, "project": str, "directory": str, "requirements": str}
    kinds["variables"] = dict
    has_kinds = all(isinstance(record.get(key, kind()), kind) for key, kind in kinds.items())
    if not (has_kinds and isinstance(step, int) and all(type(x) is int and x >= 0 for x in counts)):
        raise _cannot(run, "its provenance.json is damaged. Restore it")
    is_recorded = "config" in record
    name = f"starts/{Path(str(record['config'])).name}" if is_recorded else "config.yaml"
    if not (config := run.read(name)):
        raise _cannot(run, f"it lacks {name}. Restore that file")
    check_form(config, run.folder / name)
    if not all(isinstance(config.get(key), dict) for key in ("model", "data", "trainer", "paths")):
        raise _cannot(run, f"{name} is not a run's config. Restore it")
    if not is_recorded and config.get("changes"):
        raise _cannot(
            run,
            f"its settings changed on the way ({'; '.join(map(str, config['changes']))}), and it "
            "has no record of each start's",
        )
    if step == 0:
        return Start(run, record, config, Point(0, 0))
    if record.get("first_after") in EVENTS:
        return Start(run, record, config, Point(step, EVENTS.index(record["first_after"])))
    return Start(run, record, config, last_point_at(step, run.metrics))


def _cannot(run: Run, reason: str) -> UsageError:
    return UsageError(f"{run.folder} can't be reproduced: {reason}.")
