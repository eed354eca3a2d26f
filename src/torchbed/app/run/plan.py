"""What a job will do: its final config, its folder, and the checkpoint that it starts from."""

import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import yaml
from omegaconf import DictConfig, OmegaConf

from torchbed.app.config import checks, masking, paths
from torchbed.app.config.build import without_pretrained
from torchbed.app.config.graph import graph_of
from torchbed.app.config.roles import Roles
from torchbed.app.config.values import Config, typed_overrides, variables
from torchbed.app.launch.outcome import Outcome
from torchbed.utils import imports
from torchbed.utils.files import write_json, write_text
from torchbed.utils.links import own_folder
from torchbed.utils.runs import Run
from torchbed.utils.text import redact


@dataclass
class Plan(ABC):
    """`TrainingPlan` and `EvaluationPlan` hold all that differs between the two programs."""

    config: Config
    folder: Path
    checkpoint: Path | None = None
    earlier: Config | None = None  # the config that the checkpoint was trained with
    is_done: bool = False  # the folder holds this job's result already
    verbose: Any = False
    chdir: bool = False  # whether the job's working directory is its folder
    hydra_files: dict[str, str] = field(default_factory=dict)
    start_id: str = field(default_factory=lambda: secrets.token_hex(4))
    files_read: dict[str, bytes] = field(default_factory=dict)  # by the process that planned
    job_callback: str | None = None  # the import path of a callback that a sweeper adds

    slow_imports: ClassVar[tuple[str, ...]] = ()  # beyond those that the config names

    @classmethod
    @abstractmethod
    def make(cls, composed: DictConfig, hydra: DictConfig, folder: Path) -> Self:
        """Plans the job without writing anything. `folder` is the one that Hydra chose."""

    @abstractmethod
    def enter_folder(self) -> None:
        """Adapts the plan to what its folder holds, or refuses the folder. It is locked by now."""

    def graph(self) -> Config:
        """The part of the config that this kind of job needs."""
        return graph_of(self.config)

    def graph_to_build(self) -> Config:
        """With its secrets, and without the pretrained weights that a checkpoint replaces."""
        graph = without_pretrained(self.graph()) if self.checkpoint else self.graph()
        masking.refuse_missing_secrets(graph)
        return masking.revealed(graph)

    def next_steps(self, outcome: Outcome) -> list[str]:
        """The lines with which the job's output ends."""
        return []

    @property
    def run(self) -> Run:
        return Run(self.folder, missing_ok=True)

    def check(self, composed: DictConfig) -> None:
        """Finds the mistakes that can be found without torch."""
        stored_keys = set(self.earlier or ()) - {"paths"}  # the run's variables and records
        checks.check_quickly(self.config, variables(composed) | stored_keys)
        graph = self.graph_to_build()
        paths.check_root_inputs(graph)
        paths.check_data_root(graph["data"], self.config["choices"].get("data"))

    def keep_hydra_settings(self, composed: DictConfig, hydra: DictConfig) -> None:
        """Ranks have no Hydra, so the plan carries what they need of it."""
        verbose = hydra.verbose
        self.verbose = list(verbose) if OmegaConf.is_list(verbose) else verbose
        self.chdir = bool(hydra.job.chdir)
        contents = {
            "config.yaml": OmegaConf.to_container(composed, enum_to_str=True),
            "hydra.yaml": {"hydra": OmegaConf.to_container(hydra, enum_to_str=True)},
            "overrides.yaml": typed_overrides(hydra),
        }
        self.hydra_files = {name: _as_yaml(content) for name, content in contents.items()}
        self.files_read = dict(imports.as_read)

    def write_config(self) -> None:
        config, masks = masking.stored_form(self.config), masking.masks_of(self.config)
        text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        write_text(self.folder / "config.yaml", text)
        own_folder(self.folder / ".hydra", keep="*.yaml")
        for name, content in self.hydra_files.items():
            if not (path := self.folder / ".hydra" / name).exists():
                write_text(path, redact(content, masks))

    def write_keys(self) -> None:
        write_text(self.folder / "keys.yaml", _as_yaml(Roles(self.config).describe()))

    def write_result(self, status: str, **entries: Any) -> None:
        basics = {"metrics": {}, "global_step": 0, "seed": self.config["seed"]}
        result = {"status": status, **basics, **entries, "start_id": self.start_id}
        write_json(self.folder / "result.json", result)


def _as_yaml(content: Any) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(content, Dumper=dumper, sort_keys=False, allow_unicode=True)
