"""Intel's kernels, called in the ways that are known to work. An `apply` takes positional arguments only."""

import math
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from .bridge import internal, kernels, normalization

# A gather of several gigabytes is reported to hang a card. Those who saw that stay within this size.
LARGEST_GATHER_BYTES = 512 * 10**6


def without_autocast() -> AbstractContextManager[None]:
    """For arithmetic that must be exact. A card's autocast also rounds `mul`, `mean` and `softmax`."""
    return torch._C._DisableAutocast()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softmax: str,
    recompute: bool,
) -> Tensor:
    """[B, heads, Q, size]. Keys and values may have fewer heads. No mask means causal."""
    key, value = (
        states if takes_in_place(states, not recompute) else states.contiguous() for states in (key, value)
    )
    return kernels.FusedSDPA.apply(query, key, value, mask, 0.0, mask is None, scale, softmax, recompute)


def attention_with_statistics(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, is_wide: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Also each query's largest score, and its sum of exp(score - largest), as [B, heads, Q, 1] float32.

    No mask means that all keys are seen. The op behind `FusedSDPA` gives the two when it is told that a
    backward pass will follow, which is how vllm-gaudi merges its slices. Grouped heads get a fifth axis.
    With `is_wide`, the softmax is in float32.
    """
    rows, heads, width, _ = query.shape
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    if 1 < key.shape[1] < heads:
        query, key, value = query.unflatten(1, (key.shape[1], -1)), key[:, :, None], value[:, :, None]
        mask = None if mask is None else mask[:, None]
    softmax = "fp32" if is_wide and query.dtype == torch.bfloat16 else "none"
    results = torch.ops.hpu.sdpa_recomp_fwd(
        query, key, value, mask, 0.0, scale, False, True, softmax, None, "right"
    )
    mixed, largest, inverse_sum = (result.reshape(rows, heads, width, -1) for result in results[:3])
    return mixed, largest.float(), inverse_sum.float().reciprocal()


def takes_in_place(states: Tensor, is_step: bool) -> bool:
    """Whether `attention` reads these keys or values without a copy.

    In eager mode, slices are reported to give wrong results. In lazy mode, optimum-habana's steps pass them.
    """
    span = 1 + sum((size - 1) * stride for size, stride in zip(states.shape, states.stride(), strict=True))
    return span <= states.numel() or (is_step and internal.is_lazy())


def gather(values: Tensor, dim: int, index: Tensor) -> Tensor:
    """`torch.gather`, for integers that fit 32 bits. In eager mode, a gather of int64 does not compile."""
    if values.dtype != torch.int64 or internal.is_lazy():
        return torch.gather(values, dim, index)
    return torch.gather(values.int(), dim, index).long()


def take_lines(source: Tensor, index: Tensor) -> Tensor:
    """`source.index_select(0, index)`, in parts if it is too large for one gather."""
    line = source.shape[1:]
    most = LARGEST_GATHER_BYTES // max(math.prod(line) * source.itemsize, 1)
    if len(index) <= most:
        return source.index_select(0, index)
    if most:
        return torch.cat([source.index_select(0, some) for some in index.split(most)])
    dim = 1 + line.index(max(line))
    return torch.cat([take_lines(half, index) for half in source.chunk(2, dim)], dim)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return normalization.FusedRMSNorm.apply(states, weight, epsilon)


def table_lines(rows: int, width: int, device: torch.device) -> Tensor:
    """[rows, width]: the line of each token in the tables that `rotate` gives to the kernel."""
    return torch.arange(rows * width, device=device).view(rows, width)


def rotate(states: Tensor, cos: Tensor, sin: Tensor, lines: Tensor | None = None) -> Tensor:
    """`states` is [B, heads, Q, size], and `cos` and `sin` [B, Q, size]: the kernel takes them as a table.

    A caller that makes `table_lines` once saves each layer a kernel.
    """
    rows, width, size = cos.shape
    if lines is None or lines.shape != (rows, width):
        lines = table_lines(rows, width, states.device)
    table = (1, 1, rows * width, size)
    return kernels.RotaryPosEmbeddingHelperV2.apply(states, cos.reshape(table), sin.reshape(table), lines)


def unpack_uint4(packed: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor | None) -> Tensor:
    """[K, N] in the dtype of the [G, N] scales. Older releases take no `groups`, which is [K]."""
    op = torch.ops.hpu.convert_from_uint4
    if groups is None:
        return op(packed, scales, zeros, scales.dtype)
    if scales.dtype == torch.bfloat16:  # the only dtype for which it takes them
        return op(packed, scales, zeros, scales.dtype, groups)
    return op(packed, scales.index_select(0, groups), zeros.index_select(0, groups), scales.dtype)
