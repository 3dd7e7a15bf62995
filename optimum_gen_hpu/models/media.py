"""Images, videos and sounds in a prompt. The model's own code turns them into inputs for its decoder.

That code runs once, outside capture, and is stopped where the decoder begins. What it has made waits on the
host, from where any chunk takes its part without a new recipe.
Shapes: B rows, W padded columns, M media tokens, Q a chunk's width, H the hidden size.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..runtime import PassCounters
from ..runtime.device import Runtime
from .description import NotCapturable
from .mask_rules import MaskRecorder, MaskRule
from .overrides import Overrides

Span = tuple[int, int]

_MEDIA_INPUT = re.compile(
    r"pixel_|image|video|audio|_grid|spatial_shapes|token_type_ids|input_features|feature_"
)
# What a wrapper may hand to its decoder. It makes the last two from the ids, in our passes too.
_DECODER_TENSORS = {"inputs_embeds", "position_ids", "attention_mask", "cache_position", "per_layer_inputs"}
_DEEPSTACK = {"visual_pos_masks", "deepstack_visual_embeds"}


def is_media_input(name: str) -> bool:
    """Whether a processor's output of this name belongs to an image, a video or a sound."""
    return bool(_MEDIA_INPUT.search(name))


@dataclass(frozen=True)
class Media:
    """One prompt's, on the host."""

    places: np.ndarray  # [M] ascending positions whose embedding is given
    embeds: Tensor  # [M, layers, H]: the embedding, then what Qwen3-VL adds after each of its first layers
    position_ids: np.ndarray | None  # [axes, prompt], where they are not the positions
    # Runs of tokens that all see each other, so that no chunk may end inside one, and the layers' windows
    # for which they do.
    groups: Sequence[Span] = ()
    group_windows: frozenset[int | None] = frozenset()

    @property
    def end(self) -> int:
        """From here on, tokens are text again, at `position + shift`."""
        return max([int(self.places.max(initial=-1)) + 1, *(end for _, end in self.groups)])

    @property
    def shift(self) -> int:
        """An image takes fewer rotary positions than it has tokens."""
        ids = self.position_ids
        return 0 if ids is None else int(ids[-3:].max()) + 1 - ids.shape[1]

    def digests(self) -> Iterator[tuple[Span, bytes]]:
        """For each run of media tokens, a digest of all that its keys and values depend on but the text."""
        is_special = np.zeros(self.end, bool)
        is_special[self.places] = True
        for start, end in self.groups:
            is_special[start:end] = True
        edges = np.flatnonzero(np.diff(is_special, prepend=False, append=False)).tolist()
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            first, last = self.places.searchsorted([start, end])
            groups = [group for group in self.groups if start <= group[0] < end]
            digest = hashlib.sha256(repr((end - start, groups)).encode())
            digest.update(self.places[first:last].tobytes())
            digest.update(self.embeds[first:last].contiguous().view(torch.uint8).numpy().tobytes())
            if self.position_ids is not None:
                digest.update(self.position_ids[:, start : end + 1].tobytes())
            yield (start, end), digest.digest()


class _DecoderReached(Exception):
    def __init__(self, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.inputs = inputs


class MediaEncoder:
    def __init__(self, model: PreTrainedModel, language_model: nn.Module, runtime: Runtime) -> None:
        self._model = model
        self._language_model = language_model
        self._runtime = runtime

    def encode(
        self, ids: Tensor, real: np.ndarray, inputs: Mapping[str, Any], counters: PassCounters
    ) -> list[Media | None]:
        """`ids` and `real` are [B, W], and `inputs` the processor's other outputs. None for a row of text."""
        runtime = self._runtime
        with runtime.launch(), Overrides() as overrides:
            text = {"input_ids": runtime.upload(ids), "attention_mask": runtime.upload(real.astype(np.int64))}
            given = {name: self._on_device(value) for name, value in inputs.items()}
            masks = MaskRecorder(self._model, overrides)
            overrides.arguments(self._language_model, _stop)
            for module in self._model.modules():
                if "rope_deltas" in vars(module):
                    overrides.attribute(module, "rope_deltas", None)  # it is left over from another call
            full = self._decoder_inputs(text | given)
            plain = self._decoder_inputs(text)
            self._check_known(full)
            rules = _group_rules(full.get("attention_mask"), masks)
            tensors = {
                "embeds": full["inputs_embeds"],
                "is_media": (full["inputs_embeds"] != plain["inputs_embeds"]).any(2),
                **({"groups": rules[0].groups} if rules else {}),
                **(
                    {"position_ids": ids}
                    if (ids := full.get("position_ids")) is not None and ids.dim() == 3
                    else {}
                ),
                **{f"added {i}": added for i, added in enumerate(full.get("deepstack_visual_embeds") or ())},
            }
            if full.get("visual_pos_masks") is not None:
                tensors["is_media"] = full["visual_pos_masks"]
            host = dict(zip(tensors, runtime.read(list(tensors.values()), counters), strict=True))
        return _split_rows(host, real, rules)

    def _on_device(self, value: object) -> object:
        return self._runtime.upload(value) if isinstance(value, Tensor) else value

    def _decoder_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        try:
            type(self._model).forward(self._model, **inputs, use_cache=False, return_dict=True)
        except _DecoderReached as reached:
            return reached.inputs
        raise NotCapturable("its images do not go through its decoder")

    def _check_known(self, inputs: dict[str, Any]) -> None:
        known = _DECODER_TENSORS | (
            _DEEPSTACK if hasattr(self._language_model, "_deepstack_process") else set()
        )
        if inputs.get("inputs_embeds") is None:
            raise NotCapturable("its images do not reach its decoder as embeddings")
        for name, value in inputs.items():
            if name not in known and isinstance(value, Tensor | list | tuple | Mapping):
                raise NotCapturable(f"its decoder takes `{name}` beside an image's embeddings")


def _stop(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise _DecoderReached(kwargs)


def _group_rules(given: object, masks: MaskRecorder) -> list[MaskRule]:
    """Of the masks that the wrapper has made for its decoder, those in which some tokens see later ones."""
    made = list(given.values()) if isinstance(given, Mapping) else [given]
    rules = [masks.rule_of(mask) for mask in made if isinstance(mask, Tensor) and mask.dim() == 4]
    if None in rules:
        raise NotCapturable("it makes a mask of its own for images")
    return [rule for rule in rules if rule is not None and rule.groups is not None]


def _split_rows(host: dict[str, Tensor], real: np.ndarray, rules: Sequence[MaskRule]) -> list[Media | None]:
    is_media = host["is_media"].numpy()
    embeds = host["embeds"][host["is_media"]]
    added = [tensor.to(embeds.dtype) for name, tensor in host.items() if name.startswith("added")]
    by_row = torch.stack([embeds, *added], dim=1).split(is_media.sum(1).tolist())
    rows: list[Media | None] = []
    for row, is_real in enumerate(real):
        groups = _runs(host["groups"].numpy()[row][is_real]) if rules else []
        _check_groups_fit(groups, rules)
        places = np.flatnonzero(is_media[row][is_real])
        embeds = by_row[row][torch.from_numpy(is_real[is_media[row]])]
        position_ids = host["position_ids"].numpy()[:, row][:, is_real] if "position_ids" in host else None
        windows = frozenset(rule.reach.window for rule in rules if groups)
        rows.append(Media(places, embeds, position_ids, groups, windows) if len(places) or groups else None)
    return rows


def _runs(numbers: np.ndarray) -> list[Span]:
    runs = []
    start = 0
    for number, members in itertools.groupby(numbers.tolist()):
        end = start + len(list(members))
        if number >= 0:
            runs.append((start, end))
        start = end
    return runs


def _check_groups_fit(groups: Sequence[Span], rules: Sequence[MaskRule]) -> None:
    longest = max((end - start for start, end in groups), default=0)
    for rule in rules:
        if rule.reach.window and (
            rule.reach.chunked or (rule.groups_outreach and longest > rule.reach.window)
        ):
            raise NotCapturable("an image has more tokens than its attention's window")


def pack_media(
    parts: Sequence[tuple[Media | None, int, int]], rows: int, width: int, windows: Sequence[int | None]
) -> dict[str, Tensor]:
    """Host tensors for a prefill whose rows each have their (media, start, count). Empty if none are needed.

    `embeds` is [B, Q, layers, H], `is_media` [B, Q], `position_ids` [axes, B, Q], and `ends` [windows, B, Q]
    is the last position that each token sees.
    """
    active = [
        (row, media, *span) for row, (media, *span) in enumerate(parts) if media and span[0] < media.end
    ]
    if not active:
        return {}
    first = active[0][1]
    positions = np.zeros((rows, width), np.int64)
    shifts = np.zeros((rows, 1), np.int64)
    for row, (given, start, count) in enumerate(parts):
        positions[row] = start + np.minimum(np.arange(width), count - 1)
        shifts[row] = given.shift if given else 0
    axes = 0 if first.position_ids is None else len(first.position_ids)
    embeds = torch.zeros(rows, width, *first.embeds.shape[1:], dtype=first.embeds.dtype, device="cpu")
    arrays = {
        "is_media": np.zeros((rows, width), bool),
        "position_ids": np.tile(positions + shifts, (axes, 1, 1)),
        "ends": np.tile(positions, (len(windows) * any(media.groups for _, media, *_ in active), 1, 1)),
    }
    for row, media, start, count in active:
        low, high = media.places.searchsorted([start, start + count])
        columns = media.places[low:high] - start
        embeds[row][torch.from_numpy(columns)] = media.embeds[low:high]
        arrays["is_media"][row, columns] = True
        if media.position_ids is not None:
            known = media.position_ids[:, start : start + count]
            arrays["position_ids"][:, row, : known.shape[1]] = known
        for (begin, end), (index, window) in itertools.product(media.groups, enumerate(windows)):
            if window in media.group_windows and end > start:
                arrays["ends"][index, row, max(begin - start, 0) : min(end - start, count)] = end - 1
    return {"embeds": embeds} | {
        name: torch.from_numpy(array) for name, array in arrays.items() if array.size
    }


def feed_media(language_model: nn.Module, media: Mapping[str, Tensor], overrides: Overrides) -> None:
    """Hand the decoder what `pack_media` has made, once it is on the device."""
    embeds, *added = media["embeds"].unbind(2)
    is_media = media["is_media"][:, :, None]
    overrides.argument(
        language_model, "inputs_embeds", lambda text: torch.where(is_media, embeds.to(text.dtype), text)
    )
    if added:
        # The model's own method picks the image's tokens by a mask, which gives a new shape each time.
        overrides.argument(language_model, "deepstack_visual_embeds", lambda _: added)
        overrides.function(language_model, "_deepstack_process", lambda states, _, more: states + more)
