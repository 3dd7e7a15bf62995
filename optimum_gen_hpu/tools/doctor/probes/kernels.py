"""Intel's fused kernels and its FP8 and 4-bit ops, against their formulas."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.bridge import is_gaudi2
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.experts import Routing, chunk_arguments, mixture_of_experts
from optimum_gen_hpu.runtime.kernels import attention_with_statistics
from optimum_gen_hpu.runtime.lone_op import run_compiled

from .probe import as_graph, expect, probe, require, upload

_UNFUSED = "generate(attn_softmax_bf16=True, use_flash_attention=False): unfused attention"
_UNFUSED_TILES = "none needed: a model whose tiles differ in the op gets slower, plain ops for them"
_NO_FUSED_NORM = "generate(use_fused_rms_norm=False) with transformers' model classes"
_NO_FUSED_ROPE = "generate(use_fused_rope=False) with transformers' model classes"
_STATIC_EXPERTS = "none needed: a model whose experts differ in the op gets a slower static form"
_TOLERANCES = {torch.float32: 5e-3, torch.bfloat16: 5e-2}
_ROWS = 2
_HEADS = 4
_KEY_HEADS = 2
_LENGTH = 8
_SIZE = 64


def _random(seed: int, *shape: int) -> np.ndarray:
    """Multiples of 1/32 in [-1, 1], which bfloat16 holds exactly."""
    return np.random.default_rng(seed).integers(-32, 33, shape) / 32


def _upload_as(runtime: Runtime, dtype: torch.dtype, *arrays: np.ndarray) -> list[Tensor]:
    return [upload(runtime, array).to(dtype) for array in arrays]


def _attention(q: np.ndarray, k: np.ndarray, v: np.ndarray, visible: np.ndarray, scale: float) -> np.ndarray:
    k, v = (np.repeat(states, _HEADS // _KEY_HEADS, axis=1) for states in (k, v))
    weights = np.exp(q @ k.swapaxes(2, 3) * scale) * visible
    return weights / weights.sum(3, keepdims=True) @ v


def _states(queries: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    keys, values = (_random(seed, _ROWS, _KEY_HEADS, _LENGTH, _SIZE) for seed in (1, 2))
    return _random(0, _ROWS, _HEADS, queries, _SIZE), keys, values


def _fused_sdpa(*arguments: object) -> Tensor:
    """Each kernel is imported where it is used, so that a missing one fails only its own probes."""
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    return FusedSDPA.apply(*arguments)


@probe("FusedSDPA takes grouped-query heads, a scale and an additive mask.", _UNFUSED)
def fused_attention_masked(runtime: Runtime) -> None:
    q, k, v = _states(queries=1)
    visible = np.arange(_LENGTH) < np.array([3, _LENGTH]).reshape(_ROWS, 1, 1, 1)
    for dtype, tolerance in _TOLERANCES.items():
        mask = np.where(visible, 0, torch.finfo(dtype).min)
        result = _fused_sdpa(*_upload_as(runtime, dtype, q, k, v, mask), 0.0, False, 0.25)
        expect(str(dtype), result, _attention(q, k, v, visible, 0.25), tolerance)


@probe("FusedSDPA with is_causal hides later keys.", _UNFUSED)
def fused_attention_causal(runtime: Runtime) -> None:
    q, k, v = _states(queries=_LENGTH)
    for dtype, tolerance in _TOLERANCES.items():
        result = _fused_sdpa(*_upload_as(runtime, dtype, q, k, v), None, 0.0, True, None)
        expect(str(dtype), result, _attention(q, k, v, np.tri(_LENGTH), _SIZE**-0.5), tolerance)


@probe("FusedSDPA in recompute mode takes grouped heads, and is causal without a mask.", _UNFUSED)
def fused_prefill_causal(runtime: Runtime) -> None:
    q, k, v = _states(queries=_LENGTH)
    for dtype, tolerance in _TOLERANCES.items():
        result = _fused_sdpa(*_upload_as(runtime, dtype, q, k, v), None, 0.0, True, 0.25, "None", True)
        expect(str(dtype), result, _attention(q, k, v, np.tri(_LENGTH), 0.25), tolerance)


def _check_chunk(runtime: Runtime, dtype: torch.dtype, softmax_mode: str) -> None:
    """Three queries behind a context whose length differs by row, under a [B, 1, Q, L] mask."""
    q, k, v = _states(queries=3)
    positions = np.array([[1, 2, 3], [5, 6, 7]])
    visible = np.arange(_LENGTH) <= positions[:, None, :, None]
    mask = np.where(visible, 0, torch.finfo(dtype).min)
    result = _fused_sdpa(*_upload_as(runtime, dtype, q, k, v, mask), 0.0, False, 0.25, softmax_mode, True)
    require(result.dtype == dtype, f"{dtype} inputs gave a {result.dtype} result")
    expect(str(dtype), result, _attention(q, k, v, visible, 0.25), _TOLERANCES[dtype])


@probe("FusedSDPA in recompute mode takes an additive mask with fewer queries than keys.", _UNFUSED)
def fused_prefill_chunk(runtime: Runtime) -> None:
    for dtype in _TOLERANCES:
        _check_chunk(runtime, dtype, "None")


@probe('FusedSDPA takes softmax_mode "fp32" with bfloat16 inputs.', _UNFUSED)
def fused_softmax_fp32(runtime: Runtime) -> None:
    q, k, v = _states(queries=_LENGTH)
    tensors = _upload_as(runtime, torch.bfloat16, q, k, v)
    result = _fused_sdpa(*tensors, None, 0.0, True, 0.25, "fp32", True)
    expect("causal", result, _attention(q, k, v, np.tri(_LENGTH), 0.25), _TOLERANCES[torch.bfloat16])
    _check_chunk(runtime, torch.bfloat16, "fp32")


@probe("sdpa_recomp_fwd also gives each query's largest score, and 1 / its softmax sum.", _UNFUSED_TILES)
def fused_attention_statistics(runtime: Runtime) -> None:
    q, k, v = _states(queries=3)
    scores = q @ np.repeat(k, _HEADS // _KEY_HEADS, axis=1).swapaxes(2, 3) * 0.25
    ragged = np.arange(_LENGTH) < np.array([3, _LENGTH]).reshape(_ROWS, 1, 1, 1)
    cases = itertools.product(_TOLERANCES.items(), (ragged, ragged | True), (False, True))
    for (dtype, tolerance), visible, is_wide in cases:
        tensors = _upload_as(runtime, dtype, q, k, v, np.where(visible, 0, torch.finfo(dtype).min))
        mask = None if visible.all() else tensors[3]
        mixed, largest, total = attention_with_statistics(
            tensors[0], tensors[1], tensors[2], mask, 0.25, is_wide
        )
        expect(f"the result in {dtype}", mixed, _attention(q, k, v, visible, 0.25), tolerance)
        expected = np.log((np.exp(scores) * visible).sum(3, keepdims=True))
        expect(f"the sums' logarithms in {dtype}", largest + total.log(), expected, tolerance)


@probe("FusedRMSNorm divides by the root mean square and multiplies by the weight.", _NO_FUSED_NORM)
def fused_rms_norm(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    states = _random(0, _ROWS, _LENGTH, _SIZE)
    weight = _random(1, _SIZE)
    epsilon = 0.125
    expected = weight * states / np.sqrt((states**2).mean(2, keepdims=True) + epsilon)
    for dtype, tolerance in _TOLERANCES.items():
        result = FusedRMSNorm.apply(*_upload_as(runtime, dtype, states, weight), epsilon)
        expect(str(dtype), result, expected, tolerance)


@probe("The fused rotary embedding rotates halves, at each row's own positions.", _NO_FUSED_ROPE)
def fused_rotary(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingHelperV2

    states = _random(0, _ROWS, _HEADS, 2, _SIZE)
    positions = np.array([[0, 1], [5, 6]])
    cos, sin = (np.tile(_random(seed, 1, 1, _LENGTH, _SIZE // 2), 2) for seed in (1, 2))
    first, second = np.split(states, 2, axis=3)
    turned = np.concatenate([-second, first], axis=3)
    expected = states * cos[0, 0, positions][:, None] + turned * sin[0, 0, positions][:, None]
    for dtype, tolerance in _TOLERANCES.items():
        tensors = _upload_as(runtime, dtype, states, cos, sin)
        result = RotaryPosEmbeddingHelperV2.apply(*tensors, upload(runtime, positions, np.int64))
        expect(str(dtype), result, expected, tolerance)


def _routed_experts(
    states: np.ndarray, table: np.ndarray, shares: np.ndarray, weights: Sequence[np.ndarray], activation: str
) -> np.ndarray:
    """`weights` are the gates, ups and downs, as [experts, out, in]."""
    gate, up = (np.einsum("th,tkih->tki", states, stack[table]) for stack in weights[:2])
    # SiLU and the tanh form of GELU are both x times a sigmoid.
    slope = gate if activation == "silu" else (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    inner = gate * (1 + np.tanh(slope / 2)) / 2 * up
    return np.einsum("tk,tki,tkhi->th", shares, inner, weights[2][table])


@probe("mixture_of_experts weights each token's experts, with gate and up joined or apart.", _STATIC_EXPERTS)
def fused_experts(runtime: Runtime) -> None:
    """The overload with biases is left out, since it can hang a card."""
    states, shares = _random(0, 4, _SIZE), np.abs(_random(1, 4, 2))
    table = np.array([[0, 1], [2, 0], [1, 2], [2, 1]])
    apart = [_random(seed, 3, _SIZE, _SIZE) / 4 for seed in (2, 3, 4)]
    joined = [np.concatenate(apart[:2], axis=1), apart[2]]
    layouts = ((apart, "silu"), (joined, "gelu"))
    for (dtype, tolerance), (stacks, activation) in itertools.product(_TOLERANCES.items(), layouts):
        tokens, weights, *on_device = _upload_as(runtime, dtype, states, shares, *stacks)
        routing = Routing(tokens, upload(runtime, table, np.int64), weights)
        result = mixture_of_experts(routing, [stack.unbind() for stack in on_device], True, activation)
        expected = _routed_experts(states, table, shares, apart, activation)
        expect(f"{activation} in {dtype}", result, expected, tolerance)


# FP8. The codes are small integers, which FP8 holds exactly.

_NO_FP8_WEIGHTS = "drop --quantization fp8, and use a checkpoint that is not in FP8"
_NO_FP8_CACHE = 'drop kv_cache_dtype="fp8"'
_NO_FP8 = f"{_NO_FP8_WEIGHTS}; {_NO_FP8_CACHE}"
_E4M3 = torch.float8_e4m3fn
# Relative to the largest expected value.
_FP8_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
_EXPERT_TOLERANCE = 0.1  # the op rounds its intermediate values to FP8, and the formula does not
_TOKENS = 4
_WIDTH = 64
_CHANNELS = 32
_EXPERTS = 3


def _codes(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(-8, 9, shape)


def _scales(seed: int, *shape: int) -> np.ndarray:
    """From 1/64 to 1/8. Most are not powers of two, and bfloat16 holds them all."""
    return np.random.default_rng(seed).integers(2, 17, shape) / 128


def _upload_codes(runtime: Runtime, codes: np.ndarray) -> Tensor:
    return upload(runtime, codes).to(_E4M3)


def _encode(values: Tensor, scale: Tensor | None) -> Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, scale, False, False, _E4M3)[0]


@probe("The casts to and from FP8 both multiply by their scale, which may differ by row.", _NO_FP8)
def fp8_casts(runtime: Runtime) -> None:
    codes = _codes(0, _TOKENS, _WIDTH)
    scales = np.array([[0.25], [0.5], [2], [8]])

    def body(values: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        encoded = _encode(values, scale.reciprocal())
        return encoded.float(), torch.ops.hpu.cast_from_fp8(encoded, scale, values.dtype)

    for dtype in _FP8_TOLERANCES:
        values = upload(runtime, codes * scales).to(dtype)
        encoded, decoded = as_graph(runtime, body)(values, upload(runtime, scales))
        expect(f"the codes of {dtype}", encoded, codes)
        expect(f"the values in {dtype}", decoded, codes * scales)


@probe("The cast to FP8 rounds to nearest even, and saturates: at 240 on Gaudi 2, else at 448.", _NO_FP8)
def fp8_saturation(runtime: Runtime) -> None:
    limit = 240 if is_gaudi2() else 448
    for dtype in _FP8_TOLERANCES:
        step = as_graph(runtime, lambda values: _encode(values, None).float())
        result = step(upload(runtime, [17, 19, 21.5, 240, 320, 1000, -1000]).to(dtype))
        expect(str(dtype), result, [16, 20, 22, 240, min(320, limit), limit, -limit])


@probe("The FP8 product takes a scale per token and one per channel, then adds a bias.", _NO_FP8_WEIGHTS)
def fp8_linear(runtime: Runtime) -> None:
    inputs = _codes(0, _TOKENS, _WIDTH)
    weight = _codes(1, _CHANNELS, _WIDTH)
    token_scales = _scales(2, _TOKENS, 1)
    channel_scales = _scales(3, _CHANNELS)
    bias = _codes(4, _CHANNELS) / 8
    expected = (inputs * token_scales) @ (weight.T * channel_scales) + bias
    codes = [_upload_codes(runtime, array) for array in (inputs, weight)]
    scales = [upload(runtime, array) for array in (token_scales, channel_scales)]

    def body(addend: Tensor) -> Tensor:
        return torch.ops.hpu.fp8_gemm_v2(codes[0], False, codes[1], True, None, addend.dtype, *scales, addend)

    for dtype, tolerance in _FP8_TOLERANCES.items():
        result = as_graph(runtime, body)(upload(runtime, bias).to(dtype))
        expect(str(dtype), result, expected, tolerance * np.abs(expected).max())


@probe(
    "A batched FP8 product takes one scale for B and none for A, and gives float32 or bfloat16.",
    _NO_FP8_CACHE,
)
def fp8_batched_product(runtime: Runtime) -> None:
    left = _codes(0, 3, 2, _TOKENS, _WIDTH)
    right = _codes(1, 3, 2, _WIDTH, _WIDTH)
    scale = upload(runtime, [0.375])

    def body(a: Tensor, b: Tensor) -> list[Tensor]:
        forms = (False, torch.float32), (True, torch.float32), (False, torch.bfloat16)
        return [
            torch.ops.hpu.fp8_gemm_v2(a, False, b, flag, None, dtype, None, scale) for flag, dtype in forms
        ]

    plain, transposed, narrow = as_graph(runtime, body)(
        _upload_codes(runtime, left), _upload_codes(runtime, right)
    )
    require(plain.dtype == torch.float32, f"the result is {plain.dtype}")
    # Rounding to bfloat16 on the way would move the larger of these by 0.5.
    expect("A @ B", plain, left @ right * 0.375, 0.05)
    expect("A @ B transposed", transposed, left @ right.swapaxes(2, 3) * 0.375, 0.05)
    expect("A @ B in bfloat16", narrow, left @ right * 0.375, 2**-7 * np.abs(left @ right * 0.375).max())


@probe("In one graph, blocks gathered from an FP8 pool show what index_copy_ just wrote.", _NO_FP8_CACHE)
def fp8_pool(runtime: Runtime) -> None:
    blocks = 4
    block_size = 3
    table = [3, 1, 3]
    flat = torch.zeros(blocks * block_size, _WIDTH, dtype=_E4M3, device=runtime.device)
    block_ids = upload(runtime, table, np.int64)

    def body(cells: Tensor, values: Tensor) -> Tensor:
        flat.index_copy_(0, cells, _encode(values, None))
        return flat.view(blocks, block_size, _WIDTH).index_select(0, block_ids).float()

    step = as_graph(runtime, body)
    expected = np.zeros((blocks, block_size, _WIDTH))
    for offset in range(block_size):
        values = _codes(offset, 2, _WIDTH)
        expected[[1, 3], offset] = values
        cells = upload(runtime, [block_size + offset, 3 * block_size + offset], np.int64)
        expect(f"the blocks at step {offset + 1}", step(cells, upload(runtime, values)), expected[table])


def _check_experts(runtime: Runtime, fused: bool, wrap: Callable[..., Callable[..., Tensor]]) -> None:
    states = _codes(0, _TOKENS, _WIDTH)
    state_scales = _scales(1, _TOKENS, 1)
    table = np.array([[0, 1], [2, 0], [1, 2], [2, 1]])
    shares = np.array([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875], [1, 0]])
    # Gate, up and down, as [experts, out, in], and their scales, as [experts, out].
    weights = [_codes(seed, _EXPERTS, _WIDTH, _WIDTH) for seed in (2, 3, 4)]
    scales = [_scales(seed, _EXPERTS, _WIDTH) for seed in (5, 6, 7)]
    real = [weight * scale[..., None] for weight, scale in zip(weights, scales, strict=True)]
    expected = _routed_experts(states * state_scales, table, shares, real, "silu")
    if fused:
        weights = [np.concatenate(weights[:2], axis=1), weights[2]]
        scales = [np.concatenate(scales[:2], axis=1), scales[2]]
    routing = (upload(runtime, table, np.int64), upload(runtime, shares).to(torch.bfloat16))
    weight_lists = [[_upload_codes(runtime, matrix) for matrix in stack] for stack in weights]
    scale_lists = [[upload(runtime, row) for row in stack] for stack in scales]
    overload = "fp8_fused_weights_dynamic" if fused else "fp8_dynamic"
    op = getattr(torch.ops.hpu.mixture_of_experts, overload)
    chunking = chunk_arguments(overload, _EXPERTS)

    def body(codes: Tensor, scale: Tensor) -> Tensor:
        operands = (codes, *routing, *weight_lists, scale, *scale_lists)
        return run_compiled(op, *operands, True, "silu", 0, _EXPERTS - 1, **chunking)

    result = wrap(body)(_upload_codes(runtime, states), upload(runtime, state_scales))
    require(result.dtype == torch.bfloat16, f"the result is {result.dtype}")
    for token, row in enumerate(expected):
        expect(f"token {token}", result[token], row, _EXPERT_TOLERANCE * np.abs(row).max())


@probe("FP8 experts with gate and up joined take per-token and per-channel scales.", _NO_FP8_WEIGHTS)
def fp8_experts_fused(runtime: Runtime) -> None:
    _check_experts(runtime, True, functools.partial(as_graph, runtime))


@probe("FP8 experts with gate and up apart take per-token and per-channel scales.", _NO_FP8_WEIGHTS)
def fp8_experts_separate(runtime: Runtime) -> None:
    _check_experts(runtime, False, functools.partial(as_graph, runtime))


@probe("FP8 experts give the same outside a graph.", _NO_FP8_WEIGHTS)
def fp8_experts_ungraphed(runtime: Runtime) -> None:
    """Prefill runs the experts outside a graph. In eager mode the op is then compiled alone."""
    for fused in (True, False):
        _check_experts(runtime, fused, lambda body: body)


# 4-bit weights are (value - zero point) x scale, which is exact here.

_NO_4_BIT = "use a checkpoint that is not in 4 bits"
_NO_ACTIVATION_ORDER = "use a 4-bit checkpoint without activation ordering (desc_act), or one not in 4 bits"
_INT4_ROWS = 128
_COLUMNS = 64
_GROUPS = 4


def _pack(nibbles: np.ndarray) -> np.ndarray:
    """[rows, columns / 8], lowest nibble first."""
    words = (nibbles.reshape(len(nibbles), -1, 8) % 16) << np.arange(0, 32, 4)
    return words.sum(axis=2).astype(np.uint32).view(np.int32)


def _check_int4(
    runtime: Runtime, op: Callable[..., Tensor], lowest: int, dtype: torch.dtype, groups: np.ndarray | None
) -> None:
    random = np.random.default_rng(0)
    values = random.integers(lowest, lowest + 16, (_INT4_ROWS, _COLUMNS))
    zeros = random.integers(lowest, lowest + 16, (_GROUPS, _COLUMNS))
    scales = random.integers(1, 9, (_GROUPS, _COLUMNS)) / 16
    packed = upload(runtime, _pack(values), np.int32)
    packed_zeros = upload(runtime, _pack(zeros), np.int32)
    # Older releases have no fifth parameter.
    index = [] if groups is None else [upload(runtime, groups, np.int32)]
    step = as_graph(runtime, lambda scale: op(packed, scale, packed_zeros, dtype, *index))
    if groups is None:
        groups = np.arange(_INT4_ROWS) // (_INT4_ROWS // _GROUPS)
    expect(str(dtype), step(upload(runtime, scales).to(dtype)), (values - zeros[groups]) * scales[groups])


@probe("convert_from_uint4 subtracts packed zero points by group, and may go below zero.", _NO_4_BIT)
def int4_unsigned(runtime: Runtime) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        _check_int4(runtime, torch.ops.hpu.convert_from_uint4, 0, dtype, None)


@probe("convert_from_int4 reads values and packed zero points as -8 to 7.", _NO_4_BIT)
def int4_signed(runtime: Runtime) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        _check_int4(runtime, torch.ops.hpu.convert_from_int4, -8, dtype, None)


@probe("convert_from_uint4 takes each row's group from group_index, in any order.", _NO_ACTIVATION_ORDER)
def int4_group_index(runtime: Runtime) -> None:
    # The groups differ in size, as in one rank's share of the rows.
    groups = np.random.default_rng(1).integers(0, _GROUPS, _INT4_ROWS)
    _check_int4(runtime, torch.ops.hpu.convert_from_uint4, 0, torch.bfloat16, groups)
