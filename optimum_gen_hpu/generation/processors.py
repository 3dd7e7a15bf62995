"""Processors and criteria that are Python objects, and so run outside the graph."""

import copy
import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers import generation as hf

from optimum_gen_hpu.checks import id_list
from optimum_gen_hpu.compat.gaudi_history import with_stock_signature
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.sampling.hooks import Change, Hooks, Processor, ProcessorGroup, name_of, run_processors

from .call import GenerateCall
from .controls import IN_GRAPH
from .inputs import Prompts, Ragged
from .whisper import SUPPRESSORS, StandIns

# Where transformers' rarer processors stand in relation to the step's own. The rest stand in the middle.
_FIRST = ("SequenceBias", "Encoder", "PrefixConstrained")
_LAST = ("Typical", "Epsilon", "Eta", "Watermark", "SynthID")


def stand_ins_for(call: GenerateCall) -> StandIns:
    return StandIns(call, is_allowed=not _before_suppression(call.config))


def split_config(call: GenerateCall) -> tuple[GenerationConfig, GenerationConfig]:
    """Two copies of the config: one with what the step computes, one with what is left for transformers."""
    inside = copy.copy(call.config)
    outside = copy.copy(call.config)
    handed = _handed_over(call)
    for name in IN_GRAPH:
        setattr(inside if name in handed else outside, name, None)
    for name in stand_ins_for(call).options_replaced:
        setattr(inside, name, None)
    return inside, outside


def _handed_over(call: GenerateCall) -> set[str]:
    """The step's options that transformers must compute, since the step would take them out of order."""
    config = call.config
    handed = set()
    if config.encoder_repetition_penalty not in (None, 1.0):
        handed.add("sequence_bias")
    if getattr(config, "top_h", None) is not None:
        handed.add("temperature")
    if _before_suppression(config):
        handed.update(SUPPRESSORS.values())
    # A user's object takes the place of the built-in one of its class, so the later ones must follow it.
    users = () if stand_ins_for(call).processors else call.named.get("logits_processor", ())
    given = {type(processor).__name__ for processor in users}
    ordered = [name for name, processor in IN_GRAPH.items() if processor]
    for place, name in enumerate(ordered):
        if IN_GRAPH[name] in given and getattr(config, name):
            handed.update(ordered[place:])
    return handed


def _before_suppression(config: GenerationConfig) -> bool:
    """Whether a processor must run before suppression, whose -inf it would turn into NaN or a number."""
    return bool(config.remove_invalid_values or config.exponential_decay_length_penalty)


class PythonObjects:
    """Runs a call's processors and criteria on the history as transformers shows it, padded on the left."""

    def __init__(
        self,
        model: PreTrainedModel,
        call: GenerateCall,
        config: GenerationConfig,
        prompts: Prompts,
        new_tokens: int,
        runtime: Runtime,
    ) -> None:
        self._runtime = runtime
        self._history = _padding_left(prompts.ids)
        self._uploaded: Tensor | None = None
        self._users = [] if stand_ins_for(call).processors else list(call.named.get("logits_processor", ()))
        self.criteria = list(call.named.get("stopping_criteria", ()))
        _set_lengths(config, prompts, new_tokens)
        self.processors = [
            self._without_padding(processor, call, prompts)
            for processor in self._build_processors(model, call, config, prompts)
        ]

    def names(self) -> list[str]:
        return [name_of(item) for item in (*self.processors, *self.criteria)]

    def hooks(self, timed: bool) -> Hooks | None:
        if not self.processors and not timed:
            return None
        first = []
        middle = []
        last = []
        for processor in self.processors:
            name = "" if self._is_users(processor) else name_of(processor)
            if name.startswith(_FIRST):
                first.append(processor)
            elif name.startswith(_LAST):
                last.append(processor)
            else:
                middle.append(processor)
        return Hooks(self._stage(first), self._stage(middle), self._stage(last), timed)

    def append(self, tokens: np.ndarray) -> None:
        self._history = np.concatenate([self._history, tokens[:, None]], axis=1)
        self._uploaded = None

    def stopped_rows(self, scores: object, counters: PassCounters) -> list[int]:
        if not self.criteria:
            return []
        with self._runtime.launch():
            verdicts = [with_stock_signature(criterion)(self._ids(), scores) for criterion in self.criteria]
            tensors = self._runtime.read([v for v in verdicts if isinstance(v, Tensor)], counters)
        stopped = np.zeros(len(self._history), bool)
        for verdict in [v for v in verdicts if not isinstance(v, Tensor)] + [t.tolist() for t in tensors]:
            stopped |= np.asarray(verdict, bool)
        return np.flatnonzero(stopped).tolist()

    def _is_users(self, processor: object) -> bool:
        return any(processor is user for user in self._users)

    def _ids(self) -> Tensor:
        if self._uploaded is None:
            self._uploaded = self._runtime.upload(self._history.copy())
        return self._uploaded

    def _stage(self, processors: Sequence[hf.LogitsProcessor]) -> Change | None:
        if not processors:
            return None
        bound = [Processor(name_of(item), functools.partial(self._call, item)) for item in processors]
        batch = ProcessorGroup(range(len(self._history)), bound)
        return functools.partial(run_processors, [batch], self._runtime)

    def _call(self, processor: hf.LogitsProcessor, scores: Tensor) -> object:
        return processor(self._ids(), scores)

    def _build_processors(
        self, model: PreTrainedModel, call: GenerateCall, config: GenerationConfig, prompts: Prompts
    ) -> hf.LogitsProcessorList:
        eos = id_list(config.eos_token_id)
        config._eos_token_tensor = self._runtime.upload(np.array(eos, np.int64)) if eos else None
        built = model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=self._history.shape[1],
            encoder_input_ids=self._encoder_ids(config, prompts),
            logits_processor=hf.LogitsProcessorList(self._users),
            device=self._runtime.device,
            model_kwargs={},
            prefix_allowed_tokens_fn=call.named.get("prefix_allowed_tokens_fn"),
        )
        # Suppression at the beginning waits for a forced first token, also when the step forces it.
        step_forces_bos = call.config.forced_bos_token_id is not None and config.forced_bos_token_id is None
        for processor in built if step_forces_bos and self._history.shape[1] <= 1 else ():
            if type(processor) is hf.SuppressTokensAtBeginLogitsProcessor and not self._is_users(processor):
                processor.begin_index += 1
        return built

    def _encoder_ids(self, config: GenerationConfig, prompts: Prompts) -> Tensor | None:
        if config.encoder_repetition_penalty in (None, 1.0) and not config.encoder_no_repeat_ngram_size:
            return None
        source = prompts.source or prompts.fed
        if source.values.dim() != 2:
            return self._runtime.upload(source.values)
        # The penalty goes by membership, so repeating a real token hides the padding.
        firsts = [row[:1] for row in source.lists()]
        return self._runtime.upload(np.where(source.real, source.values.numpy(), firsts))

    def _without_padding(
        self, processor: hf.LogitsProcessor, call: GenerateCall, prompts: Prompts
    ) -> hf.LogitsProcessor:
        if type(processor) is not hf.EncoderNoRepeatNGramLogitsProcessor or self._is_users(processor):
            return processor
        rows = (self._runtime.upload(np.array([row])) for row in (prompts.source or prompts.fed).lists())
        return _RowByRow([type(processor)(call.config.encoder_no_repeat_ngram_size, row) for row in rows])


class _RowByRow:
    """One processor for each row."""

    def __init__(self, processors: Sequence[hf.LogitsProcessor]) -> None:
        self._processors = processors
        self.__name__ = name_of(processors[0])

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        rows = zip(self._processors, ids.split(1), scores.split(1), strict=True)
        return torch.cat([processor(row_ids, row_scores) for processor, row_ids, row_scores in rows])


def _set_lengths(config: GenerationConfig, prompts: Prompts, new_tokens: int) -> None:
    """Sets the lengths as `generate` does before it builds processors, which count the ids' columns."""
    width = prompts.ids.real.shape[1]
    config.max_length = width + new_tokens
    if config.min_new_tokens is not None:
        config.min_length = width + config.min_new_tokens


def _padding_left(ids: Ragged) -> np.ndarray:
    return np.take_along_axis(ids.values.numpy(), np.argsort(ids.real, axis=1, kind="stable"), axis=1)
