"""A task: the network with its loss and its metrics."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from torchbed.tasks.configured import ConfiguredTask


class Classification(ConfiguredTask):
    """The base class takes the optimizer and the scheduler from the config."""

    def __init__(self, net: Callable[..., nn.Module], **optimization: Any) -> None:
        super().__init__(**optimization)
        self.make_net = net

    def setup(self) -> None:
        """Builds the network, once the data's sizes are known."""
        super().setup()
        self.net = self.make("net", self.make_net)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net(inputs)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        """Returns the batch's means. Validation and test use this step too."""
        inputs, labels = batch
        logits = self(inputs)
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"loss": cross_entropy(logits, labels), "acc": accuracy}
