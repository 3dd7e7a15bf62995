"""A request's prompt as token ids: from text, ids or chat messages."""

import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from .. import checks

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


def is_one_prompt(value: Any) -> bool:
    """Tells one prompt from a list of them."""
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        return True  # the last two are refused as prompts, by name
    return (
        len(value) > 0 and not isinstance(value[0], str | list | tuple) and not getattr(value[0], "ndim", 0)
    )


class PromptEncoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.special_ids = {i for i, token in added.items() if token.special}
        texts = sorted((added[i].content for i in self.special_ids), key=len, reverse=True)
        self._special_text = re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def encode(self, prompt: Any) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, str):
            ids = self.tokenize(prompt, add_special_tokens=True) if prompt else []
        elif not isinstance(prompt, list | tuple):
            raise ValueError(f"A prompt is text, token ids or chat messages, not {type(prompt).__name__}.")
        else:
            ids = self._encode_chat(prompt) if prompt and isinstance(prompt[0], Mapping) else list(prompt)
        if not ids:
            raise ValueError("The prompt is empty.")
        return list(checks.token_ids("prompt", ids, self._vocab_size))

    def tokenize(self, text: str, add_special_tokens: bool = False, literal: bool = False) -> list[int]:
        if self._tokenizer is None:
            raise ValueError("This engine has no tokenizer, so it takes token ids only.")
        checks.strings("text", text or None)
        options = {"split_special_tokens": True} if literal else {}
        return self._tokenizer(
            text, add_special_tokens=add_special_tokens, verbose=False, **options
        ).input_ids

    def _encode_chat(self, messages: Sequence[Any]) -> list[int]:
        """A message that spells a control token, such as the end of a turn, must not become one."""
        mark = uuid.uuid4().hex
        spelled = []

        def hide(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{mark}{len(spelled) - 1}{mark}"

        hidden = [
            {**m, "content": self._special_text.sub(hide, _content(m))} for m in map(_checked, messages)
        ]
        ids: list[int] = []
        for i, part in enumerate(self._render(hidden).split(mark)):
            ids += self.tokenize(spelled[int(part)], literal=True) if i % 2 else self.tokenize(part)
        return ids

    def _render(self, messages: list[dict[str, Any]]) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("The tokenizer has no chat template, so pass text and not messages.")
        try:
            return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise ValueError(f"The chat template refuses these messages: {error}") from error


def _checked(message: Any) -> Mapping[str, Any]:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(role, str) or not re.fullmatch(r"\w+", role):
        raise ValueError("Each chat message needs a `role`, which is one word, and a `content`.")
    return message


def _content(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("A chat message's `content` must be a string or a list of text parts.")
    return "".join(map(str, texts))
