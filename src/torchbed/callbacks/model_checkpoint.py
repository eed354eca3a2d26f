import logging
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from torchbed.engine import Callback, Context, Mode, Monitor, Role, UsageError
from torchbed.engine.checkpoints import add_name, checkpoint_path, read, remove
from torchbed.utils.hints import Amount, Positive, Range
from torchbed.utils.roles import DECIDES_SCORES

log = logging.getLogger(__name__)


class ModelCheckpoint(Callback):
    """Asks for saves, and keeps the best `save_top_k` of them. With no monitor, the newest.

    Of several, the first that ranks gives `best.ckpt`, and the others `best-NAME.ckpt`.
    Those of `keep_every_n_steps` are called `step_NUMBER.ckpt`, and are never removed.
    """

    monitor: Monitor

    def __init__(
        self,
        monitor: Annotated[str | None, DECIDES_SCORES] = "auto",
        mode: Annotated[Mode, DECIDES_SCORES] = "auto",
        save_top_k: Annotated[int, Range(-1)] = 1,
        every_n_steps: Positive | None = None,
        every_minutes: Amount | None = 10,
        keep_every_n_steps: Annotated[Positive | None, Role.NEUTRAL] = None,
    ) -> None:
        self.monitor = Monitor(monitor, mode)
        self.save_top_k, self.every_n_steps = save_top_k, every_n_steps
        self.keep_every_n_steps = keep_every_n_steps
        self.every_seconds = 60 * every_minutes if every_minutes else math.inf
        self.kept: list[dict[str, Any]] = []  # name, step and score; the best first
        self.evicted: list[str] = []
        self._due = math.inf

    def on_fit_start(self, context: Context) -> None:
        if context.has_new_validation and self.monitor.on_validation:
            self.kept = []  # Their files stay, and are no longer ranked.
        self._due = time.monotonic() + self.every_seconds
        wants_all = self.every_n_steps and self.save_top_k == -1
        if wants_all and not self.keep_every_n_steps:
            log.warning(
                "every_n_steps only renews last.ckpt, also with save_top_k=-1. To keep those "
                "checkpoints, set callbacks.%s.keep_every_n_steps.",
                context.caller,
            )
        if context.parent and context.folder and context.is_main:
            self._recover(context, context.folder, context.parent)

    def on_step_end(self, context: Context) -> None:
        by_steps = self.every_n_steps and context.progress.step % self.every_n_steps == 0
        for_good = self.keep_every_n_steps and self._keeps_for_good(context)
        if by_steps or for_good or time.monotonic() >= self._due:
            self._due = math.inf  # until `on_save`, which a background save delays
            context.request_save()

    def on_validation_end(self, context: Context) -> None:
        if self.monitor.on_validation:
            self._rank(context)
        context.request_save()

    def on_epoch_end(self, context: Context) -> None:
        if not self.monitor.on_validation:
            self._rank(context)
        context.request_save()

    def on_save(self, context: Context) -> None:
        self._due = time.monotonic() + self.every_seconds
        if context.folder and context.is_main:
            self._update_names(context, context.folder, checkpoint_path(context.folder, "last"))
        self.evicted = []

    def on_fit_end(self, context: Context) -> None:
        """Training may have ended between two checks, with the best weights so far."""
        if not (context.folder and context.is_main and self.monitor.name and self.save_top_k):
            return
        name, score = self._best_name(context), self._score(context)
        if self.monitor.improves(score, self.kept[0]["score"] if self.kept else None):
            add_name(checkpoint_path(context.folder, "last"), context.folder, name)
        if name == "best":
            best = checkpoint_path(context.folder, name)
            context.best_path = best if best.exists() else None

    def _keeps_for_good(self, context: Context) -> bool:
        every, step = self.keep_every_n_steps, context.progress.step
        return every is not None and step > 0 and step % every == 0

    def _best_name(self, context: Context) -> str:
        keepers = _all_of_this_kind(context) or [self]
        ranking = [each for each in keepers if each.monitor.name and each.save_top_k]
        return "best" if self is (ranking or keepers)[0] else f"best-{Path(context.caller).name}"

    def _score(self, context: Context) -> float:
        return context.metrics.get(str(self.monitor.name), math.nan)

    def _rank(self, context: Context) -> None:
        epoch, step, score = context.progress.epoch, context.progress.step, self._score(context)
        if self.monitor.name and not math.isfinite(score):
            return
        place = sum(
            bool(self.monitor.name) and not self.monitor.improves(score, other["score"])
            for other in self.kept
        )
        name = f"epoch_{epoch:03d}-step_{step:06d}"
        self.kept.insert(place, {"name": name, "step": step, "score": score})
        if self.save_top_k >= 0:
            self.evicted += [entry["name"] for entry in self.kept[self.save_top_k :]]
            del self.kept[self.save_top_k :]

    def _update_names(self, context: Context, folder: Path, current: Path) -> None:
        """Makes the folder's names match `kept`. It can be repeated, so a kill does no harm."""
        if self._keeps_for_good(context):
            add_name(current, folder, f"step_{context.progress.step:06d}")
        for entry in self.kept:
            if entry["step"] == context.progress.step:
                add_name(current, folder, entry["name"])
        if not (self.monitor.name and self.kept):
            remove(folder, self._best_name(context))
        elif (best := checkpoint_path(folder, self.kept[0]["name"])).exists():
            add_name(best, folder, self._best_name(context))
        wanted = {entry["name"] for each in _all_of_this_kind(context) for entry in each.kept}
        for name in set(self.evicted) - wanted:
            remove(folder, name)

    def _recover(self, context: Context, folder: Path, parent: Path) -> None:
        """Gives a branch its own names for the earlier best, and mends what a kill left."""
        for entry in [entry for entry in self.kept if entry["step"] != context.progress.step]:
            if source := _find(entry, [folder / "checkpoints", parent.parent]):
                add_name(source, folder, entry["name"])
            else:
                log.warning("%s is gone, so it no longer counts among the best.", entry["name"])
                self.kept.remove(entry)
        self._update_names(context, folder, parent)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": self.kept, "evicted": self.evicted}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # The names come from a file, and must not lead out of the folder.
        self.kept = [{**entry, "name": Path(entry["name"]).name} for entry in state["kept"]]
        self.evicted = [Path(name).name for name in state["evicted"]]


def _find(entry: dict[str, Any], folders: list[Path]) -> Path | None:
    """A file with the entry's state. It may be left under another name only, as `best.ckpt`."""
    for folder in folders:
        if (path := folder / f"{entry['name']}.ckpt").exists():
            return path
    step = entry["step"]
    for folder in dict.fromkeys(folders):
        for path in [*folder.glob("best*.ckpt"), *folder.glob(f"step_{step:06d}.ckpt")]:
            with suppress(UsageError):  # A damaged file holds no state.
                if read(path, lazily=True)["global_step"] == step:
                    return path
    return None


def _all_of_this_kind(context: Context) -> list[ModelCheckpoint]:
    return [each for each in context.callbacks.values() if isinstance(each, ModelCheckpoint)]
