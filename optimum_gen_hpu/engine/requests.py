"""Makes a checked request of a prompt and its settings, for one model on one pool."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from .. import checks
from ..models.adapter import Adapter
from ..params import SamplingParams
from ..text.prompts import PromptEncoder
from ..text.reader import TextReader
from .controls import ParamsReader
from .lora import Loras
from .media import MediaReader, split_processed
from .sample import Request, Sample


class RequestMaker:
    def __init__(
        self,
        adapter: Adapter,
        tokenizer: PreTrainedTokenizerBase | None,
        media: MediaReader,
        loras: Loras,
        max_model_len: int,
        max_sequence_len: int,
    ) -> None:
        vocab_size = adapter.text_config.vocab_size
        self._has_tokenizer = tokenizer is not None
        self._media = media
        self._loras = loras
        self._encoder = PromptEncoder(tokenizer, vocab_size)
        self._text_reader = TextReader(tokenizer)
        eos = _ids_within(adapter.model.generation_config.eos_token_id, vocab_size)
        tokenizer_eos = _ids_within(getattr(tokenizer, "eos_token_id", None), vocab_size)
        self._reader = ParamsReader(
            self._encoder, eos or tokenizer_eos, tokenizer_eos, vocab_size, max_model_len, max_sequence_len
        )

    def make(self, request_id: str, prompt: Any, params: SamplingParams) -> Request:
        """Raises ValueError for what does not fit the model or the engine."""
        if params.stop and not self._has_tokenizer:
            raise ValueError("`stop` needs an engine with a tokenizer.")
        prompt, media_inputs = split_processed(prompt)
        request = Request(request_id, self._encoder.encode(prompt), params)
        rows = self._reader.rows(request.prompt, params)
        if media_inputs:
            request.media, request.keys = self._media.read(request.prompt, media_inputs)
        if params.adapter is not None:
            request.lora = self._loras.usable(params.adapter)
            request.keys = request.lora.keys(request.keys or request.prompt)
        request.samples = [Sample(request, index, row, self._text_reader) for index, row in enumerate(rows)]
        return request


def _ids_within(ids: int | Sequence[int] | None, vocab_size: int) -> list[int]:
    return [token for token in checks.id_list(ids) if 0 <= token < vocab_size]
