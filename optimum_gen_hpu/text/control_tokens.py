"""The tokens that give a chat its structure, and how a user's text is kept from making one.

`Mask` disguises a chat's strings, so that every control token in the rendered text is the template's own.
`ControlTokens.join` then tokenizes the real strings around exactly those tokens.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from numbers import Number
from typing import TYPE_CHECKING, Any

import numpy as np

from .tokens import added_tokens, rust_tokenizer, tokenize

if TYPE_CHECKING:
    from tokenizers import AddedToken, Tokenizer
    from transformers import PreTrainedTokenizerBase


_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Some vocabularies, such as Gemma's, add these as ordinary words.
_HTML = re.compile(
    r"</?(a|b|i|u|s|p|em|strong|su[bp]|code|pre|h[1-6]|blockquote|table|caption|t(head|body|foot|[rhd])"
    r"|html|body|img|span|div|[uo]l|li|iframe|footer)>"
)
# Where a template looks for a literal in a string, as it does to drop an earlier reply's reasoning.
_SEARCHED_LITERAL = re.compile(
    r"""\.(?:r?split|r?partition|startswith|endswith|replace)\(\s*(?:'[^']*'|"[^"]*")"""
    r"""|(?:'[^'\n]*'|"[^"\n]*")\s+(?:not\s+)?in\b"""
)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_stand_ins: dict[str, str] = {}


class ControlTokens:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer = tokenizer
        self._added = added_tokens(tokenizer)
        self.spellings = {i: t.content for i, t in self._added.items() if _is_control(t, template)}
        self._ids = {spelling: token for token, spelling in self.spellings.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._secret = secrets.token_hex(8)
        # Ordinary text makes this token too, from any character that the vocabulary lacks.
        self.unknown = getattr(tokenizer, "unk_token_id", None)

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase) -> ControlTokens:
        return cls(tokenizer, all_templates(tokenizer))

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """Returns the texts before, between and after the control tokens that are spelt, and their ids."""
        parts = self._pattern.split(text)
        return parts[::2], [self._ids[spelling] for spelling in parts[1::2]]

    def join(self, texts: Sequence[str], controls: Sequence[int]) -> list[int]:
        """The reverse of `split`, as ids. Whatever the texts spell stays text."""
        if rust_tokenizer(self._tokenizer) is None:
            return list(self._join_in_python(texts, controls))
        twin, replacements = self._twin
        names = [*map(self._secret_name, controls), ""]
        text = "".join(part for pair in zip(texts, names, strict=True) for part in pair)
        try:
            ids = twin.encode_batch([text], add_special_tokens=False)[0].ids  # only a batch frees the GIL
        except Exception as error:  # tokenizers raises a bare Exception, as for a word that it cannot spell
            raise ValueError(f"The tokenizer cannot encode this text: {error}") from error
        return [token for found in ids for token in replacements.get(found, (found,))]

    @functools.cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """A copy of the tokenizer whose control tokens have secret names, and a map from its ids to ours.

        One call of the copy treats the spaces around control tokens as the real one does, at the same cost.
        """
        from tokenizers import AddedToken, Tokenizer

        rust = self._tokenizer.backend_tokenizer
        twin = Tokenizer(rust.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(rust, step) is not None:
                setattr(twin, step, getattr(rust, step))
        renamed = dict(self._added)
        for token in self.spellings:
            sides = {"lstrip": renamed[token].lstrip, "rstrip": renamed[token].rstrip}
            renamed[token] = AddedToken(self._secret_name(token), normalized=False, **sides)
        twin.add_tokens(list(renamed.values()))
        # A control token may also be an ordinary piece of the model, as in a Unigram vocabulary.
        replacements = {
            token: self._letters(token)
            for token in self.spellings
            if token != self.unknown and rust.model.id_to_token(token) is not None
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


def vouched(text: str) -> str:
    """A stand-in for text of our own, which may go into a message and still have control tokens."""
    return _stand_ins.setdefault(text, _secret_number())


def with_vouched_texts(rendered: str) -> str:
    for text, stand_in in list(_stand_ins.items()):
        rendered = rendered.replace(stand_in, text)
    return rendered


def _secret_number() -> str:
    """Only the first digit is a 9, so that digits next to it cannot make it match at another place."""
    return "9" + "".join(secrets.choice("012345678") for _ in range(15))


def all_templates(tokenizer: PreTrainedTokenizerBase) -> str:
    """The text of all the tokenizer's templates. It may have none, one, or several by name."""
    templates = getattr(tokenizer, "chat_template", None) or ""
    return templates if isinstance(templates, str) else "".join(templates.values())


def _is_control(token: AddedToken, template: str) -> bool:
    """Many checkpoints do not mark their control tokens as special. Added words and spaces are text."""
    if token.special:
        return True
    if token.content in template and re.search(r"\w", token.content) and not token.content.isalnum():
        return True
    return bool(_BRACKETED.fullmatch(token.content)) and not _HTML.fullmatch(token.content)


class Mask:
    """Replaces each character that a control token begins with by a secret number.

    So no string can spell a control token, however the template joins, trims or cuts it. Digits pass
    unchanged through filters such as `tojson` and `upper`.
    """

    def __init__(self, spellings: Collection[str], template_words: Collection[str]) -> None:
        secret = _secret_number()
        openers = sorted({spelling[0] for spelling in spellings})
        self._codes = {opener: f"{secret}{number:03d}" for number, opener in enumerate(["", *openers])}
        self._table = {ord(opener): self._codes[opener] for opener in openers}
        self._endings = {spelling[i:] for spelling in spellings for i in range(1, len(spelling))}
        self._insides = "\0".join(spelling[1:] for spelling in spellings)
        self._longest = max(map(len, spellings), default=0)
        self._template_words = template_words

    def hide(self, value: object, seen: list[str]) -> object:
        """A copy with all keys and values disguised. `seen` gains the strings as they were."""
        if isinstance(value, Mapping):
            return {self.hide(key, seen): self.hide(item, seen) for key, item in value.items()}
        if isinstance(value, list):
            return [self.hide(item, seen) for item in value]
        if isinstance(value, tuple):
            make = getattr(value, "_make", tuple)  # a named tuple keeps its names
            return make(self.hide(item, seen) for item in value)
        if value is None or isinstance(value, Number | np.bool_):
            return value
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return self._hide_fields(value, seen)
        if not isinstance(value, str):
            return _MaskedObject(value, functools.partial(self.hide, seen=seen))
        # The template must still find the keys and values that it knows by name.
        if value in self._template_words:
            return value
        seen.append(value)
        return self._hide_text(value)

    def hide_searches(self, template: str) -> str:
        """The template, changed to find in disguised strings what it would find in plain ones."""

        def hide_literal(search: re.Match[str]) -> str:
            return _QUOTED.sub(lambda literal: literal[0].translate(self._table), search[0])

        return _SEARCHED_LITERAL.sub(hide_literal, template)

    def reveal(self, text: str) -> str:
        for opener, code in self._codes.items():
            text = text.replace(code, opener)
        return text

    def _hide_fields(self, record: Any, seen: list[str]) -> object:
        """transformers 5 knows a dataclass by its type, so this one is a real copy."""
        masked = copy.copy(record)
        fields = {field.name for field in dataclasses.fields(record) if hasattr(record, field.name)}
        for name in fields.union(getattr(record, "__dict__", ())):
            object.__setattr__(masked, name, self.hide(getattr(record, name), seen))  # it may be frozen
        return masked

    def _hide_text(self, text: str) -> str:
        body = text.lstrip()
        if not self._may_continue_a_token(body):
            return text.translate(self._table)
        # A separator goes in front of the text, but behind the leading spaces, which the template may trim.
        spaces = text[: len(text) - len(body)]
        return spaces.translate(self._table) + self._codes[""] + body.translate(self._table)

    def _may_continue_a_token(self, text: str) -> bool:
        """A template may write a token's start itself, as in `'<|' + name + '|>'`."""
        if any(text[:size] in self._endings for size in range(1, min(self._longest, len(text) + 1))):
            return True
        inside = text.rstrip()
        return 0 < len(inside) < self._longest and inside in self._insides


class _MaskedObject:
    """Stands in for any other value, such as an object of OpenAI's client or a Parquet file's array.

    It cannot be copied in general, so whatever the template reads from it is disguised on the way out.
    """

    def __init__(self, value: Any, hide: Callable[[object], Any]) -> None:
        self._value = value
        self._hide = hide

    def __getattr__(self, name: str) -> object:
        return self._hide(getattr(self._value, name))

    def __getitem__(self, key: object) -> object:
        return self._hide(self._value[key])

    def __call__(self, *args: object, **options: object) -> object:
        return self._hide(self._value(*args, **options))

    def __iter__(self) -> Iterator[object]:
        return map(self._hide, self._value)

    def __str__(self) -> str:
        return self._hide(str(self._value))

    def __repr__(self) -> str:
        return self._hide(repr(self._value))

    def __len__(self) -> int:
        return len(self._value)

    def __bool__(self) -> bool:
        return bool(self._value)

    def __eq__(self, other: object) -> bool:
        return self._value == other

    def __hash__(self) -> int:
        return hash(self._value)
