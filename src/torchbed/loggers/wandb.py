import html
import uuid
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from torchbed.engine import Logger, Role
from torchbed.engine.loggable import as_pixels
from torchbed.utils import signals
from torchbed.utils.errors import UsageError, missing_extra
from torchbed.utils.links import own_folder

try:
    import wandb
except ImportError:
    raise missing_extra("wandb") from None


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
        try:
            with signals.shielded():  # its service must outlive a Ctrl-C, to close the run
                self.run = wandb.init(
                    project=self.project,
                    entity=self.entity,
                    mode="offline" if self.offline else None,
                    id=self.run_id,
                    resume=None if self.offline else "allow",
                    name=folder.name,
                    group=config.get("name"),
                    tags=[str(tag) for tag in config.get("tags", ())],
                    config=config,
                    dir=folder,
                    reinit="create_new",
                    settings=wandb.Settings(console="off"),
                )
        except wandb.Error as error:
            raise UsageError(
                f"W&B can't start: {error}\nOr set logger.wandb.offline=true."
            ) from error
        # W&B's own step can't go back, and a run that was killed repeats some steps.
        self.run.define_metric("*", step_metric="global_step")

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
