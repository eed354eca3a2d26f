import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification

from torchbed.engine import UsageError
from torchbed.extras.huggingface.pretrained import Pretrained
from torchbed.extras.huggingface.tokens import warn_of_cut
from torchbed.utils.text import list_some, printable

log = logging.getLogger(__name__)


class HFClassifier(Pretrained):
    """A batch has a list of strings as `text`, perhaps one as `pair`, and indices as `label`."""

    auto_class = AutoModelForSequenceClassification

    def configure(self, config: Any) -> None:
        if len(classes := self.spec.get("classes", ())) < 2:
            raise UsageError(
                "This model needs texts of two or more classes: data=text_table data.path=FILE "
                "data.label_column=NAME. Data of your own must list the `classes` in its spec."
            )
        before = [config.id2label[index] for index in sorted(config.id2label)]
        if len(before) == len(classes) and before != classes and before[0] != "LABEL_0":
            log.warning(
                "The model's head was trained for %s, and now stands for %s, in that order.",
                printable(list_some(before, 6)),
                printable(list_some(classes, 6)),
            )
        config.id2label = dict(enumerate(classes))
        config.label2id = {name: index for index, name in enumerate(classes)}
        config.problem_type = "single_label_classification"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        # A decoder classifies by its last token, and finds that by the padding's id.
        config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        # Padding on the left would shift the positions, but XLNet reads the very last one.
        self.tokenizer.padding_side = "left" if config.model_type == "xlnet" else "right"

    def check_fit(self) -> None:
        alone, padded = self(["a b"])[0], self(["a b", "a b c d e f g h"])[0]
        if not torch.allclose(alone, padded, atol=1e-3):
            log.warning("This model's output changes with padding, and so with the batch size.")

    def head(self) -> list[nn.Parameter]:
        body = set(self.net.base_model.parameters())
        return [parameter for parameter in self.net.parameters() if parameter not in body]

    def export_to(self, folder: Path) -> list[str]:
        # With `truncation=True`, the export then cuts texts as the training did.
        self.tokenizer.model_max_length = self.max_length
        return super().export_to(folder)

    def forward(self, texts: list[str], pairs: list[str] | None = None) -> Tensor:
        """The logits."""
        return self.net(**self.tokenize(texts, pairs)).logits

    @torch.compiler.disable
    def tokenize(self, texts: list[str], pairs: list[str] | None = None) -> dict[str, Tensor]:
        inputs = self.tokenizer(
            texts,
            pairs,
            padding=True,
            truncation=True,
            max_length=self.max_length,
            return_tensors="pt",
        )
        if inputs["input_ids"].shape[1] == self.max_length:
            warn_of_cut(self.max_length)
        return {name: tensor.to(self.input_device) for name, tensor in inputs.items()}

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        return cross_entropy(self(batch["text"], batch.get("pair")), batch["label"])

    def validation_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        logits, labels = self(batch["text"], batch.get("pair")), batch["label"]
        return {
            "loss": cross_entropy(logits, labels),
            "acc": (logits.argmax(1) == labels).sum().item() / len(labels),
            "preds": logits.float().softmax(1),
            "target": labels,
        }

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        confidence, index = self(batch["text"], batch.get("pair")).float().softmax(1).max(1)
        texts: dict[str, Any] = {
            field: batch[field] for field in ("text", "pair") if field in batch
        }
        labels = [self.spec["classes"][each] for each in index.tolist()]
        return {**texts, "label": labels, "confidence": confidence}
