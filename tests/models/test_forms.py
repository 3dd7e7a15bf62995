"""Our stand-ins for experts, scans and sinks against plain formulas."""

import pytest
import torch
from torch.nn.functional import silu

from optimum_gen_hpu import emulator
from optimum_gen_hpu.attention.functions import Scoring, attend_to_own_tokens
from optimum_gen_hpu.cache.groups import Reach
from optimum_gen_hpu.compat.mixers import scalar_decay_scan, selective_scan
from optimum_gen_hpu.models.moe import forms
from optimum_gen_hpu.models.moe.experts import StackedExperts, activation_kind, clamped_swiglu, gated
from optimum_gen_hpu.models.patches.forms import invert_unit_lower
from optimum_gen_hpu.models.quant.matrices import PlainMatrix
from optimum_gen_hpu.models.quant.weights import Fp8Weight
from optimum_gen_hpu.runtime.experts import Held, Routing
from tests.support.counting import Dispatched

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.emulator]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "form", [forms.mix_densely, forms.mix_in_tiles, lambda stacked, routing: stacked.kernel()(routing)]
)
@pytest.mark.parametrize(
    ("tokens", "count", "chosen"), [(1, 8, 8), (7, 5, 5), (40, 16, 16), (40, 16, 2), (33, 6, 3), (600, 3, 3)]
)
def test_each_form_of_experts_is_exact_however_uneven_the_routing(form, tokens, count, chosen, monkeypatch):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi3")  # a Gaudi 2 gets no op for these experts
    inner, down, biases = (
        torch.randn(count, 6, 8),
        torch.randn(count, 4, 6),
        (torch.randn(count, 8), torch.randn(count, 6)),
    )
    stacked = StackedExperts(inner, down, clamped_swiglu, "clamped", out_first=False, biases=biases)
    routing = Routing(
        torch.randn(tokens, 6),
        torch.rand(tokens, chosen).topk(2).indices + count - chosen,
        torch.rand(tokens, 2),
    )
    expected = [
        sum(
            w * (clamped_swiglu(x @ inner[e] + biases[0][e]) @ down[e] + biases[1][e])
            for e, w in zip(*route, strict=True)
        )
        for x, *route in zip(*routing, strict=True)
    ]
    torch.testing.assert_close(form(stacked, routing), torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "form", [forms.mix_densely, forms.mix_in_tiles, lambda stacked, routing: stacked.kernel()(routing)]
)
@pytest.mark.parametrize("tokens", [1, 40])
def test_the_ranks_whole_experts_add_up_and_skip_each_others_routes(form, tokens):
    inner, down = torch.randn(12, 8, 6), torch.randn(12, 6, 4)
    down[[0, 4, 8]] = torch.inf  # no route leads there, but the other ranks' routes are clamped to them
    chosen = (torch.rand(tokens, 12) * (torch.arange(12) % 4 > 0)).topk(3)
    routing = Routing(torch.randn(tokens, 6), chosen.indices, chosen.values)
    parts = [
        form(StackedExperts(inner[ids], down[ids], gated(silu), "silu", held=Held(ids, 12)), routing)
        for ids in (range(4), range(4, 8), range(8, 12))
    ]
    whole = forms.mix_densely(StackedExperts(inner, down, gated(silu), None), routing)
    torch.testing.assert_close(sum(parts), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", [forms.mix_densely, forms.mix_in_tiles])
def test_a_nan_stays_with_its_token(form):
    stacked = StackedExperts(torch.randn(4, 8, 6), torch.randn(4, 6, 4), gated(silu), None)
    stacked.down[3] = torch.nan
    tokens = torch.randn(5, 6)
    tokens[0] = torch.nan
    mixed = form(stacked, Routing(tokens, torch.tensor([[0, 1]] * 5), torch.ones(5, 2)))
    assert mixed.isfinite().all(1).tolist() == [False, True, True, True, True]


@pytest.mark.parametrize("form", [forms.mix_densely, forms.mix_in_tiles])
@pytest.mark.parametrize("tokens", [1, 40])
def test_fp8_experts_are_multiplied_without_being_widened(form, tokens):
    matrices = (
        [PlainMatrix(each).as_fp8() for each in torch.randn(20, *size)] for size in ((64, 48), (48, 32))
    )
    stacks = [Fp8Weight.stacked(each, torch.float32) for each in matrices]
    states = torch.randn(tokens, 48) * torch.logspace(0, 3, tokens)[:, None]
    routing = Routing(states, torch.rand(tokens, 20).topk(2).indices, torch.rand(tokens, 2))
    with Dispatched() as seen:
        found = form(StackedExperts(*stacks, gated(silu), None), routing)
    expected = form(StackedExperts(*(stack.widened() for stack in stacks), gated(silu), None), routing)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 0.005 and errors.max() < 0.15 and "cast_from_fp8" not in seen.names


def test_tiles_use_no_integer_op_that_cards_get_wrong():
    stacked = StackedExperts(torch.randn(4, 8, 6), torch.randn(4, 6, 4), gated(silu), None)
    routing = Routing(torch.randn(5, 6), torch.tensor([[0, 1]] * 5), torch.ones(5, 2))
    with Dispatched() as seen:
        forms.mix_in_tiles(stacked, routing)
    assert "bmm" in seen.names and not seen.names & {"gather", "scatter", "where"}


def test_a_dense_pass_over_a_long_prompt_is_cut_into_equal_recipes():
    stacked = StackedExperts(torch.randn(9, 8, 6), torch.randn(9, 6, 4), gated(silu), None)
    routing = Routing(torch.randn(4096, 6), torch.tensor([[0, 1]] * 4096), torch.ones(4096, 2))
    with emulator.measure() as work, Dispatched() as seen:
        forms.mix_densely(stacked, routing)
    assert {args[0].shape[1] for name, args, _ in seen.calls if name == "bmm"} == {512}
    assert work.ops_compiled < work.ops / 3


@pytest.mark.parametrize(
    ("activate", "kind"),
    [
        (gated(silu), "silu"),
        (gated(torch.nn.GELU("tanh")), "gelu"),
        (gated(torch.nn.GELU()), None),
        (lambda x: x.relu().square(), "squared_relu"),
        (clamped_swiglu, "clamped"),
        (lambda x: clamped_swiglu(x, limit=10.0), None),
        (lambda x: gated(silu)(x.clamp(max=10)), None),
        (lambda x: gated(silu)(x.clamp(max=1000)), None),
    ],
)
def test_only_the_ops_own_activations_go_to_the_op(activate, kind):
    assert activation_kind(activate) == kind


@pytest.mark.parametrize("width", [1, 2, 5, 16, 37])
def test_the_selective_scan_equals_one_token_at_a_time(width):
    state, rates = torch.randn(2, 3, 4), -torch.rand(3, 4)
    steps, inputs, writes, reads = (
        torch.rand(2, width, 3),
        torch.randn(2, width, 3),
        *torch.randn(2, 2, width, 4),
    )
    outputs, last = selective_scan(state, rates, steps, inputs, writes, reads)
    for i in range(width):
        step = steps[:, i, :, None]
        state = (step * rates).exp() * state + step * inputs[:, i, :, None] * writes[:, i, None]
        torch.testing.assert_close(outputs[:, i], (state @ reads[:, i, :, None])[..., 0])
    torch.testing.assert_close(last, state)


@pytest.mark.parametrize("width", [1, 2, 37])
@pytest.mark.parametrize("fastest_rate", [1, 1e4])
def test_mamba_2s_scan_equals_one_token_at_a_time(width, fastest_rate):
    state, rates = torch.randn(2, 6, 3, 4), -torch.rand(6) * fastest_rate
    steps, inputs = torch.rand(2, width, 6), torch.randn(2, width, 6, 3)
    steps[:, width // 2 + 1 :] /= fastest_rate  # small terms after large ones
    writes, reads = torch.randn(2, 2, width, 2, 4)
    outputs, last = scalar_decay_scan(state, rates, steps, inputs, writes, reads)
    for i in range(width):
        step = steps[:, i, :, None, None]
        write, read = (values[:, i].repeat_interleave(3, 1) for values in (writes, reads))
        state = (step * rates[:, None, None]).exp() * state + step * inputs[:, i, ..., None] * write[
            :, :, None
        ]
        torch.testing.assert_close(outputs[:, i], (state @ read[..., None])[..., 0])
    torch.testing.assert_close(last, state)


@pytest.mark.parametrize(
    "matrix", [torch.ones(64, 64), torch.linspace(-0.3, 0.3, 2 * 13 * 13).view(2, 13, 13)]
)
def test_a_triangular_system_is_solved_even_when_all_keys_are_alike(matrix):
    identity = torch.eye(matrix.shape[-1])
    torch.testing.assert_close(invert_unit_lower(matrix), torch.linalg.inv(matrix.tril(-1) + identity))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("reach", [Reach(), Reach(100), Reach(100, chunked=True)])
def test_sinks_and_reaches_over_several_tiles(fused, reach):
    query, (keys, values), sinks = torch.randn(1, 4, 300, 8), torch.randn(2, 1, 2, 300, 8), 3 * torch.randn(4)
    at = torch.arange(300)
    window = reach.window or 300
    near = at // window == at[:, None] // window if reach.chunked else at[:, None] - at < window
    scores = (query @ keys.repeat_interleave(2, 1).mT * 0.3).masked_fill(~near.tril(), -torch.inf).exp()
    expected = (
        scores / (scores.sum(3, keepdim=True) + sinks.exp()[:, None, None]) @ values.repeat_interleave(2, 1)
    )
    found = attend_to_own_tokens(query, keys, values, reach, None, Scoring(0.3, fused, sinks=sinks))
    torch.testing.assert_close(found, expected)
