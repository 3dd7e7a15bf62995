"""Experts reach Intel's kernel in every pass, and only in forms that cards are known to run."""

import pytest
import torch
from torch.nn.functional import silu

from optimum_gen_hpu import emulator
from optimum_gen_hpu.models.backends import select
from optimum_gen_hpu.models.moe import forms
from optimum_gen_hpu.models.moe.experts import StackedExperts, gated
from optimum_gen_hpu.runtime import experts
from optimum_gen_hpu.runtime.experts import Routing
from tests.support.counting import Dispatched
from tests.support.prompts import generate, random_prompts

pytestmark = [pytest.mark.classes("transformers"), pytest.mark.depends_on("mode", "stack", slow=True)]

PROMPTS = random_prompts(9, 3)
OPTIONS = {"max_new_tokens": 5, "eos_token_id": None}


def layer(count, tokens, device):
    inner, down, states = torch.randn(count, 8, 6), torch.randn(count, 6, 4), torch.randn(tokens, 6)
    chosen = torch.rand(tokens, count).topk(2)
    routing = Routing(*(tensor.to(device) for tensor in (states, chosen.indices, chosen.values)))
    return StackedExperts(inner.to(device), down.to(device), gated(silu), "silu"), routing


@pytest.mark.emulator
@pytest.mark.parametrize("captures", [True, False])
def test_work_does_not_grow_with_the_experts_that_no_token_chose(captures, capture, tiny, stock):
    flops = []
    for count in (4, 12):
        model, options = tiny("mixtral", num_local_experts=count), OPTIONS | {capture: captures}
        generate(model, PROMPTS[:1], **options)  # verification runs the model's own loop
        with emulator.measure() as work:
            assert generate(model, PROMPTS, **options) == stock.solo(model, PROMPTS, **OPTIONS)
        flops.append(work.matrix_flops)
    assert flops[1] < 1.1 * flops[0]  # the router grows


@pytest.mark.depends_on("mode")
@pytest.mark.emulator
def test_layers_share_a_compilation_and_shapes_never_run_out(device):
    """Dynamo compiles one function for at most eight shapes."""
    for tokens in range(1, 12):
        for is_first in (True, False):
            bank, routing = layer(7, tokens, device)
            before = emulator.counters().compilations
            with emulator.measure() as work:
                forms.mix(bank, routing, use_kernel=True)
            assert work.matrix_flops == 2 * tokens * 2 * (8 * 6 + 6 * 4)
            assert emulator.counters().compilations - before == is_first


@pytest.mark.depends_on("mode")
def test_a_dispatch_mode_sees_nothing_of_a_loop(device):
    bank, routing = layer(7, 3, device)
    with Dispatched() as seen:
        mixed = forms.mix(bank, routing, use_kernel=True)
    assert seen.names <= {"unbind", "mixture_of_experts"}
    torch.testing.assert_close(mixed, forms.mix_densely(bank, routing), atol=1e-4, rtol=1e-4)


def test_512_experts_build(device):
    bank, routing = layer(512, 16, device)
    found, expected = forms.mix(bank, routing, use_kernel=True), forms.mix_in_tiles(bank, routing)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_release_without_the_chunk_arguments_gets_none():
    with torch.library._scoped_library("hpu", "FRAGMENT") as library:
        library.define("mixture_of_experts.older(Tensor hidden_states, int experts_max) -> Tensor")
        assert experts.chunk_arguments("older", 8) == {}


@pytest.mark.emulator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("card", "takes_the_op"), [("gaudi2", False), ("gaudi3", True)])
def test_gpt_oss_keeps_off_the_op_that_hangs_a_gaudi_2(card, takes_the_op, dtype, tiny, monkeypatch, caplog):
    monkeypatch.setenv("OPTIMUM_GEN_HPU_EMULATED_CARD", card)
    monkeypatch.setattr(select, "_passed", {})
    calls, original = [], experts.mixture_of_biased_experts
    monkeypatch.setattr(
        experts, "mixture_of_biased_experts", lambda *args: calls.append(1) or original(*args)
    )
    model = tiny("gpt_oss").to(dtype)
    generate(model, PROMPTS, **OPTIONS)
    assert bool(calls) == takes_the_op
    assert model.generation_stats.graph_replays == 3 and "slower" not in caplog.text


@pytest.mark.depends_on("mode")
@pytest.mark.slow_except("granitemoe")
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_many_experts_give_the_same_tokens_in_every_form(family, tiny, stock, monkeypatch):
    """One row gathers its experts, and six meet every expert."""
    model, used = tiny(family, num_local_experts=24, num_hidden_layers=1), set()
    for name in ("mix_densely", "mix_in_tiles"):
        form = getattr(forms, name)
        monkeypatch.setattr(forms, name, lambda *args, form=form: used.add(form.__name__) or form(*args))
    for prompts in random_prompts(200), random_prompts(*[4] * 6):
        assert generate(model, prompts, **OPTIONS) == stock.solo(model, prompts, **OPTIONS)
    assert used == {"mix_densely", "mix_in_tiles"} and model.generation_stats.graph_replays > 0
