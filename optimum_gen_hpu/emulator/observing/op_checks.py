"""Which ATen ops run on a Gaudi, in which dtypes, and the rules that each one has to obey.

Names come from the op list, the hand-written registrations and the decompositions of the bridge's 1.19
source. Dtypes come from that list and from Intel's operator tables. One name covers all overloads and
the in-place form.
"""

import os

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.counts import Ledger
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.refusals import called_by_optimum_habana, refusal, user_line
from optimum_gen_hpu.emulator.machine.storage_tags import is_partial
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs, thread
from optimum_gen_hpu.emulator.program.ir import OpInfo

_KERNELS = """
    __ilshift__ __irshift__ __lshift__ __rshift__ _adaptive_avg_pool2d _adaptive_avg_pool3d _add_relu
    _addmm_activation _aminmax _assert_async _cdist_forward _ctc_loss _efficientzerotensor _fused_dropout
    _index_put_impl _local_scalar_dense _log_softmax _logcumsumexp _masked_scale _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _pdist_forward _prelu_kernel
    _scaled_mm _softmax _to_copy _unique _unique2 _upsample_nearest_exact1d _weight_norm_interface abs acos
    acosh add addbmm addcdiv addcmul addmm addmv addr all amax amin aminmax any arange argmax argmin asin
    asinh atan atan2 atanh avg_pool2d avg_pool3d baddbmm bernoulli binary_cross_entropy
    binary_cross_entropy_with_logits bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bmm bucketize cat ceil channel_shuffle cholesky clamp clamp_max clamp_min
    clone constant_pad_nd convolution copy copysign cos cosh count_nonzero cumprod cumsum div dot elu
    embedding embedding_renorm empty empty_strided eq equal erf erfc erfinv exp exp2 expm1 exponential eye
    fill flip floor floor_divide fmax fmin fmod frac frexp gather ge gelu geometric glu grid_sampler_2d
    grid_sampler_3d gt hardshrink hardsigmoid hardswish hardtanh heaviside huber_loss hypot index index_add
    index_copy index_fill index_put index_reduce index_select is_pinned isin isinf isnan isneginf isposinf
    kthvalue le leaky_relu lerp lgamma lift_fresh_copy linalg_cholesky_ex linalg_cross linalg_vector_norm
    linspace log log10 log1p log2 log_normal log_sigmoid_forward logaddexp logaddexp2 logcumsumexp
    logical_and logical_not logical_or logical_xor logit logspace lt masked_fill masked_scatter masked_select
    max max_pool2d_with_indices max_pool3d_with_indices maximum mean median min minimum mish mm mse_loss mul
    multi_margin_loss multilabel_margin_loss_forward multinomial mv nan_to_num nansum native_batch_norm
    native_dropout native_group_norm native_layer_norm ne neg new_zeros nextafter nll_loss2d_forward
    nll_loss_forward nonzero norm normal pixel_shuffle poisson pow prod put random randperm reciprocal
    reflection_pad1d reflection_pad2d reflection_pad3d relu remainder repeat repeat_interleave
    replication_pad1d replication_pad2d replication_pad3d resize roll round rrelu_with_noise rsqrt rsub
    scalar_tensor scatter scatter_add scatter_reduce searchsorted sgn sigmoid sign signbit silu sin sinc sinh
    smooth_l1_loss softplus softshrink sort special_entr special_erfcx special_xlog1py sqrt std std_mean sub
    sum take tan tanh threshold topk trace tril tril_indices triu triu_indices trunc uniform unique_dim
    upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d var var_mean vdot where xlogy zero
"""

_BACKWARD_KERNELS = """
    _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _ctc_loss_backward _log_softmax_backward_data
    _prelu_kernel_backward _softmax_backward_data _weight_norm_interface_backward avg_pool2d_backward
    avg_pool3d_backward binary_cross_entropy_backward convolution_backward elu_backward
    embedding_dense_backward gelu_backward glu_backward hardshrink_backward hardsigmoid_backward
    hardswish_backward hardtanh_backward huber_loss_backward leaky_relu_backward log_sigmoid_backward
    logit_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward mish_backward
    mse_loss_backward native_batch_norm_backward native_dropout_backward native_group_norm_backward
    native_layer_norm_backward nll_loss2d_backward nll_loss_backward select_backward sigmoid_backward
    silu_backward slice_backward smooth_l1_loss_backward softplus_backward softshrink_backward tanh_backward
    threshold_backward
"""

# The bridge, or torch's device-independent code, rewrites these into the kernels above.
_DECOMPOSED = """
    _euclidean_dist _safe_softmax _unsafe_index affine_grid_generator block_diag celu col2im diag_embed
    empty_like empty_permuted full full_like im2col logsumexp mvlgamma new_empty new_empty_strided new_full
    new_ones ones ones_like rand rand_like randint randint_like randn randn_like rot90 select_scatter
    slice_scatter soft_margin_loss special_log_ndtr stack zeros zeros_like allclose _is_all_true _is_any_true
"""

# What a supported op turns into on a CPU only.
_CPU_LOWERINGS = """
    _fused_rms_norm _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward
"""

_FUSED = """
    hpu::fused_rms_norm hpu::fused_rotary hpu::fused_rotary_pairs hpu::fused_sdpa hpu::mixture_of_experts
    hpu::cast_from_fp8 hpu::cast_to_fp8_v2 hpu::convert_from_int4 hpu::convert_from_uint4 hpu::fp8_gemm_v2
    hpu::sdpa_recomp_fwd
"""

_SUPPORTED = frozenset(f"{_KERNELS} {_BACKWARD_KERNELS} {_DECOMPOSED} {_CPU_LOWERINGS} {_FUSED}".split())

_WIDE_FLOATS = {torch.float32, torch.bfloat16}
_FLOATS = _WIDE_FLOATS | {torch.float16}
_FP8 = {torch.float8_e4m3fn, torch.float8_e5m2}
# Lazy mode stores int64 as int32, so the two go together.
_INT = {torch.int32, torch.int64}
# The bridge treats bool as int8.
_BYTE = {torch.int8, torch.bool}

_DEVICE_DTYPES = frozenset(_FLOATS | _FP8 | _INT | _BYTE | {torch.int16, torch.uint8})

_LIMITS = {
    "addmm mm": _FLOATS | _FP8,
    "_addmm_activation _prelu_kernel _softmax _weight_norm_interface addmv bernoulli convolution mean "
    "multinomial native_batch_norm native_layer_norm scatter_add scatter_reduce uniform": _FLOATS,
    "exponential native_group_norm std_mean": _WIDE_FLOATS,
    "cholesky linalg_cholesky_ex": {torch.float32},
    "sort topk": _FLOATS | _INT | {torch.int16},
    "argmax cumsum index_put masked_fill where": _FLOATS | _INT | _BYTE,
    "add": _DEVICE_DTYPES - {torch.uint8},
    "repeat sum": _FLOATS | _FP8 | _INT | _BYTE,
    "logical_or logical_xor": _FLOATS | _BYTE,
    "index_add searchsorted": _FLOATS | _INT,
    "index_reduce masked_select nan_to_num unique_dim": _WIDE_FLOATS | _INT,
    "nonzero": _WIDE_FLOATS | _INT | {torch.bool},
    "_unique _unique2": _INT | {torch.float32},
    "floor_divide": _WIDE_FLOATS | _INT | _BYTE | {torch.uint8},
    "expand": _DEVICE_DTYPES - _FP8,
    "roll": _DEVICE_DTYPES - {torch.float16},
}
_DTYPES = {name: frozenset(dtypes) for names, dtypes in _LIMITS.items() for name in names.split()}

# For these the limit applies to the promoted type. For the others it applies to the first operand.
_PROMOTING = frozenset({"add", "floor_divide", "where", "mean", "sum"})

# The bridge passes these ops' scalars as device tensors, so a new value compiles nothing.
SCALARS_AS_TENSORS = frozenset(
    {"add", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_xor"}
)


_INT32 = torch.iinfo(torch.int32)
_LONGEST_STABLE_SORT = 37
_FALLBACK = "falls back to the CPU on a Gaudi, which is slow, and an error inside a graph"
HOST_READS = {"_local_scalar_dense", "equal", "allclose"}
_DYNAMIC_SHAPES = {"nonzero", "masked_select", "_unique", "_unique2", "unique_dim", "bincount"}

BEYOND_INT32 = "an int64 value does not fit in 32 bits, and lazy mode computes int64 as int32"


def _tolerating() -> Ledger | None:
    """Where to note what a card would get through. Only an unchanged script, outside capture, may go on."""
    return device.tolerant_ledger if thread.recorder is None else None


def _fall_back(what: object, why: str) -> None:
    ledger = _tolerating()
    if ledger is None or os.environ.get("PT_HPU_PLACE_ON_CPU") == "none":
        raise refusal(what, f"{why} {_FALLBACK}")
    device.count_fallback(str(what))
    ledger.note("fallbacks", f"{user_line()} ({what})")


def _narrow_float64(what: object) -> None:
    ledger = _tolerating()
    if ledger is None:
        raise refusal(what, "a Gaudi has no float64 and silently computes it as float32")
    ledger.note("float64", user_line())


def has_kernel(op: OpOverload, info: OpInfo) -> bool:
    # The bridge's compile back end hands functional collectives to hccl.
    return info.name in _SUPPORTED or info.collective or op.namespace == "_c10d_functional"


def check_supported(op: OpOverload, info: OpInfo, arguments: Kwargs) -> None:
    if not has_kernel(op, info):
        _fall_back(op, "this op has no known HPU kernel. Such an op")
    if info.name == "sort" and arguments.get("stable"):
        _check_stable_sort(op, arguments["self"], arguments.get("dim", -1))
    if info.name == "unique_dim" and arguments.get("sorted", True):
        _fall_back(op, "sorted=True")
    if info.name == "index_put" and any(map(_has_negative, arguments["indices"])):
        raise refusal(op, "the bridge does not wrap negative values in index tensors")
    if info.name == "scatter_add" and "self" in info.written and device.lazy:
        _check_in_place_scatter_add(op)


def _check_in_place_scatter_add(op: OpOverload) -> None:
    # A card raises nothing, in a graph or outside one, so an unchanged script goes on in both.
    ledger = device.tolerant_ledger
    if ledger is None:
        raise refusal(
            op,
            "in lazy mode this op takes a kernel that is sometimes wrong. Use the out-of-place scatter_add",
        )
    ledger.note("unreliable", f"{user_line()} ({op})")


def _check_stable_sort(op: OpOverload, values: torch.Tensor, dim: int) -> None:
    if values.dim() and (dim % values.dim() == 0 or values.shape[dim] > _LONGEST_STABLE_SORT):
        _fall_back(op, f"a stable sort of dim 0, or of over {_LONGEST_STABLE_SORT} values,")


def _has_negative(index: torch.Tensor | None) -> bool:
    return index is not None and not index.is_meta and bool((index < 0).any())


def check_storable(what: object, tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype == torch.float64:
            _narrow_float64(what)
        elif tensor.dtype not in _DEVICE_DTYPES:
            _fall_back(what, str(tensor.dtype))
        if device.lazy and not fits_int32(tensor):
            raise refusal(what, BEYOND_INT32)


def check_dtype(
    op: OpOverload, info: OpInfo, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> None:
    allowed = _DTYPES.get(info.name)
    if allowed is None:
        return
    deciding = outputs if info.name in _PROMOTING else inputs
    dtype = deciding[0].dtype
    if dtype in _DEVICE_DTYPES and dtype not in allowed:
        _fall_back(op, f"in {dtype} this op")


def check_scalars(op: OpOverload, args: Args, inputs: list[torch.Tensor]) -> None:
    """Catch a wide constant whose result is narrow, as in `x % 2**32`."""
    wide = any(type(arg) is int and not _INT32.min <= arg <= _INT32.max for arg in args)
    if wide and device.lazy and inputs and inputs[0].dtype == torch.int64:
        raise refusal(op, BEYOND_INT32)


def fits_int32(tensor: torch.Tensor) -> bool:
    if tensor.dtype != torch.int64 or tensor.is_meta or not tensor.numel():
        return True
    low, high = torch.aminmax(tensor)
    return _INT32.min <= int(low) and int(high) <= _INT32.max


def has_dynamic_shape(info: OpInfo, arguments: Kwargs) -> bool:
    """Whether the host has to read device data to learn a size."""
    if info.name == "repeat_interleave":
        return arguments.get("output_size") is None
    if info.name == "index" or (info.name == "index_put" and arguments["values"].numel() != 1):
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in arguments["indices"])
    return info.name in _DYNAMIC_SHAPES


def check_capturable(op: OpOverload, info: OpInfo, arguments: Kwargs) -> None:
    if info.name == "resize" or has_dynamic_shape(info, arguments):
        raise refusal(op, "a data-dependent shape cannot be captured; a graph's shapes are fixed")


def check_view_writes(op: OpOverload, written: list[torch.Tensor]) -> None:
    recorder = thread.recorder
    if recorder is None or not any(is_partial(t) and not recorder.is_temporary(t) for t in written):
        return
    # optimum-habana's models do this in places, and its CI runs them on cards.
    if not called_by_optimum_habana():
        raise refusal(
            op,
            "HPU graphs do not support an in-place write through a view of a tensor that outlives the "
            "graph. Write to the whole tensor, with index_copy_ for example",
        )
