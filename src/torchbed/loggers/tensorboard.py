import os
import shutil
import textwrap
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from torchbed.engine import Logger
from torchbed.utils.files import replacing
from torchbed.utils.links import has_signature, own_file, own_folder
from torchbed.utils.nested import flatten

FILES = "events.out.tfevents.*.run"
VERSION = "brain.Event:2"


class TensorBoardLogger(Logger):
    """Event files in `tensorboard/`.

    They are written at once, where `SummaryWriter` queues, so that a checkpoint knows their
    sizes and a continued run can cut them back to one curve.
    """

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.step = -1  # the last one logged

    def start(self, folder: Path, config: dict[str, Any], source: Path | None) -> None:
        self.config, events = config, folder / "tensorboard"
        own_folder(events, keep=FILES)
        events.mkdir(parents=True, exist_ok=True)
        if source and source != folder:  # a branch starts with its source's curves
            for name in self.sizes:
                if has_signature(earlier := source / "tensorboard" / name, VERSION.encode()):
                    with replacing(events / name) as copy:
                        shutil.copyfile(earlier, copy)
        for path in events.glob(FILES):
            own_file(path, signature=VERSION.encode())
            if path.is_file():  # never deleted: a running TensorBoard would get stuck at it
                os.truncate(path, min(self.sizes.get(path.name, 0), path.stat().st_size))
        self.name = f"events.out.tfevents.{len(self.sizes):04d}.{time.time_ns()}.run"
        self.file = (events / self.name).open("xb", buffering=0)
        self._write(file_version=VERSION)
        # Tells a running TensorBoard to drop what it read beyond the checkpoint. Its Python reader
        # ignores the first such event.
        for _ in range(2):
            self._write(step=self.step + 1, session_log=SessionLog(status=SessionLog.START))

    def log_scalars(self, scalars: dict[str, float], step: int, epoch: int) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))
        self.step = step

    def log_image(self, name: str, image: Tensor, step: int) -> None:
        self._write(step=step, summary=summary.image(name, image, dataformats="CHW"))
        self.step = step

    def log_text(self, name: str, text: str, step: int) -> None:
        as_code = textwrap.indent(text, "    ")  # TensorBoard would read it as Markdown
        self._write(step=step, summary=summary.text(name, as_code))
        self.step = step

    def finish(self, status: str, metrics: dict[str, float]) -> None:
        # The hparams view shows a tag's last value, and the curves end on the last epoch's.
        scores = {f"result/{name}": value for name, value in metrics.items()}
        settings = {
            key: value if isinstance(value, bool | int | float) else str(value)
            for key, value in flatten(self.config).items()
            if key.startswith(("model.", "data.", "trainer.", "seed")) and "_partial_" not in key
        }
        with self.file:
            if scores:
                for part in summary.hparams(settings, scores):
                    self._write(summary=part)
                self.log_scalars(scores, max(self.step, 0), 0)

    def _write(self, **fields: Any) -> None:
        RecordWriter(self.file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def state_dict(self) -> dict[str, Any]:
        return {"sizes": {**self.sizes, self.name: self.file.tell()}, "step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.sizes = {Path(name).name: size for name, size in state["sizes"].items()}
        self.step = state["step"]
