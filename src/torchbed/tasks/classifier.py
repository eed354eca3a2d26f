import logging
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from torchbed.data.samples import UNLABELLED, inputs_and_labels
from torchbed.engine import UsageError
from torchbed.engine.containers import map_leaves
from torchbed.engine.modules import restoring_state
from torchbed.tasks.class_weights import ClassWeights, weight_of_each_class
from torchbed.tasks.configured import ConfiguredTask, Net, needs_of
from torchbed.utils.hints import ForBaseClass, Fraction

log = logging.getLogger(__name__)


class Classifier(ConfiguredTask):
    """Cross-entropy for any network that maps a batch of inputs to one logit per class."""

    net: nn.Module

    def __init__(
        self,
        net: Net,
        label_smoothing: Fraction = 0.0,
        class_weights: ClassWeights = None,
        **optimization: ForBaseClass,
    ) -> None:
        super().__init__(**optimization)
        self.net = net  # type: ignore[assignment]
        self.label_smoothing = label_smoothing
        self._class_weights = class_weights

    def data_needs(self) -> dict[str, Any]:
        counts = {"class_counts": True} if self._class_weights == "balanced" else {}
        return super().data_needs() | needs_of(self.net) | counts

    def setup(self) -> None:
        super().setup()
        if self._class_weights is not None:
            weights = weight_of_each_class(self._class_weights, self.spec)
            if self.label_smoothing and self._class_weights != "balanced" and not weights.all():
                # A batch of only that class would have a loss, but nothing to divide it by.
                raise UsageError("With model.label_smoothing, each class weight must be above 0.")
            self.register_buffer("weight_of_class", weights, persistent=False)
        self.net = self.make("net", self.net)
        if (example := self.example_input()) is not None:
            self._check_fit(example)

    def forward(self, inputs: Any) -> Tensor:
        return self._logits(inputs)

    def training_step(self, batch: Any) -> Tensor | dict[str, Any]:
        inputs, labels = self._unpack(batch)
        if self._class_weights is not None:
            weights = self.get_buffer("weight_of_class")
            return _weighted_loss(self._logits(inputs), labels, self.label_smoothing, weights)
        if self.spec.get("all_labelled"):  # saves counting the targets
            return cross_entropy(self._logits(inputs), labels, label_smoothing=self.label_smoothing)
        logits = self._logits(inputs)
        # On the host a plain number costs no wait, and is faster than tensor arithmetic.
        is_readable = labels.is_cpu and labels.ndim == 1 and not torch.compiler.is_compiling()
        if is_readable and _has_classes(logits) and UNLABELLED not in (listed := labels.tolist()):
            loss = cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
            return {"loss": loss, "weight": len(listed)}
        return _weighted_loss(logits, labels, self.label_smoothing)

    def validation_step(self, batch: Any) -> dict[str, Tensor]:
        inputs, labels = self._unpack(batch)
        logits = self._logits(inputs)
        output = _weighted_loss(logits, labels)
        labels = labels.argmax(1) if labels.is_floating_point() else labels
        exact = torch.float32 if labels.is_mps else torch.float64
        output["acc"] = (logits.argmax(1) == labels).sum().to(exact) / output["weight"].clamp(min=1)
        if self.metrics:  # given logits, torchmetrics guesses for each batch what they are
            probabilities, known = logits.to(exact).softmax(1).movedim(1, -1), labels != UNLABELLED
            output.update(preds=probabilities[known], target=labels[known])
        return output

    def predict_step(self, batch: Any) -> dict[str, Any]:
        confidence, index = self._logits(self._unpack(batch)[0]).float().softmax(1).max(1)
        if index.ndim > 1:  # a map of labels
            return {"label": index, "confidence": confidence}
        names = dict(enumerate(self.spec.get("classes", ())))
        return {"label": [names.get(i, i) for i in index.tolist()], "confidence": confidence}

    def _logits(self, inputs: Any) -> Tensor:
        if isinstance(inputs, dict):
            output = self.net(**inputs)
        else:
            output = self.net(*inputs) if type(inputs) is tuple else self.net(inputs)
        return output if type(output) is Tensor else getattr(output, "logits", output)

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, labels = inputs_and_labels(batch, self.spec)
        if type(inputs) is not Tensor or inputs.dtype == torch.float64:
            inputs = map_leaves(self._like_weights, inputs)
        if labels is not None and labels.dtype != torch.long:
            labels = _as_labels(labels)
        if "ignore_index" in self.spec and labels is not None and not labels.is_floating_point():
            labels = labels.masked_fill(labels == self.spec["ignore_index"], UNLABELLED)
        return inputs, labels

    def _like_weights(self, value: Any) -> Any:
        if getattr(value, "dtype", None) != torch.float64:  # as NumPy gives them
            return value
        weights = (parameter for parameter in self.parameters() if parameter.is_floating_point())
        return value.to(next(weights, torch.empty(0)).dtype)

    @torch.no_grad()
    def _check_fit(self, example: Tensor) -> None:
        shape, classes = tuple(example.shape[1:]), self.spec.get("num_classes")
        try:
            with restoring_state(self, parameters=False):
                logits = self.eval()(example)
        except RuntimeError as error:
            if not re.search(r"shape|size|dimension|channels|dtype", str(error)):
                raise
            reason = str(error).splitlines()[0]
            raise UsageError(f"model.net doesn't fit inputs shaped {shape}: {reason}") from error
        if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[1] < (classes or 0):
            given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise UsageError(
                f"model.net returns {given} for 2 samples, but the data has {classes} classes. "
                "Give it one output per class."
            )
        if classes and logits.shape[1] > classes:
            log.warning("model.net has %d outputs for %d classes.", logits.shape[1], classes)


def _as_labels(labels: Tensor) -> Tensor:
    """Class indices as torch's losses need them. Floats with a row per sample are probabilities."""
    if not labels.is_floating_point():
        return labels.long()
    if labels.ndim > 1:
        return labels
    if not torch.compiler.is_compiling() and labels.frac().any():
        raise UsageError(
            "The labels are no whole numbers, so they name no classes. For a regression, use "
            "model=regressor, or write a task: see docs/guide.md."
        )
    return labels.long()


def _has_classes(logits: Tensor) -> bool:
    return logits.ndim > 1 and logits.shape[1] > 1  # one class would always be right


def _weighted_loss(
    logits: Tensor, labels: Tensor, smoothing: float = 0.0, weights: Tensor | None = None
) -> dict[str, Tensor]:
    """The mean as torch takes it, with its denominator."""
    if not _has_classes(logits):
        raise UsageError(
            f"model.net returns {tuple(logits.shape)}, but a classifier needs one output for each "
            "of two or more classes. For another loss, write a task: see docs/guide.md."
        )
    total = cross_entropy(logits, labels, weights, reduction="sum", label_smoothing=smoothing)
    if weights is not None and not labels.is_floating_point():
        weight = (weights[labels.clamp(min=0)] * (labels != UNLABELLED)).sum()
        return {"loss": total / weight.where(weight > 0, 1), "weight": weight}
    count = ((labels[:, 0] if labels.is_floating_point() else labels) != UNLABELLED).sum()
    return {"loss": total / count.clamp(min=1), "weight": count}
