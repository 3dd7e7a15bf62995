"""The FP8 overloads of `mixture_of_experts`, against a loop over tokens and routes in numpy."""

import numpy as np
import pytest
import torch

from optimum_gen_hpu import emulator
from optimum_gen_hpu.emulator import EmulationError

pytestmark = pytest.mark.emulator

E4M3 = torch.float8_e4m3fn
EXPERTS = 3
HIDDEN = 16
INNER = 24
moe = torch.ops.hpu.mixture_of_experts

random = np.random.default_rng(0)
STATES = random.integers(-8, 9, (4, HIDDEN))
STATE_SCALES = np.array([[0.01], [0.1], [1], [0.3]])
# The lists hold experts 1 to 3, so 0 and 4 add nothing.
TABLE = np.array([[1, 2], [3, 0], [4, 2], [3, 1]])
SHARES = np.array([[0.75, 0.25], [0.5, 0.5], [0.125, 0.875], [1, 2]])
WEIGHTS = [random.integers(-8, 9, (EXPERTS, *shape)) for shape in [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]]
SCALES = [random.uniform(0.01, 0.1, weight.shape[:2]) for weight in WEIGHTS]


def floats(array, dtype=torch.float32):
    return torch.tensor(array, dtype=torch.float32).to(dtype)


def operands(fused=True, permuted=True):
    weights, scales = WEIGHTS, SCALES
    if fused:
        weights = [np.concatenate(weights[:2], axis=1), weights[2]]
        scales = [np.concatenate(scales[:2], axis=1), scales[2]]
    return [
        floats(STATES, E4M3),
        torch.tensor(TABLE),
        floats(SHARES, torch.bfloat16),
        *([floats(matrix if permuted else matrix.T, E4M3) for matrix in stack] for stack in weights),
        floats(STATE_SCALES),
        *([floats(row) for row in stack] for stack in scales),
        *(permuted, "silu", 1, EXPERTS),
    ]


def assert_near_the_formula(result):
    gates, ups, downs = (weight * scale[..., None] for weight, scale in zip(WEIGHTS, SCALES, strict=True))
    assert result.dtype == torch.bfloat16
    for token, state in enumerate(STATES * STATE_SCALES):
        expected = np.zeros(HIDDEN)
        for expert, share in zip(TABLE[token] - 1, SHARES[token], strict=True):
            if 0 <= expert < EXPERTS:
                gate = gates[expert] @ state
                expected += share * downs[expert] @ (gate / (1 + np.exp(-gate)) * (ups[expert] @ state))
        # Rounding to FP8 moves a value by at most a sixteenth.
        assert np.linalg.norm(result[token].float().numpy() - expected) < np.linalg.norm(expected) / 16


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("permuted", [False, True])
def test_the_dynamic_overloads(fused, permuted):
    assert_near_the_formula(moe(*operands(fused, permuted)))


def test_a_replay_follows_the_routing(hpu):
    states, table, *others = operands()
    graph = hpu.wrap_in_hpu_graph_func(lambda routes: moe(states, routes, *others, chunk_size=4))
    graph(torch.ones_like(table))
    assert_near_the_formula(graph(table))


@pytest.mark.parametrize("card, expected", [("gaudi2", [7, 7 * 104 / 240]), ("gaudi3", [7, 3])])
def test_the_intermediate_values_are_rounded_at_the_chips_range(monkeypatch, card, expected):
    """[7, 3] is scaled to [448, 192], which FP8 holds, or to [240, 102.9], which becomes [240, 104]."""
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", card)
    one = torch.tensor(1.0)
    weights = [[floats([[1, 0], [1, 0], [7, 0], [3, 0]], E4M3)], [floats(np.eye(2), E4M3)]]
    routing = (floats([[1, 0]], E4M3), torch.tensor([[0]]), torch.ones(1, 1))
    result = moe.fp8_fused_weights_dynamic(*routing, *weights, one, [one], [one], True, "relu", 0, 0)
    assert result.equal(floats([expected], torch.bfloat16))


def test_a_nan_stays_with_its_token():
    states, *others = operands()
    states[1, 0] = torch.nan
    assert moe(states, *others).isnan().any(dim=1).tolist() == [False, True, False, False]


@pytest.mark.parametrize("fused, overload", [(True, "fp8_fused_weights"), (False, "fp8")])
def test_the_static_overloads_are_refused_by_name(fused, overload):
    given = operands(fused)
    given.insert(6 if fused else 7, [torch.tensor(1.0)] * EXPERTS)
    with pytest.raises(EmulationError, match=f"mixture_of_experts.{overload} at .*Use {overload}_dynamic"):
        moe(*given)


@pytest.mark.parametrize(
    "position, value, message",
    [
        (0, floats(STATES), "hidden_states must be"),
        (0, floats(STATES * 0 + 256, E4M3), "above 240"),
        (2, floats(SHARES, torch.float16), "router_weights must be"),
        (4, [floats(WEIGHTS[2][0])] * EXPERTS, "a weight must be"),
        (4, [floats(WEIGHTS[2][0] * 0 + 256, E4M3)] * EXPERTS, "above 240"),
        (5, torch.ones(1, HIDDEN), "d_scale_hidden_states must be"),
        (7, [torch.ones(HIDDEN, 1)] * EXPERTS, "a weight's scale must be"),
        (7, [torch.ones(HIDDEN)], "one tensor for each expert"),
        (9, "swish", "activation must be"),
    ],
)
def test_refusals(monkeypatch, position, value, message):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", "gaudi2")
    given = operands()
    given[position] = value
    with pytest.raises(EmulationError, match=message):
        moe.fp8_fused_weights_dynamic(*given)


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("tokens, reached", [(1, 2), (4, EXPERTS)])
def test_only_the_experts_that_routes_reach_are_read(where, fused, tokens, reached):
    given = [value[:tokens] if torch.is_tensor(value) else value for value in operands(fused)]
    given = torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(where), given)
    with emulator.measure() as work:
        moe(*given)
    weights = 3 * HIDDEN * INNER
    expert_bytes = weights + 4 * (2 * INNER + HIDDEN)
    # Its codes, two routes with their weights, its scale and its result.
    token_bytes = HIDDEN + 2 * (8 + 2) + 4 + 2 * HIDDEN
    assert (work.ops, work.matrix_flops) == (1, 2 * tokens * 2 * weights)
    assert work.bytes_moved == tokens * token_bytes + reached * expert_bytes
