"""The fused kernels against the formulas that they stand for."""

import pytest
import torch
import torch.nn.functional as F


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
def test_attention_with_lengths_and_a_window(bridge, qkv):
    fused = bridge.hpex.kernels.FusedSDPA.apply
    padded = fused(*qkv, None, 0.0, True, 0.3, "None", None, torch.tensor([5, 3]), "left")
    close(padded[1:, :, 2:], attention(*(t[1:, :, 2:] for t in qkv), CAUSAL[:3, :3]))
    windowed = fused(*qkv, None, 0.0, True, 0.3, "None", None, None, "left", False, False, (1, 0))
    close(windowed, attention(*qkv, CAUSAL.triu(-1)))
    with pytest.raises(RuntimeError, match="is_causal"):
        fused(*qkv, CAUSAL, 0.0, True)


def test_rms_norm(bridge, device):
    x, gamma = torch.randn(2, 3, 8), torch.randn(8)
    out = bridge.hpex.normalization.FusedRMSNorm.apply(x.to(device), gamma.to(device), 1e-5)
    close(out, F.rms_norm(x, (8,), gamma, 1e-5))


def turn(real, imaginary, angles):
    turned = torch.complex(real, imaginary) * torch.polar(torch.ones_like(angles), angles)
    return turned.real, turned.imag


def test_rotary_by_position(bridge, device):
    p, angles, positions = torch.randn(2, 3, 2, 8), torch.randn(6, 4), torch.tensor([[0, 1], [4, 5]])
    table = angles.repeat(1, 1, 1, 2).to(device)
    helper = bridge.hpex.kernels.RotaryPosEmbeddingHelperV2
    out = helper.apply(p.to(device), table.cos(), table.sin(), positions.to(device))
    close(out, torch.cat(turn(*p.chunk(2, -1), angles[positions][:, None]), -1))


def test_rotary_by_offset(bridge, device):
    p, angles = torch.randn(2, 1, 3, 8), torch.randn(6, 1, 1, 4)
    table = angles.repeat(1, 1, 1, 2).to(device)
    out = bridge.hpex.kernels.RotaryPosEmbeddingHelperV1.apply(p.to(device), table.cos(), table.sin(), 3)
    close(out, torch.cat(turn(*p.chunk(2, -1), angles[3:5]), -1))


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
