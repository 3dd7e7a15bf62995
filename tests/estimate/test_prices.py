"""Kernels, prices and the timeline, on cases that can be worked out by hand."""

import dataclasses

import pytest
import torch

from optimum_gen_hpu.emulator.weightless.card import weightless_card
from optimum_gen_hpu.emulator.weightless.fusion import Fusion
from optimum_gen_hpu.runtime.experts import Routing, mixture_of_experts
from optimum_gen_hpu.tools.estimate import cards
from optimum_gen_hpu.tools.estimate.loads import Lengths, draw_lengths
from optimum_gen_hpu.tools.estimate.model import first_of
from optimum_gen_hpu.tools.estimate.timeline import STEP, WAITING, Prices, Timeline, Work

pytestmark = pytest.mark.classes("transformers")

MATRIX = 64 * 64 * 4  # bytes
# A kernel takes a second to start, a second for each matrix that it moves, and one for each product of two.
SLOW = dataclasses.replace(
    cards.CARDS["gaudi2"],
    bandwidth=2 * MATRIX,
    memory_efficiency=0.5,
    matrix_rate=4 * 64**3,
    matrix_efficiency=0.5,
    kernel_seconds=1,
    launch_seconds=0,
)


def recipes_of(function):
    with weightless_card(10**9) as card:
        matrices = [torch.empty(64, 64, device="meta") for _ in range(2)]
        index = torch.empty(64, dtype=torch.long, device="meta")
        card.start(matrices[1:])
        kept = function(*matrices, index)  # noqa: F841
        return card.take_recipes()


@pytest.mark.parametrize(
    ("function", "matrices_moved"),
    [
        (lambda x, y, _: (x + y).exp() * 2, (3, 3, 7)),
        (lambda x, y, _: (x + y).softmax(1), (3, 3, 5)),
        (lambda x, y, _: x.exp() @ y, (3, 5, 5)),
        (lambda x, y, index: x.index_select(0, index) @ y, (3, 5, 5)),
        (lambda x, y, _: (x @ y).exp(), (5, 5, 5)),
        (lambda x, y, _: (held := x.exp(), held + y), (5, 5, 5)),
        (lambda x, y, _: (lambda z: [z.exp(), z.sin(), z.cos(), z.tan()])(x + y), (11, 11, 11)),
    ],
    ids=["a chain", "a reduction", "before a product", "a gather", "after a product", "held", "many readers"],
)
def test_what_each_guess_at_fusion_leaves_in_memory(function, matrices_moved):
    (recipe,) = recipes_of(function)
    moved = [sum(kernel.bytes for kernel in recipe.kernels[fusion].elements()) for fusion in Fusion]
    assert tuple(size // MATRIX for size in moved) == matrices_moved


def test_the_card_knows_its_memory_through_the_bridge(runtime):
    with weightless_card(10**6) as card:
        kept = torch.zeros(1000, device="meta")
        (kept + 1).sum()
        assert (runtime.free_memory(), card.peak) == (10**6 - 4000, 8004)
    assert runtime.free_memory() > 10**6


def test_a_kernel_takes_its_start_and_the_longer_of_its_bytes_and_its_flops():
    recipes = recipes_of(lambda x, y, _: x @ y)
    assert Prices(SLOW).seconds(recipes) == {
        ("weight products", "memory bandwidth"): 3,
        ("weight products", "kernel starts"): 1,
    }
    weak = dataclasses.replace(SLOW, matrix_efficiency=0.1)
    assert Prices(weak).seconds(recipes)["weight products", "matrix rate"] == pytest.approx(5)


def test_a_gather_is_slower_than_a_copy_and_slowest_in_small_pieces():
    def seconds(function):
        costs = Prices(SLOW).seconds(recipes_of(function))
        return costs["gathers and copies", "memory bandwidth"]

    assert seconds(lambda x, y, _: x.clone()) == 2
    assert seconds(lambda x, y, index: x.index_select(0, index)) == pytest.approx(1 / 0.64, rel=0.01)
    assert seconds(lambda x, y, index: x.index_select(1, index)) == pytest.approx(1 / 0.15, rel=0.01)


def test_fused_ops_add_up_their_work_on_the_vector_engines():
    """An addition in float32 counts for two, and an exponential for fifteen."""
    weak = dataclasses.replace(SLOW, vector_rate=64 * 64)
    recipes = recipes_of(lambda x, y, _: (x + y).exp())
    assert Prices(weak).seconds(recipes) == {
        ("vector ops", "vector rate"): 17,
        ("vector ops", "kernel starts"): 1,
    }


def test_the_expert_op_pays_for_every_expert_and_starts_those_that_it_reaches():
    def mix(x, y, index):
        weights = [x.new_empty(40, 8, 64).unbind(), x.new_empty(40, 64, 4).unbind()]
        return mixture_of_experts(Routing(x[:1], index[None, :3], y[:1, :3]), weights, True, "silu")

    costs = Prices(SLOW).seconds(recipes_of(mix))
    assert costs["weight products", "kernel starts"] == 2 * 3
    assert costs["weight products", "the expert op's fixed cost"] == 2 * 40 * cards.EXPERT_MATRIX_SECONDS


def test_the_host_pays_for_each_launch_and_a_collective_ends_a_recipe():
    def summed(x, y, _):
        product = x @ y
        torch.distributed.all_reduce(product)
        return (product + y).exp()

    with first_of(2):
        recipes = recipes_of(summed)
    slow_host = dataclasses.replace(SLOW, launch_seconds=1)
    lazy, eager = (Prices(slow_host, mode=mode) for mode in ("lazy", "eager"))
    assert lazy.host_seconds(recipes, True) == (3 + cards.HOST_PLAN_SECONDS, 3)
    assert lazy.host_seconds(recipes, False) == (3 + 4 * cards.HOST_LAZY_OP_SECONDS, 3)
    assert eager.host_seconds(recipes, True)[0] == pytest.approx(3.000256, abs=1e-7)
    assert eager.host_seconds(recipes, False) == (4 * cards.HOST_EAGER_OP_SECONDS, 4)
    starts = [eager.seconds(recipes, compiled)["vector ops", "kernel starts"] for compiled in (True, False)]
    assert starts == [1, 2]


@pytest.mark.parametrize(("runs_ahead", "total"), [(True, 3 * 4 + 1), (False, 3 * (4 + 1))])
def test_the_card_waits_only_for_a_host_that_does_not_run_ahead(runs_ahead, total):
    work, timeline = Work(STEP, recipes_of(lambda x, y, _: x @ y), is_captured=True), Timeline()
    a_second = round(1 / cards.HOST_TOKEN_SECONDS)
    unread = [timeline.launch(work)] if runs_ahead else []
    for step in range(3):
        unread += [timeline.launch(work)] if step + runs_ahead < 3 else []
        timeline.wait(unread.pop(0), a_second)
    played = timeline.play(Prices(SLOW))
    assert played.total == pytest.approx(total, abs=0.01)
    assert played.seconds[STEP][WAITING] == pytest.approx(0 if runs_ahead else 2, abs=0.01)


def test_drawn_lengths_have_their_medians_and_fit_the_context():
    prompts, outputs = torch.tensor(draw_lengths(Lengths(300, 180), 1, 4000, 2048, shared=100)).float().T
    assert (prompts.median(), outputs.median()) == (
        pytest.approx(300, rel=0.05),
        pytest.approx(180, rel=0.08),
    )
    assert prompts.min() > 100 and outputs.min() == 1 and (prompts + outputs).max() == 2048
    assert draw_lengths(Lengths(7, 3), 0, 2, 10) == [(7, 3)] * 2
