import html
import logging
import os
import uuid
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from torchbed.engine import Logger, Role
from torchbed.engine.loggable import as_pixels
from torchbed.utils import signals
from torchbed.utils.errors import UsageError, missing_packages
from torchbed.utils.links import own_folder

try:
    import wandb
except ImportError:
    raise missing_packages("wandb") from None

log = logging.getLogger(__name__)

# By itself, W&B waits for its server 90 seconds at the start, and for ever at the end.
_TIMEOUTS = {"WANDB_INIT_TIMEOUT": "20", "WANDB_FINISH_TIMEOUT": "30"}


class WandbLogger(Logger):
    """A continued run goes on in its W&B run; a branch gets a new one."""

    def __init__(
        self,
        project: str = "torchbed",
        entity: Annotated[str | None, Role.OUTPUT_PATH] = None,
        offline: bool = False,
    ) -> None:
        self.project, self.entity, self.offline = project, entity, offline
        self.run_id: str | None = None

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        if not self.run_id or source != folder:
            self.run_id = uuid.uuid4().hex[:12]
        own_folder(folder / "wandb")
        for inner in folder.glob("wandb/*/"):
            if inner.name != "latest-run":  # W&B's own link, which it replaces
                own_folder(inner)
        for name, seconds in _TIMEOUTS.items():
            os.environ.setdefault(name, seconds)
        try:
            try:
                self._open_run(folder, config, self.offline)
            except wandb.errors.CommError as error:
                log.warning("W&B is down, so the run stays on disk for `wandb sync`: %s", error)
                self._open_run(folder, config, offline=True)
        except wandb.Error as error:
            raise UsageError(
                f"W&B can't start: {error}\nOr set logger.wandb.offline=true."
            ) from error
        # W&B's own step can't go back, and a run that was killed repeats some steps.
        self.run.define_metric("*", step_metric="global_step")

    def _open_run(self, folder: Path, config: dict[str, Any], offline: bool) -> None:
        with signals.shielded():  # its service must outlive a Ctrl-C, to close the run
            self.run = wandb.init(
                project=self.project,
                entity=self.entity,
                mode="offline" if offline else None,
                id=self.run_id,
                resume=None if offline else "allow",
                name=folder.name,
                group=config.get("name"),
                tags=[str(tag) for tag in config.get("tags", ())],
                config=config,
                dir=folder,
                reinit="create_new",
                settings=wandb.Settings(console="off"),
            )

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        self.run.log({**scalars, "global_step": step, "epoch": epoch})

    def log_image(self, name: str, image: Tensor, step: int) -> None:
        pixels = as_pixels(image)
        self.run.log({name: wandb.Image(pixels), "global_step": step})

    def log_text(self, name: str, text: str, step: int) -> None:
        page = wandb.Html(f"<pre>{html.escape(text)}</pre>")
        self.run.log({name: page, "global_step": step})

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self.run.summary.update(metrics)
        self.run.finish(exit_code=int(status != "finished"))

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]
