"""What kind of object each place in a config takes. A stored config must keep to that."""

import re
from typing import Any

from torchbed.app.config.signatures import LIBRARIES, defined_as, locate
from torchbed.app.config.values import GROUPS, Config
from torchbed.utils.errors import UsageError
from torchbed.utils.nested import is_below, nodes
from torchbed.utils.text import printable

# Each kind's base classes.
_KINDS = {
    "Task": ["torchbed.engine.Task"],
    "Data": ["torchbed.engine.Data"],
    "Trainer": ["torchbed.engine.Trainer"],
    "Callback": ["torchbed.engine.Callback"],
    "Logger": ["torchbed.engine.Logger"],
    "Module": ["torch.nn.Module"],
    "Optimizer": ["torch.optim.Optimizer"],
    "LRScheduler": ["torch.optim.lr_scheduler.LRScheduler"],
    "Dataset": ["torch.utils.data.Dataset", "torch.utils.data.DataLoader"],
}
_PLACES = {
    r"model": "Task",
    r"data": "Data",
    r"trainer": "Trainer",
    r"callbacks\.[^.]+": "Callback",
    r"logger\.[^.]+": "Logger",
    r"model\.net|model\.metrics\..+": "Module",
    r"model\.optimizer": "Optimizer",
    r"model\.scheduler": "LRScheduler",
    r"data\.(train|val|test)": "Dataset",
}


def check_kinds(stored: Config) -> None:
    """A constructor may act, such as by making a folder, before anyone looks at its object."""
    for key, node in nodes(stored):
        if "_target_" not in node:
            continue
        wanted = next((kind for place, kind in _PLACES.items() if re.fullmatch(place, key)), None)
        takes_object = is_below(key, GROUPS) and key not in ("callbacks", "logger")
        if not takes_object or (wanted and not _may_be(locate(key, node["_target_"]), wanted)):
            raise UsageError(
                f"The stored config puts {printable(node['_target_'])} at {printable(key)}, but "
                f"that is no {wanted or 'plain value'}. Type another for that key."
            )


def _may_be(target: Any, wanted: str) -> bool:
    """What the user's own function returns is unknown, and their class may merely act as one."""
    name = defined_as(target)
    if not isinstance(target, type):
        return not is_below(name, LIBRARIES) or wanted == "Module"  # torchvision's builders
    kinds = [
        kind
        for kind, bases in _KINDS.items()
        if issubclass(target, tuple(locate(kind, base) for base in bases))
    ]
    return wanted in kinds or not (kinds or is_below(name, LIBRARIES))
