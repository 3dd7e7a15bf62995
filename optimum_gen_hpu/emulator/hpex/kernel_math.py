"""What Intel's fused kernels compute, in ordinary ops. Each returns a new, contiguous tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from optimum_gen_hpu.emulator.machine.refusals import refusal

# A length becomes a mask. Building it for this many queries at a time keeps it linear in size.
_QUERIES_PER_MASK = 256
_LARGEST_EXPONENT = 40


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    lengths: Tensor | None,
    padding: str,
    dropout_p: float = 0.0,
) -> Tensor:
    if lengths is None:
        return _attend(q, k, v, mask, is_causal, scale, dropout_p).contiguous()
    keys = torch.arange(k.shape[-2], device=q.device)
    lengths = lengths.view(-1, 1, 1, 1)
    is_real = keys >= len(keys) - lengths if padding == "left" else keys < lengths
    positions = torch.arange(q.shape[-2], device=q.device)
    pieces = []
    for start in range(0, max(len(positions), 1), _QUERIES_PER_MASK):
        rows = slice(start, start + _QUERIES_PER_MASK)
        visible = is_real & (keys <= positions[rows, None])  # lengths come only with `is_causal`
        pieces.append(_attend(q[..., rows, :], k, v, visible, False, scale, dropout_p))
    return torch.cat(pieces, dim=-2).contiguous()


def attention_with_statistics(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    p: float,
    scale: float,
    is_causal: bool,
    requires_backward: bool,
    softmax_mode: str,
    valid_seq_len: Tensor | None,
    seq_padding_type: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, each query's largest score, 1 / its sum of exponentials, and a seed."""
    if (
        p
        or is_causal
        or not requires_backward
        or valid_seq_len is not None
        or softmax_mode not in ("none", "fp32")
    ):
        raise refusal(
            "sdpa_recomp_fwd", "only vllm-gaudi's call for slices is emulated, without the fast softmax"
        )
    if softmax_mode == "fp32" and q.dtype != torch.bfloat16:
        raise refusal("sdpa_recomp_fwd", f"softmax_mode 'fp32' needs bfloat16 inputs, not {q.dtype}")
    if any(
        each.dtype != q.dtype or each.dim() != q.dim() for each in (k, v, attention_mask) if each is not None
    ):
        raise refusal("sdpa_recomp_fwd", "its tensors must have one dtype, and one number of dimensions")
    pieces = []
    for start in range(0, q.shape[-2], _QUERIES_PER_MASK):
        rows = slice(start, start + _QUERIES_PER_MASK)
        scores = q[..., rows, :].float() @ k.float().mT * scale
        if attention_mask is not None:
            scores = scores + attention_mask.expand(*q.shape[:-1], -1)[..., rows, :]
        exact = scores.amax(-1, keepdim=True)
        weights = (scores - exact).exp()
        total = weights.sum(-1, keepdim=True)
        # Rounding moves a masked query's largest score by more than an exponent can undo.
        largest = exact.to(statistics_dtype(q, softmax_mode))
        moved = (exact - largest.float()).clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT)
        pieces.append(((weights / total @ v.float()).to(q.dtype), largest, 1 / (total * moved.exp())))
    mixed, largest, inverse_sum = (torch.cat(each, dim=-2) for each in zip(*pieces, strict=True))
    return mixed, largest, inverse_sum, q.new_zeros(1, dtype=torch.int32)


def statistics_dtype(q: Tensor, softmax_mode: str) -> torch.dtype:
    return torch.float32 if softmax_mode == "fp32" else q.dtype


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, dropout: float
) -> Tensor:
    """Arranges the operands so that torch picks its CPU flash kernel, which builds no score matrix."""
    if q.dim() != 4:
        grouped = q.shape[-3] != k.shape[-3]
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
        )
    key_width = q.shape[-1]
    value_width = v.shape[-1]
    if scale is None:
        scale = key_width**-0.5
    q, k, v = (_dense_rows(tensor, len(q), max(key_width, value_width)) for tensor in (q, k, v))
    if mask is not None and mask.dim() < 4:
        mask = mask[(None,) * (4 - mask.dim())]
    result = _attend_in_groups(q, k, v, mask, is_causal, scale, dropout)
    return result[..., :value_width] if value_width < key_width else result


def _dense_rows(tensor: Tensor, batch: int, width: int) -> Tensor:
    """The flash kernel needs one batch size, one head width, and a last axis without gaps."""
    if tensor.shape[-1] < width:
        tensor = F.pad(tensor, (0, width - tensor.shape[-1]))
    if tensor.stride(-1) != 1:
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor if len(tensor) == batch else tensor.expand(batch, -1, -1, -1)


def _attend_in_groups(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool, scale: float, dropout: float
) -> Tensor:
    """Not `enable_gqa`, with which older releases of torch copy the keys and values."""
    batch, heads, queries, width = q.shape
    key_heads = k.shape[1]
    group, remainder = divmod(heads, key_heads)
    if remainder:
        raise RuntimeError(f"FusedSDPA: {heads} query heads cannot share {key_heads} key heads")
    if group == 1:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, scale=scale)
    if not is_causal and (mask is None or mask.shape[1:3] == (1, 1)):
        stacked = q.reshape(batch, key_heads, group * queries, width)
        return F.scaled_dot_product_attention(stacked, k, v, mask, dropout, scale=scale).reshape(q.shape)
    members = []
    for member in range(group):
        own_heads = (slice(None), slice(member, None, group))
        own_mask = mask if mask is None or mask.shape[1] == 1 else mask[own_heads]
        members.append(
            F.scaled_dot_product_attention(q[own_heads], k, v, own_mask, dropout, is_causal, scale=scale)
        )
    return torch.stack(members, dim=2).flatten(1, 2)


def rms_norm(states: Tensor, gamma: Tensor, eps: float) -> Tensor:
    if states.dtype == gamma.dtype == torch.float32 and gamma.shape == states.shape[-1:]:
        # In a decode step, calls cost more than their arithmetic.
        return torch.rms_norm(states, gamma.shape, gamma, eps).contiguous()
    wide = states.float()
    normalized = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)
    dtype = rms_norm_dtype(states, gamma)
    return (gamma.to(dtype) * normalized.to(dtype)).contiguous()


def rms_norm_dtype(states: Tensor, gamma: Tensor) -> torch.dtype:
    return states.dtype if states.dtype == gamma.dtype else torch.float32


def rotate(p: Tensor, cos: Tensor, sin: Tensor, position_ids: Tensor | None, pairwise: bool) -> Tensor:
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    if position_ids is not None:
        cos = _look_up(cos, position_ids)
        sin = _look_up(sin, position_ids)
    p = p.to(dtype)
    if pairwise:
        turned = torch.stack((-p[..., 1::2], p[..., ::2]), dim=-1).flatten(-2)
    else:
        first, second = p.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    # A sum takes the layout of its first term. `p` is mostly a transposed view, whose layout needs a copy.
    return (turned * sin.to(dtype) + p * cos.to(dtype)).contiguous()


def _look_up(table: Tensor, position_ids: Tensor) -> Tensor:
    return F.embedding(position_ids, table.reshape(-1, table.shape[-1])).unsqueeze(1)


def rotate_leading_pairs(p: Tensor, rope_cache: Tensor) -> Tensor:
    pairs = rope_cache.shape[-2]
    table = rope_cache.reshape(p.shape[0], -1, 1, pairs, 2).to(p.dtype)
    cos, sin = table.repeat_interleave(2, dim=-2).unbind(-1)
    rotated = rotate(p[..., : 2 * pairs], cos, sin, None, pairwise=True)
    return torch.cat((rotated, p[..., 2 * pairs :]), dim=-1).contiguous()
