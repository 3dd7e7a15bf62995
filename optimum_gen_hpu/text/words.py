"""The ids of a word that is to be banned or forced."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .backend import tokenize

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# SentencePiece puts a space before every text, so a word has no space only behind another character.
_NEIGHBOURS = '("0-'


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
