"""The hooks and attributes that the lazy bridge leaves on modules are not taken for a user's."""

import warnings

import pytest
import torch
from torch import nn

from optimum_gen_hpu.compat import unpatched
from optimum_gen_hpu.models.code import is_plain_linear
from optimum_gen_hpu.models.inspect.fingerprint import ChangeWatch, structure_of
from optimum_gen_hpu.models.inspect.survey import Survey
from optimum_gen_hpu.models.inspect.users_code import UsersCode
from optimum_gen_hpu.models.patches.indexers import Indexers
from optimum_gen_hpu.models.patches.layers import repeated_layers
from optimum_gen_hpu.models.patches.rewrites import Rewrites, run_as_far_as
from tests.support.models import load


def test_a_child_is_plain_until_a_user_hooks_it():
    linear = nn.Sequential(nn.Linear(2, 2, bias=False))[0]
    assert is_plain_linear(linear)
    linear.register_forward_hook(lambda *_: None)
    assert not is_plain_linear(linear)


def test_layers_with_different_names_are_alike(tiny):
    layers = tiny(num_hidden_layers=4).model.layers
    assert list(repeated_layers(layers, [None] * 4)) == list(layers[2:])


def test_being_adopted_or_read_changes_no_model(tiny):
    model = tiny()
    watch, structure = ChangeWatch(model), structure_of(model)
    nn.Sequential(model)
    assert all(layer.mlp.up_proj.bias is None for layer in model.model.layers)
    assert watch.change() is None
    assert structure_of(model) == structure is not None
    assert not UsersCode(model)


def test_stopping_at_a_layer_leaves_the_bridges_hooks_in_pairs(tiny):
    model = tiny()
    inputs = {"input_ids": torch.tensor([[3, 4]]).to(model.device)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*always_call")
        assert run_as_far_as(model.model.layers[0], model, inputs)


@pytest.mark.classes("transformers")
def test_eager_attention_is_replaced_by_ours(stock, device):
    model = load(stock.tiny("llama"), attn_implementation="eager").to(device)
    with torch.no_grad():
        assert len(Survey(model, Rewrites([], {}, Indexers(model))).describe().attention_calls) == 2


@pytest.mark.classes("gaudi")
def test_the_twin_of_an_adopted_model_runs_with_the_users_hooks(tiny):
    model = tiny()
    nn.Sequential(model)  # as PEFT does
    calls = []
    model.model.register_forward_hook(lambda *_: calls.append(1))
    unpatched.stock_twin(model)(torch.tensor([[3, 4]]).to(model.device))
    assert calls == [1]
