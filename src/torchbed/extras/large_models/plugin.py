"""Fills a task from the meta device before it is placed, and recomputes its blocks in a fit."""

from collections.abc import Collection

from torchbed.engine import Task
from torchbed.engine.fit import Fit
from torchbed.extras.large_models.blocks import find_blocks
from torchbed.extras.large_models.meta import MetaInit
from torchbed.extras.large_models.recompute import recomputing
from torchbed.utils.settings import Settings

META_INIT = "trainer_meta_init"  # The task keeps its `MetaInit` here until its weights are loaded.


def start_meta_init(task: Task, settings: Settings, seed: int) -> MetaInit:
    """A strategy that fills the task itself calls this."""
    vars(task)[META_INIT] = MetaInit(task, find_blocks(task, settings.blocks), seed)
    return vars(task)[META_INIT]


def before_placing(task: Task, settings: Settings, seed: int) -> None:
    start_meta_init(task, settings, seed).fill()


def after_loading(task: Task, names: Collection[str]) -> None:
    vars(task).pop(META_INIT).check_set(names)


def before_fit(fit: Fit) -> None:
    if fit.settings.activation_checkpointing:
        blocks = find_blocks(fit.task, fit.settings.blocks)
        fit.strategy.cleanup.enter_context(recomputing(blocks))
