"""The 4-bit ops, against words written out by hand and a loop over every element."""

import numpy as np
import pytest
import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator import EmulationError

pytestmark = pytest.mark.emulator

F32 = torch.float32
BF16 = torch.bfloat16
ops = torch.ops.hpu


def words(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).integers(-(2**31), 2**31, shape, dtype=np.int32))


def nibble(packed, row, column, signed):
    value = int(packed[row, column // 8]) >> 4 * (column % 8) & 15
    return value - 16 if signed and value > 7 else value


def test_the_lowest_nibble_comes_first():
    word = torch.tensor([0xF8765A10 - 2**32], dtype=torch.int32)
    assert ops.convert_from_uint4(word, torch.ones(1), None, F32).tolist() == [0, 1, 10, 5, 6, 7, 8, 15]
    assert ops.convert_from_int4(word, torch.ones(1), None, F32).tolist() == [0, 1, -6, 5, 6, 7, -8, -1]
    # Two groups along the last dimension, and zero points that are not packed.
    result = ops.convert_from_uint4(word, torch.tensor([2.0, -1.0]), torch.full((8,), 0.5), F32)
    assert result.tolist() == [-1, 1, 19, 9, -5.5, -6.5, -7.5, -14.5]


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("dtype, groups", [(F32, None), (BF16, None), (BF16, [2, 0, 0, 2, 2, 1])])
def test_each_row_takes_its_groups_zero_point_and_scale(signed, dtype, groups):
    packed, zeros = words(0, 2, 6).T, words(1, 3, 2)
    scales = (torch.arange(48).view(3, 16) % 7 + 1).to(dtype) / 4
    index = groups and torch.tensor(groups, dtype=torch.int32)
    op = ops.convert_from_int4 if signed else ops.convert_from_uint4
    result = op(packed, scales, zeros, dtype, index)
    assert (result.shape, result.dtype) == ((6, 16), dtype)
    for row, group in enumerate(groups or [0, 0, 1, 1, 2, 2]):
        for column in range(16):
            difference = nibble(packed, row, column, signed) - nibble(zeros, group, column, signed)
            assert result[row, column] == difference * float(scales[group, column])


def test_an_fp8_result_saturates(monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi2")
    word = torch.tensor([0x821], dtype=torch.int32)
    result = ops.convert_from_int4(word, torch.tensor([128], dtype=BF16), None, torch.float8_e4m3fn)
    assert result.float().tolist() == [128, 240, -240, 0, 0, 0, 0, 0]


VALID = {
    "input": words(0, 6, 2),
    "scale": torch.ones(3, 16, dtype=BF16),
    "zero_point": words(1, 3, 2),
    "out_dtype": BF16,
    "group_index": torch.zeros(6, dtype=torch.int32),
}


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"input": words(0, 6, 2).long()}, "input must be"),
        ({"out_dtype": torch.float16}, "out_dtype must be"),
        ({"scale": torch.ones(3, 16)}, "scale must be"),
        ({"scale": torch.ones(3, 16), "out_dtype": F32}, "with a group_index, out_dtype"),
        ({"scale": torch.ones(4, 16, dtype=BF16)}, "must divide"),
        ({"scale": torch.ones(3, 8, dtype=BF16), "group_index": None}, "differ in one dimension"),
        ({"zero_point": torch.ones(3, 16, dtype=BF16)}, "must be packed"),
        ({"zero_point": words(1, 3, 16), "group_index": None}, "must be int32 if"),
        ({"group_index": torch.zeros(5, dtype=torch.int32)}, r"shape \[6\]"),
        ({"group_index": torch.zeros(6, dtype=torch.int64)}, "group_index must be"),
        ({"disable_fp8_clipping": True}, "disable_fp8_clipping"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(EmulationError, match=message):
        ops.convert_from_uint4(**VALID | changes)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_costs(where):
    operands = [value.to(where) if torch.is_tensor(value) else value for value in VALID.values()]
    with emulator.measure() as work:
        ops.convert_from_uint4(*operands)
    assert (work.ops, work.matrix_flops) == (1, 0)
    assert work.bytes_moved == 4 * (12 + 6 + 6) + 2 * (48 + 96)


def test_a_replay_unpacks_the_weight_as_it_is_now(hpu):
    packed = torch.zeros(2, 1, dtype=torch.int32)
    scale = torch.ones(1, 8)
    graph = hpu.wrap_in_hpu_graph_func(lambda x: x @ ops.convert_from_uint4(packed, scale, None, F32))
    for value in (1, 2, 3):
        packed.fill_(value)
        assert graph(torch.ones(1, 2)).tolist() == [[2 * value, 0, 0, 0, 0, 0, 0, 0]]
