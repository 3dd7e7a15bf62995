"""Intel's FP8 ops against their formulas. The codes are small integers, which FP8 holds exactly."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.bridge import is_gaudi2
from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.experts import chunk_arguments
from optimum_gen_hpu.runtime.lone_op import run_compiled

from .kernel_probes import routed_experts
from .probe import as_graph, expect, probe, require, upload

_NO_FP8_WEIGHTS = "drop --quantization fp8, and use a checkpoint that is not in FP8"
_NO_FP8_CACHE = 'drop kv_cache_dtype="fp8"'
_NO_FP8 = f"{_NO_FP8_WEIGHTS}; {_NO_FP8_CACHE}"
_E4M3 = torch.float8_e4m3fn
# Relative to the largest expected value.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}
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

    for dtype in _TOLERANCES:
        values = upload(runtime, codes * scales).to(dtype)
        encoded, decoded = as_graph(runtime, body)(values, upload(runtime, scales))
        expect(f"the codes of {dtype}", encoded, codes)
        expect(f"the values in {dtype}", decoded, codes * scales)


@probe("The cast to FP8 rounds to nearest even, and saturates: at 240 on Gaudi 2, else at 448.", _NO_FP8)
def fp8_saturation(runtime: Runtime) -> None:
    limit = 240 if is_gaudi2() else 448
    for dtype in _TOLERANCES:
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

    for dtype, tolerance in _TOLERANCES.items():
        result = as_graph(runtime, body)(upload(runtime, bias).to(dtype))
        expect(str(dtype), result, expected, tolerance * np.abs(expected).max())


@probe("A batched FP8 product takes one scale for B and none for A, and gives float32.", _NO_FP8_CACHE)
def fp8_batched_product(runtime: Runtime) -> None:
    left = _codes(0, 3, 2, _TOKENS, _WIDTH)
    right = _codes(1, 3, 2, _WIDTH, _WIDTH)
    scale = upload(runtime, [0.375])

    def body(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        plain = torch.ops.hpu.fp8_gemm_v2(a, False, b, False, None, torch.float32, None, scale)
        return plain, torch.ops.hpu.fp8_gemm_v2(a, False, b, True, None, torch.float32, None, scale)

    plain, transposed = as_graph(runtime, body)(_upload_codes(runtime, left), _upload_codes(runtime, right))
    require(plain.dtype == torch.float32, f"the result is {plain.dtype}")
    # Rounding to bfloat16 on the way would move the larger of these by 0.5.
    expect("A @ B", plain, left @ right * 0.375, 0.05)
    expect("A @ B transposed", transposed, left @ right.swapaxes(2, 3) * 0.375, 0.05)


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
    expected = routed_experts(states * state_scales, table, shares, real, "silu")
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
    """Prefill runs them so. In eager mode the op is then compiled alone."""
    for fused in (True, False):
        _check_experts(runtime, fused, lambda body: body)
