"""A watched metric, and which way is better."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Literal

from torchbed.utils.errors import UsageError, nearest, suggest
from torchbed.utils.hints import check_value

Mode = Literal["auto", "min", "max"]

_MODES = {
    "min": {"loss", "error", "err", "perplexity", "ppl", "nll", "mse", "mae", "rmse", "wer", "fid"},
    "max": {"acc", "accuracy", "auroc", "auc", "f1", "precision", "recall", "iou", "r2", "psnr"},
}
# Before a known word, these may turn it around. After it, only the neutral ones don't.
_REVERSING = re.compile(
    r"neg\w*|inv\w*|minus|reciprocal|revers\w*|opposite|complement|anti|non?|not|un|in|of|over|per"
    r"|delta|diff\w*|change|gain|gap|drop|improv\w*|reduc\w*|(de|in)creas\w*|std|var"
)
_NEUTRAL = re.compile(r"(top)?\d*|at|k|score|rate|macro|micro|weighted|mean|avg|total|epoch")


def infer_mode(name: str) -> str | None:
    """Returns "min" or "max" where the name plainly is a known one: `recon_loss`, `acc_top5`."""
    words = _words(name)
    while words and _NEUTRAL.fullmatch(words[-1]):
        words.pop()
    is_negated = re.search(r"(^|[/_(])1?\s*-", name) or any(map(_REVERSING.fullmatch, words))
    mode = mode_by_any_word(name)
    return mode if mode and words[-1] in _MODES[mode] and not is_negated else None


def mode_by_any_word(name: str) -> str | None:
    """The mode that the known words in the name agree on."""
    modes = [mode for mode, known in _MODES.items() if known.intersection(_words(name))]
    return modes[0] if len(modes) == 1 else None


def direction_of(name: str, higher_is_better: Mapping[str, bool]) -> tuple[str | None, str]:
    """The metric's mode if it is known, and what tells it."""
    if name in higher_is_better:
        return "max" if higher_is_better[name] else "min", "its higher_is_better"
    return infer_mode(name), "its name"


def _words(name: str) -> list[str]:
    return re.split(r"[^a-z0-9]+", name.rpartition("/")[2].lower())


def without_matrices(names: Collection[str]) -> list[str]:
    """Leaves out a matrix's entries, `NAME_0_0` and so on, which would bury the other metrics."""
    matrices = {name.removesuffix("_0_0") for name in names if name.endswith("_0_0")}
    return [
        name
        for name in names
        if not ((entry := re.fullmatch(r"(.*)_\d+_\d+", name)) and entry[1] in matrices)
    ]


def describe_drift(then: Mapping[str, float | None], now: Mapping[str, float]) -> str:
    """The first score of the same weights that has moved by more than rounding, if any."""
    for name, score in now.items():
        if (before := then.get(name)) is not None and abs(score - before) > 1e-3 * abs(before):
            return f"{name} was {before:.4f} and is now {score:.4f}."
    return ""


class Monitor:
    """The trainer resolves a callback's `monitor` attribute before it is first needed.

    The name "auto" becomes the validation accuracy, else the validation loss, else None.
    The name "loss" becomes the validation loss, else the training loss.
    """

    def __init__(
        self, name: str | None, mode: Mode = "auto", key: str | None = None, needs_mode: bool = True
    ) -> None:
        check_value("mode", mode, Mode)
        self.name = name
        self.mode: str = mode
        self.key = key  # the config key that errors name
        self.needs_mode = needs_mode  # if not, its mode may stay unknown

    @property
    def on_validation(self) -> bool:
        """Also true for a name that the first validation will decide."""
        return self.name in ("auto", "loss") or str(self.name).startswith("val/")

    def choose_name(self, validation: Collection[str], key: str) -> None:
        """`validation` has the names of the `val/` metrics, and `key` is the monitor's own."""
        key = self.key or key
        if self.name == "loss":
            self.name = next((name for name in validation if name.endswith("/loss")), "train/loss")
        if self.name == "auto":
            endings = ("/acc", "/loss")
            self.name = next((n for end in endings for n in validation if n.endswith(end)), None)
            if self.name and self.mode not in ("auto", infer_mode(self.name)):
                raise UsageError(
                    f"{key}=auto chose {self.name}, which doesn't go with mode={self.mode}. "
                    f"Name the metric: {key}=..."
                )

    def refuse_missing(self, available: Collection[str], key: str) -> None:
        if self.name is not None and self.name not in available:
            key, advice = self.key or key, suggest(self.name, available)
            if self.on_validation and not any(name.startswith("val/") for name in available):
                advice = f"There is no validation: use {key}=auto or a train/ metric."
            raise UsageError(f"{key}={self.name} is not produced while this run trains. {advice}")

    def take_mode(self, mode: str | None, key: str) -> None:
        """`mode` is what the metric's object or its name says, if either does."""
        self.mode, key = mode or "auto", self.key or key
        if not mode and self.needs_mode:
            is_near = str(self.name).startswith("train/") and nearest(str(self.name)[6:], ["loss"])
            raise UsageError(
                f"{key}={self.name}: is less or more better? "
                f"Set {key.removesuffix('monitor')}mode to min or max."
                + (" Or did you mean train/loss?" if is_near else "")
            )

    def improves(self, score: float, best: float | None, min_delta: float = 0.0) -> bool:
        """A score that isn't finite never improves, nor does one that differs by rounding."""
        if not math.isfinite(score) or best is None:
            return math.isfinite(score)
        gain = score - best if self.mode == "max" else best - score
        return gain > min_delta and not math.isclose(score, best, rel_tol=1e-12)
