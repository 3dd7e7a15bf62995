"""Intel's fused kernels, as the bridge presents them.

The `apply` methods take positional arguments only, as the bridge's autograd functions do.
"""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from optimum_gen_hpu.emulator.machine.chip import COOKBOOK, Report
from optimum_gen_hpu.emulator.machine.refusals import called_by_optimum_habana, refusal

from . import kernel_math

_NO_WINDOW = (-1, -1)
_IGNORED_ARGUMENTS = Report(
    "FusedSDPA accepts `sinks` and `window_size`, and ignores both",
    "Pass a mask",
    f"{COOKBOOK}, docs/results/platform-findings.md",
)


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
        window_size: tuple[int, int] = _NO_WINDOW,
        sinks: Tensor | None = None,
        /,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if return_dropout_mask:
            raise refusal("FusedSDPA", "return_dropout_mask is not emulated")
        if sinks is not None or tuple(window_size) != _NO_WINDOW:
            _IGNORED_ARGUMENTS.refuse("FusedSDPA")
        if return_attn_probs and any(tensor.requires_grad for tensor in (q, k, v)):
            raise refusal("FusedSDPA", "return_attn_probs needs inputs that require no gradient")
        if is_causal and attn_mask is not None:
            raise refusal("FusedSDPA", "is_causal cannot be combined with a mask")
        if valid_seq_len is not None and not is_causal:
            raise refusal("FusedSDPA", "valid_seq_len needs is_causal=True and no mask")
        grouped = q.shape[-3] != k.shape[-3]
        if grouped and k.shape[-3] > 1 and attn_mask is not None and attn_mask.dim() != 4:
            raise refusal("FusedSDPA", "grouped-query attention needs a 4-D mask")
        _check_softmax_mode(softmax_mode, q)
        options = (attn_mask, is_causal, scale, valid_seq_len, seq_padding_type.lower())
        if dropout_p:
            # The op's backward pass computes the result again, and would drop other values.
            result = kernel_math.attention(q, k, v, *options, dropout_p)
        else:
            result = torch.ops.hpu.fused_sdpa.default(q, k, v, *options)
        if not return_attn_probs:
            return result
        # Attending to the rows of an identity matrix gives the probabilities themselves.
        keys = k.shape[-2]
        identity = torch.eye(keys, dtype=v.dtype, device=v.device).expand(*v.shape[:-1], keys)
        return result, torch.ops.hpu.fused_sdpa.default(q, k, identity, *options)


def _check_softmax_mode(mode: str, q: Tensor) -> None:
    # The bridge ignores case.
    name = mode.lower() if isinstance(mode, str) else None
    if name not in ("none", "fast", "fp32"):
        raise refusal("FusedSDPA", f"softmax_mode must be 'None', 'fast' or 'fp32', not {mode!r}")
    if name == "fp32":
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else q.dtype
        # optimum-habana's Qwen2 asks for this mode in any dtype, and has to stay testable in float32.
        if dtype != torch.bfloat16 and not called_by_optimum_habana():
            raise refusal("FusedSDPA", f"softmax_mode 'fp32' needs bfloat16 inputs, not {dtype}")


class RmsNormBwdMode(enum.Enum):
    DEFAULT = 0
    STATIC_CASE_WIDTH_PARTITIONING = 1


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
        return torch.ops.hpu.fused_rms_norm.default(data_in, gamma, eps)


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
    pairwise = mode is RotaryPosEmbeddingMode.PAIRWISE
    if not pairwise:
        cos = _cut_table(cos, p, offset, position_ids is not None)
        sin = _cut_table(sin, p, offset, position_ids is not None)
    return torch.ops.hpu.fused_rotary.default(p, cos, sin, position_ids, pairwise)


def _cut_table(table: Tensor, p: Tensor, offset: int, by_position: bool) -> Tensor:
    width = p.shape[-1]
    if offset < 0 or (offset and table.shape[-1] < offset + width):
        raise refusal(
            "the rotary kernel",
            f"`offset` counts along the tables' last dimension, not along positions. With {table.shape[-1]} "
            f"columns, an offset of {offset} does not leave the {width} that the input has",
        )
    if table.shape[-1] > width:
        table = table[..., offset : offset + width]
    if not by_position and table.dim() == p.dim() and table.shape[0] > p.shape[0]:
        table = table[: p.shape[0]]
    return table


class RotaryPosEmbeddingHelperV1:
    """Sequence-first input. `offset` skips that many of the tables' columns."""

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
        return torch.ops.hpu.fused_rotary_pairs.default(p, rope_cache[: p.shape[0]])


class CTCLoss:
    @staticmethod
    def apply(*args: Any) -> Tensor:
        # The bridge's arguments are torch's, in the same order.
        return F.ctc_loss(*args)
