import math
from contextlib import nullcontext
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from torchbed.data.samples import UNLABELLED
from torchbed.engine import Role, UsageError, rng
from torchbed.extras.gpt.tokenizer import decode, encode
from torchbed.tasks.configured import ConfiguredTask, Net
from torchbed.utils.hints import Amount, Count, ForBaseClass, Positive
from torchbed.utils.roles import ACTS_AT_START


class CausalLM(ConfiguredTask):
    """Next-token prediction, for a network that maps tokens to logits at every position."""

    net: nn.Module

    def __init__(
        self,
        net: Net,
        max_new_tokens: Annotated[Count, Role.SCORING] = 200,
        temperature: Annotated[Amount, Role.SCORING] = 0.8,
        top_k: Annotated[Positive | None, Role.SCORING] = None,
        meta_init: Annotated[bool, ACTS_AT_START] = False,
        **optimization: ForBaseClass,
    ) -> None:
        super().__init__(**optimization)
        self.net = net  # type: ignore[assignment]
        self.max_new_tokens, self.temperature, self.top_k = max_new_tokens, temperature, top_k
        self.meta_init = meta_init

    def setup(self) -> None:
        if not self.spec.keys() >= {"vocabulary_size", "input_shape"}:
            raise UsageError(
                "This model needs tokens: use data=text or data=tokens. Data of your own must put "
                "vocabulary_size, and the sequence length as input_shape, into its spec."
            )
        super().setup()
        with torch.device("meta") if self.meta_init else nullcontext():
            self.net = self.make("net", self.net)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.net(tokens)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
        tokens, targets = batch
        total = cross_entropy(self.net(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
        count = (targets != UNLABELLED).sum()
        return {"loss": total / count.clamp(min=1), "weight": count}

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, float | str]:
        # Of the mean loss: a mean of the batches' perplexities would be too high.
        values: dict[str, float | str] = {"perplexity": math.exp(min(means["loss"], 700))}
        if stage != "train" and self.max_new_tokens:
            values["sample"] = self.generate()
        return values

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """Continues the prompts of `input=`. Of the test split, it scores each sequence."""
        if isinstance(batch, dict):
            prompts = zip(batch["text"], batch["row"].tolist(), strict=True)
            texts = [self.generate(prompt, seed=row) for prompt, row in prompts]
            return {"prompt": batch["text"], "continuation": texts}
        tokens, targets = batch
        losses = cross_entropy(self(tokens).transpose(1, 2), targets, reduction="none")
        counts = targets != UNLABELLED
        texts = [
            decode(row[own].tolist(), self.spec) for row, own in zip(targets, counts, strict=True)
        ]
        return {"text": texts, "loss": losses.sum(1) / counts.sum(1)}

    @torch.no_grad()
    def generate(self, prompt: str = "", seed: int = 0) -> str:
        """The text that follows the prompt. Without one, it starts from the first token id."""
        tokens = encode(prompt, self.spec) or [0]
        start, context = len(tokens), self.spec["input_shape"][0]
        device = next(self.parameters()).device
        # On the host and apart from the global one, so that no batch or device changes the draws.
        generator = torch.Generator().manual_seed(rng.derive("sample", seed))
        for _ in range(self.max_new_tokens):
            logits = self(torch.tensor([tokens[-context:]], device=device))[0, -1]
            tokens.append(self._draw(logits.float().cpu(), generator))
        return decode(tokens[start:], self.spec)

    def _draw(self, logits: Tensor, generator: torch.Generator) -> int:
        logits = logits[: self.spec["vocabulary_size"]].nan_to_num()  # a run may have diverged
        if not self.temperature:
            return int(logits.argmax())
        best, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        probabilities = ((best - best[0]) / self.temperature).softmax(0)
        return int(tokens[torch.multinomial(probabilities, 1, generator=generator)])
