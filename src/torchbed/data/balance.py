"""What data with classes of unequal sizes offers against that."""

from torch import Tensor

from torchbed.engine import Data, Spec
from torchbed.utils.errors import warn_once


def balance(data: Data, labels: Tensor, num_classes: int, sampling: bool) -> Spec:
    """With `sampling`, has each class drawn equally often. Returns the counts, if the task asks.

    `labels` are the training split's. One that names no class is never drawn.
    """
    is_known = (labels >= 0) & (labels < num_classes)
    counts = labels[is_known].bincount(minlength=num_classes)
    if sampling:
        data.sample_weights = is_known / counts[labels * is_known].clamp(min=1).double()
    if not data.task_needs.get("class_counts"):
        return {}
    if sampling:
        warn_once("Both data.balanced and balanced class weights favour rare classes. Keep one.")
    return {"class_counts": counts.tolist()}
