"""Intel's fused norm and rotary kernels, wherever the model's own code gives their results on the host."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from optimum_gen_hpu.models.code import (
    forward_parameters,
    homes_of,
    is_library_code,
    is_plain_tensor,
    plain_settings,
)
from optimum_gen_hpu.models.patches.overrides import Overrides
from optimum_gen_hpu.runtime import kernels

from .base import ModelOptions, Speedup

_ROTARY = "apply_rotary_pos_emb"


class FusedKernels:
    def __init__(self, model: PreTrainedModel, attentions: Sequence[nn.Module]) -> None:
        norms = [module for module in model.modules() if _may_be_a_norm(module)]
        kinds = [(type(norm), norm.weight.shape, plain_settings(norm)) for norm in norms]
        is_plain = {kind: _is_rms_norm(norm) for kind, norm in dict(zip(kinds, norms, strict=True)).items()}
        self.norms = [norm for norm, kind in zip(norms, kinds, strict=True) if is_plain[kind]]
        self._rotary_homes = [
            home for home in homes_of(attentions) if _rotates_halves(getattr(home, _ROTARY, None))
        ]

    @property
    def speedups(self) -> set[Speedup]:
        places = {Speedup.NORM: self.norms, Speedup.ROTARY: self._rotary_homes}
        return {speedup for speedup, found in places.items() if found}

    def apply(
        self, overrides: Overrides, options: ModelOptions, positions: Tensor, off: set[Speedup]
    ) -> None:
        if options.use_fused_rms_norm and Speedup.NORM not in off:
            for norm in self.norms:
                overrides.function(norm, "forward", functools.partial(_normalize, norm))
        if options.use_fused_rope and self._rotary_homes and Speedup.ROTARY not in off:
            lines = kernels.table_lines(len(positions), positions.shape[1], positions.device)
            for home in self._rotary_homes:
                overrides.around(home, _ROTARY, functools.partial(_rotate, lines))


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != norm.weight.dtype:
        return type(norm).forward(norm, hidden_states)
    return kernels.rms_norm(hidden_states, norm.weight, norm.variance_epsilon)


def _rotate(
    lines: Tensor, own: Callable[..., Sequence[Tensor]], *args: Tensor, **kwargs: object
) -> Sequence[Tensor]:
    if kwargs or len(args) != 4:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    if query.dim() != 4 or cos.shape != (len(query), *query.shape[2:]):
        return own(*args)  # it rotates only a part of each head, or has positions of several axes
    return kernels.rotate(query, cos, sin, lines), kernels.rotate(key, cos, sin, lines)


def _may_be_a_norm(module: nn.Module) -> bool:
    """Whether it is a library's layer with an epsilon, one vector of weights and nothing else."""
    if "variance_epsilon" not in vars(module) or "forward" in vars(module):
        return False
    if module._modules or module._buffers or list(module._parameters) != ["weight"]:
        return False
    weight = module._parameters["weight"]
    if weight is None or not is_plain_tensor(weight) or weight.dim() != 1:
        return False
    return is_library_code(type(module).forward) and forward_parameters(module) == {"self", "hidden_states"}


def _is_rms_norm(norm: Any) -> bool:
    """Whether it computes what the kernel does. Gemma's norm, for one, scales by one plus its weight."""
    size = len(norm.weight)
    weight = _numbers(size) + 2
    states = _numbers(2, size) + 0.5
    states = torch.cat([states, states * norm.variance_epsilon**0.5])  # where the epsilon matters
    on_host = copy.copy(norm)
    on_host._parameters = {"weight": weight}
    expected = weight * states * (states.square().mean(1, keepdim=True) + norm.variance_epsilon).rsqrt()
    return _gives(lambda: [type(norm).forward(on_host, states[None])], [expected[None]])


def _rotates_halves(function: Callable[..., Sequence[Tensor]] | None) -> bool:
    """Whether it rotates the two halves of a head, as the kernel does, and not neighbouring pairs."""
    if function is None or not is_library_code(function):
        return False
    query, key = _numbers(2, 2, 4, 3, 8)
    cos, sin = _numbers(2, 2, 3, 8)
    expected = [
        x * cos[:, None] + torch.cat([-x[..., 4:], x[..., :4]], dim=3) * sin[:, None] for x in (query, key)
    ]
    return _gives(lambda: function(query, key, cos, sin), expected)


def _gives(compute: Callable[[], Sequence[Tensor]], expected: Sequence[Tensor]) -> bool:
    try:
        pairs = list(zip(compute(), expected, strict=True))
        return all(
            found.shape == wanted.shape and torch.allclose(found, wanted, 1e-4, 1e-5)
            for found, wanted in pairs
        )
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError):  # it takes other arguments
        return False


def _numbers(*shape: int) -> Tensor:
    """Values with no pattern that could hide a difference. They leave the user's generator alone."""
    counts = torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device="cpu")
    return (counts * 2.4).sin().view(shape)
