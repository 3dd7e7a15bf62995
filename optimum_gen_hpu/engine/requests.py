"""Makes a checked request of a prompt and its settings, for one model on one pool."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu import checks
from optimum_gen_hpu.cache.prefixes import KeyNumbers
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.sampling.rows import Row
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.source import GrammarSource
from optimum_gen_hpu.text.prompts import Prompt, PromptEncoder

from .controls import ParamsReader
from .lora import Lora, Loras
from .media import MediaReader, split_processed


@dataclass(frozen=True, eq=False)
class Request:
    id: str
    prompt: list[int]
    params: SamplingParams
    rows: Sequence[Row]  # one for each of its `n` sequences
    arrived: float
    media: Media | None = None
    keys: list[int] | None = None  # what the prefix cache knows the prompt by, if not by its ids
    lora: Lora | None = None
    grammar: Grammar | None = None


class Grammars:
    """Any thread may ask, and none holds the engine's lock meanwhile, so that compiling stalls no step."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._tokenizer = tokenizer
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def of(self, params: object) -> Grammar | None:
        given = getattr(params, "structured_outputs", None)
        if not isinstance(given, Mapping):
            return given
        if self._tokenizer is None:
            raise ValueError("`structured_outputs` needs an engine with a tokenizer.")
        with self._lock:
            self._compiler = self._compiler or GrammarCompiler(self._tokenizer)
        return self._compiler.compile(GrammarSource.of(given))


class RequestMaker:
    def __init__(
        self,
        backend: ModelBackend,
        tokenizer: PreTrainedTokenizerBase | None,
        media: MediaReader,
        loras: Loras,
        max_model_len: int,
        max_sequence_len: int,
        model_eos: int | Sequence[int] | None,
    ) -> None:
        vocab_size = backend.text_config.vocab_size
        self._has_tokenizer = tokenizer is not None
        self._media = media
        self._loras = loras
        self._salts = KeyNumbers()
        self._encoder = PromptEncoder(tokenizer, vocab_size)
        eos = _ids_within(model_eos, vocab_size)
        tokenizer_eos = _ids_within(getattr(tokenizer, "eos_token_id", None), vocab_size)
        self._reader = ParamsReader(
            self._encoder, eos or tokenizer_eos, tokenizer_eos, vocab_size, max_model_len, max_sequence_len
        )

    def make(
        self, request_id: str, prompt: Prompt, params: SamplingParams, grammar: Grammar | None
    ) -> Request:
        """Raises ValueError for what does not fit the model or the engine."""
        if params.stop and not self._has_tokenizer:
            raise ValueError("`stop` needs an engine with a tokenizer.")
        prompt, media_inputs = split_processed(prompt)
        ids = self._encoder.encode(prompt)
        arrived = time.perf_counter()
        rows = self._reader.rows(ids, params)
        if grammar is not None and not rows[0].stop_ids:
            raise ValueError("`structured_outputs` needs an EOS id or `stop_token_ids` to end its text with.")
        media, keys = self._media.read(ids, media_inputs) if media_inputs else (None, None)
        lora = None if params.adapter is None else self._loras.usable(params.adapter)
        if lora is not None:
            keys = lora.keys(keys or ids)
        if params.cache_salt is not None:
            keys = self._salts.salted(keys or ids, params.cache_salt)
        return Request(request_id, ids, params, rows, arrived, media, keys, lora, grammar)


def _ids_within(ids: int | Sequence[int] | None, vocab_size: int) -> list[int]:
    return [token for token in checks.id_list(ids) if 0 <= token < vocab_size]
