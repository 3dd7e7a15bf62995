"""Weights stay tied through a move to the card, and are freed once they are dropped."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

from optimum_gen_hpu import Engine, emulator, quantize
from optimum_gen_hpu.checkpoint.convert import fp8_linears, quantizable_stacks
from tests.support.prompts import generate, random_prompts
from tests.support.traffic import greedy

pytestmark = pytest.mark.classes("transformers")

PROMPTS = random_prompts(5, 3)


def alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


def storages(modules):
    return [weakref.ref(weight.untyped_storage()) for module in modules for weight in module.parameters()]


def use(model, ways):
    if "generate" in ways:
        generate(model, PROMPTS, max_new_tokens=4, do_sample=False)
        assert model.generation_stats.graph_replays > 0
    if "engine" in ways:
        Engine(model).generate(PROMPTS, greedy())


@pytest.mark.slow_except("llama-generate", "mixtral-engine")
@pytest.mark.parametrize("ways", ["", "generate", "engine"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_dropped_model_frees_its_weights(family, ways, tiny):
    model = tiny(family)
    use(model, ways)
    weights = storages([model])
    assert alive(weights) == len(weights)
    del model
    assert alive(weights) == 0


@pytest.mark.slow_except("llama-engine", "mixtral-generate")
@pytest.mark.parametrize("ways", ["", "generate", "engine"])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantize_frees_the_wide_weights_and_keeps_the_head_tied(family, ways, tiny):
    model = tiny(family, tie_word_embeddings=True)
    use(model, ways)
    stacks = [stack.inner.module for stack in quantizable_stacks(model)]
    weights = storages([*fp8_linears(model), *stacks])
    assert alive(weights) > 0
    quantize(model, "fp8")
    assert alive(weights) == 0
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.fixture
def layers(runtime):
    """On the host. The first two are tied, and the third only has their values."""
    with emulator.strict() if runtime.emulated else torch.enable_grad():
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False, device="cpu") for _ in range(3)))
        model[1].weight = model[0].weight
        model[2].load_state_dict(model[0].state_dict())
        yield model


def test_an_optimizer_from_before_the_move_trains_tied_weights_as_one(layers, device):
    weight = layers[0].weight
    weight.mark = "the user's"
    optimizer = torch.optim.SGD(layers.parameters(), lr=1)
    layers.to(device)
    assert layers[0].weight is layers[1].weight is weight is not layers[2].weight
    assert weight.mark == "the user's"
    before = weight.detach().cpu().clone()
    sum(layer.weight.sum() for layer in layers).backward()
    optimizer.step()
    torch.testing.assert_close(layers[1].weight.detach().cpu(), before - 2)
    torch.testing.assert_close(layers[2].weight.detach().cpu(), before - 1)


def test_a_weight_that_is_in_use_stays_tied(layers, device):
    view = layers[0].weight.T
    layers.to(device)
    assert layers[0].weight is layers[1].weight is not layers[2].weight
    ones = torch.ones(2, device="cpu").to(device)
    torch.testing.assert_close(layers[1](ones).cpu(), view.sum(0))


def test_a_move_to_meta_leaves_the_values_with_whoever_holds_them(layers):
    weight = layers[0].weight
    layers.to("meta")
    assert layers[0].weight.is_meta and not weight.is_meta


# It holds a dropped parameter already, whose finaliser uses the table, as Intel's does.
BRIDGE_FIRST = """
from optimum_gen_hpu import emulator
emulator.install()
import torch
kind = type(torch.nn.Linear(2, 2).weight)
kind.__del__ = lambda self: kind.db.pop(id(self), None)
torch.nn.Linear(2, 2)
"""
SHARING = """
import gc, os, weakref
import optimum_gen_hpu
{first}
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
model[1].weight = model[0].weight
model.to(optimum_gen_hpu.init("cpu").device)
print(type(model[0].weight).__name__, model[0].weight is model[1].weight)
weight = weakref.ref(model[0].weight)
del model
gc.collect()
print("freed" if weight() is None else "kept")
"""


@pytest.mark.slow_except("by default")
@pytest.mark.emulator
@pytest.mark.parametrize(
    ("first", "kind"),
    [
        ("optimum_gen_hpu.init('cpu')", "Parameter"),
        ("os.environ['PT_HPU_WEIGHT_SHARING'] = '1'; optimum_gen_hpu.init('cpu')", "HabanaParameterWrapper"),
        (BRIDGE_FIRST, "HabanaParameterWrapper"),
    ],
    ids=["by default", "the user's choice", "the bridge came first"],
)
def test_weight_sharing_is_off_by_default_and_frees_weights_where_it_is_on(first, kind):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PT_HPU")}
    command = [sys.executable, "-c", SHARING.format(first=first)]
    done = subprocess.run(
        command, env=environment | {"PT_HPU_LAZY_MODE": "1"}, capture_output=True, text=True
    )
    assert done.stdout.split() == [kind, "True", "freed"], done.stderr
