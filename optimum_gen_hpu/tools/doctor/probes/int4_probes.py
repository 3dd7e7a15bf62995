"""Intel's ops for 4-bit weights against (value - zero point) x scale, which is exact here."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from optimum_gen_hpu.runtime.device import Runtime

from .probe import as_graph, expect, probe, upload

_NO_4_BIT = "use a checkpoint that is not in 4 bits"
_NO_ACTIVATION_ORDER = "use a 4-bit checkpoint without activation ordering (desc_act), or one not in 4 bits"
_ROWS = 128
_COLUMNS = 64
_GROUPS = 4


def _pack(nibbles: np.ndarray) -> np.ndarray:
    """[rows, columns / 8], lowest nibble first."""
    words = (nibbles.reshape(len(nibbles), -1, 8) % 16) << np.arange(0, 32, 4)
    return words.sum(axis=2).astype(np.uint32).view(np.int32)


def _check(
    runtime: Runtime, op: Callable[..., Tensor], lowest: int, dtype: torch.dtype, groups: np.ndarray | None
) -> None:
    random = np.random.default_rng(0)
    values = random.integers(lowest, lowest + 16, (_ROWS, _COLUMNS))
    zeros = random.integers(lowest, lowest + 16, (_GROUPS, _COLUMNS))
    scales = random.integers(1, 9, (_GROUPS, _COLUMNS)) / 16
    packed = upload(runtime, _pack(values), np.int32)
    packed_zeros = upload(runtime, _pack(zeros), np.int32)
    # Older releases have no fifth parameter.
    index = [] if groups is None else [upload(runtime, groups, np.int32)]
    step = as_graph(runtime, lambda scale: op(packed, scale, packed_zeros, dtype, *index))
    if groups is None:
        groups = np.arange(_ROWS) // (_ROWS // _GROUPS)
    expect(str(dtype), step(upload(runtime, scales).to(dtype)), (values - zeros[groups]) * scales[groups])


@probe("convert_from_uint4 subtracts packed zero points by group, and may go below zero.", _NO_4_BIT)
def int4_unsigned(runtime: Runtime) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        _check(runtime, torch.ops.hpu.convert_from_uint4, 0, dtype, None)


@probe("convert_from_int4 reads values and packed zero points as -8 to 7.", _NO_4_BIT)
def int4_signed(runtime: Runtime) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        _check(runtime, torch.ops.hpu.convert_from_int4, -8, dtype, None)


@probe("convert_from_uint4 takes each row's group from group_index, in any order.", _NO_ACTIVATION_ORDER)
def int4_group_index(runtime: Runtime) -> None:
    # The groups differ in size, as in one rank's share of the rows.
    groups = np.random.default_rng(1).integers(0, _GROUPS, _ROWS)
    _check(runtime, torch.ops.hpu.convert_from_uint4, 0, torch.bfloat16, groups)
