import logging
import math
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from torchbed.engine import Callback, Context, UsageError
from torchbed.engine.schedule import UNSCALED_RATE
from torchbed.engine.strategy import total_norm
from torchbed.extras.plots.figures import COLOURS, GREY, drawing, tidy
from torchbed.utils.hints import Range
from torchbed.utils.nested import flatten
from torchbed.utils.text import printable

log = logging.getLogger(__name__)

Rate = Annotated[float, Range(1e-20)]

SMOOTHING = 0.03  # of the test's length, on either side of an update
PATIENCE = 10  # updates before a rising loss can end the test
LEAST_GAIN = 3  # the loss must fall by this many times its noise


class LRRange(Callback):
    """Smith's range test: raises the rate at every update, until the loss blows up.

    It suggests a fifth of the rate at which the smoothed loss was lowest, and draws `lr_range.png`.
    """

    def __init__(self, min_lr: Rate = 1e-7, max_lr: Rate = 10.0) -> None:
        if min_lr >= max_lr:
            raise UsageError("callbacks.lr_range.min_lr must be below its max_lr.")
        self.min_lr, self.max_lr = min_lr, max_lr
        self.rates: list[float] = []
        self.losses: list[float] = []
        self._scheduled: list[Any] = []  # the groups' own rates, during an update
        self._has_concluded = False

    def on_setup(self, context: Context) -> None:
        if len(context.optimizers) > 1 or context.optimizers[0].defaults.get("lr") is None:
            raise UsageError("The range test needs a task with one optimizer, which has a rate.")
        if (context.total_steps or 0) < 2 * PATIENCE:
            raise UsageError(f"The range test needs trainer.max_steps={2 * PATIENCE} or more.")
        if context.parent:
            raise UsageError("A range test isn't continued. For trained weights: weights_path=RUN")

    def on_gradients(self, context: Context) -> None:
        """Here, so that no scheduler comes after it."""
        groups = context.optimizers[0].param_groups
        self._scheduled = [group["lr"] for group in groups]
        for group, factor in zip(groups, _factors(context), strict=True):
            group["lr"] = self._rate(context) * factor
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        if not total_norm(gradients).isfinite() and not _may_overflow(context):
            self._conclude(context)  # the trainer is about to end the run as diverged

    def on_step_end(self, context: Context) -> None:
        groups = context.optimizers[0].param_groups
        for group, rate in zip(groups, self._scheduled, strict=False):
            group["lr"] = rate
        name = f"train/{context.objective}_loss_step" if context.objective else "train/loss_step"
        if name in context.row:  # not after a batch that was skipped, or had no weight
            context.log("lr", self._rate(context))
            self.rates.append(self._rate(context))
            self.losses.append(context.row[name])
        if len(self.losses) > PATIENCE:  # by differences, since a loss may be negative
            start, lowest = max(self.losses[:PATIENCE]), min(self.losses)
            context.request_stop(self.losses[-1] > start + max(abs(start), start - lowest))

    def on_fit_end(self, context: Context) -> None:
        self._conclude(context)

    def _rate(self, context: Context) -> float:
        share = (context.progress.step - 1) / ((context.total_steps or 0) - 1)
        return self.min_lr * (self.max_lr / self.min_lr) ** share

    def _conclude(self, context: Context) -> None:
        if self._has_concluded or not context.is_main or len(self.losses) < 2:
            return
        self._has_concluded = True
        losses, reach = np.array(self.losses), math.ceil(SMOOTHING * (context.total_steps or 0))
        smooth = np.array(
            [losses[max(n - reach, 0) : n + reach + 1].mean() for n in range(len(losses))]
        )
        lowest = int(smooth.argmin())
        noise = np.median(np.abs(np.diff(losses))) / math.sqrt(2 * reach + 1)
        has_fallen = smooth[: reach + 1].mean() - smooth[lowest] > LEAST_GAIN * noise
        suggested = float(f"{self.rates[lowest] / 5:.1e}") if has_fallen else None
        if context.folder:
            self._draw(smooth, suggested, path := context.folder / "lr_range.png")
            log.info("Wrote %s", printable(path))
        if suggested is None:
            log.warning(
                "The loss didn't fall at any rate from %.0e to %.0e. Try more trainer.max_steps or "
                "another callbacks.lr_range.min_lr and max_lr, and check the task with "
                "debug=overfit.",
                self.rates[0],
                self.rates[-1],
            )
            return
        if self.rates[lowest] > 0.99 * self.max_lr:
            log.warning("The loss was still falling. Raise callbacks.lr_range.max_lr.")
        log.info("The loss was lowest at a rate of %.2g. Use a fifth:", self.rates[lowest])
        log.info("  %s=%g", printable(_key_of_rate(context)), suggested)

    def _draw(self, smooth: np.ndarray, suggested: float | None, path: Path) -> None:
        with drawing(path, (9.6, 6)) as figure:
            axes = figure.subplots()
            axes.plot(self.rates, self.losses, color=GREY, linewidth=1, label="each update")
            axes.plot(self.rates, smooth, color=COLOURS[0], linewidth=2.4, label="smoothed")
            if suggested:
                axes.axvline(suggested, color=COLOURS[1], ls="--", label=f"use {suggested:g}")
            start, lowest = max(self.losses[:PATIENCE]), min(self.losses)
            if span := start - lowest:  # not the range of the blow-up
                axes.set_ylim(lowest - 0.05 * span, start + 0.3 * span)
            axes.set(xlabel="learning rate", ylabel="train/loss")
            tidy(axes, is_log=True)
            axes.legend(frameon=False, loc="lower left")


def _factors(context: Context) -> list[float]:
    """Each group's rate as a share of the config's, whatever a scheduler has made of them."""
    optimizer = context.optimizers[0]
    groups = optimizer.param_groups
    firsts = [
        float(g.get("max_lr", g.get("initial_lr", g.get(UNSCALED_RATE, g["lr"])))) for g in groups
    ]
    scales = [g["lr"] / g[UNSCALED_RATE] if g.get(UNSCALED_RATE) else 1 for g in groups]
    own = float(optimizer.defaults["lr"])
    base = own if own in firsts or not context.schedulers else max(firsts)
    return [
        first / base * scale if base else 1 for first, scale in zip(firsts, scales, strict=True)
    ]


def _may_overflow(context: Context) -> bool:
    """In 16-mixed that is no fault: the update is skipped, and the loss scaled down."""
    return flatten(context.config).get("trainer.precision") == "16-mixed"


def _key_of_rate(context: Context) -> str:
    own = context.optimizers[0].defaults["lr"]
    keys = [key for key, value in flatten(context.config).items() if value == own]
    named = [key for key in keys if key.rpartition(".")[2] in ("lr", "learning_rate")]
    return next(iter(named), "lr")
