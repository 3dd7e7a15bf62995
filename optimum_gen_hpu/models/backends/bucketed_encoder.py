"""Encodes images with a few shapes on the card, so that warm-up can compile them all.

The model's own code runs on the host, where shapes cost nothing: it counts tokens and merges the images into
the prompt there. Only its parts with weights run on the card, on pieces of their inputs.
Shapes: B rows, H heads, L patches, D a head's size.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from optimum_gen_hpu.attention.functions import Scoring, additive, attend, within_workspace
from optimum_gen_hpu.cache.groups import power_of_two_within
from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.code import forward_parameters
from optimum_gen_hpu.models.inspect.masks import make_masks_with
from optimum_gen_hpu.models.inspect.reference import (
    NARROW_TOLERANCE,
    WIDE_TOLERANCE,
    differences,
    evaluating,
    is_narrow,
)
from optimum_gen_hpu.models.inspect.tower import PackedTower, Tower, grid_functions
from optimum_gen_hpu.models.media import Media
from optimum_gen_hpu.models.patches.attention import is_pluggable, plug
from optimum_gen_hpu.models.patches.layers import pace_layers
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import TOKEN_ID
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.failures import recover
from optimum_gen_hpu.runtime.tracing import Args, Kwargs

from .media_encoder import MediaEncoder

Forward = Callable[..., Any]

_LINES_AT_ONCE = 512  # of a part that takes a line for each token
_BAND = 128  # patches. Segments that are shorter, as Qwen2.5-VL's windows are, need only the keys nearby.


class Verified(NamedTuple):
    encoder: MediaEncoder | None  # the one with buckets, if it agrees with the model's own code
    why_not: str = ""
    media: Media | None = None  # of the sample
    names: Set[str] = frozenset()  # of the sample's inputs


def verify_buckets(own: MediaEncoder, tower: Tower | None, counters: PassCounters) -> Verified:
    """Compares the decoder's inputs for a prompt with the tower's sample, with buckets and without."""
    model, pixels = own.model, tower.sample() if tower else None
    if tower is None or pixels is None:
        return Verified(None, "we do not know how to pad its tower's input")
    bucketed, expected = BucketedEncoder(own, tower), None
    try:
        with evaluating(model):
            image = model.config.image_token_id
            runs = ([TOKEN_ID, *[image] * count] for count in own.count_tokens(pixels, counters))
            ids = torch.from_numpy(np.concatenate(list(runs)))[None]
            types = forward_parameters(model) & {"token_type_ids", "mm_token_type_ids"}
            inputs = pixels | dict.fromkeys(types, (ids == image).long())
            (expected,) = own.encode(ids, np.ones(ids.shape, bool), inputs, counters)
            (found,) = bucketed.encode(ids, np.ones(ids.shape, bool), inputs, counters)
    except Refusal as refusal:
        return Verified(None, str(refusal), expected)
    except Exception as error:  # the description was only a guess, and a card may lack a kernel
        return Verified(None, f"a trial of its tower failed ({recover(error)})", expected)
    if not (found and expected and _agree(found, expected, is_narrow(model.dtype, model.device))):
        return Verified(None, "padding changes its tower's results", expected)
    return Verified(bucketed, media=expected, names=inputs.keys())


def _agree(found: Media, expected: Media, is_rounded: bool) -> bool:
    if found.embeds.shape != expected.embeds.shape:
        return False
    errors = differences(found.embeds.flatten(0, 1), expected.embeds.flatten(0, 1)) or [math.inf]
    return sum(errors) / len(errors) <= NARROW_TOLERANCE if is_rounded else max(errors) <= WIDE_TOLERANCE


class BucketedEncoder(MediaEncoder):
    def __init__(self, own: MediaEncoder, tower: Tower) -> None:
        super().__init__(own.model, own.language_model, own.runtime)
        self._tower = tower

    def _placed(self, values: Tensor) -> Tensor:
        return values.cpu()

    def _patch_parts(self, overrides: Overrides, counters: PassCounters) -> None:
        tower, runtime = self._tower, self.runtime
        card = overrides.enter_context(_Card(runtime, counters))
        for part in self._parts:
            if isinstance(part, nn.Embedding):
                overrides.around(part, "forward", functools.partial(_by_distinct_ids, card))
            elif part is tower.module and isinstance(tower, PackedTower):
                overrides.around(part, "forward", functools.partial(_by_images, card, tower))
            else:
                overrides.around(part, "forward", functools.partial(_by_pieces, card, tower.images_at_once))
        for name in grid_functions(tower.module):
            overrides.around(inspect.getmodule(type(tower.module)), name, card.run_on_host)
        _TowerAttention(card).apply(tower, overrides)
        pace_layers(list(tower.layers), overrides)


class _Card(TorchFunctionMode):
    """Runs a part on the card. All other code is told that every tensor, even a weight, is on the host."""

    def __init__(self, runtime: Runtime, counters: PassCounters) -> None:
        super().__init__()
        self._runtime = runtime
        self._counters = counters
        self._host = torch.empty(0, device="cpu")
        self._selections: list[Tensor] | None = None  # None between parts

    def __torch_function__(
        self, func: Forward, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if self._selections is None:
            if func == vars(torch._C.TensorBase)["device"].__get__:
                return self._host.device
        elif func is Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool:
            # Gemma 4 drops its padding by a mask. The lines stay until they are on the host.
            self._selections.append(args[1])
            return args[0].flatten(0, args[1].dim() - 1)
        return func(*args, **(kwargs or {}))

    def upload(self, values: Tensor) -> Tensor:
        return self._runtime.upload(values.contiguous())

    def run(self, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        """It takes and returns host tensors."""
        selections: list[Tensor] = []
        self._selections = selections
        try:
            with Overrides() as overrides:
                make_masks_with(_padding_mask, overrides)
                args, kwargs = tree_map_only(Tensor, self.upload, (args, kwargs))
                results = forward(*args, **kwargs), selections
            tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]
            read = iter(self._runtime.read(tensors, self._counters))
        finally:
            self._selections = None
        output, selections = tree_map_only(Tensor, lambda _: next(read), results)
        for mask in selections:
            output = tree_map_only(Tensor, functools.partial(_lines, mask.flatten()), output)
        return output

    def run_on_host(self, function: Forward, *args: object, **kwargs: object) -> object:
        """From inside a part: it takes and returns the card's tensors."""
        with Overrides() as overrides:
            overrides.attribute(self, "_selections", None)
            args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
            return tree_map_only(Tensor, self.upload, function(*args, **kwargs))

    def run_padded(self, forward: Forward, args: Args, kwargs: Kwargs, real: int, padded: int) -> Any:
        """The results without the share of their lines that belongs to padding."""
        output = self.run(forward, args, kwargs)
        return tree_map_only(Tensor, lambda lines: lines[: len(lines) * real // padded], output)


def _by_images(
    card: _Card, tower: PackedTower, forward: Forward, pixels: Tensor, grid_thw: Tensor, **kwargs: object
) -> Any:
    """One image at a time. A blank second image fills its bucket, and images do not see each other."""
    side = tower.merge
    outputs = []
    for own, grid in zip(pixels.split(grid_thw.prod(1).tolist()), grid_thw.tolist(), strict=True):
        padded = next((tokens * side**2 for tokens in tower.buckets if tokens * side**2 >= len(own)), None)
        if padded is None:
            raise ValueError(f"An image's grid, {grid}, has more tokens than `max_image_tokens`.")
        blank = padded - len(own)
        grids = torch.tensor([grid, [1, side, blank // side]] if blank else [grid], device="cpu")
        outputs.append(
            card.run_padded(forward, (pad(own, (0, 0, 0, blank)), grids), kwargs, len(own), padded)
        )
    return _joined(outputs)


def _by_pieces(card: _Card, images_at_once: int, forward: Forward, *args: object, **kwargs: object) -> Any:
    """Images go in powers of two, which need no padding. Lines of tokens go in padded pieces of one size."""
    first = next((leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)), None)
    if first is None:
        raise TypeError("it got no tensor")
    if not len(first):
        raise ValueError("An input for the vision tower is empty.")
    outputs = []
    start = 0
    while left := max(len(first) - start, 0):
        size = min(power_of_two_within(left), images_at_once) if first.dim() > 2 else _LINES_AT_ONCE
        index = torch.arange(start, start + size, device="cpu").clamp(max=len(first) - 1)
        piece, keywords = tree_map_only(Tensor, functools.partial(_lines, index), (args, kwargs))
        outputs.append(card.run_padded(forward, piece, keywords, min(left, size), size))
        start += size
    return _joined(outputs)


def _by_distinct_ids(card: _Card, forward: Forward, ids: Tensor) -> Tensor:
    distinct, places = ids.unique(return_inverse=True)
    return _by_pieces(card, 1, forward, distinct)[places]


def _lines(index: Tensor, values: Tensor) -> Tensor:
    return values[index]


def _joined(outputs: Sequence[object]) -> Any:
    return tree_map(lambda *parts: torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0], *outputs)


def _padding_mask(mask_function: Forward, attention_mask: Tensor | None = None, **_: object) -> Tensor | None:
    """[B, L]. transformers would make none for an image without padding, and so double the recipes."""
    if mask_function.__name__ != "bidirectional_mask_function":
        raise Refusal("its tower has a mask that we do not know")
    return attention_mask


class _TowerAttention:
    """A patch sees those with its own label. torch's attention is reported to be wrong on padded rows."""

    def __init__(self, card: _Card) -> None:
        self._card = card
        self._labels: Tensor | None = None  # [1, 1, L, 1] of a packed tower's current layer
        self._is_banded = False

    def apply(self, tower: Tower, overrides: Overrides) -> None:
        segments = functools.cache(self._segments)

        def as_one_segment(ends: Tensor) -> Tensor:
            """The model would attend to each segment by itself, and their lengths would be shapes."""
            self._labels, self._is_banded = segments(ends)
            return torch.tensor([0, self._labels.shape[2]], device="cpu")

        for layer in tower.layers:
            if "cu_seqlens" in forward_parameters(layer):
                overrides.argument(layer, "cu_seqlens", as_one_segment)
        for module in filter(is_pluggable, tower.layers.modules()):
            plug(module, self._attend, overrides)

    def _segments(self, ends: Tensor) -> tuple[Tensor, bool]:
        lengths = np.diff(ends.cpu().numpy())
        labels = np.repeat(np.arange(1, len(lengths) + 1, dtype=np.int32), lengths)
        is_banded = bool(lengths.max() < _BAND and len(labels) % _BAND == 0)
        return self._card.upload(torch.from_numpy(labels).view(1, 1, -1, 1)), is_banded

    def _attend(
        self, _: nn.Module, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, settings: Kwargs
    ) -> Tensor:
        if (mask is not None and mask.dim() != 2) or settings.get("sliding_window"):
            raise Refusal("its tower has a mask that we do not know")
        scoring = Scoring(settings.get("scaling") or query.shape[3] ** -0.5, fused=True)
        labels = self._labels
        if labels is None:
            labels = query.new_ones(len(query), 1, query.shape[2], 1, dtype=torch.bool)
        seen = labels if mask is None else mask[:, None, :, None]
        if not self._is_banded:
            return _attend_by_labels(query, labels, keys, values, seen, scoring)
        query, labels = (each[0].unflatten(1, (-1, _BAND)).transpose(0, 1) for each in (query, labels))
        keys, values, seen = map(_with_neighbours, (keys, values, seen))
        mixed = _attend_by_labels(query, labels, keys, values, seen, scoring)
        return mixed.transpose(0, 1).flatten(1, 2)[None]


def _with_neighbours(states: Tensor) -> Tensor:
    """[1, H, L, D] to [L / band, H, 3 x band, D]. No patch has the label 0, which lies beyond the ends."""
    bands = pad(states[0], (0, 0, _BAND, _BAND)).unflatten(1, (-1, _BAND)).transpose(0, 1)
    return torch.cat([bands[:-2], bands[1:-1], bands[2:]], dim=2)


def _attend_by_labels(
    query: Tensor, labels: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scoring: Scoring
) -> Tensor:
    keys, values = keys.contiguous(), values.contiguous()  # once, and not for each part of the queries

    def attend_some(some: Tensor, own: Tensor) -> list[Tensor]:
        return [attend(some, keys, values, additive(own == seen.mT, query.dtype), scoring)]

    return within_workspace(attend_some, query, keys.shape[2], labels)[0]
