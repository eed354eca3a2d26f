"""Conversations: lists of messages, each with a `role` and a `content`."""

import json
from typing import Any

from torchbed.engine import UsageError

# A template may drop a message of another role, and an "Assistant" would not count in the loss.
ROLES = ("system", "developer", "user", "assistant", "tool")

Messages = list[dict[str, Any]]


def as_messages(chat: str | Messages) -> Messages:
    """A batch holds conversations as JSON, which torch's collate function leaves alone."""
    return json.loads(chat) if isinstance(chat, str) else chat


def answers_in(messages: Messages) -> list[int]:
    """The indices of the assistant's turns that answer something."""
    return [n for n, message in enumerate(messages) if n and message["role"] == "assistant"]


def checked_chat(text: str, where: str, needs_answer: bool) -> str:
    """Returns the JSON in one spelling. Parquet gives each message the keys of all, as null."""
    try:
        given = json.loads(text)
        messages = [{key: x for key, x in each.items() if x is not None} for each in given]
        messages = [{"role": each["role"], "content": ""} | each for each in messages]
    except (ValueError, TypeError, AttributeError, KeyError):
        messages = []
    has_texts = all(isinstance(x["role"], str) and isinstance(x["content"], str) for x in messages)
    if not (messages and has_texts and all(x["content"] or "tool_calls" in x for x in messages)):
        raise UsageError(
            f"{where}, the conversation is no list of messages whose content is a string. "
            "Write it in JSON: "
            '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'
        )
    if others := [x["role"] for x in messages if x["role"] not in ROLES]:
        raise UsageError(f"{where}, a role is {others[0]!r}. Use one of {', '.join(ROLES)}.")
    if needs_answer and not answers_in(messages):
        raise UsageError(
            f'{where}, no answer has the role "assistant". Add one, or remove the row.'
        )
    return json.dumps(messages, ensure_ascii=False)
