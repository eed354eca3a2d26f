"""How far a run has come."""

from dataclasses import dataclass, field


@dataclass
class Progress:
    """How far the run has come. Checkpoints keep every field; add new ones last."""

    epoch: int = -1  # counted from 0
    epoch_done: bool = True
    step: int = 0  # optimizer updates so far
    step_in_epoch: int = 0
    validated_step: int = -1
    seconds: float = 0.0  # of training, up to the last save
    stop_requests: list[str] = field(default_factory=list)  # the callbacks that asked

    @property
    def full_epochs(self) -> int:
        return self.epoch + self.epoch_done
