"""What the overloads of `mixture_of_experts` compute, and where cards are reported to fail on them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from optimum_gen_hpu.emulator.machine.chip import (
    COOKBOOK,
    GAUDI2,
    GAUDI2_SETUP,
    Report,
    current_chip,
    largest_fp8,
)
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import refusal
from optimum_gen_hpu.emulator.machine.thread_state import untraced

from .quantized import FP8, WIDE_FLOATS, narrow, require_dtype, widen

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": functools.partial(F.gelu, approximate="tanh"),  # as vllm-gaudi says of the card's
    "relu": F.relu,
}
_OP = "hpu.mixture_of_experts"
_LOOP_ACTIVATIONS = ACTIVATIONS | {"gelu": F.gelu}  # the exact form, unlike the kernel's
# Keeps the scale of an all-zero row above zero.
_SMALLEST_MAGNITUDE = 1e-8


def mixture_of_experts(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    gates: Sequence[Tensor],
    ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    **chunking: int,
) -> Tensor:
    project = _projection(permuted_weights)

    def expert(index: int, tokens: Tensor) -> Tensor:
        inner = ACTIVATIONS[activation](project(tokens, gates[index])) * project(tokens, ups[index])
        return project(inner, downs[index])

    return _route(
        states, routing_table, router_weights, range(experts_min, experts_max + 1)[: len(downs)], expert
    )


def mixture_of_fused_experts(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    permuted_weights: bool,
    *options: Any,
    **chunking: int,
) -> Tensor:
    halves = [weight.chunk(2, dim=0 if permuted_weights else 1) for weight in gates_and_ups]
    gates, ups = zip(*halves, strict=True)
    return mixture_of_experts(
        states, routing_table, router_weights, gates, ups, downs, permuted_weights, *options
    )


def mixture_of_biased_experts(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    inner_biases: Sequence[Tensor],
    down_biases: Sequence[Tensor],
    permuted_weights: bool,
    experts_min: int,
    experts_max: int,
    chunk_size: int = 0,
    total_experts: int = 0,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    project = _projection(permuted_weights)

    def expert(index: int, tokens: Tensor) -> Tensor:
        pairs = (project(tokens, gates_and_ups[index]) + inner_biases[index]).unflatten(1, (-1, 2))
        gate = pairs[..., 0].clamp(max=limit)
        inner = gate * torch.sigmoid(alpha * gate) * (pairs[..., 1].clamp(-limit, limit) + 1)
        return project(inner, downs[index]) + down_biases[index]

    return _route(
        states, routing_table, router_weights, range(experts_min, experts_max + 1)[: len(downs)], expert
    )


def _projection(permuted_weights: bool) -> Callable[[Tensor, Tensor], Tensor]:
    return F.linear if permuted_weights else torch.matmul


def _route(
    states: Tensor,
    routing_table: Tensor,
    router_weights: Tensor,
    held: range,
    expert: Callable[[int, Tensor], Tensor],
) -> Tensor:
    """`held` are the ids of the experts at hand. A route to any other adds nothing."""
    tokens = states.reshape(-1, states.shape[-1])
    routes = routing_table.reshape(-1, routing_table.shape[-1])
    shares = router_weights.reshape(routes.shape).to(states.dtype)
    total = tokens.new_zeros(tokens.shape)
    for index, expert_id in enumerate(held):
        rows, choices = torch.nonzero(routes == expert_id, as_tuple=True)
        if len(rows):
            total.index_add_(0, rows, expert(index, tokens[rows]) * shares[rows, choices, None])
    return total.view(states.shape)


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
    """Each expert is three FP8 products, in bfloat16.

    The input of the down projection is quantized again, with a scale for each token.
    """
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
    return _route(tokens, routing_table, router_weights, held, expert).bfloat16()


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


# The one size that is reported not to build. Four tokens did.
_UNCHUNKED_EXPERTS = 512
_UNCHUNKED_TOKENS = 16

_UNSCALED = Report(
    "outside torch.compile, eager mode multiplies by the intermediate scale and never undoes it",
    "Compile the call",
    "HabanaAI/gaudi-pytorch-bridge, habana_eager/ops/mixture_of_experts.cpp",
)
_HANG = Report(
    "in bfloat16 this overload hangs a Gaudi 2",
    "Use ordinary ops",
    f"{COOKBOOK}, docs/kernels/what-did-not-work.md",
)
_UNCHUNKED = Report(
    "for so many experts it fails to build on a Gaudi 2",
    "Pass chunk_size and total_experts",
    f"{GAUDI2_SETUP}, FINDINGS.md, section 18",
)


def check_limits(
    overload: str, states: Tensor, experts: int, chunk_size: int = 0, total_experts: int = 0, **_: object
) -> None:
    if isinstance(states, FakeTensor):
        return  # dynamo would bury the refusal in an error of its own, and the graph's first run follows
    if report := _report_on(overload, states, experts, bool(chunk_size and total_experts)):
        report.refuse(f"{_OP}.{overload}")


def _report_on(overload: str, states: Tensor, experts: int, is_chunked: bool) -> Report | None:
    if overload.startswith("fp8"):
        return _UNSCALED if device.runs_op_by_op() else None
    if current_chip() is not GAUDI2:
        return None
    if overload == "bias_fused_weights" and states.dtype == torch.bfloat16:
        return _HANG
    is_large = experts >= _UNCHUNKED_EXPERTS and len(states) >= _UNCHUNKED_TOKENS
    return _UNCHUNKED if is_large and not is_chunked else None


@untraced
def loop_or_kernel(op: OpOverload, states: Tensor, *operands: object, **chunking: int) -> Tensor:
    """The op at autograd's level, where uncompiled eager mode replaces it by a loop over all experts.

    Dispatch modes lie below that level, so they see the loop's ops and not this one.
    """
    if device.runs_op_by_op() and not isinstance(states, FakeTensor):
        named = dict(zip((argument.name for argument in op._schema.arguments[1:]), operands, strict=False))
        return _through_every_expert(states, **named)  # type: ignore[arg-type]
    return op._op_dk(torch._C.DispatchKey.Autograd, states, *operands, **chunking)


def _through_every_expert(
    states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    w1: Sequence[Tensor] = (),
    w2: Sequence[Tensor] = (),
    w12: Sequence[Tensor] = (),
) -> Tensor:
    total = torch.zeros_like(states, memory_format=torch.contiguous_format)
    for index, down in enumerate(w3):
        gate, up = w12[index].chunk(2, dim=0 if permuted_weights else 1) if w12 else (w1[index], w2[index])
        gate, up, down = (weight.mT if permuted_weights else weight for weight in (gate, up, down))
        share = (router_weights * (expert_routing_table == experts_min + index)).sum(-1, keepdim=True)
        total = total + (_LOOP_ACTIVATIONS[activation](states @ gate) * (states @ up)) @ down * share
    return total
