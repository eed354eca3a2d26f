"""The tokens of a language model's samples and prompts, and which of them count in the loss."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from torchbed.data.samples import UNLABELLED
from torchbed.engine import UsageError
from torchbed.extras.huggingface.chats import Messages, answers_in
from torchbed.utils.errors import warn_once


class Sample(NamedTuple):
    ids: list[int]
    labels: list[int]  # the same ids, with `UNLABELLED` for those that don't count


class Tokens:
    """`end_ids` are those at which the model stops, by its configs."""

    def __init__(self, tokenizer: Any, max_length: int, end_ids: Iterable[int | None]) -> None:
        self.tokenizer, self.max_length = tokenizer, max_length
        first = self._encode("a")[0]
        self.start = [*takewhile(lambda token: token != first, tokenizer.encode("a"))]
        ends = [tokenizer.eos_token_id, *end_ids, self._end_of_turn()]
        self.end_ids = [token for token in dict.fromkeys(ends) if token is not None]
        # A config's default may be an ordinary word of this tokenizer, which must not end a turn.
        self.end_marks = set(self.end_ids).intersection(tokenizer.added_tokens_decoder)

    def of_text(self, text: str) -> Sample:
        ids = self._with_end(self._with_start(self._encode(text)))
        return self._cut(ids, ids)

    def of_response(self, prompt: str, response: str) -> Sample:
        # They are tokenised apart, since generating can't make a token that spans both.
        counted = self._with_end(self._encode(response))
        ids = self.of_prompt(prompt, len(counted))
        return self._cut(ids + counted, [UNLABELLED] * len(ids) + counted)

    def of_chat(self, messages: Messages) -> Sample:
        """An assistant's turn counts from the end of its prompt up to its end token."""
        ids = self._encode(text := self._render(messages))
        if len(ids) > self.max_length:
            first = answers_in(messages)[0]
            wanted = len(ids) - len(self._encode_prompt(messages[:first]))
            messages = [*self._shortened(messages[:first], wanted), *messages[first:]]
            ids = self._encode(text := self._render(messages))
        labels = [UNLABELLED] * len(ids)
        for turn in answers_in(messages):
            if not text.startswith(prompt := self._render(messages[:turn], True)):
                raise UsageError(
                    "The model's chat template changes a prompt once more turns follow. Give each "
                    "conversation one assistant's turn, or use data.response_column."
                )
            pairs = zip(self._encode(prompt), ids, strict=False)
            start = len([*takewhile(lambda pair: pair[0] == pair[1], pairs)])
            if not (ends := [n for n in range(start, len(ids)) if ids[n] in self.end_marks]):
                raise UsageError(
                    "The model's chat template has no end token after an assistant's turn. Apply "
                    "it to the prompts yourself, and use data.response_column."
                )
            labels[start : ends[0] + 1] = ids[start : ends[0] + 1]
        return self._cut(ids, labels)

    def of_prompt(self, prompt: str | Messages, wanted: int) -> list[int]:
        """Leaves room for `wanted` tokens, but gives up at most half of `max_length` for that."""
        if not isinstance(prompt, str):
            return self._encode_prompt(self._shortened(prompt, wanted))
        ids = self._with_start(self._encode(prompt))
        if (excess := len(ids) - self._room(wanted)) <= 0:
            return ids
        self._warn_of_cut()
        kept = len(self.start) or int(ids[0] == self.tokenizer.bos_token_id)
        return ids[:kept] + ids[kept + excess :]

    def _shortened(self, prompt: Messages, wanted: int) -> Messages:
        """Drops the oldest turns, and then the start of the user's text. The template stays."""
        while (excess := len(self._encode_prompt(prompt)) - self._room(wanted)) > 0:
            self._warn_of_cut()
            users = [n for n, message in enumerate(prompt) if message["role"] == "user"]
            if len(users) > 1:
                prompt = prompt[: users[0]] + prompt[users[1] :]
                continue
            content = prompt[users[0]]["content"] if users else ""
            rest = self.tokenizer.decode(self._encode(content)[excess:]).lstrip("\ufffd")
            if 0 < len(rest) < len(content):
                prompt = [x | {"content": rest} if x["role"] == "user" else x for x in prompt]
            elif excess + self._room(wanted) < self.max_length:
                break  # The user's text can't make that much room, so the answer gets less.
            else:
                raise UsageError(
                    "The chat template and its system message leave no room in "
                    f"{self.max_length} tokens. Raise model.max_length."
                )
        return prompt

    def _room(self, wanted: int) -> int:
        return max(self.max_length - wanted, self.max_length // 2, 1)

    def _cut(self, ids: list[int], labels: list[int]) -> Sample:
        if len(ids) > self.max_length:
            self._warn_of_cut()
        return Sample(ids[: self.max_length], labels[: self.max_length])

    def _warn_of_cut(self) -> None:
        warn_of_cut(self.max_length)

    def _with_start(self, ids: list[int]) -> list[int]:
        """A text has its start token already if the user has applied the chat template."""
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def _with_end(self, ids: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return ids if end is None or (ids and ids[-1] in self.end_marks) else [*ids, end]

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _encode_prompt(self, messages: Messages) -> list[int]:
        return self._encode(self._render(messages, is_prompt=True))

    def _render(self, messages: Messages, is_prompt: bool = False) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                "The model's tokenizer has no chat template. Choose a chat model, or give prompts "
                "and responses as data.text_column and data.response_column."
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=is_prompt
            )
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise UsageError(f"The model's chat template refuses [{roles}]: {error}") from None

    def _end_of_turn(self) -> int | None:
        """The special token after an answer, which a base model's configs often don't name."""
        chat = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Nobody."}]
        try:
            after = self._encode(self._render(chat).rpartition("Nobody.")[2].strip())
        except UsageError:  # Texts need no template.
            return None
        added = self.tokenizer.added_tokens_decoder
        return next((token for token in after if token in added and added[token].special), None)


def warn_of_cut(max_length: int) -> None:
    warn_once(f"Texts are cut at {max_length} tokens: see model.max_length.")
