"""Runs a model's own code for images, videos and sounds: once, uncaptured, and as far as its decoder.

Shapes are named as in `media`.
"""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from optimum_gen_hpu.errors import Refusal
from optimum_gen_hpu.models.inspect.masks import MaskRecorder, MaskRule, make_masks_with
from optimum_gen_hpu.models.media import Media, Span
from optimum_gen_hpu.models.patches.forms import RealForms, WithoutFallbacks
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.patches.rewrites import inputs_reaching
from optimum_gen_hpu.models.patches.rotary import LARGEST_SHIFT
from optimum_gen_hpu.runtime import PassCounters
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.tracing import end_region

_MEDIA_INPUT = re.compile(
    r"pixel_|image|video|audio|_grid|spatial_shapes|token_type_ids|input_features|feature_"
)
# What a wrapper may hand to its decoder. It makes `per_layer_inputs` from the ids, in our passes too.
_DECODER_TENSORS = {"inputs_embeds", "position_ids", "attention_mask", "cache_position", "per_layer_inputs"}
_WIDTH_STEP = 256
_DEEPSTACK = {"visual_pos_masks", "deepstack_visual_embeds"}


def placeholder_ids(config: PretrainedConfig) -> list[int]:
    """The tokens that stand for media in a prompt."""
    ids = (getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
    return [token for token in ids if token is not None]


def is_media_input(name: str) -> bool:
    """Whether a processor's output of this name belongs to an image, a video or a sound."""
    return bool(_MEDIA_INPUT.search(name))


class MediaEncoder:
    def __init__(self, model: PreTrainedModel, language_model: nn.Module, runtime: Runtime) -> None:
        self.model = model
        self.language_model = language_model
        self.runtime = runtime
        # A tower's recipes must not hold ops on the prompt, whose length varies, and its layers share theirs.
        decoder = set(language_model.modules())
        others = [module for module in model.modules() if module not in decoder]
        self._separated: list[nn.Module] = [
            module for module in others if isinstance(module, PreTrainedModel)
        ]
        self._separated += [
            layer for module in others if isinstance(module, nn.ModuleList) for layer in module
        ]
        # The modules with weights that the wrapper calls: towers, projectors and the tokens' embeddings.
        wrappers = [module for module in others if language_model in module.modules()]
        self._parts = [
            *(
                part
                for each in wrappers
                for part in each.children()
                if part not in {*wrappers, language_model}
            ),
            *(part for part in language_model.children() if isinstance(part, nn.Embedding)),
        ]

    def encode(
        self, ids: Tensor, real: np.ndarray, inputs: Mapping[str, object], counters: PassCounters
    ) -> list[Media | None]:
        """`ids` and `real` are [B, W], and `inputs` the processor's other outputs. None for a row of text."""
        if self.is_text(inputs, counters):
            return [None] * len(ids)
        ids, real, inputs = _bucketed(ids, real, inputs)
        with self._running(counters) as masks:
            text = self._all_placed(
                {"input_ids": ids, "attention_mask": torch.from_numpy(real.astype(np.int64))}
            )
            full = self._decoder_inputs(text | self._all_placed(inputs))
            plain = self._decoder_inputs(text)
            self._check_known(full)
            rules = _group_rules(full.get("attention_mask"), masks)
            tensors = _wanted_on_host(full, plain, rules)
            host = dict(zip(tensors, self.runtime.read(list(tensors.values()), counters), strict=True))
        rows = _split_rows(host, real, rules)
        if any(media and media.shift > LARGEST_SHIFT for media in rows):
            raise Refusal(f"a video takes over {LARGEST_SHIFT:,} rotary positions more than it has tokens")
        return rows

    def count_tokens(self, pixels: Mapping[str, Tensor], counters: PassCounters) -> list[int]:
        """Runs the tower, and returns the tokens that it makes of each image."""
        with self._running(counters):
            output = self.model.base_model.get_image_features(**self._all_placed(pixels))
            return [image.shape[:-1].numel() for image in getattr(output, "pooler_output", output)]

    def is_text(self, inputs: Mapping[str, object], counters: PassCounters) -> bool:
        """Some processors give text alone its token types, all of them 0."""
        if not all(name.endswith("token_type_ids") for name in inputs):
            return False
        types = self.runtime.read([torch.as_tensor(value) for value in inputs.values()], counters)
        return not any(values.numpy().any() for values in types)

    @contextlib.contextmanager
    def _running(self, counters: PassCounters) -> Iterator[MaskRecorder]:
        with self.runtime.launch(), WithoutFallbacks(), RealForms(), Overrides() as overrides:
            self._patch_parts(overrides, counters)
            for module in self._separated:
                overrides.before(module, end_region)
                overrides.after(module, lambda _: end_region())
            for module in self.model.modules():
                if "rope_deltas" in vars(module):
                    overrides.attribute(module, "rope_deltas", None)  # it is left over from another call
            yield MaskRecorder(self.model, overrides)

    def _patch_parts(self, overrides: Overrides, counters: PassCounters) -> None:
        """The recorder's blank masks are for the decoder. Under one, a tower would attend to its padding."""

        def with_own_masks(forward: Callable[..., object], *args: object, **kwargs: object) -> object:
            with Overrides() as inner:
                make_masks_with(None, inner)
                return forward(*args, **kwargs)

        for part in self._parts:
            overrides.around(part, "forward", with_own_masks)

    def _placed(self, values: Tensor) -> Tensor:
        return self.runtime.upload(values)

    def _all_placed(self, inputs: Mapping[str, object]) -> dict[str, object]:
        return {name: self._placed(own) if isinstance(own, Tensor) else own for name, own in inputs.items()}

    def _decoder_inputs(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        return inputs_reaching(self.language_model, self.model, {**inputs, "use_cache": False})

    def _check_known(self, inputs: Mapping[str, object]) -> None:
        has_deepstack = hasattr(self.language_model, "_deepstack_process")
        known = _DECODER_TENSORS | _DEEPSTACK if has_deepstack else _DECODER_TENSORS
        if inputs.get("inputs_embeds") is None:
            raise Refusal("its images do not reach its decoder as embeddings")
        for name, value in inputs.items():
            if name not in known and isinstance(value, Tensor | list | tuple | Mapping):
                raise Refusal(f"its decoder takes `{name}` beside an image's embeddings")


def _bucketed(
    ids: Tensor, real: np.ndarray, inputs: Mapping[str, Any]
) -> tuple[Tensor, np.ndarray, dict[str, Any]]:
    """Pads the inputs on the right, so that the ops that merge media into a prompt have few shapes."""
    padding = (0, -ids.shape[1] % _WIDTH_STEP)
    by_token = {
        name: nn.functional.pad(value, padding)
        for name, value in inputs.items()
        if name.endswith(("token_type_ids", "mask")) and getattr(value, "shape", None) == ids.shape
    }
    return nn.functional.pad(ids, padding), np.pad(real, ((0, 0), padding)), {**inputs, **by_token}


def _group_rules(given: object, masks: MaskRecorder) -> list[MaskRule]:
    """The rules of those of the decoder's masks in which some tokens see later ones."""
    made = list(given.values()) if isinstance(given, Mapping) else [given]
    rules = [masks.rule_of(mask) for mask in made if isinstance(mask, Tensor) and mask.dim() == 4]
    if None in rules:
        raise Refusal("it makes a mask of its own for images")
    return [rule for rule in rules if rule is not None and rule.groups is not None]


def _wanted_on_host(
    full: dict[str, Any], plain: dict[str, Any], rules: Sequence[MaskRule]
) -> dict[str, Tensor]:
    """`full` and `plain` are the decoder's inputs with and without media. They differ at media tokens."""
    tensors = {"embeds": full["inputs_embeds"], "is_media": full.get("visual_pos_masks")}
    if tensors["is_media"] is None:
        tensors["is_media"] = (full["inputs_embeds"] != plain["inputs_embeds"]).any(2)
    if rules:
        tensors["groups"] = rules[0].groups
    if full.get("position_ids") is not None and full["position_ids"].dim() == 3:
        tensors["position_ids"] = full["position_ids"]
    for layer, added in enumerate(full.get("deepstack_visual_embeds") or ()):
        tensors[f"added {layer}"] = added
    return tensors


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
    """The spans of equal numbers, without the negative ones."""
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
            raise Refusal("an image has more tokens than its attention's window")
