"""Regression by least squares, with scores in the target's units."""

from typing import Any

import torch
from torch import Tensor, nn

from torchbed.data.samples import inputs_and_labels
from torchbed.engine import UsageError
from torchbed.tasks.configured import ConfiguredTask, Net, needs_of
from torchbed.utils.hints import ForBaseClass


class Regressor(ConfiguredTask):
    """For any network that maps a batch of inputs to a number for each target.

    The network learns the target standardised by the spec's `target_mean` and `target_std`.
    """

    net: nn.Module

    def __init__(self, net: Net, **optimization: ForBaseClass) -> None:
        super().__init__(**optimization)
        self.net = net  # type: ignore[assignment]

    def data_needs(self) -> dict[str, Any]:
        return needs_of(self.net) | {"regression": True}

    def setup(self) -> None:
        if "classes" in self.spec:
            raise UsageError("model=regressor predicts numbers, but the data has classes.")
        super().setup()
        self.mean, self.std = self.spec.get("target_mean", 0.0), self.spec.get("target_std", 1.0)
        self.net = self.make("net", self.net, num_classes=1, num_outputs=1)

    def forward(self, inputs: Any) -> Tensor:
        return self._standardised(inputs) * self.std + self.mean

    def training_step(self, batch: Any) -> Tensor:
        outputs, targets = self._outputs_and_targets(batch)
        return (outputs - ((targets - self.mean) / self.std).to(outputs)).square().mean()

    def validation_step(self, batch: Any) -> dict[str, Any]:
        outputs, targets = self._outputs_and_targets(batch)
        predictions, targets = _exact(outputs) * self.std + self.mean, _exact(targets)
        errors = predictions - targets
        scores = {"loss": (errors / self.std).square().mean(), "mae": errors.abs().mean()}
        return {**scores, "outputs": (errors, targets), "preds": predictions, "target": targets}

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, Tensor]:
        """RMSE and R² are no means of their batches'. With several targets, R² is averaged."""
        if not outputs:
            return {}
        errors, targets = (torch.cat(parts).double() for parts in zip(*outputs, strict=True))
        unexplained = errors.square().mean(0) / targets.var(0, correction=0)
        r2 = (1 - unexplained).nan_to_num(torch.nan, torch.nan, torch.nan)  # of a constant
        return {"rmse": errors.square().mean().sqrt(), "r2": r2.mean()}

    def predict_step(self, batch: Any) -> Tensor:
        inputs = inputs_and_labels(batch, self.spec)[0]
        return _exact(self._standardised(inputs)) * self.std + self.mean

    def _standardised(self, inputs: Any) -> Tensor:
        if isinstance(inputs, dict):
            outputs = self.net(**inputs)
        elif isinstance(inputs, tuple):
            outputs = self.net(*inputs)
        else:
            is_double = getattr(inputs, "dtype", None) == torch.float64  # as NumPy gives them
            outputs = self.net(inputs.to(next(self.parameters()).dtype) if is_double else inputs)
        outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
        return outputs.squeeze(1) if outputs.ndim == 2 else outputs

    def _outputs_and_targets(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = inputs_and_labels(batch, self.spec)
        outputs = self._standardised(inputs)
        targets = targets.squeeze(1) if targets.ndim == 2 else targets
        if outputs.shape != targets.shape:  # they might broadcast, to a wrong loss
            raise UsageError(
                f"model.net returns {tuple(outputs.shape)} for targets shaped "
                f"{tuple(targets.shape)}. Give it one output per target, as with "
                "+model.net.num_classes=N."
            )
        return outputs, targets


def _exact(values: Tensor) -> Tensor:
    return values.float() if values.is_mps else values.double()
