"""Intel's op for a layer of experts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import fp8
from .bridge import is_gaudi2
from .lone_op import run_compiled

# The fastest in thediymaker/gaudi-cookbook's timings of the FP8 overload.
_CHUNK_SIZE = 256


class Routing(NamedTuple):
    """T tokens, each sent to k experts."""

    tokens: Tensor  # [T, hidden]
    experts: Tensor  # [T, k] ids
    weights: Tensor  # [T, k]


class Held(NamedTuple):
    """Which of a layer's experts this rank has. A route to any other adds nothing."""

    ids: range
    total: int


def mixture_of_experts(
    routing: Routing,
    weights: Sequence[Sequence[Tensor]],
    out_first: bool,
    activation: str,
    held: Held | None = None,
) -> Tensor:
    """`weights` lists gates, ups and downs, or joined gates and ups and then downs, each by expert.

    With `out_first`, a weight is [out, in], as in `nn.Linear`.
    """
    overload = "default" if len(weights) == 3 else "fused_weights"
    ids, total = held or _all_of(weights[0])
    operands = *_for_the_op(routing, weights[0][0].dtype), *map(list, weights), out_first, activation
    return _call(overload, total, *operands, ids[0], ids[-1]).to(routing.tokens.dtype)


def has_biased_experts() -> bool:
    """False on a Gaudi 2, which the overload with biases is reported to hang in bfloat16.

    Nobody reports on another dtype, and no check can recover from a hang, so it is never tried there.
    """
    return not is_gaudi2()


def mixture_of_biased_experts(
    routing: Routing,
    weights: Sequence[Sequence[Tensor]],
    biases: Sequence[Sequence[Tensor]],
    out_first: bool,
    held: Held | None = None,
) -> Tensor:
    """gpt-oss's experts: gates and ups interleaved, and its clamped activation. Older releases lack it."""
    ids, total = held or _all_of(weights[0])
    operands = (*_for_the_op(routing, weights[0][0].dtype), *map(list, (*weights, *biases)))
    mixed = _call(
        "bias_fused_weights",
        total,
        *operands,
        permuted_weights=out_first,
        experts_min=ids[0],
        experts_max=ids[-1],
    )
    return mixed.to(routing.tokens.dtype)


def mixture_of_fp8_experts(
    routing: Routing,
    codes: Sequence[Sequence[Tensor]],
    scales: Sequence[Sequence[Tensor]],
    activation: str,
    held: Held | None = None,
) -> Tensor:
    """As `mixture_of_experts`, for [out, in] codes and [out] scales. The op rounds its inner results."""
    tokens, experts, weights = _for_the_op(routing, fp8.op_dtype(routing.tokens.dtype))
    rounded, token_scales = fp8.encode_rows(tokens)
    operands = rounded, experts, weights, *map(list, codes), token_scales, *map(list, scales)
    overload = "fp8_dynamic" if len(codes) == 3 else "fp8_fused_weights_dynamic"
    ids, total = held or _all_of(codes[0])
    return _call(overload, total, *operands, True, activation, ids[0], ids[-1]).to(routing.tokens.dtype)


def chunk_arguments(overload: str, experts: int) -> dict[str, int]:
    """The op's arguments for chunking, unless this release lacks them.

    Without them the op is slower, and fails to build for many experts.
    """
    schema = torch._C._get_schema("hpu::mixture_of_experts", "" if overload == "default" else overload)
    known = {argument.name for argument in schema.arguments}
    return {"chunk_size": _CHUNK_SIZE, "total_experts": experts} if "total_experts" in known else {}


def _call(overload: str, experts: int, *operands: object, **options: object) -> Tensor:
    """Uncompiled, eager mode sends every token through every expert, and in FP8 gets a scale wrong."""
    op = getattr(torch.ops.hpu.mixture_of_experts, overload)
    return run_compiled(op, *operands, **options, **chunk_arguments(overload, experts))


def _all_of(weights: Sequence[Tensor]) -> Held:
    return Held(range(len(weights)), len(weights))


def _for_the_op(routing: Routing, dtype: torch.dtype) -> Routing:
    return Routing(routing.tokens.to(dtype), routing.experts.long(), routing.weights.to(dtype))
