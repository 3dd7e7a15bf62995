"""`mixture_of_experts` on FP8 states and weights. Each expert is three FP8 products, in bfloat16."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from optimum_gen_hpu.emulator.machine.chip import largest_fp8
from optimum_gen_hpu.emulator.machine.refusals import refusal

from .fp8_codes import narrow, widen
from .kernel_math import ACTIVATIONS, route
from .operand_checks import FP8, WIDE_FLOATS, require_dtype

_OP = "hpu.mixture_of_experts"
# Keeps the scale of an all-zero row above zero.
_SMALLEST_MAGNITUDE = 1e-8


def mixture_of_fp8_experts(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    gates: Sequence[Tensor],
    ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    state_scale: Tensor,
    gate_scales: Sequence[Tensor],
    up_scales: Sequence[Tensor],
    down_scales: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    *,
    chunk_size: int = 0,
    total_experts: int = 0,
) -> Tensor:
    """The input of the down projection is quantized again, with a scale for each token."""
    _check_states(states, router_weights, state_scale, activation)
    for weights, scales in ((gates, gate_scales), (ups, up_scales), (downs, down_scales)):
        _check_weights(weights, scales, len(downs), states.dtype, permuted_weights)
    if states.is_meta:
        return states.new_empty(states.shape, dtype=torch.bfloat16)

    def project(tokens: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        matrix = widen(_OP, weight.mT if permuted_weights else weight)  # [in, out]
        return (tokens @ matrix * scale.flatten()).bfloat16()

    def expert(index: int, tokens: Tensor) -> Tensor:
        gate = project(tokens, gates[index], gate_scales[index])
        up = project(tokens, ups[index], up_scales[index])
        inner = _through_fp8(ACTIVATIONS[activation](gate) * up, states.dtype)
        return project(inner, downs[index], down_scales[index])

    tokens = widen(_OP, states) * state_scale.reshape(-1, 1)  # [T, H], float32
    held = range(experts_min, experts_max + 1)[: len(downs)]
    return route(tokens, routing_table, router_weights, held, expert).bfloat16()


def mixture_of_fused_fp8_experts(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    state_scale: Tensor,
    inner_scales: Sequence[Tensor],
    down_scales: Sequence[Tensor],
    permuted_weights: bool,
    *options: Any,
    **chunking: Any,
) -> Tensor:
    require_dtype(_OP, "hidden_states", states.dtype, FP8)
    _check_weights(gates_and_ups, inner_scales, len(downs), states.dtype, permuted_weights)
    halves = [weight.chunk(2, dim=0 if permuted_weights else 1) for weight in gates_and_ups]
    gates, ups = zip(*halves, strict=True)
    half_scales = [(scale, scale) if scale.numel() == 1 else scale.chunk(2, dim=-1) for scale in inner_scales]
    gate_scales, up_scales = zip(*half_scales, strict=True)
    return mixture_of_fp8_experts(
        states,
        routing_table,
        router_weights,
        gates,
        ups,
        downs,
        state_scale,
        gate_scales,
        up_scales,
        down_scales,
        permuted_weights,
        *options,
        **chunking,
    )


def refuse_static_fp8(overload: str, *operands: Any, **chunking: int) -> NoReturn:
    raise refusal(
        f"{_OP}.{overload}",
        "this overload is not emulated. Intel's code disagrees on whether d_scale_intermediate_hidden_states "
        f"multiplies or divides. Use {overload}_dynamic",
    )


def _through_fp8(values: Tensor, dtype: torch.dtype) -> Tensor:
    wide = values.float()
    scale = (wide.abs().amax(dim=-1, keepdim=True) + _SMALLEST_MAGNITUDE) / largest_fp8(dtype)  # [T, 1]
    return narrow(wide / scale, dtype).float() * scale


def _check_states(states: Tensor, router_weights: Tensor, scale: Tensor, activation: str) -> None:
    require_dtype(_OP, "hidden_states", states.dtype, FP8)
    require_dtype(_OP, "router_weights", router_weights.dtype, WIDE_FLOATS)
    require_dtype(_OP, "d_scale_hidden_states", scale.dtype, WIDE_FLOATS)
    if states.dim() != 2:
        raise refusal(_OP, f"hidden_states must be [T, H], not {list(states.shape)}")
    tokens = states.shape[0]
    if scale.numel() != 1 and tuple(scale.shape) not in ((tokens, 1), (tokens,)):
        raise refusal(
            _OP, f"d_scale_hidden_states must be one number, [T] or [T, 1], not {list(scale.shape)}"
        )
    if activation not in ACTIVATIONS:
        raise refusal(_OP, f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")


def _check_weights(
    weights: Sequence[Tensor], scales: Sequence[Tensor], experts: int, dtype: torch.dtype, permuted: bool
) -> None:
    if not experts or len(weights) != experts or len(scales) != experts:
        raise refusal(_OP, "every list of weights or scales needs one tensor for each expert")
    for weight, scale in zip(weights, scales, strict=True):
        require_dtype(_OP, "a weight", weight.dtype, (dtype,))
        require_dtype(_OP, "a weight's scale", scale.dtype, WIDE_FLOATS)
        channels = weight.shape[0 if permuted else 1]
        if scale.numel() != 1 and tuple(scale.shape) not in ((channels,), (1, channels)):
            raise refusal(
                _OP,
                f"a weight's scale must be one number, [{channels}] or [1, {channels}], "
                f"not {list(scale.shape)}",
            )
