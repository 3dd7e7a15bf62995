"""What differs between tokenizers with a Rust backend and those written in Python."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from transformers import PreTrainedTokenizerBase


def backend_of(tokenizer: PreTrainedTokenizerBase) -> Tokenizer | None:
    return getattr(tokenizer, "backend_tokenizer", None)


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, AddedToken]:
    return dict(getattr(tokenizer, "added_tokens_decoder", {}))


def tokenize(tokenizer: PreTrainedTokenizerBase, text: str, **options: bool) -> list[int]:
    """Without the tokens that the tokenizer puts around a text, unless `add_special_tokens` asks for them."""
    try:
        return tokenizer(text, **{"add_special_tokens": False, "verbose": False, **options}).input_ids
    except Exception as error:  # the Rust backend raises a bare Exception, as for a word that it cannot spell
        raise ValueError(f"The tokenizer cannot encode this text: {error}") from error


class KnownIds:
    """The ids that have a token. A model's head may have more rows, and Python tokenizers fail on those."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._backend = backend_of(tokenizer)
        self._ids: set[int] | None = None
        if self._backend is None and hasattr(tokenizer, "get_vocab"):
            self._ids = set(tokenizer.get_vocab().values())

    def __contains__(self, token: int) -> bool:
        if self._backend is not None:
            return token >= 0 and self._backend.id_to_token(token) is not None
        return self._ids is None or token in self._ids
