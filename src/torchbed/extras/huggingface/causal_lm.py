import math
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from torchbed.data.samples import UNLABELLED
from torchbed.engine import Role, UsageError, rng
from torchbed.extras.huggingface.loading import quietly
from torchbed.extras.huggingface.pretrained import Pretrained
from torchbed.utils.hints import Amount, ForBaseClass, Positive


class HFCausalLM(Pretrained):
    """A batch has a list of strings as `text`. With another as `response`, only those count."""

    auto_class = AutoModelForCausalLM

    def __init__(
        self,
        name: str,
        max_new_tokens: Annotated[Positive, Role.SCORING] = 64,
        temperature: Annotated[Amount, Role.SCORING] = 0.0,
        **options: ForBaseClass,
    ) -> None:
        super().__init__(name, **options)
        self.max_new_tokens, self.temperature = max_new_tokens, temperature

    def check_fit(self) -> None:
        one, other = self(torch.tensor([[1, 2], [1, 3]]))[:, 0]
        if not torch.allclose(one, other, atol=1e-3):
            raise UsageError(
                f"model.name={self.name} sees the tokens that it should predict. Choose a decoder."
            )

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """The logits."""
        return self.net(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits

    def training_step(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        input_ids, attention_mask, labels = self.tokenize(batch)
        logits, targets = self(input_ids, attention_mask)[:, :-1], labels[:, 1:]
        total = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        count = (targets != UNLABELLED).sum()
        return {"loss": total / count.clamp(min=1), "weight": count}

    @torch.compiler.disable
    def tokenize(self, batch: dict[str, Any]) -> list[Tensor]:
        """The ids, the attention mask and the labels, padded on the right."""
        end = [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        ids, labels = [], []
        for index, text in enumerate(batch["text"]):
            if "response" in batch:
                # Apart from the prompt, so that no token spans both: generating can't make one.
                counted = self._encode(batch["response"][index], add_special_tokens=False) + end
                prompt = self._leave_room(self._encode(text), len(counted))
            else:
                prompt, counted = [], self._encode(text) + end
            if len(prompt) + len(counted) > self.max_length:
                self.warn_of_cut()
            ids.append([*prompt, *counted][: self.max_length])
            labels.append([*[UNLABELLED] * len(prompt), *counted][: self.max_length])
        masks = [[1] * len(row) for row in ids]
        return [self._padded(ids, 0), self._padded(masks, 0), self._padded(labels, UNLABELLED)]

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def predict_step(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        seeds = map(int, batch.get("row", [0] * len(batch["text"])))
        texts = [self.generate(*each) for each in zip(batch["text"], seeds, strict=True)]
        return {"prompt": batch["text"], "continuation": texts}

    def generate(self, prompt: str, seed: int = 0) -> str:
        """The text that follows. One prompt at a time, so that its batch can't change it."""
        ids = self._padded([self._leave_room(self._encode(prompt), self.max_new_tokens)], 0)
        sampling = {"temperature": self.temperature} if self.temperature else {}
        with quietly(), rng.isolated(rng.derive("sample", seed), ids.device):
            output = self.net.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(self.max_new_tokens, self.max_length - ids.shape[1]),
                eos_token_id=self.tokenizer.eos_token_id,
                do_sample=bool(sampling),
                **sampling,
            )
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def _encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Without the end token that some tokenizers add."""
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids[:-1] if len(ids) > 1 and ids[-1] == self.tokenizer.eos_token_id else ids

    def _leave_room(self, prompt: list[int], wanted: int) -> list[int]:
        """The prompt's end. It gives up at most half of `max_length` for what follows."""
        room = max(self.max_length - wanted, self.max_length // 2, 1)
        if len(prompt) > room:
            self.warn_of_cut()
        return prompt[-room:]

    def _padded(self, rows: list[list[int]], filler: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.input_device)
