"""Recognizes the forms that cards are reported to get wrong or to fail on, in the mode of each report.

They are faults of the software that both chips share, so they are refused on both.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.chip import COOKBOOK, GAUDI2_SETUP, SINGLE_CARD, VLLM_GAUDI, Report
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.thread_state import thread
from optimum_gen_hpu.emulator.program.ir import OpInfo

from .op_checks import fits_int32

Operands = Mapping[str, Any]  # by their names in the op's schema

_LARGEST_ANGLE = 150_000
_LARGEST_MASK_BYTES = 2**31 - 1
_LARGEST_WORKSPACE_BYTES = 15 * 2**30
# Seven dimensions failed and four worked. vllm-gaudi's paged attention has five in the same recipes.
_MOST_DIMENSIONS_BESIDE_EXPERTS = 5

JOINED_THEN_CAST = Report(
    "in lazy mode, int64 that is joined and then cast to int32 comes out wrong under load",
    "Cast the parts first",
    f"{COOKBOOK}, docs/fixes/gather-logprobs-int32.md",
)
INTEGER_WHERE = Report(
    "compiled code gives wrong results for `where` on integers",
    "Use arithmetic",
    f"{VLLM_GAUDI}, vllm_gaudi/ops/causal_conv1d_pytorch.py",
)
INT64_GATHER = Report(
    "in eager mode, a gather of int64 data does not compile",
    "Gather int32",
    f"{GAUDI2_SETUP}, FINDINGS.md, section 14",
)
WIDE_PRODUCT = Report(
    "in eager mode, an int64 product beyond 32 bits is silently wrong",
    "Compute it on the host",
    f"{GAUDI2_SETUP}, FINDINGS.md, section 14",
)
BOOLEAN_SCATTER = Report(
    "in eager mode, a scatter into booleans does not compile",
    "Scatter numbers, and compare them",
    f"{GAUDI2_SETUP}, FINDINGS.md",
)
LARGE_ANGLE = Report(
    f"sin and cos go wrong for arguments above {_LARGEST_ANGLE:,}",
    "Make tables on the host",
    f"{COOKBOOK}, docs/results/platform-findings.md",
)
SCATTER_REDUCE = Report(
    "in lazy mode, scatter_reduce has no kernel",
    "Use index_reduce_, or a mask",
    f"{COOKBOOK}, docs/ports/inkling-small.md",
)
BROADCAST_MASK = Report(
    "masked_scatter with a broadcast mask fails to compile",
    "Use index_copy",
    f"{COOKBOOK}, docs/fixes/mm-merge-idxcopy.md",
)
UNFOLD = Report(
    "in lazy mode, unfold falls back to the CPU",
    "Use index_select",
    f"{COOKBOOK}, docs/results/embeddinggemma-2.md",
)
CAPTURED_GATHER = Report(
    "an all_gather inside an HPU graph replays stale values",
    "Sum padded parts with all_reduce",
    f"{COOKBOOK}, docs/ports/deepseek-v4-1-flash.md",
)
SUMMED_VIEW = Report(
    "in lazy mode, an all_reduce on a view more than doubles a layer's recipes",
    "Sum the tensor that it views",
    f"{COOKBOOK}, docs/results/platform-findings.md",
)
SLICED_KEYS = Report(
    "in eager mode, FusedSDPA is wrong at some lengths for keys or values that are slices",
    "Make them contiguous",
    f"{SINGLE_CARD}, docs/OPTIMIZATION.md, section 23.2",
)
HUGE_MASK = Report(
    "FusedSDPA returns NaN once one plane of its mask has 2 GiB",
    "Cut the queries into tiles",
    f"{VLLM_GAUDI}, pull request 1749",
)
HUGE_WORKSPACE = Report(
    "masked FusedSDPA keeps 4 bytes for each head, query and key of a recipe, and gave NaN at 15.5 GiB",
    "Cut the queries into tiles, with mark_step between them",
    f"{COOKBOOK}, docs/ports/muse-spark-open.md",
)
DIMENSIONS_BESIDE_EXPERTS = Report(
    f"in lazy mode, a recipe with mixture_of_experts fails to compile at ranks above "
    f"{_MOST_DIMENSIONS_BESIDE_EXPERTS}",
    "Call mark_step between them",
    f"{COOKBOOK}, docs/ports/glm-5-3-flash.md",
)


def check(op: OpOverload, info: OpInfo, operands: Operands, results: list[Tensor]) -> None:
    """Refuse an op that has just run on the device, if it has one of the reported forms."""
    for report, applies in _FORMS.get(info.name, {}).items():
        if applies(operands, results):
            report.refuse(op)
    if device.lazy:
        _add_to_recipe(op, info, results)


def is_large_angle(angles: Tensor) -> bool:
    return not angles.is_meta and bool((angles.abs() > _LARGEST_ANGLE).any())


def _add_to_recipe(op: OpOverload, info: OpInfo, results: list[Tensor]) -> None:
    recipe = thread.recipe
    if info.name in ("cat", "stack") and results[0].dtype == torch.int64:
        recipe.joined.add(results[0].untyped_storage())
    is_experts = info.name == "hpu::mixture_of_experts"
    has_many = any(result.dim() > _MOST_DIMENSIONS_BESIDE_EXPERTS for result in results)
    if (is_experts and recipe.has_many_dimensions) or (has_many and recipe.has_experts):
        DIMENSIONS_BESIDE_EXPERTS.refuse(op)
    recipe.has_experts |= is_experts
    recipe.has_many_dimensions |= has_many


def _casts_joined(operands: Operands, results: list[Tensor]) -> bool:
    return results[0].dtype == torch.int32 and operands["self"].untyped_storage() in thread.recipe.joined


def _selects_integers(_: Operands, results: list[Tensor]) -> bool:
    return thread.in_compiled_graph and not results[0].is_floating_point() and results[0].dtype != torch.bool


def _has_broadcast_mask(operands: Operands, _: list[Tensor]) -> bool:
    return _span(operands["mask"]) < operands["self"].numel()


def _has_sliced_keys(operands: Operands, _: list[Tensor]) -> bool:
    """A transposed tensor is no slice: it has no gaps."""
    return not device.lazy and any(_span(operands[name]) > operands[name].numel() for name in "kv")


def _mask_of(operands: Operands) -> Tensor | None:
    return operands.get("attn_mask", operands.get("attention_mask"))


def _has_huge_mask(operands: Operands, _: list[Tensor]) -> bool:
    mask = _mask_of(operands)
    return mask is not None and mask.shape[-2:].numel() * mask.itemsize > _LARGEST_MASK_BYTES


def _overfills_workspace(operands: Operands, _: list[Tensor]) -> bool:
    if _mask_of(operands) is None:
        return False
    size = 4 * operands["q"].shape[:-1].numel() * operands["k"].shape[-2]
    recipe = thread.recipe
    recipe.workspace = recipe.workspace + size if device.lazy else size
    return recipe.workspace > _LARGEST_WORKSPACE_BYTES


def _sums_view(operands: Operands, _: list[Tensor]) -> bool:
    return thread.recorder is not None and any(tensor._is_view() for tensor in operands["tensors"])


def _span(tensor: Tensor) -> int:
    """How many elements of memory lie from the tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


_GATHERS = ("c10d::allgather", "c10d::_allgather_base", "_c10d_functional::all_gather_into_tensor")
# By the op's name: each report, and whether it applies to these operands and results.
_FORMS: dict[str, dict[Report, Callable[[Operands, list[Tensor]], bool]]] = {
    "_to_copy": {JOINED_THEN_CAST: _casts_joined},
    "where": {INTEGER_WHERE: _selects_integers},
    "masked_fill": {INTEGER_WHERE: _selects_integers},  # torch.compile rewrites it into `where`
    "gather": {INT64_GATHER: lambda _, results: not device.lazy and results[0].dtype == torch.int64},
    "mul": {WIDE_PRODUCT: lambda _, results: not device.lazy and not fits_int32(results[0])},
    "scatter": {BOOLEAN_SCATTER: lambda _, results: not device.lazy and results[0].dtype == torch.bool},
    "sin": {LARGE_ANGLE: lambda operands, _: is_large_angle(operands["self"])},
    "cos": {LARGE_ANGLE: lambda operands, _: is_large_angle(operands["self"])},
    "scatter_reduce": {SCATTER_REDUCE: lambda *_: device.lazy},
    "masked_scatter": {BROADCAST_MASK: _has_broadcast_mask},
    **{
        name: {SLICED_KEYS: _has_sliced_keys, HUGE_MASK: _has_huge_mask, HUGE_WORKSPACE: _overfills_workspace}
        for name in ("hpu::fused_sdpa", "hpu::sdpa_recomp_fwd")
    },
    "c10d::allreduce": {SUMMED_VIEW: _sums_view},
    **{name: {CAPTURED_GATHER: lambda *_: thread.recorder is not None} for name in _GATHERS},
}
