"""What a job will do: its checked config, its folder, and the checkpoint that it resumes."""

import logging
from pathlib import Path
from random import SystemRandom
from uuid import uuid4

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchbed import migrate
from torchbed.app import changes, checks, gate, masking, paths, stored
from torchbed.app.commands import retyping
from torchbed.app.compare import differences
from torchbed.app.compose import absolute, resolve, typed_overrides, variables
from torchbed.app.graph import graph_nodes, graph_of, root_arguments
from torchbed.app.overrides import key_of
from torchbed.app.roles import KEEP_THE_RUN, UNDECLARED_PATH, Roles
from torchbed.utils import snapshot
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config, assign, join_key, lookup
from torchbed.utils.roles import Role
from torchbed.utils.runs import Run, find_checkpoint, is_newest, run_folder_of
from torchbed.utils.text import list_some, show

log = logging.getLogger(__name__)


class Plan:
    """A new run, a resumed one or a branch. Planning writes nothing, and ranks get a copy."""

    checkpoint: Path | None = None
    earlier: Config | None = None  # the config that the checkpoint was trained with
    in_place = False  # The run that `ckpt_path` names goes on in its own folder.
    is_done = False  # The folder holds this job's result already.

    def __init__(self, composed: DictConfig, hydra: DictConfig, folder: Path) -> None:
        """`folder` is the one that Hydra chose."""
        self.config, self.folder = resolve(composed, hydra), folder.resolve()
        self.start_id = uuid4().hex[:8]
        self.sweep = folder.parent if hydra.mode == RunMode.MULTIRUN else None
        self.job_callback = hydra.sweeper.get("job_callback") if self.sweep else None
        self.chdir = bool(hydra.job.chdir)
        # These become the files in `.hydra/`.
        self.unresolved = OmegaConf.to_container(composed, enum_to_str=True)
        self.hydra = OmegaConf.to_container(hydra, enum_to_str=True)
        self.yaml_files = dict(snapshot.composed)  # Other processes need these for the snapshot.
        self._typed_paths: Config = {}
        self.find_start(composed, hydra)

    @property
    def run(self) -> Run:
        return Run(self.folder, missing_ok=True)

    def find_start(self, composed: DictConfig, hydra: DictConfig) -> None:
        """Takes the config from `ckpt_path`, if that is set, and checks it."""
        if not self.config.get("ckpt_path"):
            self._typed_paths = paths.make_absolute(self.config, hydra.runtime.cwd)
            self.check(composed)
            return
        path = absolute(self.config["ckpt_path"], hydra.runtime.cwd)
        self.earlier, self.checkpoint, _ = stored.read(path, "last")
        self.config = stored.adopt(self.earlier, self.config, hydra)
        self.check(composed)
        checks.check_targets(self.graph_to_build())  # A misspelt key would count as a fixed one.

        # A run goes on in its own folder from its newest checkpoint. All else is a branch.
        source = run_folder_of(self.checkpoint) if self.checkpoint else Path(path).resolve()
        has_own_folder = self.sweep or "hydra.run.dir" in map(
            key_of, typed_overrides(hydra, "hydra")
        )
        is_at_newest = source and (not self.checkpoint or is_newest(self.checkpoint, source))
        if source and is_at_newest and (not has_own_folder or source == self.folder):
            self.folder, self.in_place = source, True
        elif not has_own_folder and self.folder.parent.name == str(composed.name):
            # Hydra made the path from the default name, and the branch has the run's.
            self.folder = self.folder.parents[1] / str(self.config["name"]) / self.folder.name
        changes.refuse_fixed(self.earlier, self.config, is_branch=not self.in_place)
        if source:
            changes.warn_of_stale_interpolations(
                Run(source, missing_ok=True), self.earlier, self.config
            )

    def check(self, composed: DictConfig) -> None:
        """Finds the mistakes that can be found without torch."""
        # A stored config has further keys: the user's variables, and records such as `changes`.
        stored_keys = set(self.earlier or ()) - {"paths"}
        checks.check_without_torch(self.config, variables(composed) | stored_keys)
        graph = self.graph_to_build()
        paths.check_inputs({key: x for key, x in graph.items() if not isinstance(x, dict)})

    def enter_folder(self) -> None:
        """Resumes the run that the folder holds, or refuses the folder. It is locked by now."""
        existing = self.run.config
        if not existing and self.run.checkpoints:
            existing = stored.read(str(self.folder), "last").config
        if existing:
            stored.check_form(existing, self.folder)
            self._resume(existing)
        if self.config["seed"] is None:
            self.config["seed"] = SystemRandom().randrange(2**31)

    def graph(self) -> Config:
        return graph_of(self.config)

    def graph_to_build(self) -> Config:
        """Returns the graph with its secrets, and without pretrained weights that go unused."""
        graph = self.graph()
        if self.checkpoint:
            roles = Roles(graph)
            for key, node in graph_nodes(graph):
                node |= {
                    name: None for name in node if roles.has(join_key(key, name), Role.PRETRAINED)
                }
        return with_secrets(graph)

    def _resume(self, existing: Config) -> None:
        config, status, checkpoints = (
            self.config,
            self.run.result.get("status"),
            self.run.checkpoints,
        )
        inherited = {"seed": existing.get("seed")} if config["seed"] is None else {}
        if self.in_place:
            inherited["ckpt_path"] = existing.get("ckpt_path")  # It says where the run came from.
        gate.check_calls(inherited, config["trusted_targets"])
        config.update(inherited)
        migrate.keep_image_size(existing, config)
        checks.check_arguments("", config["_target_"], root_arguments(config))
        for key, value in self._typed_paths.items():
            # A value like "imdb" was stored as a name, if that folder has only been made since.
            if lookup(existing, key) == value:
                assign(config, key, value)

        roles, is_changed, conflicts = Roles(config), False, []
        for key, (old, new) in differences(existing, config).items():
            if key == "changes" or roles.has(key, *KEEP_THE_RUN):
                continue
            if roles.has(key, UNDECLARED_PATH):
                log.warning("%s was %s in this run, and is now %s.", key, show(old), show(new))
                continue
            is_changed = True
            if not roles.has(key, Role.LIMIT):
                conflicts.append(f"\n  {key}: {show(old)} there, {show(new)} here")
        has_nothing_to_lose = status == "failed" and not checkpoints
        if conflicts and not (self.in_place or has_nothing_to_lose):
            raise UsageError(
                f"{self.folder} holds another experiment:{list_some(conflicts, 6)}\n"
                "Choose another hydra.run.dir, or change that run with ckpt_path=..."
            )
        self.is_done = status == "finished" and not is_changed
        if checkpoints and not self.is_done:
            self.checkpoint, self.earlier = find_checkpoint(self.folder, "last"), existing
            if "changes" in existing:
                config["changes"] = existing["changes"]


def with_secrets(tree: Config) -> Config:
    """Returns a copy with the secrets' values, and asks for those that are only stored masks."""
    # A stored mask is never filled in, or a stranger's run could read any of your variables.
    if missing := masking.masked_values(revealed := masking.revealed(tree)):
        typed = " ".join(retyping(key, value) for key, value in missing.items())
        raise UsageError(
            f"The run doesn't store the secret in {', '.join(missing)}. If you trust the run "
            f"with yours, type it again:\n  {typed}"
        )
    return revealed
