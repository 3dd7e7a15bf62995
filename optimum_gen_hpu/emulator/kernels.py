"""Reference implementations of Intel's fused kernels, built from ordinary ops.

The `apply` methods take positional arguments only, as the bridge's autograd functions do.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .errors import refusal

_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu}


class FusedSDPA:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        sinks: Tensor | None = None,
        /,
    ) -> Tensor:
        if return_dropout_mask or return_attn_probs or sinks is not None:
            raise refusal("FusedSDPA", "return_dropout_mask, return_attn_probs and sinks are not emulated")
        if is_causal and attn_mask is not None:
            raise refusal("FusedSDPA", "is_causal cannot be combined with a mask")
        if valid_seq_len is not None and not is_causal:
            raise refusal("FusedSDPA", "valid_seq_len needs is_causal=True and no mask")
        grouped = q.shape[-3] != k.shape[-3]
        if grouped and k.shape[-3] > 1 and attn_mask is not None and attn_mask.dim() != 4:
            raise refusal("FusedSDPA", "grouped-query attention needs a 4-D mask")
        if valid_seq_len is not None or tuple(window_size) != (-1, -1):
            visible = _visible_keys(q, k, is_causal, window_size, valid_seq_len, seq_padding_type)
            attn_mask, is_causal = _restrict(attn_mask, visible), False
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=grouped
        )


def _visible_keys(
    q: Tensor, k: Tensor, causal: bool, window: tuple[int, int], lengths: Tensor | None, padding: str
) -> Tensor:
    keys = torch.arange(k.shape[-2], device=q.device)
    ahead = keys - torch.arange(q.shape[-2], device=q.device)[:, None]
    visible = ahead <= (0 if causal else window[1] if window[1] >= 0 else k.shape[-2])
    if window[0] >= 0:
        visible = visible & (ahead >= -window[0])
    if lengths is not None:
        lengths = lengths.view(-1, 1, 1, 1)
        visible = visible & (keys >= k.shape[-2] - lengths if padding == "left" else keys < lengths)
    return visible


def _restrict(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else torch.where(visible, mask, -torch.inf)


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[None]:
    # Recomputation trades time for memory in the backward pass and changes no result.
    yield


class FusedRMSNorm:
    @staticmethod
    def apply(
        data_in: Tensor,
        gamma: Tensor,
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
        /,
    ) -> Tensor:
        wide = data_in.float()
        return gamma * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(data_in.dtype)


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def apply_rotary_pos_emb(p: Tensor, *args: Any) -> Tensor:
    """Takes `rope_cache`, or `cos, sin, position_ids=None, offset=0, mode=BLOCKWISE`."""
    return RotaryPosEmbeddingHelperV3.apply(p, *args) if len(args) == 1 else _rotate(p, *args)


def _rotate(
    p: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
) -> Tensor:
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    p, cos, sin = p.to(dtype), cos.to(dtype), sin.to(dtype)
    if position_ids is not None:
        cos, sin = (F.embedding(position_ids, t.reshape(-1, t.shape[-1])).unsqueeze(1) for t in (cos, sin))
    if mode is RotaryPosEmbeddingMode.PAIRWISE:
        return p * cos + torch.stack((-p[..., 1::2], p[..., ::2]), dim=-1).flatten(-2) * sin
    first, second = p.chunk(2, dim=-1)
    if position_ids is None and (offset or cos.shape[0] > p.shape[0]):
        cos, sin = cos[offset : offset + p.shape[0]], sin[offset : offset + p.shape[0]]
    return p * cos + torch.cat((-second, first), dim=-1) * sin


class RotaryPosEmbeddingHelperV1:
    """Sequence-first input, whose first position is `offset`."""

    @staticmethod
    def apply(p: Tensor, cos: Tensor, sin: Tensor, offset: int, /) -> Tensor:
        return _rotate(p, cos, sin, None, offset)


class RotaryPosEmbeddingHelperV2:
    """Input of [batch, heads, sequence, dim], with one table row per position."""

    @staticmethod
    def apply(p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, /) -> Tensor:
        return _rotate(p, cos, sin, position_ids)


class RotaryPosEmbeddingHelperV3:
    """Sequence-first input, with (cos, sin) pairs that may cover only the leading features."""

    @staticmethod
    def apply(p: Tensor, rope_cache: Tensor, /) -> Tensor:
        length, pairs = p.shape[0], rope_cache.shape[-2]
        table = rope_cache[:length].reshape(length, -1, 1, pairs, 2).to(p.dtype)
        cos, sin = table.repeat_interleave(2, dim=-2).unbind(-1)
        rotated = _rotate(p[..., : 2 * pairs], cos, sin, mode=RotaryPosEmbeddingMode.PAIRWISE)
        return torch.cat((rotated, p[..., 2 * pairs :]), dim=-1)


class CTCLoss:
    @staticmethod
    def apply(*args: Any) -> Tensor:
        # The bridge's arguments are torch's, in the same order.
        return F.ctc_loss(*args)


def _mixture_of_experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w1: list[Tensor],
    w2: list[Tensor],
    w3: list[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    """Every expert sees every token, which keeps shapes static. Routing only weights the results."""
    project: Any = F.linear if permuted_weights else torch.matmul
    total = torch.zeros_like(hidden_states)
    for expert, gate, up, down in zip(range(experts_min, experts_max + 1), w1, w2, w3, strict=False):
        share = (router_weights * (expert_routing_table == expert)).sum(-1, keepdim=True)
        inner = _ACTIVATIONS[activation](project(hidden_states, gate)) * project(hidden_states, up)
        total = total + project(inner, down) * share.to(total.dtype)
    return total


def _mixture_of_fused_experts(
    hidden_states: Tensor, table: Tensor, weights: Tensor, w12: list[Tensor], w3: list[Tensor], *options: Any
) -> Tensor:
    permuted_weights = options[0]
    w1, w2 = zip(*(w.chunk(2, dim=0 if permuted_weights else 1) for w in w12), strict=True)
    return _mixture_of_experts(hidden_states, table, weights, list(w1), list(w2), w3, *options)


def register_ops() -> None:
    """Define `torch.ops.hpu.*`."""
    overloads: list[tuple[str, str, Any]] = [
        ("hpu::mixture_of_experts", "Tensor[] w1, Tensor[] w2", _mixture_of_experts),
        ("hpu::mixture_of_experts.fused_weights", "Tensor[] w12", _mixture_of_fused_experts),
    ]
    for name, weights, function in overloads:
        schema = (
            f"(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, {weights}, "
            "Tensor[] w3, bool permuted_weights, str activation, int experts_min, int experts_max) -> Tensor"
        )
        torch.library.define(name, schema)
        torch.library.impl(name, "CompositeImplicitAutograd")(function)
