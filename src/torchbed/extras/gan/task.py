from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchvision.utils import make_grid

from torchbed.data.samples import inputs_and_labels
from torchbed.engine import Optimization, UsageError
from torchbed.tasks.configured import ConfiguredTask, Net
from torchbed.utils.hints import ForBaseClass, Positive


class GAN(ConfiguredTask):
    """Two objectives in turn, with the non-saturating loss."""

    generator: nn.Module
    discriminator: nn.Module

    def __init__(
        self,
        generator: Net,
        discriminator: Net,
        noise_size: Positive = 32,
        **optimization: ForBaseClass,
    ) -> None:
        super().__init__(**optimization)
        self.generator, self.discriminator = generator, discriminator  # type: ignore[assignment]
        self.noise_size = noise_size

    def setup(self) -> None:
        if "mean" not in self.spec or len(self.spec.get("input_shape", ())) != 3:
            raise UsageError("This model needs images. Use data=digits, or another image set.")
        super().setup()
        self.generator = self.make("generator", self.generator, noise_size=self.noise_size)
        self.discriminator = self.make("discriminator", self.discriminator)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(self.spec[name]).view(-1, 1, 1))
        self.register_buffer("grid_noise", torch.randn(64, self.noise_size))

    def forward(self, noise: Tensor) -> Tensor:
        """Images in [0, 1]."""
        return (self.generator(noise) + 1) / 2

    def training_step(self, batch: Any, objective: str) -> Tensor:
        real = self._real_images(batch)
        fake = self.generator(real.new_empty(len(real), self.noise_size).normal_())
        if objective == "generator":
            return softplus(-self.discriminator(fake)).mean()
        on_real, on_fake = self.discriminator(torch.cat([real, fake])).chunk(2)
        return softplus(-on_real).mean() + softplus(on_fake).mean()

    def validation_step(self, batch: Any) -> dict[str, Tensor]:
        # Not `loss`: neither says how good the samples are, so no checkpoint is the best by it.
        return {name: self.training_step(batch, name) for name in ("discriminator", "generator")}

    def predict_step(self, batch: Any) -> dict[str, Tensor]:
        return {"real": self.discriminator(self._real_images(batch)).sigmoid().flatten()}

    def configure_optimizers(self) -> list[Optimization]:
        return [
            self.optimize(self.discriminator.parameters(), objective="discriminator"),
            self.optimize(self.generator.parameters(), objective="generator"),
        ]

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, Tensor]:
        return {} if stage == "train" else {"samples": make_grid(self(self.grid_noise))}

    def example_input(self) -> Tensor:
        return self.get_buffer("grid_noise")[:2].clone()

    def _real_images(self, batch: Any) -> Tensor:
        """In the generator's range, [-1, 1]."""
        return (inputs_and_labels(batch, self.spec)[0] * self.std + self.mean) * 2 - 1
