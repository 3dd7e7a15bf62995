"""Prompts and words as token ids: from text, ids or chat messages, alone or as a padded batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from optimum_gen_hpu import checks

from .chat import ChatEncoder, ChatIds
from .tokens import rust_tokenizer, tokenize

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


# Text, token ids, chat messages, or a processor's outputs.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Mapping[str, Any]

# SentencePiece puts a space before every text, so a word has no space only behind another character.
_NEIGHBOURS = '("0-'


def is_one_prompt(value: Any) -> bool:
    """Tells one prompt from a list of them."""
    if isinstance(value, str | Mapping) or not hasattr(value, "__len__"):
        return True  # a value without a length is refused later, as a prompt
    return (
        len(value) > 0 and not isinstance(value[0], str | list | tuple) and not getattr(value[0], "ndim", 0)
    )


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self.chats = ChatEncoder(tokenizer)

    def encode(self, prompt: object, add_special_tokens: bool = True) -> list[int]:
        """Returns `ChatIds` for a chat, and for a prompt that is `ChatIds` already."""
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
        """Where each token begins, with its space. None for a tokenizer written in Python."""
        tokenizer = self._needed_tokenizer()
        if rust_tokenizer(tokenizer) is None:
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


class BatchEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, as_chat: bool) -> None:
        """With `as_chat`, each prompt is a user's message."""
        self._tokenizer = tokenizer
        self._chats = ChatEncoder(tokenizer) if as_chat else None

    def rows(self, prompts: list[str]) -> list[list[int]]:
        if self._chats is None:
            return self._tokenizer(prompts)["input_ids"]
        return [list(self._chats.encode([{"role": "user", "content": prompt}])) for prompt in prompts]

    def padded(self, prompts: list[str], length: int) -> dict[str, Tensor]:
        """Pads to the longest row, or to `length` if it is above 0. Longer text is cut, but a chat is not."""
        if self._chats is not None:
            return self._pad(self.rows(prompts), length)
        padding = {"padding": "max_length", "max_length": length} if length > 0 else {"padding": True}
        batch = self._tokenizer(prompts, return_tensors="pt", truncation=length > 0, **padding)
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}

    def _pad(self, rows: list[list[int]], length: int) -> dict[str, Tensor]:
        """`tokenizer.pad` would print advice that does not apply here."""
        import torch

        width = max(length, *map(len, rows))
        ids = torch.full((len(rows), width), self._tokenizer.pad_token_id)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            start = width - len(row) if self._tokenizer.padding_side == "left" else 0
            ids[number, start : start + len(row)] = torch.tensor(row)
            mask[number, start : start + len(row)] = 1
        return {"input_ids": ids, "attention_mask": mask}


class SpeltWord(str):
    """A word that brings its `spellings` along, so that they can be found on another thread."""

    spellings: list[list[int]]

    def __new__(cls, word: str, spellings: list[list[int]]) -> SpeltWord:
        spelt = super().__new__(cls, word)
        spelt.spellings = spellings
        return spelt


def spellings(tokenizer: PreTrainedTokenizerBase, word: str) -> list[list[int]]:
    """A word has other ids after a space than without one, and a ban must cover both."""
    word = word.lstrip(" ")
    joined = (_ids_after(tokenizer, neighbour, word) for neighbour in _NEIGHBOURS)
    found = [tokenize(tokenizer, word), next(filter(None, joined), []), ids_after_space(tokenizer, word)]
    return [list(ids) for ids in sorted(set(map(tuple, found))) if ids]


def ids_after_space(tokenizer: PreTrainedTokenizerBase, word: str) -> list[int]:
    # Behind another word, since some tokenizers make a leading space a token of its own.
    return _ids_after(tokenizer, "a", f" {word}") or tokenize(tokenizer, f" {word}")


def _ids_after(tokenizer: PreTrainedTokenizerBase, before: str, text: str) -> list[int]:
    """Empty if the two merge into one token, or if the vocabulary cannot spell them."""
    try:
        head = tokenize(tokenizer, before)
        ids = tokenize(tokenizer, before + text)
    except ValueError:
        return []
    return ids[len(head) :] if ids[: len(head)] == head else []
