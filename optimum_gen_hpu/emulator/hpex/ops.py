"""Registers each of Intel's kernels as one op of `torch.ops.hpu`, so that no mode or tracer sees inside it.

`mixture_of_experts`, `sdpa_recomp_fwd` and the quantized ops have the bridge's names and schemas.
The other kernels are reached through their classes.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.library import Library
from torch.utils import _pytree as pytree

from optimum_gen_hpu.emulator.machine.thread_state import Args, untraced

from . import experts, kernel_math, quantized

_ROUTING = "Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights"
_CHUNKING = "int chunk_size=0, int total_experts=0"
_EXPERT_OPTIONS = f"bool permuted_weights, str activation, int experts_min, int experts_max, *, {_CHUNKING}"
_LOOPS_WHEN_UNCOMPILED = ("mixture_of_experts", "mixture_of_experts.fused_weights")
_Schemas = Iterator[tuple[str, Callable[..., Any]]]
# The tensor overload comes first, or a call through the packet would read a 0-d tensor as a float.
_SCALE_TYPES = {"": "Tensor?", ".scalar": "float", ".scalar_list": "float[]"}
_aten = torch.ops.aten
# Ops that the bridge's autocast narrows, and the CPU's leaves alone.
_NARROWED = (
    *(_aten.mul.Tensor, _aten.mul.Scalar, _aten.mean.default, _aten.mean.dim),
    *(_aten.softmax.int, _aten.log_softmax.int),
)


class _Definition(NamedTuple):
    name: str
    parameters: str
    compute: Callable[..., Tensor]
    # Gives the result's shape and dtype for meta and fake tensors.
    infer: Callable[..., Tensor]
    # Whether autocast narrows the operands, as it does those of matrix products.
    autocasts: bool = False


def _infer_attention(q: Tensor, k: Tensor, v: Tensor, *options: object) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]))


def _infer_rms_norm(states: Tensor, gamma: Tensor, eps: float) -> Tensor:
    return states.new_empty(states.shape, dtype=kernel_math.rms_norm_dtype(states, gamma))


def _like_first(first: Tensor, *others: Any, **options: object) -> Tensor:
    return first.new_empty(first.shape)


_DEFINITIONS = (
    _Definition(
        "fused_sdpa",
        "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, bool is_causal, float? scale, "
        "Tensor? valid_seq_len, str seq_padding_type",
        kernel_math.attention,
        _infer_attention,
        autocasts=True,
    ),
    _Definition(
        "fused_rms_norm", "Tensor data_in, Tensor gamma, float eps", kernel_math.rms_norm, _infer_rms_norm
    ),
    _Definition(
        "fused_rotary",
        "Tensor p, Tensor cos, Tensor sin, Tensor? position_ids, bool pairwise",
        kernel_math.rotate,
        kernel_math.rotate,
    ),
    _Definition(
        "fused_rotary_pairs", "Tensor p, Tensor rope_cache", kernel_math.rotate_leading_pairs, _like_first
    ),
    _Definition(
        "mixture_of_experts",
        f"{_ROUTING}, Tensor[] w1, Tensor[] w2, Tensor[] w3, {_EXPERT_OPTIONS}",
        experts.mixture_of_experts,
        _like_first,
        autocasts=True,
    ),
    _Definition(
        "mixture_of_experts.fused_weights",
        f"{_ROUTING}, Tensor[] w12, Tensor[] w3, {_EXPERT_OPTIONS}",
        experts.mixture_of_fused_experts,
        _like_first,
        autocasts=True,
    ),
    _Definition(
        "mixture_of_experts.bias_fused_weights",
        f"{_ROUTING}, Tensor[] w12, Tensor[] w3, Tensor[] w12_bias, Tensor[] w3_bias, *, "
        f"bool permuted_weights, int experts_min, int experts_max, {_CHUNKING}, float alpha=1.702, "
        "float limit=7.0",
        experts.mixture_of_biased_experts,
        _like_first,
        autocasts=True,
    ),
)


@functools.cache
def register() -> tuple[Library, Library]:
    """The cache keeps the libraries alive. Their ops would go with them."""
    hpu = Library("hpu", "FRAGMENT")
    aten = Library("aten", "IMPL")
    _define_fused(hpu)
    _define_statistics(hpu)
    _define_quantized(hpu)
    for op in _NARROWED:
        aten.impl(op, functools.partial(_narrowed, op), "AutocastCPU")
    # torch picks a kernel by device and not by dtype, so these replace the CPU's for every dtype.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        aten.impl("index_copy_", quantized.index_copy_, "CPU")
        aten.impl("index_copy", quantized.index_copy, "CPU")
    return hpu, aten


def _define_fused(library: Library) -> None:
    for definition in _DEFINITIONS:
        name = definition.name
        library.define(f"{name}({definition.parameters}) -> Tensor")
        packet, _, overload = name.partition(".")
        for key, kernel in (("CPU", definition.compute), ("Meta", definition.infer)):
            if packet == "mixture_of_experts":
                kernel = functools.partial(_within_expert_limits, overload or "default", kernel)
            library.impl(name, kernel, key)
        op = getattr(getattr(torch.ops.hpu, packet), overload or "default")
        backward = functools.partial(_backward, definition.compute)
        torch.library.register_autograd(op, backward, setup_context=_save_operands, lib=library)
        if name in _LOOPS_WHEN_UNCOMPILED:
            for key in ("AutogradCPU", "AutogradMeta"):
                library.impl(name, functools.partial(experts.loop_or_kernel, op), key)
        if definition.autocasts:
            library.impl(name, functools.partial(_autocast, op), "AutocastCPU")


@untraced
def _within_expert_limits(
    overload: str, kernel: Callable[..., Tensor], *operands: Any, **options: Any
) -> Tensor:
    states, _, _, first_weights, *_ = operands
    experts.check_limits(overload, states, len(first_weights), **options)
    return kernel(*operands, **options)


def _autocast(op: OpOverload, *operands: Any, **options: object) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu")

    def narrow(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch._C._DisableAutocast():
        return op(*pytree.tree_map_only(Tensor, narrow, operands), **options)


@untraced
def _narrowed(op: OpOverload, *operands: object, **options: object) -> Tensor:
    def narrow(value: object) -> object:
        if isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(dtype)
        return value

    dtype = torch.get_autocast_dtype("cpu")
    with torch._C._DisableAutocast():
        return op(*map(narrow, operands), **options)


def _save_operands(
    ctx: Any, inputs: Args, output: Tensor, keyword_only_inputs: dict[str, object] | None = None
) -> None:
    ctx.options = keyword_only_inputs or {}
    leaves, ctx.structure = pytree.tree_flatten(inputs)
    ctx.constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))


def _backward(compute: Callable[..., Tensor], ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Compute the result again, this time where autograd can see it."""
    leaves = list(ctx.constants)
    variables = {}
    with torch.enable_grad(), torch._C._DisableAutocast():
        for position, tensor in enumerate(ctx.saved_tensors):
            if tensor is not None:
                # An alias of its own, in case one tensor was passed twice.
                leaves[position] = tensor.view_as(tensor)
                if tensor.requires_grad:
                    variables[position] = leaves[position]
        result = compute(*pytree.tree_unflatten(leaves, ctx.structure), **ctx.options)
    gradients: list[Tensor | None] = [None] * len(leaves)
    if result.requires_grad:
        found = torch.autograd.grad(
            result,
            list(variables.values()),
            gradient,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        for position, value in zip(variables, found, strict=True):
            gradients[position] = value
    # A list of numbers, such as a window, is one operand to autograd. A list of tensors is several.
    by_operand = zip(pytree.tree_unflatten(gradients, ctx.structure), ctx.needs_input_grad, strict=True)
    return tuple(None if needed is False else value for value, needed in by_operand)


def _fp8_schemas() -> _Schemas:
    for overload, kind in _SCALE_TYPES.items():
        default = "" if overload else "=None"
        yield (
            f"cast_to_fp8_v2{overload}(Tensor input, {kind} scale{default}, bool stochastic_rounding=False, "
            "bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None) -> (Tensor, Tensor)",
            quantized.cast_to_fp8,
        )
        yield (
            f"cast_from_fp8{overload}(Tensor input, {kind} scale, ScalarType out_dtype, "
            "int[]? scale_shape=None) -> Tensor",
            quantized.cast_from_fp8,
        )
        yield (
            f"fp8_gemm_v2{overload}(Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, "
            f"ScalarType out_dtype, {kind} A_scale_inv{default}, {kind} B_scale_inv{default}, "
            "Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None) -> Tensor",
            quantized.fp8_gemm,
        )


def _int4_schemas() -> _Schemas:
    for name, signed in (("convert_from_int4", True), ("convert_from_uint4", False)):
        yield (
            f"{name}(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, "
            "Tensor? group_index=None, *, bool disable_fp8_clipping=False) -> Tensor",
            functools.partial(quantized.convert_from_4_bits, signed),
        )


def _expert_schemas() -> _Schemas:
    fused = ("w12", "w3")
    separate = ("w1", "w2", "w3")
    for overload, weights, kernel in (
        ("fp8_fused_weights_dynamic", fused, experts.mixture_of_fused_fp8_experts),
        ("fp8_dynamic", separate, experts.mixture_of_fp8_experts),
    ):
        yield (
            _expert_schema(overload, weights, weights),
            functools.partial(_within_expert_limits, overload, kernel),
        )
    for overload, weights in (("fp8_fused_weights", fused), ("fp8", separate)):
        schema = _expert_schema(overload, weights, ("intermediate_hidden_states", *weights))
        yield schema, functools.partial(experts.refuse_static_fp8, overload)


def _expert_schema(overload: str, weights: tuple[str, ...], scaled: tuple[str, ...]) -> str:
    parameters = [
        _ROUTING,
        *(f"Tensor[] {name}" for name in weights),
        "Tensor d_scale_hidden_states",
        *(f"Tensor[] d_scale_{name}" for name in scaled),
        _EXPERT_OPTIONS,
    ]
    return f"mixture_of_experts.{overload}({', '.join(parameters)}) -> Tensor"


def _define_statistics(library: Library) -> None:
    def infer(q: Tensor, k: Tensor, v: Tensor, *options: object) -> tuple[Tensor, ...]:
        softmax_mode = str(options[5])
        each_query = q.new_empty((*q.shape[:-1], 1), dtype=kernel_math.statistics_dtype(q, softmax_mode))
        seed = q.new_empty(1, dtype=torch.int32)
        return _infer_attention(q, k, v), each_query, torch.empty_like(each_query, dtype=torch.float32), seed

    library.define(
        "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, "
        "bool is_causal, bool requires_backward, str softmax_mode, Tensor? valid_seq_len, "
        "str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    for key, compute in (("CPU", kernel_math.attention_with_statistics), ("Meta", infer)):
        library.impl("sdpa_recomp_fwd", functools.partial(_without_autocast, compute), key)


def _define_quantized(library: Library) -> None:
    for schema, compute in (*_fp8_schemas(), *_int4_schemas(), *_expert_schemas()):
        library.define(schema)
        name = schema.partition("(")[0]
        for key in ("CPU", "Meta"):
            library.impl(name, functools.partial(_without_autocast, compute), key)


@untraced
def _without_autocast(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The operands name every dtype, and the float32 arithmetic inside must stay so."""
    with torch._C._DisableAutocast():
        return compute(*args, **kwargs)
