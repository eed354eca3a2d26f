import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from torch import Tensor

from torchbed.engine import Logger, Role
from torchbed.engine.loggable import as_pixels
from torchbed.utils.errors import missing_packages
from torchbed.utils.files import machine_lock
from torchbed.utils.nested import flatten, lookup

try:
    import mlflow
    from mlflow.entities import Metric, Param
    from mlflow.exceptions import RestException
    from requests import exceptions
except ImportError:
    raise missing_packages("mlflow") from None

log = logging.getLogger(__name__)

_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
# By itself, MLflow retries each call for four minutes. The trainer repeats it later instead.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "4"}


@contextmanager
def _noticing_outages(is_artifact: bool = False) -> Iterator[None]:
    added = {name: value for name, value in _IMPATIENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    except Exception as error:
        if _is_outage(error, is_artifact):
            raise ConnectionError(str(error)) from error
        raise
    finally:
        for name in added:
            del os.environ[name]


def _is_outage(error: Exception, is_artifact: bool = False) -> bool:
    """The server can't be reached or is overloaded, as opposed to refusing this one request."""
    kinds = (exceptions.ConnectionError, exceptions.Timeout, exceptions.RetryError)
    if any(isinstance(each, kinds) for each in (error, error.__cause__, error.__context__)):
        # A server that can't store files must not hold up the rows behind them for good.
        return not (is_artifact and "too many 500" in str(error))
    is_answer = isinstance(error, RestException) or str(error).startswith("API request to endpoint")
    status = error.get_http_status_code() if is_answer else 0  # type: ignore[attr-defined]
    return status == 429 or status > 500 or (status == 500 and not is_artifact)


class MLflowLogger(Logger):
    """A continued run goes on in its MLflow run; a branch gets a new one."""

    def __init__(
        self,
        tracking_uri: Annotated[str | None, Role.OUTPUT_PATH] = None,
        experiment: str = "default",
    ) -> None:
        self.tracking_uri, self.experiment = tracking_uri, experiment
        self.run_id: str | None = None
        self._names: dict[str, str] = {}  # as MLflow has them

    @_noticing_outages()
    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        if source != folder:
            self.run_id = None  # now, or a checkpoint during an outage would name the source's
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
        if self.run_id and self._reopen():
            return
        tags = {"folder": str(folder), "tags": ",".join(map(str, config.get("tags", ())))}
        run = self.client.create_run(experiment_id, tags=tags, run_name=folder.name)
        self.run_id = run.info.run_id
        settings = [Param(self._name(key), str(value)) for key, value in flatten(config).items()]
        self.client.log_batch(self.run_id, params=settings)

    @_noticing_outages()
    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        now = time.time_ns() // 10**6
        metrics = [Metric(self._name(name), value, now, step) for name, value in scalars.items()]
        self.client.log_batch(self.run_id, metrics=metrics)

    @_noticing_outages(is_artifact=True)
    def log_image(self, name: str, image: Tensor, step: int) -> None:
        self.client.log_image(self.run_id, as_pixels(image), f"{self._name(name)}/{step:08d}.png")

    @_noticing_outages(is_artifact=True)
    def log_text(self, name: str, text: str, step: int) -> None:
        self.client.log_text(self.run_id, text, f"{self._name(name)}/{step:08d}.txt")

    @_noticing_outages()
    def finish(self, status: str, metrics: dict[str, float]) -> None:
        self.log_scalars({f"result/{name}": value for name, value in metrics.items()}, 0, 0)
        self.client.set_terminated(self.run_id, _STATUS[status])

    def _reopen(self) -> bool:
        try:
            self.client.update_run(self.run_id, "RUNNING")
        except mlflow.MlflowException as error:
            if _is_outage(error):
                raise
            log.warning(
                "This MLflow store lacks the run's earlier steps, so a new MLflow run begins. "
                "To go on in the first, continue with its paths.log_dir or tracking_uri."
            )
            return False
        return True

    def _name(self, name: str) -> str:
        """MLflow refuses a whole row for one name that it doesn't allow, such as `recall@5`."""
        if name not in self._names:
            parts = re.sub(r"[^\w/. :-]", "_", name.replace("@", "_at_"))[:240].split("/")
            allowed = "/".join(re.sub(r"^\.\.|^\.?$", "_", part) for part in parts)
            while allowed in self._names.values():
                allowed += "_"
            self._names[name] = allowed
        return self._names[name]

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]
