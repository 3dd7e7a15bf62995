"""The tokens that give a chat its structure, and tokenizing that makes one only where it is told to."""

from __future__ import annotations

import functools
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from .backend import added_tokens, backend_of, tokenize

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from transformers import PreTrainedTokenizerBase

_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Some vocabularies, such as Gemma's, add these as ordinary words.
_HTML = re.compile(
    r"</?(a|b|i|u|s|p|em|strong|su[bp]|code|pre|h[1-6]|blockquote|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|img|span|div|[uo]l|li|iframe|footer)>"
)


class ControlTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = added_tokens(tokenizer)
        self.spellings = {i: t.content for i, t in self._added.items() if _is_control(t, template)}
        self._ids = {spelling: token for token, spelling in self.spellings.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._secret = secrets.token_hex(8)
        # Honest text makes this one too, from any character that the vocabulary lacks.
        self.unknown = getattr(tokenizer, "unk_token_id", None)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> ControlTokens:
        return cls(tokenizer, all_templates(tokenizer))

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """The control tokens that the text spells, and the texts before, between and after them."""
        parts = self._pattern.split(text)
        return parts[::2], [self._ids[spelling] for spelling in parts[1::2]]

    def join(self, texts: Sequence[str], controls: Sequence[int]) -> list[int]:
        """The reverse of `split`, as ids. Whatever the texts spell stays text."""
        if backend_of(self._tokenizer) is None:
            return list(self._join_in_python(texts, controls))
        twin, replacements = self._twin
        names = [*map(self._secret_name, controls), ""]
        text = "".join(part for pair in zip(texts, names, strict=True) for part in pair)
        try:
            ids = twin.encode_batch([text], add_special_tokens=False)[0].ids  # only a batch frees the GIL
        except Exception as error:  # a bare one, as for a word that it cannot spell
            raise ValueError(f"The tokenizer cannot encode this text: {error}") from error
        return [token for found in ids for token in replacements.get(found, (found,))]

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """A tokenizer with the same model, whose control tokens have secret names; and what its ids mean.

        One call of it gives the same spaces around control tokens as the real one, at the same cost.
        """
        from tokenizers import AddedToken, Tokenizer

        backend = self._tokenizer.backend_tokenizer
        twin = Tokenizer(backend.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(backend, step) is not None:
                setattr(twin, step, getattr(backend, step))
        renamed = dict(self._added)
        for token in self.spellings:
            sides = {"lstrip": renamed[token].lstrip, "rstrip": renamed[token].rstrip}
            renamed[token] = AddedToken(self._secret_name(token), normalized=False, **sides)
        twin.add_tokens(list(renamed.values()))
        # A control token may also be an ordinary piece of the model, as in a Unigram vocabulary.
        replacements = {
            token: self._letters(token)
            for token in self.spellings
            if token != self.unknown and backend.model.id_to_token(token) is not None
        }
        replacements |= {twin.token_to_id(added.content): [token] for token, added in renamed.items()}
        return twin, replacements

    def _join_in_python(self, texts: Sequence[str], controls: Sequence[int]) -> Iterator[int]:
        letters = functools.cache(self._letters)
        for text, before, after in zip(texts, [None, *controls], [*controls, None], strict=True):
            if before is not None and self._added[before].rstrip:
                text = text.lstrip()
            if after is not None and self._added[after].lstrip:
                text = text.rstrip()
            # The option splits ordinary added words too, so it is used only where it is needed.
            split = self._pattern.search(text) is not None
            for token in tokenize(self._tokenizer, text, split_special_tokens=split) if text else ():
                yield from letters(token) if token in self.spellings and token != self.unknown else (token,)
            if after is not None:
                yield after

    def _letters(self, token: int) -> list[int]:
        """The token's spelling, a piece for each character."""
        ids = self._tokenizer.convert_tokens_to_ids(list(self.spellings[token]))
        return [i for i in ids if i is not None and (i == self.unknown or i not in self.spellings)]

    def _secret_name(self, token: int) -> str:
        return f"<{self._secret}{token}>"


def all_templates(tokenizer: PreTrainedTokenizerBase) -> str:
    """It may have none, one, or several by name."""
    templates = getattr(tokenizer, "chat_template", None) or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def _is_control(token: AddedToken, template: str) -> bool:
    """Many checkpoints do not mark their control tokens as special. Added words and spaces are text."""
    if token.special:
        return True
    if token.content in template and re.search(r"\w", token.content) and not token.content.isalnum():
        return True
    return bool(_BRACKETED.fullmatch(token.content)) and not _HTML.fullmatch(token.content)
