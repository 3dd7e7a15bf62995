"""The FP8 casts and product, and the two chips. Expected values come from the format's definition."""

import numpy as np
import pytest
import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator import EmulationError

pytestmark = [pytest.mark.emulator, pytest.mark.depends_on("mode")]

CARD = "OPTIMUM_GEN_HPU_EMULATED_CARD"
E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
F32 = torch.float32
BF16 = torch.bfloat16
ops = torch.ops.hpu


@pytest.fixture(autouse=True)
def default_card(monkeypatch):
    monkeypatch.delenv(CARD, raising=False)


def integers(seed, *shape):
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def fp8(values, dtype=E4M3):
    return torch.tensor(values, dtype=F32).to(dtype)


def ones(*shape, dtype=E4M3):
    return torch.ones(shape).to(dtype)


def encode(values, scale=None, dtype=E4M3):
    return ops.cast_to_fp8_v2(values, scale, False, False, dtype)[0].float().tolist()


def value_of(code):
    """One sign bit, four exponent bits with a bias of 7, and three mantissa bits."""
    exponent, mantissa = divmod(code % 128, 8)
    magnitude = mantissa * 2.0**-9 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)
    return np.nan if code % 128 == 127 else magnitude * (-1) ** (code // 128)


@pytest.mark.parametrize(
    "card, name, limit", [(None, "Gaudi2", 240), ("gaudi2", "Gaudi2", 240), ("gaudi3", "Gaudi3", 448)]
)
def test_the_variable_chooses_the_chip(bridge, monkeypatch, card, name, limit):
    if card:
        monkeypatch.setenv(CARD, card)
    assert bridge.hpu.get_device_name() == name.upper()
    assert bridge.utils.experimental._get_device_type().name == f"synDevice{name}"
    assert encode(torch.tensor([1e3, -torch.inf, 250])) == [limit, -limit, min(256, limit)]
    assert encode(torch.tensor([1e6]), dtype=E5M2) == [57344]


def test_an_unknown_chip_is_named(bridge, monkeypatch):
    monkeypatch.setenv(CARD, "gaudi")
    with pytest.raises(EmulationError, match=f"{CARD} must be gaudi2 or gaudi3, not 'gaudi'"):
        bridge.hpu.get_device_name()


def test_the_cast_multiplies_and_rounds_to_even():
    values = torch.tensor([[8.5, 9.5], [-1.25, 3.0]])
    for scale in (2.0, [2.0], torch.tensor(2.0)):
        assert encode(values, scale) == [[16, 20], [-2.5, 6]]
    codes, amax = ops.cast_to_fp8_v2(-values, [2.0, 4.0], False, True, E4M3, [2, 1])
    assert codes.float().tolist() == [[-16, -20], [5, -12]]
    assert (amax.tolist(), amax.dtype) == (9.5, F32)
    assert ops.cast_to_fp8_v2(values, dtype=E4M3)[1].shape == (0,)


def test_bfloat16_is_scaled_in_bfloat16():
    # 17.017 is nearer to 18 than to 16. In bfloat16 the scale is 1, and 17 is a tie.
    assert encode(torch.tensor([17.0]), 1.001) == [18]
    assert encode(torch.tensor([17.0], dtype=BF16), 1.001) == [16]


def test_stochastic_rounding_picks_a_neighbour_without_bias():
    torch.manual_seed(0)
    values = torch.tensor([16.5, -(2.0**-11), 1e4]).expand(4000, 3)
    rounded = ops.cast_to_fp8_v2(values, None, True, False, E4M3)[0].float()
    assert [column.unique().tolist() for column in rounded.T] == [[16, 18], [-(2.0**-9), 0], [240]]
    assert (rounded[:, 0] == 18).float().mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.T,
        lambda x: x[:, ::2],
        lambda x: x[0, 1:3],
        lambda x: x[:3, :3],
        lambda x: x[7, 9],
    ],
    ids=["whole", "transposed", "strided", "odd offset", "odd count", "0-d"],
)
def test_every_code_widens_to_its_value(monkeypatch, view):
    monkeypatch.setenv(CARD, "gaudi3")
    codes = torch.arange(256, dtype=torch.uint8).view(E4M3).view(16, 16)
    expected = np.array([value_of(code) for code in range(256)]).reshape(16, 16)
    result = ops.cast_from_fp8(view(codes), 3.0, F32)
    assert result.is_contiguous()
    np.testing.assert_array_equal(result, view(expected) * 3)


def test_gaudi2_refuses_exactly_the_codes_from_256_to_448():
    refused = []
    for code in range(256):
        try:
            ops.cast_from_fp8(torch.tensor([code, 127], dtype=torch.uint8).view(E4M3), None, F32)
        except EmulationError as error:
            assert "above 240" in str(error)
            refused.append(value_of(code))
    assert sorted(refused) == [*range(-448, -255, 32), *range(256, 449, 32)]


def test_gaudi2_refuses_them_in_products_and_uploads(device, monkeypatch):
    def upload():
        with emulator.strict():
            return fp8([1, 256]).to(device)

    for operands in ([fp8([256]), False, fp8([1]), False], [fp8([1]), False, fp8([256]), False]):
        with pytest.raises(EmulationError, match="above 240"):
            ops.fp8_gemm_v2(*operands, None, F32)
    with pytest.raises(EmulationError, match=r"a copy to the device.*test_fp8.*above 240"):
        upload()
    monkeypatch.setenv(CARD, "gaudi3")
    assert upload().float().tolist() == [1, 256]


def test_a_nan_stays_in_its_row():
    codes, _ = ops.cast_to_fp8_v2(torch.tensor([[torch.nan, 1], [2, 3]]), dtype=E4M3)
    product = ops.fp8_gemm_v2(codes, False, ones(2, 2), False, None, F32)
    np.testing.assert_array_equal(product, [[np.nan, np.nan], [5, 5]])


@pytest.mark.parametrize("transpose_a", [False, True])
@pytest.mark.parametrize("transpose_b", [False, True])
def test_the_product_scales_then_adds(transpose_a, transpose_b):
    a, b = integers(0, 2, 1, 3, 5), integers(1, 4, 5, 6)
    rows, columns = integers(2, 3, 1), integers(3, 6)
    bias, accumulator = integers(4, 6), integers(5, 2, 4, 3, 6)
    left = fp8(a.swapaxes(-1, -2) if transpose_a else a)
    right = fp8(b.swapaxes(-1, -2) if transpose_b else b, E5M2)
    factors = (left, transpose_a, right, transpose_b, torch.tensor(accumulator), F32)
    with torch.autocast("cpu"):
        result = ops.fp8_gemm_v2(*factors, *map(torch.tensor, (rows, columns, bias)), True)
    np.testing.assert_array_equal(result, a @ b * rows * columns + bias + accumulator)
    np.testing.assert_array_equal(ops.fp8_gemm_v2(*factors, 2.0, 0.25), a @ b / 2)
    listed = ops.fp8_gemm_v2(*factors, [2.0], columns.tolist(), None, False, [1, 6])
    np.testing.assert_array_equal(listed, a @ b * 2 * columns)


@pytest.mark.parametrize("a, b", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((0, 5), (5, 3))])
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_the_product_has_the_shape_of_matmul(a, b, where):
    result = ops.fp8_gemm_v2(ones(*a).to(where), False, ones(*b).to(where), False, None, BF16)
    assert (result.shape, result.dtype) == ((np.ones(a) @ np.ones(b)).shape, BF16)


def product(*options, a=None, dtype=F32):
    """Square, so that a scale along K has the length of one along M or N."""
    return ops.fp8_gemm_v2, ones(4, 4) if a is None else a, False, ones(4, 4), False, None, dtype, *options


REFUSED = {
    "float16 input": ((ops.cast_to_fp8_v2, torch.ones(2).half(), None, False, False, E4M3), "input must be"),
    "another FP8 type": ((ops.cast_to_fp8_v2, ones(2), None, False, False, E5M2), "input must be"),
    "amax of FP8": ((ops.cast_to_fp8_v2, ones(2), None, False, True, E4M3), "no amax"),
    "no dtype": ((ops.cast_to_fp8_v2, torch.ones(2)), "dtype must be"),
    "float16 result": ((ops.cast_from_fp8, ones(2), None, torch.float16), "out_dtype must be"),
    "wide input": ((ops.cast_from_fp8, torch.ones(2), None, F32), "input must be"),
    "float16 scale": ((ops.cast_from_fp8, ones(2), torch.ones(2).half(), F32), "scale must be"),
    "larger scale": ((ops.cast_from_fp8, ones(2), torch.ones(3, 2), F32), "does not broadcast"),
    "scale_shape": ((ops.cast_from_fp8, ones(2), torch.ones(2), F32, [3]), "do not fill"),
    "wide factor": (product(a=torch.ones(4, 4)), "A must be"),
    "float16 product": (product(dtype=torch.float16), "out_dtype must be"),
    "depths": (product(a=ones(4, 3)), "cannot be multiplied"),
    "A's scale along K": (product(torch.ones(4)), "along K"),
    "B's scale along K": (product(None, torch.ones(4, 1)), "along K"),
    "block scales": (product(None, torch.ones(2, 2)), "along K"),
    "bias": (product(None, None, torch.ones(4, dtype=BF16)), "bias must be"),
    "no accumulator": (product(None, None, None, True), "needs D"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_refusals(name, where):
    (op, *operands), message = REFUSED[name]
    with pytest.raises(EmulationError, match=message):
        op(*(value.to(where) if torch.is_tensor(value) else value for value in operands))


def test_a_replay_follows_its_input_and_changed_weights(hpu, device):
    weight = fp8(integers(0, 3, 4))

    def body(x):
        codes, amax = ops.cast_to_fp8_v2(x, 2.0, False, True, E4M3)
        again, _ = ops.cast_to_fp8_v2(x, 1.0, False, False, E4M3)
        return ops.fp8_gemm_v2(torch.cat([codes, again]), False, weight, True, None, F32), amax

    graph = hpu.wrap_in_hpu_graph_func(body)
    for seed in (1, 2, 3):
        x = integers(seed, 2, 4)
        weight.copy_(fp8(integers(-seed % 7, 3, 4)))
        with emulator.strict():
            result, amax = graph(torch.tensor(x, device=device))
        np.testing.assert_array_equal(result, np.concatenate([2 * x, x]) @ integers(-seed % 7, 3, 4).T)
        assert amax == np.abs(x).max()


@pytest.mark.parametrize("dtype", [E4M3, E5M2, F32])
@pytest.mark.parametrize("how", ["unobserved", "strict", "captured"])
def test_fp8_tensors_can_be_stored_and_gathered(request, device, dtype, how):
    pool = torch.zeros(4, 2, dtype=dtype, device=device)

    def body(index, rows):
        pool.index_copy_(0, index, rows)
        other = torch.zeros(4, 2, dtype=dtype, device=device).index_copy(0, index, rows)
        return torch.cat([pool.view(2, 4).clone().view(4, 2), other.T.index_select(1, index).T])

    if how == "captured":
        body = request.getfixturevalue("hpu").wrap_in_hpu_graph_func(body)
    elif how == "strict":
        body = emulator.strict()(body)
    for cell in (0, 2, 3):
        result = body(torch.tensor([cell]), fp8([[cell + 1, -1]], dtype))
    assert result.float().tolist() == [[1, -1], [0, 0], [3, -1], [4, -1], [4, -1]]


def test_index_copy_keeps_its_checks_and_gradients():
    with pytest.raises(IndexError, match="out of bounds"):
        ones(2).index_copy_(0, torch.tensor([2]), ones(1))
    with pytest.raises(RuntimeError, match="dtype"):
        ones(2).index_copy_(0, torch.tensor([0]), ones(1, dtype=E5M2))
    target, source = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    target.clone().index_copy_(0, torch.tensor([1]), source).backward(torch.tensor([3.0, 5.0]))
    assert (target.grad.tolist(), source.grad.tolist()) == ([3, 0], [5])


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_costs(where):
    x, weight, scales = (tensor.to(where) for tensor in (torch.ones(7, 3, 2), ones(5, 3), torch.ones(5)))
    with emulator.measure() as cast:
        codes, _ = ops.cast_to_fp8_v2(x, dtype=E4M3)
    with emulator.measure() as gemm:
        ops.fp8_gemm_v2(codes, True, weight, True, None, BF16, None, scales)
    assert (cast.ops, cast.matrix_flops, cast.bytes_moved) == (1, 0, 42 * 4 + 42)
    assert (gemm.ops, gemm.matrix_flops, gemm.bytes_moved) == (1, 2 * 70 * 3, 42 + 15 + 5 * 4 + 70 * 2)


def test_dynamo_sees_each_op_whole_and_never_compiles_a_kernel(runtime):
    if runtime.mode != "eager":
        pytest.skip("torch.compile needs eager mode")
    pool, index, x = ones(2, 2), torch.tensor([1]), torch.tensor([[2.0, 3.0]])

    def body():
        codes, _ = ops.cast_to_fp8_v2.scalar(x, 2.0, False, False, E4M3)
        pool.index_copy_(0, index, codes)
        return ops.fp8_gemm_v2.default(codes, False, pool, True, None, F32)

    with emulator.measure() as work:
        result = torch.compile(body, backend="hpu_backend", fullgraph=True)()
    assert (result.tolist(), work.ops, work.ops_compiled) == ([[10, 52]], 3, 3)

    def skipped():
        # Dynamo gives up on a frame with a graph break in a loop, and goes on watching for other frames.
        for _ in range(2):
            torch._dynamo.graph_break()
            pool.index_copy_(0, index, ops.cast_to_fp8_v2(x, dtype=E4M3)[0])

    before = emulator.counters()
    torch.compile(skipped, backend="hpu_backend")()
    assert pool.float().tolist() == [[1, 1], [2, 3]]
    assert (emulator.counters() - before).compilations == 0


def test_ops_that_lack_a_narrow_dtype_on_a_card_are_refused(device):
    with emulator.strict():
        codes, halves = (
            torch.zeros(1, 2, device=device).to(each) for each in (torch.float8_e4m3fn, torch.float16)
        )
        assert codes.repeat(3, 1).shape == halves.expand(3, 2).shape
        with pytest.raises(EmulationError, match=r"expand.*float8"):
            codes.expand(3, 2)
        with pytest.raises(EmulationError, match=r"index_reduce.*float16"):
            halves.index_reduce_(0, torch.zeros(1, dtype=torch.long, device=device), halves.clone(), "amax")
