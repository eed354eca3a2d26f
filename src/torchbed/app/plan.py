"""What a job will do: its final config, its folder, and the checkpoint that it starts from."""

import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchbed.app import checks, stored
from torchbed.app.config import Config, differences, resolve, variables
from torchbed.app.overrides import key_of
from torchbed.app.trust import check_trust
from torchbed.utils.errors import UsageError
from torchbed.utils.files import write_json, write_text
from torchbed.utils.runs import (
    checkpoint_path,
    find_checkpoint,
    is_newest,
    read_config,
    read_result,
    run_folder_of,
)
from torchbed.utils.text import printable, show

HOW_LONG = re.compile(r"trainer\.(max_epochs|min_epochs|max_steps|max_time)")
WHERE = re.compile(
    r"trainer\.(accelerator|devices|strategy)|data\.num_workers|(paths|choices)\..*|"
    rf"trusted_targets|changes|.*\.download|{stored.OUTPUT_KEY.pattern}"
)


@dataclass
class Plan:
    config: Config
    folder: Path
    checkpoint: Path | None = None
    earlier: Config | None = None  # the config that the checkpoint was trained with
    in_place: bool = False  # `ckpt_path` names this very folder
    is_done: bool = False  # the folder holds this job's result already
    verbose: Any = False
    hydra_files: dict[str, str] = field(default_factory=dict)
    start_id: str = field(default_factory=lambda: secrets.token_hex(4))

    def write_config(self) -> None:
        text = yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True)
        write_text(self.folder / "config.yaml", text)
        for name, content in self.hydra_files.items():
            if not (path := self.folder / ".hydra" / name).exists():
                write_text(path, content)

    def write_result(self, status: str, **entries: Any) -> None:
        basics = {"metrics": {}, "global_step": 0, "seed": self.config["seed"]}
        result = {"status": status, **basics, **entries, "start_id": self.start_id}
        write_json(self.folder / "result.json", result)


def make_config(
    composed: DictConfig, hydra: DictConfig
) -> tuple[Config, Path | None, Config | None]:
    """The job's config, checked as far as that needs no torch; `ckpt_path`'s file and config."""
    config, checkpoint, saved = resolve(composed, hydra), None, None
    known = variables(composed)
    for typed in hydra.overrides.task if config.get("mode") else ():
        if re.match(r"(callbacks|logger)\b", key_of(typed)):
            raise UsageError(
                f"{typed}: an evaluation runs no callbacks or loggers, and writes its results "
                "to result.json. Leave it out."
            )
    if run := config.get("ckpt_path"):
        if not Path(run).exists():
            raise checks.missing_path("ckpt_path", run)
        saved, checkpoint = stored.load(Path(run), "best" if config.get("mode") else "last")
        config = stored.overlay(saved, config, hydra.overrides.task)
        config["ckpt_path"] = run
        known |= set(saved) - {"paths"}
    elif config.get("mode"):
        raise UsageError("Evaluation needs trained weights: ckpt_path=RUN")
    checks.check_quickly(config, known)
    return config, checkpoint, saved


def make_plan(composed: DictConfig, hydra: DictConfig, folder: Path) -> Plan:
    config, checkpoint, saved = make_config(composed, hydra)
    plan = Plan(config, folder.resolve(), checkpoint, saved)
    if config["ckpt_path"] and not config.get("mode"):
        source = run_folder_of(checkpoint) if checkpoint else Path(config["ckpt_path"]).resolve()
        chosen = hydra.mode == RunMode.MULTIRUN or "hydra.run.dir" in map(
            key_of, hydra.overrides.hydra
        )
        newest = source and (not checkpoint or is_newest(checkpoint, source))
        if source and newest and (not chosen or source == plan.folder):
            plan.folder, plan.in_place = source, True
        elif not chosen and plan.folder.parent.name == str(composed.name):
            plan.folder = plan.folder.parents[1] / str(config["name"]) / plan.folder.name
    verbose = hydra.verbose
    plan.verbose = list(verbose) if OmegaConf.is_list(verbose) else verbose
    parts = {"config": composed, "hydra": {"hydra": hydra}, "overrides": hydra.overrides.task}
    plan.hydra_files = {f"{name}.yaml": _as_yaml(part) for name, part in parts.items()}
    return plan


def meet_folder(plan: Plan) -> None:
    """Continues the run that the locked folder holds, if it is this one."""
    config, last = plan.config, checkpoint_path(plan.folder, "last")
    held, result = read_config(plan.folder), read_result(plan.folder) or {}
    is_saved = any(last.parent.glob("*.ckpt"))
    if held is None and is_saved:
        held = stored.load(plan.folder, "last")[0]
    if config.get("mode"):
        if held is not None and not held.get("mode"):
            raise UsageError(f"{plan.folder} holds a run. Give the evaluation a folder of its own.")
    elif held is not None:
        taken = {"seed": held.get("seed")} if config["seed"] is None else {}
        if plan.in_place:
            taken["ckpt_path"] = held.get("ckpt_path")  # where the run came from
        check_trust(taken, config["trusted_targets"])
        config.update(taken)
        changed = {k: x for k, x in differences(held, config).items() if not WHERE.fullmatch(k)}
        foreign = {key: x for key, x in changed.items() if not HOW_LONG.fullmatch(key)}
        # A start that failed before its first save left nothing to lose.
        if foreign and not plan.in_place and (is_saved or result.get("status") != "failed"):
            raise _another_experiment(plan.folder, foreign)
        plan.is_done = result.get("status") == "finished" and not changed
        if is_saved and not plan.is_done:
            plan.checkpoint, plan.earlier = find_checkpoint(plan.folder, "last"), held
            config.update({"changes": held["changes"]} if "changes" in held else {})
    if config["seed"] is None:
        config["seed"] = secrets.randbelow(2**31)


def _another_experiment(folder: Path, changed: dict[str, tuple[Any, Any]]) -> UsageError:
    lines = [f"  {key}: {show(old)} there, {show(new)} here" for key, (old, new) in changed.items()]
    shown = [*map(printable, lines[:6]), *([f"  and {len(lines) - 6} more"] if lines[6:] else [])]
    advice = "Choose another hydra.run.dir, or change that run with ckpt_path=..."
    return UsageError("\n".join([f"{folder} holds another experiment:", *shown, advice]))


def _as_yaml(part: Any) -> str:
    if isinstance(part, dict):
        plain: Any = {key: OmegaConf.to_container(x, enum_to_str=True) for key, x in part.items()}
    else:
        plain = OmegaConf.to_container(part, enum_to_str=True)
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(plain, Dumper=dumper, sort_keys=False, allow_unicode=True)
