"""Describes a model's vision tower from its config: the sizes of its input, examples, and its memory."""

import inspect
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.attention.functions import WORKSPACE_BYTES
from optimum_gen_hpu.cache.groups import power_of_two_within
from optimum_gen_hpu.models.code import forward_parameters

Pixels = dict[str, Tensor]  # what a processor makes of some images, without their prompt

_FEWEST_TOKENS = 64
_HALVES_AFTER = 1024  # tokens. Attention grows with their square, so large images get finer buckets.
_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # Gemma 4's processor pads each image to one of these
_PATCHES_OF_TILES = 8192  # in one pass. The card then takes longer for a layer than the host does.
_MOST_TILES = 8
_USUAL_PATCHES_PER_TOKEN = 4
_USUAL_HEADS = 16


class Tower:
    """One of a kind that we do not know. It has no examples, and its memory is a guess."""

    images_at_once = 1

    def __init__(self, module: PreTrainedModel, most_tokens: int) -> None:
        self.module = module
        self.most_patches = most_tokens * _USUAL_PATCHES_PER_TOKEN  # of one pass

    def sample(self) -> Pixels | None:
        """A few small images that differ."""
        return None

    def all_sizes(self) -> Iterator[Pixels]:
        """Images that give the tower each of its shapes."""
        return iter(())

    @property
    def layers(self) -> nn.ModuleList:
        lists = (each for each in self.module.modules() if isinstance(each, nn.ModuleList))
        return max(lists, key=len, default=nn.ModuleList())

    @property
    def attention_bytes(self) -> int:
        """The workspace of masked attention."""
        heads = getattr(self.module.config, "num_attention_heads", None) or _USUAL_HEADS
        return min(4 * heads * self.most_patches**2 // self.images_at_once, WORKSPACE_BYTES)

    @property
    def layer_bytes(self) -> int:
        """What one layer holds: a few of its widest results, and of the hidden states in float32."""
        sizes = [size for weight in self.layers.parameters() if weight.dim() == 2 for size in weight.shape]
        widest, hidden = max(sizes, default=0), min(sizes, default=0)
        return self.most_patches * (3 * widest * self.module.dtype.itemsize + 6 * hidden * 4)


class PackedTower(Tower):
    """It takes the patches of all images in one row, with their grids, as Qwen's do."""

    def __init__(self, module: PreTrainedModel, most_tokens: int) -> None:
        super().__init__(module, most_tokens)
        self.merge = int(module.config.spatial_merge_size)  # patches along each side of a token
        top = math.ceil(most_tokens / _FEWEST_TOKENS) * _FEWEST_TOKENS
        doublings = [_FEWEST_TOKENS * 2**power for power in range(top.bit_length())]
        halves = [tokens * 3 // 2 for tokens in doublings if tokens >= _HALVES_AFTER]
        self.buckets = [*sorted(tokens for tokens in doublings + halves if tokens < top), top]
        self.most_patches = top * self.merge**2

    def sample(self) -> Pixels:
        return self._images((2, 3), (9, 5))

    def all_sizes(self) -> Iterator[Pixels]:
        return (self._images((_FEWEST_TOKENS, tokens // _FEWEST_TOKENS)) for tokens in self.buckets)

    def _images(self, *sizes: tuple[int, int]) -> Pixels:
        grids = torch.tensor(
            [[1, high * self.merge, wide * self.merge] for high, wide in sizes], device="cpu"
        )
        embedding = next(weight for weight in self.module.parameters() if weight.dim() > 1)
        pixels = _noise(int(grids.prod(1).sum()), math.prod(embedding.shape[1:]))
        return {"pixel_values": pixels, "image_grid_thw": grids}


class PaddedTower(Tower):
    """It takes a row of patches for each image, which the processor has padded, as Gemma 4's does."""

    def __init__(self, module: PreTrainedModel, most_tokens: int) -> None:
        super().__init__(module, most_tokens)
        self._pool = int(module.config.pooling_kernel_size)
        self._budgets = _TOKEN_BUDGETS[: 1 + sum(budget < most_tokens for budget in _TOKEN_BUDGETS)]
        self.most_patches = self._budgets[-1] * self._pool**2

    def sample(self) -> Pixels:
        return self._images(self._budgets[0], (1, 2), (2, 2))

    def all_sizes(self) -> Iterator[Pixels]:
        return (self._images(budget, (1, 1)) for budget in self._budgets)

    def _images(self, budget: int, *sizes: tuple[int, int]) -> Pixels:
        places = torch.full((len(sizes), budget * self._pool**2, 2), -1, device="cpu")
        for row, size in zip(places, sizes, strict=True):
            real = torch.cartesian_prod(*(torch.arange(side * self._pool, device="cpu") for side in size))
            row[: len(real)] = real
        pixels = _noise(*places.shape[:2], 3 * self.module.config.patch_size**2)
        return {"pixel_values": pixels, "image_position_ids": places}


class TiledTower(Tower):
    """It takes any number of tiles of one size, as those of Gemma 3, LLaVA and SmolVLM do."""

    def __init__(self, module: PreTrainedModel, most_tokens: int) -> None:
        super().__init__(module, most_tokens)
        patches = (module.config.image_size // module.config.patch_size) ** 2
        self.images_at_once = min(power_of_two_within(_PATCHES_OF_TILES // patches), _MOST_TILES)
        self.most_patches = self.images_at_once * patches

    def sample(self) -> Pixels:
        return self._tiles(3)

    def all_sizes(self) -> Iterator[Pixels]:
        yield self._tiles(2 * self.images_at_once - 1)  # the sum of all powers of two

    def _tiles(self, count: int) -> Pixels:
        side = self.module.config.image_size
        pixels = _noise(count, 3, side, side)
        if "patch_attention_mask" not in forward_parameters(self.module):
            return {"pixel_values": pixels}
        is_real = torch.ones(1, count, side, side, dtype=torch.long, device="cpu")
        is_real[0, 0, side // 2 :] = 0
        return {"pixel_values": pixels[None], "pixel_attention_mask": is_real}


def describe_tower(model: PreTrainedModel, most_tokens: int) -> Tower | None:
    """For images of up to so many tokens. None if that is 0, or if the model has no tower."""
    if not most_tokens:
        return None
    kind = type(getattr(model.config, "vision_config", None))
    towers = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    module = next((each for each in towers if type(each.config) is kind), None)
    if module is None:
        return None

    def has(*names: str) -> bool:
        return all(isinstance(getattr(module.config, name, None), int) for name in names)

    takes = forward_parameters(module)
    if "grid_thw" in takes:
        is_known = has("spatial_merge_size") and grid_functions(module)
        return (PackedTower if is_known else Tower)(module, most_tokens)
    if "pixel_position_ids" in takes and has("pooling_kernel_size", "patch_size"):
        return PaddedTower(module, most_tokens)
    is_tiled = has("image_size", "patch_size") and "image_sizes" not in takes
    return (TiledTower if is_tiled else Tower)(module, most_tokens)


def grid_functions(tower: nn.Module) -> list[str]:
    """The names of transformers' functions by which the tower makes positions and segments of its grids."""
    scope = vars(inspect.getmodule(type(tower)))
    return [name for name in scope if getattr(scope[name], "__module__", "") == "transformers.vision_utils"]


def _noise(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
