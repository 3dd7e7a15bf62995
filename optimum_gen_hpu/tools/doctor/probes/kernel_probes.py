"""Intel's fused kernels against their formulas, in float32 and bfloat16."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime
from optimum_gen_hpu.runtime.experts import Routing, mixture_of_experts

from .probe import expect, probe, require, upload

_UNFUSED = "generate(attn_softmax_bf16=True, use_flash_attention=False): unfused attention"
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


@probe("FusedSDPA takes grouped-query heads, a scale and an additive mask.", _UNFUSED)
def fused_attention_masked(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, k, v = _states(queries=1)
    visible = np.arange(_LENGTH) < np.array([3, _LENGTH]).reshape(_ROWS, 1, 1, 1)
    for dtype, tolerance in _TOLERANCES.items():
        mask = np.where(visible, 0, torch.finfo(dtype).min)
        result = FusedSDPA.apply(*_upload_as(runtime, dtype, q, k, v, mask), 0.0, False, 0.25)
        expect(str(dtype), result, _attention(q, k, v, visible, 0.25), tolerance)


@probe("FusedSDPA with is_causal hides later keys.", _UNFUSED)
def fused_attention_causal(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, k, v = _states(queries=_LENGTH)
    for dtype, tolerance in _TOLERANCES.items():
        result = FusedSDPA.apply(*_upload_as(runtime, dtype, q, k, v), None, 0.0, True, None)
        expect(str(dtype), result, _attention(q, k, v, np.tri(_LENGTH), _SIZE**-0.5), tolerance)


@probe("FusedSDPA in recompute mode takes grouped heads, and is causal without a mask.", _UNFUSED)
def fused_prefill_causal(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, k, v = _states(queries=_LENGTH)
    for dtype, tolerance in _TOLERANCES.items():
        result = FusedSDPA.apply(*_upload_as(runtime, dtype, q, k, v), None, 0.0, True, 0.25, "None", True)
        expect(str(dtype), result, _attention(q, k, v, np.tri(_LENGTH), 0.25), tolerance)


def _check_chunk(runtime: Runtime, dtype: torch.dtype, softmax_mode: str) -> None:
    """Three queries behind a context whose length differs by row, under a [B, 1, Q, L] mask."""
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, k, v = _states(queries=3)
    positions = np.array([[1, 2, 3], [5, 6, 7]])
    visible = np.arange(_LENGTH) <= positions[:, None, :, None]
    mask = np.where(visible, 0, torch.finfo(dtype).min)
    result = FusedSDPA.apply(*_upload_as(runtime, dtype, q, k, v, mask), 0.0, False, 0.25, softmax_mode, True)
    require(result.dtype == dtype, f"{dtype} inputs gave a {result.dtype} result")
    expect(str(dtype), result, _attention(q, k, v, visible, 0.25), _TOLERANCES[dtype])


@probe("FusedSDPA in recompute mode takes an additive mask with fewer queries than keys.", _UNFUSED)
def fused_prefill_chunk(runtime: Runtime) -> None:
    for dtype in _TOLERANCES:
        _check_chunk(runtime, dtype, "None")


@probe('FusedSDPA takes softmax_mode "fp32" with bfloat16 inputs.', _UNFUSED)
def fused_softmax_fp32(runtime: Runtime) -> None:
    from habana_frameworks.torch.hpex.kernels import FusedSDPA

    q, k, v = _states(queries=_LENGTH)
    tensors = _upload_as(runtime, torch.bfloat16, q, k, v)
    result = FusedSDPA.apply(*tensors, None, 0.0, True, 0.25, "fp32", True)
    expect("causal", result, _attention(q, k, v, np.tri(_LENGTH), 0.25), _TOLERANCES[torch.bfloat16])
    _check_chunk(runtime, torch.bfloat16, "fp32")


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


def routed_experts(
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
        expected = routed_experts(states, table, shares, apart, activation)
        expect(f"{activation} in {dtype}", result, expected, tolerance)
