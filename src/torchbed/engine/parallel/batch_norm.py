"""`trainer.sync_batchnorm`: BatchNorm takes its statistics over all ranks' samples."""

from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm  # BatchNorm has no public base class.

from torchbed.utils.errors import UsageError


def synchronize_batch_norms(task: nn.Module, group: Any) -> None:
    """torch's converter also replaces subclasses, and so drops whatever they add.

    A module that holds such subclasses converts them in a method `use_sync_batchnorm`.
    """
    for module in list(task.modules()):
        if convert := getattr(module, "use_sync_batchnorm", None):
            convert()
    for name, module in task.named_modules():
        if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
            module.__class__ = nn.SyncBatchNorm  # The module keeps its hooks and all its places.
        if isinstance(module, nn.SyncBatchNorm):
            module.process_group = group
        elif isinstance(module, _BatchNorm):
            raise UsageError(
                f"trainer.sync_batchnorm can't convert {name} ({type(module).__name__}) without "
                "changing what it computes. In setup, replace it with a subclass of SyncBatchNorm. "
                "timm has a function for that: timm.layers.convert_sync_batchnorm."
            )
