"""Keeps a batch's padding, and its longest row, from deciding another row's tokens in transformers' loop."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import Cache, PreTrainedModel
from transformers import generation as hf
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from optimum_gen_hpu.compat import versions
from optimum_gen_hpu.models.families import adapter_names, without_adapter_names
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.kernels import gather
from optimum_gen_hpu.sampling.history import repeating_columns

Processor = Callable[[Tensor, Tensor], Tensor]

_States = dict[nn.Module, dict[str, Tensor | None]]

_BY_TOKEN = ("attention_mask", "inputs_embeds", "position_ids", "token_type_ids")
_PER_STEP = ("hidden_states", "attentions")


def _whole_width(ids: Tensor) -> Tensor:
    return torch.full_like(ids[:, :1], ids.shape[1])


def without_padding(
    processor: Processor, mask: Tensor, counts_prompt: bool, filled: Callable[[Tensor], Tensor] = _whole_width
) -> Processor:
    """Wraps a processor of transformers' that would take padding for history. It adds no host read.

    `mask` is the prompts'. `counts_prompt` says that the minimum length is not one of new tokens.
    `filled(ids)` is [B, 1]: the columns that hold the history.
    """

    def real(ids: Tensor) -> Tensor:
        by_row = mask[:, None].expand(-1, len(ids) // len(mask), -1).flatten(0, 1)
        later = torch.arange(mask.shape[1], ids.shape[1], device=ids.device) < filled(ids)
        return torch.cat([by_row != 0, later], 1)

    def penalize(ids: Tensor, scores: Tensor) -> Tensor:
        return processor(torch.where(real(ids), ids, gather(ids, 1, filled(ids) - 1)), scores)

    def block_ngrams(ids: Tensor, scores: Tensor) -> Tensor:
        size = vars(processor)["ngram_size"]
        is_real = real(ids)
        length = filled(ids)
        repeats = repeating_columns(
            torch.where(is_real, ids, -1), length, torch.full_like(length, size), size
        )
        # A prompt may hold ids that the LM head lacks.
        repeats = repeats & is_real & (ids < scores.shape[1])
        banned = torch.zeros_like(scores).scatter_add(1, ids * repeats.long(), repeats.to(scores.dtype))
        return scores.masked_fill(banned > 0, -math.inf)

    def while_shorter(length: int, columns: int) -> Processor:
        return lambda ids, scores: torch.where(
            real(ids).sum(1, keepdim=True) < length, processor(ids[:, :columns], scores), scores
        )

    kind = type(processor)
    if kind is hf.RepetitionPenaltyLogitsProcessor:
        return penalize
    if kind is hf.NoRepeatNGramLogitsProcessor:
        return block_ngrams
    if kind is hf.MinLengthLogitsProcessor and counts_prompt:
        return while_shorter(vars(processor)["min_length"], columns=0)
    if kind is hf.ForcedBOSTokenLogitsProcessor:
        return while_shorter(2, columns=1)
    return processor


@dataclass
class _Group:
    """Rows whose prompts have one length."""

    rows: np.ndarray
    columns: np.ndarray  # [rows, length]: where their prompts lie in the padded batch
    arguments: dict[str, Any] = field(default_factory=dict)  # what a loop of their own would keep
    states: _States = field(default_factory=dict)


class RowsApart:
    """Runs the model on each length of prompt by itself, unpadded and with a cache of its own.

    The loop still has the whole batch, and so have the processors, the criteria and the streamer.
    """

    def __init__(self, model: PreTrainedModel, real: np.ndarray, runtime: Runtime) -> None:
        self._model = model
        self._real = real
        self._runtime = runtime
        self._groups: list[_Group] = []
        self._start = 0  # the first column of new tokens; 0 after a prompt of embeddings

    def stand_in(self) -> PreTrainedModel:
        """The model for the loop. The user's hooks stay on the real one, and see each group's pass."""
        model = self._model

        # The loop reads both signatures, to learn what the model takes.
        @functools.wraps(model.prepare_inputs_for_generation)
        def prepare(input_ids: Tensor, **arguments: object) -> dict[str, Tensor]:
            if not self._groups:
                self._start = input_ids.shape[1]
                self._split(len(input_ids), arguments)
            return {"whole_batch": input_ids}

        @functools.wraps(model.forward)
        def forward(*args: object, whole_batch: Tensor | None = None, **options: object) -> ModelOutput:
            # Guidance runs the model on a prompt of its own.
            return model(*args, **options) if whole_batch is None else self._step(whole_batch, options)

        twin = object.__new__(type(model))
        vars(twin).update(vars(model), _forward_hooks={}, _forward_pre_hooks={})
        vars(twin).update(
            prepare_inputs_for_generation=prepare, forward=forward, _reorder_cache=self._reorder
        )
        vars(twin)["_update_model_kwargs_for_generation"] = lambda _, arguments, **__: arguments
        return twin

    def _split(self, rows: int, arguments: dict[str, Any]) -> None:
        real = self._real.repeat(rows // len(self._real), 0)  # for beams and returned sequences
        lengths = real.sum(1)
        for length in np.unique(lengths).tolist():
            members = np.flatnonzero(lengths == length)
            group = _Group(members, real[members].nonzero()[1].reshape(-1, length))
            for name, value in arguments.items():
                if name in _BY_TOKEN and value is not None:
                    group.arguments[name] = self._take(value, group.rows, group.columns)
                elif name == "cache_position":
                    group.arguments[name] = self._runtime.upload(np.arange(length))
                elif name in ALL_CACHE_NAMES:
                    # One that was filled or sized for the padded batch is left to the model to replace.
                    if isinstance(value, Cache) and not value.is_compileable and not value.get_seq_length():
                        group.arguments[name] = copy.deepcopy(value)
                elif name != "next_sequence_length":
                    group.arguments[name] = value
            group.states = _states(self._model)
            self._groups.append(group)

    def _take(self, values: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
        cells = self._runtime.upload((rows[:, None] * values.shape[1] + columns).ravel(), values.device)
        return values.flatten(0, 1).index_select(0, cells).view(*columns.shape, *values.shape[2:])

    def _step(self, ids: Tensor, options: dict[str, object]) -> ModelOutput:
        outputs = [self._run(group, ids, options) for group in self._groups]
        order = self._runtime.upload(np.concatenate([group.rows for group in self._groups]).argsort())
        merged: dict[str, object] = {"logits": _joined([output.logits[:, -1:] for output in outputs], order)}
        for name in filter(outputs[0].get, _PER_STEP):
            layers = zip(*(output[name] for output in outputs), strict=True)
            merged[name] = tuple(None if parts[0] is None else _joined(parts, order) for parts in layers)
        return type(outputs[0])(**merged)

    def _run(self, group: _Group, ids: Tensor, options: dict[str, object]) -> ModelOutput:
        model = self._model
        columns = np.arange(self._start, ids.shape[1])[None].repeat(len(group.rows), 0)
        if self._start:
            columns = np.concatenate([group.columns, columns], 1)
        for module, states in group.states.items():
            vars(module).update(states)
        inputs = model.prepare_inputs_for_generation(self._take(ids, group.rows, columns), **group.arguments)
        names = adapter_names(model)
        with without_adapter_names(model), Overrides() as overrides:
            for path, given in names.items():
                own = [given[row] for row in group.rows]
                overrides.argument(model.get_submodule(path), "adapter_names", lambda _, own=own: own)  # type: ignore[misc]
            output = model(**{**inputs, **options})
        group.states = _states(model)
        group.arguments = model._update_model_kwargs_for_generation(output, group.arguments)
        if versions.IS_V5:
            group.arguments["is_first_iteration"] = False
            group.arguments["next_sequence_length"] = 1 if group.arguments["use_cache"] else None
        return output

    def _reorder(self, cache: object, beams: Tensor) -> object:
        """A beam continues one of its own prompt, which is in the same group."""
        for group in self._groups:
            places = np.zeros(len(beams), np.int64)
            places[group.rows] = range(len(group.rows))
            chosen = beams.index_select(0, self._runtime.upload(group.rows, beams.device))
            own = self._runtime.upload(places, beams.device).index_select(0, chosen)
            for name in filter(group.arguments.__contains__, ALL_CACHE_NAMES):
                if hasattr(self._model, "_reorder_cache"):
                    group.arguments[name] = self._model._reorder_cache(group.arguments[name], own)
                else:
                    group.arguments[name].reorder_cache(own)
        return cache


def unsplittable_input(inputs: dict[str, Any], shape: Sequence[int]) -> str | None:
    """The name of an input that has no value for each token, such as an image, or None."""
    for name, value in inputs.items():
        is_by_token = name in (*_BY_TOKEN, "input_ids") and tuple(value.shape[:2]) == tuple(shape)
        if not (is_by_token or name in ALL_CACHE_NAMES or isinstance(value, int | float | str)):
            return name
    return None


def _states(model: nn.Module) -> _States:
    """RecurrentGemma keeps a pass's state in its modules, and not in the cache."""
    found = {
        module: {name: value for name, value in vars(module).items() if name.endswith(("_state", "_states"))}
        for module in model.modules()
    }
    return {module: states for module, states in found.items() if states}


def _joined(parts: Sequence[Tensor], order: Tensor) -> Tensor:
    """The groups' rows in the batch's order, padded on the left to the most queries and keys."""
    sizes = np.array([part.shape[:0:-1] for part in parts])
    gaps = np.stack([sizes.max(0) - sizes, 0 * sizes], 2).reshape(len(parts), -1).tolist()
    return torch.cat([pad(part, gap) for part, gap in zip(parts, gaps, strict=True)]).index_select(0, order)
