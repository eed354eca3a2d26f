"""The trainer's options, apart from the trainer so that they are checked before torch loads.

`conf/trainer/default.yaml` explains each.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

from torchbed import extras
from torchbed.utils.errors import UsageError
from torchbed.utils.hints import Amount, Count, Fraction, Positive, Range, check_value
from torchbed.utils.roles import ACTS_AT_START, DECIDES_SCORES, Role

Limit = Count | Fraction  # an int counts batches, a float is a share of them
Duration = Annotated[float, Range(1)] | str | None  # seconds, or as text; None has no end

FOREVER = 20 * 86400  # in seconds; as milliseconds it still fits the 32 bits of gloo's timers


@dataclass(kw_only=True)
class Settings:
    max_epochs: Annotated[Positive | None, Role.LIMIT] = 20
    min_epochs: Annotated[Count, Role.LIMIT] = 0
    max_steps: Annotated[Positive | None, Role.LIMIT] = None
    max_time: Annotated[Amount | str | None, Role.LIMIT] = None

    accelerator: Annotated[Literal["auto", "cpu", "gpu", "mps"], Role.HARDWARE] = "auto"
    devices: Annotated[Positive | Literal[-1] | list[Count], Role.HARDWARE] = 1
    strategy: Annotated[str, Role.HARDWARE] = "ddp"
    blocks: Annotated[list[str] | None, Role.HARDWARE] = None
    shard_within_node: Annotated[bool, Role.HARDWARE] = False
    activation_checkpointing: Annotated[bool, Role.NEUTRAL] = False
    precision: Literal[32, 64, "bf16-mixed", "16-mixed"] = 32
    compile: bool | Literal["reduce-overhead", "max-autotune"] = False
    deterministic: bool = False
    tf32: bool | None = None
    cudnn_benchmark: bool | None = None
    find_unused_parameters: bool = False
    sync_batchnorm: bool = False
    timeout: Annotated[Duration, Role.NEUTRAL] = 1800
    stop_timeout: Annotated[Duration, Role.NEUTRAL] = 60
    save_in_background: Annotated[bool, Role.NEUTRAL] = False

    accumulate_grad_batches: Positive = 1
    gradient_clip_val: Amount | None = None
    truncated_bptt_steps: Positive | None = None

    limit_train_batches: Limit = 1.0
    limit_val_batches: Annotated[Limit, DECIDES_SCORES] = 1.0
    limit_test_batches: Annotated[Limit, Role.SCORING] = 1.0
    overfit_batches: Annotated[Limit, DECIDES_SCORES] = 0
    check_val_every_n_epoch: Positive | None = 1
    val_check_interval: Positive | Annotated[float, Range(1e-6, 1)] | None = None
    num_sanity_val_steps: Count = 2
    validate_on_start: Annotated[bool, ACTS_AT_START] = False

    log_every_n_steps: Positive = 50
    profile: bool | Literal["trace"] = False

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Settings, include_extras=True).items():
            check_value(f"trainer.{name}", value := getattr(self, name), hint)
            if value != getattr(Settings, name):
                extras.refuse_deleted(f"trainer.{name}")
        extras.with_strategy(self.strategy)  # It refuses an unknown name.
        self.max_seconds = _seconds("max_time", self.max_time)
        self.timeout_seconds = min(_seconds("timeout", self.timeout) or FOREVER, FOREVER)
        self.stop_seconds = _seconds("stop_timeout", self.stop_timeout) or FOREVER
        if self.max_epochs and self.min_epochs > self.max_epochs:
            raise UsageError(
                f"trainer.min_epochs={self.min_epochs} is more than "
                f"trainer.max_epochs={self.max_epochs}. Raise the second."
            )
        if self.deterministic and self.cudnn_benchmark:
            raise UsageError(
                "trainer.cudnn_benchmark chooses kernels by the clock, which "
                "trainer.deterministic rules out. Set one of them to false."
            )
        if isinstance(self.compile, str) and self.accumulate_grad_batches > 1:
            raise UsageError(
                f"trainer.compile={self.compile} uses CUDA graphs, which overwrite accumulated "
                "gradients. Use trainer.compile=true with trainer.accumulate_grad_batches."
            )


def is_one_process(strategy: str) -> bool:
    """Whether the strategy drives all of its devices from one process."""
    return getattr(extras.with_strategy(strategy), "ONE_PROCESS", False)


def time_limits(trainer: Mapping[str, Any]) -> Settings:
    """For the processes around a trainer, which need its two timeouts before it is built."""
    return Settings(**{key: trainer[key] for key in ("timeout", "stop_timeout") if key in trainer})


def _seconds(name: str, duration: float | str | None) -> float | None:
    if not isinstance(duration, str):
        return duration
    if not re.fullmatch(r"(\d{1,9}:){2,3}\d{1,9}", duration):
        problem = "is ambiguous: it " if re.fullmatch(r"\d+:\d+", duration) else ""
        raise UsageError(
            f"trainer.{name}={duration} {problem}must be seconds, HH:MM:SS or DD:HH:MM:SS."
        )
    parts = reversed(duration.split(":"))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
