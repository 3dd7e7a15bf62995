"""Prices an op that has just run, or a recorded program, as a card would run it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _python_dispatch

from optimum_gen_hpu.emulator.machine.meter import Cost, Meter
from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in

from . import op_costs
from .ir import Buffer, Layout, Program, Ref
from .op_info import COMPOSITE, describe

aten = torch.ops.aten
_CPU_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def ops_on_card(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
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
    kwargs: dict[str, Any],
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
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: list[Any], created_bytes: int
) -> Cost:
    info = describe(op)
    if info.allocates_only or info.name == "_c10d_functional::wait_tensor":
        return Cost(0, 0, 0, created_bytes)
    operands = {name: _as_layouts(value) for name, value in info.bind(tuple(args), kwargs).items()}
    if op is _CPU_ATTENTION:
        tensors = [operands.get(name) for name in ("query", "key", "value", "attn_mask")]
        return _price_unfused_attention(*tensors, operands.get("is_causal", False))
    layouts = _as_layouts(results)
    flops = op_costs.matrix_flops(info, operands, layouts)
    cost = Cost(1, flops, op_costs.bytes_moved(info, operands, layouts), created_bytes)
    if info.collective:
        return cost._replace(collectives=1, collective_bytes=op_costs.collective_bytes(operands, layouts))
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
        counter.decompose(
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

    def decompose(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        _python_dispatch._push_mode(self)
        try:
            return op._op_dk(COMPOSITE, *args, **kwargs)
        finally:
            _python_dispatch._pop_mode()

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        info = describe(op)
        if info.composite:
            return self.decompose(op, args, kwargs)
        result = op(*args, **kwargs)
        if not info.free:
            results = tensors_in([result])
            created = storages_of(results) - storages_of(tensors_in((args, kwargs)))
            charge([self.meter], op, args, kwargs, results, created)
        return result
