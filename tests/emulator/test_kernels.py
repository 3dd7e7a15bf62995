"""The fused kernels against the formulas that they stand for."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from optimum_gen_hpu.emulator import EmulationError


def close(actual, expected):
    # Wide enough for a card's matrix engine.
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-3, rtol=2e-3)


def attention(q, k, v, visible):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for t in (k, v))
    return (q @ k.mT * 0.3).masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8), torch.randn(2, 2, 5, 8)


CAUSAL = torch.ones(5, 5, dtype=torch.bool).tril()


@pytest.mark.parametrize("is_causal", [False, True])
def test_grouped_attention(bridge, device, qkv, is_causal):
    mask = None if is_causal else torch.where(CAUSAL, 0.0, -1e9).expand(2, 1, 5, 5).contiguous().to(device)
    with bridge.hpu.sdp_kernel(enable_recompute=False):
        out = bridge.hpex.kernels.FusedSDPA.apply(*(t.to(device) for t in qkv), mask, 0.0, is_causal, 0.3)
    close(out, attention(*qkv, CAUSAL))


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("causal", "backward", "softmax"), [(True, True, "none"), (False, False, "none"), (False, True, "fast")]
)
def test_statistics_that_nobody_has_used_are_refused(causal, backward, softmax, bridge, qkv):
    q = qkv[0]
    with pytest.raises(EmulationError, match="only vllm-gaudi's call"):
        torch.ops.hpu.sdpa_recomp_fwd(q, q, q, None, 0.0, 0.3, causal, backward, softmax, None, "right")


@pytest.mark.emulator
def test_attention_with_lengths(bridge, qkv):
    fused = bridge.hpex.kernels.FusedSDPA.apply
    padded = fused(*qkv, None, 0.0, True, 0.3, "None", None, torch.tensor([5, 3]), "left")
    close(padded[1:, :, 2:], attention(*(t[1:, :, 2:] for t in qkv), CAUSAL[:3, :3]))
    with pytest.raises(RuntimeError, match="is_causal"):
        fused(*qkv, CAUSAL, 0.0, True)


@pytest.mark.parametrize("side", ["left", "Left", "RIGHT"])
def test_the_padding_side_is_read_in_any_case(bridge, device, qkv, side):
    operands = [t.to(device) for t in (*qkv, torch.tensor([5, 3], dtype=torch.int32))]
    out = bridge.hpex.kernels.FusedSDPA.apply(
        *operands[:3], None, 0.0, True, 0.3, "None", None, operands[3], side
    )
    kept = slice(2, None) if side.lower() == "left" else slice(3)
    close(out[1:, :, kept], attention(*(t[1:, :, kept] for t in qkv), CAUSAL[:3, :3]))


def test_attention_can_return_its_probabilities(bridge, device, qkv):
    options = (None, 0.0, True, 0.3, "None", None, None, "left", False, True)
    out, probabilities = bridge.hpex.kernels.FusedSDPA.apply(*(t.to(device) for t in qkv), *options)
    q, k, _ = qkv
    scores = q @ k.repeat_interleave(2, dim=1).mT * 0.3
    close(probabilities, scores.masked_fill(~CAUSAL, -torch.inf).softmax(-1))
    close(out, attention(*qkv, CAUSAL))


def test_rms_norm(bridge, device):
    x, gamma = torch.randn(2, 3, 8), torch.randn(8)
    out = bridge.hpex.normalization.FusedRMSNorm.apply(x.to(device), gamma.to(device), 1e-5)
    close(out, F.rms_norm(x, (8,), gamma, 1e-5))


@pytest.mark.parametrize(
    ("states", "gamma", "result"),
    [
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
    ],
)
def test_rms_norm_of_mixed_dtypes_is_float32(bridge, device, states, gamma, result):
    x, weight = torch.randn(2, 8).to(states), torch.randn(8).to(gamma)
    out = bridge.hpex.normalization.FusedRMSNorm.apply(x.to(device), weight.to(device), 1e-5)
    assert out.dtype == result
    if result == torch.float32:
        close(out, F.rms_norm(x.float(), (8,), weight.float(), 1e-5))


def turn(real, imaginary, angles):
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return turned.real, turned.imag


def test_rotary_by_position(bridge, device):
    p, angles, positions = torch.randn(2, 3, 2, 8), torch.randn(6, 4), torch.tensor([[0, 1], [4, 5]])
    table = angles.repeat(1, 1, 1, 2).to(device)
    helper = bridge.hpex.kernels.RotaryPosEmbeddingHelperV2
    out = helper.apply(p.to(device), table.cos(), table.sin(), positions.to(device))
    close(out, torch.cat(turn(*p.chunk(2, -1), angles[positions][:, None]), -1))


@pytest.mark.parametrize("offset", [0, 3])
def test_the_rotary_offset_skips_columns_and_not_positions(bridge, device, offset):
    p, angles = torch.randn(2, 1, 3, 8), torch.randn(2, 1, 1, 4)
    table = torch.cat((torch.randn(2, 1, 1, offset), angles, angles), -1).to(device)
    helper = bridge.hpex.kernels.RotaryPosEmbeddingHelperV1
    out = helper.apply(p.to(device), table.cos(), table.sin(), offset)
    close(out, torch.cat(turn(*p.chunk(2, -1), angles), -1))


@pytest.mark.emulator
def test_a_rotary_offset_that_means_a_position_is_refused(bridge):
    table = torch.randn(6, 1, 1, 8)
    with pytest.raises(EmulationError, match="last dimension"):
        bridge.hpex.kernels.RotaryPosEmbeddingHelperV1.apply(torch.randn(2, 1, 3, 8), table, table, 3)


def test_rotary_in_pairs(bridge, device):
    p, angles = torch.randn(2, 1, 3, 8), torch.randn(2, 1, 2)
    cache = torch.stack((angles.cos(), angles.sin()), -1)
    out = bridge.hpex.kernels.apply_rotary_pos_emb(p.to(device), cache.to(device))
    turned = torch.stack(turn(p[..., 0:4:2], p[..., 1:4:2], angles[:, :, None]), -1).flatten(-2)
    close(out, torch.cat((turned, p[..., 4:]), -1))


@pytest.mark.parametrize("fused", [False, True])
def test_mixture_of_experts(bridge, device, fused):
    x, routes, shares = torch.randn(3, 4), torch.tensor([[0, 2], [1, 0], [2, 1]]), torch.rand(3, 2)
    gate, up, down = torch.randn(3, 6, 4), torch.randn(3, 6, 4), torch.randn(3, 4, 6)
    expected = [
        sum(s * down[e] @ (F.silu(gate[e] @ row) * (up[e] @ row)) for e, s in zip(route, share, strict=True))
        for row, route, share in zip(x, routes, shares, strict=True)
    ]
    groups = (torch.cat((gate, up), 1), down) if fused else (gate, up, down)
    weights = [[w.to(device) for w in group] for group in groups]
    tokens = (t.to(device) for t in (x, routes, shares))
    close(torch.ops.hpu.mixture_of_experts(*tokens, *weights, True, "silu", 0, 2), torch.stack(expected))


@pytest.mark.emulator
@pytest.mark.parametrize("value_width", [4, 8, 12])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 7), (1, 1, 5, 7), (2, 4, 5, 7)])
def test_attention_with_any_heads_widths_and_masks(bridge, value_width, key_heads, mask_shape):
    q = torch.randn(2, 5, 4, 8).transpose(1, 2)
    k = torch.randn(2, key_heads, 8, 7).mT
    v = torch.randn(2, key_heads, 7, value_width)
    visible = (torch.rand(mask_shape) < 0.5).index_fill(-1, torch.tensor(0), True)
    out = bridge.hpex.kernels.FusedSDPA.apply(q, k, v, visible, 0.0, False, 0.3)
    close(out, attention(q, k, v, visible))
    assert out.is_contiguous()


@pytest.mark.emulator
def test_lengths_over_a_long_sequence(bridge):
    q, k, v = torch.randn(3, 1, 2, 600, 8)
    options = (None, 0.0, True, 0.3, "None", None, torch.tensor([300]), "right")
    visible = torch.ones(600, 600, dtype=torch.bool).tril() & (torch.arange(600) < 300)
    close(bridge.hpex.kernels.FusedSDPA.apply(q, k, v, *options), attention(q, k, v, visible))


@pytest.mark.emulator
@pytest.mark.parametrize(("queries", "is_causal", "value_width"), [(1, False, 64), (2048, True, 32)])
def test_attention_allocates_no_scores_and_no_repeated_heads(bridge, queries, is_causal, value_width):
    q, k, v = torch.ones(1, 8, queries, 64), torch.ones(1, 2, 2048, 64), torch.ones(1, 2, 2048, value_width)
    with torch.profiler.profile() as profile:
        bridge.hpex.kernels.FusedSDPA.apply(q, k, v, None, 0.0, is_causal)
    ops = {event.name for event in profile.events()}
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in ops
    assert not ops & {"aten::bmm", "aten::repeat_interleave", "aten::_softmax"}


@pytest.mark.emulator
def test_softmax_modes(bridge, qkv):
    def attend(mode, dtype):
        return bridge.hpex.kernels.FusedSDPA.apply(*(t.to(dtype) for t in qkv), None, 0.0, True, 0.3, mode)

    for mode in ("fast", "fp32"):
        assert torch.equal(attend(mode, torch.bfloat16), attend("None", torch.bfloat16))
    for dtype in (torch.float32, torch.float16):
        with pytest.raises(EmulationError, match="needs bfloat16"):
            attend("fp32", dtype)
    for mode in ("slow", None):
        with pytest.raises(EmulationError, match="softmax_mode must be"):
            attend(mode, torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert attend("fp32", torch.float32).dtype == torch.bfloat16


@pytest.fixture(params=["attention", "norm", "rotary", "pairs", "experts", "fused experts"])
def kernel(request, bridge):
    """A function of one tensor of [2, 2, 4, 4], which it passes as several operands."""
    kernels = bridge.hpex.kernels
    experts = torch.ops.hpu.mixture_of_experts
    routes = torch.tensor([[0], [0], [2], [0]])
    options = (True, "silu", 0, 2)
    return {
        "attention": lambda x: kernels.FusedSDPA.apply(x, x[:, :1], x[:, 1:], None, 0.0, True),
        "norm": lambda x: bridge.hpex.normalization.FusedRMSNorm.apply(x.mT, x[0, 0, 0], 1e-5),
        "rotary": lambda x: kernels.RotaryPosEmbeddingHelperV2.apply(x.mT, x, x, routes.T),
        "pairs": lambda x: kernels.RotaryPosEmbeddingHelperV3.apply(x, x[:, :, :1, :2]),
        "experts": lambda x: experts(x[0, 0], routes, x[0, 1, :, :1], *[[x[1, 0]] * 3] * 3, *options),
        "fused experts": lambda x: experts(
            x[0, 0], routes, x[0, 1, :, :1], [x[1].flatten(0, 1)] * 3, [x[0, 1]] * 3, *options
        ),
    }[request.param]


@pytest.mark.emulator
def test_gradients_match_finite_differences(kernel):
    torch.manual_seed(0)
    x = torch.randn(2, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    # The norm computes in float32, which sets the step and the tolerance.
    assert torch.autograd.gradcheck(kernel, x, eps=1e-3, atol=1e-3, rtol=1e-2, fast_mode=True)


@pytest.mark.emulator
def test_a_tracer_sees_one_op_with_a_contiguous_result(kernel):
    x = torch.randn(2, 2, 4, 4)
    traced = make_fx(kernel)(x)
    targets = [node.target for node in traced.graph.nodes if node.op == "call_function"]
    assert [target.namespace for target in targets if not target.is_view] == ["hpu"]
    assert traced(x).is_contiguous()
    assert torch.equal(traced(x), kernel(x))
