"""Prices an op that has just run, or a recorded program, as a card would run it: in FLOPs and in bytes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from optimum_gen_hpu.emulator.machine.counts import Cost, Meter
from optimum_gen_hpu.emulator.machine.emulated_device import device
from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in
from optimum_gen_hpu.emulator.machine.thread_state import Args, Kwargs

from .ir import Buffer, Layout, OpInfo, Program, Ref, decompose, describe, flatten

aten = torch.ops.aten
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default

# An op's arguments by name, in the schema's order, with a `Layout` in place of each tensor.
Operands = dict[str, Any]

# For each product, the position of its left factor. The right one comes next.
_LEFT_FACTOR = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_scaled_mm"), 0),
    **dict.fromkeys(("addmm", "addbmm", "baddbmm", "addmv", "_addmm_activation"), 1),
}
GATHERS = {"embedding", "gather", "index", "index_select", "take", "_unsafe_index"}
ATTENTIONS = {"hpu::fused_sdpa", "hpu::sdpa_recomp_fwd"}
# These replace their target without reading it.
_OVERWRITES = {"copy", "fill", "zero", "bernoulli", "exponential", "geometric", "normal", "random", "uniform"}
# Written parameters that are read too, unlike `out`. The second is that of a collective such as `all_reduce`.
_UPDATED = {"self", "tensors"}
EXPERT_WEIGHTS = {"w1", "w2", "w12", "w3"}
_EXPERT_BIASES = {"w12_bias", "w3_bias"}
_EXPERT_SCALES = {f"d_scale_{name}" for name in EXPERT_WEIGHTS}
_ACCUMULATING_SCATTERS = {"index_add", "index_reduce", "scatter_add", "scatter_reduce"}


def ops_on_card(op: OpOverload, args: Sequence[Any], kwargs: Kwargs) -> int:
    """How many ops of a recipe this one stands for."""
    return _price(op, args, kwargs, [], 0).ops if op is _CPU_ATTENTION else 1


def storages_of(tensors: list[torch.Tensor]) -> set[torch.UntypedStorage]:
    # An empty `out=` tensor gets its memory from the op, so it is left out.
    storages = (tensor.untyped_storage() for tensor in tensors)
    return {storage for storage in storages if storage.nbytes()}


def charge(
    meters: Sequence[Meter],
    op: OpOverload,
    args: Sequence[Any],
    kwargs: Kwargs,
    results: list[torch.Tensor],
    created: set[torch.UntypedStorage],
) -> None:
    """Add an op that has just run, and the device memory that it created, to each meter."""
    cost = _price(op, args, kwargs, results, sum(storage.nbytes() for storage in created))
    for meter in meters:
        meter.add(cost)
        for storage in created:
            meter.track(storage)


def price_program(program: Program) -> Cost:
    """One replay, in which each buffer lives from the op that makes it to the last op that uses it."""
    meter = Meter()
    alive: dict[Buffer, int] = {}
    alive_bytes = 0
    for op, dead in zip(program.ops, program.deaths(), strict=True):
        created = {buffer: buffer.layout.storage_bytes for buffer in op.results if buffer}
        created_bytes = sum(created.values())
        cost = _price(op.target, op.args, op.kwargs, list(created), created_bytes)
        meter.add(cost._replace(peak_bytes=alive_bytes + cost.peak_bytes))
        alive |= created
        alive_bytes += created_bytes - sum(alive.pop(buffer, 0) for buffer in dead)
    return _total(meter)


def _total(meter: Meter) -> Cost:
    work = meter.work
    return Cost(
        work.ops,
        work.matrix_flops,
        work.bytes_moved,
        work.peak_temporaries,
        work.collectives,
        work.collective_bytes,
    )


def _price(
    op: OpOverload, args: Sequence[Any], kwargs: Kwargs, results: list[Any], created_bytes: int
) -> Cost:
    info = describe(op)
    if info.allocates_only or info.name == "_c10d_functional::wait_tensor":
        return Cost(0, 0, 0, created_bytes)
    operands = {name: _as_layouts(value) for name, value in info.bind(tuple(args), kwargs).items()}
    if op is _CPU_ATTENTION:
        tensors = [operands.get(name) for name in ("query", "key", "value", "attn_mask")]
        return _price_unfused_attention(*tensors, operands.get("is_causal", False))
    layouts = _as_layouts(results)
    reads, written = traffic(info, operands, layouts)
    cost = Cost(1, matrix_flops(info, operands, layouts), sum(reads.values()) + written, created_bytes)
    if info.collective:
        return cost._replace(collectives=1, collective_bytes=collective_bytes(operands, layouts))
    return cost


def _as_layouts(value: Any) -> Any:
    if isinstance(value, (Ref, Buffer)):
        return value.layout
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    if isinstance(value, (list, tuple)):
        return [_as_layouts(item) for item in value]
    return value


@functools.lru_cache(maxsize=4096)
def _price_unfused_attention(
    query: Layout, key: Layout, value: Layout, mask: Layout | None, is_causal: bool
) -> Cost:
    """A card has no kernel for `scaled_dot_product_attention`. It takes torch's math path, so price that."""
    counter = _MetaCounter()
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        tensors = [layout and _on_meta(layout) for layout in (query, key, value, mask)]
        grouped = query.size[-3] != key.size[-3]
        decompose(
            counter,
            aten._scaled_dot_product_attention_math.default,
            (*tensors, 0.0, is_causal),
            {"enable_gqa": grouped},
        )
    return _total(counter.meter)


def _on_meta(layout: Layout) -> torch.Tensor:
    return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")


class _MetaCounter(_python_dispatch.TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.meter = Meter()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        if info.composite:
            return decompose(self, op, args, kwargs)
        result = op(*args, **kwargs)
        if not info.free:
            results = tensors_in([result])
            created = storages_of(results) - storages_of(tensors_in((args, kwargs)))
            charge([self.meter], op, args, kwargs, results, created)
        return result


def matrix_flops(info: OpInfo, operands: Operands, results: list[Layout]) -> int:
    if info.name in _LEFT_FACTOR:
        left, right, *_ = list(operands.values())[_LEFT_FACTOR[info.name] :]
        columns = right.size[-1] if len(right.size) > 1 else 1
        return 2 * left.numel * columns
    if info.name == "addr":
        return 2 * results[0].numel
    if info.name == "convolution":
        points = operands["input"] if operands["transposed"] else results[0]
        return 2 * points.numel * math.prod(operands["weight"].size[1:])
    if info.name == "hpu::fp8_gemm_v2":
        left = operands["A"].size
        depth = left[-2] if operands["trans_A"] and len(left) > 1 else left[-1]
        return 2 * results[0].numel * depth
    if info.name in ATTENTIONS:
        return 2 * attention_pairs(operands) * (operands["q"].size[-1] + operands["v"].size[-1])
    if info.name == "hpu::mixture_of_experts":
        weights_per_expert = sum(operands[name][0].numel for name in EXPERT_WEIGHTS & set(operands))
        return 2 * expert_routes(operands) * weights_per_expert
    return 0


def expert_routes(operands: Operands) -> int:
    """The pairs of a token and an expert. Uncompiled, eager mode sends every token through every expert.

    Where ranks have different experts, all wait for the busiest. These are its routes, if routing is even.
    """
    table, held = operands["expert_routing_table"], len(operands["w3"])
    most = math.prod(table.size[:-1]) * held
    if device.runs_op_by_op():
        return most
    ranks = max(operands.get("total_experts", 0) / held, 1)
    mean = table.numel / ranks
    # The largest of n normal counts lies about sqrt(2 ln n) deviations above their mean.
    busiest = mean + math.sqrt(2 * math.log(ranks) * mean * (1 - 1 / ranks))
    return table.numel if ranks == 1 else min(round(busiest), table.numel, most)


def attention_pairs(operands: Operands) -> int:
    """Of a query and a key that it sees, over all heads."""
    *heads, queries, _ = operands["q"].size
    keys = operands["v"].size[-2]
    return math.prod(heads) * (queries * keys - (_corner(keys - 1, queries) if operands["is_causal"] else 0))


def _corner(side: int, lines: int) -> int:
    """The cells in the first `lines` lines of a triangle whose lines hold `side`, `side` - 1, ... 1."""
    lines = max(min(lines, side), 0)
    return lines * side - lines * (lines - 1) // 2


def traffic(info: OpInfo, operands: Operands, results: list[Layout]) -> tuple[dict[str, int], int]:
    """The bytes read from each operand, and the bytes written."""
    if info.written == ("self",) and info.name in SCATTERED_ELEMENTS:
        return _scatter_traffic(info, operands)
    reads = {name: _bytes(value) for name, value in operands.items()}
    reads |= _partial_reads(info, operands, results)
    written = results or [operands[name] for name in info.written if name in operands]
    return reads, _bytes(written)


def collective_bytes(operands: Operands, results: list[Layout]) -> int:
    """The size of the tensor that is summed, or of the one that the ranks' parts make up."""
    return max(map(_bytes, [*operands.values(), results]))


def _partial_reads(info: OpInfo, operands: Operands, results: list[Layout]) -> dict[str, int]:
    """The bytes read from each operand that the op does not read whole."""
    reads = {name: 0 for name in info.written if name not in _UPDATED or info.name in _OVERWRITES}
    if info.like:
        reads["self"] = 0
    elif info.name in GATHERS:
        reads[info.parameters[0]] = _bytes(results)
    elif info.name == "hpu::fused_rotary" and operands["position_ids"] is not None:
        for name in ("cos", "sin"):
            table = operands[name]
            reads[name] = operands["position_ids"].numel * table.size[-1] * table.dtype.itemsize
    elif info.name == "hpu::mixture_of_experts":
        # Routing is data, so assume that it reaches as many experts as it can.
        routes = expert_routes(operands)
        # Uncompiled, the overload with biases first copies all weights into stacks, and then reads those.
        passes = 3 if "w3_bias" in operands and device.runs_op_by_op() else 1
        for name in (EXPERT_WEIGHTS | _EXPERT_BIASES | _EXPERT_SCALES) & set(operands):
            reads[name] = passes * _bytes(operands[name][:routes])
    return reads


def _bytes(operand: object) -> int:
    return sum(value.distinct_bytes for value in flatten([operand]) if isinstance(value, Layout))


def _scatter_traffic(info: OpInfo, operands: Operands) -> tuple[dict[str, int], int]:
    written = SCATTERED_ELEMENTS[info.name](operands) * operands["self"].dtype.itemsize
    reads = {name: _bytes(value) for name, value in operands.items()}
    accumulates = info.name in _ACCUMULATING_SCATTERS or operands.get("accumulate") or operands.get("reduce")
    reads["self"] = written if accumulates else 0
    if "src" in reads:
        reads["src"] = min(reads["src"], written)
    return reads, written


def _elements_in_slices(operands: Operands) -> int:
    size = list(operands["self"].size) or [1]
    size[operands["dim"]] = operands["index"].numel
    return math.prod(size)


def _elements_at_index(operands: Operands) -> int:
    return operands["index"].numel


def _elements_at_indices(operands: Operands) -> int:
    """A boolean mask is data, so it counts as selecting everything."""
    remaining = list(operands["self"].size)
    whole_axes = []
    index_shapes = []
    for index in operands["indices"]:
        if index is None:
            whole_axes.append(remaining.pop(0))
        elif index.dtype in (torch.bool, torch.uint8):
            return operands["self"].numel
        else:
            index_shapes.append(index.size)
            remaining.pop(0)
    positions = math.prod(torch.broadcast_shapes(*index_shapes))
    return positions * math.prod(whole_axes + remaining)


SCATTERED_ELEMENTS: dict[str, Callable[[Operands], int]] = {
    **dict.fromkeys(("index_add", "index_copy", "index_fill", "index_reduce"), _elements_in_slices),
    **dict.fromkeys(("put", "scatter", "scatter_add", "scatter_reduce"), _elements_at_index),
    **dict.fromkeys(("index_put", "_index_put_impl"), _elements_at_indices),
}
