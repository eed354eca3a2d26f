import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from torchbed.engine import Logger, Role
from torchbed.engine.loggable import as_pixels
from torchbed.utils.errors import missing_extra
from torchbed.utils.files import machine_lock
from torchbed.utils.nested import flatten, lookup

try:
    import mlflow
    from mlflow.entities import Metric, Param
except ImportError:
    raise missing_extra("mlflow") from None

_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}


class MLflowLogger(Logger):
    """A continued run goes on in its MLflow run; a branch gets a new one."""

    def __init__(
        self,
        tracking_uri: Annotated[str | None, Role.OUTPUT_PATH] = None,
        experiment: str = "default",
    ) -> None:
        self.tracking_uri, self.experiment = tracking_uri, experiment
        self.run_id: str | None = None

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        local = Path(lookup(config, "paths.log_dir") or folder, "mlflow.db")
        uri = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{local}"
        artifacts = None
        if uri.startswith("sqlite:///"):
            store = Path(uri.removeprefix("sqlite:///")).resolve()
            store.parent.mkdir(parents=True, exist_ok=True)
            artifacts = store.with_name("mlflow-artifacts").as_uri()
        with machine_lock(uri):  # runs that start together would each make the tables
            self.client = mlflow.MlflowClient(uri)
            found = self.client.get_experiment_by_name(self.experiment)
            experiment_id = found and found.experiment_id
            experiment_id = experiment_id or self.client.create_experiment(
                self.experiment, artifacts
            )
        if self.run_id and source == folder:
            with suppress(mlflow.MlflowException):  # the folder may come from another store
                self.client.update_run(self.run_id, "RUNNING")
                return
        tags = {"folder": str(folder), "tags": ",".join(map(str, config.get("tags", ())))}
        self.run_id = self.client.create_run(
            experiment_id, tags=tags, run_name=folder.name
        ).info.run_id
        settings = [Param(key, str(value)) for key, value in flatten(config).items()]
        self.client.log_batch(self.run_id, params=settings)

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        now = time.time_ns() // 10**6
        metrics = [Metric(name, value, now, step) for name, value in scalars.items()]
        self.client.log_batch(self.run_id, metrics=metrics)

    def log_image(self, name: str, image: Tensor, step: int) -> None:
        pixels = as_pixels(image)
        self.client.log_image(self.run_id, pixels, f"{name}/{step:08d}.png")

    def log_text(self, name: str, text: str, step: int) -> None:
        self.client.log_text(self.run_id, text, f"{name}/{step:08d}.txt")

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self.log_scalars({f"result/{name}": value for name, value in metrics.items()}, 0, 0)
        self.client.set_terminated(self.run_id, _STATUS[status])

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]
