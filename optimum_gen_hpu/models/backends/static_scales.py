"""Static FP8 scales for what RMS norms give to projections. They need no calibration, and clip nothing.

A normalized vector of K numbers has none above the root of K, so a norm's weights bound its results. Other
inputs keep a scale for each token: an MLP's inner results have no such bound, and spike ten-thousandfold.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.models.quant.weights import RoundedInputs, StaticScale
from optimum_gen_hpu.runtime import fp8

# Of the bound over the median weight. Below it, the numbers that are too small for FP8's full precision add
# under a tenth to the variance of the rounding error. A model whose norms exceed it gets no static scales.
_LOOSEST_BOUND = 1024


class StaticScales:
    def __init__(self, norms: Sequence[nn.Module]) -> None:
        """The norms must have one size."""
        self._norms = norms
        self._scales: dict[nn.Module, StaticScale] = {}
        if not norms:
            return
        self._magnitudes = self._read()
        bounds = self._magnitudes.amax(1) * self._magnitudes.shape[1] ** 0.5
        looseness = bounds / self._magnitudes.median(1).values
        if looseness.square().mean() <= _LOOSEST_BOUND**2:
            # Each is a tensor of its own, since a slice's bounds would give each layer its own recipe.
            for norm, scale in zip(norms, fp8.scales_for(bounds).split(1), strict=True):
                device = norm.get_parameter("weight").device
                self._scales[norm] = StaticScale(scale.to(device, copy=True), scale.reciprocal().to(device))

    def are_stale(self) -> bool:
        """The weights are read, as a write to `.data` leaves no trace."""
        return bool(self._scales) and not torch.equal(self._read(), self._magnitudes)

    def apply(self, overrides: Overrides, inputs: RoundedInputs) -> None:
        def normalize(
            scale: StaticScale, forward: Callable[..., Tensor], *args: Tensor, **kwargs: Tensor
        ) -> Tensor:
            result = forward(*args, **kwargs)
            inputs.announce(result, scale)
            return result

        for norm, scale in self._scales.items():
            overrides.around(norm, "forward", functools.partial(normalize, scale))

    def _read(self) -> Tensor:
        """[norms, K], on the host. A model without values is taken to have even weights."""
        weights = torch.stack([norm.get_parameter("weight").detach() for norm in self._norms])
        return torch.ones(weights.shape, device="cpu") if weights.is_meta else weights.cpu().float().abs()
