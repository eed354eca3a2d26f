import math
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from torchbed.data.samples import UNLABELLED
from torchbed.engine import UsageError
from torchbed.tasks.configured import ConfiguredTask, Net
from torchbed.utils.hints import ForBaseClass


class LanguageModel(ConfiguredTask):
    """Next-token prediction, for a network that maps (tokens, hidden) to (logits, hidden)."""

    net: nn.Module

    def __init__(self, net: Net, **optimization: ForBaseClass) -> None:
        super().__init__(**optimization)
        self.net = net  # type: ignore[assignment]

    def setup(self) -> None:
        if not isinstance(self.net, nn.Module) and "vocabulary_size" not in self.spec:
            raise UsageError("This model needs tokens. Use data=text, or experiment=char_lstm.")
        super().setup()
        self.net = self.make("net", self.net)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens, None)[0]

    def training_step(self, batch: tuple[Tensor, Tensor], hidden: Any = None) -> dict[str, Any]:
        tokens, targets = batch
        logits, hidden = self.net(tokens, hidden)
        total = cross_entropy(
            logits.flatten(0, 1), targets.flatten(), ignore_index=UNLABELLED, reduction="sum"
        )
        count = (targets != UNLABELLED).sum()
        return {"loss": total / count.clamp(min=1), "weight": count, "hidden": hidden}

    def predict_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, list[str]]:
        """The most likely next character at each position."""
        if isinstance(batch, dict):
            raise UsageError("This model doesn't continue texts. Leave input= out.")
        letters, best = self.spec["vocabulary"], self(batch[0]).argmax(2).tolist()
        return {"prediction": ["".join(letters[token] for token in row) for row in best]}

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, float]:
        # Of the mean loss: a mean of the batches' perplexities would be too high.
        return {"perplexity": math.exp(min(means["loss"], 700))}
