"""What an ATen op's schema says about it, worked out once per op."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from optimum_gen_hpu.emulator.machine.storage_tags import tensors_in

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
# These fill their first argument, although their schemas do not say so.
_C10D = """
    _allgather_base _reduce_scatter_base allgather allgather_into_tensor_coalesced allreduce
    allreduce_coalesced alltoall alltoall_base broadcast gather reduce reduce_scatter
    reduce_scatter_tensor_coalesced scatter
"""
_FUNCTIONAL = """
    all_gather_into_tensor all_gather_into_tensor_coalesced all_gather_into_tensor_out all_reduce
    all_reduce_coalesced all_to_all_single broadcast reduce_scatter_tensor reduce_scatter_tensor_coalesced
    reduce_scatter_tensor_out
"""
_IN_PLACE_COLLECTIVES = {f"c10d::{name}" for name in _C10D.split()}
_COLLECTIVES = _IN_PLACE_COLLECTIVES | {f"_c10d_functional::{name}" for name in _FUNCTIONAL.split()}


@dataclass(frozen=True)
class OpInfo:
    # Without the overload and the in-place underscore.
    name: str
    composite: bool
    # Touches no data: a view, or profiler bookkeeping.
    free: bool
    # Takes nothing but shape and dtype from its tensor argument.
    like: bool
    # Returns memory without writing to it.
    allocates_only: bool
    # Exchanges data among all ranks of a group.
    collective: bool
    parameters: tuple[str, ...]
    written: tuple[str, ...]

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False), **kwargs)

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """The tensors that the op writes in place."""
        return tensors_in(map(self.bind(args, kwargs).get, self.written)) if self.written else []


@cache
def describe(op: OpOverload) -> OpInfo:
    name = op._schema.name.removeprefix("aten::")
    if not name.endswith("__"):
        name = name.removesuffix("_")
    view = op.is_view or name in _UNMARKED_VIEWS or (torch.Tag.inplace_view in op.tags and name != "resize")
    arguments = op._schema.arguments
    written = [a for a in arguments if a.alias_info and a.alias_info.is_write]
    if name in _IN_PLACE_COLLECTIVES:
        written = arguments[:1]
    return OpInfo(
        name=name,
        composite=_has_kernel(op, COMPOSITE) and not _has_kernel(op, torch._C.DispatchKey.CPU),
        free=view or op.namespace in ("profiler", "prim"),
        like=name.endswith("_like") or name.startswith("new_"),
        allocates_only=name in _UNINITIALISED,
        collective=name in _COLLECTIVES,
        parameters=tuple(a.name for a in arguments),
        written=tuple(a.name for a in written),
    )


def _has_kernel(op: OpOverload, key: torch._C.DispatchKey) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
