"""A request's prompt as token ids: from text, ids or chat messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu import checks

from .backend import backend_of, tokenize
from .chat import ChatEncoder, ChatIds
from .words import SpeltWord, spellings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]


def is_one_prompt(value: Any) -> bool:
    """Tells one prompt from a list of them."""
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        return True  # the last is refused as a prompt, by name
    return (
        len(value) > 0 and not isinstance(value[0], str | list | tuple) and not getattr(value[0], "ndim", 0)
    )


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.chats = ChatEncoder(tokenizer)

    def encode(self, prompt: object, add_special_tokens: bool = True) -> list[int]:
        """A chat gives `ChatIds`, and those stay `ChatIds`."""
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        ids: Sequence[object]
        if isinstance(prompt, str):
            ids = self.text(prompt, add_special_tokens) if prompt else []
        elif not isinstance(prompt, list | tuple):
            raise ValueError(f"A prompt is text, token ids or chat messages, not {type(prompt).__name__}.")
        else:
            ids = self.chats.encode(prompt) if prompt and isinstance(prompt[0], Mapping) else prompt
        if not ids:
            raise ValueError("The prompt is empty.")
        checked = checks.token_ids("prompt", ids, self._vocab_size)
        return ChatIds(checked) if isinstance(ids, ChatIds) else list(checked)

    def text(self, text: str, add_special_tokens: bool) -> list[int]:
        checks.strings("text", text or None)
        return tokenize(self._needed_tokenizer(), text, add_special_tokens=add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int] | None:
        """Where each token begins, with its space. A tokenizer written in Python does not know."""
        tokenizer = self._needed_tokenizer()
        if backend_of(tokenizer) is None:
            return None
        options = {"add_special_tokens": add_special_tokens, "return_offsets_mapping": True, "verbose": False}
        offsets = []
        covered = 0
        for start, end in tokenizer(text, **options).offset_mapping:
            offsets.append(min(start, covered) if end else covered)  # a BOS or EOS has no place
            covered = max(covered, end)
        return offsets

    def spellings(self, word: str) -> list[list[int]]:
        return word.spellings if isinstance(word, SpeltWord) else spellings(self._needed_tokenizer(), word)

    def _needed_tokenizer(self) -> PreTrainedTokenizerBase:
        if self._tokenizer is None:
            raise ValueError("This engine has no tokenizer, so it takes token ids only.")
        return self._tokenizer
