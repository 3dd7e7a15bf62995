"""Registers the FP8 and 4-bit ops in `torch.ops.hpu`, with the bridge's names and schemas."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import fp8_experts, fp8_ops, int4_ops
from .kernel_ops import EXPERT_OPTIONS, ROUTING, within_expert_limits
from .untraced import untraced

_Definitions = Iterator[tuple[str, Callable[..., Any]]]

# The tensor overload comes first, or a call through the packet would read a 0-d tensor as a float.
_SCALE_TYPES = {"": "Tensor?", ".scalar": "float", ".scalar_list": "float[]"}


def _fp8_definitions() -> _Definitions:
    for overload, kind in _SCALE_TYPES.items():
        default = "" if overload else "=None"
        yield (
            f"cast_to_fp8_v2{overload}(Tensor input, {kind} scale{default}, bool stochastic_rounding=False, "
            "bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
            fp8_ops.cast_to_fp8,
        )
        yield (
            f"cast_from_fp8{overload}(Tensor input, {kind} scale, ScalarType out_dtype, "
            "int[]? scale_shape=None) -> Tensor",
            fp8_ops.cast_from_fp8,
        )
        yield (
            f"fp8_gemm_v2{overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, "
            f"ScalarType out_dtype, {kind} A_scale_inv{default}, {kind} B_scale_inv{default}, "
            "Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
            fp8_ops.fp8_gemm,
        )


def _int4_definitions() -> _Definitions:
    for name, signed in (("convert_from_int4", True), ("convert_from_uint4", False)):
        yield (
            f"{name}(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, "
            "Tensor? group_index=None, *, bool disable_fp8_clipping=False) -> Tensor",
            functools.partial(int4_ops.convert_from_4_bits, signed),
        )


def _expert_definitions() -> _Definitions:
    fused = ("w12", "w3")
    separate = ("w1", "w2", "w3")
    for overload, weights, kernel in (
        ("fp8_fused_weights_dynamic", fused, fp8_experts.mixture_of_fused_fp8_experts),
        ("fp8_dynamic", separate, fp8_experts.mixture_of_fp8_experts),
    ):
        yield (
            _expert_schema(overload, weights, weights),
            functools.partial(within_expert_limits, overload, kernel),
        )
    for overload, weights in (("fp8_fused_weights", fused), ("fp8", separate)):
        schema = _expert_schema(overload, weights, ("intermediate_hidden_states", *weights))
        yield schema, functools.partial(fp8_experts.refuse_static_fp8, overload)


def _expert_schema(overload: str, weights: tuple[str, ...], scaled: tuple[str, ...]) -> str:
    parameters = [
        ROUTING,
        *(f"Tensor[] {name}" for name in weights),
        "Tensor d_scale_hidden_states",
        *(f"Tensor[] d_scale_{name}" for name in scaled),
        EXPERT_OPTIONS,
    ]
    return f"mixture_of_experts.{overload}({', '.join(parameters)}) -> Tensor"


@functools.cache
def register_quantized() -> torch.library.Library:
    """The cache keeps the library alive. Its ops would go with it."""
    library = torch.library.Library("hpu", "FRAGMENT")
    for schema, compute in (*_fp8_definitions(), *_int4_definitions(), *_expert_definitions()):
        library.define(schema)
        name = schema.partition("(")[0]
        for key in ("CPU", "Meta"):
            library.impl(name, functools.partial(_without_autocast, compute), key)
    return library


@untraced
def _without_autocast(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The operands name every dtype, and the float32 arithmetic inside must stay so."""
    with torch._C._DisableAutocast():
        return compute(*args, **kwargs)
