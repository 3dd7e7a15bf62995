"""Makes a checked request of a prompt and its settings, for one model on one pool."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from optimum_gen_hpu import checks
from optimum_gen_hpu.models.backends.base import ModelBackend
from optimum_gen_hpu.params import SamplingParams
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.source import GrammarSource
from optimum_gen_hpu.text.prompts import PromptEncoder
from optimum_gen_hpu.text.reader import TextReader

from .controls import ParamsReader
from .keys import KeyNumbers
from .lora import Loras
from .media import MediaReader, split_processed
from .sample import Request, Sample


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
        self._text_reader = TextReader(tokenizer)
        eos = _ids_within(model_eos, vocab_size)
        tokenizer_eos = _ids_within(getattr(tokenizer, "eos_token_id", None), vocab_size)
        self._reader = ParamsReader(
            self._encoder, eos or tokenizer_eos, tokenizer_eos, vocab_size, max_model_len, max_sequence_len
        )

    def make(self, request_id: str, prompt: Any, params: SamplingParams, grammar: Grammar | None) -> Request:
        """Raises ValueError for what does not fit the model or the engine."""
        if params.stop and not self._has_tokenizer:
            raise ValueError("`stop` needs an engine with a tokenizer.")
        prompt, media_inputs = split_processed(prompt)
        request = Request(request_id, self._encoder.encode(prompt), params, grammar=grammar)
        rows = self._reader.rows(request.prompt, params)
        if grammar is not None and not rows[0].stop_ids:
            raise ValueError("`structured_outputs` needs an EOS id or `stop_token_ids` to end its text with.")
        if media_inputs:
            request.media, request.keys = self._media.read(request.prompt, media_inputs)
        if params.adapter is not None:
            request.lora = self._loras.usable(params.adapter)
            request.keys = request.lora.keys(request.keys or request.prompt)
        if params.cache_salt is not None:
            request.keys = self._salts.salted(request.keys or request.prompt, params.cache_salt)
        request.samples = [Sample(request, index, row, self._text_reader) for index, row in enumerate(rows)]
        return request


def _ids_within(ids: int | Sequence[int] | None, vocab_size: int) -> list[int]:
    return [token for token in checks.id_list(ids) if 0 <= token < vocab_size]
