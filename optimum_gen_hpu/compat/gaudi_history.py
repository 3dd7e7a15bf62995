"""Shows processors, criteria and a streamer the history inside optimum-habana's greedy and sampling loop.

That loop hands them its whole buffer, padded on the right, so they take padding for the newest token. A
slice of the buffer would be right, but its width compiles a recipe at every step. So the common ones get
tensors of a constant shape, and the others a slice that is copied only if they read all of it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import GenerationConfig
from transformers import generation as hf
from transformers.generation.streamers import BaseStreamer

from optimum_gen_hpu.generation.endings import Criterion, Verdict, WrappedCriterion, is_a
from optimum_gen_hpu.generation.padding import Processor, without_padding
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.history import block_ngrams

# These read only the newest tokens, or which tokens occur.
_NEED_NO_POSITIONS = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.SequenceBiasLogitsProcessor,
    hf.NoBadWordsLogitsProcessor,
    hf.StopStringCriteria,
    hf.EosTokenCriteria,
)


class History:
    """Wraps the processors and criteria of one call, and counts how far the loop has filled its buffer."""

    def __init__(self, start: int, runtime: Runtime) -> None:
        self.mask: Tensor | None = None  # of the prompts
        self._start = start
        self._runtime = runtime
        self.length = start  # columns of the buffer that are filled
        self.has_begun = False  # whether the loop has come as far as choosing a token

    def processors(
        self,
        build: Callable[..., hf.LogitsProcessorList],
        generation_config: GenerationConfig,
        encoder_input_ids: Tensor,
        is_encoder_decoder: bool,
        logits_processor: hf.LogitsProcessorList | None = None,
        **arguments: object,
    ) -> hf.LogitsProcessorList:
        """Wraps `_get_logits_processor`, to which the loop passes its whole buffer as the prompt."""
        config = copy.copy(generation_config)
        if config.min_new_tokens is not None:
            config.min_length = self._start + config.min_new_tokens
        if encoder_input_ids.dim() == 2 and not is_encoder_decoder:
            encoder_input_ids = _Prefix.of(encoder_input_ids, self._start, self._runtime)
        arguments["input_ids_seq_length"] = self._start
        built = build(
            generation_config=config,
            encoder_input_ids=encoder_input_ids,
            logits_processor=logits_processor,
            **arguments,
        )
        users = logits_processor or ()
        shown = [self._processor(each, each in users, not config.min_new_tokens) for each in built]
        return hf.LogitsProcessorList([self._begin, *shown])

    def criterion(self, criterion: Criterion) -> Criterion:
        if is_a(criterion, "MaxLengthCriteria", "MaxTimeCriteria"):
            return criterion

        def judge(buffer: Tensor, scores: object, **kwargs: object) -> Verdict:
            if type(criterion) is hf.EosTokenCriteria:
                kwargs["token_idx"] = None  # the newest token is now the last
            return criterion(self._shown_to(criterion, buffer), scores, **kwargs)

        return WrappedCriterion(criterion, judge)

    def count_token(self, buffer: Tensor, scores: object, token_idx: int, **_: object) -> bool:
        """A criterion that stops nothing. It must come before the others."""
        self.length = token_idx
        return False

    def _begin(self, buffer: Tensor, scores: Tensor) -> Tensor:
        self.has_begun = True
        return scores

    def _processor(self, processor: Processor, is_users: bool, counts_prompt: bool) -> Processor:
        if self.mask is not None and not is_users:
            unpadded = without_padding(processor, self.mask, counts_prompt, self._filled)
            if unpadded is not processor:
                return unpadded
        if type(processor) is hf.NoRepeatNGramLogitsProcessor:
            size = processor.ngram_size  # type: ignore[attr-defined]
            return lambda buffer, scores: self._block_ngrams(size, buffer, scores)
        return lambda buffer, scores: processor(self._shown_to(processor, buffer), scores)

    def _filled(self, buffer: Tensor) -> Tensor:
        return self._runtime.upload(np.full((len(buffer), 1), self.length), buffer.device)

    def _block_ngrams(self, size: int, buffer: Tensor, scores: Tensor) -> Tensor:
        length = self._filled(buffer)
        return block_ngrams(scores, buffer, length, torch.full_like(length, size), size)

    def _shown_to(self, reader: object, buffer: Tensor) -> Tensor:
        width = buffer.shape[1]
        skips_columns = getattr(reader, "prompt_ignore_length", None)
        if type(reader) not in _NEED_NO_POSITIONS or skips_columns or not self.length:
            return _Prefix.of(buffer, self.length, self._runtime)
        # The history at the right edge, with its first token repeated to the left.
        columns = np.arange(self.length - width, self.length).clip(min=0)
        return buffer.index_select(1, self._runtime.upload(columns, buffer.device))


class _Prefix(Tensor):
    """The first columns of a buffer. Asking for their shape, or for some of them, needs no slice of all."""

    _buffer: Tensor
    _runtime: Runtime

    @classmethod
    def of(cls, buffer: Tensor, length: int, runtime: Runtime) -> Tensor:
        prefix = buffer[:, :length].as_subclass(cls)  # a view compiles nothing until an op reads it
        prefix._buffer = buffer
        prefix._runtime = runtime
        return prefix

    def __getitem__(self, index: Any) -> Tensor:
        """`ids[:, -1]` and `ids[0, -4:]` have the same shapes at every step."""
        if not (isinstance(index, tuple) and len(index) == 2 and all(type(i) in (int, slice) for i in index)):
            return self._columns[index]
        rows, columns = index
        wanted = np.arange(self.shape[1])[columns]
        picked = self._buffer.index_select(1, self._runtime.upload(wanted.flatten(), self._buffer.device))
        return picked[rows, 0 if wanted.ndim == 0 else slice(None)]

    @functools.cached_property
    def _columns(self) -> Tensor:
        return self._buffer[:, : self.shape[1]].contiguous()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ASK_THE_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        if func in _MAKE_ANOTHER or (func in _PICK_COLUMNS and args[1:2] == (1,)):
            args = (getattr(args[0], "_buffer", args[0]), *args[1:])
        args, kwargs = tree_map_only(cls, lambda prefix: prefix._columns, (args, kwargs or {}))
        return func(*args, **kwargs)


_ASK_THE_SHAPE = (
    *(vars(torch._C.TensorBase)[name].__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
)
# These give the same result on the whole buffer.
_MAKE_ANOTHER = (Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty, Tensor.new_tensor)
_PICK_COLUMNS = (Tensor.index_select, torch.index_select, Tensor.gather, torch.gather)


class PromptFirstStreamer:
    """Cuts the first chunk down to the prompt, and holds it back until the loop has shown that it works."""

    def __init__(self, streamer: BaseStreamer, start: int) -> None:
        self._streamer = streamer
        self._start = start
        self._prompt: Tensor | None = None
        self._begun = False

    def put(self, tokens: Tensor) -> None:
        if self._prompt is None:
            self._prompt = tokens[:, : self._start].clone()
            return
        if not self._begun:
            self._begun = True
            self._streamer.put(self._prompt)
        self._streamer.put(tokens)

    def end(self) -> None:
        self._streamer.end()


def with_stock_signature(criterion: Criterion) -> Criterion:
    """optimum-habana replaces the call of transformers' criteria with one that needs another keyword."""
    if "optimum.habana" not in getattr(type(criterion).__call__, "__module__", ""):
        return criterion

    def judge(input_ids: Tensor, scores: object, **kwargs: object) -> Verdict:
        verdict = criterion(input_ids, scores, needs_tensor_output=True, **kwargs)
        # It answers in bytes, and beam search negates a verdict with `~`.
        return verdict.bool() if isinstance(verdict, Tensor) else verdict

    return WrappedCriterion(criterion, judge)
