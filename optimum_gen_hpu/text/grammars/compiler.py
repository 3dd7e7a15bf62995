"""Compiles grammars for one tokenizer, and keeps the latest."""

import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TypeVar

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu.params import CompiledGrammar
from optimum_gen_hpu.text.control_tokens import ControlTokens
from optimum_gen_hpu.text.tokens import TokenBytes, added_tokens

from .matcher import Matcher, cause_of
from .source import GrammarSource, serialize
from .trial import GRAMMARS_KEPT, LIMITS, STACK_BYTES, danger_in, panic_cause

_stack_size_lock = threading.Lock()

T = TypeVar("T")


class Grammar(CompiledGrammar):
    def __init__(self, continuing: LLMatcher, beginning: LLMatcher, vocabulary: LLTokenizer) -> None:
        self._continuing = continuing
        self._beginning = beginning
        self._vocabulary = vocabulary

    def matcher(self, stop_ids: Sequence[int], begins_text: bool) -> Matcher:
        """`begins_text` says that the sequence is decoded by itself, and not as the rest of its prompt."""
        return Matcher(self._beginning if begins_text else self._continuing, self._vocabulary, stop_ids)


class GrammarCompiler:
    """Any thread may compile. llguidance releases the GIL meanwhile."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = TokenBytes(tokenizer)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._space: int | None = None
        self._compiled = functools.lru_cache(GRAMMARS_KEPT)(self._compile)

    def prepare(self) -> LLTokenizer:
        """Reads the vocabulary, which takes a second or so. Otherwise the first `compile` does."""
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = self._read_vocabulary()
            return self._vocabulary

    def compile(self, source: GrammarSource) -> Grammar:
        """Raises ValueError for a grammar that is invalid, unsupported or too complex."""
        serialized = source.serialized()
        if danger := danger_in(serialized):
            raise ValueError(f"{source.origin} cannot be enforced: {danger}")
        try:
            return self._grammar(source, self._compiled(serialized))
        except BaseException as error:
            raise ValueError(f"{source.origin} cannot be enforced: {panic_cause(error)}") from None

    def _grammar(self, source: GrammarSource, continuing: LLMatcher) -> Grammar:
        vocabulary = self.prepare()
        if continuing.is_error():
            raise ValueError(_on_large_stack(lambda: self._explain(source, continuing)))
        if self._space is None:
            return Grammar(continuing, continuing, vocabulary)
        # SentencePiece drops the space at the start of a text, so the model may write one more there.
        # If the text itself may begin with a space, it must.
        is_needed = continuing.deep_copy().validate_tokens([self._space])
        beginning = self._compiled(source.serialized('" " text' if is_needed else '" "? text'))
        return Grammar(continuing, continuing if beginning.is_error() else beginning, vocabulary)

    def _compile(self, serialized: str) -> LLMatcher:
        def build() -> LLMatcher:
            matcher = LLMatcher(self.prepare(), serialized, log_level=0, limits=LIMITS)
            matcher.compute_bitmask()  # some faults show only now, and its copies inherit the work
            return matcher

        return _on_large_stack(build)

    def _explain(self, source: GrammarSource, failed: LLMatcher) -> str:
        """The message for a grammar that has failed. It names the part at fault, if one fails alone."""
        for part in source.parts:
            alone = serialize(f"start: @{part.definition['name']}", [part.definition])
            if error := LLMatcher.validate_grammar(alone, self.prepare(), limits=LIMITS):
                return f"{part.origin} cannot be enforced: {cause_of(error)}"
        return f"{source.origin} cannot be enforced: {cause_of(failed.get_error())}"

    def _read_vocabulary(self) -> LLTokenizer:
        """Uses our own bytes of each token, so that a grammar sees what the text will show."""
        tokenizer = self._tokenizer
        bytes_of = self._token_bytes.bytes_of.__wrapped__  # its cache need not hold them a second time
        size = max([*tokenizer.get_vocab().values(), *added_tokens(tokenizer)]) + 1
        tokens = [bytes_of(token) for token in range(size)]
        # No string of a grammar matches these, so none can turn up inside a JSON value.
        controls = {*ControlTokens.of(tokenizer).spellings, *tokenizer.all_special_ids}
        controls.update(token for token, raw in enumerate(tokens) if not raw)
        space = tokens.index(b" ") if b" " in tokens else None
        if space is not None and bytes_of(space, True) == b"":
            self._space = space
        # The grammar ends with a token of its own, which stands for each request's stop ids.
        described = SimpleNamespace(
            tokens=[*tokens, b"<end of grammar>"],
            eos_token_id=size,
            bos_token_id=None,
            special_token_ids=[*controls, size],
        )
        return LLTokenizer(TokenizerWrapper(described), slices=LLTokenizer.general_slices())


def _on_large_stack(work: Callable[[], T]) -> T:
    with ThreadPoolExecutor(1, "grammar") as thread:
        with _stack_size_lock:  # the setting is the whole process's
            usual = threading.stack_size(2 * STACK_BYTES)  # room to spare for what passed its trial
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
