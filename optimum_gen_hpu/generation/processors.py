"""Processors and criteria that are Python objects, and so run outside the graph."""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor
from transformers import generation as hf

from ..checks import id_list
from ..decoding.hooks import Change, Hooks
from ..decoding.processors import Processor, ProcessorGroup, name_of, run_processors
from ..decoding.rows import Row
from ..runtime import PassCounters
from ..runtime.device import Runtime
from ..sampling.rules import Rule
from .call import GenerateCall
from .controls import IN_GRAPH
from .inputs import Prompts, Ragged

# Where transformers' rarer processors stand in relation to the step's own. The rest stand in the middle.
_FIRST = ("SequenceBias", "Encoder", "PrefixConstrained")
_LAST = ("Typical", "Epsilon", "Eta", "Watermark", "SynthID", "LogitNormalization")

# Whisper passes its suppressed tokens as objects of these classes, and the step can do their work.
_SUPPRESSORS = {
    hf.SuppressTokensLogitsProcessor: "suppress_tokens",
    hf.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}


def suppressor_tensors(call: GenerateCall) -> list[Tensor]:
    """The token lists of the call's processors, if all of them only suppress tokens."""
    processors = call.named.get("logits_processor", ())
    if any(type(processor) not in _SUPPRESSORS for processor in processors):
        return []
    return [getattr(processor, _SUPPRESSORS[type(processor)]) for processor in processors]


def with_suppressors(
    rows: list[Row], call: GenerateCall, tokens: list[Tensor], width: int, vocab: int
) -> list[Row]:
    """Add rules that stand for the processors whose `suppressor_tensors` were read as `tokens`."""

    def rules(row: Row) -> list[Rule]:
        found = list(row.rules)
        for processor, ids in zip(call.named["logits_processor"], tokens, strict=True):
            at = len(row.history) + getattr(processor, "begin_index", 0) - width
            when: dict[str, Any] = {"start": at, "end": at + 1} if hasattr(processor, "begin_index") else {}
            found += [Rule(int(token), **when) for token in ids.tolist() if 0 <= token < vocab]
        return found

    return [dataclasses.replace(row, rules=rules(row)) for row in rows] if tokens else rows


def split_config(call: GenerateCall) -> tuple[Any, Any]:
    """Two copies of the config: one with what the step computes, one with what is left for transformers."""
    inside = copy.copy(call.config)
    outside = copy.copy(call.config)
    # These stand before an option that runs outside, and do not commute with it.
    handed = ["sequence_bias"] if call.config.encoder_repetition_penalty not in (None, 1.0) else []
    handed += ["temperature"] if getattr(call.config, "top_h", None) is not None else []
    given = {type(processor).__name__ for processor in call.named.get("logits_processor", ())}
    for name, processor in IN_GRAPH.items():
        if name not in handed:
            setattr(outside, name, None)
        if name in handed or processor in given:  # a user's object takes the place of the built-in one
            setattr(inside, name, None)
    return inside, outside


class PythonObjects:
    """Runs them on the history that transformers would show: the batch, padded on the left only."""

    def __init__(
        self, model: Any, call: GenerateCall, config: Any, prompts: Prompts, runtime: Runtime
    ) -> None:
        self._runtime = runtime
        self._history = _padding_left(prompts.ids)
        self._uploaded: Tensor | None = None
        self._users = [] if suppressor_tensors(call) else list(call.named.get("logits_processor", ()))
        self.criteria = list(call.named.get("stopping_criteria", ()))
        self.processors = list(self._build_processors(model, call, config, prompts))

    def names(self) -> list[str]:
        return [name_of(item) for item in (*self.processors, *self.criteria)]

    def hooks(self, timed: bool) -> Hooks | None:
        if not self.processors and not timed:
            return None
        first = []
        middle = []
        last = []
        for processor in self.processors:
            is_users = any(processor is user for user in self._users)
            name = "" if is_users else type(processor).__name__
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

    def stopped_rows(self, scores: Any, counters: PassCounters) -> list[int]:
        if not self.criteria:
            return []
        with self._runtime.launch():
            verdicts = [with_extras(criterion)(self._ids(), scores) for criterion in self.criteria]
            tensors = self._runtime.read([v for v in verdicts if isinstance(v, Tensor)], counters)
        stopped = np.zeros(len(self._history), bool)
        for verdict in [v for v in verdicts if not isinstance(v, Tensor)] + [t.tolist() for t in tensors]:
            stopped |= np.asarray(verdict, bool)
        return np.flatnonzero(stopped).tolist()

    def _ids(self) -> Tensor:
        if self._uploaded is None:
            self._uploaded = self._runtime.upload(self._history.copy())
        return self._uploaded

    def _stage(self, processors: Sequence[Any]) -> Change | None:
        if not processors:
            return None
        bound = [Processor(type(item).__name__, functools.partial(self._call, item)) for item in processors]
        batch = ProcessorGroup(range(len(self._history)), bound)
        return functools.partial(run_processors, [batch], self._runtime)

    def _call(self, processor: Any, scores: Tensor) -> object:
        return processor(self._ids(), scores)

    def _build_processors(self, model: Any, call: GenerateCall, config: Any, prompts: Prompts) -> Any:
        eos = id_list(config.eos_token_id)
        config._eos_token_tensor = self._runtime.upload(np.array(eos, np.int64)) if eos else None
        return model._get_logits_processor(
            generation_config=config,
            input_ids_seq_length=self._history.shape[1],
            encoder_input_ids=self._encoder_ids(config, prompts),
            logits_processor=hf.LogitsProcessorList(self._users),
            device=self._runtime.device,
            model_kwargs={},
            prefix_allowed_tokens_fn=call.named.get("prefix_allowed_tokens_fn"),
        )

    def _encoder_ids(self, config: Any, prompts: Prompts) -> Tensor | None:
        penalized = config.encoder_repetition_penalty not in (None, 1.0)
        if not penalized and not config.encoder_no_repeat_ngram_size:
            return None
        source = prompts.source or prompts.fed
        values = source.values.numpy() if source.values.dim() == 2 else None
        if values is not None and penalized and not config.encoder_no_repeat_ngram_size:
            # The penalty goes by membership, so repeating a real token hides the padding.
            values = np.where(source.real, values, [row[:1] for row in source.lists()])
        return self._runtime.upload(source.values if values is None else values)


def _padding_left(ids: Ragged) -> np.ndarray:
    return np.take_along_axis(ids.values.numpy(), np.argsort(ids.real, axis=1, kind="stable"), axis=1)


def with_extras(criterion: Any) -> Any:
    """optimum-habana replaces the call of transformers' criteria with one that needs another keyword."""
    home = getattr(type(criterion).__call__, "__module__", "")
    return functools.partial(criterion, needs_tensor_output=True) if "optimum.habana" in home else criterion
