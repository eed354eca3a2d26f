"""The code and the data that a run ran on, as its `result.json` and its checkpoints record them."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Any, Self

from torchbed.utils import file_checksums
from torchbed.utils.code_hashes import hash_code, hash_core, module_of
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import Config, lookup, nodes
from torchbed.utils.runs import Run, find_checkpoint
from torchbed.utils.snapshot import EXTERNAL

THEN = ">"  # A run that was resumed after a change has "OLD>NEW" as that checksum.
CONTENTS = "/*"  # After a folder's key, it stands for what the files there hold.

Checksums = dict[str, str]


@dataclass
class Version:
    """What is absent is unknown, and so differs from nothing."""

    code: Checksums = field(default_factory=dict)  # of the model's and the data's source files
    core: str = ""  # of the template's core
    files: Checksums = field(default_factory=dict)  # of the paths below `data`, by their keys
    samples: Checksums = field(default_factory=dict)  # of each split's, and of "all" before a split
    places: Checksums = field(default_factory=dict)  # of each split's indices and labels
    shared: dict[str, str] = field(default_factory=dict)  # how many of a split's were trained on
    follows_seed: bool = False  # whether the data was drawn by the run's seed
    split_revision: int = 1  # the earliest rules that choose the samples which the run scores

    @classmethod
    def read(cls, stored: Any) -> Self:
        """Takes what has the right form, since the file may be anyone's."""
        version = cls()
        for name in (each.name for each in fields(cls)):
            if type(value := lookup(stored, name)) is type(getattr(version, name)):
                if isinstance(value, dict):
                    value = {str(key): str(checksum) for key, checksum in value.items()}
                setattr(version, name, value)
        return version

    @classmethod
    def of_run(cls, run: Run, config: Config) -> Self:
        """For a run that recorded none, it reads the snapshot and `provenance.json`."""
        with suppress(UsageError):
            if "version" in (result := run.result):
                return cls.read(result["version"])
            for start in run.starts[-1:]:
                version = cls.read({"files": start.get("data")})
                version.files = _of_data(version.files)
                code = run.folder / Path(str(start.get("source"))).name
                version.code = _users_code_in(code.resolve(), *targets_of(config))
                return version
        return cls()

    @classmethod
    def now(cls, config: Config, modules: Iterable[str] = ()) -> Self:
        """What is known without building the data. `modules` count beside the config's targets."""
        files = _of_data(file_checksums.of_paths(config, ["data"]))
        for key in [key for key in files if os.path.isdir(str(lookup(config, key)))]:
            files[key + CONTENTS] = file_checksums.of_contents(lookup(config, key))
        return cls(hash_code([*targets_of(config), *modules]), hash_core(), files)

    def note_weights(self, path: str) -> None:
        """The first weights count as data. A run's folder may hold others tomorrow."""
        with suppress(UsageError):  # It may be another program's folder.
            path = str(find_checkpoint(Path(path), "best"))
        self.files |= file_checksums.of_paths({"weights_path": path}, ["weights_path"])

    def present_code(self, config: Config) -> Self:
        """Hashes this version's source files as they are now. It reads no data."""
        return type(self)(hash_code([*targets_of(config), *self.modules]), hash_core())

    @property
    def modules(self) -> list[str]:
        return [module_of(file) for file in self.code]

    def changed_code(self, now: Self, also_updates: bool = False) -> list[str]:
        """An update of the template may change any of its files, which then doesn't count."""
        is_updated = self.core != now.core and not also_updates
        changed = _changed(self.code, now.code)
        return [file for file in changed if not (is_updated and is_of_template(file))]

    def changed_data(self, now: Self) -> list[str]:
        stages = [each for each in _changed(self.samples, now.samples) if each != "all"]
        files = dict.fromkeys(key.removesuffix(CONTENTS) for key in _changed(self.files, now.files))
        return [*files, *(f"the {stage} split" for stage in stages)]

    def after(self, earlier: Self) -> None:
        """Notes what was otherwise at the run's earlier starts, which sets it apart in reports."""
        is_updated = self.core != earlier.core
        self.files |= {key: x for key, x in earlier.files.items() if key == "weights_path"}
        for name in ("code", "files", "samples"):
            own, before = getattr(self, name), getattr(earlier, name)
            for key in own.keys() & before.keys():
                if not (is_updated and is_of_template(key)):
                    is_same = _latest(before[key]) == own[key]
                    own[key] = before[key] if is_same else f"{before[key]}{THEN}{own[key]}"


def is_of_template(file: str) -> bool:
    return file.startswith("torchbed/")


def targets_of(config: Config) -> list[str]:
    found = nodes([config.get("model"), config.get("data")])
    return [node["_target_"] for _, node in found if isinstance(node.get("_target_"), str)]


@cache
def _users_code_in(snapshot: Path, *targets: str) -> Checksums:
    own = [name for name in targets if not name.startswith("torchbed.")]
    code = hash_code(own, [snapshot / "src", snapshot, snapshot / EXTERNAL])
    return {file: checksum for file, checksum in code.items() if not is_of_template(file)}


def _of_data(files: Checksums) -> Checksums:
    """A cache changes by itself."""
    return {key: x for key, x in files.items() if key.startswith("data.") and "cache" not in key}


def _changed(then: Checksums, now: Checksums) -> list[str]:
    return [key for key in then if key in now and _latest(then[key]) != now[key]]


def _latest(checksum: str) -> str:
    return checksum.rpartition(THEN)[2]
