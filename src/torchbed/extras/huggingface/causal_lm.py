import json
import math
from collections.abc import Iterable
from typing import Annotated, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, GenerationConfig

from torchbed.data.samples import UNLABELLED
from torchbed.engine import Role, UsageError, rng
from torchbed.extras.huggingface.chats import Messages, answers_in, as_messages
from torchbed.extras.huggingface.loading import quietly
from torchbed.extras.huggingface.pretrained import Pretrained
from torchbed.extras.huggingface.tokens import Tokens
from torchbed.utils.hints import Amount, ForBaseClass, Positive


class HFCausalLM(Pretrained):
    """A batch has lists of strings: `text`, or `text` and `response`, or `messages` as JSON."""

    auto_class = AutoModelForCausalLM

    def __init__(
        self,
        name: str,
        max_new_tokens: Annotated[Positive, Role.SCORING] = 64,
        temperature: Annotated[Amount, Role.SCORING] = 0.0,
        **options: ForBaseClass,
    ) -> None:
        super().__init__(name, **options)
        self.max_new_tokens, self.temperature = max_new_tokens, float(temperature)

    def setup(self) -> None:
        super().setup()
        model = self.net.get_base_model() if self.lora_rank else self.net
        own = model.generation_config
        ends: list[int | None] = []
        for config in (own, model.config.get_text_config()):
            ids = getattr(config, "eos_token_id", None)
            ends += ids if isinstance(ids, list) else [ids]
        self.tokens = Tokens(self.tokenizer, self.max_length, ends)
        # Or `generate` would take the file's penalties and cut-offs for all that we don't set.
        model.generation_config = GenerationConfig(
            bos_token_id=own.bos_token_id,
            eos_token_id=self.tokens.end_ids or None,
            pad_token_id=self.tokenizer.pad_token_id,
        )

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
        if "messages" in batch:
            samples = [self.tokens.of_chat(as_messages(chat)) for chat in batch["messages"]]
        elif "response" in batch:
            samples = [*map(self.tokens.of_response, batch["text"], batch["response"])]
        else:
            samples = [*map(self.tokens.of_text, batch["text"])]
        ids, labels = zip(*samples, strict=True)
        masks = [[1] * len(row) for row in ids]
        return [self._padded(ids, 0), self._padded(masks, 0), self._padded(labels, UNLABELLED)]

    def reduce_epoch(
        self, stage: str, means: dict[str, float], outputs: list[Any]
    ) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def predict_step(self, batch: dict[str, Any]) -> dict[str, list[str]]:
        """A conversation's last answer is left out, and generated anew."""
        given = prompts = batch.get("messages") or batch["text"]
        if "messages" in batch:
            chats = map(as_messages, given)
            prompts = [x[:-1] if len(x) - 1 in answers_in(x) else x for x in chats]
            given = [json.dumps(prompt, ensure_ascii=False) for prompt in prompts]
        seeds = map(int, batch.get("row", [0] * len(prompts)))
        return {"prompt": given, "continuation": [*map(self.generate, prompts, seeds)]}

    def generate(self, prompt: str | Messages, seed: int = 0) -> str:
        """The text that follows. One prompt at a time, so that its batch can't change it."""
        if isinstance(prompt, str) and "messages" in self.spec.get("columns", ()):
            prompt = [{"role": "user", "content": prompt}]
        ids = self._padded([self.tokens.of_prompt(prompt, self.max_new_tokens)], 0)
        # The library would draw only from the 50 likeliest tokens.
        sampling = {"temperature": self.temperature, "top_k": 0} if self.temperature else {}
        with quietly(), rng.isolated(rng.derive("sample", seed), ids.device):
            output = self.net.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(self.max_new_tokens, self.max_length - ids.shape[1]),
                do_sample=bool(sampling),
                **sampling,
            )
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    def _padded(self, rows: Iterable[list[int]], filler: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=filler).to(self.input_device)
