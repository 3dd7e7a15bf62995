"""Intel's fused kernels. Their `apply` takes positional arguments only."""

import torch
from torch import Tensor

from .bridge import kernels, normalization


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
    return kernels.FusedSDPA.apply(query, key, value, mask, 0.0, mask is None, scale, softmax, recompute)


def rms_norm(states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return normalization.FusedRMSNorm.apply(states, weight, epsilon)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`states` is [B, heads, Q, size], and the others [B, Q, size]: the kernel takes them as a table."""
    rows, width, size = cos.shape
    lines = torch.arange(rows * width, device=states.device).view(rows, width)
    table = (1, 1, rows * width, size)
    return kernels.RotaryPosEmbeddingHelperV2.apply(states, cos.reshape(table), sin.reshape(table), lines)
