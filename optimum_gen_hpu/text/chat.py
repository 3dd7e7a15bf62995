"""Chat messages as token ids. Only the template can write a control token, such as the end of a turn."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import checks
from .backend import tokenize
from .control_tokens import ControlTokens
from .masking import Mask

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = Mapping[str, object]
# Some templates build a control token from the role, as in `'<|' + role + '|>'`.
_ROLES = {"system", "developer", "user", "assistant", "model", "tool", "function", "ipython", "observation"}


class ChatIds(list[int]):
    """The ids of a chat. What the model adds is a reply of its own, and does not continue their text."""


class _Template(NamedTuple):
    controls: ControlTokens
    mask: Mask
    takes_parts: bool  # a vision-language model's template may print only the parts of a list


class ChatEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer: PreTrainedTokenizerBase = tokenizer
        self._templates: dict[str, _Template] = {}

    def encode(self, messages: Sequence[object], tools: Sequence[Message] | None = None) -> ChatIds:
        """With the assistant's cue. Unless a string makes a control token, `apply_chat_template`'s ids."""
        chat = [_checked(message) for message in messages]
        if not getattr(self._tokenizer, "chat_template", None):
            raise ValueError("The tokenizer has no chat template, so pass text and not messages.")
        source = self._tokenizer.get_chat_template(None, tools)
        controls, mask, takes_parts = self._template(source)
        strings: list[str] = []
        try:
            masked_chat = [_masked(message, mask, strings) for message in chat]
            masked_tools = mask.hide(tools, strings)
        except RecursionError:
            raise ValueError("The chat messages are nested too deeply.") from None

        if takes_parts:
            chat = [_with_parts(message) for message in chat]
            masked_chat = [_with_parts(message) for message in masked_chat]

        text = self._render(source, chat, tools)
        checks.strings("text", text or None)
        masked = self._render(source, masked_chat, masked_tools)
        texts, written = controls.split(masked)

        ids = tokenize(self._tokenizer, text)
        if not _has_stray_control(ids, written, "\0".join(strings), controls):
            return ChatIds(ids)
        if mask.reveal(masked) != text:
            # The template acts on something that the mask hid from it.
            searching = self._render(mask.hide_searches(source), masked_chat, masked_tools)
            if mask.reveal(searching) == text:
                texts, written = controls.split(searching)
        return ChatIds(controls.join([mask.reveal(part) for part in texts], written))

    def _template(self, source: str) -> _Template:
        if source not in self._templates:
            controls = ControlTokens(self._tokenizer, source)
            words = set(re.findall(r"\w+", " ".join(controls.split(source)[0])))
            self._templates[source] = _Template(
                controls, Mask(controls.spellings.values(), words), self._takes_parts(source)
            )
        return self._templates[source]

    def _takes_parts(self, source: str) -> bool:
        message = {"role": "user", "content": "Some words"}

        def shows(given: Mapping[Any, object]) -> bool:
            try:
                return message["content"] in self._render(source, [given], None)
            except ValueError:
                return False

        return not shows(message) and shows(_with_parts(message))

    def _render(self, source: str, chat: Sequence[object], tools: object) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat, tools=tools, chat_template=source, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"The chat template refuses these messages: {error}") from error


def _has_stray_control(ids: list[int], written: list[int], strings: str, controls: ControlTokens) -> bool:
    """Going by the ids also catches a spelling that only the tokenizer's normalizer completes."""
    found = Counter(filter(controls.spellings.__contains__, ids))
    if any(token != controls.unknown for token in found - Counter(written)):
        return True
    return any(controls.spellings[token] in strings for token in found)


def _masked(message: Message, mask: Mask, seen: list[str]) -> dict[object, object]:
    masked: dict[object, object] = {}
    for key, value in message.items():
        name = key if key in ("role", "content") else mask.hide(key, seen)
        masked[name] = value if key == "role" and value in _ROLES else mask.hide(value, seen)
    return masked


def _with_parts(message: Mapping[Any, object]) -> dict[Any, object]:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _checked(message: object) -> Message:
    role = message.get("role") if isinstance(message, Mapping) else None
    if not isinstance(message, Mapping) or not isinstance(role, str) or not re.fullmatch(r"\w+", role):
        raise ValueError("Each chat message needs a `role`, which is one word, and a `content`.")
    content = message.get("content")
    if content is None and role == "assistant":  # OpenAI's form of a turn without text
        content = ""
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("A chat message's `content` must be a string or a list of text parts.")
    return {**message, "content": "".join(map(str, texts))}
