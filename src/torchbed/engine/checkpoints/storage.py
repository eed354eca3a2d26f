"""How a strategy's ranks write and read checkpoints. Here, the main rank writes one file."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from torchbed.engine.checkpoints import files
from torchbed.engine.checkpoints.files import Checkpoint
from torchbed.engine.containers import on_host
from torchbed.engine.folder_watch import FolderWatch
from torchbed.engine.ranks import Ranks


class Storage:
    """Every rank calls each method, so a subclass may communicate in them."""

    version = files.FORMAT_VERSION

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.writes = ranks.is_main  # whether this rank has a part in a checkpoint

    def check_folder(self, folder_watch: FolderWatch) -> None:
        """Called before a fit that will save."""

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Called on the ranks that write, with the parts' states."""

    def writer(self, checkpoint: Checkpoint, path: Path) -> Callable[[], None]:
        """Returns what this rank has to do, which a thread may run."""
        return partial(files.write, on_host(checkpoint), path) if self.writes else lambda: None

    def read(self, path: Path) -> Checkpoint:
        """The checkpoint that a fit continues. Its parts go through `fetch` before their use."""
        return files.read(path)

    def fetch(self, state: Any, parameters: Mapping[Any, Tensor] | None = None) -> Any:
        """This rank's copy of a part. `parameters` has those that the part's keys may name."""
        return files.fetch(state)

    def read_weights(self, path: Path) -> dict[str, Any]:
        """The weights for evaluation. Only the main rank need see the file."""
        saved = files.read(path, lazily=True) if self.ranks.is_main else {}
        return self.ranks.weights_from_main(files.fetch(saved.get("state_dict", {})))
